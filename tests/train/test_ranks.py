"""Several processes on this machine, as two nodes or under the user's own Trainer."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback, Trainer

import pad
from pad.checkpoints.io import read_tensors
from pad.config.run import Run
from pad.datamodules import NIRDataModule
from pad.errors import Interrupted
from pad.tasks import LivenessTask
from scripts.bench.timing import isolated
from tests.pretend_gpu import pretend_gpu
from tests.support import PAD, TINY, train_tiny, weights_of

SCRIPT = """
import json, sys, torch
from pathlib import Path
from lightning import Trainer
from pad.datamodules import NIRDataModule
from pad.tasks import LivenessTask

data = NIRDataModule(sys.argv[1], image_size=32, batch_size=16, split={"test": 0.3, "val": 0.1})
task = LivenessTask("test_efficientnet", pretrained=False)
trainer = Trainer(accelerator="cpu", devices=2, max_steps=3, enable_progress_bar=False)
trainer.fit(task, data)
trainer.save_checkpoint("end.ckpt")
logged = trainer.validate(task, data)[0] | trainer.test(task, data)[0]
paths = [path for batch in trainer.predict(task, data) for path in batch["path"]]
torch.distributed.destroy_process_group()
if trainer.is_global_zero:  # on one device, as Lightning advises
    assert Trainer(accelerator="cpu", devices=1).test(task, data)[0].items() <= logged.items()
Path(f"{trainer.global_rank}.json").write_text(json.dumps([logged, paths]))
"""


def test_two_nodes_make_one_run(nir_manifest, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    settings = [*TINY["nir"], f"data.manifest={nir_manifest}", f"run.dir={tmp_path}", "wandb.mode=offline"]
    nodes = [
        subprocess.Popen(
            [*PAD, "train", "nir", *settings, "trainer.num_nodes=2"],
            env=os.environ | meeting | {"NODE_RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        shown = [node.communicate(timeout=300)[0].count("Error rates") for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    assert (shown, [node.returncode for node in nodes]) == ([1, 0], [0, 0])
    run, scores = Run(tmp_path), Run(tmp_path).scores("test")
    assert (run.read("run")["environment"]["ranks"], run.read("training")["history"][0]["step"]) == (2, 96 // 16)
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1
    predicted = pd.DataFrame(pad.load(run.folder).predict(nir_manifest)).set_index("path")["score"]
    np.testing.assert_allclose(predicted[scores["test_label"]], scores["score"], atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_two_ranks_of_a_bare_trainer_count_each_sample_once(nir_manifest, tmp_path):
    """Validation is one batch and the test three, so the second rank has one too few of each."""
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py", nir_manifest], cwd=tmp_path, check=True, timeout=300)
    (logged, paths), (others_logged, other_paths) = (
        json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01"
    )
    data = NIRDataModule(nir_manifest, image_size=32, batch_size=16, split={"test": 0.3, "val": 0.1})
    task = LivenessTask.load_from_checkpoint(tmp_path / "end.ckpt")
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    stored, alone = task.threshold, trainer.validate(task, data)[0] | trainer.test(task, data)[0]
    assert (logged, stored) == (pytest.approx(alone), task.threshold)
    assert logged == others_logged
    assert sorted(paths + other_paths) == sorted(data.manifest.names[data.splits == "test"])


def on_ranks(ranks, function, *arguments):
    """`function(*arguments)` in a fresh process for each rank. They meet on this machine, and see no real GPU."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    places = [meeting | {"NODE_RANK": str(rank), "CUDA_VISIBLE_DEVICES": ""} for rank in range(ranks)]
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(lambda place: isolated(_as_rank, place, function, *arguments), places))


def _as_rank(place, function, *arguments):
    os.environ |= place
    return function(*arguments)


class SignalToSecondRank(Callback):
    def on_train_batch_end(self, trainer, *_):
        if (trainer.global_rank, trainer.global_step) == (1, 3):
            os.kill(os.getpid(), signal.SIGTERM)


def stop_and_resume(manifest, folder):
    """As one rank. An epoch has 12 steps, and the ranks poll one another before the 6th and the 11th."""

    def train(name, *callbacks):
        settings = ["trainer.accelerator=gpu", "trainer.num_nodes=2", "trainer.logger=true", "data.batch_size=4"]
        with patch("pad.train.trainer.build_callbacks", lambda _: list(callbacks)):
            train_tiny("nir", manifest, folder / name, *settings, "trainer.log_every_n_steps=1")

    with pretend_gpu():
        train("unbroken")
        with pytest.raises(Interrupted):
            train("broken", SignalToSecondRank())
        stopped_at = read_tensors(Run(folder / "broken").last)["global_step"]
        train("broken")
    return stopped_at


def test_a_signal_to_one_rank_stops_both_exactly(nir_manifest, tmp_path):
    assert on_ranks(2, stop_and_resume, nir_manifest, tmp_path) == [5, 5]
    unbroken, broken = Run(tmp_path / "unbroken"), Run(tmp_path / "broken")
    torch.testing.assert_close(weights_of(broken), weights_of(unbroken), rtol=0, atol=0)

import os
import shutil
import signal
import subprocess
from contextlib import suppress

import pytest
import torch

from pad.checkpoints.io import read_tensors
from pad.checkpoints.model import TrainedModel
from pad.config.run import Run
from pad.errors import Interrupted, PadError
from pad.tasks import LivenessTask
from pad.train.build import build_data
from pad.train.scoring import Scoring
from tests.support import PAD, TINY, file_size_limit, train_tiny, weights_of

SETTINGS = (
    "optim.keep=best",
    "trainer.max_epochs=3",
    "trainer.limit_train_batches=4",
    "trainer.accumulate_grad_batches=2",
)


class Killed(BaseException):
    pass


def kill():
    raise Killed


@pytest.fixture(scope="module")
def unbroken(nir_manifest, tmp_path_factory):
    return train_tiny("nir", nir_manifest, tmp_path_factory.mktemp("unbroken"), *SETTINGS)


@pytest.fixture
def train_until(nir_manifest, tmp_path, monkeypatch):
    """Train, with `action` before one batch. Returns the batches that were trained on."""

    def run(place=None, action=None, *overrides):
        step, places = LivenessTask.training_step, []

        def watched(task, batch, index):
            places.append((task.current_epoch, index))
            factor = action() if places[-1] == place else None
            return step(task, batch, index) * (factor or 1)

        with monkeypatch.context() as patch:
            patch.setattr(LivenessTask, "training_step", watched)
            train_tiny("nir", nir_manifest, tmp_path, *SETTINGS, *overrides)
        return places

    return run


def assert_same(folder, unbroken):
    torch.testing.assert_close(weights_of(Run(folder)), weights_of(unbroken), rtol=0, atol=0)
    assert Run(folder).result == unbroken.result
    ours, theirs = (
        [epoch["train_loss"] for epoch in run.read("training")["history"]] for run in (Run(folder), unbroken)
    )
    assert ours == theirs


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    ("place", "resumed_at"), [((0, 0), [(0, 2)]), ((1, 1), [(1, 2)]), ((1, 3), [(2, 0)]), ((2, 3), [])]
)
def test_a_signal_saves_first(train_until, unbroken, tmp_path, number, place, resumed_at):
    with pytest.raises(Interrupted):
        train_until(place, lambda: os.kill(os.getpid(), number))
    assert not Run(tmp_path).is_finished
    assert train_until()[:1] == resumed_at
    assert_same(tmp_path, unbroken)


@pytest.mark.parametrize("minutes", [0, 5])
def test_repeated_kills_change_nothing(train_until, unbroken, tmp_path, minutes):
    for place in [(0, 1), (0, 3), (1, 0), (1, 3), (1, 3), (2, 2)]:
        with pytest.raises(Killed):
            train_until(place, kill, f"run.checkpoint_minutes={minutes}")
    assert train_until()[0] == (2, 0 if minutes else 2)
    assert_same(tmp_path, unbroken)


PLATEAU = "optim.scheduler={class_path: ReduceLROnPlateau, init_args: {patience: 0, threshold: 0.9}}"
STOPPING = "trainer.callbacks=[{class_path: EarlyStopping, init_args: {monitor: val/loss, patience: 1, min_delta: 9}}]"


@pytest.mark.parametrize("minutes", [0, 5])
@pytest.mark.parametrize(
    "settings",
    [
        ["trainer.max_steps=8", STOPPING.replace("patience: 1", "patience: 2")],
        [PLATEAU, "trainer.max_epochs=4", "augment.transforms=[kornia.augmentation.RandomErasing]"],
        ["trainer.val_check_interval=2", "optim.scheduler={class_path: StepLR, init_args: {step_size: 1}}"],
        [STOPPING, "trainer.check_val_every_n_epoch=2", "trainer.max_epochs=6", "model.freeze=1"],
    ],
    ids=lambda settings: settings[0][:28],
)
def test_a_kill_at_every_step_and_after_the_last_changes_nothing(
    settings, minutes, nir_manifest, tmp_path, monkeypatch
):
    settings = ["trainer.max_epochs=3", "trainer.limit_train_batches=3", "split.test=0.4", *settings]
    unbroken, places = train_tiny("nir", nir_manifest, tmp_path / "a", *settings), set()

    def deadly(hook):
        def first_time_only(task, *arguments):
            place = hook.__name__, task.global_step if arguments else None
            if place not in places:
                places.add(place)
                raise Killed
            return hook(task, *arguments)

        return first_time_only

    for hook in (LivenessTask.training_step, LivenessTask.on_test_epoch_start):
        monkeypatch.setattr(LivenessTask, hook.__name__, deadly(hook))
    while not Run(tmp_path / "b").is_finished:
        with suppress(Killed):
            train_tiny("nir", nir_manifest, tmp_path / "b", *settings, f"run.checkpoint_minutes={minutes}")
    assert len(places) == 1 + unbroken.read("training")["history"][-1]["step"]
    assert_same(tmp_path / "b", unbroken)
    ours, theirs = (read_tensors(run.last)["state_dict"] for run in (Run(tmp_path / "b"), unbroken))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_a_moved_run_keeps_its_best_epoch(train_until, unbroken, nir_manifest, tmp_path_factory, tmp_path):
    with pytest.raises(Killed):
        train_until((2, 1), kill)
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "run")
    assert_same(train_tiny("nir", nir_manifest, moved, *SETTINGS).folder, unbroken)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("hook", ["on_test_start", "on_predict_epoch_start"])
def test_a_signal_during_scoring_stops_the_run(nir_manifest, tmp_path, monkeypatch, hook, signal_number):
    monkeypatch.setattr(LivenessTask, hook, lambda _: os.kill(os.getpid(), signal_number))
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(Interrupted):
        train_tiny("nir", nir_manifest, tmp_path)
    assert signal.getsignal(signal.SIGINT) == handler


def test_a_nan_loss_leaves_the_last_checkpoint(train_until, unbroken, tmp_path):
    with pytest.raises(PadError, match="NaN"):
        train_until((1, 1), lambda: float("nan"), "run.checkpoint_minutes=0")
    assert not Run(tmp_path).is_finished
    assert all(
        weight.isfinite().all()
        for name, weight in read_tensors(Run(tmp_path).last)["state_dict"].items()
        if "network" in name
    )


def test_a_full_disk_leaves_the_last_checkpoint(train_until, unbroken, tmp_path):
    with file_size_limit() as limit, pytest.raises(PadError, match=r"Cannot write .*(best|last)\.ckpt"):
        train_until((1, 1), lambda: limit(500_000))
    assert not Run(tmp_path).is_finished
    assert not list(tmp_path.glob(".*.partial"))
    assert train_until()[0] == (1, 0)
    assert_same(tmp_path, unbroken)


def test_two_ranks_stop_resume_and_score_each_sample_once(nir_manifest, tmp_path):
    """Validation is 2 batches, the second short; the test split is 1, so one rank has none."""
    settings = [
        *TINY["nir"],
        "data.batch_size=16",
        "trainer.devices=2",
        "trainer.max_epochs=12",
        f"data.cache_dir={tmp_path}/cache",
    ]
    command = [*PAD, "train", "nir", *settings, f"data.manifest={nir_manifest}", f"run.dir={tmp_path}/run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        output = ""
        while "Epoch 1" not in output and (line := first.stderr.readline()):
            output += line
        first.terminate()
        output += first.stderr.read()
    assert (first.returncode, output.count("Cropping")) == (130, 1), output
    second = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    assert second.stdout.count("Error rates") == 1
    run = Run(tmp_path / "run")
    assert [epoch["epoch"] for epoch in run.read("training")["history"]] == list(range(1, 13))
    data = build_data(run.config)
    data.setup()
    for block in ("val", "test", "test_noisy"):
        alone = Scoring.from_model(TrainedModel.load(run.model), data, "cpu").table(block)
        assert (
            alone[["test_label", "score"]].to_numpy().tolist()
            == run.scores(block)[["test_label", "score"]].to_numpy().tolist()
        )

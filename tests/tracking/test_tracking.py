"""With the real W&B client, by reading its offline files back."""

import json
import os
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import wandb
from lightning import Trainer

from pad.datamodules import NIRDataModule
from pad.tasks import LivenessTask
from pad.tracking.logger import PrivateWandbLogger
from tests.support import PAD, TINY, train_tiny


def records(folder):
    client = Path(sys.executable).with_name("wandb")
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    return "".join(subprocess.check_output([client, "leet", "inspect", "--json", file], text=True) for file in files)


def test_a_sweep_logs_its_runs_and_its_table_and_nothing_private(nir_manifest, cli, tmp_path):
    (tmp_path / "policies.yaml").write_text("base: nir\ngrid: {augment.policy: [none, noise]}\nworkers: 1")
    folder = tmp_path / "sweep"
    cli(
        "sweep",
        tmp_path / "policies.yaml",
        *TINY["nir"],
        f"data.manifest={nir_manifest}",
        f"run.dir={folder}",
        "wandb.mode=offline",
    )
    runs = [folder / entry["id"] for entry in json.loads((folder / "sweep.json").read_text())["runs"]]
    for run in runs:
        logged = records(run)
        assert all(
            word in logged
            for word in (run.name, "policies", "augment.policy", "val/eer", "test_noisy/acer", "robustness")
        )
    assert "ablation" in records(folder)
    for place in (*runs, folder):
        uploaded = [path.read_text() for path in place.glob("wandb/offline-run-*/files/**/*") if path.is_file()]
        assert "acer" in "".join(uploaded)
        for secret in ("sim0-", str(nir_manifest.parent), "manifest.csv", ".png", f'"{socket.gethostname()}"'):
            assert secret not in records(place) + "".join(uploaded)


def history(folder):
    """Each logged value, by name."""
    found = defaultdict(list)
    for record in map(json.loads, records(folder).splitlines()):
        for name, value in record.get("history", {}).get("item", {}).items():
            found[name].append(value)
    return found


def test_curves_histograms_and_no_text_from_components(nir_manifest, tmp_path):
    saving = f"trainer.callbacks=[{{class_path: ModelCheckpoint, init_args: {{dirpath: '{tmp_path}/sim0-secret'}}}}]"
    run = train_tiny("nir", nir_manifest, tmp_path, "wandb.mode=offline", saving)
    logged, epochs = history(tmp_path), run.read("training")["history"]
    assert len(logged["train/loss"]) == len(logged["train/lr"]) == epochs[-1]["step"]
    assert logged["val/eer"] == [epoch["val_eer"] for epoch in epochs]
    assert sum(logged["test/scores_attack.values"][0]) == run.result["test"]["scored"]["attack"]
    assert len(logged["val/scores_bona_fide.values"]) == len(epochs)
    roc = json.loads(next(tmp_path.glob("wandb/offline-run-*/files/media/table/roc*")).read_text())["data"]
    apcer, accepted = zip(*(point[:2] for point in roc if point[2] == "test"), strict=True)
    assert np.trapezoid(accepted, apcer) == pytest.approx(run.result["test"]["auc"])
    assert list(tmp_path.glob("wandb/offline-run-*/files/media/table/det*"))
    assert all(word in records(tmp_path) for word in ("ModelCheckpoint", "32-true"))
    assert "sim0-" not in records(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_private_logger_serves_a_bare_trainer(nir_manifest, tmp_path):
    logger = PrivateWandbLogger(tmp_path)
    trainer = Trainer(accelerator="cpu", max_epochs=1, logger=logger, log_every_n_steps=1, enable_progress_bar=False)
    task, data = LivenessTask("test_efficientnet", pretrained=False), NIRDataModule(nir_manifest, image_size=32)
    trainer.fit(task, data)
    trainer.test(task, data)
    logger.experiment.finish()
    assert all(word in records(tmp_path) for word in ("train/loss", "test/acer", "roc_table", "test_efficientnet"))
    for secret in ("sim0-", str(nir_manifest.parent), f'"{socket.gethostname()}"'):
        assert secret not in records(tmp_path)


def test_without_a_key_it_logs_offline_and_a_run_continues_its_id(nir_manifest, cli, tmp_path):
    run = train_tiny("nir", nir_manifest, tmp_path, "wandb.mode=online")
    cli("evaluate", tmp_path, "eval.severities=[0.5]")
    assert {path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")} == {
        f"run-{run.record['tracking_id']}.wandb"
    }


def test_the_same_run_trained_twice_has_two_ids_there(mwir_manifest, tmp_path):
    """W&B refuses the id of a deleted run for ever, and would merge a run that two sweeps share."""
    first, second = (train_tiny("mwir_svm", mwir_manifest, tmp_path / name) for name in "ab")
    assert first.identity.id == second.identity.id
    assert first.record["tracking_id"] != second.record["tracking_id"]


def test_a_failure_of_wandb_does_not_cost_the_run(nir_manifest, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(wandb, "init", lambda **_: 1 / 0)
    assert train_tiny("nir", nir_manifest, tmp_path, "wandb.mode=offline").is_finished
    assert "W&B failed" in capsys.readouterr().err


@pytest.fixture
def init_modes(monkeypatch, tmp_path):
    """The `mode` of each `wandb.init` call by a user with an API key. No run is started."""
    modes = []
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(wandb, "init", lambda mode, **_: modes.append(mode) or Mock())
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    wandb.teardown()  # W&B caches its settings
    yield modes
    wandb.teardown()


@pytest.mark.parametrize(
    ("configured", "variable", "expected"),
    [
        ("online", "", ["online"]),
        ("online", "online", ["online"]),
        ("online", "offline", ["offline"]),
        ("online", "dryrun", ["offline"]),
        ("online", "disabled", []),
        ("offline", "disabled", []),
        ("offline", "online", ["offline"]),
        ("disabled", "online", []),
    ],
)
def test_wandb_mode_variable_only_restricts(configured, variable, expected, init_modes, monkeypatch, tmp_path):
    if variable:
        monkeypatch.setenv("WANDB_MODE", variable)
    PrivateWandbLogger(tmp_path, mode=configured)
    assert init_modes == expected


def test_wandb_offline_command_stops_uploads(init_modes, tmp_path):
    subprocess.run([Path(sys.executable).with_name("wandb"), "offline"], check=True, capture_output=True)
    PrivateWandbLogger(tmp_path, mode="online")
    assert init_modes == ["offline"]


def test_disabled_by_the_environment_writes_no_wandb_files(nir_manifest, cli, tmp_path, monkeypatch, request):
    request.addfinalizer(wandb.teardown)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    output = cli(
        "train", "nir", *TINY["nir"], f"data.manifest={nir_manifest}", f"run.dir={tmp_path}", "wandb.mode=online"
    )
    assert "W&B" not in output.err + cli("evaluate", tmp_path, "eval.severities=[0.5]").err
    logger = PrivateWandbLogger(tmp_path)
    logger.log_metrics({"loss": 1.0}, 0)
    logger.experiment.finish()
    assert not list(tmp_path.rglob("*.wandb"))


def test_single_device_run_logs_curves_in_any_slurm_task(nir_manifest, tmp_path):
    settings = [*TINY["nir"], f"data.manifest={nir_manifest}", f"run.dir={tmp_path}", "wandb.mode=offline"]
    environment = os.environ | {"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}
    subprocess.run([*PAD, "train", "nir", *settings, "trainer.logger=true"], env=environment, check=True)
    assert len(history(tmp_path)["val/eer"]) == 2
    assert "val/eer" in next(tmp_path.rglob("metrics.csv")).read_text()

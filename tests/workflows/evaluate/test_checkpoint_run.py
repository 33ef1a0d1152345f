"""`pad evaluate` and `pad calibrate` on checkpoints from a user's own Trainer."""

import json
import shutil
from pathlib import Path

import pytest
from lightning import Trainer
from torch import nn

import pad
from pad.datamodules import MWIRDataModule, NIRDataModule
from pad.simulate import simulate
from pad.tasks import LinearProbeTask, LivenessTask, SVMTask
from tests.support import ANY_RANKING, rows_of, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture
def fit(nir_manifest, mwir_manifest, frozen_vit, tmp_path, monkeypatch):
    """Writes `own.ckpt`, and returns its manifest and its test rates."""
    monkeypatch.chdir(tmp_path)

    def fit_task(name):
        manifest, data = nir_manifest, NIRDataModule(nir_manifest, image_size=64, split={"test": 0.3})
        if name == "svm":
            manifest, task, data = mwir_manifest, SVMTask(), MWIRDataModule(mwir_manifest, image_size=56)
        elif name == "probe":
            task = LinearProbeTask("test_vit", weights=frozen_vit[2].partition("=")[2])
        else:
            task = LivenessTask(nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(64, 1)))
        trainer = Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_progress_bar=False)
        trainer.fit(task, data)
        trainer.save_checkpoint("own.ckpt")
        return manifest, trainer.test(task, data)[0]

    return fit_task


@pytest.mark.parametrize("name", ["svm", "probe", "module"])
def test_a_checkpoint_is_evaluated_on_its_test_split_and_calibrated_on_new_people(name, fit, cli):
    manifest, rates = fit(name)
    options = "eval.severities=[]", "--json", "--trust-code"
    evaluation = json.loads(cli("evaluate", "own.ckpt", f"data.manifest={manifest}", *options).out)
    for rate in ("acer", "auc"):
        assert evaluation["test"][rate] == pytest.approx(rates[f"test/{rate}"])
    assert any("no participant ids" in note for note in evaluation["notes"])
    assert len(list(Path("own").glob("evaluations/*/evaluation.json"))) == 1

    door = simulate("mwir" if name == "svm" else "nir", Path("door"), participants=3, frames=2, seed=5)
    run = pad.calibrate("own.ckpt", "run", f"data.manifest={door}", ANY_RANKING, trust_code=True)
    assert bool(run.result["calibration"]["held_out"]) == (name == "probe")
    assert pad.load("run", trust_code=True).threshold == run.result["threshold"]
    assert (run.folder / "report.html").exists()
    # The new run remembers the checkpoint's images.
    assert "trained or validated on" in cli("evaluate", "run", f"data.manifest={manifest}", *options, status=2).err


def test_people_whom_the_checkpoint_has_seen_are_refused_under_any_id(fit, cli):
    manifest, _ = fit("probe")
    rows = rows_of(manifest)[::2]
    renamed = f"data.manifest={saved(rows.assign(participant='x' + rows['participant']), Path('half.csv'))}"
    assert "trained or validated on participant" in cli("evaluate", "own.ckpt", renamed, status=2).err
    assert "trained on participant" in cli("calibrate", "own.ckpt", "-o", "run", renamed, status=2).err
    assert "data.manifest=" in cli("evaluate", "own.ckpt", status=2).err

    door = saved(
        rows_of(simulate("nir", Path("door").absolute(), 3, 2, seed=5)).query("label == 'bona_fide'"), Path("d.csv")
    )
    run = pad.calibrate("own.ckpt", "run", f"data.manifest={door}", "run.report=false", "data.allow=[lower_threshold]")
    assert run.result["criterion"] == "from bona fide alone"


def test_a_model_that_was_taken_out_of_its_run_is_refused(nir_run, nir_manifest, cli, tmp_path):
    alone = shutil.copy(nir_run.model, tmp_path)
    assert "no record of its training images" in cli("evaluate", alone, f"data.manifest={nir_manifest}", status=2).err

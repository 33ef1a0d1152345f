"""What a released format stored opens whole. scripts/make_format_1_fixture.py made the archive at that release."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import pad
from pad.checkpoints.io import read_tensors
from pad.config.run import Run
from pad.data.images import read_image
from pad.migrations import split_resume_checkpoint
from pad.rates.probability import fit_probability
from pad.runs.scores import trials_of
from pad.tasks import LivenessTask
from tests.support import ANY_RANKING, ROOT, assert_same_results, contents

NAMES = {"nir": "nir", "svm": "mwir", "head": "mwir"}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/stored/format-1.zip", tmp_path)
    for config in tmp_path.glob("runs/*/config.yaml"):
        config.write_text(config.read_text().replace("FOLDER", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_keeps_its_scores(stored, name):
    now, then = map(
        pd.DataFrame, (pad.load(f"runs/{name}").predict(f"{NAMES[name]}/manifest.csv"), stored["predictions"][name])
    )
    np.testing.assert_allclose(now["score"], then["score"], atol=1e-4)
    assert now["decision"].tolist() == then["decision"].tolist()


def test_a_checkpoint_exports_with_its_scores(stored, cli):
    assert "AUC of 0.42" in cli("export", "runs/nir", status=2).err
    cli("export", "runs/nir", ANY_RANKING)
    then = pd.DataFrame(stored["predictions"]["nir"])
    crops = np.float32([read_image(f"nir/{path}") for path in then["path"]])[:, None]
    scores, _ = onnxruntime.InferenceSession("model.onnx").run(None, {"crops": crops})
    np.testing.assert_allclose(scores, then["score"], atol=1e-3)
    assert_same_results(*(pad.load(own).predict("nir/manifest.csv") for own in ("model.onnx", "runs/nir")))


@pytest.mark.parametrize("name", NAMES)
def test_a_finished_run_is_shown_evaluated_and_reported(stored, name, cli):
    run = Run(f"runs/{name}")
    assert "ACER" in cli("train", run.folder / "config.yaml").out
    evaluation = json.loads(cli("evaluate", run.folder, "eval.severities=[1]", "--json").out)
    for block in ("test", "test_noisy"):
        for rate in ("acer", "auc"):
            assert evaluation[block][rate] == run.result[block][rate]
    cli("report", run.folder, "--gallery")
    assert "Test ACER" in (run.folder / "report.html").read_text()


def test_a_stopped_run_ends_as_it_would_have(stored, cli):
    assert "Resuming" in cli("train", "runs/stopped/config.yaml").err
    resumed, unbroken = Run("runs/stopped"), Run("runs/head")
    assert resumed.result["id"] == unbroken.result["id"]
    for block in ("val", "test", "test_noisy"):
        np.testing.assert_allclose(resumed.scores(block)["score"], unbroken.scores(block)["score"], atol=1e-3)


@pytest.mark.parametrize("name", ["nir", "stopped"])
def test_a_stored_config_returns_or_continues_its_run(stored, name, cli):
    assert ("Resuming" in cli("train", f"runs/{name}/config.yaml").err) == (name == "stopped")
    assert LivenessTask.load_from_checkpoint(f"runs/{name}").threshold == Run(f"runs/{name}").result["threshold"]


def test_a_stored_best_epoch_loses_a_tie_to_a_lower_loss(stored):
    last = read_tensors(Path("runs/stopped/last.ckpt"))
    eer = 1 / 3  # float32 rounds it up
    last["callbacks"]["BestEpoch"]["best"] = {"rank": (eer, 0.9), "epoch": 1, "state_dict": last["state_dict"]}
    last, best = split_resume_checkpoint(last)
    assert (float(np.float32(eer)), 0.8) < last["callbacks"]["BestEpoch"]["rank"]
    assert best["epoch"] == 0


def test_the_command_of_a_revised_recipe_changes_nothing_and_names_the_upgrade_step(stored, cli):
    before = contents(Path("runs"))
    assert "pad train RUN/config.yaml" in cli("train", *stored["commands"]["nir"], "run.dir=runs/nir", status=2).err
    assert contents(Path("runs")) == before


def test_a_stored_model_gets_its_probability_from_its_validation_scores(stored):
    (result, *_), alone = pad.load("runs/nir").predict("nir/manifest.csv"), shutil.copy("runs/nir/model.ckpt", ".")
    assert result["probability"] == fit_probability(trials_of(Run("runs/nir").scores("val"))).of(result["score"])
    assert pad.load(alone).predict("nir/manifest.csv")[0] == result | {
        "probability": None,
        "faces": [result["faces"][0] | {"probability": None}],
    }


def test_a_stored_run_can_be_fine_tuned_without_a_leak(stored, cli):
    command = ("train", *stored["commands"]["nir"], "model.init_from=runs/nir", "run.dir=runs/tuned", "split.seed=3")
    assert "'subset' looks like 'split'" in cli(*command, status=2).err  # new training is vetted
    pd.read_csv("nir/manifest.csv", dtype=str).drop(columns="subset").to_csv("nir/manifest.csv", index=False)
    cli(*command, "data.allow=[similar_ids]")
    parent, child = (
        Run(f"runs/{name}").table("split").groupby("split")["participant"].agg(set) for name in ("nir", "tuned")
    )
    assert parent["train"] <= child["train"]
    assert child["test"] <= parent["test"]
    assert pad.load("runs/tuned").predict(np.indices((32, 32), np.uint16)[0] * 6)[0]["refusal"] == "not_a_face"

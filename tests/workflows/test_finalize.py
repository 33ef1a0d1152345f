"""`pad finalize`: the model from everybody's data."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import pad
from pad.config.run import Run
from pad.errors import PadError
from pad.report.arms import read_arms
from pad.simulate import simulate
from pad.train import train
from pad.workflows.sweep.plan import plan_jobs, write_plan
from pad.workflows.sweep.spec import read_spec
from tests.support import TINY, rows_of, saved, with_plain_attacks


def swept(folder, text, manifest, *settings, runs=None):
    """As `pad sweep` would leave it, without starting workers."""
    folder.mkdir(exist_ok=True)
    (folder / "sweep.yaml").write_text(text)
    small = TINY["mwir" if "mwir" in text else "nir"]
    spec = read_spec(folder / "sweep.yaml", [*small, f"data.manifest={manifest}", f"run.dir={folder}", *settings])
    write_plan(spec, jobs := plan_jobs(spec))
    for job in jobs[:runs]:
        train(job.config)
    return folder


@pytest.mark.parametrize("recipe", ["nir", "nir_foundation", "mwir_svm"])
def test_it_learns_from_everybody_and_its_threshold_holds_for_new_people(recipe, frozen_vit, request, cli, tmp_path):
    camera = recipe.partition("_")[0]
    manifest, strangers = (
        request.getfixturevalue(f"{camera}_manifest"),
        simulate(camera, tmp_path / "new", 6, 2, seed=9),
    )
    if camera == "nir":
        manifest, strangers = (
            with_plain_attacks(manifest, tmp_path / "a"),
            with_plain_attacks(strangers, tmp_path / "b"),
        )
    settings = {"nir": ["trainer.max_epochs=5"], "nir_foundation": frozen_vit}.get(recipe, ["data.image_size=196"])
    folder = swept(tmp_path / "sweep", f"base: {recipe}\nfolds: 3", manifest, *settings)
    shown, run = cli("finalize", folder, "-o", tmp_path / "final").out, Run(tmp_path / "final")
    assert set(run.table("samples")["split"]) == {"train"}
    assert set(run.seen()["participant"]) == set(rows_of(manifest)["participant"])
    assert run.result["test"] is None
    assert not list(run.folder.glob("scores-test*"))
    assert "Estimate from cross-validation" in shown
    assert "no test of its own" in (run.folder / "report.html").read_text()

    folds = read_arms(folder)[1][0].runs.values()
    tested = pd.concat(fold.scores("test").assign(limit=fold.result["threshold"]) for fold in folds).dropna(
        subset="score"
    )
    wrong = (tested["score"] >= tested["limit"]) != tested["is_bonafide"]
    estimate = run.result["estimate"]["test"]
    assert estimate["hter"] == pytest.approx(wrong.groupby(tested["is_bonafide"]).mean().mean())

    assert pad.load(run.folder).threshold == run.result["threshold"]
    assert "none is left to test" in cli("evaluate", run.folder, status=2).err
    new = json.loads(cli("evaluate", run.folder, f"data.manifest={strangers}", "eval.severities=[]", "--json").out)
    assert new["test"]["hter"] <= min(estimate["intervals"]["hter"][1], new["test"]["eer"] + 0.15, 0.3)


def test_the_arm_is_named_or_chosen_on_validation(mwir_manifest, tmp_path):
    text = "base: mwir_svm\nfolds: 2\narms: {weak: {model.svm_c: 0.000001}, usual: {}}"
    folder = swept(tmp_path / "sweep", text, mwir_manifest, runs=3)
    with pytest.raises(PadError, match="Only 1 of the 2 runs of 'usual'"):
        pad.finalize(folder, tmp_path / "a")
    with pytest.raises(PadError, match="Did you mean 'weak'"):
        pad.finalize(folder, tmp_path / "a", arm="week")
    assert pad.finalize(folder, tmp_path / "a", "run.report=false", arm="weak").config.model.svm_c == 1e-6
    arms = read_arms(swept(folder, text, mwir_manifest))[1]
    best = min(arms, key=lambda arm: np.mean([run.result["val_common"]["acer"] for run in arm.runs.values()]))
    estimate = pad.finalize(folder, tmp_path / "b", "run.report=false").result["estimate"]
    assert estimate["arm"] == best.name
    assert "chosen among 2" in estimate["summary"]


def test_an_estimate_needs_folds_and_the_same_data(mwir_manifest, tmp_path):
    manifest = saved(rows_of(mwir_manifest), tmp_path / "m.csv")
    with pytest.raises(PadError, match="no cross-validation"):
        pad.finalize(swept(tmp_path / "one", "base: mwir_svm", manifest), tmp_path / "final")
    folder, moved = (
        swept(tmp_path / "two", "base: mwir_svm\nfolds: 2", manifest),
        shutil.copy(manifest, tmp_path / "n.csv"),
    )
    saved(rows_of(mwir_manifest)[1:], manifest)
    with pytest.raises(PadError, match="have changed since"):
        pad.finalize(folder, tmp_path / "final")
    with pytest.raises(PadError, match=r"model\.svm_c is fixed"):
        pad.finalize(folder, tmp_path / "final", "model.svm_c=3")
    assert pad.finalize(folder, tmp_path / "final", f"data.manifest={moved}", "run.report=false").is_finished


def test_components_need_trust_and_nothing_waits_for_a_validation(nir_manifest, tmp_path):
    stopping = (
        "trainer.callbacks=[{class_path: EarlyStopping, init_args: {monitor: val/loss, min_delta: 9, patience: 1}}]"
    )
    folder = swept(tmp_path / "sweep", "base: nir\nfolds: 2", nir_manifest, stopping, "trainer.max_epochs=5")
    with pytest.raises(PadError, match="--trust-code"):
        pad.finalize(folder, tmp_path / "final")
    run = pad.finalize(folder, tmp_path / "final", "run.report=false", trust_code=True)
    assert len(run.read("training")["history"]) == 2


def test_an_arm_that_ranks_validation_backwards_is_refused_unless_allowed(mwir_manifest, tmp_path):
    directory = swept(tmp_path / "sweep", "base: mwir_svm\nfolds: 2", mwir_manifest, "data.allow=[]")
    for run in read_arms(directory)[1][0].runs.values():
        run.write("result", run.result | {"val": run.result["val"] | {"auc": 0.25}})
    with pytest.raises(PadError, match=r"AUC of 0\.25.*inverted_ranking"):
        pad.finalize(directory, tmp_path / "final")
    assert not (tmp_path / "final").exists()
    run = pad.finalize(directory, tmp_path / "final", "run.report=false", "data.allow=[inverted_ranking]")
    assert any("inverted_ranking" in warning for warning in run.result["estimate"]["warnings"])

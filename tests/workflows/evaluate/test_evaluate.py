import json
import shutil

import numpy as np
import pytest

import pad
from pad.config.run import Run
from pad.data.images import read_image
from pad.simulate import simulate
from tests.support import altered_copy, crops_of, rows_of, saved, train_tiny, write_image


@pytest.fixture
def run(nir_run, tmp_path):
    return Run(shutil.copytree(nir_run.folder, tmp_path / "run"))


@pytest.fixture(scope="module")
def strangers(tmp_path_factory):
    return simulate("nir", tmp_path_factory.mktemp("strangers"), participants=2, frames=2, seed=5)


def test_its_own_test_split_gives_the_runs_figures(run, cli):
    evaluation = json.loads(cli("evaluate", run.folder, "eval.severities=[0,1]", "--json").out)
    assert evaluation["test"]["acer"] == run.result["test"]["acer"]
    assert evaluation["test_noisy"]["auc"] == run.result["test_noisy"]["auc"]
    assert len(evaluation["robustness"]) == 1 + 12 * 2
    for record in evaluation["robustness"]:
        assert record["severity"] or record["apcer_by_attack"] == run.result["test"]["apcer_by_attack"]
    sunny = run.scores("test").query("is_bonafide and test_label.str.endswith('2.png')")
    assert evaluation["breakdown"]["lighting"]["sun"]["bpcer"] == pytest.approx(
        (sunny["score"] < run.result["threshold"]).mean()
    )


def test_mwir_has_its_own_noises(svm_run, cli, tmp_path):
    shown = cli("evaluate", shutil.copytree(svm_run.folder, tmp_path / "run"), "--by", "Temperature").out
    assert all(word in shown for word in ("gain_drift", "slip", "warmed"))


def test_other_data_is_decided_at_the_stored_threshold(run, strangers, cli):
    evaluation = json.loads(
        cli("evaluate", run.folder, f"data.manifest={strangers}", "eval.severities=[1]", "--json").out
    )
    scores = Run(next(run.folder.glob("evaluations/*"))).scores("test")
    assert evaluation["threshold"] == run.result["threshold"]
    np.testing.assert_allclose(
        scores["score"], [own["score"] for own in pad.load(run.folder).predict(strangers)], atol=1e-3
    )


def test_people_and_images_that_the_model_saw_are_refused(run, strangers, nir_manifest, cli, tmp_path):
    known = run.table("seen")["participant"][0]
    same_id = saved(rows_of(strangers).replace("sim5-01", known.upper()), tmp_path / "a.csv")
    command = ("evaluate", run.folder, "eval.severities=[1]")
    assert f"participant '{known.upper()}'" in cli(*command, f"data.manifest={same_id}", status=2).err
    cli(*command, f"data.manifest={same_id}", "data.name=other")
    rows = rows_of(strangers)
    seen_image = read_image(rows_of(nir_manifest).query("participant == @known")["path"].iloc[0])
    rows.loc[0, "path"] = str(write_image(tmp_path / "copy.bmp", seen_image))
    assert (
        "one of their images"
        in cli(*command, f"data.manifest={saved(rows, tmp_path / 'b.csv')}", "data.name=other", status=2).err
    )


def test_what_would_give_wrong_scores_is_refused(run, strangers, cli, tmp_path):
    assert "fixed once a model is trained" in cli("evaluate", run.folder, "data.image_size=64", status=2).err
    rows = rows_of(strangers)
    unboxed = saved(rows.drop(columns=["x1", "y1", "x2", "y2"]), tmp_path / "a.csv")
    assert "trained from given boxes" in cli("evaluate", run.folder, f"data.manifest={unboxed}", status=2).err
    rows["path"] = [
        write_image(tmp_path / f"{i}.png", read_image(path).astype(np.uint16) * 4)
        for i, path in enumerate(rows["path"])
    ]
    assert "16-bit" in cli("evaluate", run.folder, f"data.manifest={saved(rows, tmp_path / 'b.csv')}", status=2).err


def test_two_runs_are_compared_only_on_the_same_samples(nir_run, svm_run, nir_manifest, cli, tmp_path):
    other = train_tiny("nir", nir_manifest, tmp_path, "split.test=0.5", "seed=1")
    change = json.loads(cli("compare", nir_run.folder, other.folder, "--json").out)["test"]["acer"]
    assert change["difference"] == pytest.approx(other.result["test"]["acer"] - nir_run.result["test"]["acer"])
    assert change["interval"][0] < change["difference"] < change["interval"][1]
    assert "different samples" in cli("compare", nir_run.folder, svm_run.folder, status=2).err


def test_a_respelt_id_or_an_altered_copy_gives_a_seen_person_away(nir_manifest, strangers, cli, tmp_path):
    ours = rows_of(nir_manifest).assign(participant=lambda rows: "0" + rows["participant"].str[-2:])
    run = train_tiny("nir", saved(ours, tmp_path / "m.csv"), tmp_path / "run", "trainer.max_steps=1")
    known, command = run.table("seen")["participant"][0], ("evaluate", run.folder, "eval.severities=[0]")
    respelt = saved(rows_of(strangers).replace("sim5-01", str(int(known))), tmp_path / "a.csv")
    assert f"participant '{int(known)}'" in cli(*command, f"data.manifest={respelt}", status=2).err
    assert "data.name says that they are others" in cli(*command, f"data.manifest={respelt}", "data.name=b").out

    rows = rows_of(strangers)
    rows.loc[0] = altered_copy(ours.query("participant == @known").iloc[0], "all", tmp_path).replace(known, "sim5-01")
    command += (f"data.manifest={saved(rows, tmp_path / 'b.csv')}",)
    assert "copies of images that the model was trained or validated on: row 2" in cli(*command, status=2).err
    assert "waived with data.allow=[similar_images]" in cli(*command, "data.allow=[similar_images]").out


def test_a_crop_model_does_not_take_whole_frames_for_crops(nir_manifest, strangers, cli, tmp_path):
    crops = [write_image(tmp_path / f"{index}.png", crop[0]) for index, crop in enumerate(crops_of(nir_manifest))]
    ours = saved(rows_of(nir_manifest)[["participant", "label"]].assign(path=crops), tmp_path / "a.csv")
    run = train_tiny("nir", ours, tmp_path / "run", "data.detector=none", "trainer.max_steps=1")
    frames = saved(rows_of(strangers)[["path", "participant", "label"]], tmp_path / "b.csv")
    assert "looks like a whole frame" in cli("evaluate", run.folder, f"data.manifest={frames}", status=2).err
    assert {result["refusal"] for result in pad.load(run.folder).predict(frames)} == {"whole_frame"}


@pytest.mark.usefixtures("yunet")
def test_no_evaluation_replaces_another(run, strangers, cli, tmp_path):
    unboxed = saved(rows_of(strangers)[["path", "participant", "label"]], tmp_path / "m.csv")
    for settings in (["data.detector=none"], ["data.detector=yunet"], ["data.detector=yunet", "eval.seed=1"]):
        cli("evaluate", run.folder, f"data.manifest={unboxed}", "eval.severities=[0]", *settings)
    cli("evaluate", run.folder, "eval.severities=[0]", "--by", "attack_type")
    cli("evaluate", run.folder, "eval.severities=[0]", "eval.seed=1")
    cli("evaluate", run.folder, "eval.severities=[0.5]")
    assert len(list(run.folder.glob("evaluations/*/evaluation.json"))) == 4
    own = run.read("evaluation")
    assert own["settings"]["eval.seed"] == 0
    assert {record["severity"] for record in own["robustness"][1:]} == {0, 0.5}
    assert set(own["breakdown"]) == {"attack_type", "lighting"}
    cli("report", run.folder)
    assert "With data.detector=yunet." in (run.folder / "report.html").read_text()

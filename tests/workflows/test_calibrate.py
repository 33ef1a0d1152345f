"""`pad calibrate`, for a camera that is the simulated one with another response."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import pad
from pad.checkpoints.model import TrainedModel
from pad.config.run import Run
from pad.data.images import read_image
from pad.errors import PadError
from pad.rates import choose_threshold
from pad.runs.scores import trials_of
from pad.simulate import simulate
from tests.support import ANY_RANKING, contents, rows_of, saved, train_tiny, weights_of, with_plain_attacks, write_image


@pytest.fixture(scope="module")
def camera(tmp_path_factory):
    """A row for each frame of four new people, with their number in `_person`."""
    rows = rows_of(simulate("nir", tmp_path_factory.mktemp("camera"), participants=4, frames=6, seed=7))
    for path in rows["path"]:
        write_image(Path(path), (255 * (read_image(path) / 255) ** 0.7).astype(np.uint8))
    return rows.assign(_person=rows["participant"].factorize()[0])


@pytest.fixture
def calibrated(tmp_path):
    def run(parent, rows, *settings, name="new", **options):
        manifest = saved(rows, tmp_path / f"{name}.csv")
        return pad.calibrate(
            parent.folder, tmp_path / name, f"data.manifest={manifest}", ANY_RANKING, *settings, **options
        )

    return run


def predictions(run, rows, tmp_path):
    return pd.DataFrame(pad.load(run.folder).predict(saved(rows, tmp_path / "predicted.csv")))


def test_the_threshold_is_from_the_frames_and_all_else_stays(nir_run, camera, calibrated, cli, tmp_path):
    before, frames = contents(nir_run.folder), camera.query("_person == 0")
    run = calibrated(nir_run, frames, "run.report=true")
    scores = predictions(nir_run, frames, tmp_path)["score"]
    np.testing.assert_allclose(run.scores("val")["score"], scores, atol=1e-3)
    assert (
        pad.load(run.folder).threshold == choose_threshold(trials_of(run.scores("val"))) != nir_run.result["threshold"]
    )
    np.testing.assert_array_equal(predictions(run, frames, tmp_path)["score"], scores)
    assert contents(nir_run.folder) == before
    assert run.result["test"] is None
    assert "one person cannot show how other people fare" in (run.folder / "report.html").read_text()
    assert "none is left to test" in cli("evaluate", run.folder, status=2).err


def test_the_new_run_remembers_who_was_seen(nir_run, nir_manifest, camera, calibrated, cli, tmp_path):
    run = calibrated(nir_run, camera.query("_person == 0"))
    trained = rows_of(nir_manifest).merge(nir_run.table("split").query("split == 'train'")).drop(columns="split")
    for rows, status in ((camera.query("_person < 2"), 2), (trained, 2), (camera.query("_person == 1"), 0)):
        manifest = saved(rows, tmp_path / "test.csv")
        ended = cli("evaluate", run.folder, f"data.manifest={manifest}", "eval.severities=[]", status=status)
        assert ("trained or validated on" in ended.err) == bool(status)
    with pytest.raises(PadError, match="the model was trained on participant"):
        calibrated(nir_run, trained, name="leak")
    assert not (tmp_path / "leak").exists()


@pytest.mark.parametrize("name", ["nir_run", "foundation_run"])
def test_bona_fide_frames_alone_serve_and_show_no_apcer(name, request, camera, calibrated, tmp_path):
    parent, real = request.getfixturevalue(name), camera.query("label == 'bona_fide'")
    run = calibrated(parent, real.query("_person == 0"))
    assert run.result["val"]["apcer"] is None
    assert "nothing shows how many attacks get through" in run.result["calibration"]["summary"]
    scores = run.scores("val")["score"]
    assert scores.median() > run.result["threshold"] >= min(parent.result["threshold"], scores.min())
    old, new = (pad.load(own.folder).model for own in (parent, run))
    assert new.probability.of(new.threshold) == pytest.approx(old.probability.of(old.threshold))


@pytest.mark.parametrize("shift", [-50, 50])
def test_bona_fide_frames_bring_back_a_threshold_that_is_far_off(shift, nir_run, camera, calibrated, tmp_path):
    parent = Run(shutil.copytree(nir_run.folder, tmp_path / "parent"))
    model = TrainedModel.load(parent.model)
    model.scorer.threshold += shift
    model.save(parent.model, {})
    run = calibrated(parent, camera.query("label == 'bona_fide' and _person == 0"), "data.allow=[lower_threshold]")
    scores = run.scores("val")["score"]
    assert scores.min() - 5 < run.result["threshold"] < scores.median()


@pytest.mark.parametrize(("people", "held_out"), [(1, "frames"), (3, "people")])
def test_a_frozen_backbones_head_adapts(people, held_out, foundation_run, camera, calibrated, tmp_path):
    frames = camera.query("_person < @people")
    run, kept = calibrated(foundation_run, frames), calibrated(foundation_run, frames, name="kept", adapt=False)
    assert (run.result["calibration"]["held_out"], kept.result["calibration"]["held_out"]) == (held_out, None)
    parent = weights_of(foundation_run)
    for own, expected in ((run, {"network.head.slopes", "network.head.offset"}), (kept, set())):
        changed = {name for name, value in weights_of(own).items() if not torch.equal(value, parent[name])}
        assert changed == expected | {"threshold"}
    # The head scores the frames that it has learned from better than the heads that gave the threshold did.
    signs, validation = np.where(frames["label"] == "bona_fide", 1, -1), run.scores("val")
    assert np.nanmean(signs * (predictions(run, frames, tmp_path)["score"] - validation["score"].to_numpy())) > 0.01
    midpoint = np.mean([np.nanmean(validation["score"][validation["is_bonafide"] == own]) for own in (True, False)])
    assert float(run.result["criterion"].removeprefix("prefer=")) == pytest.approx(midpoint, rel=1e-3)
    assert run.result["threshold"] == choose_threshold(trials_of(validation), run.result["criterion"])
    asked = calibrated(foundation_run, frames, "eval.criterion=eer", name="asked")
    assert asked.result["threshold"] == choose_threshold(trials_of(validation))
    assert set(run.seen().merge(frames, on="participant")["split"]) == {"train"}


def test_test_rows_are_tested_and_have_no_say(foundation_run, camera, calibrated):
    marked = camera.assign(split=np.where(camera["_person"] < 2, "val", "test"))
    run, without = calibrated(foundation_run, marked), calibrated(foundation_run, camera.query("_person < 2"), name="b")
    assert run.result["threshold"] == pytest.approx(without.result["threshold"], abs=1e-5)
    assert run.result["test"]["participants"] == 2
    with pytest.raises(PadError, match="is in val and test"):
        calibrated(foundation_run, camera.assign(split=np.resize(["val", "test"], len(camera))), name="c")


def test_evaluate_says_that_it_leaves_validation_rows_out(nir_run, camera, cli, tmp_path):
    manifest = saved(camera.assign(split=np.where(camera["_person"] < 3, "val", "test")), tmp_path / "m.csv")
    copy = pad.calibrate(nir_run.folder, tmp_path / "run", f"data.manifest={manifest}", ANY_RANKING)
    other = saved(
        rows_of(manifest).query("split == 'test' or _person == '0'").assign(path=lambda own: camera["path"]),
        tmp_path / "o.csv",
    )
    notes = json.loads(cli("evaluate", copy.folder, f"data.manifest={other}", "eval.severities=[]", "--json").out)[
        "notes"
    ]
    assert any("24 rows whose split is train or val were not used" in note for note in notes)


def test_the_command_repeats_and_overwrites_nothing(svm_run, cli, tmp_path):
    manifest = simulate("mwir", tmp_path / "other", participants=1, frames=3, seed=3)
    command = ("calibrate", svm_run.folder, f"data.manifest={manifest}", "-o")
    assert cli(*command, tmp_path / "new").out == cli(*command, tmp_path / "new").out
    assert pad.load(tmp_path / "new").threshold == Run(tmp_path / "new").result["threshold"]
    before = contents(svm_run.folder)
    assert "belongs to another run" in cli(*command, svm_run.folder, status=2).err
    assert contents(svm_run.folder) == before
    assert "data.manifest=FILE" in cli("calibrate", svm_run.folder, "-o", tmp_path / "b", status=2).err
    attacks = saved(rows_of(manifest).query("label != 'bona_fide'"), tmp_path / "attacks.csv")
    assert "only 0 bona fide frames" in cli(*command, tmp_path / "c", f"data.manifest={attacks}", status=2).err


@pytest.fixture(scope="module")
def accurate_run(nir_manifest, frozen_vit, tmp_path_factory):
    directory = tmp_path_factory.mktemp("accurate")
    manifest = with_plain_attacks(nir_manifest, directory)
    return train_tiny("nir_foundation", manifest, directory / "run", *frozen_vit, "augment.policy=none")


@pytest.fixture(scope="module")
def marked_camera(tmp_path_factory):
    """The real frames and the attacks of new people, which `accurate_run` tells apart."""
    directory = tmp_path_factory.mktemp("marked")
    rows = pd.read_csv(with_plain_attacks(simulate("nir", directory / "frames", 4, 5, seed=7), directory))
    return rows.query("label == 'bona_fide'"), rows.query("label != 'bona_fide'")[::3]


def label_as_real(rows):
    return rows.assign(label="bona_fide", attack_type="")


@pytest.mark.parametrize("adapt", [True, False])
def test_swapped_labels_are_refused_unless_allowed(adapt, accurate_run, marked_camera, calibrated, tmp_path):
    real, attacks = marked_camera
    swapped = pd.concat([real.assign(label="attack"), label_as_real(attacks)])
    with pytest.raises(PadError, match=r"ranks the frames backwards.*data\.allow=\[inverted_ranking\]"):
        calibrated(accurate_run, swapped, "data.allow=[]", adapt=adapt)
    assert not (tmp_path / "new").exists()
    run = calibrated(accurate_run, swapped, "data.allow=[inverted_ranking]", adapt=adapt)
    assert any("inverted_ranking" in caveat for caveat in run.result["caveats"])


@pytest.mark.parametrize("settings", [(), ("eval.criterion=bpcer=5%",)])
def test_real_faces_alone_lower_the_threshold_only_if_allowed(settings, accurate_run, marked_camera, calibrated):
    mislabelled = label_as_real(marked_camera[1][:5])
    with pytest.raises(PadError, match=r"rejects (\d) of these \1 .*data\.allow=\[lower_threshold\]"):
        calibrated(accurate_run, mislabelled, *settings)
    run = calibrated(accurate_run, mislabelled, *settings, "data.allow=[lower_threshold]")
    assert run.result["threshold"] < accurate_run.result["threshold"]
    assert any("lower_threshold" in caveat for caveat in run.result["caveats"])


def test_a_rejected_minority_leaves_the_threshold(accurate_run, marked_camera, calibrated):
    real, attacks = marked_camera
    run = calibrated(accurate_run, pd.concat([real[:11], label_as_real(attacks[:10])]))
    assert run.result["threshold"] >= accurate_run.result["threshold"]


@pytest.mark.parametrize("attack_count", [0, 15])
def test_two_attacks_labelled_as_real_do_not_move_the_threshold(attack_count, accurate_run, marked_camera, calibrated):
    real, attacks = marked_camera
    frames = pd.concat([real, attacks[:attack_count]])
    expected = calibrated(accurate_run, frames, name="clean")
    run = calibrated(accurate_run, pd.concat([frames, label_as_real(attacks[-2:])]))
    assert run.result["threshold"] == pytest.approx(expected.result["threshold"], abs=1e-3)
    assert attacks["path"].iloc[-2] in run.result["calibration"]["summary"]

"""What is no face, or carries no evidence, gets no score: in score files, in `predict` and in ONNX alike."""

import cv2
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from PIL import Image, ImageDraw
from skimage import data

import pad
from pad.capture.decoding.decoded_image import DecodedImage
from pad.checkpoints.model import TrainedModel
from pad.data.images import read_image
from pad.datamodules import Treatment
from pad.models import backbones
from pad.models.refusal import ood
from pad.simulate import simulate
from pad.tasks import refusals as refusal_fitting
from pad.train.scoring import Scoring
from tests.support import (
    assert_same_results,
    crops_of,
    prepared,
    rows_of,
    saved,
    train_tiny,
    weights_of,
    write_image,
    write_video,
)


def patterns():
    """Made otherwise than those that the guard is fitted on."""
    rng, (y, x) = np.random.default_rng(1), np.indices((128, 128))
    page = Image.new("L", (128, 128), 240)
    for line in range(10):
        ImageDraw.Draw(page).text((2, 12 * line), "The quick brown fox jumps", fill=0)
    made = [2 * x, 2 * y, x + y, 255 - 2 * y, 2 * np.hypot(x - 64, y - 64), page, data.page(), [[0, 255]]]
    made += [(x // side + y // side) % 2 * 255 for side in (4, 16, 32)]
    made += [128 + 100 * np.sin(place / period) for place in (x, y) for period in (2, 8)]
    made += [rng.integers(0, 256, (side, side)) for side in (8, 8, 16, 32, 128)]
    made += [np.kron(rng.integers(0, 256, (8, 8)), np.ones((16, 16))) for _ in range(5)]
    return [np.asarray(image).astype(np.uint8) for image in made]


def photographs():
    """Twenty squares from each."""
    rng, squares = np.random.default_rng(0), []
    for name in ("cat", "coffee", "rocket", "brick", "grass", "moon", "coins", "clock"):
        photo = DecodedImage(getattr(data, name)()).grey
        for side in rng.integers(100, min(photo.shape) + 1, 20):
            top, left = (rng.integers(length - side + 1) for length in photo.shape)
            squares.append(photo[top : top + side, left : left + side])
    return squares


def unlit(seed, level=16, noise=2, dtype=np.uint8):
    return np.random.default_rng(seed).normal(level, noise, (480, 640)).round().astype(dtype)


@pytest.fixture(scope="module")
def predictor(nir_run):
    return pad.load(nir_run.folder, detector="none")


@pytest.fixture(scope="module")
def faces(nir_manifest, nir_run):
    return [crop[0] for crop in crops_of(nir_manifest, nir_run.config.data.margin)]


def refusals(results):
    return [result.get("refusal") for result in results]


def test_no_pattern_and_few_photographs_get_a_score(predictor):
    for result in predictor.predict(patterns()):
        assert (result["decision"], result["score"]) == ("no_face", None)
        assert result["reason"]
    assert np.mean([result["score"] is not None for result in predictor.predict(photographs())]) <= 0.05


def test_the_onnx_file_refuses_what_predict_refuses(nir_onnx, predictor, faces):
    session = onnxruntime.InferenceSession(nir_onnx)
    assert [output.name for output in session.get_outputs()] == ["score", "decision"]
    hot = faces[0].copy() // 4
    hot[30, 30] = 255
    images = [*patterns(), *photographs()[::10], unlit(0), cv2.resize(faces[0], (12, 12)), hot, *faces[::20]]
    for image, result in zip(images, predictor.predict(images), strict=True):
        score, decision = session.run(None, {"crops": image[None, None].astype(np.float32)})
        np.testing.assert_allclose(score, np.array([result["score"]], float), atol=0.02)
        assert decision[0] == (result["decision"] == "bona_fide")
    assert_same_results(pad.load(nir_onnx, "none").predict(images), predictor.predict(images), 0.02)


def test_new_people_are_hardly_ever_refused_clean_or_pooled_over_the_noises(tmp_path):
    manifest = simulate("nir", tmp_path, participants=30, frames=3)
    run = train_tiny("nir", manifest, tmp_path / "run", "split.test=0.5")
    data = prepared("nir", manifest, "split.test=0.5")
    scoring = Scoring.from_model(TrainedModel.load(run.model), data, "cpu")
    noisy = pd.concat(scoring.table("test", Treatment("noise", (noise,))) for noise in data.test_noises)
    assert set(noisy["test_label"]) == set(run.scores("test")["test_label"])
    assert len(noisy) == 12 * len(run.scores("test"))
    for scores in (run.scores("test"), noisy):
        assert scores["score"].isna().mean() <= 0.02


def test_another_camera_of_the_same_kind_is_not_shut_out(predictor, faces):
    others = [
        cv2.resize((255 * (face / 255) ** gamma * gain).astype(np.uint8)[::1, ::-1], (side, side + 8))
        for face, (gamma, gain, side) in zip(
            faces[::3], [(0.8, 1, 60), (1.3, 1, 300), (1, 0.5, 90), (1, 1, 200)] * 10, strict=True
        )
    ]
    assert refusals(predictor.predict(others)) == [None] * 40


def test_a_face_far_smaller_than_any_in_training_is_refused(predictor, faces, nir_run, cli, tmp_path):
    small = [cv2.resize(face, (12, 12), interpolation=cv2.INTER_AREA) for face in faces[::10]]
    assert set(refusals(predictor.predict(small))) == {"too_small"}
    shown = cli("predict", nir_run.folder, write_image(tmp_path / "a.png", small[0]), "--detector", "none").out
    assert "no_face" in shown
    assert "far smaller" in shown


@pytest.mark.usefixtures("yunet")
@pytest.mark.parametrize("detector", ["yunet", "none"])
def test_an_unlit_frame_has_no_face(nir_run, detector):
    frames = [unlit(seed, *kind) for seed in range(6) for kind in ((16, 2), (40, 6))]
    assert set(refusals(pad.load(nir_run.folder, detector).predict(frames))) <= {"blank", "not_found"}


@pytest.mark.parametrize(("lit", "frames", "refusal"), [(1, 100, "too_few_frames"), (10, 20, None), (30, 300, None)])
def test_a_video_needs_enough_frames_with_a_face(predictor, faces, tmp_path, lit, frames, refusal):
    face = faces[0]
    dark = [unlit(0)[: len(face), : len(face)], 0 * face]
    video = write_video(
        tmp_path / "a.mkv", [dark[i % 4 // 2] if i % (frames // lit) else face for i in range(frames)], "gray"
    )
    result, still = predictor.predict([video, face])
    assert (result["frames"], result["frames_with_face"], result.get("refusal")) == (frames, lit, refusal)
    assert result["score"] == (None if refusal else pytest.approx(still["score"], abs=1e-4))


def test_refused_bona_fide_samples_stay_visible(nir_manifest, tmp_path, cli):
    rows = rows_of(nir_manifest).assign(split=np.repeat(["train"] * 8 + ["test"] * 2, 12))
    spoilt = rows.index[(rows["split"] == "test") & (rows["label"] == "bona_fide")][:3]
    images = [cv2.resize(patterns()[6], (320, 240)), np.zeros((240, 320), np.uint8), np.zeros((240, 320), np.uint8)]
    rows.loc[spoilt, "path"] = [str(write_image(tmp_path / f"{i}.png", image)) for i, image in enumerate(images)]
    run = train_tiny("nir", saved(rows, tmp_path / "m.csv"), tmp_path / "run", "run.report=true")
    scores = run.scores("test")
    assert scores["refusal"][scores["score"].isna()].tolist() == ["not_a_face", "blank", "blank"]
    assert refusals(pad.load(run.folder).predict(saved(rows.loc[spoilt], tmp_path / "n.csv"))) == [
        "not_a_face",
        "blank",
        "blank",
    ]
    assert run.result["test"]["bona_fide_refused"] == 0.5
    assert "3 of 6 bona fide samples were refused (2 blank, 1 not_a_face)" in " ".join(run.result["notes"])
    assert "3 bona fide samples of 1 person, and 3 refused" in (run.folder / "report.html").read_text()
    shown = cli("metrics", run.folder / "scores-val.csv", run.folder / "scores-test.csv").out
    assert "50.0" in next(line for line in shown.splitlines() if "bona fide refused" in line)


def test_a_pretrained_backbone_is_kept_as_it_was_published(nir_manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(ood, "_SIDE", 32)  # random weights gain nothing from an enlarged image
    torch.manual_seed(0)
    torch.save(published := timm.create_model("test_efficientnet").state_dict(), weights := tmp_path / "w.pth")
    run = train_tiny("nir", nir_manifest, tmp_path / "a", "model.pretrained=true", f"model.weights={weights}")
    weights.unlink()  # neither fine-tuning nor prediction may need it again
    tuned = train_tiny("nir", nir_manifest, tmp_path / "b", f"model.init_from={run.folder}")
    layer = "backbone.blocks.0.0.conv.weight"
    for own in (weights_of(run), weights_of(tuned)):
        assert torch.equal(own[f"guard.likeness.network.network.{layer}"], published[layer.removeprefix("backbone.")])
        assert not torch.equal(own[f"network.{layer}"], published[layer.removeprefix("backbone.")])
    predicted = pd.DataFrame(pad.load(tuned.model).predict(nir_manifest)).set_index("path")["score"]
    np.testing.assert_allclose(predicted[tuned.scores("test")["test_label"]], tuned.scores("test")["score"], atol=1e-3)
    assert not {None} & set(refusals(pad.load(tuned.model, "none").predict(patterns())))


def test_a_network_with_no_pretrained_weights_gets_the_reference_backbone(nir_manifest, tmp_path, monkeypatch):
    torch.save(published := timm.create_model("test_resnet").state_dict(), weights := tmp_path / "w.pth")
    with monkeypatch.context() as patch:
        patch.setattr(refusal_fitting, "_REFERENCE_BACKBONE", "test_resnet")
        patch.setattr(backbones, "try_to_load_from_cache", lambda *_: str(weights))
        run = train_tiny("nir", nir_manifest, tmp_path / "run")
    weights.unlink()
    layer = "layer1.0.conv1.weight"
    assert torch.equal(weights_of(run)[f"guard.likeness.network.network.backbone.{layer}"], published[layer])
    assert not any("no pretrained network" in caveat for caveat in run.result["caveats"])
    predicted = pd.DataFrame(pad.load(run.model).predict(nir_manifest)).set_index("path")["score"]
    np.testing.assert_allclose(predicted[run.scores("test")["test_label"]], run.scores("test")["score"], atol=1e-3)


def test_the_model_holds_far_fewer_directions_than_faces(nir_run):
    (faces,) = TrainedModel.load(nir_run.model).scorer.guard.likeness.faces
    trained = nir_run.result["splits"]["train"]
    assert 0 < faces.axes.shape[1] <= (trained["bona_fide"] + trained["attack"]) // 3


def stuck(frames, noise, shift=0):
    rng = np.random.default_rng(0)
    moved = [np.roll(frames[0], rng.integers(-shift, shift + 1, 2), (0, 1)) for _ in frames]
    return (moved + rng.normal(0, noise, frames.shape)).round().astype(np.uint16)


FAULTS = {
    "stuck": lambda frames: stuck(frames, 0),
    "stuck, with sensor noise": lambda frames: stuck(frames, 4),
    "stuck, with noise and a moving head": lambda frames: stuck(frames, 4, 2),
    "45 and 90 swapped": lambda frames: frames[[0, 2, 1, 3]],
    "0 and 45 swapped": lambda frames: frames[[1, 0, 2, 3]],
}


@pytest.fixture(scope="module")
def captures(mwir_manifest):
    rows = rows_of(mwir_manifest)[::3]
    frames = [np.stack([read_image(file) for file in files]) for files in rows.iloc[:, :4].to_numpy()]
    return frames, rows[["x1", "y1", "x2", "y2"]].to_numpy(float)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["mwir_run", "svm_run"])
def test_frames_that_no_turning_polarizer_took_are_refused(name, fault, captures, request):
    frames, boxes = captures
    predictor = pad.load(request.getfixturevalue(name).folder)
    assert set(refusals(predictor.predict(list(map(FAULTS[fault], frames)), boxes))) == {"polarization"}


def test_an_offset_in_the_counts_is_named(mwir_run, captures):
    (frames, boxes), predictor = captures, pad.load(mwir_run.folder)
    assert set(refusals(predictor.predict(frames, boxes))) == {None}
    for offset in (4000, -3000):
        for result in predictor.predict([(own.astype(int) + offset).astype(np.uint16) for own in frames], boxes):
            assert result["score"] is None
            assert "offset" in result["error"]


@pytest.mark.parametrize("fault", ["stuck", "45 and 90 swapped"])
def test_check_and_training_name_such_frames(fault, mwir_manifest, captures, cli, tmp_path):
    rows = rows_of(mwir_manifest)
    rows.iloc[0, :4] = [
        str(write_image(tmp_path / f"{i}.png", own)) for i, own in enumerate(FAULTS[fault](captures[0][0]))
    ]
    manifest = saved(rows, tmp_path / "m.csv")
    for command in (("check", manifest), ("train", "mwir_svm", f"data.manifest={manifest}", "data.image_size=56")):
        assert "in 1 captures the frames show no polarization" in cli(*command, status=2).err

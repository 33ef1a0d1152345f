"""Prediction on whole frames and videos: framing, several faces, cut-off faces, and inputs unlike those in training."""

import cv2
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from lightning import Trainer
from skimage.data import astronaut

import pad
from pad.capture.cropping import Framing, compute_overhang, square_window
from pad.capture.decoding.decoded_image import DecodedImage
from pad.data.images import read_image
from pad.datamodules import NIRDataModule
from pad.errors import PadError
from pad.models.detectors.yunet import YuNet
from pad.runs.scores import per_video
from pad.simulate import simulate
from pad.tasks import LivenessTask
from pad.workflows.export.exporter import export
from tests.support import assert_same_results, rows_of, saved, shared, train_tiny, write_image, write_video

ASTRONAUT = DecodedImage(astronaut()).grey
FRAMING = Framing(margin=0.2, aspect=0.9, shift=0.05)


def mark_attack(image):
    """Dimming, which a tiny network learns and which the detector undoes."""
    return image // 3


@pytest.fixture(scope="module", autouse=True)
def yunet_directory():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.hub, "_hub_dir", str(shared("yunet")))
        yield


def write_frames(directory, participant_count, seed):
    """Frames in which YuNet finds a face, with that face's box in `_box`. Attacks are marked."""
    rows = rows_of(simulate("nir", directory, participant_count, 3, seed)).drop(columns=["x1", "y1", "x2", "y2"])
    frames = [read_image(path) for path in rows["path"]]
    detector = YuNet(torch.device("cpu"), None)
    detections = {index: box[:4] for index, box in enumerate(detector(frames)) if box is not None}
    boxes = detector.refine_boxes([(frames[index], box) for index, box in detections.items()])
    rows = rows.assign(_box=pd.Series(dict(zip(detections, boxes, strict=True)))).dropna()
    for index, path in rows["path"][rows["label"] != "bona_fide"].items():
        cv2.imwrite(path, mark_attack(frames[index]))
    return rows


def cut_face(row):
    frame = read_image(row["path"])
    return frame[square_window(row["_box"], frame.shape, *FRAMING)]


@pytest.fixture(scope="module")
def crops_manifest(tmp_path_factory):
    directory = tmp_path_factory.mktemp("crops")
    rows = write_frames(directory, 10, seed=0)
    paths = [write_image(directory / f"{index}.png", cut_face(row)) for index, row in rows.iterrows()]
    return saved(rows.drop(columns="_box").assign(path=paths), directory / "crops.csv")


@pytest.fixture(scope="module")
def crops_run(crops_manifest):
    settings = ("data.detector=none", "augment.policy=none", "trainer.max_epochs=5", "eval.criterion=fixed=0")
    return train_tiny("nir", crops_manifest, crops_manifest.parent / "run", *settings)


@pytest.fixture(scope="module")
def crops_onnx(crops_run):
    export(crops_run.folder, file := crops_run.folder.parent / "model.onnx")
    return file


@pytest.fixture(scope="module")
def new_rows(tmp_path_factory):
    return write_frames(tmp_path_factory.mktemp("frames"), 3, seed=1)


@pytest.fixture(scope="module")
def predictor(crops_run):
    return pad.load(crops_run.folder, "yunet")


@pytest.fixture(scope="module")
def real_and_attack(new_rows, predictor):
    """The frame of each class that the model decides rightly with the most confidence."""
    scores = pd.Series([result["score"] for result in predictor.predict(list(new_rows["path"]))], new_rows["path"])
    return [read_image(scores.idxmax()), read_image(scores.idxmin())]


def test_framing_from_boxes_inverts_the_window():
    box = np.array([400, 300, 480, 400])
    rows, columns = square_window(box, (1000, 1000), *FRAMING)
    assert (rows, columns) == (slice(295, 415), slice(386, 494))
    assert Framing.from_boxes(box[None] - [386, 295] * 2, 120, 108) == FRAMING
    assert compute_overhang(box, (375, 1000)) == compute_overhang(box - [420, 0] * 2, (1000, 1000)) == 0.25


def test_a_frame_is_cut_as_the_training_crops_were(predictor, crops_onnx, crops_run, new_rows):
    framing = predictor.model.cropping.framing
    np.testing.assert_allclose(framing, FRAMING, atol=0.08)
    metadata = onnxruntime.InferenceSession(crops_onnx).get_modelmeta().custom_metadata_map
    assert [float(metadata[name]) for name in Framing._fields] == list(framing)
    results = predictor.predict(list(new_rows["path"]))
    scored = [(path, result) for path, result in zip(new_rows["path"], results, strict=True) if result["score"]]
    assert len(scored) > 0.8 * len(results)
    windows = [
        read_image(path)[square_window(np.array(result["box"]), (240, 320), *framing)] for path, result in scored
    ]
    expected = [result["score"] for result in pad.load(crops_run.folder).predict(windows)]
    assert np.nanmedian(np.abs(np.array([result["score"] for _, result in scored]) - np.float64(expected))) < 1e-4
    assert_same_results(pad.load(crops_onnx, "yunet").predict(list(new_rows["path"])), results)


def test_evaluate_and_calibrate_cut_frames_as_predict_does(predictor, crops_run, new_rows, cli, tmp_path):
    manifest = saved(new_rows.drop(columns="_box"), tmp_path / "frames.csv")
    settings = (f"data.manifest={manifest}", "data.detector=yunet")
    expected = np.array([result["score"] for result in predictor.predict(manifest)], float)
    cli("evaluate", crops_run.folder, *settings, "eval.severities=[]")
    (scores_file,) = crops_run.folder.glob("evaluations/*/scores-test.csv")
    np.testing.assert_allclose(pd.read_csv(scores_file)["score"], expected, atol=1e-3)
    calibrated = pad.calibrate(crops_run.folder, tmp_path / "run", *settings, "run.report=false")
    actual = [result["score"] for result in pad.load(calibrated.folder).predict(manifest)]
    np.testing.assert_allclose(np.float64(actual), expected, atol=1e-3)


def test_a_trainer_refuses_frames_cut_with_another_margin(crops_run, nir_manifest):
    data = NIRDataModule(nir_manifest, image_size=32)
    with pytest.raises(PadError, match=r"trained with margin 0\.[12]\d?, but the data has 0\.5"):
        Trainer(logger=False).test(LivenessTask.load_from_checkpoint(crops_run.model), data)


def test_unmeasured_framing_is_a_caveat(crops_manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "_hub_dir", str(tmp_path))
    run = train_tiny("nir", crops_manifest, tmp_path / "run", "data.detector=none", "trainer.max_epochs=1")
    assert any("framing of the training crops" in caveat for caveat in run.result["caveats"])


@pytest.mark.parametrize(("real_scale", "attack_scale"), [(1, 0.8), (0.8, 1)])
def test_every_face_of_comparable_size_must_be_accepted(real_scale, attack_scale, predictor, real_and_attack):
    assert [result["decision"] for result in predictor.predict(real_and_attack)] == ["bona_fide", "attack"]
    panels = []
    for frame, scale in zip(real_and_attack, (real_scale, attack_scale), strict=True):
        small = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        panels.append(
            np.pad(
                small, [((side - size) // 2,) * 2 for side, size in zip((256, 320), small.shape, strict=True)], "edge"
            )
        )
    (result,) = predictor.predict(np.hstack(panels))
    left, right = sorted(result["faces"], key=lambda face: face["box"])
    assert left["box"][2] < 320 < right["box"][0]
    assert (left["decision"], result["decision"]) == ("bona_fide", "attack")
    assert right == {name: result[name] for name in ("score", "probability", "decision", "box")}


def test_a_far_smaller_face_is_listed_and_ignored(predictor, real_and_attack):
    bystander = cv2.resize(ASTRONAUT, (170, 170), interpolation=cv2.INTER_AREA) // 4
    (result,) = predictor.predict(np.hstack([real_and_attack[0], np.pad(bystander[:, :120], ((35, 35), (0, 0)))]))
    assert [face["decision"] == "bona_fide" for face in (result, *result["faces"])] == [True, True, False]


def test_a_refused_face_of_comparable_size_rejects_the_frame(predictor, real_and_attack):
    (result,) = predictor.predict(np.hstack([real_and_attack[0], ASTRONAUT[:150, 110:350][np.r_[[0] * 90, :150]]]))
    left, right = sorted(result["faces"], key=lambda face: face["box"])
    assert (left["decision"], right["refusal"]) == ("bona_fide", "cut_off")
    assert (result["decision"], result["box"]) == ("no_face", right["box"])


@pytest.mark.parametrize(
    ("window", "box"),
    [
        (np.s_[:148], [180, 58, 271, 176]),
        (np.s_[88:], [180, -30, 271, 88]),
        (np.s_[:, :248], [180, 58, 271, 176]),
        (np.s_[:, 203:], [-23, 58, 68, 176]),
    ],
    ids=["bottom", "top", "right", "left"],
)
def test_a_face_with_a_quarter_outside_the_frame_is_refused(window, box, predictor):
    results = predictor.predict([ASTRONAUT[window], ASTRONAUT[window], ASTRONAUT[45:190]], [None, box, None])
    assert [result.get("refusal") == "cut_off" for result in results] == [True, True, False]


@pytest.mark.parametrize(
    ("size", "refusal"),
    [((135, 150), None), ((270, 150), "too_wide"), ((75, 150), "too_tall"), ((640, 440), "whole_frame")],
)
def test_the_onnx_graph_refuses_the_shapes_that_predict_refuses(size, refusal, crops_run, crops_onnx, new_rows):
    image = cv2.resize(cut_face(new_rows.iloc[0]), size)
    (result,) = pad.load(crops_run.folder).predict(image)
    assert result.get("refusal") == refusal
    score, _ = onnxruntime.InferenceSession(crops_onnx).run(None, {"crops": np.float32(image)[None, None]})
    np.testing.assert_allclose(score, np.float64([result["score"]]), atol=0.02)
    assert_same_results(*(pad.load(model, "none").predict(image) for model in (crops_onnx, crops_run.folder)))


def test_a_model_of_grey_images_refuses_colour(crops_run, crops_onnx, new_rows, cli, tmp_path):
    crops = [np.dstack([cut_face(row)] * 3) for _, row in new_rows.iterrows()]
    tinted = [np.uint8(crop * [0.8, 0.9, 1]) for crop in crops]
    for model in (crops_run.folder, crops_onnx):
        assert [result.get("refusal") for result in pad.load(model).predict([crops[0], tinted[0]])] == [None, "colour"]
    paths = [write_image(tmp_path / f"{index}.png", crop) for index, crop in enumerate(tinted)]
    setting = f"data.manifest={saved(new_rows.drop(columns='_box').assign(path=paths), tmp_path / 'm.csv')}"
    assert "data.allow=[colour_images]" in cli("evaluate", crops_run.folder, setting, status=2).err
    run = pad.calibrate(crops_run.folder, tmp_path / "run", setting, "data.allow=[colour_images]", "run.report=false")
    assert any("colour_images" in caveat for caveat in run.result["caveats"])
    assert pad.load(run.folder).predict(tinted[0])[0]["score"] is not None


@pytest.mark.parametrize(
    ("real_count", "attack_count", "cut_off_count", "expected"),
    [
        (15, 10, 0, "attack"),
        (17, 3, 0, "attack"),
        (18, 1, 1, "bona_fide"),
        (17, 2, 1, "attack"),
        (15, 0, 10, "no_face"),
    ],
)
def test_predict_and_rates_by_video_share_one_rule(
    real_count, attack_count, cut_off_count, expected, predictor, real_and_attack, tmp_path
):
    cut_off = ASTRONAUT[88:328, :320].copy()
    frames = list(np.repeat([*real_and_attack, cut_off], [real_count, attack_count, cut_off_count], axis=0))
    video, *stills = predictor.predict([write_video(tmp_path / "a.mkv", frames), *frames])
    assert video["decision"] == expected
    scores = pd.DataFrame(stills).assign(claimed_id="a", test_label="a", is_bonafide=True, attack_type="", video="a")
    np.testing.assert_allclose(per_video(scores)["score"], np.float64([video["score"]]), atol=1e-4)

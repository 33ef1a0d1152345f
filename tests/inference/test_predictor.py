import json
import shutil

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import pad
from pad.capture.cropping import square_window
from pad.checkpoints.model import TrainedModel
from pad.config.run import Run
from pad.data.images import read_image
from pad.data.manifest.manifest import read_captures
from pad.errors import PadError
from pad.labels import ANGLES
from pad.polarization import register
from pad.runs.scores import trials_of
from pad.workflows.export import exporter as export
from tests.support import (
    ROOT,
    assert_same_results,
    contents,
    crops_of,
    file_size_limit,
    rows_of,
    saved,
    train_tiny,
    write_image,
    zero_bytes,
)


@pytest.mark.parametrize("name", ["nir_run", "mwir_run", "svm_run"])
def test_the_score_file_predict_and_onnx_agree(name, request, cli, tmp_path):
    run = request.getfixturevalue(name)
    alone, scores = shutil.copy(run.model, tmp_path), run.scores("test")
    predicted = {own["path"]: own for own in json.loads(cli("predict", alone, run.config.data.manifest, "--json").out)}
    cli("export", alone, "-o", tmp_path / "model.onnx")
    session, manifest = onnxruntime.InferenceSession(tmp_path / "model.onnx"), read_captures(run.config.data.manifest)
    metadata = session.get_modelmeta().custom_metadata_map
    assert float(metadata["threshold"]) == run.result["threshold"]
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()
    from_file = json.loads(cli("predict", tmp_path / "model.onnx", run.config.data.manifest, "--json").out)
    assert_same_results(from_file, list(predicted.values()), 0.02)

    for label, expected in zip(scores["test_label"], scores["score"], strict=True):
        row = manifest.names.tolist().index(label)
        frames = np.stack([read_image(file) for file in manifest.files[row]]).astype(np.float32)
        frames = register(torch.from_numpy(frames)).frames.numpy() if len(frames) == 4 else frames
        crop = frames[:, *square_window(manifest.boxes[row], frames.shape[1:], float(metadata["margin"]))]
        score, decision = session.run(None, {"crops": np.stack([crop, 0 * crop, crop])})
        assert predicted[label]["score"] == pytest.approx(expected, abs=1e-3)
        assert predicted[label]["decision"] == (
            "bona_fide" if predicted[label]["score"] >= run.result["threshold"] else "attack"
        )
        np.testing.assert_allclose(score, [expected, np.nan, expected], atol=0.02)
        assert decision.tolist() == (score.astype(float) >= run.result["threshold"]).tolist()


def test_a_checkpoint_with_zeroed_bytes_is_refused(nir_run, tmp_path):
    for fraction in (0.1, 0.5, 0.9):
        zero_bytes(file := shutil.copy(nir_run.model, tmp_path), int(fraction * nir_run.model.stat().st_size), 4096)
        with pytest.raises(PadError, match=r"model\.ckpt is damaged"):
            pad.load(file)


def test_a_run_table_with_zeroed_bytes_is_refused(nir_run, tmp_path):
    zero_bytes(shutil.copy(nir_run.folder / "seen.csv", tmp_path), 500, 500)
    with pytest.raises(PadError, match=r"seen\.csv is damaged"):
        Run(tmp_path).seen()


def test_a_file_that_disagrees_is_not_written(svm_run, tmp_path, monkeypatch):
    convert = export.trace

    def drifting(part, *arguments):
        graph = convert(part, *arguments)
        if hasattr(part, "scorer"):
            part.scorer.network.bias += 0.1
        return graph

    monkeypatch.setattr(export, "trace", drifting)
    with pytest.raises(PadError, match=r"differ by 0\.1"):
        export.export(svm_run.folder, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_the_earlier_export(svm_run, tmp_path):
    (output := tmp_path / "model.onnx").write_bytes(b"earlier")
    with file_size_limit() as limit:
        limit(5000)
        with pytest.raises(PadError, match="Cannot write"):
            export.export(svm_run.folder, output, overwrite=True)
    assert contents(tmp_path) == {output: b"earlier"}


@pytest.fixture
def face(nir_manifest):
    return crops_of(nir_manifest)[0][0]


@pytest.fixture
def predictor(nir_run):
    return pad.load(nir_run.folder, detector="none")


def test_the_same_face_scores_the_same_in_any_format(predictor, face, tmp_path):
    picture = Image.fromarray(face)
    for mode, name in [
        ("L", "a.PNG"),
        ("RGB", "b.png"),
        ("P", "c.png"),
        ("RGBA", "d.png"),
        ("LA", "e.png"),
        ("RGB", "f.tif"),
        ("L", "g.BMP"),
    ]:
        picture.convert(mode).save(tmp_path / name)
    picture.save(tmp_path / "h.JPG", quality=98)
    results = predictor.predict([tmp_path, face, np.dstack([face] * 3), picture, np.stack([face] * 2)])
    scores = [result["score"] for result in results]
    assert scores[0] is not None
    assert scores.pop(7) == pytest.approx(scores[0], abs=0.02)
    assert scores == pytest.approx([scores[0]] * 12, abs=1e-5)


def test_a_bad_file_does_not_lose_the_others(nir_run, face, cli, tmp_path):
    write_image(tmp_path / "a.png", face)
    (tmp_path / "b.png").write_text("no image")
    write_image(tmp_path / "c.png", 0 * face)
    write_image(tmp_path / "d.png", face.astype(np.uint16) * 257)
    (tmp_path / "e.mp4").write_text("no video")
    ended = cli("predict", nir_run.folder, tmp_path, tmp_path / "missing.png", "--detector", "none", "--json", status=2)
    first, *others = json.loads(ended.out)
    assert first["decision"] in ("bona_fide", "attack")
    assert [(own["decision"], own["score"]) for own in others] == [
        ("error", None),
        ("no_face", None),
        *[("error", None)] * 3,
    ]
    assert all(part in ended.err for part in ("b.png is cut short", "d.png: it is 16-bit", "e.mp4", "missing.png"))


def test_other_bits_in_a_16_bit_file_are_an_error(nir_manifest, face, tmp_path):
    rows = rows_of(nir_manifest)[::3]
    rows["path"] = [
        write_image(tmp_path / f"{i}.png", read_image(path).astype(np.uint16) * 16)
        for i, path in enumerate(rows["path"])
    ]
    predictor = pad.load(train_tiny("nir", saved(rows, tmp_path / "m.csv"), tmp_path / "run").folder, "none")
    results = predictor.predict([face.astype(np.uint16) * factor for factor in (16, 256, 1)])
    assert ["another bit depth" in result.get("error", "") for result in results] == [False, True, True]


def test_a_video_gets_one_decision_from_its_lit_frames(predictor, face, tmp_path):
    face = face[: len(face) // 2 * 2, : len(face) // 2 * 2]  # the writer takes even sides
    video = cv2.VideoWriter(str(tmp_path / "a.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 10, face.shape[::-1], False)
    for index in range(20):
        video.write(face * np.uint8(index % 2))
    video.release()
    result, still = predictor.predict([tmp_path / "a.avi", face])
    assert (result["frames"], result["frames_with_face"]) == (20, 10)
    assert result["score"] == pytest.approx(still["score"], abs=1e-4)


def test_a_model_from_boxes_asks_for_boxes_or_a_detector(nir_run, predictor, face):
    with pytest.raises(PadError, match="--detector"):
        pad.load(nir_run.folder).predict(face)
    face = cv2.resize(face, (150, 150))
    (boxed,) = pad.load(nir_run.folder).predict([np.pad(face, 20)], boxes=[(45, 45, 145, 145)])
    assert boxed["score"] is not None
    assert boxed["score"] == pytest.approx(predictor.predict(face)[0]["score"])


def test_mwir_frames_are_put_in_order_by_their_names(svm_run, mwir_manifest, tmp_path):
    frames, predictor = crops_of(mwir_manifest)[0], pad.load(svm_run.folder, "none")
    files = [str(write_image(tmp_path / f"a_{angle}.png", frame)) for angle, frame in zip(ANGLES, frames, strict=True)]
    forms = [
        files,
        sorted(files),
        [files],
        np.stack([read_image(file) for file in files]),
        tmp_path,
    ]
    scores = [predictor.predict(form)[0]["score"] for form in forms]
    assert scores[0] is not None
    assert scores == pytest.approx([scores[0]] * 5, abs=1e-4)
    assert {result["decision"] for result in predictor.predict(files[:3])} == {"error"}


def test_export_refuses_a_model_that_ranks_validation_backwards(svm_run, cli, tmp_path):
    model, scores = TrainedModel.load(svm_run.model), svm_run.scores("val")
    model.calibrate(trials_of(scores.assign(score=np.where(scores["is_bonafide"], -1.0, 1.0))), threshold=0.0)
    model.save(checkpoint := tmp_path / "backwards.ckpt", {})
    command = ("export", checkpoint, "-o", output := tmp_path / "model.onnx")
    assert "AUC of 0.00" in cli(*command, status=2).err
    assert not output.exists()
    cli(*command, "data.allow=[inverted_ranking]")
    assert "inverted_ranking" in onnxruntime.InferenceSession(output).get_modelmeta().custom_metadata_map["caveats"]
    assert "only the key data.allow" in cli(*command, "data.margin=1", status=2).err


def test_export_replaces_only_its_own_file_unless_asked(svm_run, nir_onnx, cli, tmp_path):
    command = ("export", svm_run.folder, "-o", output := tmp_path / "model.onnx")
    for content in (b"not a model", nir_onnx.read_bytes()):
        output.write_bytes(content)
        assert "--overwrite" in cli(*command, status=2).err
        assert output.read_bytes() == content
    cli(*command, "--overwrite")
    cli(*command)
    assert pad.load(output).threshold == svm_run.result["threshold"]

"""`pad predict model.onnx`. Other kinds of model are compared with their runs in the tests that export them."""

import json
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

import pad
from pad.checkpoints.model import TrainedModel
from pad.errors import PadError
from pad.inference.onnx_file import as_text, from_text
from pad.inference.onnx_model import describe
from pad.modalities import NIR
from pad.models.detectors.yunet import yunet_weights
from tests.support import ROOT, assert_same_results, crops_of, write_image, write_video

LIBRARIES = {"torch", "lightning", "timm", "kornia", "scipy", "matplotlib", "onnx", "pandas", "tifffile"}


@pytest.fixture(scope="module")
def face(nir_manifest):
    return crops_of(nir_manifest)[0][0]


def metadata_of(model):
    return {entry.key: entry.value for entry in model.metadata_props}


def description_of(file):
    return json.loads(metadata_of(onnx.load(file))["pad_predict"])


def rewritten(file, output, **changes):
    """A copy with another description and a checksum that fits it, written by the onnx package."""
    model, text = onnx.load(file), json.dumps(description_of(file) | changes)
    parts = (part.SerializeToString() for part in (*model.graph.node, *model.graph.initializer))
    digest = xxhash.xxh3_64_hexdigest(text.encode() + b"".join(parts))
    onnx.helper.set_model_props(model, metadata_of(model) | {"pad_predict": text, "pad_digest": digest})
    onnx.save(model, output)
    return output


def test_every_kind_of_input_gets_the_runs_result(nir_run, nir_onnx, face, cli, tmp_path):
    images = {
        "face.png": face,
        "colour.jpg": np.dstack([face] * 3),
        "large.png": cv2.resize(face, (900, 700)),
        "dark.png": 0 * face,
        "deep.png": face.astype(np.uint16) * 257,
        "deep and dark.png": np.zeros(face.shape, np.uint16),
        "float.tif": np.float32(face / 255),
        "tiny.png": cv2.resize(face, (9, 9)),
        "pixel.png": face[50:51, 50:51],
        "line.png": face[50:51],
        "stripes.png": np.uint8(np.indices((90, 90))[0] // 9 % 2 * 200),
    }
    for name, image in images.items():
        write_image(tmp_path / name, image)
    write_video(tmp_path / "pulsed.mkv", [face, 0 * face] * 6)
    write_video(tmp_path / "unlit.mkv", [face, *[0 * face] * 5])
    (tmp_path / "text.png").write_text("no image")
    for options in ([], ["--rotate", "90"]):
        inputs = (tmp_path, tmp_path / "missing.png", "--detector", "none", "--json", *options)
        ours, theirs = (cli("predict", model, *inputs, status=2) for model in (nir_onnx, nir_run.folder))
        assert_same_results(json.loads(ours.out), results := json.loads(theirs.out))
        assert ours.err == theirs.err
    assert {own.get("refusal") for own in results} >= {None, "blank", "too_small", "not_a_face"}
    assert "float.tif: it is floating-point" in ours.err
    assert "deep and dark.png: it is 16-bit" in ours.err
    with pytest.raises(PadError, match="trained from given boxes"):
        pad.load(nir_onnx).predict(face)


def test_torch_is_not_imported_and_no_telemetry_is_sent(nir_onnx, nir_manifest, face, tmp_path):
    write_image(tmp_path / "a.png", face)
    write_video(tmp_path / "a.mkv", [face] * 12)
    script = f"""
import os, sys
del os.environ["ORT_DISABLE_TELEMETRY"]
sys.addaudithook(lambda event, names: event == "import" and names[0] == "onnxruntime" and
    print(os.environ.get("ORT_DISABLE_TELEMETRY") or os._exit(1)))
from pad.cli import app
for source in sys.argv[2:]:
    app(["predict", sys.argv[1], source, "--detector", "none"], standalone_mode=False)
    print("imported", sorted({LIBRARIES} & set(sys.modules)))
"""
    command = [sys.executable, "-c", script, nir_onnx, tmp_path, nir_manifest]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout.splitlines()
    assert lines[0] == "1"
    assert [line for line in lines if line.startswith("imported")] == ["imported []", "imported ['pandas']"]


@pytest.mark.usefixtures("yunet")
def test_yunet_travels_in_the_file(nir_run, nir_onnx, tmp_path, monkeypatch):
    frames = [data.astronaut(), np.tile(np.arange(250, dtype=np.uint8), (100, 1))]
    expected, model = pad.load(nir_run.folder, "yunet").predict(frames), TrainedModel.load(nir_run.model)
    assert [own.get("refusal") == "not_found" for own in expected] == [False, True]
    model.yunet = yunet_weights()
    weights = describe(model, b"", None)["yunet"]
    monkeypatch.setattr("pad.models.detectors.yunet.yunet_weights", None)
    predictor = pad.load(rewritten(nir_onnx, tmp_path / "a.onnx", yunet=weights), "yunet")
    assert_same_results(predictor.predict(frames), expected)
    weights.popitem()
    with pytest.raises(PadError, match="weights of YuNet"):
        pad.load(rewritten(nir_onnx, tmp_path / "a.onnx", yunet=weights), "yunet").predict(frames)


def test_a_modality_with_its_own_reading_is_sent_to_the_run(nir_run, nir_onnx, tmp_path):
    class Inverted(NIR):
        def develop(self, frames):
            return 255 - frames

    model = TrainedModel.load(nir_run.model)
    model.modality = Inverted()
    file = rewritten(nir_onnx, tmp_path / "a.onnx", own_code=describe(model, b"", None)["own_code"])
    with pytest.raises(PadError, match=r"its own `develop`.* --trust-code"):
        pad.load(file)


@pytest.mark.parametrize(
    ("dropped", "added", "message"),
    [
        (["pad_predict", "pad_digest"], {}, "from an earlier pad.* `pad export RUN -o a.onnx`"),
        (["format", "modality", "pad_predict"], {}, "not written by `pad export`"),
        ([], {"format": "99"}, "Upgrade pad"),
        ([], {"format": "two"}, "is damaged"),
        ([], {"pad_predict": "{}"}, "checksum"),
    ],
)
def test_a_file_from_elsewhere_gets_one_error(dropped, added, message, nir_onnx, tmp_path):
    model = onnx.load(nir_onnx)
    onnx.helper.set_model_props(
        model, {key: own for key, own in metadata_of(model).items() if key not in dropped} | added
    )
    onnx.save(model, tmp_path / "a.onnx")
    with pytest.raises(PadError, match=message):
        pad.load(tmp_path / "a.onnx")


def test_a_damaged_file_gets_one_error(nir_onnx, cli, tmp_path):
    content, file = nir_onnx.read_bytes(), tmp_path / "a.onnx"
    assert "no such file" in cli("predict", file, "a.png", status=2).err
    weights = max((own.raw_data for own in onnx.load(nir_onnx).graph.initializer), key=len)
    flipped = content.replace(weights, bytes([weights[0] ^ 1]) + weights[1:])
    invalid_utf8 = content.replace(b'"first_part"', b'"first_par\xff"')
    for damaged in (b"", b"no model", content[: len(content) // 2], content[:-5], flipped, invalid_utf8):
        file.write_bytes(damaged)
        (line,) = cli("predict", file, "a.png", status=2).err.splitlines()
        assert line.startswith(f"Error: {file} is damaged")
    assert "on the CPU" in cli("predict", nir_onnx, "a.png", "--device", "cuda", status=2).err


def test_a_file_may_be_saved_again_with_more_metadata(nir_onnx, face, tmp_path):
    model = onnx.load(nir_onnx)
    model.metadata_props.add(key="door", value="east")
    onnx.checker.check_model(model)
    onnx.save(model, tmp_path / "A.ONNX")
    assert pad.load(tmp_path / "A.ONNX", "none").predict(face) == pad.load(nir_onnx, "none").predict(face)


def test_a_graph_cannot_read_other_files(nir_onnx, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    resizing = onnx.load_from_string(from_text(description_of(nir_onnx)["resizing"]))
    tensor = next(own for own in resizing.graph.initializer if own.data_type == own.FLOAT and own.raw_data)
    (tmp_path / "other").write_bytes(content := tensor.raw_data)
    for location in ("other", str(tmp_path / "other")):
        tensor.raw_data = content
        onnx.external_data_helper.set_external_data(tensor, location)
        tensor.ClearField("raw_data")
        with pytest.raises(PadError, match="is damaged"):
            pad.load(rewritten(nir_onnx, tmp_path / "a.onnx", resizing=as_text(resizing.SerializeToString())))


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    5,
    10**30,
    float("nan"),
    "",
    "\x1b[2J",
    "StreamReader",
    "PolarizerReader",
    "uint8+uint8",
]
ODD_VALUES += [[], [1, 2], [[1], 2], ["a", "b"], [float("inf")] * 2, {}, {"a": [[-1], ""]}, {"a": 1}]


@given(st.data())
def test_any_value_in_the_metadata_works_or_gets_one_error(nir_onnx, face, tmp_path_factory, data):
    key, value = data.draw(st.sampled_from(sorted(description_of(nir_onnx)))), data.draw(st.sampled_from(ODD_VALUES))
    file = rewritten(nir_onnx, tmp_path_factory.getbasetemp() / "odd.onnx", **{key: value})
    try:
        outcome = json.dumps(pad.load(file, "none").predict(face), allow_nan=False)
    except PadError as error:
        outcome = str(error)
    assert outcome.isprintable()

"""Every form of input that `predict` accepts gives the result of the equivalent file."""

import base64
import io

import numpy as np
import pytest
import tifffile
from PIL import Image

import pad
from pad.capture.decoding.images import picture_of, read_picture
from pad.config.data import modality_of
from pad.data.images import read_image
from pad.errors import PadError
from pad.inference.inputs import items_of
from tests.support import assert_same_results, crops_of, random_image, tiny, write_video

COLOUR = random_image(0, (40, 48, 3))
SIXTEEN_BIT = random_image(1, dtype=np.uint16, high=65536)


def build_modality(recipe="nir", *overrides):
    return modality_of(tiny(recipe, "unused.csv", *overrides))


def decode_inputs(inputs, modality=None):
    """The images of each capture."""
    items = items_of(inputs, None, modality or build_modality(), read_manifest=None)
    return [[picture_of(source) for source in capture.sources] for item in items for capture in item.captures()]


def drop_paths(results):
    return [result | {"path": None} for result in results]


@pytest.fixture(scope="module")
def model(nir_run):
    return pad.load(nir_run.folder, detector="none")


@pytest.fixture(scope="module")
def faces(nir_manifest):
    return [np.asarray(Image.fromarray(crop[0]).resize((96, 96))) for crop in crops_of(nir_manifest)[:12:3]]


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, ".png") for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")),
        *((mode, ".tif") for mode in ("PA", "I", "F", "I;16B")),
        ("I;16", ".pgm"),
        ("CMYK", ".jpg"),
    ],
)
def test_pil_image_equals_its_file(mode, suffix, tmp_path):
    if mode.startswith(("I", "F")):
        image = Image.fromarray(SIXTEEN_BIT.astype({"I": "i4", "F": "f4", "I;16": "<u2", "I;16B": ">u2"}[mode]))
    else:
        image = Image.fromarray(COLOUR).convert(mode)
    image.save(path := tmp_path / f"a{suffix}")
    ((actual,),), expected = decode_inputs(Image.open(path)), read_picture(path)
    assert actual.depth == expected.depth
    np.testing.assert_allclose(actual.rgb.astype(float), expected.rgb, atol=2 if suffix == ".jpg" else 0)


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_pil_mode_gives_the_grey_levels(mode):
    levels = np.uint8([[0, 255]] if mode == "1" else [[0, 51, 153, 255]])
    intermediate_mode = {"La": "LA", "RGBa": "RGBA", "LAB": "RGB", "HSV": "RGB"}.get(mode, "L")
    image = Image.fromarray(levels).convert("I" if mode.startswith("I") else intermediate_mode).convert(mode)
    np.testing.assert_allclose(decode_inputs(image)[0][0].grey.astype(float), levels, atol=1)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".avif"])
@pytest.mark.parametrize("orientation", [2, 6, 7])
def test_pil_image_and_file_have_the_same_orientation(suffix, orientation, tmp_path):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(COLOUR[..., 0]).save(path := tmp_path / f"a{suffix}", exif=exif)
    expected = read_image(path)
    assert expected.shape == ((40, 48) if orientation == 2 else (48, 40))
    np.testing.assert_allclose(np.int16(decode_inputs(Image.open(path))[0][0].grey), expected, atol=2)


def test_in_memory_forms_get_the_score_of_the_file(model, faces, tmp_path):
    image = Image.fromarray(faces[0]).convert("RGB").quantize(256)
    image.save(path := tmp_path / "a.png")
    image.save(written := io.BytesIO(), "PNG")
    expected, content = drop_paths(model.predict(path)), path.read_bytes()
    assert expected[0]["score"] is not None
    with path.open("rb") as file:
        for value in (image, content, bytearray(content), memoryview(content), io.BytesIO(content), written, file):
            assert_same_results(model.predict(value), expected)
    assert_same_results(model.predict([image, content, written]), expected * 3)


@pytest.mark.parametrize("suffix", [".mkv", ".mp4", ".avi", ".tif"])
def test_video_content_gets_the_score_of_the_file(suffix, model, faces, tmp_path):
    path = tmp_path / f"a{suffix}"
    if suffix == ".tif":
        tifffile.imwrite(path, np.stack(faces), photometric="minisblack")
    else:
        write_video(path, faces, "gray", "libx264", qp="0")
    expected = drop_paths(model.predict(path))
    assert expected[0]["frames"] == len(faces)
    assert_same_results(model.predict(path.read_bytes()), expected)


def test_unreadable_content_does_not_affect_other_results(model, faces):
    Image.fromarray(faces[0]).save(file := io.BytesIO(), "PNG")
    truncated = file.getvalue()[:500]
    results = model.predict([b"", truncated, Image.open(io.BytesIO(truncated)), io.StringIO("text"), file])
    assert [result["decision"] == "error" for result in results] == [True] * 4 + [False]


def test_generator_may_reuse_its_array(model, faces):
    def generate_frames():
        buffer = np.empty_like(faces[0])
        for face in faces:
            buffer[:] = face
            yield buffer

    expected = model.predict(faces)
    assert len({result["score"] for result in expected}) > 1
    assert_same_results(model.predict(generate_frames()), expected)


@pytest.mark.parametrize(
    ("settings", "wrap"),
    [
        (["nir"], lambda buffer: buffer[:1]),
        (["nir"], lambda buffer: Image.fromarray(buffer[0])),
        (["nir", "data.streams=[ir,depth]"], lambda buffer: {"ir": buffer[0], "depth": buffer[1]}),
        (["nir", "data.streams=[ir,depth]"], lambda buffer: [buffer[0], buffer[1]]),
        (["mwir"], list),
        (["mwir"], lambda buffer: buffer),
    ],
)
def test_generator_may_reuse_nested_arrays(settings, wrap):
    def generate_captures():
        buffer = np.empty((4, 8, 8), np.uint8)
        for level in range(3):
            buffer[:] = level
            yield wrap(buffer)

    captures = decode_inputs(generate_captures(), build_modality(*settings))
    assert [{image.grey.max() for image in images} for images in captures] == [{0}, {1}, {2}]


@pytest.mark.parametrize("text", [base64.b64encode(COLOUR).decode(), "x" * 300, "x" * 10**6 + ".csv", "a\0b"], ids=len)
def test_string_that_is_not_a_path_gives_one_short_error(text, model):
    (result,) = model.predict(text)
    assert "is not a path" in result["error"]
    assert len(str(result)) < 350


def test_directory_scores_readable_formats_and_names_the_others(model, faces, tmp_path, cli):
    (directory := tmp_path / "live").mkdir()
    image = Image.fromarray(faces[0])
    image.save(directory / "a.jfif", quality=100)
    image.save(directory / "b.avif", quality=100)
    (directory / "c.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64))
    (directory / "notes.md").write_text("not an image")
    jfif, avif, heic = model.predict(directory)
    assert [jfif["score"], avif["score"]] == pytest.approx([model.predict(image)[0]["score"]] * 2, abs=0.02)
    assert "c.HEIC is in an unsupported format" in heic["error"]
    output = cli("index", tmp_path, "--pattern", "{label}/{participant}.*", "-o", tmp_path / "manifest.csv")
    assert "2 bona fide" in output.out
    assert "unsupported formats: live/c.HEIC" in output.err


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp", ".avif"])
def test_animation_is_not_reduced_to_its_first_frame(suffix, tmp_path):
    first, *others = (Image.fromarray(random_image(seed)).convert("RGB") for seed in range(3))
    first.save(path := tmp_path / f"a{suffix}", save_all=True, append_images=others)
    with pytest.raises(PadError, match="is an animation"):
        read_image(path)

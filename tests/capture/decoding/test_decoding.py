"""Layouts of TIFF, JPEG, video and text that a careless reader gets wrong in silence."""

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from skimage import data

from pad.capture.decoding.videos import Video
from pad.data.images import read_image
from pad.errors import PadError
from pad.utils.files import read_text
from tests.support import random_image, write_video

DEEP = random_image(0, dtype=np.uint16, high=65536)
COLOUR = random_image(1, (40, 48, 3), np.uint16, high=65536)
LUMA = COLOUR @ [0.299, 0.587, 0.114]


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (COLOUR.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, LUMA),
        (COLOUR, {"photometric": "rgb", "byteorder": ">", "tile": (16, 16)}, LUMA),
        (np.dstack([COLOUR, np.full_like(DEEP, 65535)]), {"photometric": "rgb"}, LUMA),
        (65535 - DEEP, {"photometric": "miniswhite"}, DEEP),
        (DEEP, {"compression": "lzw", "predictor": True, "bigtiff": True}, DEEP),
        (np.dstack([DEEP] * 3), {"photometric": "minisblack", "planarconfig": "contig"}, DEEP),
    ],
)
def test_tiff_layouts_give_their_brightness(stored, options, expected, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    image = read_image(tmp_path / "a.tif")
    assert image.dtype == np.uint16
    np.testing.assert_allclose(image, expected, atol=3)


@pytest.mark.parametrize(
    ("stored", "options", "message"),
    [
        (np.dstack([COLOUR, DEEP]), {"photometric": "rgb"}, "4 samples"),
        (np.dstack([COLOUR, DEEP]), {"photometric": "minisblack", "planarconfig": "contig"}, "4 samples"),
        (np.dstack([COLOUR, DEEP]), {"photometric": "separated"}, "SEPARATED"),
        (np.stack([DEEP, DEEP // 2]), {"photometric": "minisblack"}, "several pages"),
        (np.stack([DEEP, DEEP // 2]), {"imagej": True, "truncate": True}, "several pages"),
        (DEEP.astype(np.float32), {"photometric": "miniswhite"}, "MinIsWhite"),
    ],
)
def test_a_tiff_that_is_not_one_image_is_refused_by_name(stored, options, message, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    with pytest.raises(PadError, match=f"a.tif .*{message}"):
        read_image(tmp_path / "a.tif")


def test_a_thumbnail_is_no_second_page(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(DEEP[::4, ::4], subfiletype=1)
        file.write(DEEP)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), DEEP)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_upright_as_pillow_turns_it(orientation, tmp_path):
    picture = Image.fromarray(pixels := random_image(0))
    picture.getexif()[274] = orientation
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=[(274, "H", 1, orientation, True)])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), ImageOps.exif_transpose(picture))


@pytest.mark.parametrize(("mode", "compression"), [("P", None), ("1", None), ("LA", None), ("YCbCr", "jpeg")])
def test_pillows_tiffs_read_as_pillow_reads_them(mode, compression, tmp_path):
    Image.fromarray(data.astronaut()).convert(mode).save(tmp_path / "a.tif", compression=compression)
    expected = np.asarray(Image.open(tmp_path / "a.tif").convert("RGB").convert("L"), int)
    assert np.abs(read_image(tmp_path / "a.tif") - expected).mean() < 0.5


@pytest.mark.parametrize("options", [[], [cv2.IMWRITE_JPEG_PROGRESSIVE, 1], [cv2.IMWRITE_JPEG_RST_INTERVAL, 4]])
def test_a_jpeg_with_lost_data_is_refused_and_one_with_padding_is_not(options, tmp_path):
    whole, file = cv2.imencode(".jpg", data.astronaut(), options)[1].tobytes(), tmp_path / "a.jpg"
    half, end = whole[: len(whole) // 2], whole[-2:]
    for damaged in (half + bytes(len(half)), half + bytes(len(half)) + end, half + end):
        file.write_bytes(damaged)
        with pytest.raises(PadError, match="damaged"):
            read_image(file)
    for sound in (whole + bytes(999), whole[:-2] + bytes(3) + end):
        file.write_bytes(sound)
        assert read_image(file).shape == (512, 512)


def read_video(path):
    return [picture.grey for picture in Video(path)]


@pytest.mark.parametrize(("layout", "bits"), [("gray", 8), ("gray10le", 10), ("gray12le", 12), ("gray16le", 16)])
def test_grey_video_keeps_every_count(layout, bits, tmp_path):
    frames = [random_image(seed, dtype=np.uint8 if bits == 8 else np.uint16, high=2**bits) for seed in range(3)]
    np.testing.assert_array_equal(
        list(read_video(write_video(tmp_path / "a.mkv", frames, layout))), frames, strict=True
    )


def test_deep_colour_video_stays_deep(tmp_path):
    (frame,) = read_video(write_video(tmp_path / "a.mkv", [DEEP], "yuv444p16le"))
    assert np.corrcoef(frame.ravel(), DEEP.ravel())[0, 1] > 0.9999
    assert len(np.unique(frame)) > 1000


@pytest.mark.parametrize("suffix", [".mkv", ".avi"])
def test_a_video_cut_short_is_an_error(suffix, tmp_path):
    file = write_video(tmp_path / f"a{suffix}", [random_image(seed) for seed in range(60)], "gray")
    assert len(read_video(file)) == 60
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(PadError, match="cut short"):
        read_video(file)


@given(text=st.text(st.characters(exclude_categories=["Cs", "Cc", "Cf"]), min_size=1))
@example(text="is_bonafide,score\n1,0.4\n0,\N{MINUS SIGN}0.4")
@example(text="# coding: cp1252\n\N{MINUS SIGN}")
def test_valid_utf_8_is_read_as_utf_8(text, tmp_path_factory):
    (file := tmp_path_factory.getbasetemp() / "text.csv").write_bytes(text.encode())
    assert read_text(file, 1 << 20) == text

"""Intact JPEG files of every coding process decode, and those with lost data are rejected."""

import io

import cv2
import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps
from skimage import data

from pad.capture.decoding.images import decode_image
from pad.data.images import read_image
from pad.errors import PadError
from tests.support import shared

RGB = data.astronaut()[:256, 128:320]
GREY = np.asarray(Image.fromarray(RGB).convert("L"))
END_MARKER = b"\xff\xd9"


def encode_with_pillow(mode="RGB", **options):
    Image.fromarray(RGB).convert(mode).save(file := io.BytesIO(), "JPEG", quality=98, subsampling=0, **options)
    return file.getvalue(), RGB if mode != "L" else GREY, 3


def encode_with_imagecodecs(pixels, bits, lossless):
    pixels = pixels if bits == 8 else (pixels.astype(np.uint16) << (bits - 8)) + 1
    content = imagecodecs.jpeg8_encode(pixels, level=98, bitspersample=bits, lossless=lossless, subsampling="444")
    return bytes(content), pixels, 0 if lossless else 4


ENCODINGS = {
    "baseline": encode_with_pillow(),
    "optimized": encode_with_pillow("L", optimize=True),
    "progressive": encode_with_pillow(progressive=True),
    "restart markers": encode_with_pillow(restart_marker_rows=1),
    "cmyk": encode_with_pillow("CMYK"),
    "12-bit grey": encode_with_imagecodecs(GREY, 12, False),
    "12-bit colour": encode_with_imagecodecs(RGB, 12, False),
    "lossless grey": encode_with_imagecodecs(GREY, 8, True),
    "lossless colour": encode_with_imagecodecs(RGB, 8, True),
    "lossless 12-bit": encode_with_imagecodecs(GREY, 12, True),
    "lossless 16-bit colour": encode_with_imagecodecs(RGB, 16, True),
}


def pad_header(content):
    offset = content.index(b"\xff\xc4")
    return content[:offset] + bytes(40) + content[offset:]


@pytest.mark.parametrize("name", ["padded.jpg", "lossless.jpg"])
def test_quadrant_levels(name, capfd):
    image = read_image(shared(f"failing/{name}"))
    height, width = image.shape
    levels = image[height // 4 :: height // 2, width // 4 :: width // 2].ravel()
    np.testing.assert_allclose(levels, [40, 100, 160, 220], atol=2 if name == "padded.jpg" else 0)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", ENCODINGS)
def test_intact_file_decodes_with_any_padding(name):
    content, expected, tolerance = ENCODINGS[name]
    image = decode_image(content, name)
    pixels = image.grey if expected.ndim == 2 else image.rgb.transpose(1, 2, 0)
    assert pixels.dtype == expected.dtype
    assert np.abs(pixels.astype(int) - expected).mean() <= tolerance
    padded_files = [content[:-2] + padding + END_MARKER for padding in (bytes(24), bytes(5000), b"\xff" * 30)]
    padded_files += [pad_header(content), content + bytes(99), content.replace(b"\xff\xd3", bytes(20) + b"\xff\xd3")]
    for padded in padded_files:
        np.testing.assert_array_equal(decode_image(padded, name).rgb, image.rgb)


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize("fraction", [0.001, 0.5, 0.98])
def test_lost_data_is_rejected(name, fraction):
    content = ENCODINGS[name][0]
    prefix = content[: int(fraction * len(content))]
    for tail in (b"", END_MARKER, bytes(len(content)), bytes(len(content)) + END_MARKER):
        with pytest.raises(PadError, match="damaged"):
            decode_image(prefix + tail, name)


def test_header_padding_does_not_hide_lost_data():
    content = ENCODINGS["baseline"][0].replace(b"\xff\xc4", b"\0\0\xff\xc4", 1)
    with pytest.raises(PadError, match="damaged"):
        decode_image(content[: len(content) // 2] + END_MARKER, "a.jpg")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_applies_to_12_bit_files(orientation):
    content, pixels, _ = ENCODINGS["lossless 12-bit"]
    reference = Image.fromarray(pixels)
    reference.getexif()[274] = orientation
    exif = reference.getexif().tobytes()
    content = content[:2] + b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif + content[2:]
    np.testing.assert_array_equal(decode_image(content, "a.jpg").grey, ImageOps.exif_transpose(reference))


@pytest.mark.parametrize("name", [name for name in ENCODINGS if "-bit" not in name])
@pytest.mark.parametrize("extraneous_bytes", [b"", b"\1" * 9])
def test_pixels_equal_those_of_opencv(name, extraneous_bytes):
    """Stored digests and cached crops depend on the exact values."""
    content = ENCODINGS[name][0]
    expected = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_ANYCOLOR)
    image = decode_image(content[:-2] + extraneous_bytes + END_MARKER, name)
    np.testing.assert_array_equal(image.grey if expected.ndim == 2 else image.rgb[::-1].transpose(1, 2, 0), expected)


@pytest.mark.parametrize("exif", [b"", b"MM\0*", b"no TIFF header"])
def test_damaged_exif_is_ignored(exif):
    content = ENCODINGS["baseline"][0]
    damaged = content[:2] + b"\xff\xe1" + (len(exif) + 8).to_bytes(2) + b"Exif\0\0" + exif + content[2:]
    np.testing.assert_array_equal(decode_image(damaged, "a.jpg").rgb, decode_image(content, "a.jpg").rgb)

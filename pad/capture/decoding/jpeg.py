"""JPEG files. Most decoders fill in lost data without an error. simplejpeg reports it, so it decodes every file."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from pad.capture.decoding.decoded_image import DecodedImage, apply_exif_orientation, validate_image_size

_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")  # those that start a segment with a length
_START_OF_FRAME = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_START_OF_SCAN = 0xDA
_EXIF_SEGMENT = re.compile(rb"\xff\xe1..Exif\0\0", re.DOTALL)
_RESTART_OR_END = re.compile(rb"(\xff[\xd0-\xd7\xd9])")
_MAX_TRAILING_ZEROS = 3  # zero bytes that entropy-coded data may end with, as opposed to padding
# simplejpeg raises ValueError for lost data and for harmless warnings alike, so only the message distinguishes them.
# Webcams leave up to 9 extraneous bytes in intact frames.
_DATA_LOSS = re.compile(r"Premature end|Corrupt JPEG data: (?!\d extraneous)")


def decode_jpeg(content: bytes, name: str) -> DecodedImage | None:
    """None if the header is incomplete or image data is lost."""
    segments, scans = _split_header(content)
    frame = next((segment for segment in segments if segment[1] in _START_OF_FRAME and segment[9:]), None)
    if frame is None or not scans:
        return None
    precision, height, width, component_count = struct.unpack_from(">BHHB", frame, 4)
    validate_image_size(width, height, name)
    # simplejpeg accepts only a precision of 8. The entropy coding that it validates does not depend on that field.
    header_8_bit = b"".join(frame[:4] + b"\x08" + frame[5:] if segment is frame else segment for segment in segments)
    colorspace = {3: "RGB", 4: "CMYK"}.get(component_count, "GRAY")
    for candidate in _strip_padding(scans):
        try:
            pixels = simplejpeg.decode_jpeg(header_8_bit + candidate, colorspace)
        except ValueError as error:
            if _DATA_LOSS.search(str(error)):
                continue
            pixels = None
        if pixels is None or precision != 8:
            import imagecodecs  # optional on a host that reads only 8-bit files

            try:
                pixels = imagecodecs.jpeg8_decode(b"".join([*segments, candidate]))
            except imagecodecs.Jpeg8Error:
                return None
        if colorspace == "CMYK" and precision == 8:
            pixels = _convert_cmyk_to_rgb(pixels)
        return DecodedImage(apply_exif_orientation(pixels, _read_orientation(segments)), name)
    return None


def _split_header(content: bytes) -> tuple[list[bytes], bytes]:
    """The header's segments without any padding between them, and the scans."""
    segments, offset = [content[:2]], 2
    while (marker := _MARKER.search(content, offset)) and marker[1][0] != _START_OF_SCAN:
        offset = marker.end() + max(2, int.from_bytes(content[marker.end() : marker.end() + 2]))
        segments.append(content[marker.start() : offset])
    return segments, content[marker.start() :] if marker else b""


def _strip_padding(scans: bytes) -> Iterator[bytes]:
    """`scans` unchanged, and then with each possible length of zero padding removed.

    Zeros that replace lost data also decode as pixels. Unlike padding, they leave the image incomplete when they are
    removed.
    """
    yield scans
    parts = _RESTART_OR_END.split(scans)
    for zero_count in range(_MAX_TRAILING_ZEROS + 1):
        yield b"".join(part[: len(part.rstrip(b"\0")) + zero_count] for part in parts)


def _convert_cmyk_to_rgb(pixels: np.ndarray) -> np.ndarray:
    """With OpenCV's rounding, which cached crops and stored digests depend on. JPEG stores inverted inks."""
    inks, black = np.split(pixels.astype(np.uint16), [3], axis=2)
    return (black - ((255 - inks) * black >> 8)).astype(np.uint8)


def _read_orientation(segments: list[bytes]) -> int | None:
    exif = Image.Exif()
    with suppress(Exception):  # Pillow raises many types for damaged metadata, which does not affect the pixels
        exif.load(next((segment[4:] for segment in segments if _EXIF_SEGMENT.match(segment)), b""))
        return int(exif.get(ExifTags.Base.Orientation, 1))
    return None

"""Decoding images upright and at their own depth, and finding a box in them."""

import io
from pathlib import Path

import cv2
import imagesize
import numpy as np
from PIL import ExifTags, Image

from pad.capture.decoding.decoded_image import BYTES_NAME, DecodedImage, apply_exif_orientation, validate_image_size
from pad.capture.decoding.jpeg import decode_jpeg
from pad.capture.files import UNSUPPORTED_SUFFIXES
from pad.errors import PadError

MAX_FILE_BYTES = 2 << 30
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_START = b"\xff\xd8"
_AVIF_BRANDS = (b"ftypavif", b"ftypavis")

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # our own errors name the file


ImageSource = str | bytes | np.ndarray | DecodedImage  # `str` is the path of a file, and `bytes` its content


def picture_of(source: ImageSource) -> DecodedImage:
    if isinstance(source, DecodedImage):
        return source
    if isinstance(source, bytes):
        return decode_image(source, BYTES_NAME)
    return read_picture(source) if isinstance(source, str) else DecodedImage(source)


def read_picture(path: str | Path) -> DecodedImage:
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise PadError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GB for an image")
        content = Path(path).read_bytes()
    except OSError as error:
        raise PadError(f"{path}: {error.strerror}") from error
    return decode_image(content, str(path))


def decode_image(content: bytes, name: str) -> DecodedImage:
    """`content` is that of an image file, which error messages call `name`."""
    if content.startswith(TIFF_SIGNATURES):
        from pad.capture.decoding.tiff import decode_tiff  # tifffile takes 0.04 s to import

        return decode_tiff(content, name)
    picture = decode_jpeg(content, name) if content.startswith(_JPEG_START) else _decode_with_opencv(content, name)
    if picture is not None:
        return picture
    if name.lower().endswith(UNSUPPORTED_SUFFIXES):
        raise PadError(f"{name} is in an unsupported format. Convert an image to PNG or TIFF, and a video to MKV")
    raise PadError(f"{name} is cut short, damaged or not an image")


def _decode_with_opencv(content: bytes, name: str) -> DecodedImage | None:
    width, height = imagesize.get(io.BytesIO(content), exif_rotation=False)
    validate_image_size(width, height, name)
    if width <= 0:
        return None
    # OpenCV ignores AVIF's rotation and mirror properties, which Pillow reports as an EXIF orientation.
    is_avif = content[4:12] in _AVIF_BRANDS
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR  # unlike IMREAD_UNCHANGED, these honour EXIF
    flags |= cv2.IMREAD_IGNORE_ORIENTATION if is_avif else 0
    _, frames = cv2.imdecodemulti(np.frombuffer(content, np.uint8), flags, range=(0, 2))
    if len(frames) > 1:
        raise PadError(f"{name} is an animation. Convert it to a video, or save each frame as a file")
    if not frames:
        return None
    orientation = Image.open(io.BytesIO(content)).getexif().get(ExifTags.Base.Orientation) if is_avif else None
    return DecodedImage(apply_exif_orientation(frames[0], orientation), name, is_bgr=True)

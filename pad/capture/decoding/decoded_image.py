"""The upright pixels that every decoder returns."""

from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np
from PIL import Image, ImageOps

from pad.errors import PadError

MAX_PIXELS = 100_000_000
BYTES_NAME = "the in-memory file"  # in error messages, in place of a path
_COLOUR_PROBES, _LEAST_COLOUR = 32, 0.03  # pixels along a side, and a share of the brightest
# For each value of the EXIF orientation tag: whether to transpose, then the row step and the column step.
_TRANSFORMS = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}
_NAME = "the PIL image"
# Modes whose arrays hold something other than grey or RGB levels, with the mode to convert each to.
_CONVERSIONS = {"1": "L", "La": "LA", "RGBa": "RGBA"} | dict.fromkeys(
    ("P", "PA", "CMYK", "YCbCr", "HSV", "LAB"), "RGBA"
)


class DecodedImage:
    """An upright image in uint8, uint16 or float32, from (H, W) or (H, W, 1, 3 or 4) pixels."""

    def __init__(self, pixels: np.ndarray, name: str = "the array", is_bgr: bool = False) -> None:
        if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)) or not pixels.size:
            raise PadError(f"{name} has shape {pixels.shape}, not (H, W) or (H, W, channels)")
        pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
        if pixels.dtype not in (np.uint8, np.uint16):
            pixels = pixels.astype(np.float32)
            if not np.isfinite(pixels).all():
                raise PadError(f"{name} holds NaN or infinite pixels")
        has_channels = pixels.shape[2:] in ((3,), (4,))
        self._pixels = np.ascontiguousarray(pixels[..., :3] if has_channels else pixels.reshape(pixels.shape[:2]))
        self._is_bgr, self.depth = is_bgr, pixels.dtype.name

    @cached_property
    def grey(self) -> np.ndarray:
        """(H, W)."""
        if self._pixels.ndim == 2:
            return self._pixels
        return cv2.cvtColor(self._pixels, cv2.COLOR_BGR2GRAY if self._is_bgr else cv2.COLOR_RGB2GRAY)

    @property
    def rgb(self) -> np.ndarray:
        """(3, H, W). A grey image is repeated."""
        if self._pixels.ndim == 2:
            return np.broadcast_to(self._pixels, (3, *self._pixels.shape))
        return self._pixels.transpose(2, 0, 1)[:: -1 if self._is_bgr else 1]

    @property
    def has_colour(self) -> bool:
        """Grey images are often saved with three channels, which video codecs leave a little unequal."""
        if self._pixels.ndim == 2:
            return False
        step = max(1, min(self._pixels.shape[:2]) // _COLOUR_PROBES)
        first, green, last = cv2.split(self._pixels[::step, ::step])
        spread = max(cv2.norm(first, green, cv2.NORM_INF), cv2.norm(last, green, cv2.NORM_INF))
        return bool(spread > _LEAST_COLOUR * cv2.norm(green, cv2.NORM_INF))


def validate_image_size(width: int, height: int, name: str) -> None:
    if abs(width * height) > MAX_PIXELS:
        raise PadError(f"{name} is {width} x {height}, over the limit of {MAX_PIXELS // 10**6} megapixels")


def stacked(pictures: Sequence[DecodedImage]) -> np.ndarray:
    """(files, H, W) grey frames."""
    images = [picture.grey for picture in pictures]
    if len({(image.shape, image.dtype) for image in images}) > 1:
        found = ", ".join(f"{image.shape[1]} x {image.shape[0]} {image.dtype}" for image in images)
        raise PadError(f"the capture's frames differ in size or depth ({found})")
    return np.stack(images) if len(images) > 1 else images[0][None]


def apply_exif_orientation(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    return _transform_pixels(pixels, *_TRANSFORMS.get(orientation or 1, (0, 1, 1)))


def apply_display_matrix(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`matrix` is (3, 3), and maps the row vector (x, y, 1) to the display. It is rounded to multiples of 90°."""
    is_transposed = abs(float(matrix[0, 1])) > abs(float(matrix[0, 0]))
    scales = (matrix[0, 1], matrix[1, 0]) if is_transposed else (matrix[1, 1], matrix[0, 0])
    return _transform_pixels(pixels, is_transposed, *(-1 if scale < 0 else 1 for scale in scales))


def _transform_pixels(pixels: np.ndarray, is_transposed: int, row_step: int, column_step: int) -> np.ndarray:
    return (pixels.swapaxes(0, 1) if is_transposed else pixels)[::row_step, ::column_step]


def convert_pil_image(image: Image.Image) -> DecodedImage:
    """A copy of the current frame, with its EXIF orientation applied."""
    validate_image_size(*image.size, _NAME)
    try:
        upright = ImageOps.exif_transpose(image)
    except (OSError, ValueError) as error:  # `Image.open` defers decoding until here
        raise PadError(f"{_NAME} cannot be decoded: {error}") from error
    pixels = np.asarray(upright.convert(_CONVERSIONS[upright.mode]) if upright.mode in _CONVERSIONS else upright)
    # Pillow opens 16-bit PGM files as 32-bit integers. A TIFF has that mode only if it is signed or 32-bit.
    if upright.mode == "I" and image.format != "TIFF" and np.array_equal(pixels, pixels.astype(np.uint16)):
        pixels = pixels.astype(np.uint16)
    return DecodedImage(pixels[..., 0] if pixels.shape[2:] == (2,) else pixels, _NAME)

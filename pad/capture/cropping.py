"""Where a crop lies relative to the box of its face."""

from typing import Any, NamedTuple

import numpy as np

from pad.errors import PadError


class Framing(NamedTuple):
    """The arguments of `square_window`. Lengths are fractions of the longer side of the face's box."""

    margin: float  # the crop's height, minus 1
    aspect: float = 1.0  # its width over its height
    shift: float = 0.0  # from the box's centre down to the crop's

    @classmethod
    def from_boxes(cls, boxes: np.ndarray, height: int, width: int) -> "Framing":
        """The median framing of crops of one shape, whose faces have these (N, 4) boxes."""
        sides = (boxes[:, 2:] - boxes[:, :2]).max(1)
        shifts = (height - boxes[:, 1] - boxes[:, 3]) / 2 / sides
        medians = np.median(height / sides) - 1, width / height, np.median(shifts)
        return cls(*(round(float(value), 2) for value in medians))


def compute_overhang(box: np.ndarray, shape: tuple[int, ...]) -> float:
    """The largest fraction of the box's width or height that lies outside an image of this (H, W) shape."""
    low, high = np.clip(np.reshape(box, (2, 2)), 0, shape[::-1])
    return float(1 - ((high - low) / (box[2:] - box[:2])).min())


def middle(images: Any) -> Any:
    """The central half of each side of (..., H, W) images, where a crop shows only the face."""
    height, width = images.shape[-2:]
    return images[..., height // 4 : height - height // 4, width // 4 : width - width // 4]


def square_window(
    box: np.ndarray, shape: tuple[int, ...], margin: float, aspect: float = 1.0, shift: float = 0.0
) -> tuple[slice, slice]:
    """Rows and columns of the box, clipped, made square, grown by `margin` and moved inside the image.

    `aspect` multiplies its width, and `shift` moves it down by that fraction of the box's longer side.
    """
    sides = np.array(shape[::-1])
    low, high = np.clip(np.reshape(box, (2, 2)), 0, sides)
    if not (high > low).all():
        shown = ", ".join(f"{value:g}" for value in box)
        raise PadError(f"the box ({shown}) is empty or outside the {sides[0]} x {sides[1]} image")
    face_side = (high - low).max()
    size = np.clip(np.floor(face_side * (1 + margin) * np.array([aspect, 1]) + 0.5), 1, sides)
    start = np.clip(np.floor((low + high - size) / 2 + [0, shift * face_side] + 0.5), 0, sides - size)
    columns, rows = (slice(int(first), int(first + count)) for first, count in zip(start, size, strict=True))
    return rows, columns


class Cropping(NamedTuple):
    """How a face is found and cut out. The fields without a comment are the `data.*` keys of those names."""

    detector: str
    detector_size: int | None
    margin: float
    image_size: int
    rotate: int = 0
    framing: Framing | None = None  # measured on ready-made training crops. It replaces `margin`.
    # A model that was trained without one of these steps has it off, and so keeps its scores.
    correct_defective_pixels: bool = True
    reject_noise_frames: bool = True
    retry_detection: bool = True

    @property
    def effective_framing(self) -> Framing:
        return self.framing or Framing(self.margin)

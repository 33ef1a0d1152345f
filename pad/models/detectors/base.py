"""Finding the faces in frames, in batches, on downscaled copies."""

from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from pad.models.preprocessing import mend
from pad.ops.devices import full_precision

_MIN_SIDE = 64  # both networks pool a smaller image away
# The second search: a crop's sides in it, the room around it, and the least share of the crop that a face takes.
_TIGHT_SIDES, _TIGHT_BORDER, _TIGHT_SHARE = (80, 56, 40, 32), 24, 0.5
_WIDEST_CROP = 1.7  # the ratio of its sides; a wider image is a whole frame
_REFINED_SIDE = 64  # of a face in `refine_boxes`, on a canvas of twice that


class BaseDetector:
    default_size: int

    def __init__(self, device: torch.device, size: int | None) -> None:
        self.device, self.size = device, size or self.default_size

    def __call__(self, frames: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        """For each grey frame, the first row of `find_faces`, or None."""
        return [boxes[0] if len(boxes) else None for boxes in self.find_faces(frames)]

    def find_faces(
        self, frames: Sequence[np.ndarray], corrects_pixels: bool = True, retries: bool = True
    ) -> list[np.ndarray]:
        """For each grey frame, (N, 5) faces, largest first: (x1, y1, x2, y2) in its own pixels, and a confidence.

        With `retries`, a frame in which no face is found is searched again as a tight crop.
        """
        small = [_shrunk(frame, self.size, mends=corrects_pixels) for frame in frames]
        padded = [np.pad(image, [(0, max(0, _MIN_SIDE - side)) for side in image.shape]) for image in small]
        found = [_sort_boxes(boxes, image) for boxes, image in zip(self._find_all(padded), small, strict=True)]
        missed = (index for index, boxes in enumerate(found) if retries and not len(boxes))
        crops = {index: _stretched(small[index]) for index in missed if _may_be_tight(small[index])}
        for side in _TIGHT_SIDES:
            for index, boxes in zip(crops, self._find_tight(list(crops.values()), side), strict=True):
                found[index] = boxes
            crops = {index: crop for index, crop in crops.items() if not len(found[index])}
        return [boxes * _sides(frame) for boxes, frame in zip(found, frames, strict=True)]

    def refine_boxes(self, detections: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray | None]:
        """For each grey frame and (4,) box, the box of a second detection, which may extend beyond the frame.

        A detector ends a cut-off face's box inside the frame. With the face centred and the frame's border replicated,
        it completes the face instead. None means that it no longer finds the face.
        """
        canvases, corners = [], []
        for frame, box in detections:
            face_side = max(1, round((box[2:] - box[:2]).max()))
            start = np.rint((box[:2] + box[2:]) / 2).astype(int) - face_side
            columns, rows = (np.arange(first, first + 2 * face_side) for first in start)
            region = frame.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
            canvases.append(_shrunk(_resized(region, _REFINED_SIDE / face_side), 2 * _REFINED_SIDE, mends=True))
            corners.append((np.tile(start, 2), face_side / _REFINED_SIDE))
        refined: list[np.ndarray | None] = []
        for boxes, (offset, scale) in zip(self._find_all(canvases), corners, strict=True):
            distances = np.abs((boxes[:, :2] + boxes[:, 2:4]) / 2 - _REFINED_SIDE).max(1)
            is_found = distances.min(initial=np.inf) < _REFINED_SIDE / 2
            refined.append(boxes[distances.argmin(), :4] * scale + offset if is_found else None)
        return refined

    def _find_tight(self, images: Sequence[np.ndarray], side: int) -> list[np.ndarray]:
        """Detectors know a face by its outline too, so a tight crop is made small and given room around it."""
        views = [_resized(image, side / max(image.shape)) for image in images]
        canvas = side + 2 * _TIGHT_BORDER
        padded = [np.pad(view, [(_TIGHT_BORDER, canvas - _TIGHT_BORDER - own) for own in view.shape]) for view in views]
        found = (
            _sort_boxes(boxes - [*[_TIGHT_BORDER] * 4, 0], view)[:1]
            for boxes, view in zip(self._find_all(padded), views, strict=True)
        )
        return [boxes[(boxes[:, 2:4] - boxes[:, :2]).max(1) >= _TIGHT_SHARE] for boxes in found]

    def _find_all(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        by_shape = defaultdict(list)
        for index, image in enumerate(images):
            by_shape[image.shape].append(index)
        found: dict[int, np.ndarray] = {}
        for indices in by_shape.values():
            batch = torch.from_numpy(np.stack([images[index] for index in indices]))
            with full_precision(self.device):
                boxes = self.find(batch.to(self.device)[..., None].expand(-1, -1, -1, 3).float())
            found |= zip(indices, boxes, strict=True)
        return [found[index] for index in range(len(images))]

    def find(self, images: Tensor) -> list[np.ndarray]:
        """(B, H, W, 3) in 0 to 255 -> (N, 5) boxes with their confidence, for each image."""
        raise NotImplementedError


def _sort_boxes(boxes: np.ndarray, image: np.ndarray) -> np.ndarray:
    """The (N, 5) boxes that overlap the image, largest first, clipped to it and in fractions of its sides."""
    fractions = np.clip(boxes.reshape(-1, 5) / _sides(image), 0, 1)
    areas = (fractions[:, 2:4] - fractions[:, :2]).prod(1)
    return fractions[np.argsort(-areas, kind="stable")[: np.count_nonzero(areas > 0)]]


def _sides(image: np.ndarray) -> np.ndarray:
    """What each number of a box is measured against."""
    height, width = image.shape
    return np.array([width, height, width, height, 1])


def _resized(image: np.ndarray, factor: float) -> np.ndarray:
    size = np.maximum(np.rint(np.array(image.shape[::-1]) * factor), 1).astype(int)
    return cv2.resize(image, size.tolist(), interpolation=cv2.INTER_AREA)


def _shrunk(frame: np.ndarray, size: int, mends: bool) -> np.ndarray:
    """8 bits at full contrast, which is what detectors know; infrared frames are often dim or deep."""
    small = _resized(frame, min(1, size / max(frame.shape)))
    if mends:  # or one hot pixel would take the whole range
        _, low, high = mend(torch.from_numpy(small.astype(np.float32))[None, None])
        small = small.clip(float(low), float(high)).astype(np.float32)
    return cv2.normalize(small, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)


def _may_be_tight(image: np.ndarray) -> bool:
    return bool(image.any()) and max(image.shape) < _WIDEST_CROP * min(image.shape)


def _stretched(image: np.ndarray) -> np.ndarray:
    """With all of the contrast spent on the face. Some data sets black out what is around it."""
    lit = image[image >= 0.25 * np.quantile(image, 0.9)]
    low, high = np.quantile(lit, [0.05, 0.99])
    return (np.clip((image - low) / (high - low + 1e-6), 0, 1) * 255).astype(np.uint8)

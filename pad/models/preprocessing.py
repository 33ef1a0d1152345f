"""From a face cut out of a frame to a crop of the model's size. The cache, `predict` and the ONNX file run this."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pad.capture.cropping import Cropping, middle
from pad.ops.functional import resize

_ORDINARY_SIZE = 0.5  # a pixel that stands out further has no say in the range, even where it is kept
_NOISE_REACH = 12  # times the mean difference from the neighbours
_DARK_COUNTS = 10  # an unlit frame's brightest pixel, at most
_COARSE_SIDE = 8


class PreprocessedBatch(NamedTuple):
    crops: Tensor  # (B, C, size, size), in raw levels
    low: Tensor  # (B,), or (B, streams): the range of levels, without single pixels
    high: Tensor
    is_blank: Tensor


def prepare(faces: Tensor, cropping: Cropping, fault_size: float, whole_numbers: bool) -> PreprocessedBatch:
    """Correct the defective pixels of (B, C, H, W) float32 faces, and resize them."""
    if cropping.correct_defective_pixels:
        faces, low, high = mend(faces, fault_size)
    crops = resize(faces, cropping.image_size).round() if whole_numbers else resize(faces, cropping.image_size)
    if not cropping.correct_defective_pixels:
        low, high = _range(crops)
    is_blank = _is_blank(faces, crops, whole_numbers, cropping.reject_noise_frames)
    return PreprocessedBatch(crops, low.flatten(1).amin(1), high.flatten(1).amax(1), is_blank)


def prepare_colour(faces: Tensor, size: int, fault_size: float, whole_numbers: bool) -> PreprocessedBatch:
    """The same for red, green and blue. One of them may well be dark, so only their mean can be blank."""
    faces, low, high = mend(faces, fault_size)
    crops = resize(faces, size).round() if whole_numbers else resize(faces, size)
    is_blank = _is_blank(faces.mean(1, keepdim=True), crops.mean(1, keepdim=True), whole_numbers)
    return PreprocessedBatch(crops, low.flatten(1).amin(1), high.flatten(1).amax(1), is_blank)


def prepare_depth(faces: Tensor, size: int, whole_numbers: bool) -> PreprocessedBatch:
    """The same for depth maps, in which 0 is no measurement. A flat one is never blank: it may show a print.

    Their range is that of the crop's middle, which is the face and not what lies behind it.
    """
    crops = resize(faces, size).round() if whole_numbers else resize(faces, size)
    face = middle(crops).flatten(1)
    is_measured = (face.abs() > 0).float()
    count = is_measured.sum(1).clamp(min=1)
    distance = face.sum(1) / count
    offsets = (face - distance[:, None]) * is_measured
    spread = 2 * ((offsets * offsets).sum(1) / count).sqrt()
    return PreprocessedBatch(crops, distance - spread, distance + spread, count < 0)


def _is_blank(faces: Tensor, crops: Tensor, whole_numbers: bool, reject_noise_frames: bool = True) -> Tensor:
    """(B,): whether any channel is flat, unlit or only noise."""
    lowest, highest = _range(crops)
    is_blank = highest - lowest <= 1e-5 * highest.abs()
    if whole_numbers:
        is_blank = is_blank | (highest <= _DARK_COUNTS)
    if reject_noise_frames:
        is_blank = is_blank | _is_only_noise(faces, crops, least_contrast=float(whole_numbers))
    return is_blank.flatten(1).float().amax(1) > 0


def mend(frames: Tensor, fault_size: float = _ORDINARY_SIZE) -> tuple[Tensor, Tensor, Tensor]:
    """(B, C, H, W) frames without hot and dead pixels, and the (B, C, 1, 1) ends of their range.

    A pixel is faulty when it differs from its neighbours by `fault_size` times the range of the picture. The
    neighbours are two pixels away. That finds pairs of faults too, and in a mosaic they share a polarizer.
    """
    mean = frames.mean((2, 3), keepdim=True)
    padded = F.pad(frames - mean, (2, 2, 2, 2))
    rows = _median(padded[..., :-4], padded[..., 2:-2], padded[..., 4:])
    usual = _median(rows[..., :-4, :], rows[..., 2:-2, :], rows[..., 4:, :]) + mean
    (low, high), gaps = _range(usual), (frames - usual).abs_()
    span, largest_gap = high - low, gaps.amax((2, 3), keepdim=True)

    def without_outliers(size: float) -> Tensor:
        # Most pictures have none, and looking for them pixel by pixel would take half of the time.
        if not torch.compiler.is_exporting() and not (largest_gap > size * span).any():
            return frames
        limit = torch.maximum(size * span, _NOISE_REACH * gaps.mean((2, 3), keepdim=True))
        return torch.where(gaps > limit, usual, frames)

    ordinary = without_outliers(_ORDINARY_SIZE)
    return ordinary if fault_size == _ORDINARY_SIZE else without_outliers(fault_size), *_range(ordinary)


def _median(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.maximum(torch.minimum(a, b), torch.minimum(torch.maximum(a, b), c))


def _range(images: Tensor) -> tuple[Tensor, Tensor]:
    return images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)


def _is_only_noise(faces: Tensor, crops: Tensor, least_contrast: float) -> Tensor:
    """An unlit frame is a black level and sensor noise: little contrast, and none that survives shrinking."""
    small = resize(crops, _COARSE_SIDE)
    level, coarse, fine = small.mean((2, 3), keepdim=True), deviation(small), deviation(faces)
    return (coarse < least_contrast) | ((coarse < 0.1 * fine) & (fine < 0.3 * level))


def deviation(images: Tensor) -> Tensor:
    """(B, C, 1, 1): each channel's standard deviation, in operators that every ONNX runtime has."""
    centred = images - images.mean((2, 3), keepdim=True)
    return (centred * centred).mean((2, 3), keepdim=True).sqrt()

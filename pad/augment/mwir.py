"""What really happens to the four polarizer frames, (B, 4, H, W) in raw counts, before the Stokes step."""

from math import ceil

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pad.augment.draws import Draws, per_sample, to_device
from pad.augment.sensor import add_gaussian

MIRROR = 12  # the slot that decides it


def mirror(frames: Tensor) -> Tensor:
    """The capture of the mirrored scene, in which 45 and 135 degrees have changed places."""
    at_0, at_45, at_90, at_135 = frames.flip(-1).unbind(-3)
    return torch.stack([at_0, at_135, at_90, at_45], dim=-3)


def frame_noise(
    frames: Tensor, draws: Draws, sensor_noise: float, gain_drift: float, slip: float, dark_level: float = 0.0
) -> Tensor:
    """Shift each frame by up to `slip` pixels, change its gain by up to `gain_drift`, add Gaussian counts."""
    if slip:
        frames = _shifted(frames, draws.uniform(range(8), -slip, slip).reshape(-1, 2), ceil(slip))
    if gain_drift:
        gain = draws.uniform(range(8, 12), 1 - gain_drift, 1 + gain_drift)
        frames = torch.addcmul(per_sample((1 - gain) * dark_level, frames), frames, per_sample(gain, frames))
    if sensor_noise:
        frames = add_gaussian(frames, draws, np.full(len(frames), sensor_noise))
    return frames


def _shifted(frames: Tensor, shifts: np.ndarray, radius: int) -> Tensor:
    """Bilinear shifts as sums of neighbours. A GPU convolution would round the counts to TF32."""
    offsets = range(2 * radius + 1)
    padded = F.pad(frames, (radius,) * 4, mode="replicate")
    for axis, shift in ((-1, shifts[:, 0]), (-2, shifts[:, 1])):
        taps = np.maximum(1 - np.abs(np.array(offsets)[:, None] - radius - shift), 0)
        weights = to_device(taps.reshape(len(offsets), -1, 4, 1, 1), frames.device, frames.dtype)
        first, *others = (padded.narrow(axis, offset, frames.shape[axis]) for offset in offsets)
        padded = first * weights[0]
        for neighbour, weight in zip(others, weights[1:], strict=True):
            padded.addcmul_(neighbour, weight)
    return padded

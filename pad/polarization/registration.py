"""Registration of a capture's four frames, for tensors."""

from typing import NamedTuple

from torch import Tensor

from pad.capture.registration import align


class Registration(NamedTuple):
    frames: Tensor  # (4, H, W) float32, on frame 0's pixels
    transforms: Tensor  # (4, 2, 3), from frame 0's pixels to each frame's


def register(frames: Tensor) -> Registration:
    """Align one (4, H, W) capture of any depth to its first frame, by a shift and a turn for each."""
    counts = frames.detach().float()
    return Registration(*map(counts.new_tensor, align(counts.cpu().numpy())))

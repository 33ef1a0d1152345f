"""Stokes parameters and what follows from them: batched, differentiable, and in float from raw counts."""

import torch
from torch import Tensor

from pad.errors import PadError
from pad.ops.functional import in_chunks, resize_by_products

_CHUNK_PIXELS = 1 << 21
_BLOCKS = 16


def stokes(frames: Tensor, dark_level: float = 0.0) -> Tensor:
    """(..., 4, H, W) -> (..., 3, H, W): I0 + I90, I0 - I90 and I45 - I135."""
    return torch.cat(_components(frames, dark_level), dim=-3)


def dolp(frames: Tensor, dark_level: float = 0.0) -> Tensor:
    """(..., 4, H, W) -> (..., 1, H, W): the degree of linear polarization in [0, 1], and 0 where S0 <= 0."""

    def degree(part: Tensor) -> Tensor:
        s0, s1, s2 = _components(part, dark_level)
        is_lit = s0.detach().sign().clamp(min=0)
        return (root(torch.addcmul(s1 * s1, s2, s2)) * is_lit / s0.clamp(min=1e-18)).clamp(max=1)

    return in_chunks(degree, frames, _CHUNK_PIXELS) if frames.ndim > 3 else degree(frames)


def aolp(frames: Tensor) -> Tensor:
    """(..., 4, H, W) -> (..., 1, H, W): the angle of linear polarization in [0, pi), and 0 if there is none."""
    _, s1, s2 = _components(frames, 0.0)
    return torch.atan2(s2, s1 + ((s1 == 0) & (s2 == 0))) / 2 % torch.pi


def root(squares: Tensor) -> Tensor:
    """A square root whose gradient at 0 is 0 rather than infinite."""
    if not squares.requires_grad:
        return squares.sqrt()
    is_zero = squares == 0
    return (squares + is_zero).sqrt() * ~is_zero


def _components(frames: Tensor, dark_level: float) -> tuple[Tensor, Tensor, Tensor]:
    if frames.ndim < 3 or frames.shape[-3] != 4:
        raise PadError(f"Polarization needs frames of shape (..., 4, H, W), not {tuple(frames.shape)}.")
    at_0, at_45, at_90, at_135 = (frames if frames.dtype == torch.float64 else frames.float()).split(1, -3)
    total = at_0 + at_90
    return total - 2 * dark_level if dark_level else total, at_0 - at_90, at_45 - at_135


def consistency(frames: Tensor) -> Tensor:
    """(B, 4, H, W) -> (B,): the power of S1 and S2 over that of I0 + I90 - I45 - I135, which should be nothing.

    Both are taken over coarse blocks, where sensor noise is small, and without the part that a drift of a
    frame's gain or offset would explain.
    """
    blocks = resize_by_products(frames - frames.mean((2, 3), keepdim=True), _BLOCKS).flatten(2)
    blocks = blocks - blocks.mean(2, keepdim=True)
    scene = blocks.mean(1, keepdim=True)
    scene_power = _power(scene) + 1e-20
    rest = blocks - scene * ((blocks * scene).mean(2, keepdim=True) / scene_power)
    at_0, at_45, at_90, at_135 = torch.split(rest, 1, dim=1)
    signal = _power(at_0 - at_90) + _power(at_45 - at_135)
    # The last term stands for rounding, which is all that four equal frames differ by.
    return (signal / (_power(at_0 + at_90 - at_45 - at_135) + 1e-9 * scene_power)).flatten()


def _power(blocks: Tensor) -> Tensor:
    return (blocks * blocks).mean(2, keepdim=True)

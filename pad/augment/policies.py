"""The training policies that are not noises: the NIR paper's two baselines, and `robust`.

`robust` varies what differs between cameras and sittings, so that a model cannot learn it.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pad.augment.base import Noise
from pad.augment.draws import GATE, Draws, mix, per_sample, to_device
from pad.augment.exposure import with_gamma
from pad.augment.mixing import CLEAN, apply_noises
from pad.augment.quality import Inversion, RandomClipping, RandomEqualization, RandomGlare, RandomShrinking

_UNWARPED_SHARE = 1 / 3
# Each edit, the fraction of samples that get it, and the factors on the loss of an attack and of a real face. A change
# of gain is part of `retoned`. No camera gives a negative, so the model sees one only as an attack.
_EDITS: dict[Noise, tuple[float, float, float]] = {
    RandomClipping(): (0.1, 2, 1 / 2),
    RandomShrinking(): (0.1, 5, 1 / 5),
    RandomEqualization(): (0.07, 3, 1 / 3),
    RandomGlare(): (0.04, 2, 1 / 2),
    Inversion(): (0.03, 2, 0),
}
_FRACTIONS, _ATTACK_FACTORS, _BONA_FIDE_FACTORS = np.transpose(list(_EDITS.values()))
_FRAMING, _TONE, _QUALITY = range(3)


def geometric(images: Tensor, draws: Draws) -> Tensor:
    """Shift by up to 10%, flip, turn by up to 15 degrees, and crop or pad by up to 15%, in one warp."""
    return warp(images, draws, degrees=15, zoom=(0.85, 1.15), shift=0.1, padding="zeros")


def warp(images: Tensor, draws: Draws, degrees: float, zoom: tuple[float, float], shift: float, padding: str) -> Tensor:
    """A random flip, turn and shift. `zoom` is the range of the share of the side that is taken."""
    angle, taken = np.radians(draws.uniform(0, -degrees, degrees)), draws.uniform(1, *zoom)
    flip = np.where(draws.uniform(2) < 0.5, -1, 1)
    shifts = draws.uniform([3, 4], -2 * shift, 2 * shift)  # the image spans -1 to 1
    cos, sin = taken * np.cos(angle), taken * np.sin(angle)
    # `affine_grid` gives the same places, but on a CPU it takes as long as the warp itself.
    x, y = ((2 * np.arange(size) + 1) / size - 1 for size in (images.shape[3], images.shape[2]))
    by_column = np.column_stack([flip * cos, flip * sin])[..., None] * x
    by_row = np.column_stack([-sin, cos])[..., None] * y + shifts[..., None]
    places = to_device(by_row, images.device)[..., None] + to_device(by_column, images.device)[:, :, None]
    return F.grid_sample(images, places.permute(0, 2, 3, 1), padding_mode=padding, align_corners=False)


def bsc(images: Tensor, draws: Draws) -> Tensor:
    """Brightness, saturation and contrast, each times 0.6 to 1.4. Saturation does nothing to grey."""
    brightness, saturation, contrast = per_sample(draws.uniform([0, 1, 2], 0.6, 1.4), images).chunk(3, 1)
    images = (images * brightness).clamp_(0, 1)
    images = images.mean(1, keepdim=True).lerp(images, saturation)
    return images.mean((1, 2, 3), keepdim=True).lerp(images, contrast).clamp_(0, 1)


def reframed(images: Tensor, draws: Draws) -> Tensor:
    """Flip, and for most samples turn by up to 12 degrees, shift by up to 6%, and take 75 to 110% of the side."""
    own = _apart(draws, _FRAMING)
    # Warping blurs a little, and a test image must not be sharper than all that the model has seen.
    is_warped = own.uniform(5) >= _UNWARPED_SHARE
    is_only_flipped = ~is_warped & (own.uniform(6) < 0.5)
    to_warp, to_flip = (
        to_device(np.flatnonzero(chosen), images.device, torch.int64) for chosen in (is_warped, is_only_flipped)
    )
    some, framing = images.index_select(0, to_warp), own[is_warped]
    # A black edge would be a cue of its own.
    warped = warp(some, framing, degrees=12, zoom=(0.75, 1.1), shift=0.06, padding="reflection")
    return images.index_copy(0, to_warp, warped).index_copy_(0, to_flip, images.index_select(0, to_flip).flip(3))


def retoned(images: Tensor, draws: Draws) -> Tensor:
    """Another camera's gamma and gain, and for half of the samples its black level."""
    own = _apart(draws, _TONE)
    gamma, gain = np.exp(own.uniform(0, -0.4, 0.4)), np.exp(own.uniform(1, -0.6, 0.3))
    black = own.uniform(2, -0.1, 0.25) * (own.uniform(3) < 0.5)
    gamma, scale, offset = per_sample(np.column_stack([gamma, gain * (1 - black), gain * black]), images).chunk(3, 1)
    return with_gamma(images.clamp(0, 1), gamma).mul_(scale).add_(offset).clamp_(0, 1)


def degraded(images: Tensor, draws: Draws) -> Tensor:
    """A third of the samples, none of them noisy, get one of `_EDITS`."""
    return apply_noises(images, _losses_drawn(draws), _apart(draws, _QUALITY), noises=list(_EDITS))


def caution(draws: Draws, is_bona_fide: np.ndarray) -> np.ndarray:
    """Factors on the loss. Where lost quality leaves a sample in doubt, the model is to take it for an attack."""
    picks = _losses_drawn(draws)
    return np.where(picks == CLEAN, 1.0, np.where(is_bona_fide, _BONA_FIDE_FACTORS[picks], _ATTACK_FACTORS[picks]))


def _losses_drawn(draws: Draws) -> np.ndarray:
    picks = np.searchsorted(np.cumsum(_FRACTIONS), 1 - draws.uniform(GATE))  # noise takes the low end of this draw
    return np.where(picks < len(_EDITS), picks, CLEAN)


def _apart(draws: Draws, step: int) -> Draws:
    """Draws of one step's own, since a sample's noise uses the same slots."""
    return Draws.from_keys(mix(draws.table[:, 0].view(np.uint64), step))

"""The four noises of the camera itself."""

from functools import lru_cache
from math import ceil
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import ndtri, pdtr
from torch import Tensor

from pad.augment.base import REFERENCE_SIZE, Noise, Range, Values, checked_range
from pad.augment.draws import QUANTILES, Draws, per_sample, to_device

FULL_WELL = 255  # the most photons in a pixel
_DIMMEST, _BRIGHTEST = 0x3A00, 0x437F  # the bfloat16 bits of 2**-11 and of 255 photons
_KERNEL_SIGMAS = 3.5
_STRIP = 16  # the blur works on strips that are a multiple of this many pixels wide


class RandomBlur(Noise):
    """A Gaussian blur, as from a lens that is out of focus.

    Args:
        sigma: the range of its standard deviation, in pixels of a 224 px image.
        options: those of every `Noise`.

    Example:
        noisy = RandomBlur(sigma=(1, 2))(torch.rand(8, 1, 224, 224))
    """

    name = "blur"

    def __init__(self, sigma: Range = (3.0, 5.0), **options: Any) -> None:
        super().__init__(**options)
        self.sigma = checked_range("sigma", sigma, 0.001, 100)

    def sample(self, draws: Draws, height: int, width: int) -> Values:
        # The kernel's size follows the range and not the batch, so that shapes stay fixed.
        return {"sigma": draws.uniform([0], *self.sigma), "largest_sigma": np.full(len(draws), self.sigma[1])}

    @staticmethod
    def render(images: Tensor, values: Values, draws: Draws, severity: float) -> Tensor:
        scale = severity * min(images.shape[-2:]) / REFERENCE_SIZE
        sigma, radius = values["sigma"] * scale, ceil(_KERNEL_SIGMAS * values["largest_sigma"].max() * scale)
        distance = np.abs(np.arange(-radius, radius + 1))
        weights = np.exp(-0.5 * (distance / sigma) ** 2) * (distance <= _KERNEL_SIGMAS * sigma + 0.5)
        return _filtered(images, weights / weights.sum(1, keepdims=True))


class RandomDarkNoise(Noise):
    """White Gaussian noise, as from a sensor's dark current.

    Args:
        variance: its range, for images in [0, 1].
        options: those of every `Noise`.

    Example:
        noisy = RandomDarkNoise(variance=(0.001, 0.01))(torch.rand(8, 1, 224, 224))
    """

    name = "dark_noise"

    def __init__(self, variance: Range = (0.01, 0.03), **options: Any) -> None:
        super().__init__(**options)
        self.variance = checked_range("variance", variance, 0, 1)

    def sample(self, draws: Draws, height: int, width: int) -> Values:
        return {"variance": draws.uniform(0, *self.variance)}

    @staticmethod
    def render(images: Tensor, values: Values, draws: Draws, severity: float) -> Tensor:
        return add_gaussian(images, draws, severity * np.sqrt(values["variance"]))


class RandomShotNoise(Noise):
    """Poisson(photons * x) / photons, the noise of counting light. Black stays black.

    Args:
        photons: the range of the count in a white pixel, up to 255. Fewer photons give more noise.
        options: those of every `Noise`.

    Example:
        noisy = RandomShotNoise(photons=(50, 100))(torch.rand(8, 1, 224, 224))
    """

    name = "shot_noise"

    def __init__(self, photons: Range = FULL_WELL, **options: Any) -> None:
        super().__init__(**options)
        self.photons = checked_range("photons", photons, 1, FULL_WELL)

    def sample(self, draws: Draws, height: int, width: int) -> Values:
        return {"photons": draws.uniform(0, *self.photons)}

    @staticmethod
    def render(images: Tensor, values: Values, draws: Draws, severity: float) -> Tensor:
        photons = per_sample(values["photons"], images)
        return count_photons(images.mul_(photons), draws, severity).div_(photons)


class RandomSaltAndPepper(Noise):
    """Dead and hot pixels: some become 0, and as many become 1.

    Args:
        amount: the range of the share of pixels that change.
        options: those of every `Noise`.

    Example:
        noisy = RandomSaltAndPepper(amount=0.01)(torch.rand(8, 1, 224, 224))
    """

    name = "salt_and_pepper"

    def __init__(self, amount: Range = (0.003, 0.006), **options: Any) -> None:
        super().__init__(**options)
        self.amount = checked_range("amount", amount, 0, 1)

    def sample(self, draws: Draws, height: int, width: int) -> Values:
        return {"amount": draws.uniform(0, *self.amount)}

    @staticmethod
    def render(images: Tensor, values: Values, draws: Draws, severity: float) -> Tensor:
        # A pixel changes where Gaussian noise lies in one of its tails. Scaled and rounded, that noise is 0 between
        # the tails and at least 1 in size beyond them, which the final clipping turns into black or white.
        tail = -ndtri((severity * values["amount"]).clip(max=0.999) / 2)
        return draws.normal(images).mul_(per_sample(0.5 / tail, images)).round_().add_(images)


def _filtered(images: Tensor, kernels: np.ndarray) -> Tensor:
    """Each sample filtered along both axes with its row of `kernels`. Edge pixels are repeated.

    A strip of output pixels is a slightly wider strip of input pixels times a banded matrix. On a CPU, those products
    take half the time of a convolution with one kernel for each sample, for the few samples that a batch blurs.
    """
    count, channels, height, width = images.shape
    taps = kernels.shape[1]
    radius, strip = taps // 2, _STRIP * ceil(taps / (2 * _STRIP))
    span, places = strip + taps - 1, np.arange(strip)[:, None]
    banded = np.zeros((count, strip, span), np.float32)
    banded[:, places, places + np.arange(taps)] = kernels[:, None]
    band = to_device(banded, images.device)

    padded = F.pad(images, (radius, radius + -width % strip, 0, 0), mode="replicate")
    across = (padded.unfold(3, span, strip).reshape(count, -1, span) @ band.mT).view(count, channels, height, -1)
    padded = F.pad(across, (0, 0, radius, radius + -height % strip), mode="replicate")
    down = band[:, None, None] @ padded.unfold(2, span, strip).mT
    return down.flatten(2, 3)[..., :height, :width]


def add_gaussian(images: Tensor, draws: Draws, deviation: np.ndarray) -> Tensor:
    noise = draws.normal(images)
    return torch.addcmul(images, noise, per_sample(deviation, images), out=noise)


def count_photons(expected: Tensor, draws: Draws, severity: float) -> Tensor:
    """Shot noise: a Poisson count for each pixel's expected number of photons, up to `FULL_WELL`.

    `torch.poisson` would take longer than all twelve noises together, so a random quantile is looked up in a table of
    inverse distributions. The table's row is the bfloat16 bits of the mean count. That is exact for 8-bit levels, and
    as fine in the dark as in the light, where a Gaussian would get the skew wrong.
    """
    row = expected.bfloat16().view(torch.int16).clamp_(_DIMMEST, _BRIGHTEST).sub_(_DIMMEST)
    cell = draws.quantiles(expected).add_(row, alpha=QUANTILES)
    counts = _poisson_table(expected.device).index_select(0, cell.flatten()).view(expected.shape).to(expected.dtype)
    return counts if severity == 1 else torch.lerp(expected, counts, severity)


@lru_cache(maxsize=8)
def _poisson_table(device: torch.device) -> Tensor:
    means = (np.arange(_DIMMEST, _BRIGHTEST + 1, dtype=np.uint32) << 16).view(np.float32)
    counts = np.arange(FULL_WELL + 1)
    ends = np.rint(pdtr(counts, means[:, None]) * QUANTILES).astype(int)
    ends[0] = ends[:, -1] = QUANTILES  # black stays black, and the well saturates
    table = np.repeat(np.tile(counts.astype(np.uint8), len(means)), np.diff(ends, prepend=0).ravel())
    return to_device(table, device, torch.uint8)

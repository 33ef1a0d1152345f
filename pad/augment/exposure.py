"""The two noises of a wrong exposure."""

from functools import lru_cache
from math import log
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from torch import Tensor

from pad.augment.base import Noise, Range, Values, checked_range
from pad.augment.draws import Draws, to_device

_LEAST_LOG_GAMMA, _MOST_LOG_GAMMA = log(1e-2), log(1e3)
_MEASURED_GAMMAS, _FINE_STEPS = 28, 1024


def with_gamma(images: Tensor, gamma: Tensor) -> Tensor:
    """`images ** gamma`, in place. On a CPU, `pow` with a tensor of exponents is several times slower."""
    return images.log2_().mul_(gamma).exp2_()


def probe(images: Tensor, count: int) -> Tensor:
    """(B, 1, N) evenly scattered pixels, which give a mean at a fraction of the cost."""
    pixels = images.flatten(1)
    if pixels.shape[1] > count:
        pixels = pixels.gather(1, _scattered(pixels.shape[1], count, images.device).expand(len(pixels), -1))
    return pixels[:, None]


@lru_cache(maxsize=32)
def _scattered(size: int, count: int, device: torch.device) -> Tensor:
    """One place in each of `count` stretches, jittered so that no texture can alias with them."""
    places = (np.arange(count) + np.random.default_rng(0).random(count)) * size / count
    return to_device(places.astype(np.int64), device, torch.int64)


def gamma_for_mean(pixels: Tensor, targets: Tensor, severity: float) -> Tensor:
    """For each (B, K) target, the gamma that gives the (B, 1, N) pixels that mean, to the power of `severity`.

    The mean is a smooth, falling curve of log(gamma). It is measured at a few gammas at once, and a spline divides it
    into fine steps. The share of the steps that lie below the target says where the curve crosses it. That takes a
    quarter of the operations of Newton's method. A target that no gamma reaches gets the nearest limit.
    """
    gammas, spline = _curve(pixels.device)
    measured = (pixels.log2() * gammas).exp2_().mean(-1)
    means = (measured @ spline)[:, None]
    upper, lower = means[..., :-1], means[..., 1:]  # the two ends of each step
    share_below = (targets[..., None] - lower).div_((upper - lower).clamp_(min=1e-12)).clamp_(0, 1).mean(-1)
    least, most = severity * _LEAST_LOG_GAMMA, severity * _MOST_LOG_GAMMA
    return share_below.mul_(least - most).add_(most).exp_()


@lru_cache(maxsize=8)
def _curve(device: torch.device) -> tuple[Tensor, Tensor]:
    """A column of the gammas to measure at, and the matrix that interpolates from them to the fine steps."""
    measured, fine = (np.linspace(_LEAST_LOG_GAMMA, _MOST_LOG_GAMMA, n) for n in (_MEASURED_GAMMAS, _FINE_STEPS + 1))
    spline = make_interp_spline(measured, np.eye(len(measured)), k=7)(fine)
    return to_device(np.exp(measured)[:, None], device), to_device(spline.T.copy(), device)


class _Exposure(Noise):
    gamma_range: ClassVar[tuple[float, float]]  # keeps the image from going the other way

    def __init__(self, mean: Range, **options: Any) -> None:
        super().__init__(**options)
        self.mean = checked_range("mean", mean, 0.001, 0.999)

    def sample(self, draws: Draws, height: int, width: int) -> Values:
        return {"mean": draws.uniform(0, *self.mean), "gamma_range": np.tile(self.gamma_range, (len(draws), 1))}

    @staticmethod
    def render(images: Tensor, values: Values, draws: Draws, severity: float) -> Tensor:
        columns = np.column_stack([values["mean"], values["gamma_range"]])
        mean, least, most = to_device(columns, images.device).chunk(3, 1)
        gamma = gamma_for_mean(probe(images, 4096), mean, severity).clamp_(least, most)
        return with_gamma(images, gamma[..., None, None])


class RandomUnderExposure(_Exposure):
    """The gamma that darkens an image to a given mean. It never brightens.

    Args:
        mean: the range of that mean.
        options: those of every `Noise`.

    Example:
        noisy = RandomUnderExposure(mean=(0.1, 0.2))(torch.rand(8, 1, 224, 224))
    """

    name, gamma_range = "under_exposure", (1.0, np.inf)

    def __init__(self, mean: Range = (0.03, 0.15), **options: Any) -> None:
        super().__init__(mean, **options)


class RandomOverExposure(_Exposure):
    """The gamma that brightens an image to a given mean. It never darkens.

    Args:
        mean: the range of that mean.
        options: those of every `Noise`.

    Example:
        noisy = RandomOverExposure(mean=(0.7, 0.8))(torch.rand(8, 1, 224, 224))
    """

    name, gamma_range = "over_exposure", (0.0, 1.0)

    def __init__(self, mean: Range = (0.85, 0.90), **options: Any) -> None:
        super().__init__(mean, **options)

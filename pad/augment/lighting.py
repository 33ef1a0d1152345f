"""The six noises of uneven light: three shapes, each as a source or as a shadow.

An ellipse, a half-plane and a band are each the set where a conic f(p) = p'Qp is positive, with
p = (x, y, 1). Near the edge f / |grad f| is the distance to it, so one formula softens all three.
Lengths are in units of the image's short side.
"""

from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pad.augment.base import REFERENCE_SIZE, Noise, Range, Values, checked_range
from pad.augment.draws import Draws, to_device
from pad.augment.exposure import gamma_for_mean, probe, with_gamma
from pad.augment.sensor import FULL_WELL, add_gaussian, count_photons

_BRIGHTEST_MEAN, _DARKEST_MEAN = 0.75, 0.1
_SOURCE_VARIANCE, _SHADOW_VARIANCE = 0.001, 0.01
_RAMP_SIGMA = 3**0.5  # the standard deviation of hardsigmoid's ramp from -3 to 3


def soft_mask(conic: np.ndarray, softness: np.ndarray, like: Tensor) -> Tensor:
    """(B, 1, H, W): 1 where the (B, 3, 3) conics are positive and 0 elsewhere. `softness` is the edge's sigma."""
    rows, columns = like.shape[-2:]
    short = min(rows, columns)
    gradient = 2 * conic[:, :2] * (softness / REFERENCE_SIZE / _RAMP_SIGMA)[:, None, None]
    squared_gradient = gradient.mT @ gradient

    polynomials = to_device(_polynomial(np.concatenate([conic, squared_gradient])), like.device)
    # The terms are large and nearly cancel, so these products need full float32, in which every noise is rendered.
    by_row = _powers(rows, short, like.device) @ polynomials
    value, squared_slope = (by_row @ _powers(columns, short, like.device).T).chunk(2)
    return F.hardsigmoid(value.mul_(squared_slope.clamp_(min=1e-12).rsqrt_()), inplace=True)[:, None]


@lru_cache(maxsize=32)
def _powers(pixels: int, short: int, device: torch.device) -> Tensor:
    """(pixels, 3): the square of each pixel's place along a side, the place itself, and 1."""
    return to_device(np.vander((np.arange(pixels) + 0.5) / short, 3), device)


def _polynomial(conic: np.ndarray) -> np.ndarray:
    """Symmetric (..., 3, 3) forms as coefficients: rows for y², y, 1 and columns for x², x, 1."""
    rows, columns = [[0, 0, 1], [0, 0, 1], [0, 0, 2]], [[0, 0, 1], [0, 1, 2], [0, 2, 2]]
    return conic[..., rows, columns] * [[0, 0, 1], [0, 2, 2], [1, 2, 1]]


def ellipse(draws: Draws, height: float, width: float, radius: tuple[float, float]) -> np.ndarray:
    """At any angle, and inside the frame."""
    radii, angle = draws.uniform([0, 1], *radius), draws.uniform(2, 0, np.pi)
    cos, sin = np.cos(angle), np.sin(angle)
    axes = np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 1)
    reach = np.linalg.norm(axes * radii[..., None], axis=1)
    centre = reach + draws.uniform([3, 4]) * ([width, height] - 2 * reach)
    to_circle = np.concatenate([axes, -axes @ centre[..., None]], axis=2) / radii[..., None]
    return np.diag([0, 0, 1]) - to_circle.mT @ to_circle


def below_line(draws: Draws, height: float, width: float, edge: tuple[float, float]) -> np.ndarray:
    return _product(_line(height * draws.uniform([0, 1], *edge), width), np.array([[0.0, 0.0, 1.0]]))


def band(
    draws: Draws, height: float, width: float, top: tuple[float, float], bottom: tuple[float, float]
) -> np.ndarray:
    below_top = _line(height * draws.uniform([0, 1], *top), width)
    return _product(below_top, -_line(height * draws.uniform([2, 3], *bottom), width))


def _line(heights: np.ndarray, width: float) -> np.ndarray:
    """(B, 3) forms that are positive below the line which meets the sides at (B, 2) heights."""
    left, right = heights.T
    return np.stack([(left - right) / width, np.ones_like(left), -left], axis=1)


def _product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    outer = first[:, :, None] * second[:, None, :]
    return (outer + outer.mT) / 2


class Lighting(Noise):
    """A bright region with shot noise, and a dark one with dark noise.

    Args:
        bright: the bright region gets the gamma that would multiply the image's mean by this, up to 0.75.
        dark: the same for the dark region, down to 0.1.
        variance: of the dark region's noise. It is 0.001 for a source and 0.01 for a shadow, unless it is given.
        softness: the standard deviation of the edge between them, in pixels of a 224 px image.
        options: those of every `Noise`.

    Each is a number, or a range to draw from.
    """

    is_shadow: ClassVar[bool] = False

    def __init__(
        self,
        bright: Range = 1.2,
        dark: Range = 0.8,
        variance: Range | None = None,
        softness: Range = 2.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if variance is None:
            variance = _SHADOW_VARIANCE if self.is_shadow else _SOURCE_VARIANCE
        self.bright, self.dark = checked_range("bright", bright, 1, 100), checked_range("dark", dark, 0, 1)
        self.variance = checked_range("variance", variance, 0, 1)
        self.softness = checked_range("softness", softness, 0.01, REFERENCE_SIZE)
        self._ranges = np.array([self.bright, self.dark, self.variance, self.softness]).T

    def region(self, draws: Draws, height: float, width: float) -> np.ndarray:
        """(B, 3, 3) conics, which are positive where a source's light falls. It may use slots 0 to 7."""
        raise NotImplementedError

    def sample(self, draws: Draws, height: int, width: int) -> Values:
        short = min(height, width)
        region = self.region(draws, height / short, width / short)
        light = draws.uniform(slice(8, 12), *self._ranges)
        return {"region": -region if self.is_shadow else region, "light": light}

    @staticmethod
    def render(images: Tensor, values: Values, draws: Draws, severity: float) -> Tensor:
        gains, (variance, softness) = values["light"][:, :2], values["light"][:, 2:].T
        pixels = probe(images, 512)
        means = pixels.mean(-1) * to_device(gains, images.device)
        means[:, 0].clamp_(max=_BRIGHTEST_MEAN)
        means[:, 1].clamp_(min=_DARKEST_MEAN)
        brighter, darker = gamma_for_mean(pixels, means, severity)[..., None, None].chunk(2, 1)
        brighter, darker = brighter.clamp(max=1), darker.clamp(min=1)
        # Counted up from the smaller gamma, which rounding would turn into 0 if it were the rest of a huge one.
        shade = soft_mask(-values["region"], softness, images)
        photons = with_gamma(images, (shade * (darker - brighter)).add_(brighter)).mul_(FULL_WELL)
        bright = count_photons(photons, draws, severity)
        dark = add_gaussian(photons, draws, FULL_WELL * severity * np.sqrt(variance))
        return bright.lerp_(dark, shade).mul_(1 / FULL_WELL)


class RandomPointSource(Lighting):
    """A bright ellipse, at any angle and inside the frame.

    Args:
        radius: the range of its two radii, as shares of the image's short side.
        options: those of `Lighting`.

    Example:
        noisy = RandomPointSource(radius=(0.1, 0.2), bright=1.5)(torch.rand(8, 1, 224, 224))
    """

    name = "point_source"

    def __init__(self, radius: Range = (0.05, 0.35), **options: Any) -> None:
        super().__init__(**options)
        self.radius = checked_range("radius", radius, 0.001, 0.5)

    def region(self, draws: Draws, height: float, width: float) -> np.ndarray:
        return ellipse(draws, height, width, self.radius)


class RandomPointShadow(RandomPointSource):
    """A dark ellipse. It takes the arguments of `RandomPointSource`."""

    name, is_shadow = "point_shadow", True


class RandomStreakSource(Lighting):
    """A line cuts the image, and the part below it is bright.

    Args:
        edge: the range in which the line meets each side, as shares of the height from the top.
        options: those of `Lighting`.

    Example:
        noisy = RandomStreakSource(edge=(0.4, 0.6), softness=8)(torch.rand(8, 1, 224, 224))
    """

    name = "streak_source"

    def __init__(self, edge: Range = (0.25, 0.75), **options: Any) -> None:
        super().__init__(**options)
        self.edge = checked_range("edge", edge, 0, 1)

    def region(self, draws: Draws, height: float, width: float) -> np.ndarray:
        return below_line(draws, height, width, self.edge)


class RandomStreakShadow(RandomStreakSource):
    """A line cuts the image, and the part below it is dark. It takes the arguments of `RandomStreakSource`."""

    name, is_shadow = "streak_shadow", True


class RandomPipeSource(Lighting):
    """A bright band from side to side.

    Args:
        top: the range in which its upper edge meets each side, as shares of the height from the top.
        bottom: the same for its lower edge.
        options: those of `Lighting`.

    Example:
        noisy = RandomPipeSource(top=0.3, bottom=0.5, p=0.5)(torch.rand(8, 1, 224, 224))
    """

    name = "pipe_source"

    def __init__(self, top: Range = (0.10, 0.33), bottom: Range = (0.55, 0.67), **options: Any) -> None:
        super().__init__(**options)
        self.top = checked_range("top", top, 0, 1)
        self.bottom = checked_range("bottom", bottom, self.top[1], 1)

    def region(self, draws: Draws, height: float, width: float) -> np.ndarray:
        return band(draws, height, width, self.top, self.bottom)


class RandomPipeShadow(RandomPipeSource):
    """A dark band from side to side. It takes the arguments of `RandomPipeSource`."""

    name, is_shadow = "pipe_shadow", True

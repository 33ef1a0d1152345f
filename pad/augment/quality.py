"""Degradations and edits that an attacker can apply. They are not among the twelve noises."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pad.augment.base import Noise, Range, Values, checked_range
from pad.augment.draws import Draws, per_sample, to_device
from pad.augment.exposure import probe
from pad.ops.functional import resizing_weights

_PROBED_PIXELS = 2048
_DARKEST_WHITE = 0.02  # bounds the gain for an image that is nearly all black
_TILES_PER_SIDE, _BIN_COUNT = 8, 256


class RandomEqualization(Noise):
    """Contrast-limited adaptive histogram equalization (CLAHE) on 8 x 8 tiles.

    kornia's `equalize_clahe` computes one histogram per call, which is 64 calls for each image.

    Args:
        clip_limit: the range of the largest count of a histogram's bin, as a multiple of the mean count.
        options: those of every `Noise`.

    Example:
        equalized = RandomEqualization(clip_limit=2)(torch.rand(8, 1, 224, 224))
    """

    name = "equalized"

    def __init__(self, clip_limit: Range = (1, 6), **options: Any) -> None:
        super().__init__(**options)
        self.clip_limit = checked_range("clip_limit", clip_limit)

    def sample(self, draws: Draws, height: int, width: int) -> Values:
        return {"clip_limit": draws.uniform(0, *self.clip_limit)}

    @staticmethod
    def render(images: Tensor, values: Values, draws: Draws, severity: float) -> Tensor:
        count, channels, height, width = images.shape
        y, x = (_compute_pixel_centres(length, images) for length in (height, width))
        tiles = (y * _TILES_PER_SIDE).long()[:, None] * _TILES_PER_SIDE + (x * _TILES_PER_SIDE).long()
        levels = (images * (_BIN_COUNT - 1)).round()
        bins = (tiles * _BIN_COUNT + levels.long()).flatten(2)
        histograms = images.new_zeros(count, channels, _TILES_PER_SIDE**2 * _BIN_COUNT)
        histograms = histograms.scatter_add_(2, bins, torch.ones_like(images).flatten(2)).unflatten(2, (-1, _BIN_COUNT))
        densities = histograms / histograms.sum(3, keepdim=True).clamp(min=1)
        densities = densities.minimum(per_sample(severity * values["clip_limit"] / _BIN_COUNT, images))
        curves = (densities + (1 - densities.sum(3, keepdim=True)) / _BIN_COUNT).cumsum(3)
        # One trilinear lookup reads each pixel's level from the curves of its four nearest tiles.
        grid = torch.stack(torch.broadcast_tensors((levels + 0.5) / _BIN_COUNT, x, y[:, None]), -1).flatten(0, 1)
        volumes = curves.view(-1, 1, _TILES_PER_SIDE, _TILES_PER_SIDE, _BIN_COUNT)
        return F.grid_sample(volumes, 2 * grid[:, None] - 1, padding_mode="border", align_corners=False).view_as(images)


class RandomGlare(Noise):
    """Two white spots about where the eyes are, as the lamp's reflection in a live person's glasses.

    Args:
        radius: the range of their radius, as a fraction of the image's side.
        options: those of every `Noise`.

    Example:
        spotted = RandomGlare(radius=0.04)(torch.rand(8, 1, 224, 224))
    """

    name = "glare"

    def __init__(self, radius: Range = (0.01, 0.06), **options: Any) -> None:
        super().__init__(**options)
        self.radius = checked_range("radius", radius, 0.001, 1)

    def sample(self, draws: Draws, height: int, width: int) -> Values:
        return {
            "radius": draws.uniform(0, *self.radius),
            "row": draws.uniform(1, 0.37, 0.52),
            "offset": draws.uniform(2, 0.1, 0.18),  # from the middle column
            "softness": draws.uniform(3, 0.1, 1),  # the width of the edge, as a fraction of the radius
        }

    @staticmethod
    def render(images: Tensor, values: Values, draws: Draws, severity: float) -> Tensor:
        columns = np.column_stack([severity * values["radius"], values["row"], values["offset"], values["softness"]])
        radius, row, offset, softness = per_sample(columns, images).chunk(4, 1)
        y, x = (_compute_pixel_centres(length, images) for length in images.shape[2:])
        distances = torch.hypot((x - 0.5).abs() - offset, y[:, None] - row)
        return images + (1 - images) * (0.5 + (1 - distances / radius) / softness).clamp(0, 1)


class Inversion(Noise):
    """The negative of the image. A severity under 1 blends it with the image.

    Example:
        negative = Inversion()(torch.rand(8, 1, 224, 224))
    """

    name = "inverted"

    def sample(self, draws: Draws, height: int, width: int) -> Values:
        return {}

    @staticmethod
    def render(images: Tensor, values: Values, draws: Draws, severity: float) -> Tensor:
        return images.lerp_(1 - images, min(severity, 1))


def _compute_pixel_centres(length: int, images: Tensor) -> Tensor:
    """(length,) coordinates in [0, 1], on the images' device."""
    return (torch.arange(length, device=images.device) + 0.5) / length


class RandomClipping(Noise):
    """A gain that turns a share of the pixels white, as a light that is too close does.

    Args:
        share: the range of that share.
        options: those of every `Noise`.

    Example:
        clipped = RandomClipping(share=0.25)(torch.rand(8, 1, 224, 224))
    """

    name = "clipped"

    def __init__(self, share: Range = (0.1, 0.4), **options: Any) -> None:
        super().__init__(**options)
        self.share = checked_range("share", share, 0, 1)

    def sample(self, draws: Draws, height: int, width: int) -> Values:
        return {"share": draws.uniform([0], *self.share)}

    @staticmethod
    def render(images: Tensor, values: Values, draws: Draws, severity: float) -> Tensor:
        ordered = probe(images, _PROBED_PIXELS)[:, 0].sort(1).values
        places = (1 - np.minimum(severity * values["share"], 1)) * (ordered.shape[1] - 1)
        white = ordered.gather(1, to_device(places.round(), images.device, torch.int64))
        return images.div_(white.clamp(min=_DARKEST_WHITE)[..., None, None])


class RandomShrinking(Noise):
    """Shrinking to a few pixels and enlarging again, as happens to a face that is far away.

    Args:
        side: the range of the small image's side, in pixels.
        options: those of every `Noise`.

    Example:
        coarse = RandomShrinking(side=24)(torch.rand(8, 1, 224, 224))
    """

    name = "shrunk"

    def __init__(self, side: Range = (18, 48), **options: Any) -> None:
        super().__init__(**options)
        self.side = checked_range("side", side, 1)

    def sample(self, draws: Draws, height: int, width: int) -> Values:
        return {"side": draws.uniform(0, *self.side)}

    @staticmethod
    def render(images: Tensor, values: Values, draws: Draws, severity: float) -> Tensor:
        # As two matrix products, so that samples of different sides share one operation.
        sides = np.maximum(1, np.round(values["side"] / severity)).astype(int).tolist()
        down, across = (
            to_device(np.stack([_there_and_back(length, min(side, length)) for side in sides]), images.device)[:, None]
            for length in images.shape[-2:]
        )
        return down @ images @ across.mT


class RandomDimming(Noise):
    """A lower gain, as from a weak light.

    Args:
        gain: the range of the factor on every pixel.
        options: those of every `Noise`.

    Example:
        dim = RandomDimming(gain=0.5)(torch.rand(8, 1, 224, 224))
    """

    name = "dimmed"

    def __init__(self, gain: Range = (0.35, 0.7), **options: Any) -> None:
        super().__init__(**options)
        self.gain = checked_range("gain", gain, 0, 1)

    def sample(self, draws: Draws, height: int, width: int) -> Values:
        return {"gain": draws.uniform(0, *self.gain)}

    @staticmethod
    def render(images: Tensor, values: Values, draws: Draws, severity: float) -> Tensor:
        return images.mul_(per_sample(values["gain"] ** severity, images))


# What the robustness table tests, at a severity of 1.
QUALITY_LOSSES: tuple[Noise, ...] = (
    RandomClipping(0.25),
    RandomShrinking(24),
    RandomDimming(0.5),
    RandomEqualization(2),
    RandomGlare(0.04),
    Inversion(),
)


@lru_cache(maxsize=128)
def _there_and_back(length: int, side: int) -> np.ndarray:
    """The (length, length) matrix that resizes a column of pixels to `side` and back."""
    cpu = torch.device("cpu")
    return (resizing_weights(length, side, cpu) @ resizing_weights(side, length, cpu)).T.numpy()

"""What the twelve noises share: they are kornia augmentations whose randomness is a table of `Draws`."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, ClassVar

import numpy as np
import torch
from kornia.augmentation import IntensityAugmentationBase2D
from torch import Tensor

from pad.augment.draws import SLOTS, Draws
from pad.errors import PadError
from pad.ops.devices import float32

REFERENCE_SIZE = 224  # pixel sizes are for this side, and scale with the image
MAX_SEVERITY = 10
_KORNIAS_OWN = ("batch_prob", "forward_input_shape", "data_keys")

Range = float | Sequence[float]
Values = Mapping[str, np.ndarray]  # one row for each sample


class Noise(IntensityAugmentationBase2D):
    """A noise on (B, C, H, W) images in [0, 1]. The result is clipped to that range and carries no gradient.

    A subclass draws its physical values in `sample`, and applies them in `render`. Classes that inherit one `render`
    are applied together when they are mixed.

    Args:
        severity: scales the effect. 1 is what the ranges say, and 0 is no noise.
        same_on_batch: give every sample the same values.
        p: the probability that a sample gets the noise.
        keepdim: return the input's shape, even if it has no batch dimension.
    """

    name: ClassVar[str]  # as `augment.noises` spells it

    def __init__(
        self, severity: float = 1.0, same_on_batch: bool = False, p: float = 1.0, keepdim: bool = False
    ) -> None:
        check_strength(p, severity)
        super().__init__(p=p, same_on_batch=same_on_batch, keepdim=keepdim)
        self.flags = {"severity": severity}

    def sample(self, draws: Draws, height: int, width: int) -> Values:
        """The physical values for each sample, worked out on the host."""
        raise NotImplementedError

    @staticmethod
    def render(images: Tensor, values: Values, draws: Draws, severity: float) -> Tensor:
        """Noisy float32 images. It may overwrite its input, and reads nothing back from the device."""
        raise NotImplementedError

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> dict[str, Tensor]:
        count, _, height, width = batch_shape
        table = torch.rand(1 if self.same_on_batch else count, SLOTS, dtype=torch.float64).expand(count, -1)
        values = self.sample(Draws(table.numpy()), height, width)
        return {"draws": table} | {name: torch.from_numpy(value) for name, value in values.items()}

    def apply_transform(
        self, input: Tensor, params: dict[str, Tensor], flags: dict[str, Any], transform: Tensor | None = None
    ) -> Tensor:
        if flags["severity"] == 0 or input.numel() == 0:
            return input.clone()
        values = {name: value.numpy(force=True) for name, value in params.items() if name not in _KORNIAS_OWN}
        with torch.no_grad(), float32(input.device):
            images = input.float().contiguous().clamp(0, 1)
            return self.render(images, values, Draws(values["draws"]), flags["severity"]).clamp_(0, 1).to(input.dtype)


def check_strength(p: float, severity: float) -> None:
    if not (0 <= p <= 1 and 0 <= severity <= MAX_SEVERITY):
        raise PadError(f"p must be from 0 to 1 and severity from 0 to {MAX_SEVERITY}, not {p} and {severity}.")


def checked_range(name: str, value: Range, least: float = 0.0, most: float = inf) -> tuple[float, float]:
    """(low, high) from a pair, or from one number that is both."""
    ends = np.ravel(value)
    if len(ends) not in (1, 2) or ends.dtype.kind not in "iuf" or not least <= ends[0] <= ends[-1] <= most:
        raise PadError(f"{name} takes a number or a pair (low, high) from {least:g} to {most:g}, not {value!r}.")
    return float(ends[0]), float(ends[-1])

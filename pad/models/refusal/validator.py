"""Refusing crops on which a score would mean nothing. A classifier puts anything in one of its two classes."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pad.labels import DEFECTS, OUTCOMES
from pad.models.refusal.ood import FrozenFeatures, OODDetector
from pad.ops.devices import full_precision
from pad.ops.functional import samples_per_chunk
from pad.polarization.parameters import consistency

CHUNK_PIXELS = 16 * 224 * 224  # on one thread, PyTorch takes a slower convolution for fewer than 16 images


class CropInfo(NamedTuple):
    """What a batch was before it was scaled."""

    crops: Tensor  # (B, C, H, W), resized, in raw levels
    sides: Tensor  # (B,): the shorter side before resizing
    peaks: Tensor  # (B,), or (B, streams): the highest level, without single pixels
    defects: Tensor  # (B, len(DEFECTS)), as `Reader.measure_defects` gives them

    def part(self, samples: slice) -> "CropInfo":
        return CropInfo(*(tensor[samples] for tensor in self))


class InputValidator(nn.Module):
    """Holds the limits that training data sets.

    Args:
        features: a frozen network, to judge likeness with.
        face_channels: those of the network's input that show the face, if it has several streams or colours.
        streams: their number. Each has its own limits of levels.
    """

    lowest_peak: Tensor
    highest_peak: Tensor
    least_side: Tensor
    least_consistency: Tensor
    most_strangeness: Tensor
    max_defects: Tensor

    def __init__(
        self,
        uses_polarization: bool,
        features: FrozenFeatures | None = None,
        face_channels: slice | None = None,
        streams: int = 1,
    ) -> None:
        super().__init__()
        self.uses_polarization, self.face_channels = uses_polarization, face_channels
        self.likeness = OODDetector(features)
        for name in ("lowest_peak", "highest_peak", "least_side", "least_consistency", "most_strangeness"):
            shape = (streams,) if streams > 1 and name.endswith("peak") else ()
            self.register_buffer(name, torch.full(shape, torch.nan))  # until it is fitted, nothing passes
        self.register_buffer("max_defects", torch.full((len(DEFECTS),), torch.nan))

    def forward(self, images: Tensor, source: CropInfo, lent: Tensor | None = None) -> dict[str, Tensor]:
        """(B,) margins by refusal, in order of precedence: 0 or more passes. `images` are the network's input."""
        levels = torch.minimum(source.peaks - self.lowest_peak, self.highest_peak - source.peaks)
        levels = levels.amin(1) if levels.ndim > 1 else levels
        margins = {"levels": levels, "too_small": source.sides - self.least_side}
        margins |= {name: self.max_defects[index] - source.defects[:, index] for index, name in enumerate(DEFECTS)}
        if self.uses_polarization:
            margins["polarization"] = consistency(source.crops) - self.least_consistency
        strangeness = self.likeness(picture(images, source.crops, self.face_channels), lent)
        return margins | {"not_a_face": self.most_strangeness - strangeness}

    def outcomes(self, images: Tensor, source: CropInfo) -> Tensor:
        """(B,) indices into `OUTCOMES`, worked out in full float32 and in parts that suit the device."""
        step = samples_per_chunk(images, CHUNK_PIXELS)
        parts = (slice(start, start + step) for start in range(0, len(images), step))
        with full_precision(images.device):
            return torch.cat([outcomes_of(self(images[part], source.part(part))) for part in parts])


def outcomes_of(margins: Mapping[str, Tensor]) -> Tensor:
    """The first reason whose margin does not pass, as an index into `OUTCOMES`."""
    outcomes = torch.zeros_like(margins["not_a_face"])
    for name, margin in reversed(list(margins.items())):
        outcomes = torch.where(margin >= 0, outcomes, float(OUTCOMES.index(name)))
    return outcomes


def picture(images: Tensor, crops: Tensor, face_channels: slice | None = None) -> Tensor:
    """(B, 1, H, W) in [0, 1]: the network's input in grey, or for polarizer frames the ordinary thermal image."""
    if face_channels:
        return images[:, face_channels].mean(1, keepdim=True).clamp(0, 1)
    if crops.shape[1] == 1:
        return images.clamp(0, 1)
    thermal = crops.mean(1, keepdim=True)
    thermal = thermal - thermal.amin((2, 3), keepdim=True)
    return thermal / (thermal.amax((2, 3), keepdim=True) + 1e-12)

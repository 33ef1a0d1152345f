"""From raw counts to the network's input. The cache, `predict` and the ONNX file all run this code."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pad.polarization.parameters import dolp, stokes

_PERCENTILES = (0.005, 0.995)
# The outer quarter of a round head is seen at over 60 degrees, where skin and silicone both polarize strongly.
_INSIDE_THE_RIM = 0.75
_FAR = 1e30


class Levels(nn.Module):
    """Maps raw levels to about [0, 1], by one offset and scale for each channel."""

    offset: Tensor
    scale: Tensor

    def __init__(self, channels: int = 1) -> None:
        super().__init__()
        self.channels = channels
        self.register_buffer("offset", torch.zeros(channels, 1, 1))
        self.register_buffer("scale", torch.ones(channels, 1, 1))

    def set_range(self, low: Tensor | float, high: Tensor | float) -> None:
        self.offset[:, 0, 0] = low
        self.scale[:, 0, 0] = torch.as_tensor(high - low).clamp(min=1e-12)

    def forward(self, crops: Tensor) -> Tensor:
        return (crops - self.offset).div_(self.scale)


class StreamLevels(Levels):
    """Channels of depth are clipped, so that holes and a far background end up at 0 and 1."""

    least: Tensor
    most: Tensor

    def __init__(self, channels: int, depth_channels: Sequence[int] = ()) -> None:
        super().__init__(channels)
        is_depth = torch.tensor([channel in depth_channels for channel in range(channels)]).view(-1, 1, 1)
        self.register_buffer("least", torch.where(is_depth, 0.0, -_FAR), persistent=False)
        self.register_buffer("most", torch.where(is_depth, 1.0, _FAR), persistent=False)

    def forward(self, crops: Tensor) -> Tensor:
        return torch.minimum(torch.maximum(super().forward(crops), self.least), self.most)


class PolarizationLevels(Levels):
    """(B, 4, H, W) frames -> DoLP, S0 or the Stokes channels in [0, 1]."""

    def __init__(self, representation: str = "dolp", dark_level: float = 0.0, per_image: bool = False) -> None:
        super().__init__(3 if representation == "stokes" else 1)
        self.representation, self.dark_level, self.per_image = representation, dark_level, per_image
        self.mean_level = 0.0  # of the training frames, which sets the size of the usual sensor noise

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.mean_level, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.mean_level = float(state)

    def represent(self, frames: Tensor) -> Tensor:
        if self.representation == "dolp":
            return dolp(frames, self.dark_level)
        return stokes(frames, self.dark_level)[:, : self.channels]

    def fit(self, frames: Tensor) -> None:
        """One range for all captures keeps the difference in level between skin and silicone."""
        images = self.represent(frames)
        if self.representation == "dolp":
            # A scale that reached up to the rim would leave the edges of a mask's holes under T.
            self.set_range(0.0, images[_is_warm(frames)].quantile(_INSIDE_THE_RIM))
        else:
            self.set_range(*images.transpose(0, 1).flatten(1).quantile(images.new_tensor(_PERCENTILES), dim=1))
        self.mean_level = float(frames.double().mean()) - self.dark_level

    def forward(self, frames: Tensor) -> Tensor:
        images = self.represent(frames)
        if not self.per_image:
            return super().forward(images).clamp_(0, 1)
        images = images - images.amin((2, 3), keepdim=True)
        return images / images.amax((2, 3), keepdim=True).clamp(min=1e-12)


def _is_warm(frames: Tensor) -> Tensor:
    """(B, 1, H, W): the upper half of each capture's range of S0, which is the face however much room is around it."""
    total = stokes(frames)[:, :1]
    middle = total.flatten(1).quantile(total.new_tensor(_PERCENTILES), dim=1).mean(0)
    return total >= middle.view(-1, 1, 1, 1)

"""A frozen foundation model with a linear head."""

from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pad.capture.cropping import middle
from pad.errors import PadError
from pad.labels import LINEAR_HEAD
from pad.models.backbones import TimmNetwork
from pad.models.heads import LinearHead
from pad.models.preprocessing import deviation
from pad.ops.functional import in_chunks, linear

_CHUNK_PIXELS = 1 << 19
_STAGES = 4
# As shares of the depth. Early blocks see the sensor more than the face, and the last ones only what the image shows.
_FIRST, _LAST = 0.3, 0.8


class FoundationNetwork(nn.Module):
    """From (B, C, H, W) images in [0, 1] to a mapping with their (B,) "score" and, for the refusals, their "view".

    The features are the mean and the deviation over patches of four of the backbone's stages, for the middle of the
    crop and for all of it. The backbone never learns, so they can be cached. It takes the arguments of `TimmNetwork`.
    """

    def __init__(
        self,
        name: str = "vit_small_patch14_dinov2.lvd142m",
        channels: int = 1,
        image_size: int = 168,
        pretrained: bool = True,
        weights: str | Path | None = None,
    ) -> None:
        super().__init__()
        self.frozen = TimmNetwork(name, channels, image_size, pretrained, weights).requires_grad_(False).eval()
        for layer in self.frozen.modules():
            if type(layer) is nn.Linear:
                layer.forward = partial(_by_fast_product, layer)  # type: ignore[method-assign]
        self.frozen.check_size(channels, image_size)
        self.name = name
        self.arguments: dict[str, Any] = {"head": LINEAR_HEAD, "channels": channels, "image_size": image_size}
        backbone = self.frozen.backbone
        if not (hasattr(backbone, "forward_intermediates") and hasattr(backbone, "feature_info")):
            raise PadError(f"model.backbone={name} does not show its stages, which model.head needs. Choose another.")
        places = np.linspace(_FIRST, _LAST, _STAGES) * (len(backbone.feature_info) - 1)
        self.depths = sorted({round(place) for place in places})
        backbone.prune_intermediate_layers(self.depths, prune_norm=False)
        with torch.no_grad():
            widths = [own.shape[1] for own in self._pooled(torch.zeros(1, channels, image_size, image_size))]
        self.view_width, self.head = widths[-1], LinearHead(sum(widths))

    def features(self, images: Tensor) -> Tensor:
        return in_chunks(lambda part: torch.cat(self._pooled(part), 1), images, _CHUNK_PIXELS)

    def output_of(self, features: Tensor) -> dict[str, Tensor]:
        return {"score": self.head(features), "view": features[:, -self.view_width :]}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.output_of(self.features(images))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.frozen.eval()
        return self

    def _pooled(self, images: Tensor) -> list[Tensor]:
        maps = self.frozen.backbone.forward_intermediates(
            self.frozen.standardised(images), indices=self.depths, norm=True, intermediates_only=True
        )
        maps = [own.float() for own in maps]
        # Over the whole crop alone, the background drowns out the eyes, nose and mouth.
        return [torch.cat([own.mean((2, 3)), deviation(own).flatten(1)], 1) for own in (*map(middle, maps), *maps)]


def _by_fast_product(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight, layer.bias)

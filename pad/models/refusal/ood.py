"""How unlike the training faces an image is.

In each view of an image, one Gaussian describes the training faces and one a set of made-up pictures. Both are means
and covariances of low rank, so they hold no features of any single face.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pad.models.contract import FittedBuffers
from pad.models.preprocessing import deviation
from pad.ops.functional import main_directions, resize

# Being near the made-up pictures counts for this much beside being far from the faces. Distance from the faces alone
# takes noisy faces for stranger than smooth patterns, and the more so without a pretrained network.
_PATTERN_WEIGHT, _PATTERN_WEIGHT_OF_LAYOUT_ALONE = 0.4, 0.7
_SPARE_DIRECTIONS, _ROUNDS = 16, 3  # of the search for a Gaussian's axes
_SOBEL = torch.tensor(
    [
        [[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]],
        [[-1, -2, -1], [0, 0, 0], [1, 2, 1]],
        [[0, 1, 2], [-1, 0, 1], [-2, -1, 0]],
        [[2, 1, 0], [1, 0, -1], [0, -1, -2]],
    ]
)
_SIDE = 128  # enough to tell a face, at a third of the cost of 224
_GRID = 4


def choose_feature_size(network: Any, image_size: int) -> int:
    """The same side for every model, unless the backbone takes only its own. Smaller images give too few features."""
    return _SIDE if image_size == _SIDE or network.takes(network.arguments["channels"], _SIDE) else image_size


class FrozenFeatures(nn.Module):
    """(B, 1, H, W) in [0, 1] -> (B, D) features for each of `views`: what the image shows, and roughly where.

    It keeps a copy of the network. Training teaches the original to ignore all but liveness, after which it cannot
    tell a face from a cat.
    """

    def __init__(self, network: Any, size: int) -> None:
        """`network` is a `TimmNetwork`. Images are resized to `size`, which `choose_feature_size` gives."""
        super().__init__()
        self.network = deepcopy(network).cpu().eval().requires_grad_(False)
        self.channels = network.arguments["channels"]
        self.size = size
        self.views = 2 if hasattr(self.network.backbone, "forward_intermediates") else 1
        self._drop_head()

    def forward(self, images: Tensor) -> list[Tensor]:
        backbone, inputs = self.network.backbone, self.network.standardised(resize(images, self.size))
        if self.channels > 1:  # timm has shared its weights out among them, so together they see a grey image
            inputs = inputs.expand(-1, self.channels, -1, -1)
        if self.views == 1:
            return [self._pooled(backbone.forward_features(inputs))]
        last, (earlier, *_) = backbone.forward_intermediates(inputs, indices=2)
        return [self._pooled(last), resize(earlier, _GRID).flatten(1)]

    def _pooled(self, maps: Tensor) -> Tensor:
        if maps.ndim < 4:
            return maps.mean(1) if maps.ndim == 3 else maps  # a transformer's tokens
        return maps.mean((1, 2) if getattr(self.network.backbone, "output_fmt", "") == "NHWC" else (2, 3))

    def _drop_head(self) -> None:
        """It is a third of MobileNetV3, and would take room in every model's file."""
        backbone, used = self.network.backbone, set()
        heads = {name: part for name, part in backbone.named_children() if name in ("conv_head", "classifier", "head")}
        hooks = [part.register_forward_pre_hook(lambda own, _: used.add(own)) for part in heads.values()]
        self(torch.zeros(1, 1, self.size, self.size))
        for hook, (name, part) in zip(hooks, heads.items(), strict=True):
            hook.remove()
            if part not in used:
                setattr(backbone, name, nn.Identity())


class Gaussian(FittedBuffers):
    """(B, D) features -> (B,) logarithms of their squared Mahalanobis distance."""

    mean: Tensor
    axes: Tensor
    floor: Tensor  # the variance in all other directions

    def __init__(self) -> None:
        super().__init__("mean", "axes", "floor")

    def fit(self, features: Tensor, rank: int) -> "Gaussian":
        self.mean = features.mean(0)
        centred = (features - self.mean) / len(features) ** 0.5
        variances, directions = (own[:rank] for own in main_directions(centred, rank + _SPARE_DIRECTIONS, _ROUNDS))
        total, width = centred.square().sum(), centred.shape[1]
        self.floor = torch.maximum((total - variances.sum()) / max(1, width - rank), 0.1 * total / width) + 1e-12
        self.axes = directions.T * (variances / (variances + self.floor)).sqrt()
        return self

    def forward(self, features: Tensor) -> Tensor:
        offsets = features - self.mean
        along = offsets @ self.axes
        return (((offsets * offsets).sum(1) - (along * along).sum(1)) / self.floor).clamp(min=1e-6).log()


class LayoutFeatures(nn.Module):
    """Where an image has edges, of which direction and size, and where it is bright. It needs no weights."""

    kernels: Tensor
    width = 6 * 6 + 3 * len(_SOBEL) * 4 * 4

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("kernels", _SOBEL[:, None] / 8, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        small = resize(images, 64)
        small = (small - small.mean((2, 3), keepdim=True)) / (deviation(F.avg_pool2d(small, 4)) + 1e-3)
        parts = [0.5 * resize(small, 6).flatten(1)]
        for cell in (16, 8, 4):
            edges = F.conv2d(F.pad(small, (1, 1, 1, 1), mode="replicate"), self.kernels).abs()
            parts.append((F.avg_pool2d(edges, cell) + 0.005).log().flatten(1))
            small = F.avg_pool2d(small, 2)
        return torch.cat(parts, 1)


def unit(features: Tensor) -> Tensor:
    return features / ((features * features).sum(1, keepdim=True) + 1e-12).sqrt()


class OODDetector(nn.Module):
    """(B, 1, H, W) in [0, 1] -> (B,): higher is less like a face.

    `network` adds its views to that of the layout. With `is_lent`, the scoring network is frozen and lends a view.
    """

    def __init__(self, network: FrozenFeatures | None = None, is_lent: bool = False) -> None:
        super().__init__()
        self.layout, self.network, self.is_lent = LayoutFeatures(), network, is_lent
        self.has_layout_alone = network is None and not is_lent
        self.pattern_weight = _PATTERN_WEIGHT_OF_LAYOUT_ALONE if self.has_layout_alone else _PATTERN_WEIGHT
        views = range(1 + is_lent + (0 if network is None else network.views))
        self.faces = nn.ModuleList(Gaussian() for _ in views)
        self.patterns = nn.ModuleList(Gaussian() for _ in views)

    def features(self, images: Tensor, lent: Tensor | None = None) -> list[Tensor]:
        """(B, D) unit vectors for each view."""
        found = [self.layout(images), *([] if self.network is None else self.network(images))]
        return [unit(own) for own in (*found, *([] if lent is None else [lent]))]

    def strangeness(self, features: Sequence[Tensor]) -> Tensor:
        parts = zip(features, self.faces, self.patterns, strict=True)
        first, *others = (faces(own) - self.pattern_weight * patterns(own) for own, faces, patterns in parts)
        return sum(others, first)

    def forward(self, images: Tensor, lent: Tensor | None = None) -> Tensor:
        return self.strangeness(self.features(images, lent))

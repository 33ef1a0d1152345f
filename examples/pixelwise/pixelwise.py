"""A network with pixel-wise supervision, its loss and a noise. Nothing here is part of pad.

The network follows the idea of CDCN (Yu and others, 2020, "Searching Central Difference Convolutional Networks for
Face Anti-Spoofing"): its convolutions look at differences between neighbours, where the texture of a print lies, and it
gives a map in which every cell must tell the class. It is far smaller than theirs, and needs no depth labels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pad.datamodules import Batch


class CentralDifference(nn.Conv2d):
    """A 3 x 3 convolution of each neighbour less `theta` times the centre. With theta 0 it is an ordinary one."""

    def __init__(self, inputs: int, outputs: int, theta: float) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)
        self.theta = theta

    def forward(self, images: Tensor) -> Tensor:
        centre = F.pad(self.weight.sum((2, 3), keepdim=True), (1, 1, 1, 1))
        return F.conv2d(images, self.weight - self.theta * centre, padding=1)


class PixelwiseNet(nn.Module):
    """(B, 1, H, W) images in [0, 1] -> a (B, 1, H / 8, W / 8) `map` of log-odds, and its mean as the `score`."""

    def __init__(self, width: int = 16, theta: float = 0.7) -> None:
        super().__init__()
        self.stem = _block(1, width, theta)
        self.middle = _block(width, 2 * width, theta)
        self.top = _block(2 * width, 4 * width, theta)
        self.head = nn.Conv2d(4 * width, 1, 1)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        cells = self.head(self.top(self.middle(self.stem(images - 0.5))))
        return {"score": cells.mean((1, 2, 3)), "map": cells}


def _block(inputs: int, outputs: int, theta: float) -> nn.Module:
    return nn.Sequential(CentralDifference(inputs, outputs, theta), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


class PixelwiseLoss(nn.Module):
    """Cross-entropy of every cell of the map, and of the score. `map_weight` is the map's share."""

    def __init__(self, map_weight: float = 0.5) -> None:
        super().__init__()
        self.map_weight = map_weight

    def forward(self, output: dict[str, Tensor], batch: Batch) -> Tensor:
        cells, labels = output["map"].flatten(1).float(), batch.is_bona_fide
        of_map = F.binary_cross_entropy_with_logits(cells, labels[:, None].expand_as(cells), batch.weights[:, None])
        of_score = F.binary_cross_entropy_with_logits(output["score"].float(), labels, batch.weights)
        return self.map_weight * of_map + (1 - self.map_weight) * of_score


class Banding(nn.Module):
    """Bright and dark rows, as from a rolling shutter under a flickering lamp.

    It may draw from PyTorch's generator as it likes: pad seeds that for each sample, so a run still resumes exactly.
    """

    def __init__(self, depth: float = 0.3, most_bands: float = 12.0) -> None:
        super().__init__()
        self.depth, self.most_bands = depth, most_bands

    def forward(self, images: Tensor) -> Tensor:
        bands, phase = torch.rand(2, len(images), 1, 1, 1, device=images.device)
        rows = torch.linspace(0, 1, images.shape[2], device=images.device)[:, None]
        return images * (1 + self.depth * torch.sin(2 * torch.pi * (bands * self.most_bands * rows + phase)))

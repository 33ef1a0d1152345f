"""A modality for plain long-wave thermal cameras, in one file. Nothing here is part of pad."""

import numpy as np
import torch
from torch import Tensor, nn

from pad.augment import RandomBlur, RandomDarkNoise, RandomSaltAndPepper
from pad.data.cache.crop_cache import Crops
from pad.modalities import Modality
from pad.models import Levels


class ColumnNoise(nn.Module):
    """Vertical stripes. Each column of a microbolometer has an amplifier with an offset of its own."""

    def __init__(self, deviation: float = 0.03) -> None:
        super().__init__()
        self.deviation = deviation

    def forward(self, images: Tensor) -> Tensor:
        return images + self.deviation * torch.randn_like(images[:, :, :1])


class LongWave(Modality):
    """One image of raw counts, which follow temperature. No lamp lights the face, so no lighting noise applies.

    Args:
        headroom: how far the network's range reaches beyond that of the training faces, as a share of it.
    """

    name = "lwir"
    frames = "one thermal channel"
    detectors = ("none",)  # ours were trained on visible light, so faces come as boxes or as crops
    policies = ("none", "geometric", "noise", "mixed")  # a change of brightness would be one of temperature
    fault_size = 0.5  # there are no glints, so a pixel that stands out is faulty
    level_factor = 1.3
    is_like_photographs = False

    def __init__(self, headroom: float = 0.1) -> None:
        self.headroom = headroom
        self.noises = {
            "blur": RandomBlur(sigma=(1, 3)),
            "dark_noise": RandomDarkNoise(variance=(0.0001, 0.001)),
            "salt_and_pepper": RandomSaltAndPepper(amount=(0.0005, 0.002)),
            "column_noise": ColumnNoise(),
        }

    def fit_levels(self, levels: Levels, crops: Crops, rows: np.ndarray) -> None:
        """One range for all captures keeps the difference in warmth between skin and a mask."""
        low, high = np.median(crops.records["low"][rows]), np.median(crops.records["high"][rows])
        room = self.headroom * (high - low)
        levels.set_range(float(low - room), float(high + room))

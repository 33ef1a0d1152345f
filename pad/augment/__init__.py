"""The twelve noises as kornia augmentations, their mix, and the baseline augmentations."""

from pad.augment.base import Noise
from pad.augment.draws import Draws
from pad.augment.exposure import RandomOverExposure, RandomUnderExposure
from pad.augment.lighting import (
    RandomPipeShadow,
    RandomPipeSource,
    RandomPointShadow,
    RandomPointSource,
    RandomStreakShadow,
    RandomStreakSource,
)
from pad.augment.mixing import STANDARD_NOISES, NoiseAugmentation, RandomNoise, apply_noises, pick_noises
from pad.augment.quality import (
    QUALITY_LOSSES,
    Inversion,
    RandomClipping,
    RandomDimming,
    RandomEqualization,
    RandomGlare,
    RandomShrinking,
)
from pad.augment.sensor import RandomBlur, RandomDarkNoise, RandomSaltAndPepper, RandomShotNoise
from pad.labels import MWIR_NOISES, NOISES

__all__ = [
    "MWIR_NOISES",
    "NOISES",
    "QUALITY_LOSSES",
    "STANDARD_NOISES",
    "Draws",
    "Inversion",
    "Noise",
    "NoiseAugmentation",
    "RandomBlur",
    "RandomClipping",
    "RandomDarkNoise",
    "RandomDimming",
    "RandomEqualization",
    "RandomGlare",
    "RandomNoise",
    "RandomOverExposure",
    "RandomPipeShadow",
    "RandomPipeSource",
    "RandomPointShadow",
    "RandomPointSource",
    "RandomSaltAndPepper",
    "RandomShotNoise",
    "RandomShrinking",
    "RandomStreakShadow",
    "RandomStreakSource",
    "RandomUnderExposure",
    "apply_noises",
    "pick_noises",
]

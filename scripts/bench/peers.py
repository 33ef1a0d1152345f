"""The twelve noises as other people would make them."""

import os
from typing import Any

import cv2
import numpy as np
from skimage import exposure, filters, util

from pad.labels import NOISES


def albumentations_mix(p: float = 1.0, grain: bool = False) -> Any:
    """AlbumentationsX's nearest transform to each noise, on uint8 images.

    Only with `grain` do the lighting transforms also get the shot and dark noise that ours have.
    """
    os.environ |= {"ALBUMENTATIONS_NO_TELEMETRY": "1", "ALBUMENTATIONS_OFFLINE": "1"}
    import albumentations as A

    def lit(light: Any, variance: float) -> Any:
        deviation = variance**0.5
        noises = [A.ShotNoise(scale_range=(1 / 255, 1 / 255), p=1), A.GaussNoise((deviation, deviation), p=1)]
        return A.Sequential([light, *noises], p=1) if grain else light

    sources = [A.Illumination(mode=mode, effect_type="brighten", p=1) for mode in ("gaussian", "linear", "corner")]
    shadows = [A.RandomShadow(shadow_roi=(0, 0, 1, 1), num_shadows_range=(1, 1), p=1) for _ in sources]
    transforms = [
        A.GaussianBlur(sigma_range=(3, 5), p=1),
        A.GaussNoise(std_range=(0.1, 0.173), p=1),
        A.ShotNoise(scale_range=(1 / 255, 1 / 255), p=1),
        A.SaltAndPepper(amount_range=(0.003, 0.006), p=1),
        A.RandomGamma(gamma_range=(300, 500), p=1),
        A.RandomGamma(gamma_range=(15, 25), p=1),
        *(lit(light, 0.001) for light in sources),
        *(lit(light, 0.01) for light in shadows),
    ]
    return A.Compose([A.OneOf(transforms, p=p)], seed=0)


def papers_way(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One noise on one float image, with scikit-image and OpenCV."""
    name = NOISES[rng.integers(len(NOISES))]
    if name == "blur":
        return filters.gaussian(image, rng.uniform(3, 5), truncate=3.5)
    if name == "dark_noise":
        return util.random_noise(image, "gaussian", rng, var=rng.uniform(0.01, 0.03))
    if name == "shot_noise":
        return util.random_noise(image, "poisson", rng)
    if name == "salt_and_pepper":
        return util.random_noise(image, "s&p", rng, amount=rng.uniform(0.003, 0.006))
    if name.endswith("exposure"):
        return _exposed(image, rng.uniform(0.03, 0.15) if name == "under_exposure" else rng.uniform(0.85, 0.9))
    mask = filters.gaussian(_region(name, len(image), rng), 2, truncate=3.5)
    is_shadow = name.endswith("shadow")
    bright = util.random_noise(_exposed(image, min(1.2 * image.mean(), 0.75)), "poisson", rng)
    dark = _exposed(image, max(0.8 * image.mean(), 0.1))
    dark = util.random_noise(dark, "gaussian", rng, var=0.01 if is_shadow else 0.001)
    mask = 1 - mask if is_shadow else mask
    return mask * bright + (1 - mask) * dark


def _exposed(image: np.ndarray, mean: float) -> np.ndarray:
    gamma, result = 1.0, image
    for _ in range(20):
        if abs(result.mean() - mean) < 0.005:
            break
        gamma *= np.log(mean) / np.log(result.mean())
        result = exposure.adjust_gamma(image, gamma)
    return result


def _region(name: str, side: int, rng: np.random.Generator) -> np.ndarray:
    mask = np.zeros((side, side))
    if name.startswith("point"):
        radii = (rng.uniform(0.05, 0.35, 2) * side).astype(int)
        centre = rng.integers(radii.max(), side - radii.max(), 2)
        return cv2.ellipse(mask, centre.tolist(), radii.tolist(), rng.uniform(0, 180), 0, 360, 1, -1)
    is_streak = name.startswith("streak")
    top = rng.uniform(0.25, 0.75, 2) if is_streak else rng.uniform(0.1, 0.33, 2)
    bottom = np.ones(2) if is_streak else rng.uniform(0.55, 0.67, 2)
    corners = np.array([[0, top[0]], [1, top[1]], [1, bottom[1]], [0, bottom[0]]]) * side
    return cv2.fillPoly(mask, [corners.astype(np.int32)], 1)

"""Made-up pictures that show no face: gradients, stripes, checks, noise, shapes, writing and clutter."""

from functools import cache
from string import ascii_letters, digits

import cv2
import numpy as np
import torch
from torch import Tensor

_SIDE = 128
_COUNT = 448


@cache
def faceless_patterns() -> Tensor:
    """(N, 1, 128, 128) in [0, 1], the same at every call."""
    rng = np.random.default_rng(0)
    kinds = (_waves, _cloud, _clutter, _clutter, _writing, _grain, _shape)
    pictures = []
    for index in range(_COUNT):
        picture = cv2.normalize(kinds[index % len(kinds)](rng), None, 0, 1, cv2.NORM_MINMAX, cv2.CV_32F)
        contrast = rng.uniform(0.1, 1)
        grain = rng.normal(0, rng.choice([0, 0, 0.01, 0.03]), picture.shape)
        pictures.append(contrast * picture + rng.uniform(0, 1 - contrast) + grain)
    return torch.tensor(np.array(pictures), dtype=torch.float32).clamp(0, 1)[:, None]


def _waves(rng: np.random.Generator) -> np.ndarray:
    """Stripes, checks or rings. The longest waves are gradients."""
    y, x = np.indices((_SIDE, _SIDE)) * 2 / _SIDE - 1
    turn = rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)])
    along, across = x * np.cos(turn) + y * np.sin(turn), y * np.cos(turn) - x * np.sin(turn)
    frequency, phase = 2 ** rng.uniform(-2, 6), rng.uniform(0, 2 * np.pi)
    stripes, crossing, rings = (np.sin(frequency * place + phase) for place in (along, across, np.hypot(x, y)))
    return np.tanh(rng.choice([stripes, stripes * crossing, rings]) * 2 ** rng.uniform(-2, 4))


def _cloud(rng: np.random.Generator) -> np.ndarray:
    """Coarse noise, enlarged into blocks or smoothly."""
    coarse = rng.random([int(2 ** rng.uniform(1, 5))] * 2)
    kernel = rng.choice([cv2.INTER_NEAREST, cv2.INTER_LINEAR, cv2.INTER_CUBIC])
    return cv2.resize(coarse, (_SIDE, _SIDE), interpolation=kernel)


def _grain(rng: np.random.Generator) -> np.ndarray:
    return cv2.GaussianBlur(rng.normal(size=(_SIDE, _SIDE)), (0, 0), 2 ** rng.uniform(-2, 1))


def _clutter(rng: np.random.Generator) -> np.ndarray:
    picture = _cloud(rng) * rng.uniform(0, 0.5) + rng.uniform(0, 0.5)
    for _ in range(int(2 ** rng.uniform(0, 6))):
        centre, sides = rng.normal(0.5, 0.25, 2) * _SIDE, 2 ** rng.uniform(-5, -0.3, 2) * _SIDE
        box = (tuple(centre), tuple(sides), rng.choice([0, rng.uniform(0, 180)]))
        if rng.random() < 0.5:
            cv2.ellipse(picture, box, rng.random(), cv2.FILLED)
        else:
            cv2.fillConvexPoly(picture, cv2.boxPoints(box).astype(np.int32), rng.random())
    return cv2.GaussianBlur(picture, (0, 0), rng.uniform(0.3, 1.5))


def _shape(rng: np.random.Generator) -> np.ndarray:
    """One bright thing where a face would be, sharp or blurred to a glow."""
    picture, side = np.zeros((_SIDE, _SIDE)), rng.uniform(0.2, 1) * _SIDE
    box = (tuple(rng.normal(0.5, 0.04, 2) * _SIDE), (side, side * rng.choice([1, rng.uniform(0.7, 1.4)])), 0)
    if rng.random() < 0.8:
        cv2.ellipse(picture, box, 1, cv2.FILLED)
    else:
        cv2.fillConvexPoly(picture, cv2.boxPoints(box).astype(np.int32), 1)
    return cv2.GaussianBlur(picture, (0, 0), rng.choice([0.3, 2 ** rng.uniform(0, 5)]))


def _writing(rng: np.random.Generator) -> np.ndarray:
    page, height = np.zeros((2 * _SIDE, 2 * _SIDE), np.uint8), int(2 ** rng.uniform(3, 6.5))
    for row in range(height, len(page), height):
        line = "".join(rng.choice(list(ascii_letters + digits + " " * 12), 60))
        cv2.putText(page, line, (4, row), cv2.FONT_HERSHEY_SIMPLEX, height / 36, 255)
    return cv2.resize(page if rng.random() < 0.3 else ~page, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)

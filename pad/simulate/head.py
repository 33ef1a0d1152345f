"""A simple 3D head, shared by both simulators."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np


def texture(rng: np.random.Generator, shape: tuple[int, ...], grain: float) -> np.ndarray:
    """Noise of unit deviation whose features are about `grain` pixels wide."""
    step = max(1, int(grain))
    coarse = rng.standard_normal((shape[0] // step + 2, shape[1] // step + 2), np.float32)
    field = cv2.resize(cv2.GaussianBlur(coarse, (0, 0), grain / step), shape[::-1], interpolation=cv2.INTER_CUBIC)
    return field / field.std()


def step(value: np.ndarray, width: float) -> np.ndarray:
    """0 below zero and 1 above, smoothly."""
    return np.clip(value / width + 0.5, 0, 1)


@dataclass(frozen=True)
class Person:
    width: float
    eye_gap: float
    eye_height: float
    nose: float
    mouth_width: float
    hairline: float
    skin: float  # from 0 to 1: albedo in NIR, roughness in MWIR
    seed: int  # of whatever else stays the same in all of this person's captures

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Person":
        ranges = [(0.68, 0.82), (0.27, 0.35), (-0.26, -0.16), (0.18, 0.3), (0.2, 0.3), (-0.85, -0.62), (0, 1)]
        traits: list[Any] = [*(rng.uniform(*limits) for limits in ranges), int(rng.integers(2**32))]
        return cls(*traits)


class Head:
    """One person in one pose, as maps over the frame. `u` and `v` run across and down the face."""

    def __init__(self, person: Person, rng: np.random.Generator, shape: tuple[int, int], turn: float) -> None:
        self.radius = rng.uniform(0.27, 0.38) * shape[0]
        centre_x, centre_y = (side * rng.uniform(0.45, 0.55) for side in shape[::-1])
        yaw, pitch, roll = (rng.uniform(-1, 1, 3) * [turn, turn / 3, 0.12]).tolist()
        rows, columns = np.indices(shape, np.float32)
        x, y = (columns - centre_x) / self.radius, (rows - centre_y) / self.radius
        x, y = x + roll * y, y - roll * x
        reach = (x / person.width) ** 2 + y**2
        dome = np.sqrt(np.clip(1 - reach, 0, 1))
        self.u, self.v = u, v = x - yaw * dome, y - pitch * dome
        self.inside = step(1 - reach, 0.04)
        self.shoulders = np.maximum(step(0.42 - np.abs(x), 0.03) * (y > 0), step(y - 1.15 - 0.12 * x**2, 0.03))
        self.hair = self.inside * step(person.hairline + 0.5 * u**2 - v, 0.06)

        def spot(across: float, down: float, width: float, height: float) -> np.ndarray:
            return np.exp(-np.minimum(((np.abs(u) - across) / width) ** 2 + ((v - down) / height) ** 2, 30))

        self.eyes = spot(person.eye_gap, person.eye_height, 0.14, 0.065)
        self.pupils = spot(person.eye_gap, person.eye_height, 0.05, 0.05)
        self.brows = spot(person.eye_gap, person.eye_height - 0.17, 0.17, 0.035)
        self.nostrils = spot(0.07, 0.24, 0.045, 0.03)
        self.mouth = spot(0, 0.52, person.mouth_width, rng.uniform(0.035, 0.07))
        sockets = spot(person.eye_gap, person.eye_height, 0.2, 0.14)
        self.depth = 0.7 * dome + person.nose * spot(0, 0.1, 0.12, 0.22) - 0.08 * sockets + 0.02 * self.mouth
        half = person.width * self.radius
        self.box = [round(edge) for edge in (centre_x - half, centre_y - self.radius, centre_x + half)]
        self.box.append(round(centre_y + self.radius))

    def pattern(self, rng: np.random.Generator, grain: float) -> np.ndarray:
        """A `texture` that lies on the face, and so moves with it. `grain` is in hundredths of the head's radius."""
        across, down = (np.float32(100 * place + 128) for place in (self.u, self.v))
        return cv2.remap(texture(rng, (256, 256), grain), across, down, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)

    def normals(self, depth: np.ndarray) -> np.ndarray:
        """(3, H, W) unit normals of a surface, with z towards the camera."""
        down, across = np.gradient(depth * self.radius)
        return np.stack([-across, -down, np.ones_like(depth)]) / np.sqrt(across**2 + down**2 + 1)

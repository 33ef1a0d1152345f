"""Thermal faces and silicone masks through a polarizer, from Fresnel emission."""

import cv2
import numpy as np

from pad.labels import ANGLES, BONA_FIDE
from pad.simulate.head import Head, Person, step, texture

SHAPE = (256, 320)
PRESENTATIONS = (BONA_FIDE, "silicone_mask")
_ROOM_CELSIUS = 25.0
_COUNTS_AT_ROOM = 6000
_SECOND_RADIATION_CONSTANT = 14388 / 4.25  # kelvin, at the middle of the 3.7 to 4.8 um band


def reflectances(cos_zenith: np.ndarray, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fresnel's, for s and p polarization."""
    root = np.sqrt(index**2 - 1 + cos_zenith**2)
    tilted = index**2 * cos_zenith
    return ((cos_zenith - root) / (cos_zenith + root)) ** 2, ((tilted - root) / (tilted + root)) ** 2


def emitted_polarization(cos_zenith: np.ndarray, index: np.ndarray, roughness: np.ndarray) -> np.ndarray:
    """Half the difference between p and s emissivity. It rises with the index and falls with roughness."""
    reflected_s, reflected_p = reflectances(cos_zenith, index)
    return (reflected_s - reflected_p) / 2 / (1 + 8 * roughness**2)


def render(
    person: Person, presentation: str, frame: int, rng: np.random.Generator
) -> tuple[list[np.ndarray], list[int], dict[str, str]]:
    """The four frames, the face's box and the manifest's other columns."""
    temperature = ("normal", "warmed")[frame % 2]
    scenes, box = ideal_frames(person, presentation, temperature == "warmed", rng)
    return recorded(scenes, rng), box, {"temperature": temperature}


def ideal_frames(
    person: Person, presentation: str, is_warmed: bool, rng: np.random.Generator
) -> tuple[list[np.ndarray], list[int]]:
    """What the lens makes of a head that keeps still, at each angle, and the face's box."""
    head = Head(person, rng, SHAPE, turn=0.25)
    celsius = rng.uniform(32, 35.5) + 2 * is_warmed + 0.35 * texture(rng, SHAPE, 5)
    celsius += 0.12 * texture(rng, SHAPE, 1.5) + 1.2 * head.eyes - 2.5 * head.nostrils + head.mouth - 1.5 * head.brows
    index = np.full(SHAPE, rng.uniform(1.36, 1.44), np.float32)
    roughness = (0.24 + 0.12 * person.skin) * (1 + 0.12 * texture(rng, SHAPE, 6))
    depth = head.depth + rng.uniform(0.001, 0.004) * texture(rng, SHAPE, 4)

    if presentation != BONA_FIDE:
        holes = step(np.maximum.reduce([head.eyes, head.nostrils, head.mouth]) - 0.25, 0.12)
        mask = 1 - holes
        index += mask * rng.uniform(0.02, 0.12)
        roughness *= 1 - mask * rng.uniform(0.05, 0.35)
        thickness = rng.uniform(0.02, 0.07)  # of the head's radius, so about 2 to 8 mm
        depth += thickness * cv2.GaussianBlur(mask, (0, 0), 1.5)
        cooling = rng.uniform(0.3, 2.0) * (0.2 if is_warmed else 1)  # the attacker has warmed the mask as well
        # Heat spreads sideways about as far as it travels outwards, which blurs the wearer's own pattern.
        celsius += mask * (cv2.GaussianBlur(celsius, (0, 0), thickness * head.radius) - celsius - cooling)

    around = _ROOM_CELSIUS + 0.3 * texture(rng, SHAPE, 10)
    around += head.shoulders * (5 + 0.5 * texture(rng, SHAPE, 4))
    celsius = around + head.inside * (celsius - 4 * head.hair - around)
    radiance = _COUNTS_AT_ROOM * np.exp(
        _SECOND_RADIATION_CONSTANT * (1 / (_ROOM_CELSIUS + 273.15) - 1 / (celsius + 273.15))
    )
    normals = head.normals(depth)
    # What the surface does not emit it reflects from the room, so only the difference is polarized.
    above_room = (radiance - _COUNTS_AT_ROOM) * head.inside * (1 - head.hair)
    radiance -= above_room * sum(reflectances(normals[2], index)) / 2
    polarized = above_room * emitted_polarization(normals[2], index, roughness)
    azimuth = np.arctan2(-normals[1], normals[0])
    scenes = (radiance + polarized * np.cos(2 * (azimuth - angle * np.pi / 180)) for angle in ANGLES)
    return [cv2.GaussianBlur(scene, (0, 0), 0.9) for scene in scenes], head.box


def recorded(scenes: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Those frames in counts, with the head's motion between them and the camera's faults."""
    rows, columns = np.indices(SHAPE, np.float32)
    spot = np.exp(-((rows - SHAPE[0] / 2) ** 2 + (columns - SHAPE[1] / 2) ** 2) / 1500)
    cold_reflection = spot * rng.uniform(50, 200) * (rng.random() < 0.25)
    sensor_noise, frames = rng.uniform(2, 6), []
    for angle, still in zip(ANGLES, scenes, strict=True):
        scene = still
        if angle:
            motion = cv2.getRotationMatrix2D((SHAPE[1] / 2, SHAPE[0] / 2), rng.uniform(-0.6, 0.6), 1)
            motion[:, 2] += rng.uniform(-2.5, 2.5, 2)
            scene = cv2.warpAffine(still, motion, SHAPE[::-1], None, cv2.INTER_LANCZOS4, cv2.BORDER_REPLICATE)
        counts = (scene - cold_reflection) * rng.normal(1, 0.0005) + rng.normal(0, sensor_noise, SHAPE)
        frames.append(np.rint(counts).astype(np.uint16))
    return frames

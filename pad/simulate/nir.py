"""Near-infrared faces and three attacks. Much of the evidence lies in fine texture, which noise can destroy.

A person keeps their looks from capture to capture, and each of their attacks is one object. Without that, nobody could
be recognised, and it would not matter who shows which class in training.
"""

import cv2
import numpy as np

from pad.labels import BONA_FIDE
from pad.simulate.head import Head, Person, step, texture

SHAPE = (240, 320)
PRESENTATIONS = (BONA_FIDE, "paper", "spandex", "covid_mask")
_AMBIENT = {"lab_dark": 0.05, "lab_light": 0.3, "sun": 0.55}
# Contrasts of fine texture. They overlap, as those of the cheeks in real NIR crops of faces and attacks do.
_SKIN_CONTRAST = (0.015, 0.08)
_MATERIAL_CONTRAST = (0.02, 0.1)


def render(
    person: Person, presentation: str, frame: int, rng: np.random.Generator
) -> tuple[list[np.ndarray], list[int], dict[str, str]]:
    """The image, the face's box and the manifest's other columns."""
    head = Head(person, rng, SHAPE, turn=0.3)
    lighting = list(_AMBIENT)[frame % len(_AMBIENT)]
    normals = head.normals(head.depth)
    ambient = np.clip(rng.uniform(-0.7, 0.7) * normals[0] - 0.4 * normals[1] + 0.6, 0, 1)
    shading = (1 - _AMBIENT[lighting]) * normals[2] + _AMBIENT[lighting] * ambient

    looks = np.random.default_rng(person.seed)
    tone, clothes = 0.6 + 0.3 * person.skin, looks.uniform(0.15, 0.7)
    markings = _markings(head, person, looks)
    pores = 1 + _contrast(looks, _SKIN_CONTRAST) * head.pattern(looks, 1.8)
    face = cv2.GaussianBlur(shading, (0, 0), 2.5) * tone * markings * pores  # light scatters under the surface
    # The lamp beside the lens, mirrored in the eyes. The floor adds nothing in float32, and a power that underflows
    # takes longer than all the rest of the picture.
    face += 0.6 * np.maximum(head.pupils, 0.001) ** 8
    if presentation != BONA_FIDE:
        instrument = np.random.default_rng([person.seed, PRESENTATIONS.index(presentation)])
        printed = tone * (1 - instrument.uniform(0.5, 1) * (1 - markings))  # many inks are pale in NIR
        strength = _contrast(instrument, _MATERIAL_CONTRAST)
        if presentation == "paper":  # a flat print of the shaded face, lit as a plane
            face = cv2.GaussianBlur(shading, (0, 0), 2.5) * printed * (1 + rng.uniform(-0.2, 0.2) * head.u)
            face *= 1 + strength * head.pattern(instrument, 1)
        else:
            pitch = instrument.uniform(50, 90)
            weave = np.sin(pitch * head.u) * np.sin(pitch * head.v)
            cloth = cv2.GaussianBlur(shading, (0, 0), 1.5) * printed * (1 + 2 * strength * weave)
            face = cloth if presentation == "spandex" else face + (cloth - face) * step(head.v - 0.02, 0.03)

    scene = 0.1 + 0.25 * _AMBIENT[lighting] + 0.03 * texture(rng, SHAPE, 16)
    scene += (clothes - scene) * head.shoulders
    scene += (face - scene) * head.inside
    exposure = rng.uniform(70, 150) / np.average(scene, weights=head.inside)  # so brightness tells nothing
    counts = cv2.GaussianBlur(scene * exposure, (0, 0), 0.6) + rng.normal(0, rng.uniform(0.8, 2), SHAPE)
    return [np.clip(np.rint(counts), 0, 255).astype(np.uint8)], head.box, {"lighting": lighting}


def _markings(head: Head, person: Person, looks: np.random.Generator) -> np.ndarray:
    """What a photograph of this person shows, as a factor on the albedo of plain skin."""
    brows, lips, hair, beard = looks.uniform([0.2, 0.2, 0.3, 0.15], [0.7, 0.5, 0.85, 0.5]).tolist()
    has_beard, has_glasses = looks.random(2) < 0.3
    marks = 0.35 * head.eyes + 0.55 * head.pupils + brows * head.brows + 0.6 * head.nostrils + lips * head.mouth
    markings = (1 - np.minimum(marks, 0.9)) * (1 + 0.03 * head.pattern(looks, 7)) * (1 - hair * head.hair)
    if has_beard:
        markings *= 1 - beard * step(head.v - 0.36 + 0.5 * head.u**2, 0.15)
    if has_glasses:
        from_lens = np.hypot(np.abs(head.u) - person.eye_gap, looks.uniform(1, 1.6) * (head.v - person.eye_height))
        markings *= 1 - 0.7 * step(0.018 - np.abs(from_lens - 0.9 * person.eye_gap), 0.02)
    return markings


def _contrast(rng: np.random.Generator, limits: tuple[float, float]) -> float:
    """Faint textures are commoner than strong ones, so it is uniform in its logarithm."""
    return float(np.exp(rng.uniform(*np.log(limits))))

"""Block-max features, and MWIR preprocessing from files."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import torch

from pad.capture.cropper import Cropper
from pad.capture.cropping import Cropping
from pad.capture.registration import Refiner, band_pass
from pad.config import load_config
from pad.data.manifest.manifest import captures_of, read_captures
from pad.modalities import MWIR
from pad.models import gradient_block_max
from pad.models.detectors import build_detector
from pad.polarization import dolp
from pad.simulate import simulate
from scripts.bench.timing import in_turns, versus


def features(_: Path) -> Iterator[str]:
    images = np.random.default_rng(0).uniform(0, 255, (256, 196, 196)).astype(np.float32)
    batch = torch.from_numpy(images)[:, None]
    np.testing.assert_allclose(gradient_block_max(batch[:1])[0], _numpy_features(images[0]), rtol=1e-5)
    ours, peer = in_turns(
        lambda: gradient_block_max(batch), lambda: [_numpy_features(image) for image in images], rounds=15
    )
    yield versus("256 images, against vectorised NumPy on each", ours, peer, 5, "ms")


def _numpy_features(image: np.ndarray) -> np.ndarray:
    padded = np.pad(image, 2, mode="edge")
    g = np.sqrt((padded[2:-2, :-4] - padded[2:-2, 4:]) ** 2 + (padded[:-4, 2:-2] - padded[4:, 2:-2]) ** 2)
    return np.where(g < 77, 0.07 * g, 2.5 * g).reshape(14, 14, 14, 14).max(axis=(1, 3)).ravel()


def preprocessing(folder: Path) -> Iterator[str]:
    manifest = read_captures(simulate("mwir", folder, 8, 4, seed=9))
    cropper, rows = (
        Cropper(MWIR(), Cropping(**load_config("mwir").cropping), build_detector),
        np.arange(len(manifest)),
    )

    def ours() -> list[torch.Tensor]:
        return [dolp(torch.from_numpy(crop.pixels)) for crop in cropper(captures_of(manifest, rows), list)]

    times = in_turns(ours, lambda: [_plain_script(files) for files in manifest.files], rounds=3)
    yield versus(
        "read, register and DoLP for a capture, against a plain script", *(t / len(rows) for t in times), 2, "ms"
    )


def _plain_script(files: np.ndarray) -> np.ndarray:
    """Full-size SIFT, then our own refinement."""
    frames = [cv2.imread(file, cv2.IMREAD_UNCHANGED).astype(np.float32) for file in files]
    sift, refiner = cv2.SIFT.create(contrastThreshold=0.01), Refiner(frames[0])
    found = [
        sift.detectAndCompute(cv2.normalize(frame, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U), None) for frame in frames
    ]
    for index in (1, 2, 3):
        matches = cv2.BFMatcher(crossCheck=True).match(found[0][1], found[index][1])
        before = np.array([found[0][0][match.queryIdx].pt for match in matches])
        after = np.array([found[index][0][match.trainIdx].pt for match in matches])
        start = cv2.estimateAffinePartial2D(before, after)[0]
        motion = refiner.refine(band_pass(frames[index]), start)
        flags = cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP
        frames[index] = cv2.warpAffine(
            frames[index], start if motion is None else motion, frames[0].shape[::-1], flags=flags
        )
    i0, i45, i90, i135 = (cv2.resize(frame, (196, 196), interpolation=cv2.INTER_AREA) for frame in frames)
    return np.hypot(i0 - i90, i45 - i135) / np.maximum(i0 + i90, 1e-9)

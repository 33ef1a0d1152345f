"""Reading an image as `pad` does, for users' scripts."""

from pathlib import Path

import numpy as np

from pad.capture.decoding.images import read_picture


def read_image(path: str | Path) -> np.ndarray:
    """(H, W) grey levels."""
    return read_picture(path).grey

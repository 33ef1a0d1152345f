"""Reading and writing checkpoints.

A checkpoint is Lightning's, with two more keys: `format`, and `model` for what prediction needs beside the weights.
"""

import io
import platform
import warnings
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import cv2
import torch

from pad.errors import PadError
from pad.utils.files import FORMAT, check_format, write_whole
from pad.utils.version import __version__

PREFIX = "scorer."  # of the scorer's entries in a task's state
ONLY_TO_RESUME = "only_to_resume"  # a key by which a checkpoint's writer says that it will not wait for a validation
_LIBRARIES = (
    "torch",
    "torchvision",
    "lightning",
    "torchmetrics",
    "timm",
    "kornia",
    "numpy",
    "scipy",
    "pandas",
    "scikit-learn",
)


def write_tensors(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(content | {"format": FORMAT}, buffer)
    write_whole(path, buffer.getbuffer())


def read_tensors(path: Path) -> dict[str, Any]:
    """Runs none of the file's code."""
    if not path.is_file():
        raise PadError(f"{path}: no such file. Give a finished run's folder, or its model.ckpt.")
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            if damaged_member := ZipFile(file).testzip():  # torch.save writes CRCs, and torch.load ignores them
                raise BadZipFile(damaged_member)
            file.seek(0)
            content = dict(torch.load(file, map_location="cpu", weights_only=True))
        version = content["format"]
    except Exception as error:  # a damaged file can fail anywhere in the unpickler
        raise PadError(f"{path} is damaged, holds code or is not from pad, and was not loaded. Restore it.") from error
    check_format(version, path)
    return content


@cache
def versions() -> dict[str, str]:
    own = {"pad": __version__, "python": platform.python_version()}
    return (
        own | {name: version(name) for name in _LIBRARIES} | {"opencv": cv2.__version__}
    )  # it has several distributions

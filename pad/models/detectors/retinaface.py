"""The RetinaFace detector."""

import os
import sys
import warnings
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pad.errors import PadError
from pad.models.detectors.base import BaseDetector
from pad.utils.console import say


class RetinaFace(BaseDetector):
    """The retina-face package's PyTorch network, run on a batch, and its decoding for each image."""

    default_size = 640

    def __init__(self, device: torch.device, size: int | None, network: Any = None) -> None:
        super().__init__(device, size)
        self.package = import_retinaface()
        try:
            with redirect_stdout(sys.stderr):
                self.network = (network or self.package.retinaface_pth_model.build_model()).eval().to(device)
        except (ValueError, OSError, RuntimeError) as error:
            raise PadError(
                "Cannot get RetinaFace's weights. Connect once, or copy retinaface.pth to "
                "~/.deepface/weights. Or choose another detector: yunet, or none if the images are crops."
            ) from error
        if device.type == "cpu":
            say("RetinaFace is slow on a CPU; the yunet detector is many times faster. Crops are cached.")

    def find(self, images: Tensor) -> list[np.ndarray]:
        # On a CPU a batch gains nothing, and this network's activations are large.
        parts = [self.network(part) for part in images.split(1 if images.is_cpu else len(images))]
        outputs = [torch.cat(layers).cpu() for layers in zip(*parts, strict=True)]
        stand_in = np.zeros(images.shape[1:], np.uint8)  # the decoder reads only its size
        found = []
        for own in zip(*(output.split(1) for output in outputs), strict=True):
            faces = self.package.detect_faces(stand_in, model=lambda _, own=own: own, allow_upscaling=False)
            found.append(np.array([[*face["facial_area"], face["score"]] for face in faces.values()]).reshape(-1, 5))
        return found


def import_retinaface() -> Any:
    os.environ["DEEPFACE_BACKEND_ENGINE"] = "pytorch"  # it prefers TensorFlow
    with warnings.catch_warnings():  # it silences all warnings on import
        from retinaface import RetinaFace as package
    return package

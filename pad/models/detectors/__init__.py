"""Face detectors, which implement the protocol `pad.capture.cropper.Detector`."""

from collections.abc import Mapping
from typing import Any

from pad.capture.cropping import Cropping
from pad.models.detectors.base import BaseDetector
from pad.models.detectors.retinaface import RetinaFace
from pad.ops.devices import pick_device


def build_detector(cropping: Cropping, device: str = "cpu", yunet: Mapping[str, Any] | None = None) -> BaseDetector:
    """The detector that `cropping` names. `yunet` holds YuNet's weights, in place of the published ones."""
    arguments = pick_device(device), cropping.detector_size
    if cropping.detector != "yunet":
        return RetinaFace(*arguments)
    from pad.models.detectors.yunet import YuNet  # kornia and torchvision take seconds to import

    return YuNet(*arguments, yunet)

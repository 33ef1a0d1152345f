"""Measuring the framing of ready-made crops, so that a model cuts faces out of whole frames in the same way."""

import cv2
import numpy as np
import torch

from pad.capture.cropping import Framing
from pad.data.cache.crop_cache import Crops
from pad.errors import PadError
from pad.modalities import Modality
from pad.models.detectors.yunet import YuNet

_SAMPLE_COUNT = 48
_HEIGHT = 128
_MIN_FOUND_FRACTION = 0.25


def needs_framing(crops: Crops, rows: np.ndarray, modality: Modality) -> bool:
    """Whether all `rows` are ready-made crops, of a modality in which a detector can find faces."""
    return "yunet" in modality.detectors and bool(crops.records["shape"][rows].all())


def measure_framing(crops: Crops, rows: np.ndarray, modality: Modality) -> Framing | None:
    """The median framing of the first `rows`, which must be in random order.

    Returns None if they are not ready-made crops, if YuNet's weights are unavailable, or if it finds too few faces.
    """
    if not needs_framing(crops, rows, modality):
        return None
    try:
        detector = YuNet(torch.device("cpu"), None)
    except PadError:  # training on crops needs no detector, and the run's caveats say that this is unmeasured
        return None
    heights, widths = crops.records["shape"][rows].T
    width = round(_HEIGHT * np.median(widths / heights))
    pixels = crops.read(rows[:_SAMPLE_COUNT]).float()[:, modality.face_channels or slice(1)].mean(1).numpy()
    images = [cv2.resize(image, (width, _HEIGHT)) for image in pixels]
    detections = [(image, box[:4]) for image, box in zip(images, detector(images), strict=True) if box is not None]
    boxes = [box for box in detector.refine_boxes(detections) if box is not None]
    is_measurable = len(boxes) >= _MIN_FOUND_FRACTION * len(images)
    return Framing.from_boxes(np.array(boxes), _HEIGHT, width) if is_measurable else None

"""Opening a model for prediction. An ONNX file needs torch only for a detector, and pandas only for a manifest."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from pad.capture.cropper import Detector
from pad.capture.cropping import Cropping
from pad.capture.decoding.clips import is_clip
from pad.capture.readers import Reader
from pad.errors import PadError
from pad.inference.inputs import PredictionInput
from pad.inference.model import InferenceModel
from pad.inference.onnx_model import OnnxModel
from pad.inference.predictor import Predictor


def load_predictor(path: Path, detector: str | None, device: str, trust_code: bool, rotate: int | None) -> Predictor:
    model: InferenceModel
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        if device not in ("auto", "cpu"):
            raise PadError(f"pad runs an ONNX file on the CPU, not on '{device}'. Use cpu or auto, or give the run.")
        model = OnnxModel.load(path)
    else:
        from pad.checkpoints.model import TrainedModel

        model = TrainedModel.load(path, trust_code, device)
    return Predictor(model, partial(_build_detector, model, device), _read_manifest, detector, rotate)


def _build_detector(model: InferenceModel, device: str, cropping: Cropping) -> Detector:
    from pad.models.detectors import build_detector

    return build_detector(cropping, device, model.yunet)


def _read_manifest(path: str, modality: Reader) -> Iterator[PredictionInput]:
    from pad.data.manifest.manifest import captures_of, read_captures, refuse_other_boxes

    manifest = read_captures(path, modality.columns, modality.has_streams)
    refuse_other_boxes(manifest)
    captures = captures_of(manifest, np.arange(len(manifest)))
    return map(PredictionInput, manifest.names, captures, map(is_clip, manifest.files[:, 0]))

"""A model that predicts from an ONNX file, without torch. Nothing in the file's metadata is taken on trust."""

from collections.abc import Sequence
from math import inf, isfinite
from pathlib import Path
from typing import Any, Self

import numpy as np

from pad.capture.cropping import Cropping, Framing
from pad.capture.readers import MAX_STREAMS, PolarizerReader, Reader, ResizedCrop, StreamReader
from pad.errors import PadError
from pad.inference.model import InferenceModel
from pad.inference.onnx_file import as_text, damaged, from_text, open_session, opened
from pad.labels import DEPTH_NAMES, DETECTORS, OUTCOMES, TURNS
from pad.migrations import migrate_onnx_description
from pad.rates.probability import Probability

_READING = ("develop", "streams_of", "to_search", "depth_of", "has_colour")  # NumPy code, which no graph can hold
_MOST_CHANNELS = 64


class _Graph:
    """A part of the file, in onnxruntime."""

    def __init__(self, content: bytes, path: Path) -> None:
        self.path = path
        try:
            self.session = open_session(content)
            self.inputs = [own.name for own in self.session.get_inputs()]
        except Exception as error:  # onnxruntime's errors have no other class in common
            raise damaged(path, error) from error

    def __call__(self, arrays: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
        """The first outputs for one sample, which must fill these shapes."""
        try:
            # A scoring graph may have no input for the defects, which come last.
            feed = {name: np.asarray(array)[None] for name, array in zip(self.inputs, arrays, strict=False)}
            outputs = self.session.run(None, feed)[: len(shapes)]
            return [np.asarray(own, np.float32).reshape(shape) for own, shape in zip(outputs, shapes, strict=True)]
        except Exception as error:
            raise damaged(self.path, error) from error


class _OnnxReader(Reader):
    """Does a reader's work on tensors in the file's graphs, which hold the size and the bit depth of training."""

    resizing: _Graph
    mending: _Graph

    def mended(self, frames: np.ndarray) -> np.ndarray:
        return self.mending([frames], [frames.shape])[0]

    def resized(self, faces: Sequence[np.ndarray], depth: str, cropping: Cropping) -> ResizedCrop:
        size = cropping.image_size
        each_stream = (self.stream_count,) if self.stream_count > 1 else ()
        pixels, _, peaks, is_blank = self.resizing(faces, [(self.channels, size, size), (), each_stream, ()])
        return ResizedCrop(pixels, np.nan, peaks[()], bool(is_blank))  # only training needs the lowest level


class _OnnxPolarizerReader(_OnnxReader, PolarizerReader):
    pass


class _OnnxStreamReader(_OnnxReader, StreamReader):
    pass


def describe(model: InferenceModel, resizing: bytes, mending: bytes | None) -> dict[str, Any]:
    """What `OnnxModel` is made from, in plain values. `resizing` and `mending` are ONNX models."""
    reader = model.modality
    kind = next(own for own in (PolarizerReader, StreamReader, Reader) if isinstance(reader, own))
    arguments = reader.arguments if isinstance(reader, PolarizerReader | StreamReader) else {}
    weights = {name: np.asarray(own, "<f4") for name, own in (model.yunet or {}).items()}
    return {
        "reader": kind.__name__,
        "own_code": [name for name in _READING if getattr(type(reader), name) is not getattr(kind, name)],
        **{name: arguments.get(name) for name in ("register", "mosaic", "color", "streams")},
        "columns": list(reader.columns),
        "channels": reader.channels,
        "detectors": list(reader.detectors),
        **model.cropping._asdict(),
        "depth": model.depth,
        "peaks": np.asarray(model.peaks, float).tolist(),
        "peak_limits": np.asarray(model.peak_limits, float).tolist(),
        "crop_shape": model.crop_shape,
        "needs_boxes": bool(model.needs_boxes),
        "needs_colour": bool(model.needs_colour),
        "needs_grey": bool(model.needs_grey),
        "has_refusals": model.has_refusals,
        "threshold": model.threshold,
        "probability": model.probability,
        "yunet": {name: [own.shape, as_text(own.tobytes())] for name, own in weights.items()},
        "resizing": as_text(resizing),
        "mending": mending and as_text(mending),
    }


class OnnxModel(InferenceModel):
    """It decides as the model that `pad export` was given does."""

    def __init__(self, description: dict[str, Any], scoring: bytes, path: Path) -> None:
        given = _MetadataValidator(migrate_onnx_description(description))
        self.modality = _reader(given, path)
        self.cropping = Cropping(
            given.choice("detector", DETECTORS),
            given.whole("detector_size", 64, 1024) if given.has("detector_size") else None,
            float(given.numbers("margin", (), 0, 4)),
            given.whole("image_size", 16, 1024),
            given.choice("rotate", TURNS),
            Framing(*given.numbers("framing", (3,), -1, 100).tolist()) if given.has("framing") else None,
            *map(given.flag, ("correct_defective_pixels", "reject_noise_frames", "retry_detection")),
        )
        streams = self.modality.stream_count
        self.depth = given.text("depth")
        given.require("depth", [own in DEPTH_NAMES for own in self.depth.split("+")] == [True] * streams)
        ends = (2, streams) if streams > 1 else (2,)
        self.peaks, self.peak_limits = (given.numbers(key, ends).tolist() for key in ("peaks", "peak_limits"))
        self.crop_shape = given.numbers("crop_shape", (2,)).tolist() if given.has("crop_shape") else None
        self.needs_boxes, self.needs_colour = given.flag("needs_boxes"), given.flag("needs_colour")
        self.needs_grey = given.flag("needs_grey")
        self.has_refusals = given.flag("has_refusals")
        self._threshold = float(given.numbers("threshold", ()))
        self.probability = None
        if given.has("probability"):
            self.probability = Probability(*given.numbers("probability", (2,)).tolist())
            given.require("probability", all(map(isfinite, self.probability)))
        self.yunet = {
            name: np.frombuffer(from_text(content), "<f4").reshape(shape).copy()
            for name, (shape, content) in dict(description["yunet"]).items()
        }
        self._scoring = _Graph(scoring, path)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls(*opened(path), path)
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise damaged(path, error) from error

    @property
    def threshold(self) -> float:
        return self._threshold

    def judge(self, crops: np.ndarray, sides: np.ndarray, peaks: np.ndarray, defects: np.ndarray) -> np.ndarray:
        # One by one, since a file of fixed size takes no batch, and a CPU gains nothing from one.
        samples = zip(crops, sides, peaks, np.zeros(len(crops), bool), defects, strict=True)
        judged = np.array([self._scoring(sample, [(), ()]) for sample in samples]).T
        if not np.isin(judged[1], range(len(OUTCOMES))).all():
            raise damaged(self._scoring.path, "it gives an unknown refusal")
        return judged


class _MetadataValidator:
    """The values of a description. One of the wrong kind or range raises a ValueError that names it."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def require(self, key: str, is_sound: bool) -> Any:
        if not is_sound:
            raise ValueError(f"its metadata has a wrong {key}")
        return self.values[key]

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def choice(self, key: str, choices: Sequence[Any]) -> Any:
        value = self.values.get(key)
        return self.require(key, type(value) is type(choices[0]) and value in choices)

    def flag(self, key: str) -> bool:
        return bool(self.choice(key, (False, True)))

    def whole(self, key: str, least: int, most: int) -> int:
        return int(self.choice(key, range(least, most + 1)))

    def text(self, key: str) -> str:
        return str(self.require(key, _is_name(self.values.get(key))))

    def names(self, key: str, most: int) -> list[str]:
        value = self.values.get(key)
        return list(self.require(key, isinstance(value, list) and len(value) <= most and all(map(_is_name, value))))

    def numbers(self, key: str, shape: tuple[int, ...], least: float = -inf, most: float = inf) -> np.ndarray:
        value = np.asarray(self.values.get(key))
        is_numbers = value.dtype.kind in "if" and value.shape == shape
        self.require(key, is_numbers and bool(((least <= value) & (value <= most)).all()))
        return value.astype(float)


def _is_name(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= 200 and value.isprintable()


def _reader(given: _MetadataValidator, path: Path) -> Reader:
    if own_code := given.names("own_code", len(_READING)):
        raise PadError(
            f"{path} is of a modality with its own `{own_code[0]}`, which an ONNX file cannot hold. Give the run's "
            "folder and --trust-code, or feed the file from a program of your own."
        )
    kind = given.choice("reader", [own.__name__ for own in (Reader, PolarizerReader, StreamReader)])
    reader: _OnnxReader
    try:
        if kind == StreamReader.__name__:
            reader = _OnnxStreamReader(
                given.flag("color"), given.names("streams", MAX_STREAMS) if given.has("streams") else ()
            )
        elif kind == PolarizerReader.__name__:
            reader = _OnnxPolarizerReader(given.flag("register"), given.values["mosaic"])
        else:
            reader = _OnnxReader()
            reader.columns = given.names("columns", _MOST_CHANNELS)
            reader.channels = given.whole("channels", 1, _MOST_CHANNELS)
    except PadError as error:
        raise ValueError("its metadata has wrong streams or angles") from error
    given.require("columns", given.values["columns"] == list(reader.columns) != [])
    reader.detectors = given.names("detectors", len(DETECTORS))
    given.require("detectors", set(reader.detectors) <= set(DETECTORS))
    reader.resizing = _Graph(from_text(given.values["resizing"]), path)
    reader.mends_whole_frames = given.has("mending")
    if reader.mends_whole_frames:
        reader.mending = _Graph(from_text(given.values["mending"]), path)
    return reader

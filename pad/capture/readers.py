"""From the decoded files of a capture to the images that its face is cut from, for each kind of camera.

This is the part of a modality that needs no torch, so an ONNX file is fed by the same code as a checkpoint.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pad.capture.cropping import Cropping, middle
from pad.capture.decoding.decoded_image import DecodedImage, stacked
from pad.capture.files import PREFIX, is_colour, is_depth, is_infrared
from pad.capture.registration import align, demosaic
from pad.errors import PadError
from pad.labels import ANGLE_COLUMNS, ANGLES, DETECTORS

MAX_STREAMS = 8


class ResizedCrop(NamedTuple):
    """One face at the model's size."""

    pixels: np.ndarray  # (C, size, size) float32, in raw levels
    low: float | np.ndarray  # its range of levels without single pixels; with several streams, that of each
    high: float | np.ndarray
    is_blank: bool


class Reader:
    """Reads one grey image of any depth. `Modality` says what the attributes mean.

    `mended` and `resized` are work on tensors. A modality does it in PyTorch, and an ONNX file holds the same
    operations for onnxruntime.
    """

    name: str = "custom"
    frames: str = "one grey channel"
    columns: Sequence[str] = ("path",)
    channels: int = 1
    detectors: Sequence[str] = DETECTORS
    mends_whole_frames: bool = False  # before `develop`, which would spread a faulty pixel
    has_polarizer: bool = False
    uses_polarization: bool = False
    has_streams, takes_colour, sees_more_than_grey, stream_count = False, False, False, 1
    light_streams: Sequence[int] = (0,)

    def develop(self, frames: np.ndarray) -> np.ndarray:
        """From the (files, H, W) images of a capture to the (channels, H, W) that the face is cut from."""
        return frames

    def streams_of(self, pictures: Sequence[DecodedImage], cropping: Cropping) -> list[np.ndarray]:
        """(C, H, W) images of a capture that are cut and resized apart. Here there is one, from `develop`."""
        frames = stacked(pictures)
        if self.mends_whole_frames and cropping.correct_defective_pixels:
            frames = self.mended(frames.astype(np.float32))
        frames = self.develop(frames)
        if frames.ndim != 3 or len(frames) != self.channels:
            raise PadError(f"{type(self).__name__}.develop gave {frames.shape}, not ({self.channels}, H, W)")
        return [frames]

    def to_search(
        self, pictures: Sequence[DecodedImage], streams: Sequence[np.ndarray], lead: DecodedImage | None
    ) -> np.ndarray:
        """The (H, W) image that a detector is given."""
        return np.asarray(streams[0][0])

    def depth_of(self, pictures: Sequence[DecodedImage]) -> str:
        return pictures[0].depth

    def has_colour(self, pictures: Sequence[DecodedImage]) -> bool:
        return pictures[0].has_colour

    def crop_dtype(self, depth: str) -> np.dtype:
        return np.dtype(np.float32)

    def measure_defects(self, faces: Sequence[Any], overhang: Any) -> list[Any]:
        """A value for each of `DEFECTS`, from each stream's (..., C, H, W) face as an array or a tensor.

        `overhang` is the fraction of the face's box outside the frame, with the shape of the leading axes.
        """
        zero = 0 * overhang
        height, width = (zero + side for side in faces[0].shape[-2:])
        depth_maps = (middle(face) for index, face in enumerate(faces) if index not in self.light_streams)
        hole_fractions = (1 - ((abs(depths) > 0) * 1.0).mean((-3, -2, -1)) for depths in depth_maps)
        return [overhang, width / height, height / width, sum(hole_fractions, zero)]

    def measure_consistency(self, crop: np.ndarray) -> float:
        """How well the (C, H, W) crop's channels agree with the four angles of a polarizer, if they come from one."""
        return np.inf

    def mended(self, frames: np.ndarray) -> np.ndarray:
        """(files, H, W) float32 frames without their hot and dead pixels."""
        raise NotImplementedError

    def resized(self, faces: Sequence[np.ndarray], depth: str, cropping: Cropping) -> ResizedCrop:
        """From the (C, H, W) float32 face of each stream to one crop."""
        raise NotImplementedError


class PolarizerReader(Reader):
    """Reads four frames and aligns them, or takes the four angles out of one mosaic."""

    channels = len(ANGLES)
    detectors: Sequence[str] = ("none",)
    mends_whole_frames, has_polarizer = True, True

    def __init__(self, register: bool = True, mosaic: Sequence[int] | None = None) -> None:
        mosaic = None if mosaic is None else list(mosaic)
        if mosaic is not None and sorted(mosaic) != list(ANGLES):
            raise PadError("data.mosaic lists 0, 45, 90 and 135 once each, such as [90,45,135,0]. Correct it.")
        self.arguments: dict[str, Any] = {"register": register, "mosaic": mosaic}
        self.columns = ("path",) if mosaic else ANGLE_COLUMNS

    def develop(self, frames: np.ndarray) -> np.ndarray:
        if self.arguments["mosaic"]:
            return demosaic(frames[0], self.arguments["mosaic"])
        return align(frames)[0] if self.arguments["register"] else frames


class Stream(NamedTuple):
    name: str  # empty for a manifest's only image
    channels: slice  # its place among those of a crop
    is_depth: bool

    @property
    def is_colour(self) -> bool:
        return bool(self.channels.stop - self.channels.start == 3)

    @property
    def kind(self) -> str:
        return "distance" if self.is_depth else "red, green and blue" if self.is_colour else "grey"


class StreamReader(Reader):
    """Reads a colour image, or one image for each stream. Each has its own size and bit depth."""

    sees_more_than_grey = True

    def __init__(self, color: bool = False, streams: Sequence[str] | None = None) -> None:
        self._arguments = {"color": color, "streams": streams}
        chosen = [name.strip().lower() for name in streams or ()]
        if len(set(chosen)) < len(chosen) or len(chosen) > MAX_STREAMS or not all(chosen):
            raise PadError(f"data.streams takes up to {MAX_STREAMS} different names, such as [ir,depth]. Correct it.")
        self.streams = list(_laid_out(chosen or [""], color))
        self.has_streams, self.stream_count = bool(chosen), len(self.streams)
        self.columns = [PREFIX + name for name in chosen] or ["path"]
        self.channels = self.streams[-1].channels.stop
        self.light_streams = [place for place, own in enumerate(self.streams) if not own.is_depth]
        self.takes_colour = any(own.is_colour for own in self.streams)

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self._arguments)

    def depth_of(self, pictures: Sequence[DecodedImage]) -> str:
        return "+".join(picture.depth for picture in pictures)

    def has_colour(self, pictures: Sequence[DecodedImage]) -> bool:
        """Whether all that is read in colour has some; or, if nothing is, whether any colour is lost."""
        if not self.takes_colour:
            return any(picture.has_colour for picture in pictures)
        return all(picture.has_colour for picture, own in zip(pictures, self.streams, strict=True) if own.is_colour)

    def streams_of(self, pictures: Sequence[DecodedImage], cropping: Cropping) -> list[np.ndarray]:
        pairs = zip(pictures, self.streams, strict=True)
        return [picture.rgb if own.is_colour else picture.grey[None] for picture, own in pairs]

    def to_search(
        self, pictures: Sequence[DecodedImage], streams: Sequence[np.ndarray], lead: DecodedImage | None
    ) -> np.ndarray:
        """The first light stream, or for depth alone the manifest's first light image."""
        return (pictures[self.light_streams[0]] if self.light_streams else lead or pictures[0]).grey


def _laid_out(chosen: Sequence[str], color: bool) -> Iterator[Stream]:
    start = 0
    for name in chosen:
        has_colour = is_colour(name) or (color and not is_depth(name) and not is_infrared(name))
        yield Stream(name, slice(start, start := start + (3 if has_colour else 1)), is_depth(name))

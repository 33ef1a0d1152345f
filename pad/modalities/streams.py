"""Colour cameras, and cameras that record several streams of one scene, such as infrared, depth and colour."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pad.capture.cropping import Cropping
from pad.capture.readers import StreamReader
from pad.data.cache.crop_cache import Crops
from pad.modalities.nir import NIR
from pad.models.levels import Levels, StreamLevels
from pad.models.preprocessing import PreprocessedBatch, prepare_colour, prepare_depth
from pad.utils.validation import validate_arguments

_DEPTH_TAIL = 0.01  # this share of the training faces may be nearer, or further, than the fitted range is made for


class Streams(StreamReader, NIR):
    """Images whose channels are stacked into one input. Each has its own size, bit depth and levels.

    The noises touch the light images, and leave depth alone. The arguments are the `data.*` keys of those names.
    """

    def __init__(self, color: bool = False, streams: Sequence[str] | None = None) -> None:
        names = [streams] if isinstance(streams, str) else list(streams or ())
        super().__init__(**validate_arguments("data", color=color), streams=names or None)
        self.frames = " + ".join(f"{own.name} ({own.kind})" if own.name else own.kind for own in self.streams)
        self.is_like_photographs = bool(self.light_streams)
        self.face_channels = self.streams[self.light_streams[0] if self.light_streams else 0].channels

    def cache_key(self) -> Any:
        return [[own.name, own.kind] for own in self.streams] if type(self) is Streams else super().cache_key()

    def separate(self, crops: Tensor) -> list[Tensor]:
        return [crops[:, own.channels] for own in self.streams]

    def prepare(self, faces: Sequence[Tensor], depth: str, cropping: Cropping) -> PreprocessedBatch:
        parts = []
        for own, face, bits in zip(self.streams, faces, depth.split("+"), strict=True):
            if own.is_depth:
                parts.append(prepare_depth(face, cropping.image_size, self.rounds(bits)))
            elif own.is_colour:
                parts.append(prepare_colour(face, cropping.image_size, self.fault_size, self.rounds(bits)))
            else:
                parts.append(super().prepare([face], bits, cropping))
        if len(parts) == 1:
            return parts[0]
        crops, low, high, is_blank = zip(*parts, strict=True)
        is_any_blank = torch.stack([own.float() for own in is_blank]).amax(0) > 0
        return PreprocessedBatch(torch.cat(crops, 1), torch.stack(low, 1), torch.stack(high, 1), is_any_blank)

    def crop_dtype(self, depth: str) -> np.dtype:
        return np.result_type(*depth.split("+"))

    def make_levels(self) -> Levels:
        return StreamLevels(self.channels, [own.channels.start for own in self.streams if own.is_depth])

    def fit_levels(self, levels: Levels, crops: Crops, rows: np.ndarray) -> None:
        lows, highs = (crops.records[name][rows].reshape(len(rows), -1).T for name in ("low", "high"))
        ranges = torch.empty(2, self.channels)
        for own, low, high, bits in zip(self.streams, lows, highs, crops.depth.split("+"), strict=True):
            ends = _depth_range(low, high) if own.is_depth else (0, 255) if bits == "uint8" else (low.min(), high.max())
            ranges[:, own.channels] = torch.tensor([float(end) for end in ends])[:, None]
        levels.set_range(*ranges)

    def peak_limits(self, peaks: Sequence[Any], depth: str) -> tuple[Any, Any]:
        ends = zip(np.reshape(peaks, (2, -1)).T.tolist(), depth.split("+"), strict=True)
        limits = np.transpose([NIR.peak_limits(self, own, bits) for own, bits in ends]).reshape(np.shape(peaks))
        return limits[0], limits[1]

    def example(self, scene: Tensor, grain: Tensor, levels: Levels, peaks: Sequence[Any]) -> Tensor:
        return levels.offset + levels.scale * (0.2 + 0.6 * scene + 0.01 * grain)

    def on_light(self, images: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        parts = zip(self.streams, self.separate(images), strict=True)
        changed = [part if own.is_depth else change(part) for own, part in parts]
        return torch.cat(changed, 1) if len(changed) > 1 else changed[0]

    def shown(self, images: Tensor) -> Tensor:
        parts = [part.expand(-1, 3, -1, -1) for part in self.separate(images)]
        return torch.cat(parts, 3).permute(0, 2, 3, 1).clamp(0, 1)


def _depth_range(low: np.ndarray, high: np.ndarray) -> tuple[float, float]:
    """Where the training faces are, and room for their shape. A range that held the background would flatten them."""
    distances = (low + high) / 2
    is_measured = distances != 0
    if not is_measured.any():
        return 0.0, 1.0
    nearest, furthest = np.quantile(distances[is_measured], [_DEPTH_TAIL, 1 - _DEPTH_TAIL])
    relief = max(np.quantile((high - low)[is_measured], 0.9), 0.01 * abs(furthest))
    return max(nearest - relief, min(0.0, float(low.min()))), furthest + relief

"""What goes into cropping, and what comes out of it."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pad.capture.decoding.clips import Clip
from pad.capture.decoding.images import ImageSource
from pad.errors import PadError


class Capture(NamedTuple):
    sources: Sequence[ImageSource]  # one for each of the modality's columns
    box: np.ndarray | None = None
    error: str | None = None  # of a capture that failed before it got here
    lead: ImageSource | None = None  # among several streams, the image that names the capture and has its box
    rotate: int | None = None  # in place of the cropping's

    def frames(self, clip: Clip, wanted: Sequence[int] | None = None) -> Iterator["Capture"]:
        """For a video: a capture of each wanted frame, or of every frame. `clip` comes from `open`."""
        for pictures in clip.read(wanted):
            yield self._replace(sources=pictures[: len(self.sources)], lead=None if self.lead is None else pictures[-1])

    def frame(self, number: int) -> "Capture":
        return next(self.frames(self.open(), [number]))

    def open(self) -> Clip:
        refuse_repeated_files(self.sources)
        return Clip([str(source) for source in (*self.sources, self.lead) if source is not None])


class Crop(NamedTuple):
    """Of a modality with several streams, `low` and `high` have a value for each."""

    pixels: np.ndarray | None = None  # (C, size, size); None is a failure to acquire
    refusal: str = ""  # why, as a key of REFUSALS
    error: str | None = None
    depth: str = ""  # the source's dtype; for several streams, each one's, joined by +
    has_colour: bool = False  # in the source, where the modality asks
    image: int = 0  # a digest of the source's grey levels
    look: np.ndarray | int = 0  # and a perceptual hash of them
    content: int = 0  # a digest of the crop, which tells apart what differs only in colour or in another stream
    shape: tuple[int, int] = (0, 0)  # the source's, if it was taken whole
    side: int = 0  # the face's shorter side in the source
    low: float | np.ndarray = 0.0  # the face's range of levels, without single pixels
    high: float | np.ndarray = 0.0
    consistency: float = inf  # of polarizer frames
    defects: Sequence[float] | float = 0.0  # a value for each of DEFECTS
    frame: int = 0  # its number in a video, from 0
    frames: int = 0  # that video's; 0 for an image
    usable_frames: int = 0  # an estimate from those that were looked at
    # The remaining fields are not cached.
    confidence: float = 0.0  # the detector's
    box: tuple[float, ...] | None = None  # (x1, y1, x2, y2) in the upright frame
    other_faces: tuple[Any, ...] = ()  # the `Crop` of each smaller face in the frame, if the cropper keeps them


def refuse_repeated_files(sources: Sequence[ImageSource]) -> None:
    files = [Path(source) for source in sources if isinstance(source, str)]
    for first, second in combinations(files, 2):
        if first.exists() and second.exists() and first.samefile(second):
            raise PadError(f"one file is given for two angles or streams ({first})")

"""Captures of many frames: a video file, a TIFF of several pages, or a folder of numbered images."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pad.capture.decoding.decoded_image import BYTES_NAME, DecodedImage
from pad.capture.decoding.images import TIFF_SIGNATURES, read_picture
from pad.capture.decoding.videos import Video
from pad.capture.files import IMAGE_SUFFIXES, TIFF_SUFFIXES, VIDEO_SUFFIXES, frames_in
from pad.errors import PadError, listing

if TYPE_CHECKING:
    from pad.capture.decoding.tiff import TiffStack

# Matroska, AVI, ASF, MPEG, QuickTime, and ISO base media files except for the image formats AVIF and HEIF.
_VIDEO_SIGNATURE = re.compile(
    rb"\x1a\x45\xdf\xa3|RIFF....AVI |\x30\x26\xb2\x75|\0\0\x01[\xb3\xba]"
    rb"|....(moov|mdat|wide|ftyp(?!avi[fs]|hei[cx]|m[is]f1))",
    re.DOTALL,
)


def is_clip(source: str | bytes) -> bool:
    """`source` is a path or a file's content."""
    if _is_tiff(source):
        from pad.capture.decoding.tiff import is_stack  # tifffile takes 0.04 s to import

        return is_stack(source)
    return _is_video(source) or (
        isinstance(source, str) and not source.lower().endswith(IMAGE_SUFFIXES) and Path(source).is_dir()
    )


def _is_tiff(source: str | bytes) -> bool:
    return source.lower().endswith(TIFF_SUFFIXES) if isinstance(source, str) else source.startswith(TIFF_SIGNATURES)


def _is_video(source: str | bytes) -> bool:
    return source.lower().endswith(VIDEO_SUFFIXES) if isinstance(source, str) else bool(_VIDEO_SIGNATURE.match(source))


def _get_name(source: str | bytes) -> str:
    return source if isinstance(source, str) else BYTES_NAME


class Clip:
    """The files of one capture, read in step: one for each stream or polarizer angle."""

    def __init__(self, paths: Sequence[str | bytes]) -> None:
        self.paths = paths
        self._files = {path: _frames_of(path) for path in dict.fromkeys(paths)}

    def __len__(self) -> int:
        lengths = [len(frames) for frames in self._files.values()]
        if max(lengths) - min(lengths) > 1:  # recorders stop one after the other
            counts = listing([f"{_get_name(path)} has {len(frames):,}" for path, frames in self._files.items()])
            raise PadError(f"the streams differ in their number of frames: {counts}")
        return min(lengths)

    def read(self, wanted: Sequence[int] | None = None) -> Iterator[list[DecodedImage]]:
        """For each wanted frame, or else for every frame, a picture from each file."""
        if len(self._files) > 1:
            len(self)  # refuses streams of different lengths, which zip would cut silently
        readers = [iter(frames) if wanted is None else frames.read(wanted) for frames in self._files.values()]
        for pictures in zip(*readers, strict=False):
            by_path = dict(zip(self._files, pictures, strict=True))
            yield [by_path[path] for path in self.paths]


class _FrameDirectory:
    def __init__(self, path: str) -> None:
        self.files = frames_in(path)
        if not self.files:
            raise PadError(f"{path} holds no images")

    def __len__(self) -> int:
        return len(self.files)

    def __iter__(self) -> Iterator[DecodedImage]:
        return map(read_picture, self.files)

    def read(self, wanted: Sequence[int]) -> Iterator[DecodedImage]:
        return (read_picture(self.files[number]) for number in wanted)


def _frames_of(source: str | bytes) -> "Video | TiffStack | _FrameDirectory":
    if _is_video(source):
        return Video(source)
    if isinstance(source, str) and Path(source).is_dir():
        return _FrameDirectory(source)
    if not _is_tiff(source):
        raise PadError(f"{_get_name(source)} is no video, but the capture's first file is one")
    from pad.capture.decoding.tiff import TiffStack

    return TiffStack(source)


def evenly(count: int, total: int) -> np.ndarray:
    """The middles of `count` equal stretches of `range(total)`, or all of it if that is shorter."""
    count = min(count, total)
    return (2 * np.arange(count) + 1) * total // (2 * max(count, 1))

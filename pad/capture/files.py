"""What file names say: which files are images or videos, their order, and their stream."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from pad.errors import PadError
from pad.labels import column_name

TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", *TIFF_SUFFIXES, ".bmp", ".pgm", ".ppm", ".webp", ".avif")
VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".wmv", ".mpg", ".mpeg")
MEDIA_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES
# Image and video formats that are not supported. Commands report such files instead of skipping them.
UNSUPPORTED_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".jp2", ".j2k", ".gif", ".exr", ".pnm", ".pbm", ".pfm", ".tga"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
    *(".3gp", ".flv", ".mts", ".m2ts", ".ogv", ".mxf", ".asf", ".h264", ".h265", ".hevc", ".mjpg", ".mjpeg", ".y4m"),
)
_MOST_NAMES = 100  # of one folder
PREFIX = "path_"  # of a stream's column in a manifest
_COLOUR = ("rgb", "color", "colour", "profile")  # the last is CeFA's word
_INFRARED = ("ir", "nir", "infrared", "swir", "mwir", "lwir", "thermal")
_KNOWN = (*_COLOUR, *_INFRARED, "depth")


def files_under(root: Path, suffixes: tuple[str, ...] = MEDIA_SUFFIXES) -> Iterator[str]:
    """Paths relative to `root`, in order, without hidden files such as macOS's `._` twins.

    Links are followed, so a folder can appear under several names. Only a link back to a folder that is being
    walked is left out.
    """
    above: dict[str, tuple[str, ...]] = {str(root): ()}
    visits = Counter[str]()
    for folder, folders, names in os.walk(root, onerror=_refuse_unreadable, followlinks=True):
        real, ancestors = os.path.realpath(folder), above.pop(folder)
        if real in ancestors:
            folders.clear()
            continue
        visits[real] += 1
        if visits[real] > _MOST_NAMES:
            raise PadError(f"Links lead to {real} in over {_MOST_NAMES} ways. Remove those that go in circles.")
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        above |= {os.path.join(folder, name): (*ancestors, real) for name in folders}  # noqa: PTH118 (as os.walk does)
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        for name in sorted(name for name in names if not name.startswith(".")):
            if name.lower().endswith(suffixes):
                yield prefix + name
            elif not Path(folder, name).exists():  # perhaps a folder on a disk that is not mounted
                raise PadError(f"{Path(folder, name)} is a link that leads nowhere. Mend it, or remove it.")


def _refuse_unreadable(error: OSError) -> None:
    raise PadError(f"{error.filename} cannot be listed ({error.strerror}). Make it readable, or move it away.")


def frames_in(folder: str) -> list[str]:
    """The images of a folder that stands for a video, in the order of their numbers."""
    names = sorted(files_under(Path(folder), IMAGE_SUFFIXES), key=in_number_order)
    if deeper := [name for name in names if "/" in name]:
        raise PadError(f"{folder} has images in further folders, such as {deeper[0]}. Name one folder of frames")
    return [f"{folder}/{name}" for name in names]


def in_number_order(name: str) -> str:
    """A key by which `9.png` sorts before `10.png`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def without_suffix(path: str) -> str:
    return path.rpartition(".")[0] if path.lower().endswith(MEDIA_SUFFIXES) else path


def stream_name(word: str) -> str:
    """The manifest's spelling of a stream that a folder or a list's header names."""
    name = column_name(word).removeprefix(PREFIX).removesuffix("_path")
    return "rgb" if name in _COLOUR else name


def is_depth(name: str) -> bool:
    return "depth" in _words(name)


def is_colour(name: str) -> bool:
    return not is_depth(name) and not _words(name).isdisjoint(_COLOUR)


def is_infrared(name: str) -> bool:
    return not _words(name).isdisjoint(_INFRARED)


def streams_among(columns: Collection[str]) -> list[str]:
    """Those that a manifest has columns for. The four angles of a polarizer are no streams."""
    names = (column.removeprefix(PREFIX) for column in columns if column.startswith(PREFIX))
    return [name for name in names if not name.isdigit()]


def stream_in(path: str, names: Collection[str] = ()) -> tuple[str, str] | None:
    """The stream that a path names last, and the rest of the path, which the capture's other files share.

    `names` are streams to look for beside the usual ones.
    """
    words = "|".join(map(re.escape, sorted({*names, *_KNOWN}, key=len, reverse=True)))
    pattern, path = rf"(?<![^\W\d_])({words})(?![^\W\d_])", without_suffix(path)
    if not (found := re.findall(pattern, path, re.IGNORECASE)):
        return None
    name = stream_name(found[-1])
    return name, re.sub(pattern, lambda own: "*" if stream_name(own[0]) == name else own[0], path, flags=re.IGNORECASE)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))

"""What users hand to prediction: files, folders, videos, manifests, arrays and PIL images."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pad.capture.decoding.clips import Clip, is_clip
from pad.capture.decoding.decoded_image import convert_pil_image
from pad.capture.decoding.images import ImageSource
from pad.capture.files import (
    IMAGE_SUFFIXES,
    MEDIA_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    files_under,
    stream_in,
    stream_name,
    streams_among,
)
from pad.capture.readers import Reader
from pad.capture.records import Capture
from pad.errors import PadError, listing
from pad.labels import ANGLE_COLUMNS, ANGLES

_MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
_MAX_PATH_LENGTH, _MAX_NAME_LENGTH = 1024, 255
_EXCERPT_LENGTH = 40


class PredictionInput(NamedTuple):
    """Something that gets one decision."""

    name: str | None
    capture: Capture
    is_video: bool = False

    def captures(self) -> Iterator[Capture]:
        if not self.is_video:
            yield self.capture
            return
        try:
            files = [source for source in self.capture.sources if isinstance(source, str | bytes)]
            is_in_memory = any(isinstance(file, bytes) for file in files)
            yield from self.capture.frames(Clip(files) if is_in_memory else self.capture.open())
        except PadError as error:
            yield Capture((), error=str(error))


ManifestReader = Callable[[str, Reader], Iterable[PredictionInput]]


def items_of(
    inputs: Any, boxes: Sequence[Any] | None, modality: Reader, read_manifest: ManifestReader
) -> list[PredictionInput]:
    has_angles = list(modality.columns) == ANGLE_COLUMNS
    streams = streams_among(modality.columns) if modality.has_streams else []

    def grouped(files: list[str], in_order: bool) -> list[PredictionInput]:
        if has_angles:
            return _captures_by_angle(files, in_order)
        return _captures_by_stream(files, streams, in_order) if streams else [_item([file]) for file in files]

    items: list[PredictionInput] = []
    loose_files = []
    for value in inputs if _is_collection(inputs) else [inputs]:
        if not isinstance(value, str | os.PathLike):
            new_items = _build_in_memory_items(value, streams, has_angles)
            # An iterator may overwrite its arrays when it advances.
            items += new_items if isinstance(inputs, list | tuple | np.ndarray) else map(_copy_arrays, new_items)
        elif _is_invalid_path(os.fspath(value)):
            items.append(_item([value]))
        elif (path := os.fspath(value)).lower().endswith(_MANIFEST_SUFFIXES):
            items += read_manifest(path, modality)
        elif Path(path).is_dir():
            names = files_under(Path(path), (IMAGE_SUFFIXES if has_angles else MEDIA_SUFFIXES) + UNSUPPORTED_SUFFIXES)
            if not (files := [str(Path(path, name)) for name in names]):
                raise PadError(f"{path} holds no images or videos. Check the folder.")
            items += grouped(files, in_order=False)
        elif has_angles or len(streams) > 1:
            loose_files.append(path)
        else:
            items.append(_item([path]))
    items += grouped(loose_files, in_order=True)
    return items if boxes is None else _with_boxes(items, boxes)


def _is_collection(value: Any) -> bool:
    """Whether `value` holds several inputs. Strings, mappings, arrays and file objects are iterable too."""
    is_single_input = isinstance(value, str | Mapping) or _is_file_content(value) or hasattr(value, "__array__")
    return isinstance(value, Iterable) and not is_single_input


def _is_file_content(value: Any) -> bool:
    is_buffer = isinstance(value, bytes | bytearray) or (isinstance(value, memoryview) and value.ndim == 1)
    return is_buffer or hasattr(value, "read")


def _is_invalid_path(text: str) -> bool:
    """Whether `text` cannot name a file, as with base64 data."""
    is_too_long = len(text) > _MAX_PATH_LENGTH or any(len(part) > _MAX_NAME_LENGTH for part in Path(text).parts)
    return "\0" in text or (is_too_long and not os.path.lexists(text))


def _build_in_memory_items(value: Any, streams: Sequence[str], has_angles: bool) -> list[PredictionInput]:
    if len(streams) > 1 or isinstance(value, Mapping):
        return [_item(_sources_by_stream(value, streams))]
    if not (isinstance(value, Image.Image) or _is_file_content(value)):
        return _array_items(value, has_angles)
    if has_angles:
        raise PadError("An MWIR capture is four images, not one. Give each capture as a list of four, in a list.")
    return [_item([value])]


def _copy_arrays(item: PredictionInput) -> PredictionInput:
    sources = [source.copy() if isinstance(source, np.ndarray) else source for source in item.capture.sources]
    return item._replace(capture=item.capture._replace(sources=sources))


def _item(values: Sequence[Any]) -> PredictionInput:
    name = os.fspath(values[0]) if isinstance(values[0], str | os.PathLike) else None
    try:
        sources = [_source(value) for value in values]
    except PadError as error:
        return PredictionInput(name and _truncate_invalid_path(name), Capture((), error=str(error)))
    return PredictionInput(name, Capture(sources), isinstance(sources[0], str | bytes) and is_clip(sources[0]))


def _truncate_invalid_path(text: str) -> str:
    return f"{text[:_EXCERPT_LENGTH]}..." if _is_invalid_path(text) else text


def _source(value: Any) -> ImageSource:
    if isinstance(value, str | os.PathLike):
        if _is_invalid_path(path := os.fspath(value)):
            raise PadError(
                f"the string of {len(path):,} characters that starts with {path[:_EXCERPT_LENGTH]!r} is not a path. "
                "Pass a file's content as bytes"
            )
        return str(path)
    if isinstance(value, Image.Image):
        return convert_pil_image(value)
    if isinstance(value, io.TextIOBase):
        raise PadError("the file object is in text mode. Open it with mode 'rb'")
    if isinstance(value, io.BytesIO):
        return value.getvalue()  # its position is at the end after a write
    if _is_file_content(value):
        return bytes(value.read() if hasattr(value, "read") else value)
    return np.asarray(value)


def _sources_by_stream(value: Any, streams: Sequence[str]) -> list[Any]:
    """From a mapping by name, or from a list in the model's order."""
    if not streams:
        raise PadError("This model takes one image for each capture. Give a file or an array, and not a mapping.")
    if isinstance(value, Mapping):
        given = {stream_name(str(name)): own for name, own in value.items()}
        value = [given[stream_name(name)] for name in streams if stream_name(name) in given]
    if not isinstance(value, list | tuple) or len(value) != len(streams):
        example = ", ".join(f"'{name}': ..." for name in streams)
        raise PadError(f"This model takes the streams {listing(streams)}. Give each capture as {{{example}}}.")
    return list(value)


def _captures_by_stream(files: list[str], streams: Sequence[str], in_order: bool) -> list[PredictionInput]:
    """Files whose paths differ only in the stream's name are a capture. Other streams are passed over."""
    wanted, found = [stream_name(name) for name in streams], [stream_in(file, streams) for file in files]
    if len(streams) == 1 and not any(own and own[0] in wanted for own in found):
        return [_item([file]) for file in files]
    if in_order and len(files) == len(streams):
        named = {own[0]: file for own, file in zip(found, files, strict=True) if own}
        if set(named) == set(wanted) or len(named) < 2:
            return [_item([named[name] for name in wanted] if len(named) > 1 else files)]
    captures: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for file, own in zip(files, found, strict=True):
        name, rest = own or ("", file)
        captures[rest][name].append(file)
    problem = f"it lacks one file for each of {listing(streams)}, named alike but for that word. List it in a manifest"
    return [
        _item([own[name][0] for name in wanted])
        if all(len(own.get(name, ())) == 1 for name in wanted)
        else PredictionInput(next(iter(own.values()))[0], Capture((), error=problem))
        for own in captures.values()
    ]


def _array_items(value: Any, has_angles: bool) -> list[PredictionInput]:
    if has_angles and isinstance(value, list | tuple) and len(value) == len(ANGLES):
        return [_item(value)]
    array = np.asarray(value)
    if has_angles:
        if array.ndim not in (3, 4) or array.shape[-3] != len(ANGLES):
            raise PadError(f"An MWIR capture is a (4, H, W) array or four files, not an array of {array.shape}.")
        return [PredictionInput(None, Capture(list(frames))) for frames in array.reshape(-1, *array.shape[-3:])]
    is_batch = array.ndim == 4 or (array.ndim == 3 and array.shape[-1] > 4)
    if array.ndim == 3 and is_batch and len(array) == 3:
        raise PadError(f"An array of {array.shape} could be one colour image or three. Give (H, W, 3), or a list.")
    return [PredictionInput(None, Capture([image])) for image in (array if is_batch else [array])]


def _captures_by_angle(files: list[str], in_order: bool) -> list[PredictionInput]:
    """Four files whose names differ only in the angle are a capture. A shell sorts 135 before 45."""
    items, left = [], dict.fromkeys(files)
    for place in range(-1, -6, -1):  # the angle is usually the last number in the name
        groups: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
        for file in left:
            if len(numbers := list(re.finditer(r"\d+", file))) >= -place:
                groups[file[: numbers[place].start()], file[numbers[place].end() :]][int(numbers[place][0])] = file
        for group in groups.values():
            if set(group) == set(ANGLES):
                items.append(PredictionInput(group[0], Capture([group[angle] for angle in ANGLES])))
                for file in group.values():
                    del left[file]
    if in_order and not items and len(files) == len(ANGLES):
        return [PredictionInput(files[0], Capture(files))]
    problem = "it is not one of four files whose names differ only in 0, 45, 90 and 135. List it in a manifest"
    return items + [PredictionInput(file, Capture((), error=problem)) for file in left]


def _with_boxes(items: list[PredictionInput], boxes: Sequence[Any]) -> list[PredictionInput]:
    if len(boxes) != len(items) or any(box is not None and np.shape(box) != (4,) for box in boxes):
        raise PadError(f"Give one (x1, y1, x2, y2) or None for each of the {len(items)} images.")
    return [
        item if box is None else item._replace(capture=item.capture._replace(box=np.asarray(box, float)))
        for item, box in zip(items, boxes, strict=True)
    ]

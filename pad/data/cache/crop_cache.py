"""The crop cache: slow work on each capture, done once and shared by all runs.

A folder for each way of cropping holds `pixels` and an `index` into it, both append-only. An image has one record, and
a video has one for each of its chosen frames. Each record has a checksum of itself and its pixels, and a capture with a
torn or damaged record is cropped and appended again.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import xxhash

from pad.capture.cropper import FRAMES_PER_VIDEO, Cropper
from pad.capture.decoding.clips import evenly, is_clip
from pad.capture.files import VIDEO_SUFFIXES, in_number_order
from pad.capture.perceptual_hash import LOOK_BYTES
from pad.capture.records import Crop
from pad.data.cache.fingerprints import FingerprintedManifest, salted
from pad.data.cache.records import append, append_records, cache_root, has_crop, locked, look_up, read_records
from pad.data.manifest.manifest import Manifest, captures_of
from pad.data.manifest.tables import MAX_ROWS, column_or_empty
from pad.errors import PadError, listing
from pad.labels import DEFECTS, FRAME_COUNTS
from pad.utils.console import progress, say

_VERSION = 4  # raise it when the same settings would give other crops or records
_DESCRIPTION = [name for name in Crop._fields if name not in ("pixels", "error", "confidence", "box", "other_faces")]
_COMMIT_EVERY = 128


def check_frame_count(manifest: Manifest, frames_per_video: int) -> None:
    """Before any video is opened."""
    videos = int(manifest.names.str.lower().str.endswith(VIDEO_SUFFIXES).sum())
    if len(manifest) + videos * (frames_per_video - 1) > MAX_ROWS:
        raise PadError(
            f"{manifest.path}: {frames_per_video} frames from each of {videos:,} videos are over the limit of "
            f"{MAX_ROWS:,} samples. Lower data.frames_per_video."
        )


def by_frame(
    manifest: Manifest, rows: np.ndarray, records: np.ndarray, frames_per_video: int | None
) -> tuple[Manifest, np.ndarray]:
    """The manifest and the records, row for row. `rows` says which of the manifest's rows each record is from."""
    is_frame = records["frames"] > 0
    if is_frame.any():
        manifest = _with_frames_named(manifest.take(rows), records)
    if frames_per_video and "video" in manifest.cells:
        records, kept = _thinned(manifest, records, ~is_frame, frames_per_video)
        manifest, records = manifest.take(kept), records[kept]
    if records["frames"].any():
        counts = (np.where(records["frames"], records[name].astype(str), "") for name in ("frames", "usable_frames"))
        manifest = replace(manifest, cells=manifest.cells.assign(**dict(zip(FRAME_COUNTS, counts, strict=True))))
    return manifest, records


def frame_in(name: str) -> tuple[str, int]:
    """The video and the frame's number that a frame's name is made of."""
    video, _, number = name.rpartition("#")
    return (video, int(number)) if number.isdecimal() else (name, -1)


def _with_frames_named(manifest: Manifest, records: np.ndarray) -> Manifest:
    cells, is_frame = manifest.cells.reset_index(drop=True), records["frames"] > 0
    names, numbers = cells[manifest.name_column], pd.Series(records["frame"]).astype(str)
    videos = column_or_empty(cells, "video")
    places = pd.Series(manifest.cells.index.astype(str))
    cells = cells.assign(
        **{manifest.name_column: names.mask(is_frame, names + "#" + numbers)},
        video=videos.mask(is_frame & (videos == ""), names),
    )
    return replace(manifest, cells=cells.set_axis(pd.Index(places.mask(is_frame, places + ", frame " + numbers))))


def _thinned(
    manifest: Manifest, records: np.ndarray, is_image: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For videos whose frames the manifest lists one by one: the records with their counts, and the rows to keep."""
    records, cells = records.copy(), manifest.cells.reset_index(drop=True)
    is_listed = is_image & (cells["video"] != "").to_numpy()
    order = cells[manifest.name_column][is_listed].map(in_number_order).sort_values(kind="stable").index
    ids = manifest.given_ids.to_numpy()
    is_kept, is_usable = ~is_listed, has_crop(records)
    for places in cells.assign(id=ids).loc[order].groupby(["video", "id", "label", "attack_type"]).indices.values():
        rows = order.to_numpy()[places]
        usable = rows[is_usable[rows]]
        records["frames"][rows], records["usable_frames"][rows] = len(rows), len(usable)
        candidates = usable if len(usable) else rows
        is_kept[candidates[evenly(count, len(candidates))]] = True
    return records, np.flatnonzero(is_kept)


def _record_type(streams: int) -> np.dtype:
    """Beside the crop's place in `pixels`, these are the fields of `Crop`."""
    each_stream = () if streams == 1 else (streams,)
    return np.dtype(
        [
            ("checksum", "<u8"),  # of the other fields and the pixels
            ("key", "<u8"),  # only in a capture's last record, so that a torn capture has none
            ("preceding_count", "<u4"),  # earlier records of this capture
            ("start", "<u8"),
            ("end", "<u8"),  # equal to start for a failure to acquire
            ("refusal", "S12"),
            ("depth", f"S{8 * streams}"),
            ("has_colour", "?"),
            ("image", "<u8"),
            ("look", "u1", LOOK_BYTES),
            ("content", "<u8"),
            ("shape", "<u4", 2),
            ("side", "<u4"),
            ("low", "<f4", each_stream),
            ("high", "<f4", each_stream),
            ("consistency", "<f4"),
            ("defects", "<f4", len(DEFECTS)),
            ("frame", "<u4"),
            ("frames", "<u4"),
            ("usable_frames", "<u4"),
        ]
    )


@dataclass(frozen=True)
class Crops:
    """The crops of a manifest's images and of its videos' chosen frames, mapped from the cache."""

    records: np.ndarray
    pixels: np.ndarray
    shape: tuple[int, int, int]
    dtype: np.dtype
    depth: str  # of the source images

    @property
    def acquired(self) -> np.ndarray:
        return has_crop(self.records)

    @property
    def crop_bytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def read(self, rows: np.ndarray, pinned: bool = False) -> torch.Tensor:
        """(N, C, H, W) crops of acquired rows."""
        batch = torch.empty(len(rows), self.crop_bytes, dtype=torch.uint8, pin_memory=pinned)
        for out, start in zip(batch.numpy(), self.records["start"][rows].tolist(), strict=True):
            out[:] = self.pixels[start : start + len(out)]
        return self.typed(batch)

    def typed(self, as_bytes: torch.Tensor) -> torch.Tensor:
        return as_bytes.view(getattr(torch, self.dtype.name)).view(-1, *self.shape)


def cached_crops(
    captures: FingerprintedManifest, cropper: Cropper, cache_dir: str | None, frames_per_video: int | None = None
) -> tuple[Manifest, Crops]:
    """Crop what the cache lacks, and give the manifest with one row for each crop.

    Raises one error that lists every row that cannot be read.
    """
    manifest, folder, count = captures.manifest, cache_folder(cropper, cache_dir), frames_per_video or FRAMES_PER_VIDEO
    kind = _record_type(cropper.modality.stream_count)
    # Each row's key as an image and as a video. Only the file can tell which applies, since a TIFF may be either.
    keys = np.column_stack([captures.keys, salted(captures.keys, count)])
    stored = _read_cache(folder, kind, keys)  # with no lock and no writing, so that a complete cache may be read-only
    if len(stored.missing_rows):
        with locked(folder):
            stored = _read_cache(folder, kind, keys)
            if len(missing := stored.missing_rows):
                say(f"Cropping {len(missing):,} captures into {folder}.")
                _fill(folder, manifest, keys, _cropped(manifest, missing, cropper, count, "Cropping"), kind)
                stored = _read_cache(folder, kind, keys)
    if len(stored.missing_rows):
        raise PadError(f"The cache {folder} does not return what was written. Set another data.cache_dir.")
    manifest, records = by_frame(manifest, stored.rows, stored.records, frames_per_video)
    modality, depth, size = cropper.modality, one_depth(manifest, records), cropper.cropping.image_size
    shape = (modality.channels, size, size)
    return manifest, Crops(records, stored.pixels, shape, modality.crop_dtype(depth), depth)


def describe(
    manifest: Manifest, cropper: Cropper, frames_per_video: int | None = None
) -> tuple[Manifest, np.ndarray, list[str]]:
    """The manifest by frame, its records, and a line for each row that cannot be read. No crop is kept."""
    kind, found, problems = _record_type(cropper.modality.stream_count), {}, {}
    count = frames_per_video or FRAMES_PER_VIDEO
    for row, crops in _cropped(manifest, np.arange(len(manifest)), cropper, count, "Checking"):
        found[row] = _records_of(crops, kind).tobytes()
        if crops[0].error:
            problems[row] = f"{manifest.path}, row {manifest.cells.index[row]}: {crops[0].error}."
    parts = [found[row] for row in range(len(manifest))]
    rows = np.repeat(np.arange(len(parts)), [len(part) // kind.itemsize for part in parts])
    records = np.frombuffer(b"".join(parts), kind)
    return *by_frame(manifest, rows, records, frames_per_video), [problems[row] for row in sorted(problems)]


def _cropped(
    manifest: Manifest, rows: np.ndarray, cropper: Cropper, frames_per_video: int, work: str
) -> Iterator[tuple[int, list[Crop]]]:
    """Each row with its crops: first the images, and then the videos."""
    check_frame_count(manifest, frames_per_video)
    is_video = np.array([is_clip(file) for file in manifest.files[rows, 0]], bool)
    images, videos = rows[~is_video], rows[is_video]
    if len(images):
        crops = cropper(captures_of(manifest, images), lambda own: [[crop] for crop in own])
        yield from zip(images.tolist(), progress(crops, work, len(images)), strict=True)
    if len(videos):
        crops = cropper.videos(captures_of(manifest, videos), frames_per_video)
        yield from zip(videos.tolist(), progress(crops, f"{work} videos", len(videos)), strict=True)


def _records_of(crops: Sequence[Crop], kind: np.dtype, start: int = 0) -> np.ndarray:
    """For crops whose pixels follow one another from `start`. Their keys are left at 0."""
    records = np.zeros(len(crops), kind)
    for record, crop in zip(records, crops, strict=True):
        end = start + (0 if crop.pixels is None else crop.pixels.nbytes)
        record["start"], record["end"], start = start, end, end
        for name in _DESCRIPTION:
            record[name] = getattr(crop, name)
    return records


def cache_folder(cropper: Cropper, cache_dir: str | None) -> Path:
    recipe = [_VERSION, *cropper.cropping, cropper.modality.cache_key()]
    digest = xxhash.xxh3_64_hexdigest(json.dumps(recipe).encode())[:10]
    return cache_root(cache_dir) / f"{cropper.modality.name}-{cropper.cropping.image_size}-{digest}"


class _CacheContents(NamedTuple):
    records: np.ndarray  # in the manifest's order
    rows: np.ndarray  # the manifest row of each record
    pixels: np.ndarray
    missing_rows: np.ndarray  # those with no record or with a damaged one


def _read_cache(directory: Path, record_type: np.dtype, keys: np.ndarray) -> _CacheContents:
    records, pixels = read_records(directory / "index", record_type), _map_pixels(directory)
    last_indices = look_up(keys.ravel(), records).reshape(keys.shape).max(1)
    present_rows = np.flatnonzero(last_indices >= 0)
    ends = last_indices[present_rows]
    # A capture's records are adjacent. A damaged `preceding_count` may point before the start of the file.
    rows = np.repeat(present_rows, np.minimum(records["preceding_count"][ends], ends) + 1)
    records = records[last_indices[rows] + np.arange(1, len(rows) + 1) - np.searchsorted(rows, rows, side="right")]
    damaged_rows = rows[_compute_checksums(records, pixels) != records["checksum"]]
    return _CacheContents(records, rows, pixels, np.union1d(np.flatnonzero(last_indices < 0), damaged_rows))


def _map_pixels(directory: Path) -> np.ndarray:
    file = directory / "pixels"
    return np.asarray(np.memmap(file, mode="r")) if file.exists() and file.stat().st_size else np.empty(0, np.uint8)


def _compute_checksums(records: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    fields = records.view(np.uint8).reshape(len(records), records.itemsize)[:, records.dtype["checksum"].itemsize :]
    checksums = (
        xxhash.xxh3_64_intdigest(pixels[start:end].data, seed=xxhash.xxh3_64_intdigest(record_bytes.data))
        for record_bytes, (start, end) in zip(fields, records[["start", "end"]].tolist(), strict=True)
    )
    return np.fromiter(checksums, np.uint64, len(records))


def _fill(
    folder: Path, manifest: Manifest, keys: np.ndarray, cropped: Iterator[tuple[int, list[Crop]]], kind: np.dtype
) -> None:
    problems, waiting = {}, []
    for row, crops in cropped:
        if crops[0].error:
            problems[row] = f"row {manifest.cells.index[row]}: {crops[0].error}"
            continue
        key = keys[row, 1 if crops[0].frames else 0]
        waiting += [(key if index == len(crops) - 1 else 0, index, crop) for index, crop in enumerate(crops)]
        if len(waiting) >= _COMMIT_EVERY:
            _commit(folder, waiting, kind)
            waiting = []
    if waiting:
        _commit(folder, waiting, kind)
    if problems:
        lines = listing([problems[row] for row in sorted(problems)], 200, "\n  ")
        rest = " `pad check` lists them all." if len(problems) > 200 else ""
        raise PadError(f"{manifest.path}: restore these files, or correct or remove their rows.{rest}\n  {lines}")


def _commit(folder: Path, entries: list[tuple[int, int, Crop]], kind: np.dtype) -> None:
    keys, preceding_counts, crops = zip(*entries, strict=True)
    (folder / "pixels").touch()
    records = _records_of(crops, kind, (folder / "pixels").stat().st_size)
    records["key"], records["preceding_count"] = keys, preceding_counts
    append(folder / "pixels", [crop.pixels for crop in crops if crop.pixels is not None])
    records["checksum"] = _compute_checksums(records, _map_pixels(folder))
    append_records(folder / "index", records)


def one_depth(manifest: Manifest, records: np.ndarray) -> str:
    acquired = has_crop(records)
    if not acquired.any():
        raise PadError(
            f"{manifest.path}: no capture has a face or could be aligned. If the images are already crops, set "
            "data.detector=none; if the camera lies on its side, set data.rotate; if MWIR frames are already aligned, "
            "set data.register=false. `pad check` with the same settings looks for the cause."
        )
    depths, counts = np.unique(records["depth"][acquired], return_counts=True)
    usual = depths[counts.argmax()]
    manifest.refuse(
        acquired & (records["depth"] != usual),
        f"{{}} has another bit depth than most images, which are {usual.decode()}. Convert them to one depth.",
        manifest.name_column,
    )
    return str(usual.decode())

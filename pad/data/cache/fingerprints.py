"""Digests of what files hold, remembered so that a file is read again only after it changes."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched, chain
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

import numpy as np
import xxhash

from pad.capture.files import frames_in
from pad.data.cache.records import ReadOnlyCacheError, append_records, cache_root, locked, look_up, read_records
from pad.data.manifest.manifest import Manifest
from pad.errors import PadError
from pad.utils.console import progress
from pad.utils.hardware import usable_cores

_RECORD = np.dtype([("key", "<u8"), ("digest", "<u8"), ("checksum", "<u8")])  # the XOR of the other two
_FILES_PER_TASK = 32
_COMMIT_EVERY = 1024


class FingerprintedManifest(NamedTuple):
    manifest: Manifest
    keys: np.ndarray  # for each row: changes with its files' bytes, its box and its turn, and not with their place
    is_missing: np.ndarray


def fingerprinted(manifest: Manifest, cache_dir: str | None) -> FingerprintedManifest:
    folder = cache_root(cache_dir) / "files-2"
    files = np.column_stack([manifest.files, manifest.leads]) if manifest.leads.any() else manifest.files
    digests = _digests(files.ravel(), folder).reshape(files.shape)
    keys = row_digests(digests, manifest.boxes)
    for turn in np.unique(manifest.turns[~np.isnan(manifest.turns)]):
        keys = np.where(manifest.turns == turn, salted(keys, f"turned by {turn:g}"), keys)
    return FingerprintedManifest(manifest, keys, (digests == 0).any(1))


def salted(keys: np.ndarray, salt: object) -> np.ndarray:
    return keys ^ np.uint64(xxhash.xxh3_64_intdigest(str(salt).encode()))


def row_digests(digests: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    rows = np.column_stack([digests, np.nan_to_num(boxes + 0.0).view(np.uint64)])
    as_bytes = np.ascontiguousarray(rows).view(f"V{8 * rows.shape[1]}")[:, 0].tolist()
    return np.fromiter(map(xxhash.xxh3_64_intdigest, as_bytes), np.uint64, len(rows))


def _digests(paths: np.ndarray, folder: Path) -> np.ndarray:
    """Of files, and of folders of frames."""
    digests = _file_digests(paths, folder)
    frames = {}
    for place in np.flatnonzero(digests == 0):
        with suppress(PadError):  # decoding says why
            frames[place] = frames_in(paths[place]) if Path(paths[place]).is_dir() else []
    if files := [file for own in frames.values() for file in own]:
        parts = np.split(_file_digests(np.array(files, object), folder), np.cumsum([*map(len, frames.values())])[:-1])
        for place, own in zip(frames, parts, strict=True):
            digests[place] = xxhash.xxh3_64_intdigest(own.tobytes()) if len(own) and own.all() else 0
    return digests


def _file_digests(files: np.ndarray, folder: Path) -> np.ndarray:
    """0 for a file that cannot be read; decoding then says why."""
    found = np.zeros(len(files), _RECORD)
    found["key"] = np.fromiter(map(_version, files), np.uint64, len(files))
    known = read_records(folder / "digests", _RECORD)
    known = known[known["checksum"] == known["key"] ^ known["digest"]]
    positions = look_up(found["key"], known)
    found[positions >= 0] = known[positions[positions >= 0]]
    new = np.flatnonzero((positions < 0) & (found["key"] != 0))
    with ThreadPoolExecutor(len(usable_cores())) as pool:
        for start in progress(range(0, len(new), _COMMIT_EVERY), "Reading files"):
            part = new[start : start + _COMMIT_EVERY]
            digests = pool.map(lambda chunk: list(map(file_digest, chunk)), batched(files[part], _FILES_PER_TASK))
            found["digest"][part] = np.fromiter(chain.from_iterable(digests), np.uint64, len(part))
            found["checksum"][part] = found["key"][part] ^ found["digest"][part]
            with suppress(ReadOnlyCacheError), locked(folder):  # the digests only save time
                append_records(folder / "digests", found[part][found["digest"][part] != 0])
    return found["digest"]


def _version(file: str) -> int:
    try:
        status = os.stat(file)  # noqa: PTH116 (a Path for each file would double the time)
    except OSError:
        return 0
    version = f"{file} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return xxhash.xxh3_64_intdigest(version.encode()) if S_ISREG(status.st_mode) else 0


def file_digest(file: str | Path) -> int:
    try:
        with Path(file).open("rb") as stream:
            return int(hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest(), 16)
    except OSError:
        return 0

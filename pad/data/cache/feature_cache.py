"""The feature cache: what a frozen network makes of each image, computed once and shared by all runs.

A folder for each network holds `values` and the `keys` of its rows, both append-only. Each key has a checksum of itself
and its row, and a damaged row is computed and appended again.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from pad.data.cache.records import append, cut_back, locked
from pad.errors import PadError
from pad.utils.console import progress

_KEY = np.dtype([("key", "<u8"), ("checksum", "<u8")])
_COMMIT_EVERY = 128
_SHARES = 16

Compute = Callable[[np.ndarray], np.ndarray]


class FeatureCache:
    """Rows of `width` float32 values, by 64-bit keys."""

    def __init__(self, folder: Path, width: int) -> None:
        self.folder, self.row = folder, np.dtype(("<f4", width))
        self._places: dict[int, int] = {}
        self._unverified: dict[int, tuple[int, int]] = {}  # key -> the index and the checksum of its last row
        self._count = 0

    def get(self, keys: np.ndarray, compute: Compute) -> np.ndarray:
        """A row for each key. `compute` gives the rows for some positions in `keys`, which the cache then keeps."""
        if len(missing := self._missing(keys, np.arange(len(keys)))):
            self._fill(keys, missing, compute)
        if not len(keys):
            return np.empty(0, self.row)
        values = np.memmap(self.folder / "values", self.row, "r", shape=self._count)
        return np.asarray(values[[self._places[key] for key in keys.tolist()]])

    def _fill(self, keys: np.ndarray, missing: np.ndarray, compute: Compute) -> None:
        """Runs that fill one cache side by side take different shares of the keys, and then wait for one another."""
        with locked(self.folder):  # which makes the folder, or says why it cannot be written
            shares = {number: missing[keys[missing] % _SHARES == number] for number in range(_SHARES)}
        for blocking in (False, True):
            left = [number for number, share in shares.items() if len(self._missing(keys, share))]
            for number in progress(left, "Computing features") if len(missing) > _COMMIT_EVERY else left:
                with suppress(Timeout), FileLock(self.folder / f"share-{number}.lock", blocking=blocking):
                    while len(part := self._missing(keys, shares[number])[:_COMMIT_EVERY]):
                        self._append(keys[part], compute(part))

    def _missing(self, keys: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Those of the `positions` in `keys` that have no intact row. A row is verified when it is first requested."""
        self._catch_up()
        if unverified_keys := self._unverified.keys() & keys[positions].tolist():
            values = np.memmap(self.folder / "values", self.row, "r", shape=self._count)
            for key in unverified_keys:
                index, checksum = self._unverified.pop(key)
                if _compute_checksum(key, values[index]) == checksum:
                    self._places[key] = index
        return positions[[key not in self._places for key in keys[positions].tolist()]]

    def _catch_up(self) -> None:
        """Take in the rows that have been added since the last look, by any process."""
        files = (self.folder / "keys", _KEY), (self.folder / "values", self.row)
        whole = min(file.stat().st_size // kind.itemsize if file.exists() else 0 for file, kind in files)
        if whole > self._count:
            added = np.fromfile(self.folder / "keys", _KEY, whole - self._count, offset=self._count * _KEY.itemsize)
            for index, (key, checksum) in enumerate(added.tolist(), start=self._count):
                self._unverified[key] = index, checksum
            self._count = whole

    def _append(self, keys: np.ndarray, values: np.ndarray) -> None:
        with locked(self.folder):
            self._catch_up()
            cut_back(self.folder / "keys", self._count * _KEY.itemsize)
            cut_back(self.folder / "values", self._count * self.row.itemsize)
            rows = np.ascontiguousarray(values, self.row.base)
            records = [(key, _compute_checksum(key, row)) for key, row in zip(keys.tolist(), rows, strict=True)]
            append(self.folder / "values", [rows])
            append(self.folder / "keys", [np.array(records, _KEY)])
        if len(self._missing(keys, np.arange(len(keys)))):
            raise PadError(f"The cache {self.folder} does not return what was written. Set another data.cache_dir.")


def _compute_checksum(key: int, row: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(row.data, seed=key)

"""Append-only files of fixed-size records, which a kill or a full disk can only cut short."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from pad.errors import PadError
from pad.utils.console import say
from pad.utils.files import write_error


class ReadOnlyCacheError(PadError):
    pass


def cache_root(cache_dir: str | None) -> Path:
    return Path(cache_dir).expanduser() if cache_dir else user_cache_path("pad")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / "lock")
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # it holds faces
        lock.acquire(timeout=5)
    except Timeout:
        say(f"Waiting for another run that is filling {folder}.")
        lock.acquire()
    except OSError as error:
        raise ReadOnlyCacheError(
            f"The cache {folder} lacks some of this data and cannot be written ({error.strerror}). Set "
            "data.cache_dir to a folder of your own."
        ) from error
    try:
        yield
    finally:
        lock.release()


def read_records(path: Path, dtype: np.dtype) -> np.ndarray:
    """The whole records. It needs no lock: a record that is being written is not whole yet."""
    content = path.read_bytes() if path.exists() else b""
    return np.frombuffer(content, dtype, len(content) // dtype.itemsize)


def cut_back(path: Path, size: int) -> None:
    """Drop a torn end, so that appending can go on. Call it under the lock."""
    with path.open("ab") as file:
        file.truncate(size)


def append_records(path: Path, records: np.ndarray) -> None:
    """Append after the last whole record. Call it under the lock."""
    cut_back(path, path.stat().st_size // records.itemsize * records.itemsize if path.exists() else 0)
    append(path, [records])


def append(path: Path, arrays: Iterable[np.ndarray]) -> None:
    try:
        with path.open("ab") as file:
            file.writelines(array.tobytes() for array in arrays)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise write_error(path, error) from error


def look_up(keys: np.ndarray, records: np.ndarray) -> np.ndarray:
    """The index of each key's last record, which supersedes any damaged one, or -1."""
    known, reverse_indices = np.unique(records["key"][::-1], return_index=True)
    return np.append(len(records) - 1 - reverse_indices, -1)[pd.Index(known).get_indexer(keys)]


def has_crop(records: np.ndarray) -> np.ndarray:
    """Which of the crop cache's records are no failure to acquire."""
    return np.asarray(records["end"] > records["start"])

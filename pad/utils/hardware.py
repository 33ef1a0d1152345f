"""The machine's cores, and the process's memory allocator and garbage collector."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_LARGEST_COUNTED_BLOCK = 31 << 20
_THRESHOLDS = (2000, 10, 100)  # of the collector's three generations. Python's own last one is 10.


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def keep_freed_memory() -> None:
    """Stop glibc from handing activations back to the kernel, only to fault them in again next step.

    A training step of MobileNetV3 (224 px, batch 32, one thread) takes 1.6 s of CPU time instead of 2.2 s. This changes
    the whole process, so commands call it and imports do not.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@cache
def collect_less_often() -> None:
    """Torch and its kin make a million lasting objects, and Python spends seconds on searching them for cycles.

    It does so several times during the imports, and again at exit. Young objects are still collected promptly. A
    process that imports torch, kornia and pandas takes 3.9 s of CPU time instead of 4.6 s. This changes the whole
    process, so commands call it and imports do not.
    """
    gc.set_threshold(*_THRESHOLDS)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # its bindings print every uncollected object as a leak
        gc.freeze()


@cache
def reuse_small_blocks() -> None:
    """Let chunked CPU work reuse its temporaries in anybody's process, without changing any setting.

    glibc keeps freed memory up to twice the largest block that it has seen freed. This block is never touched.
    The MWIR features of 32 captures take 10 ms of CPU time instead of 20 ms.
    """
    bytes(_LARGEST_COUNTED_BLOCK)

"""The device to compute on, and the precision that it computes in."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any

import torch

from pad.errors import PadError
from pad.utils.console import say

_BUILT_FOR = re.compile(r"(sm|compute)_(\d+)(\d)[a-z]?")
_say_once = cache(say)


def device_count(devices: int | str | list[int], accelerator: str) -> int | list[int]:
    """`trainer.devices`, with `auto` and -1 turned into the number of GPUs, or 1 on a CPU."""
    if not isinstance(devices, str) and devices != -1:
        return devices
    return torch.cuda.device_count() if pick_device(accelerator).type == "cuda" else 1


def pick_device(name: str = "auto") -> torch.device:
    """The device for `auto`, `cpu`, `gpu`, `cuda` or `cuda:N`."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind not in ("auto", "gpu", "cuda") or not (index or "0").isdecimal():
        raise PadError(f"Unknown device '{name}'. Use auto, cpu, cuda or cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        raise PadError(f"Device '{name}' was asked for, but PyTorch sees no such GPU. Use cpu or auto.")
    if problem := missing_kernels(int(index or 0)):
        if name != "auto":
            raise PadError(f"{problem}, or use cpu.")
        _say_once(f"{problem}. Until then, the CPU is used.")
        return torch.device("cpu")
    return torch.device("cuda", int(index or 0))


def missing_kernels(index: int) -> str | None:
    """What to do if PyTorch sees this GPU, and yet has no code that runs on it. It leaves the GPU untouched."""
    built = [match.groups() for name in torch.cuda.get_arch_list() if (match := _BUILT_FOR.fullmatch(name))]
    card = torch.cuda.get_device_capability(index)
    for form, major, minor in built:
        # Machine code runs on later cards of its generation. Portable code is compiled for any later card.
        if (int(major), int(minor)) <= card and (form == "compute" or int(major) == card[0]):
            return None
    if not built:  # ROCm names its targets otherwise
        return None
    return (
        f"PyTorch {torch.__version__} has no kernels for GPU {index}, whose compute capability is {card[0]}.{card[1]}. "
        "Install a build for it from pytorch.org"
    )


class _Float32MatmulContext:
    """Turns TF32 and bf16 products off while any thread is inside, since the switches are global.

    It sets `fp32_precision`: the older `allow_tf32` flags raise once the host program has used that.
    """

    def __init__(self) -> None:
        self._lock, self._users = Lock(), 0
        self._changed: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        backends: Any = torch.backends
        with self._lock:
            if not self._users:
                switches = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
                self._changed = [
                    (own, own.fp32_precision) for own in switches if own.fp32_precision in ("tf32", "bf16")
                ]
                for switch, _ in self._changed:
                    switch.fp32_precision = "ieee"
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for switch, precision in self._changed:
                    switch.fp32_precision = precision


_EXACT_PRODUCTS = _Float32MatmulContext()


@contextmanager
def float32(device: torch.device) -> Iterator[None]:
    with torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False), _EXACT_PRODUCTS:
        yield


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Inference in which a GPU decides as a CPU does."""
    with torch.no_grad(), float32(device):
        yield

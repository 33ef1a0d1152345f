"""Random numbers as a function of each sample's key, so that no batch size, device or restart changes them.

Scalars are made on the host, which lets a GPU run without waiting for it. Per-pixel numbers cost more
than the noises themselves, so they are a window, at a random place, into a long field that is drawn once.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

QUANTILES = 2048
SLOTS = 24
# A noise may use slots 0 to 17. These decide whether a sample gets noise, which, and if it passes that one's `p`.
GATE, CHOICE, OWN_GATE = 20, 21, 19
_SEED = 18
_NORMAL_WINDOW, _QUANTILE_WINDOW = 22, 23


def mix(keys: np.ndarray, *salts: int) -> np.ndarray:
    """New 64-bit keys, unrelated for different salts (SplitMix64)."""
    for salt in salts:
        keys = keys + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
        keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
        keys = keys ^ (keys >> 31)
    return keys


def to_device(values: np.ndarray, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A copy that does not make the host wait for the device."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def per_sample(values: np.ndarray, images: Tensor) -> Tensor:
    """(B,) or (B, C) host values, shaped to broadcast over (B, C, H, W) images."""
    return to_device(values.reshape(len(values), -1, 1, 1), images.device, images.dtype)


class Draws:
    """Independent uniform numbers for each sample, in numbered slots."""

    def __init__(self, table: np.ndarray) -> None:
        self.table = table

    @classmethod
    def from_keys(cls, keys: np.ndarray) -> "Draws":
        bits = mix(mix(keys, 0)[:, None] + np.arange(SLOTS, dtype=np.uint64), 0)
        return cls((bits >> 11) / 2.0**53)

    @classmethod
    def from_generator(cls, generator: np.random.Generator, count: int) -> "Draws":
        return cls(generator.random((count, SLOTS)))

    def __len__(self) -> int:
        return len(self.table)

    @property
    def seed(self) -> int:
        """For code that draws from the global generators. It is the first sample's."""
        return int(self.table[0, _SEED] * 2**32)

    def __getitem__(self, samples: np.ndarray | list[int]) -> "Draws":
        return Draws(self.table[samples])

    def uniform(self, slots: int | Sequence[int] | slice, low: Any = 0.0, high: Any = 1.0) -> np.ndarray:
        return low + (high - low) * self.table[:, slots]

    def normal(self, like: Tensor) -> Tensor:
        """Standard normal noise of the images' shape."""
        return self._window(_NORMAL_WINDOW, like).to(like.dtype)

    def quantiles(self, like: Tensor) -> Tensor:
        """Uniform 32-bit integers below `QUANTILES`, of the images' shape."""
        return self._window(_QUANTILE_WINDOW, like)

    def _window(self, slot: int, like: Tensor) -> Tensor:
        size = like.shape[1:].numel()
        field = _field(slot, max(1 << 20, 2 << size.bit_length()), like.device)
        starts = to_device(self.uniform(slot, 0, len(field) - size).astype(int), like.device, torch.int64)
        return field.unfold(0, size, 1).index_select(0, starts).view(like.shape)


@lru_cache(maxsize=8)
def _field(slot: int, length: int, device: torch.device) -> Tensor:
    """Evenly spaced quantiles in random order, so the field as a whole has no sampling error."""
    order = np.random.default_rng(slot).permutation(length)
    if slot == _NORMAL_WINDOW:
        return to_device(ndtri((order + 0.5) / length), device)
    return to_device(order % QUANTILES, device, torch.int32)

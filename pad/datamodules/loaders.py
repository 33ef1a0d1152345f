"""Loaders that build each batch on the device from row indices, with no worker processes and no collation."""

from collections.abc import Callable, Iterator
from functools import cached_property
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pad.augment.draws import mix, to_device
from pad.data.cache.crop_cache import Crops
from pad.modalities import Treatment
from pad.models.refusal.validator import CropInfo

_SHARE_OF_FREE_MEMORY = 0.3  # the rest is for activations, and for other runs on the same GPU
_UPLOAD_BYTES = 64 << 20


class BatchRequest(NamedTuple):
    """All that determines a batch."""

    rows: np.ndarray
    keys: np.ndarray  # of each sample's draws
    treatment: Treatment


class Batch(NamedTuple):
    """What a loader yields, and what a step, a loss and a callback get."""

    images: Tensor  # (B, C, H, W), about [0, 1]
    is_bona_fide: Tensor  # (B,) float
    weights: Tensor  # (B,): with these, both classes of the training split count equally; see also `policies.caution`
    noise: np.ndarray  # (B,) indices into the modality's noises; -1 for none, and -2 for one of the user's
    rows: np.ndarray  # (B,) positions in the manifest
    source: CropInfo
    request: BatchRequest


BatchBuilder = Callable[[BatchRequest], Batch]


class LazyBatch:
    """Has the fields of a `Batch`, which are computed on first use. A task with cached features uses only `request`."""

    def __init__(self, build_batch: BatchBuilder, request: BatchRequest) -> None:
        self._build_batch, self.request = build_batch, request

    @cached_property
    def _batch(self) -> Batch:
        return self._build_batch(self.request)

    def __getattr__(self, name: str) -> Any:
        if name not in Batch._fields:
            raise AttributeError(name)
        return getattr(self._batch, name)


class FixedLoader:
    """The same batches in every epoch, of which each rank gets a share.

    With `pads_ranks`, a rank that would have one batch too few repeats one, since ranks must keep in step.
    """

    def __init__(
        self,
        build_batch: Callable[[BatchRequest], Any],
        requests: list[BatchRequest],
        rank: int = 0,
        world_size: int = 1,
        pads_ranks: bool = True,
    ) -> None:
        count = ceil(len(requests) / world_size) * world_size if pads_ranks else len(requests)
        self.build_batch = build_batch
        self.requests = [requests[index % len(requests)] for index in range(rank, count, world_size)]

    def __len__(self) -> int:
        return len(self.requests)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.build_batch, self.requests)


class TrainingLoader:
    """Order and noise are functions of the seed, epoch and rank, so its state is an epoch and a batch index.

    Args:
        data: a `CaptureDataModule` that is set up.
    """

    def __init__(self, data: Any, world_size: int) -> None:
        self.data, self.rows, self.world_size = data, data.rows("train"), world_size
        self.size = min(data.batch_size, max(2, len(self.rows) // world_size))
        self.epoch, self.batch_index = 0, 0  # of the next batch
        self._is_resuming = False

    def __len__(self) -> int:
        """Only whole batches: shapes stay fixed, and BatchNorm never sees a single sample."""
        return max(1, self.data.passes * len(self.rows) // (self.size * self.world_size))

    def __iter__(self) -> Iterator[Batch]:
        trainer = self.data.trainer
        epoch = trainer.current_epoch if trainer and not trainer.state.stopped else 0
        start = self.batch_index if self._is_resuming and epoch == self.epoch else 0
        self.epoch, self.batch_index, self._is_resuming = epoch, start, False
        for request in self.list_requests(epoch, self.data.place[0], start):
            self.batch_index += 1
            yield self.data.batch(request)

    def list_requests(self, epoch: int, rank: int, start: int = 0) -> Iterator[BatchRequest]:
        seed, treatment = self.data.seed, self.data.treatment("train")
        rng, shape = np.random.default_rng([seed, epoch]), (len(self), self.world_size, self.size)
        order = rng.permutation(self._draw_rows(rng))
        # A sample gets other draws each time that it comes up.
        keys = self.data.sample_keys[order] + pd.Series(order).groupby(order).cumcount().to_numpy(np.uint64)
        for rows, batch_keys in zip(*(np.resize(array, shape)[start:, rank] for array in (order, keys)), strict=True):
            yield BatchRequest(rows, mix(batch_keys, seed, epoch, rank), treatment)

    def _draw_rows(self, rng: np.random.Generator) -> np.ndarray:
        """An epoch's rows. Each comes up as often as its share says, rounded up or down at random."""
        if not self.data.even_draws:
            return np.tile(self.rows, self.data.passes)
        ends = self.data.passes * np.cumsum(self.data.shares(self.rows))
        return self.rows[np.searchsorted(ends[:-1], np.arange(self.data.passes * len(self.rows)) + rng.random())]

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "batch_index": self.batch_index}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.epoch, self.batch_index, self._is_resuming = state["epoch"], state["batch_index"], True


class CropStore:
    """On a GPU, all crops stay resident if they fit, and otherwise stream through pinned memory."""

    def __init__(self, crops: Crops, device: torch.device, budget: float | None = None) -> None:
        self.crops, self.device = crops, device
        if budget is None:
            budget = _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        rows = np.flatnonzero(crops.acquired)
        self.slots = np.cumsum(crops.acquired) - 1
        self.resident = self._upload(rows) if len(rows) * crops.crop_bytes <= budget else None

    def take(self, rows: np.ndarray) -> Tensor:
        """(N, C, H, W) float32 in raw levels. The host does not wait for the device."""
        if self.resident is None:
            return self._send(rows).float()
        chosen = self.resident.index_select(0, to_device(self.slots[rows], self.device, torch.int64))
        return self.crops.typed(chosen).float()

    def _send(self, rows: np.ndarray) -> Tensor:
        return self.crops.read(rows, pinned=self.device.type == "cuda").to(self.device, non_blocking=True)

    def _upload(self, rows: np.ndarray) -> Tensor:
        # As bytes, since PyTorch cannot index 16-bit unsigned tensors everywhere.
        resident = torch.empty(len(rows), self.crops.crop_bytes, dtype=torch.uint8, device=self.device)
        step = max(1, _UPLOAD_BYTES // self.crops.crop_bytes)
        for start in range(0, len(rows), step):
            part = self.crops.read(rows[start : start + step])
            resident[start : start + step] = part.flatten(1).view(torch.uint8)
        return resident

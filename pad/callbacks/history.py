"""Watching the loss, and writing down each epoch."""

import sys
import time
from math import nan
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from pad.callbacks.overflow import skips_overflows
from pad.errors import diverged

_CHECK_EVERY = 100  # steps


class History(Callback):
    """Prints a line for each epoch, keeps the figures for the report, and ends a run whose loss has diverged."""

    def __init__(self) -> None:
        self.history: list[dict[str, Any]] = []
        self.validation: dict[str, float] = {}  # of this epoch
        self.loss_sum, self.overflows, self.batches = torch.zeros(()), torch.zeros(()), 0

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self.clock = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, outputs: Any, batch: Any, index: int) -> None:
        loss = outputs["loss"].detach() * trainer.accumulate_grad_batches
        if skips_overflows(trainer):
            self.overflows = ~loss.isfinite() + self.overflows
            loss = loss.nan_to_num(0.0, 0.0, 0.0)
        self.loss_sum = loss + self.loss_sum
        self.batches += 1
        if self.batches % _CHECK_EVERY == 0:
            _require_finite(self.loss_sum, trainer)

    def on_validation_end(self, trainer: Trainer, task: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.validation = {
                f"val_{name}": float(trainer.callback_metrics[f"val/{name}"]) for name in ("eer", "loss")
            }

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if not self.batches:  # resumed from this epoch's own end
            return
        loss = self.loss_sum / (self.batches - self.overflows)  # undefined if every step overflowed
        _require_finite(loss, trainer)
        seconds, self.clock = time.perf_counter() - self.clock, time.perf_counter()
        record = {"epoch": trainer.current_epoch + 1, "step": trainer.global_step, "train_loss": float(loss)}
        record |= self.validation | {"seconds": seconds}
        self.history.append({"val_eer": nan, "val_loss": nan} | record)
        self.loss_sum, self.overflows, self.batches, self.validation = torch.zeros(()), torch.zeros(()), 0, {}
        if trainer.is_global_zero:
            print(_summary(record), file=sys.stderr, flush=True)  # the progress bar makes room for this

    def on_save_checkpoint(self, trainer: Trainer, task: LightningModule, checkpoint: dict[str, Any]) -> None:
        """A checkpoint of a diverged model must not replace the last good one."""
        sums = torch.stack([weight.sum() for weight in task.parameters()])
        _require_finite(self.loss_sum.to(sums.device) + sums, trainer)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("history", "validation", "loss_sum", "overflows", "batches")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)


def _summary(record: dict[str, Any]) -> str:
    line = f"Epoch {record['epoch']}: loss {record['train_loss']:.4f}"
    if "val_loss" in record:
        line += f", validation loss {record['val_loss']:.4f} and EER {record['val_eer']:.1%}"
    return f"{line} ({record['seconds']:.0f} s)"


def _require_finite(values: Tensor, trainer: Trainer) -> None:
    if not values.isfinite().all():
        raise diverged(trainer.global_step)

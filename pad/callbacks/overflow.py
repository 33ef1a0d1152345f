"""Surviving the overflows that are routine in float16."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn


def skips_overflows(trainer: Trainer) -> bool:
    """Under `16-mixed`, the gradient scaler leaves out a step that overflowed, and training goes on."""
    return getattr(trainer.precision_plugin, "scaler", None) is not None


class KeepStatisticsFinite(Callback):
    """The scaler keeps an overflow out of the weights, but BatchNorm has already averaged it in for good."""

    def __init__(self) -> None:
        self.before = torch.empty(0)

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, batch: Any, index: int) -> None:
        if skips_overflows(trainer) and (statistics := _statistics(task)):
            self.before = torch.cat(statistics)

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, outputs: Any, batch: Any, index: int) -> None:
        if len(self.before):
            statistics = _statistics(task)
            after = torch.cat(statistics)
            kept = torch.where(after.isfinite().all(), after, self.before)  # the host does not wait for this
            torch._foreach_copy_(statistics, list(kept.split([len(own) for own in statistics])))


def _statistics(task: nn.Module) -> list[Tensor]:
    return [buffer for name, buffer in task.named_buffers() if name.endswith(("running_mean", "running_var"))]

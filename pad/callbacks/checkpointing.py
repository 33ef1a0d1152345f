"""A run's two checkpoints: the best weights, and the state from which the same command resumes exactly."""

import os
import signal
import threading
import time
from math import isfinite
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.plugins import CheckpointIO
from torch import Tensor

from pad.checkpoints.io import ONLY_TO_RESUME, read_tensors, write_tensors
from pad.errors import Interrupted

_POLL_RANKS_EVERY = 5  # steps; ranks must agree to save


class WholeCheckpoints(CheckpointIO):
    """Lightning's own writer can leave half a file when the temporary folder is on another disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_tensors(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_tensors(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class KeepResumable(Checkpoint):
    """Saves after every epoch, every few minutes, and before stopping for SIGTERM or Ctrl-C.

    `ModelCheckpoint` cannot do this exactly. Its timer saves while gradients are being accumulated and makes the ranks
    wait for one another at every step, and it saves for a signal only once the step has been cut short.
    """

    def __init__(self, path: Path, minutes: float) -> None:
        self.path, self.seconds = path, 60 * minutes
        self.saved_at, self.must_stop, self._is_saving = time.monotonic(), False, False

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        # These replace Lightning's, which stop without saving. It puts the earlier ones back after fitting.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self._request_stop)

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, batch: Any, index: int) -> None:
        """Between optimiser steps, where Lightning's counters and the weights agree."""
        period = trainer.accumulate_grad_batches * (_POLL_RANKS_EVERY if trainer.world_size > 1 else 1)
        is_due = self.must_stop or time.monotonic() - self.saved_at > self.seconds
        if index and index % period == 0 and trainer.strategy.reduce_boolean_decision(is_due, all=False):
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        self._save(trainer)

    def on_save_checkpoint(self, trainer: Trainer, task: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._is_saving:
            checkpoint.update({ONLY_TO_RESUME: True, "should_stop": trainer.should_stop})
            _settle(checkpoint["loops"]["fit_loop"])

    def on_load_checkpoint(self, trainer: Trainer, task: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Lightning forgets that `EarlyStopping` has spoken."""
        trainer.should_stop = checkpoint.get("should_stop", False)

    def _save(self, trainer: Trainer) -> None:
        self._is_saving = True
        try:
            trainer.save_checkpoint(self.path, weights_only=False)
        finally:
            self._is_saving = False
        self.saved_at = time.monotonic()
        if trainer.strategy.reduce_boolean_decision(self.must_stop, all=False):
            raise Interrupted(f"Stopped after saving {self.path}. The same command continues from there.")

    def _request_stop(self, number: int, _frame: object) -> None:
        if self.must_stop and number == signal.SIGINT:  # a second Ctrl-C will not wait
            os._exit(128 + number)
        self.must_stop = True


def _settle(loop: dict[str, Any]) -> None:
    """Make the loader and the loop's counters point at the next step, which at an epoch's end is in the next epoch.

    With `max_steps` set, Lightning would otherwise end that epoch a second time, without its validation.
    """
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    for loader in loop["state_dict"].get("combined_loader", ()):  # it has yielded a batch that no step has used yet
        loader["batch_index"] = batches["current"]["completed"]
    if epochs["total"]["completed"] < epochs["total"]["processed"]:
        for counters in (epochs["total"], epochs["current"]):
            counters["completed"] = counters["processed"]
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


class BestEpoch(ModelCheckpoint):
    """Keeps the weights of lowest validation EER in one file; among equals, those of lowest validation loss.

    On little data many epochs have an EER of 0, and a plain `ModelCheckpoint` would keep the first of them. This one
    also has the last weights validated, wherever training ends. With `keeps_last`, each validation beats those before.
    """

    def __init__(self, path: str | Path, keeps_last: bool = False) -> None:
        super().__init__(
            Path(path).parent,
            Path(path).stem,
            monitor="val/eer",
            save_weights_only=True,
            save_on_train_epoch_end=False,
            enable_version_counter=False,
        )
        self.keeps_last = keeps_last
        self.rank: tuple[float, float] | None = None
        self.scores: Any = None  # the validation scores of the kept weights, if they are from this process
        self.last_scores: Any = None  # and those of the last epoch

    @property
    def state_key(self) -> str:
        return "BestEpoch"

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        is_last = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if is_last or trainer.should_stop or trainer.global_step == trainer.max_steps:
            if trainer.check_val_every_n_epoch:
                trainer.check_val_every_n_epoch = 1
            trainer.should_stop = True  # Lightning validates before it stops for this

    def check_monitor_top_k(self, trainer: Trainer, current: Tensor | None = None) -> bool:
        eer, loss = (float(trainer.callback_metrics[name]) for name in ("val/eer", "val/loss"))
        rank = (eer if isfinite(eer) else 1.0, loss)
        self.last_scores = trainer.lightning_module.split_scores["val"]  # type: ignore[index]
        if is_best := self.keeps_last or self.rank is None or rank < self.rank:
            self.rank, self.scores = rank, self.last_scores
        return is_best

    def state_dict(self) -> dict[str, Any]:
        """No path, so that a run's folder can be moved."""
        return {"rank": self.rank}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rank = state_dict["rank"]

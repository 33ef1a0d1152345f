"""`Trainer.fit` for a run, and the choice of the weights to keep."""

from dataclasses import replace
from typing import Any

from lightning import Callback, Trainer

from pad.callbacks import BestEpoch, History, KeepResumable
from pad.checkpoints.io import read_tensors, write_tensors
from pad.config import Config
from pad.config.run import Run
from pad.datamodules import CaptureDataModule
from pad.errors import PadError
from pad.migrations import split_resume_checkpoint
from pad.tasks import BaseTask, ClosedFormTask
from pad.train.trainer import running

_ONE_EPOCH: dict[str, Any] = {"max_epochs": 1, "check_val_every_n_epoch": 1, "val_check_interval": None, "num_nodes": 1}


def adapt_trainer_settings(config: Config, task: BaseTask) -> Config:
    """A task that is solved in one step takes one epoch on one device, whatever its recipe extends."""
    if not isinstance(task, ClosedFormTask):
        return config
    devices = config.trainer.devices[:1] if isinstance(config.trainer.devices, list) else 1
    return replace(config, trainer=replace(config.trainer, **_ONE_EPOCH, devices=devices))


def fit(trainer: Trainer, task: BaseTask, data: CaptureDataModule, run: Run, config: Config) -> dict[str, Any]:
    """Leave the task with the weights to keep, calibrated if it can be. Returns the content of `training.json`."""
    if isinstance(task, ClosedFormTask):
        with running(trainer):
            trainer.fit(task, data)
        training: dict[str, Any] = {"history": [], "best_epoch": None} | task.solver_report
        scores = task.split_scores.get("val")
    else:
        training, scores = _fit_resumably(trainer, task, data, run, config)
    if scores or "val" in data.splits:
        task.to(trainer.strategy.root_device).calibrate(scores)
    return training


def _fit_resumably(
    trainer: Trainer, task: BaseTask, data: CaptureDataModule, run: Run, config: Config
) -> tuple[dict[str, Any], Any]:
    """Also returns the validation scores of the kept weights, if this process has them."""
    history, best, is_trial = History(), BestEpoch(run.best, config.optim.keep == "last"), bool(trainer.fast_dev_run)  # type: ignore[attr-defined]
    selects_epoch = "val" in data.splits and not is_trial
    callbacks: list[Callback] = [history, best] if selects_epoch else [history]
    if config.trainer.enable_checkpointing and not is_trial:
        callbacks.append(KeepResumable(run.last, config.run.checkpoint_minutes))
    trainer.callbacks += callbacks  # type: ignore[attr-defined]
    if run.last.exists() and trainer.is_global_zero and (files := split_resume_checkpoint(read_tensors(run.last))):
        for path, content in zip((run.best, run.last), reversed(files), strict=True):
            if content:
                write_tensors(path, content)
    with running(trainer):
        trainer.fit(task, data, ckpt_path=run.last if run.last.exists() else None)
    if not trainer.global_step:
        raise PadError("Training ended before its first step. Raise trainer.max_time, or check trainer.callbacks.")

    epoch, scores = len(history.history), task.split_scores.get("val")
    # Weights that a callback puts in after the last validation, as stochastic weight averaging does, are kept too.
    is_replaced = best.last_scores is not None and scores is not best.last_scores
    if selects_epoch and not is_replaced and (scores is None or scores is not best.scores):
        kept = read_tensors(run.best)
        task.load_state_dict(kept["state_dict"])
        epoch, scores = kept["epoch"] + 1, best.scores
    return {"history": history.history, "best_epoch": epoch}, scores

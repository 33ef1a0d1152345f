"""The `Trainer` of a run: its ranks, its length, the user's arguments, and our defaults where they are silent."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from pad.callbacks import CompileNetwork, EpochBar, WholeCheckpoints
from pad.config import Config
from pad.config.trainer import TrainerSettings
from pad.datamodules import CaptureDataModule
from pad.datamodules.loaders import TrainingLoader
from pad.errors import Interrupted, PadError
from pad.ops.devices import device_count, has_fast_bfloat16, pick_device
from pad.train.build import build_callbacks
from pad.utils import components
from pad.utils.console import stderr

_USUAL_STEPS = 5000
_EPOCH_LIMITS = (4, 8)
_LOGGED_POINTS, _RAREST_LOGGING = 200, 50


def rank_count(settings: TrainerSettings) -> int:
    devices = device_count(settings.devices, settings.accelerator)
    return settings.num_nodes * (len(devices) if isinstance(devices, list) else devices)


def cluster_of(settings: TrainerSettings) -> ClusterEnvironment:
    """Who starts the ranks. On one node we do, even inside a Slurm job, where Lightning would assume that Slurm has."""
    if rank_count(settings) > 1 and TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if settings.num_nodes == 1 or {"NODE_RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return LightningEnvironment()
    if SLURMEnvironment.detect():
        return SLURMEnvironment(auto_requeue=False)
    raise PadError(
        f"trainer.num_nodes={settings.num_nodes}, but nothing says where the other nodes are. Start the command on "
        "each with MASTER_ADDR, MASTER_PORT and NODE_RANK set, or through torchrun or srun."
    )


def is_first_rank(settings: TrainerSettings) -> bool:
    """Every rank runs the same command, and only the first writes files."""
    if rank_count(settings) == 1:
        return True
    cluster = cluster_of(settings)
    return cluster.node_rank() == cluster.local_rank() == 0


def reset_logging_rank(settings: TrainerSettings) -> None:
    """Make `rank_zero_only`, which guards every logger, run on the run's first rank.

    Lightning initializes that rank from `SLURM_PROCID` or `RANK` at import. Those variables can number independent
    runs, and a single-device strategy never corrects the value.
    """
    if is_first_rank(settings):
        rank_zero_only.rank = 0  # type: ignore[attr-defined]


def passes(config: Config, data: CaptureDataModule) -> int:
    """Over the training split in each epoch, for `optim.least_steps`. Validating after every pass would cost more."""
    settings = config.trainer
    if settings.max_epochs or settings.max_steps > 0:
        return 1
    samples, step = len(data.rows("train")), data.batch_size * rank_count(settings) * settings.accumulate_grad_batches
    return max(1, ceil(config.optim.least_steps / _EPOCH_LIMITS[1] * min(step, samples) / samples))


def lengths(settings: TrainerSettings, data: CaptureDataModule) -> dict[str, Any]:
    ranks = rank_count(settings)
    sizes = {split: ceil(len(data.rows(split)) / data.batch_size / ranks) for split in ("val", "test")}
    limits = {
        f"limit_{split}_batches": _limited(size, getattr(settings, f"limit_{split}_batches"))
        for split, size in (sizes | {"train": len(TrainingLoader(data, ranks))}).items()
    }
    limits |= {f"limit_{split}_batches": 0 for split, size in sizes.items() if not size}
    batches, interval = limits["limit_train_batches"], settings.val_check_interval
    if repr(settings.limit_train_batches) == "1.0":  # a task may replace the loader with one of another length
        del limits["limit_train_batches"]
    if isinstance(interval, int) and interval > batches and settings.check_val_every_n_epoch:
        raise PadError(f"trainer.val_check_interval={interval}, but an epoch has {batches} batches. Lower it.")
    steps = ceil(batches / settings.accumulate_grad_batches)
    epochs = settings.max_epochs or max(
        int(np.clip(round(_USUAL_STEPS / steps), *_EPOCH_LIMITS)), settings.min_epochs or 0
    )
    if settings.max_steps > 0 and settings.max_epochs is None:
        epochs = ceil(settings.max_steps / steps)
    logging_steps = settings.log_every_n_steps or int(np.clip(epochs * steps // _LOGGED_POINTS, 1, _RAREST_LOGGING))
    return limits | {"max_epochs": epochs, "log_every_n_steps": logging_steps}


def _limited(batches: int, limit: float) -> int:
    """At least one batch, where Lightning would refuse a share that comes to none."""
    return max(1, min(batches, int(limit if isinstance(limit, int) or limit > 1 else batches * limit)))


def build_trainer(
    config: Config, data: CaptureDataModule | None = None, loggers: list[Logger] | None = None
) -> Trainer:
    """For a data module that is set up. With only the config, it shows whether Lightning accepts the settings."""
    settings, on_gpu = config.trainer, pick_device(config.trainer.accelerator).type == "cuda"
    count = rank_count(settings) // settings.num_nodes
    if on_gpu and count > torch.cuda.device_count():
        raise PadError(f"trainer.devices={settings.devices}, but there are {torch.cuda.device_count()} GPUs. Lower it.")
    if config.data.batch_size == 1:
        raise PadError("BatchNorm cannot train on single samples. Raise data.batch_size to 2 or more.")
    reset_logging_rank(settings)
    callbacks: list[Callback] = build_callbacks(config)
    if settings.compile and not any(isinstance(callback, CompileNetwork) for callback in callbacks):
        callbacks.append(CompileNetwork())
    has_own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if settings.enable_progress_bar and stderr.is_terminal and not has_own_bar:
        callbacks.append(EpochBar())
    plugins = _components(config, "plugins")
    ours = {CheckpointIO: WholeCheckpoints, ClusterEnvironment: lambda: cluster_of(settings)}
    plugins += [make() for kind, make in ours.items() if not any(isinstance(plugin, kind) for plugin in plugins)]
    (strategy,), (profiler,) = (_components(config, name) or [None] for name in ("strategy", "profiler"))
    arguments = vars(settings) | (lengths(config.trainer, data) if data else {})
    del arguments["compile"]
    arguments |= {
        "accelerator": "cuda" if on_gpu else "cpu",
        "strategy": strategy if strategy and rank_count(settings) > 1 else "auto",
        "precision": None if any(hasattr(own, "precision") for own in plugins) else _precision(config, on_gpu),
        "deterministic": "warn" if settings.deterministic == "warn" else bool(settings.deterministic),
        "benchmark": not settings.deterministic if settings.benchmark is None else settings.benchmark,
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "default_root_dir": settings.default_root_dir or config.run.dir,
        "callbacks": callbacks,
        "logger": loggers or False,
        "plugins": plugins,
        "profiler": profiler,
    }
    with quiet_lightning():
        return components.call("trainer.*", "Lightning's Trainer", lambda: Trainer(**arguments))


def build_scoring_trainer(accelerator: str) -> Trainer:
    """On one device, with none of a run's components."""
    is_cuda = pick_device(accelerator).type == "cuda"
    silent: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    with quiet_lightning():
        return Trainer(accelerator="cuda" if is_cuda else "cpu", devices=1, plugins=[LightningEnvironment()], **silent)


def build_loggers(config: Config, only_check: bool = False) -> list[Logger]:
    """The user's, which write into the run's folder unless they say otherwise. Making one may start its run."""
    key, folder, loggers = "trainer.logger", Path(config.trainer.default_root_dir or config.run.dir or "."), []
    for component in config.trainer.logger or ():
        make = components.factory(key, component, config.code_folders)
        if not (isinstance(make.func, type) and issubclass(make.func, Logger)):
            raise PadError(f"{key}: {component['class_path']} is not a Logger. Correct the path.")
        if not only_check:
            loggers.append(components.build(key, component, config.code_folders, {"save_dir": str(folder)}))
    return loggers


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Without its tips and its advice, which are for other set-ups: our loaders need no workers."""
    logs = {log: log.level for log in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning|torch.autograd|torch.optim")
        for log in logs:
            log.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for log, level in logs.items():
                log.setLevel(level)


@contextmanager
def running(trainer: Trainer) -> Iterator[None]:
    """Around one of Lightning's loops, which answers a signal by leaving the program and then ignoring Ctrl-C."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        with quiet_lightning():
            yield
        if trainer.received_sigterm:  # the prediction loop, and any loop's last batch, only record the signal
            raise SystemExit
    except MisconfigurationException as error:
        raise PadError(f"trainer.*: {str(error).rstrip('.')}. Correct the settings.") from None
    except SystemExit as stop:
        if not (trainer.received_sigterm or isinstance(stop.__context__, KeyboardInterrupt)):
            raise
        raise Interrupted("Stopped. Repeat the command; training continues from its last checkpoint.") from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _components(config: Config, name: str) -> list[Any]:
    value = getattr(config.trainer, name)
    listed = value if isinstance(value, list) else [value] if value else []
    return [
        own if isinstance(own, str) else components.build(f"trainer.{name}", own, config.code_folders) for own in listed
    ]


def _precision(config: Config, on_gpu: bool) -> str:
    if config.trainer.precision != "auto":
        return config.trainer.precision
    return "bf16-mixed" if on_gpu and has_fast_bfloat16(torch.device("cuda")) else "32-true"

"""What a whole training step asks of a GPU: its operations, and the times that the host stops to wait for it.

These are CUDA's own calls, from the profiler.
"""

import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, NamedTuple

import pandas as pd
import torch
from lightning import Callback, Trainer
from torch.utils.data import DataLoader

import pad
from pad.simulate import simulate

_FIRST_STEPS = 15  # they set things up, and with BatchNorm's changing momentum they are not compiled
_TRACED_STEPS = 10
_LAUNCHES = ("cudaLaunch", "cuLaunch", "cudaGraphLaunch", "cudaMemcpy", "cudaMemset")


class PerStep(NamedTuple):
    operations: float
    waits: float


class Traced(BaseException):
    """Ends the run, of which only these steps matter."""


class StepTrace(Callback):
    """Counts from the end of one step to the end of a later one, so that loading, logging and callbacks are in it."""

    found: ClassVar[list[PerStep]] = []

    def __init__(self, first: int = _FIRST_STEPS, steps: int = _TRACED_STEPS) -> None:
        self.first, self.steps, self._stack = first, steps, ExitStack()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self.first:
            self.counts = self._stack.enter_context(_profiling())
        elif trainer.global_step == self.first + self.steps:
            self._stack.close()
            self.found.append(PerStep(self.counts["operations"] / self.steps, self.counts["waits"] / self.steps))
            raise Traced


class StepClock(Callback):
    """Each epoch's time for a step, with its data, its noise, Lightning and the logger."""

    steps: ClassVar[list[float]] = []

    def on_train_epoch_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, batch: Any, index: int) -> None:
        if trainer.is_last_batch:
            torch.get_device_module(task.device).synchronize()
            self.steps.append((time.perf_counter() - self.start) / (index + 1))


def few_frames(folder: Path) -> Path:
    return simulate("nir", folder, 10, 2)


def settings_for(manifest: Path, backbone: str, side: int, run: Path) -> list[str]:
    network = [f"model.backbone={backbone}", "model.pretrained=false"]
    return [f"data.manifest={manifest}", f"data.image_size={side}", *network, f"run.dir={run}", "run.report=false"]


def traced(side: str, manifest: Path, backbone: str, size: int) -> PerStep:
    """For `ours`, `compiled` or `stock`."""
    with TemporaryDirectory() as folder, suppress(Traced):
        if side == "stock":
            _train_stock(manifest, size, folder)
        else:
            pad.fit(
                "nir_paper",
                *settings_for(manifest, backbone, size, Path(folder)),
                f"trainer.compile={side == 'compiled'}",
                f"trainer.callbacks=[{__name__}.StepTrace]",
                "optim.least_steps=400",  # in 8 epochs, each longer than the trace
            )
    return StepTrace.found.pop()


def _train_stock(manifest: Path, size: int, folder: str) -> None:
    from pad.train.trainer import quiet_lightning
    from scripts.bench.stock import Classifier, Faces

    rows = pd.concat([pd.read_csv(manifest)] * 50)  # for one epoch that is longer than the trace
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "default_root_dir": folder}
    with quiet_lightning(), warnings.catch_warnings(action="ignore"):
        trainer = Trainer(devices=1, callbacks=[StepTrace()], **quiet)
        trainer.fit(Classifier(), DataLoader(Faces(rows, manifest.parent, size), 32, shuffle=True))


@contextmanager
def _profiling() -> Iterator[dict[str, int]]:
    counts: dict[str, int] = {}
    with torch.profiler.profile() as profile, torch.profiler.record_function("traced steps"):
        yield counts
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CPU]
    span = next(event.time_range for event in events if event.name == "traced steps")
    calls = [event.name for event in events if span.start <= event.time_range.start <= span.end]
    counts["operations"] = sum(name.startswith(_LAUNCHES) for name in calls)
    counts["waits"] = sum(name.startswith("cu") and "Synchronize" in name for name in calls)

"""Running jobs on this machine, in long-lived workers that import the libraries once."""

import multiprocessing
import os
from collections import Counter, deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from pad.config.data import build_cropper, modality_of
from pad.data.cache.crop_cache import cache_folder, cached_crops
from pad.ops.devices import missing_kernels
from pad.utils.hardware import usable_cores
from pad.workflows.sweep.plan import Job, open_captures
from pad.workflows.sweep.spec import SweepSettings
from pad.workflows.sweep.worker import Slot, serve_jobs

_USUAL_MOST_WORKERS = 8  # each holds a model and its activations
_TRIES = 2  # of a run whose worker dies
_SECONDS_TO_SAVE = 60


def visible_gpus(count: int) -> list[str]:
    """The names of the `count` GPUs that PyTorch sees."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")][:count] if named else [str(index) for index in range(count)]


def plan_slots(options: SweepSettings, gpus: Sequence[str], cores: Sequence[int]) -> list[Slot]:
    """They do not depend on how many runs are left, so a restart computes with the same threads."""
    devices = list(gpus) * options.runs_per_gpu or [""] * (options.workers or min(len(cores), _USUAL_MOST_WORKERS))
    share = max(1, len(cores) // len(devices))
    return [
        Slot(gpu, [cores[(index * share + i) % len(cores)] for i in range(share)]) for index, gpu in enumerate(devices)
    ]


def run_locally(jobs: Sequence[Job], options: SweepSettings) -> Generator[tuple[Job, str | None]]:
    """Each job as it ends, with what went wrong if anything did."""
    _fill_caches(jobs)
    wants_gpu = any(job.config.trainer.accelerator != "cpu" for job in jobs)
    gpus = visible_gpus(torch.cuda.device_count()) if wants_gpu else []
    usable_gpus = [name for index, name in enumerate(gpus) if not missing_kernels(index)]
    free = deque(_Worker(slot) for slot in plan_slots(options, usable_gpus, usable_cores()))
    waiting, deaths = deque(jobs), Counter[str]()
    busy: dict[Any, tuple[_Worker, Job]] = {}
    try:
        while waiting or busy:
            while waiting and free:
                worker, job = free.popleft(), waiting.popleft()
                busy[worker.give(job)] = worker, job
            for connection in wait(list(busy)):
                worker, job = busy.pop(connection)
                free.appendleft(worker)
                try:
                    problem, is_spent = worker.connection.recv()
                    if is_spent:
                        worker.stop()
                except (EOFError, OSError):
                    deaths[job.id] += 1
                    problem = f"its worker died with exit status {worker.stop()}"
                    if deaths[job.id] < _TRIES:
                        waiting.appendleft(job)
                        continue
                yield job, problem
    finally:
        workers = [*free, *(worker for worker, _ in busy.values())]
        for worker in workers:
            worker.ask_to_stop()
        for worker in workers:
            worker.stop()


def _fill_caches(jobs: Sequence[Job]) -> None:
    """Here it has every core, where a worker has only its share and the others would wait for it."""
    filled = set()
    for config in (job.config for job in jobs):
        data, cropper = config.data, build_cropper(config, modality_of(config), config.trainer.accelerator)
        if (source := (str(data.manifest), data.frames_per_video, cache_folder(cropper, data.cache_dir))) not in filled:
            cached_crops(open_captures(config), cropper, data.cache_dir, data.frames_per_video)
            filled.add(source)


class _Worker:
    """A process that starts when it first gets a job, and again after it has died."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.process: Any = None

    def give(self, job: Job) -> Connection:
        if self.process is None or not self.process.is_alive():
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=serve_jobs, args=(self.slot, theirs))
            self.process.start()
            theirs.close()
        with suppress(OSError):  # a death shows when the answer is read
            self.connection.send(job)
        return self.connection

    def ask_to_stop(self) -> None:
        if self.process:
            self.process.terminate()  # in training, it saves first
            self.connection.close()

    def stop(self) -> int | None:
        if self.process is None:
            return None
        self.process.join(_SECONDS_TO_SAVE)
        self.process.kill()
        self.process.join()
        return self.process.exitcode

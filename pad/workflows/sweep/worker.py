"""A sweep's worker process. It imports torch only after its GPU and its threads are chosen."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from pad.errors import Interrupted, PadError
from pad.utils.hardware import collect_less_often, keep_freed_memory


class Slot(NamedTuple):
    gpu: str  # as CUDA_VISIBLE_DEVICES names it; empty for none
    cores: list[int]


def serve_jobs(slot: Slot, connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep decides when to stop
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ["CUDA_VISIBLE_DEVICES"] = slot.gpu
    os.environ["OMP_NUM_THREADS"] = str(threads_for(slot))
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, slot.cores)
    keep_freed_memory()
    collect_less_often()
    with suppress(EOFError, BrokenPipeError, Interrupted):
        is_spent = False
        while not is_spent:
            problem, is_spent = _train(connection.recv())
            connection.send((problem, is_spent))


def threads_for(slot: Slot) -> int:
    """The slot's cores, or fewer if the user asks: on a busy machine, threads wait for one another."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(asked), len(slot.cores)) if asked.isdecimal() and int(asked) else len(slot.cores)


def _train(job: Any) -> tuple[str | None, bool]:
    """What went wrong, and whether the process must be replaced. After a CUDA error, every later call fails too."""
    try:
        job.log.parent.mkdir(exist_ok=True)
        with job.log.open("a") as log:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())
        from pad.train import train

        train(job.config)
    except Interrupted:
        raise
    except Exception as error:  # one run's failure must not end the others
        traceback.print_exc()
        is_known = isinstance(error, PadError)
        return str(error) if is_known else f"{type(error).__name__}: {error}", not is_known or bool(error.__cause__)
    finally:
        _free_the_gpu()
    return None, False


def _free_the_gpu() -> None:
    """A finished run's trainer, model and optimiser refer to one another, and other workers may share the card."""
    if os.environ["CUDA_VISIBLE_DEVICES"] and (torch := sys.modules.get("torch")):
        gc.collect()
        with suppress(RuntimeError):  # the run's own error is the one to report
            torch.cuda.empty_cache()


def _end_with_parent() -> None:
    """A killed sweep must not leave workers that hold its runs' locks."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)

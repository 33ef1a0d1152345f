"""Clocks, fresh processes and the lines that benchmarks print."""

import importlib
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

PAD = (sys.executable, "-m", "pad")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(*works: Callable[[], object], rounds: int = 5, warm_up: bool = True) -> list[float]:
    """Each one's median time. They take turns, so a busy moment of the machine hits them alike."""
    times = [[seconds(work) for work in works] for _ in range(rounds + warm_up)][warm_up:]
    return [median(own) for own in zip(*times, strict=True)]


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a fresh process, so that one side's allocator and thread settings do not help the other."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_lines(name: str, benchmark: str, folder: Path) -> None:
    module, function = benchmark.split(".")
    for line in getattr(importlib.import_module(f"scripts.bench.{module}"), function)(folder):
        print(f"{name:13} {line}", flush=True)


def command(*arguments: object) -> str:
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def versus(work: str, ours: float, peer: float, target: float | None, unit: str = "s") -> str:
    scale = {"s": 1, "ms": 1e3}[unit]
    verdict = f", target {target:g}x {'met' if peer / ours >= target else 'MISSED'}" if target else ""
    return f"{work}: {scale * ours:.3g} against {scale * peer:.3g} {unit}, {peer / ours:.2f}x{verdict}"


def at_most(work: str, value: float, limit: float, unit: str) -> str:
    return f"{work}: {value:.4g}{unit}, limit {limit:.4g}{unit} {'met' if value <= limit else 'MISSED'}"

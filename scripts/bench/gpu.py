"""The GPU tests and benchmarks in one command, which needs no network and writes one JSON file.

Each part runs in a process of its own, so one that fails or overruns is recorded and the others go on. This module
imports only the standard library, since `--wheels` may bring the rest.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
TIME_LIMIT = 465  # seconds for all parts, which leaves some of the eight minutes for cleaning up
_PARTS_MODULE = "scripts.bench.gpu_parts"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}

# Each part has a limit in seconds. Those of one stage run side by side, so a part that is timed has its own stage.
STAGES: list[dict[str, float]] = [
    {"host": 60, "tests": 200, "data": 120, "trace": 200, "compile": 200},
    {"eager": 70},
    {"stock": 90},
    {"compiled": 150},
    {"bare": 70},
    {"noise": 40},
    {"sweeps": 180},
]


class Target(NamedTuple):
    """For the ratio of two figures."""

    name: str
    numerator: str
    denominator: str
    at_least: float | None = None
    at_most: float | None = None


TARGETS = (
    Target("an eager epoch's speed, against the stock recipe", "stock.epoch", "eager.epoch", at_least=4),
    Target("a compiled epoch's speed, against the stock recipe", "stock.epoch", "compiled.epoch", at_least=4),
    Target("an eager step's time, over the bare model's", "eager.step", "bare.eager", at_most=1.1),
    Target("a compiled step's time, over the compiled bare model's", "compiled.step", "bare.compiled", at_most=1.1),
    Target("the noise mix's speed on 32 images, against kornia", "noise.32.kornia", "noise.32.ours", at_least=10),
    Target("the noise mix's speed on 256 images, against kornia", "noise.256.kornia", "noise.256.ours", at_least=10),
)


def main() -> None:
    names = [name for stage in STAGES for name in stage]
    parser = argparse.ArgumentParser(description="Run the GPU tests and benchmarks in under eight minutes.")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu.json"), help="the JSON file to write")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels, for the packages that this host lacks")
    parser.add_argument("--rehearse", action="store_true", help="run on a CPU, at tiny sizes")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names))
    options = parser.parse_args()
    if options.wheels and not list(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no wheels. Fill it with `pip download`.")
    if not options.output.parent.is_dir():
        parser.error(f"{options.output.parent} is no folder. Make it, or choose another --output.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        check = Check(Path(folder), options.rehearse, options.wheels)
        try:
            check.run(options.only)
        finally:
            report = check.report()
            options.output.write_text(json.dumps(report, indent=1) + "\n")
    print(*lines_of(report), f"All of it is in {options.output}.", sep="\n")
    sys.exit(0 if all(part["outcome"] == "finished" for part in report["parts"].values()) else 1)


def everything(folder: Path, is_rehearsal: bool = False) -> Iterator[str]:
    """For `make bench`, without the tests."""
    import torch

    if not (is_rehearsal or torch.cuda.is_available()):
        yield "unmeasured: there is no GPU"
        return
    check = Check(folder, is_rehearsal)
    check.run({name for stage in STAGES for name in stage} - {"tests"})
    yield from lines_of(check.report())


def logic_on_cpu(folder: Path) -> Iterator[str]:
    return everything(folder, is_rehearsal=True)


class Check:
    """Runs the parts in `folder`. Each appends what it finds to a file there, which outlasts its being stopped."""

    def __init__(self, folder: Path, is_rehearsal: bool, wheels: Path | None = None) -> None:
        self.folder, self.is_rehearsal, self.wheels = folder, is_rehearsal, wheels
        self.started = time.monotonic()
        self.parts: dict[str, dict[str, Any]] = {}
        self._running: set[subprocess.Popen[bytes]] = set()
        places = [str(ROOT), str(folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
        caches = {name: str(folder / name.lower()) for name in ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR")}
        self.environment = os.environ | _OFFLINE | caches | {"PYTHONPATH": os.pathsep.join(places)}

    def run(self, names: Collection[str]) -> None:
        if self.wheels:
            install = ["pip", "install", "--no-index", "--no-deps", "--no-compile", "--target", self.folder / "site"]
            self._run_part("wheels", [*install, *sorted(self.wheels.absolute().glob("*.whl"))], 60)
        for stage in STAGES:
            with ThreadPoolExecutor(len(stage)) as pool:
                jobs = [
                    pool.submit(self._run_part, name, [_PARTS_MODULE, name, self.folder, self.is_rehearsal], limit)
                    for name, limit in stage.items()
                    if name in names
                ]
                try:
                    for job in jobs:
                        job.result()
                finally:  # Ctrl-C does not reach them, since each has a session of its own
                    for process in list(self._running):
                        _stop(process)

    def report(self) -> dict[str, Any]:
        found: dict[str, dict[str, Any]] = {"host": {}, "tests": {}, "figures": {}}
        for file in sorted(self.folder.glob("*.jsonl")):
            for line in file.read_text().split("\n")[:-1]:  # the last is empty, or was cut off
                section, name, value = json.loads(line)
                found[section][name] = value
        about = {"rehearsal": self.is_rehearsal, "data": "simulated", "seconds": time.monotonic() - self.started}
        targets = [_judged(target, found["figures"], self.is_rehearsal) for target in TARGETS]
        return about | {"parts": self.parts, "targets": targets} | found

    def _run_part(self, name: str, module_and_arguments: Sequence[object], limit: float) -> None:
        started, log = time.monotonic(), self.folder / f"{name}.log"
        if (limit := min(limit, self.started + TIME_LIMIT - started)) <= 0:
            self.parts[name] = {"outcome": "not started", "seconds": 0, "output": "The time was up."}
            return
        command = [sys.executable, "-m", *map(str, module_and_arguments)]
        with log.open("w") as output:
            process = subprocess.Popen(
                command, cwd=ROOT, env=self.environment, stdout=output, stderr=output, start_new_session=True
            )
        self._running.add(process)
        try:
            outcome = "failed" if process.wait(limit) else "finished"
        except subprocess.TimeoutExpired:
            outcome = "overran"
        _stop(process)
        self._running.remove(process)
        self.parts[name] = {"outcome": outcome, "seconds": time.monotonic() - started}
        if outcome != "finished":
            self.parts[name]["output"] = log.read_text(errors="replace")[-3000:]
        print(f"{name} {outcome} after {self.parts[name]['seconds']:.0f} s", file=sys.stderr, flush=True)


def lines_of(report: dict[str, Any]) -> Iterator[str]:
    yield "A rehearsal on a CPU: its times mean nothing." if report["rehearsal"] else str(report["host"].get("gpu"))
    for name, figure in report["figures"].items():
        yield f"{name}: {figure['value']:.4g} {figure['unit']}"
    for target in report["targets"]:
        goal = f"at least {target['at_least']}" if target["at_least"] else f"at most {target['at_most']}"
        value = "unmeasured" if target["value"] is None else f"{target['value']:.2f}x"
        verdict = {True: " met", False: " MISSED", None: ""}[target["is_met"]]
        yield f"{target['name']}: {value}, target {goal}x{verdict}"
    if outcomes := [test["outcome"] for test in report["tests"].values()]:
        yield "tests: " + ", ".join(f"{outcomes.count(own)} {own}" for own in sorted(set(outcomes)))
    for name, part in report["parts"].items():
        if part["outcome"] != "finished":
            yield f"{name} {part['outcome']}: " + part["output"].strip().rpartition("\n")[2]


def _judged(target: Target, figures: dict[str, Any], is_rehearsal: bool) -> dict[str, Any]:
    value = is_met = None
    if target.numerator in figures and target.denominator in figures:
        value = figures[target.numerator]["value"] / figures[target.denominator]["value"]
        is_met = (target.at_least or value) <= value <= (target.at_most or value)
    return target._asdict() | {"value": value, "is_met": None if is_rehearsal else is_met}


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With the workers that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


if __name__ == "__main__":
    main()

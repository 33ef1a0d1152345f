"""What `scripts.bench.gpu` measures. It runs each part as `python -m scripts.bench.gpu_parts NAME FOLDER REHEARSAL`."""

import importlib.metadata
import importlib.util
import json
import platform
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

import pad
from pad.callbacks.compiling import CompiledForward
from pad.models import build_network
from pad.ops.devices import has_fast_bfloat16, pick_device
from pad.simulate import simulate
from pad.utils.hardware import usable_cores
from scripts.bench import step_trace
from scripts.bench.timing import in_turns, seconds

_BATCH = 32
_PACKAGES = ("torch", "triton", "lightning", "timm", "kornia", "albumentationsx", "numpy")
_TESTS = ("train/test_gpu", "callbacks/test_compiling")
_OTHER_TESTS = (
    "augment/test_noises",
    "train/test_training",
    "data/cache/test_cache",
)  # those of theirs that name a GPU


class Sizes(NamedTuple):
    accelerator: str
    backbone: str
    side: int
    frames: int  # for each of 10 people and 4 presentations
    steps: int  # in a round of the bare model
    sweep_runs: int


FULL = Sizes("cuda", "mobilenetv3_large_100", 224, frames=200, steps=50, sweep_runs=12)
REHEARSAL = Sizes("cpu", "test_efficientnet", 32, frames=6, steps=2, sweep_runs=1)


class Bench:
    """One part's sizes, the folder that all parts share, and the file that takes its findings."""

    def __init__(self, name: str, folder: Path, sizes: Sizes) -> None:
        self.file, self.folder, self.sizes = folder / f"{name}.jsonl", folder, sizes
        self.manifest = folder / "data" / "manifest.csv"
        self.device = pick_device(sizes.accelerator)

    def record(self, section: str, name: str, value: Any) -> None:
        with self.file.open("a") as file:
            print(json.dumps([section, name, value]), file=file)

    def figure(self, name: str, value: float, unit: str) -> None:
        self.record("figures", name, {"value": value, "unit": unit})

    def wait(self) -> None:
        torch.get_device_module(self.device).synchronize()


def host(bench: Bench) -> None:
    installed = {own.name.lower(): own.version for own in reversed(list(importlib.metadata.distributions()))}
    versions = {"python": platform.python_version(), "pad": pad.__version__, "cuda": torch.version.cuda}
    bench.record("host", "versions", versions | {name: installed.get(name) for name in _PACKAGES})
    bench.record("host", "sizes", bench.sizes._asdict())
    processor = Path("/proc/cpuinfo").read_text().partition("model name")[2] if sys.platform == "linux" else ""
    bench.record("host", "cpu", processor.partition("\n")[0].strip("\t: ") or platform.machine())
    bench.record("host", "cores", len(usable_cores()))
    if bench.device.type == "cuda":
        card = torch.cuda.get_device_properties(bench.device)
        bench.record("host", "gpu", card.name)
        bench.record("host", "gpu_memory_gib", card.total_memory / 2**30)
        bench.record("host", "cudnn", torch.backends.cudnn.version())


class TestOutcomes:
    """A plugin of pytest. A test is `unfinished` from its start until it has an outcome."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.bench.record("tests", nodeid, {"outcome": "unfinished"})

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            outcome = {"outcome": report.outcome, "seconds": report.duration, "output": report.longreprtext[-2000:]}
            self.bench.record("tests", report.nodeid, outcome)


def tests(bench: Bench) -> None:
    import pytest

    arguments = [f"tests/{name}.py" for name in _TESTS + _OTHER_TESTS]
    arguments += ["-k", " or ".join(["gpu", "cuda", *(Path(name).name for name in _TESTS)])]
    arguments += ["--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    if importlib.util.find_spec("xdist") and (workers := min(6, len(usable_cores()) // 2)) > 1:
        arguments += ["-n", str(workers)]
    sys.exit(pytest.main([*arguments, f"--basetemp={bench.folder / 'tests'}"], [TestOutcomes(bench)]))


def data(bench: Bench) -> None:
    simulate("nir", bench.manifest.parent, 10, bench.sizes.frames)


def trace(bench: Bench) -> None:
    manifest = step_trace.few_frames(bench.folder / "traced")
    for side in ("ours", "stock"):
        _record_trace(bench, side, manifest)


def compile_cold(bench: Bench) -> None:
    """It fills the compiler's cache while the tests run, so the later parts need not wait for it."""
    steps = _bare_steps(bench, CompiledForward())
    bench.figure("compile.cold", seconds(steps), "s, beside the tests")
    if bench.device.type == "cuda":
        _record_trace(bench, "compiled", step_trace.few_frames(bench.folder / "traced-compiled"))


def _record_trace(bench: Bench, side: str, manifest: Path) -> None:
    counts = step_trace.traced(side, manifest, bench.sizes.backbone, bench.sizes.side)
    bench.figure(f"trace.{side}.operations", counts.operations, "in a step")
    bench.figure(f"trace.{side}.waits", counts.waits, "in a step")


def ours(way: str, bench: Bench) -> None:
    """Four epochs of `nir_paper`, which does the stock recipe's work. An epoch is the median of the last three."""
    sizes = bench.sizes
    run = pad.fit(
        "nir_paper",
        *step_trace.settings_for(bench.manifest, sizes.backbone, sizes.side, bench.folder / way),
        f"trainer.accelerator={sizes.accelerator}",
        f"trainer.compile={way == 'compiled'}",
        f"trainer.callbacks=[{step_trace.__name__}.StepClock]",
        "trainer.max_epochs=4",
    )
    training = run.read("training")
    first, *later = training["history"]
    bench.figure(f"{way}.prepare", training["seconds"]["prepare"], "s")
    bench.figure(f"{way}.first_epoch", first["seconds"], "s")
    bench.figure(f"{way}.epoch", median(epoch["seconds"] for epoch in later), "s")
    bench.figure(f"{way}.step", 1e3 * median(step_trace.StepClock.steps[1:]), "ms")
    bench.figure(f"{way}.last_loss", later[-1]["train_loss"], "in training")


def stock(bench: Bench) -> None:
    """Its second epoch, at its best number of workers, on the split of our eager run."""
    from scripts.bench.stock import second_epoch

    cores, times = len(usable_cores()), []
    for workers in sorted({cores, cores // 2}, reverse=True):
        sizes = bench.sizes
        times.append(second_epoch(bench.manifest, bench.folder / "eager", workers, sizes.accelerator, sizes.side))
        bench.figure(f"stock.epoch.{workers}_workers", times[-1], "s")
        bench.figure("stock.epoch", min(times), "s")


def bare(bench: Bench) -> None:
    for way, forward in (("eager", torch.nn.Module.__call__), ("compiled", CompiledForward())):
        (taken,) = in_turns(_bare_steps(bench, forward), rounds=3)
        bench.figure(f"bare.{way}", 1e3 * taken / bench.sizes.steps, "ms")


def _bare_steps(bench: Bench, forward: Callable[..., Any]) -> Callable[[], None]:
    """Forward, backward and the optimiser on a resident batch, with no data, no noise and no Lightning."""
    sizes, device, torch.backends.cudnn.benchmark = bench.sizes, bench.device, True
    network = build_network(sizes.backbone, pretrained=False).to(device)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    images = torch.rand(_BATCH, 1, sizes.side, sizes.side, device=device)
    is_mixed = device.type == "cuda" and has_fast_bfloat16(device)

    def run() -> None:
        for _ in range(sizes.steps):
            optimizer.zero_grad()
            torch.compiler.cudagraph_mark_step_begin()
            with torch.autocast(device.type, torch.bfloat16, enabled=is_mixed):
                loss = forward(network, images).float().square().mean()
            loss.backward()
            optimizer.step()
        bench.wait()

    return run


def noise(bench: Bench) -> None:
    import kornia.augmentation as K

    from pad.augment import NoiseAugmentation
    from scripts.bench.noise import faces

    # kornia has no Poisson noise, and each of its transforms takes a whole batch: so a twelfth for each.
    lights = [K.RandomGaussianIllumination, K.RandomLinearIllumination, K.RandomLinearCornerIllumination]
    transforms = [
        K.RandomGaussianBlur(37, (3, 5), p=1),
        K.RandomGaussianNoise(std=0.14, p=1),
        K.RandomGaussianNoise(std=0.04, p=1),
        K.RandomSaltAndPepperNoise((0.003, 0.006), p=1),
        K.RandomGamma((3, 5), p=1),
        K.RandomGamma((0.15, 0.25), p=1),
        *(light(sign=sign, p=1) for light in lights for sign in (1.0, -1.0)),
    ]

    def with_kornia(images: torch.Tensor) -> None:
        torch.cat([own(part) for own, part in zip(transforms, images.tensor_split(len(transforms)), strict=True)])

    def finished(mix: Callable[[torch.Tensor], Any], images: torch.Tensor) -> None:
        mix(images)
        bench.wait()

    for count in (32, 256):
        images = torch.from_numpy(faces(count, bench.sizes.side))[:, None].div(255).to(bench.device)
        mixes = {"ours": NoiseAugmentation(), "kornia": with_kornia}
        times = in_turns(*(partial(finished, mix, images) for mix in mixes.values()), rounds=bench.sizes.steps)
        for side, taken in zip(mixes, times, strict=True):
            bench.figure(f"noise.{count}.{side}", 1e3 * taken, "ms")


def sweeps(bench: Bench) -> None:
    from scripts.bench import sweep

    settings, runs = sweep.short_run(bench.folder / "swept", bench.sizes.accelerator), bench.sizes.sweep_runs
    for count in (1, 4, 2):
        taken = sweep.timed_sweep(bench.folder / f"sweep-{count}", runs, *settings, f"sweep.runs_per_gpu={count}")
        bench.figure(f"sweep.{count}_per_gpu", 60 * runs / taken, "runs a minute")


PARTS: dict[str, Callable[[Bench], None]] = {
    **{part.__name__: part for part in (host, tests, data, trace, stock, bare, noise, sweeps)},
    **{way: partial(ours, way) for way in ("eager", "compiled")},
    "compile": compile_cold,
}

if __name__ == "__main__":
    part, folder, is_rehearsal = sys.argv[1:]
    PARTS[part](Bench(part, Path(folder), REHEARSAL if is_rehearsal == "True" else FULL))

"""A sweep of short runs against a shell loop over `pad train`."""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from pad.config.run import Run
from pad.simulate import simulate
from scripts.bench.timing import PAD, at_most, command, seconds, versus


def short_run(folder: Path, accelerator: str) -> list[str]:
    manifest = simulate("nir", folder / "data", 10, 2)
    small = [
        "model.backbone=mobilenetv3_small_100",
        "model.pretrained=false",
        "data.image_size=64",
        "trainer.max_epochs=2",
    ]
    return [f"data.manifest={manifest}", f"trainer.accelerator={accelerator}", *small]


def timed_sweep(folder: Path, runs: int, *settings: str) -> float:
    folder.mkdir()
    (folder / "short.yaml").write_text(f"base: nir_paper\nseeds: {list(range(runs))}\n")
    return seconds(lambda: command(*PAD, "sweep", folder / "short.yaml", f"run.dir={folder}", *settings))


def against_shell_loop(folder: Path) -> Iterator[str]:
    settings, runs = short_run(folder, "cpu"), 20
    ours = timed_sweep(folder / "sweep", runs, *settings)
    loop = [
        (*PAD, "train", "nir_paper", *settings, f"seed={seed}", f"run.dir={folder / str(seed)}", "run.report=false")
        for seed in range(runs)
    ]
    yield versus(f"{runs} short runs", ours, seconds(lambda: [command(*arguments) for arguments in loop]), 3)
    times = [Run(path.parent).read("training")["seconds"] for path in (folder / "sweep").glob("*/training.json")]
    yield at_most(
        "a run's time outside training and scoring", mean(own["prepare"] + own["record"] for own in times), 1, " s"
    )

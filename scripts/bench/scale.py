"""Start-up times, and memory as the data grows."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from scripts.bench.timing import PAD, at_most, command, in_turns, isolated

_SIDE = 32  # small crops keep this quick; larger ones only make the mapped cache larger


def startup(_: Path) -> Iterator[str]:
    torch, help_, error = in_turns(
        lambda: command(sys.executable, "-c", "import torch"),
        lambda: command(*PAD, "--help"),
        lambda: subprocess.run([*PAD, "train", "nir_paper", "data.bach_size=8"], capture_output=True, check=False),
        rounds=3,
    )
    yield at_most("pad --help, against a third of importing torch", help_, torch / 3, " s")
    yield at_most("a config error, against the same", error, torch / 3, " s")


def many_frames(folder: Path) -> Iterator[str]:
    rng, rows = np.random.default_rng(0), []
    for index in range(80_000):
        cv2.imwrite(str(folder / f"{index}.bmp"), rng.integers(256, size=(_SIDE, _SIDE), dtype=np.uint8))
        rows.append(f"{index}.bmp,p{index % 30},{'attack' if index // 30 % 2 else 'bona_fide'}\n")
    for count in (8_000, 80_000):
        (manifest := folder / f"{count}.csv").write_text("path,participant,label\n" + "".join(rows[:count]))
        settings = [
            f"data.manifest={manifest}",
            f"data.image_size={_SIDE}",
            "data.detector=none",
            "model.pretrained=false",
            "trainer.accelerator=cpu",
        ]
        short = [
            "model.backbone=mobilenetv3_small_050",
            "data.batch_size=256",
            "trainer.max_steps=10",
            f"run.dir={folder / str(count)}",
        ]
        start, peak = time.perf_counter(), _peak_megabytes([*PAD, "train", "nir_paper", *settings, *short])
        took = time.perf_counter() - start
        yield f"{count:,} frames cached, 10 steps, scoring and report: {took:.0f} s, {peak:.0f} MB unmapped at peak"
    waited = isolated(_until_first_step, [*settings, f"run.dir={folder / 'second'}"])
    yield at_most("a second run on 80,000 frames, from imports to its first step", waited, 2, " s")


def _peak_megabytes(arguments: list[str]) -> float:
    peak = 0
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):
                peak = max(
                    peak, int(re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])
                )
            time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"{arguments} failed")
    return peak / 1024


def _until_first_step(settings: list[str]) -> float:
    import pad.models.backbones  # noqa: F401
    from pad.config import load_config
    from pad.errors import Interrupted
    from pad.tasks import LivenessTask
    from pad.train import train

    def stop(*_: object) -> None:
        raise Interrupted(time.perf_counter())

    LivenessTask.training_step = stop
    start = time.perf_counter()
    try:
        train(load_config("nir_paper", settings))
    except Interrupted as first_step:
        return first_step.args[0] - start
    raise RuntimeError("training took no step")

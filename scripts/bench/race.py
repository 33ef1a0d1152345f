"""How soon `pad train nir` reaches the best validation error of the stock recipe."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch

from pad.config.run import Run
from pad.data.manifest.manifest import BOX_COLUMNS
from pad.models.detectors.yunet import YuNet
from pad.simulate import simulate
from scripts.bench import stock
from scripts.bench.timing import PAD, command, isolated, versus

_FOLDER = "PAD_NUAA"  # the variable that names the folder with ClientRaw and ImposterRaw; see docs/results.md
_SPLIT_SEEDS = (0, 1)
_SIZES = (224, 128)  # the recipe's own, and a faster one that makes more errors on the NIR crops


def simulated(folder: Path) -> Iterator[str]:
    yield from _races("simulated", simulate("nir", folder / "data"))


def nuaa(folder: Path) -> Iterator[str]:
    """Every twelfth frame. Both sides are given YuNet's boxes, since the stock recipe has no detector."""
    if _FOLDER not in os.environ:
        yield f"skipped: set {_FOLDER} to the folder of NUAA"
        return
    manifest, pattern = folder / "manifest.csv", "{label}/{participant}/*.jpg"
    command(*PAD, "index", os.environ[_FOLDER], "--pattern", pattern, "--bona-fide", "ClientRaw", "-o", manifest)
    rows = pd.read_csv(manifest, dtype=str).iloc[::12]
    rows[BOX_COLUMNS] = _boxes([folder / path for path in rows["path"]])
    rows.to_csv(manifest, index=False)
    yield from _races("NUAA", manifest)


def _races(name: str, manifest: Path) -> Iterator[str]:
    """Both sides start cold, and are judged by their EER on the same clean validation images."""
    for seed in _SPLIT_SEEDS:
        ours = {f"{size} px": _our_history(manifest, seed, size) for size in _SIZES}
        split = Run(_folder(manifest, seed, _SIZES[0])).table("split")
        rows, start = pd.read_csv(manifest, dtype={"participant": str}).merge(split), time.time()
        theirs = [(clock - start, eer) for clock, eer in isolated(stock.validation_history, rows, manifest.parent)]
        reached, goal = min(theirs, key=lambda point: point[1])
        for size, history in ours.items():
            work = f"{name}, split {seed}, ours at {size}, to an EER of {goal:.1%}"
            if times := [seconds for seconds, eer in history if eer <= goal]:
                yield versus(work, times[0], reached, 4)
            else:
                yield f"{work}: never, against {reached:.3g} s, target 4x MISSED"
        for side, history in (ours | {"stock": theirs}).items():
            yield f"  {side}: " + ", ".join(f"{eer:.1%} at {seconds:.0f} s" for seconds, eer in history)


def _folder(manifest: Path, seed: int, size: int) -> Path:
    return manifest.parent / f"split-{seed}-{size}"


def _our_history(manifest: Path, seed: int, size: int) -> list[tuple[float, float]]:
    folder = _folder(manifest, seed, size)
    log, start = folder.with_suffix(".json"), time.time()
    command(
        *PAD,
        "train",
        "nir",
        f"data.manifest={manifest}",
        f"data.cache_dir={folder}-cache",
        f"data.image_size={size}",
        f"run.dir={folder}",
        f"split.seed={seed}",
        "trainer.accelerator=cpu",
        f"trainer.callbacks=[{{class_path: scripts.bench.referee.CleanError, init_args: {{log: {log}}}}}]",
    )
    return [(clock - start, eer) for clock, eer in json.loads(log.read_text())]


def _boxes(files: list[Path]) -> np.ndarray:
    """A frame without a face is taken whole."""
    detector, boxes = YuNet(torch.device("cpu"), None), []
    for file in files:
        frame = cv2.imread(str(file), cv2.IMREAD_GRAYSCALE)
        whole, (box,) = np.array([0, 0, *frame.shape[::-1]]), detector([frame])
        boxes.append(whole if box is None else box[:4].clip(0, np.tile(whole[2:], 2)))
    return np.array(boxes).astype(int)

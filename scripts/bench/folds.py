"""From a cold folder of the real NIR crops to a cross-validated result, with `nir_foundation`."""

import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from pad.config.run import Run
from pad.datamodules import NIRDataModule
from scripts.bench import stock
from scripts.bench.timing import PAD, at_most, command, isolated, seconds, versus

_FOLDER = "PAD_NIR_CROPS"  # the variable that names the data set's `test_data`; see docs/results.md
_PATTERNS = ("*_{label}0328/*.png", "*/{day:8d}*", "*/{day}-*", "*/{day}_*")


def five_against_stock(folder: Path) -> Iterator[str]:
    if _FOLDER not in os.environ:
        yield f"skipped: set {_FOLDER} to the folder of the real NIR crops"
        return
    ours = seconds(partial(_from_cold, folder, "sweep", _sweep(folder, "folds: 5")))
    hter = pd.read_csv(folder / "sweep" / "table.csv")["test_hter_with_refusals"].item()
    folds = [_with_validation(folder, Run(file.parent)) for file in sorted(folder.glob("sweep/*/result.json"))]
    start = time.perf_counter()
    stock_hter = isolated(stock.pooled_hter, folds, folder)
    yield versus("the real NIR crops, from a cold folder to five folds' table", ours, time.perf_counter() - start, 5)
    yield at_most(f"pooled HTER, where the stock recipe has {stock_hter:.1%}", 100 * hter, 50 * stock_hter, "%")


def many_against_one(folder: Path) -> Iterator[str]:
    if _FOLDER not in os.environ:
        yield f"skipped: set {_FOLDER} to the folder of the real NIR crops"
        return
    one = seconds(partial(_from_cold, folder, "train", "nir_foundation", "split.folds=7"))
    many = seconds(partial(_from_cold, folder, "sweep", _sweep(folder, "folds: 7\nseeds: [0, 1, 2]")))
    yield at_most(
        f"the real NIR crops, 7 folds by 3 seeds in {many:.0f} s over one run in {one:.0f} s", many / one, 1.5, "x"
    )


def _sweep(folder: Path, axes: str) -> Path:
    (folder / "folds.yaml").write_text(f"base: nir_foundation\n{axes}\n")
    return folder / "folds.yaml"


def _from_cold(folder: Path, name: str, *arguments: object) -> None:
    """Index the folder and run one command on it, with a cache of its own."""
    manifest = folder / "manifest.csv"
    manifest.unlink(missing_ok=True)
    command(*PAD, "index", os.environ[_FOLDER], *(f"--pattern={own}" for own in _PATTERNS), "-o", manifest)
    places = f"data.manifest={manifest}", f"data.cache_dir={folder / f'{name}-cache'}", f"run.dir={folder / name}"
    command(*PAD, name, *arguments, *places, "data.detector=none", "split.by=day", "trainer.accelerator=cpu")


def _with_validation(folder: Path, run: Run) -> pd.DataFrame:
    """The run's fold, with a fifth of the days taken from its training split for the stock recipe's validation."""
    split = {"by": "day", "balance": True, "folds": 5, "fold": run.config.split.fold, "val": 0.2}
    data = NIRDataModule(folder / "manifest.csv", detector="none", image_size=32, split=split)
    data.setup()
    rows = pd.DataFrame({"path": data.manifest.names, "label": data.manifest.cells["label"], "split": data.splits})
    if set(rows.query("split == 'test'")["path"]) != set(run.scores("test")["test_label"]):
        raise RuntimeError("The two sides would be tested on different images.")
    return rows

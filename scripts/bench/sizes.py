"""The public functions at small, usual and tenfold sizes, and on awkward inputs."""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch

from pad.augment import NoiseAugmentation
from pad.cli import app
from pad.config import load_config
from pad.data.manifest.manifest import read_manifest
from pad.data.splits.splitter import split_rows
from pad.metrics import ACER
from pad.models import GradientBlockMaxHead, gradient_block_max
from pad.polarization import dolp, register
from pad.report.run import write_run_report
from pad.runs.results import assess
from pad.runs.scores import score_table
from pad.simulate import mwir, simulate
from pad.simulate.head import Person
from pad.train import train
from scripts.bench.timing import PAD, command, in_turns, seconds


def commands(folder: Path) -> Iterator[str]:
    """Every command and the Python entry points, imports included, at the size of the demo."""
    os.chdir(folder)
    data = "data.manifest=nir/manifest.csv data.image_size=112"
    thermal = "data.manifest=mwir/manifest.csv"
    waiver = "data.allow=[inverted_ranking]"  # after one epoch from random weights, the AUC is chance
    Path("folds.yaml").write_text("base: mwir_svm\nfolds: 3\n")
    lines = (
        "--help",
        "config nir",
        "simulate nir nir",
        "simulate mwir mwir",
        "simulate nir door --participants 2 --seed 1",
        "index nir --pattern {label}/{participant}/*.png --bona-fide bona_fide",
        "check nir/manifest.csv",
        f"preview nir {data}",
        f"train nir {data} model.pretrained=false trainer.max_epochs=1 run.dir=run {waiver}",
        f"train mwir_svm {thermal}",
        f"difference mwir {thermal}",
        f"sweep folds.yaml {thermal} run.dir=folds",
        "finalize folds -o final",
        f"calibrate run data.manifest=door/manifest.csv -o calibrated {waiver}",
        "evaluate run",
        "metrics run/scores-val.csv run/scores-test.csv",
        "compare run run",
        "report run",
        "report run --gallery",
        "report folds",
        "predict run nir/manifest.csv",
        "export run",
        "export run -o fixed.onnx --size 160",
        "predict model.onnx nir/manifest.csv",
    )
    if untimed := {own.callback.__name__ for own in app.registered_commands} - {line.split()[0] for line in lines}:
        raise RuntimeError(f"No line times {', '.join(untimed)}.")
    for line in lines:
        words = line.split()
        name = " ".join([*words[:2], *(word for word in words[2:] if word in ("--gallery", "--size", "door"))])
        yield f"pad {name}: {seconds(partial(command, *PAD, *words)):.1f} s"
    for call in (
        "fit('mwir_svm', 'data.manifest=mwir/manifest.csv', 'run.dir=fitted')",
        "load('run')",
        "load('model.onnx')",
    ):
        time = seconds(partial(command, sys.executable, "-c", f"import pad; pad.{call}"))
        yield f"pad.{call.partition(',')[0].rstrip(')')}), in a new Python: {time:.1f} s"


def three_sizes(folder: Path) -> Iterator[str]:
    manifest = simulate("nir", folder / "data", 10, 1)
    quick = ["model.pretrained=false", "data.image_size=32", "trainer.max_steps=1", "wandb.mode=disabled"]
    run = train(load_config("nir_paper", [f"data.manifest={manifest}", f"run.dir={folder / 'run'}", *quick]))
    rng, template = np.random.default_rng(0), pd.read_csv(manifest)
    for count, people in ((1_440, 30), (80_000, 30), (800_000, 300)):
        rows = template.sample(count, replace=True, random_state=0, ignore_index=True)
        rows.assign(path=rows.index.astype(str), participant=rng.integers(people, size=count)).to_csv(manifest)
        read = read_manifest(manifest)
        split = partial(split_rows, read, run.config.split, np.ones(count, bool))
        samples = read.cells.assign(split=split())
        scores = score_table(samples, read.names, rng.normal(3.0 * read.is_bona_fide), np.full(len(read), ""))
        tables = {block: scores[samples["split"] == block.partition("_")[0]] for block in ("val", "test", "test_noisy")}
        for block, table in tables.items():
            run.write_scores(block, table)
        run.write_table("samples", samples)
        works = {
            "manifest": partial(read_manifest, manifest),
            "split": split,
            "rates": partial(assess, tables, "eer"),
            "report": partial(write_run_report, run),
        }
        yield f"{count:,} rows: " + ", ".join(f"{name} {seconds(work):.2f} s" for name, work in works.items())
    yield from _tensors(rng)


def _tensors(rng: np.random.Generator) -> Iterator[str]:
    functions: dict[str, tuple[Callable[[torch.Tensor], object], int]] = {
        "noise, grey": (NoiseAugmentation(), 1),
        "noise, colour": (NoiseAugmentation(), 3),
        "dolp": (dolp, 4),
        "gradient_block_max": (gradient_block_max, 1),
        "GradientBlockMaxHead": (GradientBlockMaxHead(), 1),
    }
    for name, (function, channels) in functions.items():
        times = [
            in_turns(partial(function, torch.rand(size, channels, 199, 227)), rounds=11 if size < 512 else 3)[0] / size
            for size in (1, 32, 512)
        ]
        yield f"{name} at 199 x 227, ms an image in batches of 1, 32 and 512: {_listed(times)}"
    scores = [torch.randn(count) for count in (1_440, 80_000, 800_000)]
    times = in_turns(*(partial(ACER(), own, own > 1) for own in scores))
    yield f"ACER on 1,440, 80,000 and 800,000 scores, ms: {_listed(times)}"
    frames = mwir.render(Person.draw(rng), "bona_fide", 0, rng)[0]
    sizes = [np.stack([cv2.resize(frame, None, fx=zoom, fy=zoom) for frame in frames]) for zoom in (1, 2, 8)]
    times = in_turns(*(partial(register, torch.from_numpy(capture)) for capture in sizes), rounds=3)
    yield f"register 16-bit frames of 0.08, 0.33 and 5.2 megapixels, ms: {_listed(times)}"


def _listed(times: list[float]) -> str:
    return ", ".join(f"{1000 * time:.3g}" for time in times)

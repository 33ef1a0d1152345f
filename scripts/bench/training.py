"""An epoch of `pad train nir_paper` against the stock recipe."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import cv2
import pandas as pd
import torch

from pad.config import load_config
from pad.config.run import Run
from pad.data.manifest.manifest import BOX_COLUMNS
from pad.simulate import simulate
from pad.train.build import build_data, build_task
from pad.utils.hardware import keep_freed_memory
from scripts.bench import stock
from scripts.bench.timing import PAD, at_most, command, in_turns, isolated, versus


def cpu_epoch(folder: Path) -> Iterator[str]:
    manifest = simulate("nir", folder / "data", 10, 8)
    yield from _epoch(manifest, workers=(0, 1, 2))
    yield from _step_shares(manifest)


def cpu_epoch_large_frames(folder: Path) -> Iterator[str]:
    """The paper's frames have 5 megapixels."""
    manifest, zoom = simulate("nir", folder / "data", 10, 8), 8
    rows = pd.read_csv(manifest)
    for file in map(str, manifest.parent / rows["path"]):
        cv2.imwrite(file, cv2.resize(cv2.imread(file, cv2.IMREAD_GRAYSCALE), None, fx=zoom, fy=zoom))
    rows[BOX_COLUMNS] *= zoom
    rows.to_csv(manifest, index=False)
    yield from _epoch(manifest, workers=(0, 2))


def _settings(manifest: Path) -> list[str]:
    return [
        f"data.manifest={manifest}",
        f"data.image_size={stock.SIZE}",
        "trainer.accelerator=cpu",
        "model.pretrained=false",
    ]


def _epoch(manifest: Path, workers: Sequence[int]) -> Iterator[str]:
    """Ours is the median of three epochs after the first; the stock recipe gets its best second epoch."""
    run = Run(manifest.parent / "run")
    command(
        *PAD,
        "train",
        "nir_paper",
        *_settings(manifest),
        f"run.dir={run.folder}",
        "trainer.max_epochs=4",
        "run.report=false",
    )
    training = run.read("training")
    first, *later = training["history"]
    times = {count: isolated(stock.second_epoch, manifest, run.folder, count, "cpu", stock.SIZE) for count in workers}
    best, ours = min(times, key=times.__getitem__), median(record["seconds"] for record in later)
    yield versus(f"{first['step']} steps and validation, stock at {best} workers", ours, times[best], 2.5)
    yield f"before that, once: {training['seconds']['prepare']:.1f} s to build the cache and the model"


def _step_shares(manifest: Path) -> Iterator[str]:
    data, bare, whole = isolated(_parts_of_a_step, _settings(manifest))
    yield at_most("data and noise, as a share of a step", 100 * data / (data + bare), 5, "%")
    yield at_most("a step with its data, over the bare model's on a resident batch", 100 * (whole / bare - 1), 10, "%")


def _parts_of_a_step(settings: list[str]) -> list[float]:
    keep_freed_memory()
    config, device = load_config("nir_paper", settings), torch.device("cpu")
    data = build_data(config)
    network = build_task(config, data.modality).network
    data.setup()
    requests = list(data.train_dataloader().list_requests(0, 0))[:2]
    optimizer, resident = torch.optim.AdamW(network.parameters(), fused=True), data.batch(requests[0], device)

    def run(with_data: bool, with_model: bool) -> None:
        for request in requests:
            batch = data.batch(request, device) if with_data else resident
            if with_model:
                optimizer.zero_grad()
                network(batch.images).square().mean().backward()
                optimizer.step()

    return in_turns(lambda: run(True, False), lambda: run(False, True), lambda: run(True, True), rounds=3)

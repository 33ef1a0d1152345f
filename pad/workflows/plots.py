"""Figures of a config's data, which need no trained model."""

from math import isqrt
from pathlib import Path
from typing import cast

import numpy as np
import torch
from matplotlib.figure import Figure

from pad.config import Config
from pad.config.data import manifest_of, modality_of
from pad.data.manifest.manifest import Manifest
from pad.datamodules import CaptureDataModule, Treatment
from pad.errors import PadError
from pad.modalities.base import Tile
from pad.models.blocks import GREY_LEVELS, gradient_block_max, scaled, squared_gradient
from pad.report.differences import d_figure, d_statistic, d_table
from pad.report.render.figures import save
from pad.report.render.text_table import show
from pad.train.build import build_data

_CANDIDATES = 8  # of each kind; only these are read, so a large data set previews at once
_MOST_KINDS = 4

Blocks = tuple[int, int | None, float, float, float]  # their size and stride, T, c1 and c2


def preview(data: CaptureDataModule, blocks: Blocks) -> Figure:
    """The modality's steps, if it has any to show, and otherwise its noises and the user's own."""
    usable = np.flatnonzero(data.crops.acquired)
    data.modality.fit_levels(data.levels, data.crops, usable)
    kinds = data.manifest.cells["attack_type"].to_numpy()
    rows = usable[np.unique(kinds[usable], return_index=True)[1]][:_MOST_KINDS]
    names = [kind or "bona fide" for kind in kinds[rows]]
    if steps := data.modality.steps(data.crops, rows, usable):
        return _sheet(names, steps + _block_tiles(data, rows, blocks), per_line=8)
    if data.modality.stream_count == 1:
        return _sheet(names, _noise_tiles(data, rows), per_line=7)
    figure = _sheet(names, _noise_tiles(data, rows), per_line=5)
    figure.suptitle(f"From left to right: {data.modality.frames}", parse_math=False)
    return figure


def few_of_each_kind(manifest: Manifest) -> Manifest:
    shuffled = manifest.cells.reset_index(drop=True).sample(frac=1, random_state=0)
    rows = np.sort(shuffled.groupby("attack_type").head(_CANDIDATES).index)
    return manifest.take(rows)


def _noise_tiles(data: CaptureDataModule, rows: np.ndarray) -> list[Tile]:
    training, named = data.treatment("train"), dict(data.modality.noises)
    own = [(type(noise).__name__, noise) for noise in training.noises if noise not in named.values()]
    treatments = [("clean", Treatment())]
    treatments += [(name, Treatment("noise", (noise,), training.severity)) for name, noise in (*named.items(), *own)]
    treatments += [("transforms", Treatment(transforms=training.transforms))] if training.transforms else []
    tiles = []
    for slot, (name, treatment) in enumerate(treatments):
        requests = [request._replace(keys=request.keys + np.uint64(slot)) for request in data.requests(rows, treatment)]
        images = torch.cat([data.batch(request, torch.device("cpu")).images for request in requests])
        tiles.append((name, data.modality.shown(images), {"cmap": "gray", "vmin": 0, "vmax": 1}))
    return tiles


def _block_tiles(data: CaptureDataModule, rows: np.ndarray, blocks: Blocks) -> list[Tile]:
    grey = data.levels(data.crops.read(rows).float())[:, :1] * GREY_LEVELS
    gradient, features = scaled(squared_gradient(grey).sqrt(), *blocks[2:]), gradient_block_max(grey, *blocks)
    heat = {"cmap": "magma", "vmin": 0, "vmax": float(features.max())}
    block_map = features.view(len(rows), isqrt(features.shape[1]), -1)
    return [("scaled gradient", gradient[:, 0], heat), ("block map", block_map, heat)]


def _sheet(names: list[str], tiles: list[Tile], per_line: int) -> Figure:
    """Each tile is a column with one image for each name; the columns wrap after `per_line`."""
    lines = -(-len(tiles) // per_line)
    height, width = tiles[0][1].shape[1:3]
    figure = Figure((1.5 * per_line * width / height, 1.55 * lines * len(names) + 0.3), layout="constrained")
    grid = cast(np.ndarray, figure.subplots(lines * len(names), per_line, squeeze=False))
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    for index, (title, images, colours) in enumerate(tiles):
        line, column = divmod(index, per_line)
        for row, (name, image) in enumerate(zip(names, images, strict=True)):
            axes = grid[line * len(names) + row, column]
            axes.imshow(image.numpy(), **colours)
            axes.set_title("" if row else title, fontsize=10)
            axes.set_ylabel("" if column else name, parse_math=False)
    return figure


def write_preview(config: Config, output: Path) -> None:
    manifest, model = manifest_of(config, modality_of(config)), config.model
    blocks = model.block_size, model.block_stride, model.gradient_threshold, model.c1, model.c2
    save(preview(build_data(config, few_of_each_kind(manifest)), blocks), output)


def report_differences(config: Config, by: str | None, output: Path) -> None:
    """Plot the MWIR paper's D in `output` and print its table, for each value of the manifest column `by`."""
    if not modality_of(config).has_polarizer:
        raise PadError("D compares polarization with conventional images. Use the mwir recipe.")
    data = build_data(config)
    variances = data.modality.describe_samples(data.crops, data.crops.acquired.nonzero()[0])
    d = d_statistic(data.manifest.cells.join(variances.set_axis(data.manifest.cells.index)), by)
    if d.empty:
        raise PadError(f"{data.manifest.path}: D needs people with both real and masked captures in one group.")
    save(d_figure(d), output)
    show([d_table(d)])

"""What a run writes down about its data and its model, beside the scores."""

from collections.abc import Iterator
from math import isqrt
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning import Trainer

from pad.augment import Draws
from pad.checkpoints.io import versions
from pad.checkpoints.model import TrainedModel
from pad.config import Config
from pad.config.run import Run
from pad.data.checks.input_warnings import data_caveats, input_of, missed_faces
from pad.data.splits.groups import domains_of, held_out_domain, kept_apart
from pad.data.splits.instruments import describe_instruments
from pad.data.splits.splitter import UNUSED
from pad.datamodules import CaptureDataModule, Treatment
from pad.datamodules.framing import needs_framing
from pad.errors import listing
from pad.labels import ATTACK, BONA_FIDE, SPLITS
from pad.models.blocks import BlockNetwork, BlockSVM
from pad.runs.results import rates_at
from pad.runs.scores import trials_of
from pad.train.shortcuts import audit

_MAP_CAPTURES = 256


def who_is_where(data: CaptureDataModule) -> pd.DataFrame:
    pairs = data.manifest.cells[["participant"]].assign(split=data.splits)[data.splits != UNUSED]
    return pairs.drop_duplicates().sort_values(["participant", "split"])


def split_counts(data: CaptureDataModule) -> dict[str, dict[str, int]]:
    counts = {}
    for split in SPLITS:
        member = data.splits == split
        usable = member & data.crops.acquired
        counts[split] = {
            "participants": int(data.manifest.cells["participant"][member].nunique()),
            BONA_FIDE: int((usable & data.manifest.is_bona_fide).sum()),
            ATTACK: int((usable & ~data.manifest.is_bona_fide).sum()),
            "failures": int((member & ~usable).sum()),
        }
    return counts


def split_summary(data: CaptureDataModule) -> str:
    unit = "people" if data.manifest.has_id.all() else "groups"
    return ", ".join(
        f"{split} {own[BONA_FIDE] + own[ATTACK]:,} samples of {own['participants']} {unit}"
        for split, own in split_counts(data).items()
        if own["participants"]
    )


def domain_summary(data: CaptureDataModule) -> str:
    split, names = data.split, domains_of(data.listed, str(data.split.domain))[1]
    return (
        f"This run tests {split.domain} '{names[split.fold]}'. split.fold=0 to {len(names) - 1} chooses among "
        f"{listing(names)}, and a sweep tests them all."
    )


def environment(trainer: Trainer) -> dict[str, Any]:
    """What the run is computed with, and what `auto` chose. It names no machine."""
    device = trainer.strategy.root_device
    return {
        "versions": versions(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "ranks": trainer.world_size,
        "threads": torch.get_num_threads(),
        "precision": trainer.precision,
    }


def write_files(run: Run, data: CaptureDataModule, scores: dict[str, pd.DataFrame], parent: Run | None) -> None:
    """`samples.csv` and `audit.csv` serve reports without the data; `seen.csv` keeps people out of later tests."""
    for block, table in scores.items():
        run.write_scores(block, table)
    described = data.modality.describe_samples(data.crops, data.rows("train" if "train" in data.splits else "val"))
    samples = data.manifest.cells.assign(split=data.splits, **{name: own.to_numpy() for name, own in described.items()})
    run.write_table("samples", samples)
    if "test" in scores:
        run.write_table("audit", audit(data))
    seen = [data.identities.assign(split=data.splits)[np.isin(data.splits, SPLITS[:2])]]
    if parent:
        seen.append(parent.seen())
    run.write_table("seen", pd.concat(seen).drop_duplicates())


def run_facts(
    model: TrainedModel, data: CaptureDataModule, noisy: pd.DataFrame | None, config: Config
) -> dict[str, Any]:
    facts: dict[str, Any] = {"splits": split_counts(data), "caveats": list(dict.fromkeys(_caveats(model, data)))}
    facts["input"] = input_of(data.modality, data.crops.depth)
    facts["probability"] = model.probability and model.probability._asdict()
    facts["left_out"] = len(data.manifest.left_out)
    if not data.manifest.has_id.all():
        facts["unit"] = "groups"
    if domain := data.split.domain:
        facts["domain"] = domains_of(data.listed, domain)[1][data.split.fold]
    if config.trainer.fast_dev_run:
        facts["caveats"].append("trainer.fast_dev_run was set, so this model has hardly been trained.")
    if noisy is not None:
        facts["by_noise"] = list(_by_noise(data, noisy, model.threshold))
    network = model.scorer.network
    if isinstance(network, BlockNetwork):
        facts["learned"] = network.head.values()
    if isinstance(network, BlockNetwork | BlockSVM) and "train" in data.splits:
        facts["block_maps"] = _mean_block_maps(network, data, model.scorer.threshold.device)
    return facts


def _caveats(model: TrainedModel, data: CaptureDataModule) -> Iterator[str]:
    cells, options, guard = data.manifest.cells, data.split, model.scorer.guard
    if "simulated" in cells:
        yield "The data is simulated. These figures say nothing about real cameras and reproduce no paper."
    if guard is None:
        yield "This run was begun by an earlier release, so its model refuses nothing. Train it again in a new run.dir."
    elif guard.likeness.has_layout_alone and data.modality.is_like_photographs:
        yield "With no pretrained network, this model gives a score to many photographs that show no face."
    if (
        model.cropping.framing is None
        and "train" in data.splits
        and needs_framing(data.crops, data.rows("train"), data.modality)
    ):
        yield (
            "The framing of the training crops is unknown, since YuNet's weights are missing or it finds too few faces "
            f"in them. Whole frames are cut with data.margin={model.cropping.margin:g}, so that must suit them."
        )
    yield from data.caveats
    yield from data_caveats(data.manifest, data.crops.records, data.modality)
    yield from missed_faces(data.crops.records)
    if data.split_rules.groups_copies:
        yield from kept_apart(data.manifest, options, data.allowed)
    yield from held_out_domain(data.manifest, options, data.splits)
    if shared := who_is_where(data)["participant"].duplicated().sum():
        yield f"Splits overlap: participants recur in another split {shared} times, so the rates are optimistic."
    yield from describe_instruments(data.manifest, data.splits, options)
    if options.hold_out_attack:
        yield f"Attack type '{options.hold_out_attack}' was held out of training and validation."


def _by_noise(data: CaptureDataModule, noisy: pd.DataFrame, threshold: float) -> Iterator[dict[str, Any]]:
    """The noisy test by the noise that each sample drew, which costs no further scoring."""
    draws, trials = Draws.from_keys(data.evaluation_keys(np.flatnonzero(data.splits == "test"))), trials_of(noisy)
    for name, samples in data.modality.noises_drawn(draws).items():
        yield {"noise": name, "severity": 1.0} | rates_at(trials.select(samples), threshold)


@torch.no_grad()
def _mean_block_maps(network: BlockNetwork | BlockSVM, data: CaptureDataModule, device: torch.device) -> dict[str, Any]:
    """Over training captures of each class. A mean of so few blocks shows nobody's face."""
    rows, maps = data.rows("train"), {}
    for label, member in ((BONA_FIDE, data.manifest.is_bona_fide), (ATTACK, ~data.manifest.is_bona_fide)):
        requests = data.requests(rows[member[rows]][:_MAP_CAPTURES], Treatment())
        mean = torch.cat([network.features(data.batch(part, device).images[:, :1]) for part in requests]).mean(0)
        maps[label] = mean.view(isqrt(len(mean)), -1).double().round(decimals=1).tolist()
    return maps

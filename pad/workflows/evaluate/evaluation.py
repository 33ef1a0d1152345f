"""Evaluating a finished run or a checkpoint: under each noise by severity, or on another data set."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from pad.checkpoints.model import TrainedModel
from pad.config import Config, settings_of
from pad.config.loading import read_overrides
from pad.config.run import Run, data_digest
from pad.data.manifest.manifest import Manifest
from pad.data.manifest.tables import column_or_empty
from pad.datamodules import CaptureDataModule
from pad.errors import PadError
from pad.labels import FRAME_COUNTS
from pad.runs.results import block_of, breakdown, by_video, find_block_problems, grouping_columns, refusal_notes
from pad.runs.scores import trials_of
from pad.tracking.runs import finish_on_exit, log_table
from pad.train.scoring import Scoring, flat_rates, robustness
from pad.train.tracking import start_logger
from pad.utils.files import FORMAT
from pad.workflows.evaluate.checkpoint_run import CheckpointRun, open_trained_run
from pad.workflows.evaluate.inputs import (
    CHANGE_SCORES,
    MAY_CHANGE,
    config_for,
    data_for,
    vet_images,
    vet_people,
    vet_rows,
)


def evaluate(
    folder: Path, overrides: Iterable[str] = (), by: Sequence[str] = (), trust_code: bool = False
) -> tuple[Path, dict[str, Any]]:
    """Evaluate at the stored threshold. Returns where `evaluation.json` was written, and what it holds."""
    run, changes = open_trained_run(folder), read_overrides(overrides)
    config, model = config_for(run, changes), TrainedModel.load(run.model, trust_code)
    data = data_for(model, config, changes)
    digest = data_digest(data.captures, run.config.split)
    if digest == run.identity.data:
        if not run.result["test"]:
            raise PadError(
                f"{run.folder} has learned from all of its data, so none is left to test on. Give data.manifest=FILE "
                "with only new people in it."
            )
        is_test = _own_test_rows(run, data)
        caveats = run.result["caveats"]
    elif isinstance(run, CheckpointRun) and (mask := run.find_test_rows(data.crops.records["image"])) is not None:
        is_test, caveats = mask, vet_images(data, model, changes, mask)
        caveats += vet_people(data, run.seen(), is_test, "trained or validated")
    elif "data.manifest" in changes:
        is_test, caveats = _new_test_rows(run, model, data, changes)
    else:
        raise PadError(
            f"{config.data.manifest} or its images have changed since {run.folder} was trained. Restore them, "
            "or give data.manifest=FILE with only new people in it."
        )
    data.splits = np.where(is_test, "test", "")
    output = _output_for(run, config, digest)

    scoring, threshold = Scoring.from_model(model, data, config.trainer.accelerator), model.threshold
    scores = {block: scoring.table(block) for block in ("test", "test_noisy")}
    cells = data.manifest.cells[np.asarray(is_test)]
    blocks = {block: block_of(trials_of(table), threshold) for block, table in scores.items()}
    evaluation: dict[str, Any] = blocks | {
        "threshold": threshold,
        "breakdown": {
            column: breakdown(scores["test"], cells, column, threshold) for column in by or grouping_columns(cells)
        },
        **robustness(scoring, scores["test"], config.eval.severities),
        "settings": {key: value for key, value in settings_of(config).items() if key in MAY_CHANGE},
        "notes": [*map(str, find_block_problems({"test": blocks["test"]})), *refusal_notes(scores), *caveats],
        **by_video(scores, threshold),
    }
    if not data.manifest.has_id.all():
        evaluation["unit"] = "groups"
    data.release()
    if output is not run:
        for block, table in scores.items():
            output.write_scores(block, table)
    output.write("evaluation", _with_earlier(evaluation, output.read_if_there("evaluation")))
    if output is run:
        with finish_on_exit(start_logger(replace(run.config, wandb=config.wandb), run).run) as wandb_run:
            log_table(wandb_run, "robustness", flat_rates(evaluation["robustness"]))
    return output.folder, evaluation


def _own_test_rows(run: Run, data: CaptureDataModule) -> np.ndarray:
    """Other settings can choose other frames, and those of a tested video are tested."""
    samples, manifest = run.table("samples"), data.manifest
    tested = samples[samples["split"] == "test"]
    is_test = manifest.names.isin(tested[manifest.name_column])
    if "video" in manifest.cells and "video" not in samples:  # the run took a TIFF stack for one image
        is_test |= manifest.cells["video"].isin(tested[manifest.name_column])
    elif FRAME_COUNTS[0] in samples or FRAME_COUNTS[0] in manifest.cells:
        others = samples[samples["split"] != "test"]
        key = ["video", "label", *(["participant"] if manifest.has_id.all() else [])]
        own, inside, outside = (pd.MultiIndex.from_frame(table[key]) for table in (manifest.cells, tested, others))
        is_test |= own.isin(inside) & ~own.isin(outside) & (manifest.cells["video"] != "")
    return np.asarray(is_test)


def _output_for(run: Run, config: Config, digest: str) -> Run:
    """The run itself, or a folder of its own for each data set and each way of scoring it."""
    then, now = ([settings_of(own)[key] for key in CHANGE_SCORES] for own in (run.config, config))
    if digest == run.identity.data and now == then:
        return run
    first_manifest = Path(np.ravel(config.require_manifest())[0])
    name = re.sub(r"\W+", "-", config.data.name or first_manifest.absolute().parent.name)[:80]
    return Run(run.folder / "evaluations" / f"{name}-{xxhash.xxh3_64_hexdigest(repr([digest, now]).encode())[:10]}")


def _with_earlier(evaluation: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """Keep the severities and breakdowns that an earlier evaluation of the same scores had."""
    now = evaluation["settings"]
    if any(earlier.get("settings", now).get(key, now[key]) != now[key] for key in CHANGE_SCORES):
        return evaluation | {"replaced": earlier}
    records = {
        (own["noise"], own["severity"]): own for own in [*earlier.get("robustness", ()), *evaluation["robustness"]]
    }
    noises = [noise for noise, _ in records]
    return (
        earlier
        | evaluation
        | {
            "format": FORMAT,
            "robustness": [records[key] for key in sorted(records, key=lambda key: (noises.index(key[0]), key[1]))],
            "breakdown": earlier.get("breakdown", {}) | evaluation["breakdown"],
        }
    )


def _new_test_rows(
    run: Run, model: TrainedModel, data: CaptureDataModule, changes: dict[str, Any]
) -> tuple[np.ndarray, list[str]]:
    """The rows of another manifest to test (all, or those that its `split` column names), and the caveats."""
    caveats, is_listed = vet_rows(data, model, changes), _is_to_test(data.listed)
    if not is_listed.any():
        raise PadError(
            f"{data.listed.path}: the 'split' column has no test rows. Add some, or drop the column. To choose a new "
            "threshold on these rows, use `pad calibrate`."
        )
    if not is_listed.all():
        caveats.append(
            f"{(~is_listed).sum():,} rows whose split is train or val were not used, and the threshold is the stored "
            "one. `pad calibrate` chooses a new threshold on them."
        )
    is_test = _is_to_test(data.manifest)  # which is slow, since it fills the cache
    caveats += vet_images(data, model, changes, is_test)
    return is_test, caveats + vet_people(data, run.seen(), is_test, "trained or validated")


def _is_to_test(manifest: Manifest) -> np.ndarray:
    """An empty cell is from one of several manifests that has no such column."""
    return column_or_empty(manifest.cells, "split").isin(("test", "")).to_numpy()

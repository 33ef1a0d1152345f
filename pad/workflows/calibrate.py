"""A new run with the threshold for another camera, from a few of its frames."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from pad.checkpoints.model import TrainedModel, read_checkpoint
from pad.checkpoints.parts import describe
from pad.config import Config
from pad.config.loading import read_overrides, with_absolute_paths
from pad.config.run import Run, data_digest, run_id
from pad.data.cache.fingerprints import file_digest
from pad.data.checks.validation import CheckFailure, find_inverted_ranking, settle
from pad.data.manifest.tables import column_or_empty
from pad.data.splits.groups import overlap, units_of
from pad.data.splits.splitter import UNUSED, inner_folds
from pad.datamodules import CaptureDataModule, Treatment
from pad.errors import PadError, listing
from pad.rates import MIN_PARTICIPANTS, Trials, choose_threshold
from pad.rates.one_class import bona_fide_threshold, find_low_outliers
from pad.rates.thresholds import Criterion
from pad.runs.directory import RunIdentity, sole_use
from pad.runs.results import assess
from pad.runs.scores import trials_of
from pad.tasks import LinearProbeTask
from pad.train import metadata
from pad.train.run import finish
from pad.train.scoring import Scoring, table_of
from pad.workflows.evaluate.checkpoint_run import open_trained_run
from pad.workflows.evaluate.inputs import (
    MAY_CHANGE,
    config_for,
    data_for,
    vet_images,
    vet_people,
    vet_rows,
)

_MAY_CHANGE = (*MAY_CHANGE, "eval.criterion", "split.allow_overlap")
_FEWEST_FRAMES = 3  # of a class; fewer say nothing of its spread
_FEWEST_TO_ADAPT = 5
_LOWER = "lower_threshold"


class _Calibration(NamedTuple):
    scores: pd.DataFrame  # that gave the threshold
    criterion: str
    held_out: str = ""  # `people` or `frames`, if the head was adapted
    outliers: tuple[str, ...] = ()  # the real frames that were left out
    denied_threshold: float | None = None  # the lower one that the frames alone would give


def calibrate(folder: Path, output: Path, overrides: Iterable[str], adapt: bool, trust_code: bool) -> Run:
    """All rows of `data.manifest` calibrate, except those whose `split` is `test`, which are then tested."""
    parent, run, changes = open_trained_run(folder), Run(output.absolute()), read_overrides(overrides)
    if "data.manifest" not in changes:
        raise PadError("No frames are given. Add data.manifest=FILE.csv, with a few frames from the new camera.")
    config, model = _config_of(parent, changes, run), TrainedModel.load(parent.model, trust_code)
    data = data_for(model, config, changes)
    data.split = replace(data.split, allow_overlap=config.split.allow_overlap)
    start = f"{file_digest(parent.model)}{'' if adapt else ' as it is'}"
    origin = data_digest(data.captures, config.split), start + (" lowered" if _LOWER in data.allowed else "")
    identity = RunIdentity(run_id(config, *origin, parent.identity.code), *origin, parent.identity.code)
    run.check_is_for(config, identity)
    if run.is_finished:
        return run

    _split(data, parent, model, changes)
    scoring, before = Scoring.from_model(model, data, config.trainer.accelerator), model.threshold
    chosen = _choose(scoring, model, parent, config.eval.criterion, "eval.criterion" in changes, adapt)
    scores = {"val": chosen.scores}
    if "test" in data.splits:
        scores |= {block: scoring.table(block) for block in ("test", "test_noisy")}
    _take_camera(model, data, changes)
    result = assess(scores, f"fixed={model.threshold!r}") | {"criterion": chosen.criterion, "id": identity.id}
    result |= metadata.run_facts(model, data, scores.get("test_noisy"), config)
    result["notes"] += result["caveats"]
    about = {"from": parent.identity.id, "threshold_before": before, "held_out": chosen.held_out or None}
    result["calibration"] = about | {"summary": _summary(chosen, before, model.threshold)}
    data.release()

    with sole_use(run.folder):
        run.check_is_for(config, identity)
        run.begin(config, identity, parent.code_files)
        run.write_table("split", metadata.who_is_where(data))
        model.save(run.model, read_checkpoint(parent.model).get("hyper_parameters", {}))
        metadata.write_files(run, data, scores, parent)
        finish(run, result)
    return Run(run.folder)


def _config_of(parent: Run, changes: dict[str, Any], run: Run) -> Config:
    config = with_absolute_paths(config_for(parent, changes, _MAY_CHANGE))
    config.run.dir, config.run.report = str(run.folder), config.run.report or "run.report" not in changes
    overlaps = config.split.allow_overlap and "split.allow_overlap" in changes
    config.split = type(config.split)(by=config.split.by, allow_overlap=overlaps)
    # A value that suited the first camera is what has to move.
    if "eval.criterion" not in changes and Criterion.parse(config.eval.criterion).name in ("prefer", "fixed"):
        config.eval.criterion = "eer"
    return config


def _split(data: CaptureDataModule, parent: Run, model: TrainedModel, changes: dict[str, Any]) -> None:
    data.caveats = vet_rows(data, model, changes)
    manifest, seen = data.manifest, parent.seen()
    is_test = (column_or_empty(manifest.cells, "split") == "test").to_numpy()
    if is_test.all():
        raise PadError(f"{manifest.path}: every row's split is test. Mark the frames to calibrate on as val.")
    data.splits = np.where(is_test, "test", "val").astype("U5")
    data.caveats += vet_images(data, model, changes, np.ones(len(manifest), bool))
    data.caveats += vet_people(data, seen[seen["split"] == "train"], ~is_test, "trained")
    if is_test.any():
        data.caveats += vet_people(data, seen, is_test, "trained or validated")
        divided = replace(manifest, cells=manifest.cells.assign(split=data.splits))
        if not data.split.allow_overlap and (message := overlap(divided, data.split)):
            raise PadError(message)


def _choose(
    scoring: Scoring, model: TrainedModel, parent: Run, criterion: str, is_asked: bool, adapt: bool
) -> _Calibration:
    """Give the model its threshold, from the frames as the camera took them."""
    data, scores = scoring.data, scoring.table("val", Treatment())
    if (real := _count_scored(scores, is_bona_fide=True)) < _FEWEST_FRAMES:
        refusals = scores.get("refusal", pd.Series()).value_counts().items()
        why = listing([f"{count} {reason}" for reason, count in refusals if reason])
        raise PadError(
            f"{data.manifest.path}: only {real} bona fide frames have a score{f' (refused: {why})' if why else ''}, "
            f"and a threshold needs {_FEWEST_FRAMES}. Add frames; if this camera's faces are refused, train on some."
        )
    _check_ranking(data, scores, "frames")
    chosen, attack_count = (
        _drop_outliers(data, _Calibration(scores, criterion)),
        _count_scored(scores, is_bona_fide=False),
    )
    is_adaptable = adapt and isinstance(scoring.task, LinearProbeTask)
    if is_adaptable and min(_count_scored(chosen.scores, True), attack_count) >= _FEWEST_TO_ADAPT:
        chosen = _adapt_without_outliers(scoring, chosen)
        _check_ranking(data, chosen.scores, "frames held out from adapting")
    trials, name = trials_of(chosen.scores), Criterion.parse(criterion).name
    if chosen.held_out and name == "eer" and not is_asked:
        # An adapted head parts so few frames almost fully, and their EER then hangs on the two most extreme.
        midpoint = chosen.scores.groupby("is_bonafide")["score"].mean().mean()
        chosen = chosen._replace(criterion=f"prefer={midpoint:.4g}")
    if attack_count or name in ("bpcer", "fixed"):
        threshold = choose_threshold(trials, chosen.criterion)
    elif name == "apcer":
        raise PadError(
            f"{data.manifest.path} has no attack with a score, and eval.criterion={criterion} needs some. Add them, "
            "or set eval.criterion=bpcer=5%."
        )
    else:  # it goes no further down than these frames need
        min_threshold = min(model.threshold, float(chosen.scores["score"].min()))
        threshold = max(min_threshold, bona_fide_threshold(trials, trials_of(parent.scores("val"))))
        chosen = chosen._replace(criterion="from bona fide alone")
    if threshold < model.threshold and attack_count < _FEWEST_FRAMES and name != "fixed":
        threshold, chosen = _limit_lowering(data, chosen, model.threshold, threshold)
    if attack_count:
        model.calibrate(trials, threshold)
    else:
        _move(model, threshold)
    scoring.task.confirm_threshold()
    return chosen


def _count_scored(scores: pd.DataFrame, is_bona_fide: bool) -> int:
    return int(scores["score"][scores["is_bonafide"] == is_bona_fide].count())


def _check_ranking(data: CaptureDataModule, scores: pd.DataFrame, samples: str) -> None:
    data.caveats += settle(
        find_inverted_ranking(data.manifest.path, trials_of(scores).curve.auc, samples), data.allowed
    )


def _drop_outliers(data: CaptureDataModule, chosen: _Calibration) -> _Calibration:
    """Take real frames that score far below the others out of the split, since they may be mislabelled attacks."""
    scores = chosen.scores
    is_outlier = (scores["is_bonafide"] & scores["score"].notna()).to_numpy(copy=True)
    is_outlier[is_outlier] = find_low_outliers(scores["score"].to_numpy()[is_outlier])
    if not is_outlier.any():
        return chosen
    data.splits[np.flatnonzero(np.isin(data.splits, ("train", "val")))[is_outlier]] = UNUSED
    outliers = (*chosen.outliers, *scores["test_label"][is_outlier])
    return chosen._replace(scores=scores[~is_outlier], outliers=outliers)


def _limit_lowering(
    data: CaptureDataModule, chosen: _Calibration, before: float, threshold: float
) -> tuple[float, _Calibration]:
    """Without attacks, nothing shows what a lower threshold admits, or that the frames are real at all."""
    real_scores = chosen.scores["score"][chosen.scores["is_bonafide"]].dropna()
    rejected_count = int((real_scores < before).sum())
    doubt = CheckFailure(
        _LOWER,
        f"{data.manifest.path}: the model rejects {rejected_count:,} of these {len(real_scores):,} bona fide frames. "
        f"Lowering its threshold from {before:.4g} to {threshold:.4g} could let attacks in, so it needs at least "
        f"{_FEWEST_FRAMES} attack frames. Check the labels, and add attacks.",
        "the frames are real and an unmeasured rate of accepted attacks is tolerable",
    )
    if _LOWER in data.allowed or 2 * rejected_count > len(real_scores):
        data.caveats += settle([doubt], data.allowed)
        return threshold, chosen
    return before, chosen._replace(criterion=f"fixed={before!r}", denied_threshold=threshold)


def _adapt_without_outliers(scoring: Scoring, chosen: _Calibration) -> _Calibration:
    """An adapted head exposes mislabelled frames that the first one did not. It is then adapted again without them."""
    data, head = scoring.data, scoring.task.network.get_submodule("head")
    initial_state = deepcopy(head.state_dict())
    adapted = _adapt(scoring, chosen)
    cleaned = _drop_outliers(data, adapted)
    if cleaned.outliers == adapted.outliers or not adapted.held_out:
        return cleaned
    head.load_state_dict(initial_state)
    data.splits[data.splits == "train"] = "val"
    return _adapt(scoring, cleaned)


def _adapt(scoring: Scoring, chosen: _Calibration) -> _Calibration:
    """Each frame is then scored by a head that was adapted without its person, or failing that without itself."""
    data, rows = scoring.data, scoring.data.rows("val")
    images = np.unique(data.sample_keys, return_inverse=True)[1]
    for held_out, units in (("people", units_of(data.manifest, data.split)), ("frames", images)):
        if (folds := inner_folds(data.manifest, units, rows, data.seed)) is not None:
            data.splits[data.splits == "val"] = "train"
            task = cast(LinearProbeTask, scoring.task.to(scoring.trainer.strategy.root_device))
            return chosen._replace(scores=table_of(task.adapt_head(folds), data, "train"), held_out=held_out)
    return chosen


def _move(model: TrainedModel, threshold: float) -> None:
    """One class cannot fit a probability, so the old one moves with the threshold."""
    if old := model.probability:
        model.probability = old._replace(offset=old.offset + old.slope * (model.threshold - threshold))
    model.scorer.threshold.fill_(threshold)


def _take_camera(model: TrainedModel, data: CaptureDataModule, changes: dict[str, Any]) -> None:
    """So that `predict` prepares this camera's frames as they were prepared here."""
    model.cropping = data.cropping._replace(framing=model.cropping.framing)
    model.needs_grey = model.needs_grey and not data.crops.records["has_colour"][data.splits != "test"].any()
    if data.modality is not model.modality:
        model.modality, model.parts["modality"] = data.modality, describe(data.modality)
    if "data.detector" in changes:
        model.needs_boxes = False
        model.crop_shape = (
            None if model.is_whole_frame(*data.crops.records["shape"].T.astype(float)).any() else model.crop_shape
        )


def _summary(chosen: _Calibration, before: float, threshold: float) -> str:
    scored = chosen.scores.dropna(subset="score")
    trials, people = trials_of(scored), scored["claimed_id"].nunique()
    real, attacks = int((trials.kind == 0).sum()), int((trials.kind > 0).sum())
    whose = "one person" if people == 1 else f"{people} people"
    frames = f"{real:,} bona fide and {attacks:,} attack frames of {whose}"
    if chosen.denied_threshold is None:
        sentences = [f"The threshold is now {threshold:.4g}, where it was {before:.4g}. It comes from {frames}."]
    else:
        sentences = [
            f"The threshold stays at {before:.4g}. The {frames} would lower it to {chosen.denied_threshold:.4g}, which "
            f"needs {_FEWEST_FRAMES} attack frames or data.allow=[{_LOWER}]."
        ]
    if chosen.outliers:
        sentences.append(
            f"Real frames that score far below the rest were left out. Check their labels: {listing(chosen.outliers)}."
        )
    if chosen.held_out:
        sentences.append(
            f"The head was adapted to them, and the threshold is from {chosen.held_out} held out from the adapting."
        )
    sentences.append(_errors(trials, threshold))
    if refused := len(chosen.scores) - len(scored):
        sentences.append(f"The model refused {refused:,} more frames, which a threshold cannot change.")
    if people < MIN_PARTICIPANTS:
        sentences.append(f"Frames of {whose} cannot show how other people fare on this camera.")
    return " ".join([*sentences, "For error rates, run `pad evaluate` on new people."])


def _errors(trials: Trials, threshold: float) -> str:
    """With the rate that so few frames would miss one time in twenty, even if they were independent."""
    wrong, real, attacks = trials.wrong(threshold), trials.kind == 0, trials.kind > 0
    fewest = min(int(own.sum()) for own in (real, attacks) if own.any())
    text = f"It turns away {wrong[real].sum():,} of these real faces"
    if attacks.any():
        text += f" and lets through {wrong[attacks].sum():,} of these attacks, but it was chosen on them."
    else:
        text += ". With no attack among them, nothing shows how many attacks get through, and it may be all."
    unseen = ceil(100 - 100 * 0.05 ** (1 / fewest))
    return f"{text} Even no error in {fewest:,} frames leaves room for a rate of {unseen}%."

"""From score tables to the figures of `result.json` and `pad metrics`, with what a reader must be told."""

from collections.abc import Collection, Iterator, Mapping
from math import isnan
from typing import Any

import numpy as np
import pandas as pd

from pad.data.manifest.columns import describe_file_ids
from pad.data.manifest.manifest import BOX_COLUMNS
from pad.data.manifest.tables import one_spelling
from pad.errors import PadError, listing, suggestion
from pad.labels import ATTACK, BONA_FIDE, FRAME_COUNTS, column_name
from pad.rates import MIN_PARTICIPANTS, Trials, choose_threshold, error_rates, intervals, paired_intervals, tally
from pad.rates.thresholds import Criterion
from pad.runs.notes import Note
from pad.runs.scores import has_videos, per_video, trials_of, with_one_id_each
from pad.utils.files import FORMAT

APCER_TARGETS = ("10%", "5%", "1%")
MAX_GROUPS = 1000
_FEW_GROUPS = 12
_NOT_GROUPS = {"path", "participant", "label", "attack_type", "split", "video", *BOX_COLUMNS}
_NOT_GROUPS |= {"variance_dolp", "variance_s0", *FRAME_COUNTS}

Block = dict[str, Any]


def check_overlap(val: pd.DataFrame, test: pd.DataFrame, allowed: Collection[str], source: str) -> list[str]:
    """Refuse a test that has participants or samples of validation, unless that is allowed. Returns the notes."""
    if shared_ids := sorted(set(val["claimed_id"].unique()) & set(test["claimed_id"].unique()) - {""}):
        description = f"{len(shared_ids):,} participants ({listing(shared_ids)})"
    elif shared_labels := _find_shared_samples(val, test):
        description = f"{len(shared_labels):,} samples ({listing(shared_labels)})"
    else:
        return []
    if "overlap" in allowed:
        return [
            f"Validation and test share {description}, so the test rates do not tell how new people fare. A check was "
            "waived with --allow overlap."
        ]
    if "different_people" in allowed:
        return [
            f"A check was waived with --allow different_people, on the user's word that the {description} in both "
            "files are not the same people."
        ]
    raise PadError(
        f"{source} share {description}. Are they the same people? If so, keep each person in one file, or add --allow "
        "overlap to follow such a protocol anyway. If not, as when claimed_id names a data set, add --allow "
        "different_people."
    )


def remove_file_ids(
    scores: Mapping[str, pd.DataFrame], allowed: Collection[str]
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """The tables, without `claimed_id` where that names files or videos and so supports no interval, and the notes."""
    tables, notes = dict(scores), []
    for name, table in scores.items():
        if not (description := describe_file_ids(table["claimed_id"], table.get("video"), table["is_bonafide"])):
            continue
        if "single_samples" in allowed:
            notes.append(f"{name}: {description}. With --allow single_samples, each counts as a different person.")
        else:
            tables[name] = table.assign(claimed_id="")
            notes.append(
                f"{name}: {description}, so claimed_id seems to name recordings and was ignored. If each is a "
                "different person, add --allow single_samples to get intervals."
            )
    return tables, notes


def _find_shared_samples(val: pd.DataFrame, test: pd.DataFrame) -> list[str]:
    """Among rows with no id, the `test_label`s that have the same class and score in both tables."""
    columns = ["test_label", "is_bonafide", "score"]
    first, second = (
        table[columns][(table["claimed_id"] == "") & (table["test_label"] != "")].dropna().drop_duplicates()
        for table in (val, test)
    )
    return sorted(first.merge(second)["test_label"].unique())


def assess(scores: Mapping[str, pd.DataFrame], criterion: str) -> dict[str, Any]:
    """A block for each score table, at the thresholds that `scores["val"]` alone gives."""
    trials = {name: trials_of(table) for name, table in scores.items()}
    threshold = choose_threshold(trials["val"], criterion)
    targets = {target: choose_threshold(trials["val"], f"apcer={target}") for target in APCER_TARGETS}
    blocks = {name: block_of(own, threshold, targets) for name, own in trials.items()}
    notes = list(map(str, find_block_problems({name: blocks[name] for name in ("val", "test") if name in blocks})))
    notes += refusal_notes({name: table for name, table in scores.items() if name != "val_common"})
    if isnan(threshold):
        notes.append("The validation scores lack a class, so there is no threshold and no rate that needs one.")
    head = {"format": FORMAT, "threshold": threshold, "criterion": criterion}
    return head | {"test": None} | blocks | by_video(scores, threshold) | {"notes": notes}


def by_video(scores: Mapping[str, pd.DataFrame], threshold: float) -> dict[str, dict[str, Block]]:
    """The blocks of the videos' scores, if there are videos. As in `pad predict`, the threshold is the frames'."""
    blocks = {name: block_of(trials_of(per_video(own)), threshold) for name, own in scores.items() if has_videos(own)}
    return {"by_video": blocks} if blocks else {}


def assess_files(
    scores: Mapping[str, pd.DataFrame],
    criterion: str,
    averages_videos: bool = False,
    allowed: Collection[str] = (),
    source: str = "The score files",
) -> dict[str, Any]:
    """`assess` for any system's `val` and `test` scores, with what a run would have ruled out.

    `allowed` are the values of `--allow`, and `source` names the files in errors.
    """
    scores = with_one_id_each(scores)
    overlap_notes = check_overlap(scores["val"], scores["test"], allowed, source) if "test" in scores else []
    scores, id_notes = remove_file_ids(scores, allowed)
    result = assess(
        {name: per_video(table) for name, table in scores.items()} if averages_videos else scores, criterion
    )
    notes = result["notes"]
    if result["val"]["auc"] < 0.5:  # only validation may decide this, as it decides the threshold
        notes.append("If higher scores mean attack in this system, negate them with `pad metrics --flip`.")
    notes += id_notes + overlap_notes
    if "test" not in scores and Criterion.parse(criterion).name != "fixed":
        notes.append(
            "With only one file, the threshold is fitted on the scores that are reported, so the rates are "
            "optimistic. Give a validation file and a test file."
        )
    return result


def rates_at(trials: Trials, threshold: float) -> Block:
    acquired = trials.acquired[trials.kind == 0]
    refused = {"bona_fide_refused": float(np.mean(~acquired)) if len(acquired) else np.nan}
    return error_rates(*tally(trials, threshold), trials.attack_types) | refused


def block_of(trials: Trials, threshold: float, targets: Mapping[str, float] | None = None) -> Block:
    """Every figure for one set of scores. `targets` are further thresholds, by their target APCER."""
    assert trials.participant is not None
    at_targets = {target: (own, rates_at(trials, own)) for target, own in (targets or {}).items()}
    participants = np.count_nonzero(np.bincount(trials.participant[trials.acquired]))
    return rates_at(trials, threshold) | {
        "eer": trials.curve.eer,
        "auc": trials.curve.auc,
        "ap": trials.curve.average_precision,
        "bpcer_at_apcer": {
            target: {"threshold": own, "bpcer": rates["bpcer"], "apcer": rates["apcer"]}
            for target, (own, rates) in at_targets.items()
        },
        "scored": _counts(trials, trials.acquired),
        "failures": _counts(trials, ~trials.acquired),
        "participants": int(participants),
        "intervals": intervals(trials, threshold),
    }


def find_block_problems(blocks: Mapping[str, Mapping[str, Any]]) -> Iterator[Note]:
    """Which rates and intervals are lacking, and why. An undefined AUC may be None."""
    for name, block in blocks.items():
        for label, rate in ((BONA_FIDE, "BPCER"), (ATTACK, "APCER")):
            if not block["scored"][label]:
                problem = f"no {label.replace('_', ' ')} sample has a score, so {rate} and ACER are undefined"
                yield Note(f"{name}.{label}", f"{name}: {problem}.")
        if unscored := [kind for kind, count in block["scored"]["by_attack"].items() if not count]:
            problem = f"no {listing(unscored)} attack was acquired; the worst APCER is over the other types"
            yield Note(f"{name}.{unscored}", f"{name}: {problem}.")
        if block["auc"] is not None and block["auc"] < 0.5:
            yield Note(f"{name}.auc", f"{name}: the AUC is under 0.5 ({block['auc']:.3f}), which is worse than chance.")
    name, last = list(blocks.items())[-1]
    if last["participants"] < MIN_PARTICIPANTS:
        problem = f"no intervals, since they need {MIN_PARTICIPANTS} participants and it has {last['participants']}"
        yield Note(f"{name}.intervals", f"{name}: {problem}.", "A sweep over folds tests everybody.")


def refusal_notes(scores: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    """BPCER leaves refused bona fide samples out, though their people were turned away."""
    for name, table in scores.items():
        is_bona_fide = table["is_bonafide"].to_numpy()
        if len(refused := table[is_bona_fide & table["score"].isna().to_numpy()]):
            reasons = refused.get("refusal", pd.Series()).value_counts().items()
            why = listing([f"{count:,} {reason}" for reason, count in reasons if reason])
            yield (
                f"{name}: {len(refused):,} of {is_bona_fide.sum():,} bona fide samples were refused"
                f"{f' ({why})' if why else ''}. BPCER does not count them."
            )


def grouping_columns(samples: pd.DataFrame) -> list[str]:
    """The user's own columns that sort the samples into a few groups."""
    own = [column for column in samples if column not in _NOT_GROUPS and not column.startswith("path_")]
    return [column for column in own if 1 < samples[column].nunique() <= _FEW_GROUPS]


def breakdown(scores: pd.DataFrame, samples: pd.DataFrame, column: str, threshold: float) -> dict[str, Block]:
    """A block for each value of one of the samples' columns. Both tables have the same rows."""
    groups = scores.groupby(groups_of(samples, column).to_numpy())
    return {str(value): block_of(trials_of(group), threshold) for value, group in groups}


def groups_of(samples: pd.DataFrame, column: str) -> pd.Series:
    column = column_name(column)
    if column not in samples:
        raise PadError(
            f"There is no column '{column}'.{suggestion(column, samples)} Choose from {listing(list(samples), 20)}."
        )
    if samples[column].nunique() > MAX_GROUPS:
        raise PadError(f"Column '{column}' has over {MAX_GROUPS} values. Choose one that groups the samples.")
    return one_spelling(samples[column].astype(str))


def decisions(scores: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """Scores of 1 and -1, for a threshold of 0. Runs can pool these; their raw scores have other scales."""
    return scores.assign(score=np.where(scores["score"].isna(), np.nan, np.where(scores["score"] >= threshold, 1, -1)))


def same_samples(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    columns = ["claimed_id", "test_label", "attack_type"]
    a, b = (np.sort(pd.util.hash_pandas_object(table[columns], index=False)) for table in (first, second))
    return np.array_equal(a, b)


def compare(first: pd.DataFrame, second: pd.DataFrame) -> dict[str, Any]:
    """Paired differences, second minus first, between two tables of `decisions` on the same samples."""
    before, after = trials_of(first), trials_of(second)
    rates, limits = [rates_at(own, 0) for own in (before, after)], paired_intervals(before, 0, after, 0) or {}
    return {
        name: {"difference": rates[1][name] - rates[0][name], "interval": limits.get(name)}
        for name in ("acer", "apcer", "bpcer", "hter")
    }


def _counts(trials: Trials, selected: np.ndarray) -> dict[str, Any]:
    bona_fide, *attacks = np.bincount(trials.kind[selected], minlength=trials.kinds).tolist()
    return {
        BONA_FIDE: bona_fide,
        ATTACK: sum(attacks),
        "by_attack": dict(zip(trials.attack_types, attacks, strict=True)),
    }

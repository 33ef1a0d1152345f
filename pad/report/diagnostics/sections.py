"""The sections that say why a model fails, which are the same for a run and for the folds of an arm."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy.special import expit

from pad.report.diagnostics.findings import condition_tables, shortcut_tables
from pad.report.diagnostics.pooled_results import PooledResults
from pad.report.render.elements import Section
from pad.runs.notes import Note

_BINS = 10


class Reliability(NamedTuple):
    """Each array has an entry for each tenth of the range. The classes are weighted equally, as in the calibration."""

    bona_fide: np.ndarray  # counts
    attacks: np.ndarray
    predicted: np.ndarray  # NaN in an empty tenth
    observed: np.ndarray
    error: float  # the mean gap between those two: the expected calibration error


def reliability(probabilities: np.ndarray, is_bona_fide: np.ndarray) -> Reliability | None:
    """None if a class is missing. Refused samples, whose probability is NaN, are left out."""
    is_scored = ~np.isnan(probabilities)
    probabilities, is_bona_fide = probabilities[is_scored], is_bona_fide[is_scored]
    if is_bona_fide.all() or not is_bona_fide.any():
        return None
    places = np.minimum((probabilities * _BINS).astype(int), _BINS - 1)
    weights = np.where(is_bona_fide, 0.5 / is_bona_fide.sum(), 0.5 / (~is_bona_fide).sum())
    total, predicted, observed = (np.bincount(places, weights * own, _BINS) for own in (1, probabilities, is_bona_fide))
    bona_fide, attacks = (np.bincount(places[member], minlength=_BINS) for member in (is_bona_fide, ~is_bona_fide))
    total = np.where(total > 0, total, np.nan)
    return Reliability(bona_fide, attacks, predicted / total, observed / total, float(abs(predicted - observed).sum()))


def reliability_of(evidence: PooledResults) -> Reliability | None:
    """Each run's scores become probabilities by its own calibration, and those can be pooled."""
    fits = [run.result.get("probability") or {} for run in evidence.runs]
    if any(fit.get("slope") is None or fit.get("offset") is None for fit in fits):
        return None
    pairs = zip(fits, evidence.scores, strict=True)
    probabilities = np.concatenate([expit(fit["slope"] * own["score"] + fit["offset"]) for fit, own in pairs])
    return reliability(probabilities, evidence.clean["is_bonafide"].to_numpy())


def reliability_figure(found: Reliability) -> Figure:
    figure = Figure((5.6, 4.6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1.2))
    top.plot((0, 1), (0, 1), "k--", linewidth=1, label="perfect calibration")
    is_filled = ~np.isnan(found.predicted)
    top.plot(found.predicted[is_filled], found.observed[is_filled], "o-", color="C2", clip_on=False, label="test")
    top.set(ylabel="observed share of bona fide", xlim=(0, 1), ylim=(0, 1))
    top.legend(loc="best")
    middles = (np.arange(_BINS) + 0.5) / _BINS
    for shift, label, counts in ((-0.022, "bona fide", found.bona_fide), (0.022, "attacks", found.attacks)):
        bars = bottom.bar(middles + shift, counts, 0.042, label=label)
        labels = [f"{count:,}" if count else "" for count in counts]
        bottom.bar_label(bars, labels, fontsize=7, padding=1, rotation=90 if counts.max() > 999 else 0)
    bottom.set(xlabel="predicted probability of bona fide", ylabel="samples", yticks=[])
    bottom.margins(y=0.5)
    figure.legend(*bottom.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def why_it_fails(evidence: PooledResults, warnings: Sequence[Note]) -> Section:
    text = (
        "A shortcut tells the classes apart without judging the face. If one does about as well as the model, the "
        "model may have learned no more. The later tables sort the test samples into thirds, with refusals counted as "
        "rejections. If the classes fall into different thirds, that may be a shortcut too."
    )
    if not evidence.has_few_people:
        text += f" Brackets are 95% intervals over {evidence.unit}."
    if not evidence.audits:
        text = (
            "The shortcut audit and the rates by brightness, sharpness and face size need each run's audit.csv, which "
            "earlier releases did not write. Train again in a new run.dir to get them."
        )
    return Section(
        "Why it fails", [*shortcut_tables(evidence), *condition_tables(evidence)], text=text, warnings=warnings
    )


def probabilities(evidence: PooledResults) -> list[Section]:
    if not (found := reliability_of(evidence)):
        return []
    text = (
        f"On the test samples, the probability of bona fide is off by {100 * found.error:.1f} points on average (the "
        "calibration error). It was calibrated without them. The two classes are weighted equally here, as they were "
        "then. Few samples make the error look larger than it is."
    )
    caption = "Predicted against observed, for each tenth of the range. The bars count the samples behind each point."
    return [Section("Probabilities", figures={"reliability": (caption, reliability_figure(found))}, text=text)]

"""A threshold from bona fide scores alone."""

import numpy as np
from scipy.special import stdtrit
from scipy.stats import median_abs_deviation

from pad.rates.counting import Trials

AIMED_BPCER = 0.05
_OUTLIER_DEVIATIONS = 2.5


def bona_fide_threshold(trials: Trials, reference: Trials) -> float:
    """The score that about `AIMED_BPCER` of new people's faces are expected to fall under. It needs two scores.

    A few people's frames differ less than people do, so the spread between the `reference`'s people is added. It
    counts for less with each person in `trials`.
    """
    scores, people = _bona_fide(trials)
    theirs, their_people = _bona_fide(reference)
    means = np.bincount(their_people, theirs) / np.bincount(their_people)
    between = means.var(ddof=1) if len(means) > 1 else theirs.var() if len(theirs) else 0.0
    variance = scores.var(ddof=1) * (1 + 1 / len(scores)) + between / (people.max() + 1)
    return float(scores.mean() + stdtrit(len(scores) - 1, AIMED_BPCER) * np.sqrt(variance))


def find_low_outliers(scores: np.ndarray) -> np.ndarray:
    """Which scores lie far below the rest, by their median and a spread that the outliers cannot inflate."""
    spread = median_abs_deviation(scores, scale="normal")
    return np.asarray(scores < np.median(scores) - _OUTLIER_DEVIATIONS * spread)


def _bona_fide(trials: Trials) -> tuple[np.ndarray, np.ndarray]:
    """Scores, and their people numbered from 0."""
    assert trials.participant is not None
    chosen = trials.acquired & (trials.kind == 0)
    return trials.score[chosen], np.unique(trials.participant[chosen], return_inverse=True)[1]

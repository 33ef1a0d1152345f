"""95% intervals from reweighting participants, since frames of one person are not independent.

Each draw gives every person a random weight (the Bayesian bootstrap). That alone is too narrow for few people,
and [0, 0] for no errors, because a sample may lack the people on whom a system fails. So each draw also holds one
unseen person, who is worse than the average for the upper limit and better for the lower one (after Gaffke's
bound). The weights never depend on the errors, so more errors never lower a limit. With one frame for each
person, this is the Clopper-Pearson interval.

For a paired difference, each draw gives a participant one weight for both systems, so shared errors cancel. That
alone is too narrow when a few participants carry the difference, because a sample may hold too few of them. So each
draw also has one unseen participant, whose difference is positive for the upper limit and negative for the lower.
Its size is proportional to the observed differences, so equal decisions give `[0, 0]`.
"""

from functools import lru_cache
from math import nan
from typing import Any, NamedTuple

import numpy as np

from pad.rates.counting import Trials

MIN_PARTICIPANTS = 5
TAIL = 0.025
DRAWS = 4000
MAX_WEIGHTS = 1000  # more people share these, which bounds time and memory
# The unseen person lies this share of the way from the average to always wrong, or to never wrong.
# scripts/coverage_of_intervals.py shows what it buys in coverage and costs in width.
_UNSEEN_GAP = 0.21
_FEW_PEOPLE = 3  # the share is at least this many over the number of people
# The unseen participant's difference, as a multiple of the observed ones of the same and of the opposite sign.
# scripts/coverage_of_intervals.py measures the coverage and the power that these give.
_SAME_SIGN_FACTOR, _OPPOSITE_SIGN_FACTOR = 1.5, 0.5


class _Rate(NamedTuple):
    """A rate under each draw of the weights."""

    middle: np.ndarray  # with an average unseen person
    fall: np.ndarray  # how much lower it is with the better one
    rise: np.ndarray  # and how much higher with the worse one

    def limits(self) -> list[float]:
        low, high = np.quantile(self.middle - self.fall, TAIL), np.quantile(self.middle + self.rise, 1 - TAIL)
        return [float(low), float(high)]


def intervals(trials: Trials, threshold: float) -> dict[str, Any] | None:
    """`[low, high]` for each rate at the threshold, or None with too few participants."""
    rates = _rates(trials, threshold)
    if rates is None:
        return None
    limits: dict[str, Any] = {
        name: np.max([rate.limits() for rate in candidates], axis=0).clip(0, 1).tolist()
        for name, candidates in _candidates(rates).items()
    }
    by_attack = (np.clip(rate.limits(), 0, 1).tolist() for rate in rates[1:-1])
    return limits | {"apcer_by_attack": dict(zip(trials.attack_types, by_attack, strict=True))}


def _candidates(rates: list[_Rate]) -> dict[str, list[_Rate]]:
    """Each reported rate is the largest of its candidates: one for each attack type, or just one."""
    bpcer, *by_type, pooled = rates
    by_type = [rate for rate in by_type if not np.isnan(rate.middle[0])] or [pooled]
    return {
        "acer": [_mean(rate, bpcer) for rate in by_type],
        "apcer": by_type,
        "bpcer": [bpcer],
        "apcer_pooled": [pooled],
        "hter": [_mean(pooled, bpcer)],
    }


def _mean(first: _Rate, second: _Rate) -> _Rate:
    return _Rate(*((a + b) / 2 for a, b in zip(first, second, strict=True)))


def _rates(trials: Trials, threshold: float) -> list[_Rate] | None:
    """For bona fide, each attack type, and the attacks pooled."""
    assert trials.participant is not None
    decided = trials.decided(threshold)
    person, kind, is_wrong = trials.participant[decided], trials.kind[decided], trials.wrong(threshold)[decided]
    if np.count_nonzero(np.bincount(person)) < MIN_PARTICIPANTS:
        return None
    members = [*(kind == own for own in range(trials.kinds)), kind > 0]
    return [_rate(person[member], is_wrong[member], is_attack=index > 0) for index, member in enumerate(members)]


def _rate(person: np.ndarray, is_wrong: np.ndarray, is_attack: bool) -> _Rate:
    if not len(person):
        return _Rate(*np.full((3, DRAWS), nan))
    # People with many frames outweigh the others, so the data is worth fewer people of a larger size (Kish).
    average, frames = is_wrong.mean(), np.square(np.bincount(person)).sum() / len(person)
    people = len(person) / frames
    if people == 1:
        return _Rate(*np.tile([[average], [average], [1 - average]], DRAWS))
    slot = person % MAX_WEIGHTS
    counts = np.array([np.bincount(slot, is_wrong), np.bincount(slot)])
    weights = draw_weights(counts.shape[1] + 2)
    (errors, totals), unseen = counts @ weights[2:], frames * weights[int(is_attack)]
    reach = min(1, max(_UNSEEN_GAP, _FEW_PEOPLE / people, 1 / frames)) * unseen / (totals + unseen)
    return _Rate((errors + average * unseen) / (totals + unseen), average * reach, (1 - average) * reach)


@lru_cache(maxsize=4)
def draw_weights(count: int) -> np.ndarray:
    """(count, draws). A person's weights depend only on their number, which is what pairs two systems."""
    return np.random.default_rng(0).standard_exponential((count, DRAWS))


def paired_intervals(
    first: Trials, first_threshold: float, second: Trials, second_threshold: float
) -> dict[str, list[float]] | None:
    """`[low, high]` for each rate of `second` minus that of `first`, or None with too few participants.

    Both must number their participants and attack types alike.
    """
    assert first.participant is not None
    participant_count = int(first.participant.max(initial=-1)) + 1
    systems = ((first, first_threshold), (second, second_threshold))
    counts = np.stack([_count_errors(trials, threshold, participant_count) for trials, threshold in systems])
    if counts[:, 1].any(axis=1).sum(axis=1).min() < MIN_PARTICIPANTS:
        return None
    rates = [_draw_rates(counts[:, :, kind], is_attack=kind > 0) for kind in range(first.kinds)]
    bpcer, pooled = rates[0], _draw_rates(counts[:, :, 1:].sum(axis=2), is_attack=True)
    worst = np.fmax.reduce(rates[1:] or [pooled])
    draws = {
        "acer": (worst + bpcer) / 2,
        "apcer": worst,
        "bpcer": bpcer,
        "apcer_pooled": pooled,
        "hter": (pooled + bpcer) / 2,
    }
    return {name: _compute_limits(rate_draws) for name, rate_draws in draws.items()}


def _count_errors(trials: Trials, threshold: float, participant_count: int) -> np.ndarray:
    """(2, kinds, participants): the errors, and the decided presentations."""
    assert trials.participant is not None
    shape = trials.kinds, participant_count
    cells = trials.kind * participant_count + trials.participant
    masks = trials.wrong(threshold), trials.decided(threshold)
    return np.stack([np.bincount(cells[mask], minlength=shape[0] * shape[1]).reshape(shape) for mask in masks])


def _draw_rates(counts: np.ndarray, is_attack: bool) -> np.ndarray:
    """(lower and upper limit, systems, draws), from (systems, errors and presentations, participants).

    A system with no presentations has NaN.
    """
    is_defined = counts[:, 1].any(axis=1)
    if not is_defined.any():
        return np.full((2, 2, DRAWS), nan)
    slots = np.arange(counts.shape[2]) % MAX_WEIGHTS
    slot_counts = np.array([[np.bincount(slots, row) for row in system] for system in counts])
    weights = draw_weights(slot_counts.shape[2] + 2)
    errors, totals = (slot_counts @ weights[2:]).swapaxes(0, 1)
    unseen_errors, unseen_total = _make_unseen_participant(counts)
    unseen_weights = weights[int(is_attack)]
    rates = (errors + unseen_errors[..., None] * unseen_weights) / (totals + unseen_total * unseen_weights)
    return np.where(is_defined[:, None], rates, nan)


def _make_unseen_participant(counts: np.ndarray) -> tuple[np.ndarray, float]:
    """Its errors, as (lower and upper limit, systems), and its number of presentations.

    Sizes and differences are averaged with themselves as weights, so that small ones do not dilute the large.
    """
    errors, totals = counts.swapaxes(0, 1)
    total = float(np.square(totals).sum() / totals.sum())
    differences = errors[1] - errors[0]
    squares = np.array([np.square(differences.clip(max=0)).sum(), np.square(differences.clip(min=0)).sum()])
    gaps = (_SAME_SIGN_FACTOR * squares + _OPPOSITE_SIGN_FACTOR * squares[::-1]) / max(np.abs(differences).sum(), 1)
    return total * errors.sum() / totals.sum() + gaps[:, None] * [[0.5, -0.5], [-0.5, 0.5]], total


def _compute_limits(rate_draws: np.ndarray) -> list[float]:
    lower, upper = (rate_draws[:, 1] - rate_draws[:, 0]).clip(-1, 1)
    return [float(np.quantile(lower, TAIL)), float(np.quantile(upper, 1 - TAIL))]

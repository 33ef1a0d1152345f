"""Choosing a threshold from validation scores."""

import math
import re
from math import floor, nan
from typing import NamedTuple

import numpy as np

from pad.errors import PadError
from pad.rates.counting import Trials, error_rates, tally

_MOST_ALLOWANCE = 0.15  # of HTER


class Criterion(NamedTuple):
    name: str  # eer, min-hter, apcer, bpcer, fixed or prefer
    value: float = 0.0

    @classmethod
    def parse(cls, text: str) -> "Criterion":
        spec = text.strip().lower().replace("_", "-")
        if spec in ("eer", "min-hter"):
            return cls(spec)
        if one_in := re.fullmatch(r"bpcer([1-9]\d+)", spec):  # ISO's BPCER20 is BPCER at APCER 1/20
            return cls("apcer", 1 / int(one_in[1]))
        if match := re.fullmatch(r"(apcer|bpcer|fixed|prefer)[=:@]([-+]?\d*\.?\d+(?:e[-+]?\d+)?)(%?)", spec):
            value = float(match[2]) / (100 if match[3] else 1)
            if math.isfinite(value) if match[1] in ("fixed", "prefer") else 0 <= value < 1:
                return cls(match[1], value)
        raise PadError(
            f"'{text}' is not a threshold criterion. Use eer, min-hter, a target such as apcer=5% or "
            "bpcer=0.01, bpcer10, bpcer20, bpcer100, fixed=VALUE or prefer=VALUE."
        )


def choose_threshold(trials: Trials, criterion: str = "eer") -> float:
    """A finite threshold, or NaN when a class that the criterion needs has no scores."""
    name, value = Criterion.parse(criterion)
    if name == "fixed":
        return value
    bona_fide, *attacks = trials.sorted_by_kind
    if name == "bpcer":
        return _finite(bona_fide[_allowed_errors(value, bona_fide)], trials) if len(bona_fide) else nan
    if name == "apcer":
        per_type = [_lowest_with_apcer(scores, value) for scores in attacks if len(scores)]
        return _finite(max(per_type), trials) if per_type else nan
    if not trials.curve.is_defined:
        return nan
    if name == "prefer":
        return _unless_beaten(trials, value, choose_threshold(trials, "eer"))
    scores, point = trials.curve.scores, trials.curve.best_point(name)
    if point == 0:
        return _finite(scores[0], trials)
    if point == len(scores):
        return _finite(np.nextafter(scores[-1], np.inf), trials)
    below, above = (_finite(score, trials) for score in scores[point - 1 : point + 1])
    # The midpoint of neighbouring floats can round down onto the score it has to reject.
    return max(below / 2 + above / 2, float(np.nextafter(below, np.inf)))


def _unless_beaten(trials: Trials, preferred: float, rival: float) -> float:
    """A few people place a threshold badly, so the rival must win by more than one of them could account for."""
    people = np.arange(len(trials.score)) if trials.participant is None else trials.participant
    own, rivals = (error_rates(*tally(trials, each), trials.attack_types)["hter"] for each in (preferred, rival))
    allowance = min(_MOST_ALLOWANCE, 0.5 / len(np.unique(people[trials.acquired])))
    return preferred if own < 0.5 and own - rivals <= allowance else rival


def _allowed_errors(rate: float, scores: np.ndarray) -> int:
    return min(floor(rate * len(scores) + 1e-9), len(scores) - 1)


def _lowest_with_apcer(scores: np.ndarray, apcer: float) -> float:
    highest_rejected = scores[-1 - _allowed_errors(apcer, scores)]
    first_above = np.searchsorted(scores, highest_rejected, side="right")
    return scores[first_above] if first_above < len(scores) else np.nextafter(scores[-1], np.inf)


def _finite(threshold: float, trials: Trials) -> float:
    """An infinite threshold becomes one beyond every finite score."""
    if np.isfinite(threshold):
        return float(threshold)
    reach = np.abs(trials.score[np.isfinite(trials.score)]).max(initial=0)
    return float(np.sign(threshold) * min(2 * float(reach) + 1, float(np.finfo(float).max)))

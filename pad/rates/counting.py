"""Error rates by counting, at one threshold and at every threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isnan, nan
from typing import Any

import numpy as np

from pad.labels import ATTACK


class Curve:
    """Point `i` accepts `scores[i]` and above. One more point, the last, accepts nothing."""

    def __init__(self, bona_fide: np.ndarray, attacks: np.ndarray) -> None:
        """Both arrays are sorted and hold no NaN."""
        self.bona_fide_count, self.attack_count = len(bona_fide), len(attacks)
        self.is_defined = bool(self.bona_fide_count and self.attack_count)
        both = np.concatenate([bona_fide, attacks])
        order = np.argsort(both, kind="stable")  # a merge of two sorted runs
        merged = both[order]
        starts = np.ones(len(merged) + 1, bool)
        starts[1:-1] = merged[1:] != merged[:-1]
        below = np.flatnonzero(starts)
        self.scores = merged[below[:-1]]
        self.rejected_bona_fide = np.append(0, np.cumsum(order < self.bona_fide_count))[below]
        self.accepted_attacks = self.attack_count - (below - self.rejected_bona_fide)

    @cached_property
    def bpcer(self) -> np.ndarray:
        return self.rejected_bona_fide / self.bona_fide_count

    @cached_property
    def apcer(self) -> np.ndarray:
        return self.accepted_attacks / self.attack_count

    @cached_property
    def precision(self) -> np.ndarray:
        """At every point but the last."""
        accepted_bona_fide = self.bona_fide_count - self.rejected_bona_fide[:-1]
        return accepted_bona_fide / (accepted_bona_fide + self.accepted_attacks[:-1])

    def best_point(self, criterion: str) -> int:
        """The point of equal error (`eer`) or least error (`min-hter`); of ties, the strictest."""
        # Whole numbers, so that rounding cannot break a tie.
        attacks = self.accepted_attacks * self.bona_fide_count
        bona_fide = self.rejected_bona_fide * self.attack_count
        cost = np.abs(attacks - bona_fide) if criterion == "eer" else attacks + bona_fide
        return len(cost) - 1 - int(cost[::-1].argmin())

    @property
    def eer(self) -> float:
        if not self.is_defined:
            return nan
        point = self.best_point("eer")
        return float(self.apcer[point] + self.bpcer[point]) / 2

    @property
    def auc(self) -> float:
        return float(-np.trapezoid(1 - self.bpcer, self.apcer)) + 0.0 if self.is_defined else nan

    @property
    def average_precision(self) -> float:
        return float(np.sum(np.diff(self.bpcer) * self.precision)) if self.is_defined else nan


@dataclass(frozen=True)
class Trials:
    """Scored presentations. A NaN score is a failure to acquire."""

    score: np.ndarray
    kind: np.ndarray  # 0 for bona fide, 1 + i for attack_types[i]
    attack_types: Sequence[str] = (ATTACK,)
    participant: np.ndarray | None = None  # numbered from 0

    @property
    def kinds(self) -> int:
        return 1 + len(self.attack_types)

    @cached_property
    def acquired(self) -> np.ndarray:
        return ~np.isnan(self.score)

    @cached_property
    def sorted_by_kind(self) -> list[np.ndarray]:
        return [np.sort(self.score[self.acquired & (self.kind == kind)]) for kind in range(self.kinds)]

    @cached_property
    def curve(self) -> Curve:
        bona_fide, *attacks = self.sorted_by_kind
        return Curve(bona_fide, np.sort(np.concatenate([np.empty(0), *attacks]), kind="stable"))

    def select(self, chosen: np.ndarray) -> "Trials":
        return Trials(self.score[chosen], self.kind[chosen], self.attack_types)

    def decided(self, threshold: float) -> np.ndarray:
        """With no threshold, nothing is."""
        return self.acquired & (not isnan(threshold))

    def wrong(self, threshold: float) -> np.ndarray:
        return self.decided(threshold) & ((self.score >= threshold) != (self.kind == 0))


def tally(trials: Trials, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Errors and scored presentations, for each kind."""
    errors = np.bincount(trials.kind[trials.wrong(threshold)], minlength=trials.kinds)
    return errors, np.bincount(trials.kind[trials.decided(threshold)], minlength=trials.kinds)


def error_rates(errors: np.ndarray, totals: np.ndarray, attack_types: Sequence[str]) -> dict[str, Any]:
    """Every rate that follows from a tally."""
    bpcer = _ratio(errors[0], totals[0])
    by_attack = {name: _ratio(errors[i], totals[i]) for i, name in enumerate(attack_types, start=1)}
    worst = max((rate for rate in by_attack.values() if not isnan(rate)), default=nan)
    pooled = _ratio(errors[1:].sum(), totals[1:].sum())
    accepted_bona_fide = totals[0] - errors[0]
    has_both_classes = not isnan(bpcer + pooled)
    return {
        "acer": (worst + bpcer) / 2,
        "apcer": worst,
        "bpcer": bpcer,
        "npcer": bpcer,
        "apcer_pooled": pooled,
        "apcer_by_attack": by_attack,
        "hter": (pooled + bpcer) / 2,
        "accuracy": 1 - _ratio(errors.sum(), totals.sum()),
        "precision": _ratio(accepted_bona_fide, accepted_bona_fide + errors[1:].sum()) if has_both_classes else nan,
        "recall": 1 - bpcer,
    }


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else nan

"""From a score to the probability of bona fide, by Platt's method."""

from typing import Any, NamedTuple

import numpy as np

from pad.rates.counting import Trials

_NEWTON_STEPS = 25
_RIDGE = 1e-6  # for scores that are all equal


class Probability(NamedTuple):
    """P(bona fide) = 1 / (1 + exp(-(slope * score + offset))), where both classes are equally common."""

    slope: float
    offset: float

    def of(self, scores: Any) -> Any:
        return np.exp(-np.logaddexp(0, -(self.slope * np.asarray(scores, float) + self.offset)))

    @property
    def formula(self) -> str:
        return f"1 / (1 + exp(-({self.slope!r} * score + {self.offset!r})))"


def fit_probability(trials: Trials) -> Probability | None:
    """From validation scores, or None if they lack a class. A higher score never has a lower probability."""
    usable = np.isfinite(trials.score)
    scores, is_bona_fide = trials.score[usable].astype(float), trials.kind[usable] == 0
    if is_bona_fide.all() or not is_bona_fide.any():
        return None
    people = np.arange(len(usable)) if trials.participant is None else trials.participant
    targets, weights = np.empty((2, len(scores)))
    for member, truth in ((is_bona_fide, 1), (~is_bona_fide, 0)):
        # Platt's targets keep a few well separated scores from claiming certainty. Frames of one person are not
        # independent, so they count as something between the people and the frames.
        count = np.sqrt(member.sum() * len(np.unique(people[usable][member])))
        targets[member], weights[member] = (truth * count + 1) / (count + 2), 0.5 / member.sum()
    centre, spread = scores.mean(), scores.std() or 1.0
    inputs, fitted = np.column_stack([(scores - centre) / spread, np.ones(len(scores))]), np.zeros(2)
    for _ in range(_NEWTON_STEPS):
        predicted = Probability(*fitted).of(inputs[:, 0])
        curvature = (inputs.T * (weights * predicted * (1 - predicted))) @ inputs + _RIDGE * np.eye(2)
        fitted += np.linalg.solve(curvature, inputs.T @ (weights * (targets - predicted))).clip(-1, 1)
    if fitted[0] <= 0:  # the scores tell nothing
        return Probability(0.0, 0.0)
    return Probability(float(fitted[0] / spread), float(fitted[1] - fitted[0] * centre / spread))

"""Error rates, thresholds and intervals (ISO/IEC 30107-3), in NumPy.

A presentation is accepted as bona fide when `score >= threshold`. A rate over no samples is NaN.
"""

from pad.rates.counting import Curve, Trials, error_rates, tally
from pad.rates.intervals import MIN_PARTICIPANTS, intervals, paired_intervals
from pad.rates.thresholds import choose_threshold

__all__ = [
    "MIN_PARTICIPANTS",
    "Curve",
    "Trials",
    "choose_threshold",
    "error_rates",
    "intervals",
    "paired_intervals",
    "tally",
]

"""How often the 95% intervals hold the truth when a person's frames are correlated, and how wide they are.

A second table gives the coverage and the power of paired intervals, beside those of SciPy's BCa bootstrap.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats import bootstrap

from pad.rates import Trials, intervals, paired_intervals

# People, error rate, and correlation within a person.
CASES = [(100, 0.1, 0.3), (30, 0.1, 0.3), (10, 0.1, 0.3), (5, 0.1, 0.3), (30, 0.02, 0.3), (30, 0.02, 0.8)]


class Quality(NamedTuple):
    coverage: float
    width: float  # the mean


def study(
    people: int, rate: float, correlation: float, repeats: int, frames: int = 50, seed: int = 0
) -> dict[str, Quality]:
    """Bona fide and one attack type err at `rate`, another at half of it, a second system at 1.5 times."""
    rng, truth = np.random.default_rng(seed), np.array([rate, rate, rate / 2])
    person, kind = (np.repeat(index.ravel(), frames) for index in np.indices((people, 3)))
    truths = {"bpcer": rate, "apcer": rate, "acer": rate, "acer difference": rate / 2}
    limits = []
    for _ in range(repeats):
        own = rng.normal(size=(people, 3))[person, kind] * correlation**0.5
        systems = []
        for factor in (1, 1.5):
            margin = own + rng.normal(size=len(kind)) * (1 - correlation) ** 0.5 - ndtri(factor * truth)[kind]
            systems.append(Trials(np.where(kind == 0, margin, -margin), kind, ("a", "b"), person))
        found = intervals(systems[0], 0) | {"acer difference": paired_intervals(systems[0], 0, systems[1], 0)["acer"]}
        limits.append([found[name] for name in truths])
    return {
        name: Quality(np.mean((low <= value) & (value <= high)), np.mean(high - low))
        for (name, value), (low, high) in zip(truths.items(), np.transpose(limits, (1, 2, 0)), strict=True)
    }


class PairedCase(NamedTuple):
    participant_count: int
    rates: tuple[float, float] = (0.06, 0.15)  # each system's error rate, in both classes
    affected_fraction: float = 1.0  # of participants. On the others, both systems make the same decisions.
    frame_count: int = 20  # the median for each participant and class
    frame_spread: float = 0.0  # the standard deviation of its logarithm


class PairedQuality(NamedTuple):
    coverage: float
    power: float  # how often the interval excludes 0
    width: float


PAIRED_CASES = [
    PairedCase(36),
    PairedCase(36, frame_count=3),
    PairedCase(36, frame_count=6, frame_spread=1.5),
    PairedCase(10),
    PairedCase(5),
    PairedCase(36, affected_fraction=0.2),
    PairedCase(36, affected_fraction=0.2, frame_count=10, frame_spread=1.0),
    PairedCase(15, affected_fraction=0.2),
    PairedCase(10, affected_fraction=0.2),
    PairedCase(10, rates=(0.1, 0.1)),
    PairedCase(30, rates=(0.03, 0.03), frame_count=1),
]
_PAIRED_CORRELATION = 0.3


def compute_pad_interval(first: Trials, second: Trials) -> list[float]:
    return paired_intervals(first, 0, second, 0)["hter"]


def compute_scipy_interval(first: Trials, second: Trials) -> list[float]:
    """For equally many frames of both classes. BCa is undefined for equal decisions, which counts as `[0, 0]`."""
    differences = np.bincount(first.participant, 1.0 * second.wrong(0) - first.wrong(0))
    with warnings.catch_warnings(action="ignore"):
        result = bootstrap(
            (differences, np.bincount(first.participant)),
            lambda errors, frames, axis: errors.sum(axis) / frames.sum(axis),
            paired=True,
            n_resamples=2000,
            rng=0,
        )
    return np.nan_to_num(result.confidence_interval).tolist()


def simulate_paired_studies(
    case: PairedCase, repeats: int, compute_interval: Callable[[Trials, Trials], list[float]] = compute_pad_interval
) -> PairedQuality:
    """For the difference in HTER. A participant who is hard for one system is equally hard for the other."""
    rng, count, limits = np.random.default_rng(0), case.participant_count, []
    difference = case.rates[1] - case.rates[0]
    for _ in range(repeats):
        frame_counts = np.ceil(case.frame_count * rng.lognormal(0, case.frame_spread, count)).astype(int)
        participant, kind = (np.repeat(index.ravel(), np.repeat(frame_counts, 2)) for index in np.indices((count, 2)))
        difficulty = rng.normal(size=(count, 2))[participant, kind] * _PAIRED_CORRELATION**0.5
        first, second = (
            difficulty + rng.normal(size=len(kind)) * (1 - _PAIRED_CORRELATION) ** 0.5 - ndtri(rate)
            for rate in (case.rates[0], case.rates[0] + difference / case.affected_fraction)
        )
        second = np.where((rng.random(count) < case.affected_fraction)[participant], second, first)
        systems = (
            Trials(np.where(kind == 0, margin, -margin), kind, ("a",), participant) for margin in (first, second)
        )
        limits.append(compute_interval(*systems))
    low, high = np.transpose(limits)
    return PairedQuality(
        np.mean((low <= difference) & (difference <= high)), np.mean((low > 0) | (high < 0)), np.mean(high - low)
    )


def format_paired_row(case: PairedCase, repeats: int) -> str:
    frames = f"{case.frame_count}{', uneven' if case.frame_spread else ''}"
    cells = [case.participant_count, frames, "{:.0%} and {:.0%}".format(*case.rates), f"{case.affected_fraction:.0%}"]
    for compute_interval in (compute_pad_interval, compute_scipy_interval):
        quality = simulate_paired_studies(case, repeats, compute_interval)
        cells += [f"{quality.coverage:.1%}", f"{quality.power:.0%}", f"{100 * quality.width:.1f}"]
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    for people, rate, correlation in CASES:
        found = study(people, rate, correlation, repeats=2000).values()
        cells = " | ".join(f"{own.coverage:.1%}, {100 * own.width:.1f}" for own in found)
        print(f"| {people} | {rate:.0%} | {correlation} | {cells} |", flush=True)
    print()
    for paired_case in PAIRED_CASES:
        print(format_paired_row(paired_case, repeats=2000), flush=True)

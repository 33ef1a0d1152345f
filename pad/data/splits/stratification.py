"""Dealing people into groups of given sizes, so that each group has both classes and a fair share of the samples."""

from collections.abc import Sequence

import numpy as np

_SWAPS = 2000
_EVENING_SWAPS = 1000
_UNEVEN = 0.2  # a group may hold this much more or less of a class than its share of the people


class InfeasibleSplitError(Exception):
    pass


def deal(
    samples: np.ndarray,
    sizes: Sequence[int],
    rng: np.random.Generator,
    latest: np.ndarray | None = None,
    balance: bool = False,
) -> np.ndarray:
    """A random group for each unit, then swaps until every group has both classes and what types it can.

    `samples` is (units, 2 + types): each unit's bona fide samples, attacks, and attacks of each type. No unit goes to
    a group after its `latest`. With `balance`, further swaps even out the samples of each class.
    """
    if min(sizes) < 1:
        raise InfeasibleSplitError
    holds = samples > 0
    latest = np.full(len(holds), len(sizes)) if latest is None else latest
    order, groups = rng.permutation(len(holds)), np.zeros(len(holds), int)
    for group in range(len(sizes) - 1, 0, -1):
        free = order[(groups[order] == 0) & (latest[order] >= group)]
        groups[free[-sizes[group] :]] = group
    held = _totals(holds, groups, len(sizes))
    # A class outweighs all types together, and a rare type goes to the first group, which trains.
    worth = np.ones(held.shape, int)
    worth[0], worth[:, :2] = 2, 2 * held.size
    for _ in range(_SWAPS):
        wanted = (held == 0) & ((held > 1).any(0) | ((worth > 1) & held.any(0)))
        if not wanted.any():
            break
        group, feature = rng.choice(np.argwhere(wanted))
        comes, goes = (rng.choice(np.flatnonzero(holds[:, feature])), rng.choice(np.flatnonzero(groups == group)))
        other = groups[comes]
        if group > latest[comes] or other > latest[goes]:
            continue
        after = _swapped(held, holds, groups, comes, goes)
        if worth[after == 0].sum() <= worth[held == 0].sum():
            held, groups[comes], groups[goes] = after, group, other
    if not held[:, :2].all():
        raise InfeasibleSplitError
    if balance:
        _even_out(samples, groups, latest, worth, rng.spawn(1)[0])
    return groups


def _even_out(
    samples: np.ndarray, groups: np.ndarray, latest: np.ndarray, worth: np.ndarray, rng: np.random.Generator
) -> None:
    """Swaps in `groups` that cost no class or type. It stops at even enough, so that seeds still differ."""
    held = _totals(samples, groups, len(worth))
    fair = np.bincount(groups)[:, None] / len(groups) * held[:, :2].sum(0)

    def unevenness(totals: np.ndarray) -> float:
        return float(np.square(np.maximum(np.abs(totals[:, :2] / fair - 1) - _UNEVEN, 0)).sum())

    for first, second in rng.integers(len(groups), size=(_EVENING_SWAPS, 2)):
        if not (now := unevenness(held)):
            break
        if groups[second] > latest[first] or groups[first] > latest[second]:
            continue
        after = _swapped(held, samples, groups, first, second)
        if unevenness(after) < now and worth[after == 0].sum() <= worth[held == 0].sum():
            held, groups[[first, second]] = after, groups[[second, first]]


def _totals(samples: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    return np.stack([samples[groups == group].sum(0) for group in range(count)])


def _swapped(
    held: np.ndarray, samples: np.ndarray, groups: np.ndarray, first: np.integer, second: np.integer
) -> np.ndarray:
    """The groups' totals if two units changed places."""
    after, change = held.copy(), samples[first].astype(int) - samples[second]
    after[groups[second]] += change
    after[groups[first]] -= change
    return after

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import bootstrap

from pad.rates import Trials, paired_intervals
from scripts.coverage_of_intervals import PairedCase, simulate_paired_studies


def make_trials(is_wrong, participant, kind):
    return Trials(np.where((kind == 0) != is_wrong, 1.0, -1.0), kind, ("print", "mask"), participant)


def make_systems(seed, participant_count, frame_count):
    rng = np.random.default_rng(seed)
    participant = np.repeat(range(participant_count), rng.integers(3, 4 + frame_count, participant_count))
    kind = np.arange(len(participant)) % 3
    return [make_trials(rng.random(len(kind)) < rate, participant, kind) for rate in (0.1, 0.3)]


SYSTEMS = st.builds(make_systems, st.integers(0, 999), st.integers(5, 40), st.integers(0, 30))


@given(SYSTEMS)
def test_equal_decisions_give_no_width(systems):
    trials = systems[1]
    rescaled = Trials(3 * trials.score + 1, trials.kind, trials.attack_types, trials.participant)
    assert list(paired_intervals(trials, 0, rescaled, 1).values()) == [[0, 0]] * 5


@given(SYSTEMS)
def test_swapping_the_systems_negates_the_interval(systems):
    forward, backward = (paired_intervals(first, 0, second, 0) for first, second in (systems, systems[::-1]))
    for name, (low, high) in forward.items():
        assert backward[name] == pytest.approx([-high, -low])


@pytest.mark.parametrize("case", [PairedCase(36), PairedCase(36, frame_count=6, frame_spread=1.5)], ids=str)
def test_6_percent_is_told_from_15_on_36_participants(case):
    quality = simulate_paired_studies(case, repeats=600)
    assert quality.power >= 0.9
    assert quality.coverage >= 0.93


@pytest.mark.parametrize(
    "case",
    [PairedCase(36, affected_fraction=0.2, frame_count=10, frame_spread=1), PairedCase(15, affected_fraction=0.2)],
)
def test_coverage_holds_when_one_participant_in_five_carries_the_difference(case):
    assert simulate_paired_studies(case, repeats=400).coverage >= 0.9


@pytest.mark.parametrize("affected_count", [1, 2, 3])
def test_a_difference_on_a_few_participants_is_not_significant(affected_count):
    participant, kind = np.repeat(range(36), 30), np.arange(36 * 30) % 3
    first, second = (make_trials(participant < count, participant, kind) for count in (0, affected_count))
    low, high = paired_intervals(first, 0, second, 0)["bpcer"]
    assert low < 0 < affected_count / 36 < high


def test_many_participants_give_scipys_interval():
    first, second = make_systems(0, 1500, 20)
    is_bona_fide = first.kind == 0
    sums = [
        np.bincount(first.participant, values * is_bona_fide) for values in (1.0 * second.wrong(0) - first.wrong(0), 1)
    ]
    expected = bootstrap(
        sums, lambda errors, frames, axis: errors.sum(axis) / frames.sum(axis), paired=True, n_resamples=2000, rng=0
    )
    assert paired_intervals(first, 0, second, 0)["bpcer"] == pytest.approx(expected.confidence_interval, abs=0.002)


def test_a_class_without_scores_has_no_limits():
    first, second = make_systems(0, 10, 5)
    refusing = Trials(np.where(second.kind == 0, np.nan, second.score), second.kind, ("a", "b"), second.participant)
    limits = paired_intervals(first, 0, refusing, 0)
    assert np.isnan([limits["bpcer"], limits["acer"]]).all()
    assert np.isfinite(limits["apcer"]).all()
    assert paired_intervals(first, 0, second, np.nan) is None

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from pad.rates import Trials, intervals
from scripts.coverage_of_intervals import study


@pytest.mark.parametrize("case", [(30, 0.1, 0.3), (5, 0.1, 0.3), (30, 0.02, 0.8)], ids=str)
def test_coverage_reaches_93_percent_when_frames_are_correlated(case):
    for name, quality in study(*case, repeats=600).items():
        assert quality.coverage >= 0.93, name


@pytest.mark.parametrize(
    ("case", "korn_graubard"),
    [((30, 0.1, 0.3), [0.089, 0.088, 0.063, 0.042]), ((30, 0.02, 0.3), [0.031, 0.032, 0.023, 0.023])],
    ids=str,
)
def test_coverage_is_not_bought_with_width(case, korn_graubard):
    """The reference is the mean width of Korn and Graubard's intervals in the same studies."""
    widths = [quality.width for quality in study(*case, repeats=300).values()]
    assert np.all(np.divide(widths, korn_graubard) <= 1.3)


@given(
    seed=st.integers(0, 999), people=st.integers(5, 40), frames=st.integers(1, 30), rate=st.sampled_from([0, 0.05, 0.5])
)
def test_more_errors_never_lower_a_limit(seed, people, frames, rate):
    rng = np.random.default_rng(seed)
    person = np.repeat(range(people), rng.integers(1, 3 * frames + 1, people))
    kind, is_wrong = rng.integers(3, size=len(person)), rng.random(len(person)) < rate
    limits = []
    for more in (False, np.arange(len(person)) == 0, person == 0, (person == 0) | (rng.random(len(person)) < 0.06)):
        found = intervals(Trials(np.where((kind == 0) != (is_wrong | more), 1.0, -1.0), kind, ("a", "b"), person), 0)
        limits.append([*found.pop("apcer_by_attack").values(), *found.values()])
    assert not (np.diff(limits, axis=0) < -1e-12).any()


def perfect(people):
    person, kind = np.repeat(range(people), 200), np.tile([0, 1], 100 * people)
    return Trials(1.0 - 2 * kind, kind, ("print",), person)


def test_no_errors_is_not_certainty():
    low, high = intervals(perfect(30), 0)["bpcer"]
    assert low == 0
    assert 10 * binomtest(0, 3000).proportion_ci().high < high < binomtest(0, 30).proportion_ci().high


def test_too_few_people_get_no_interval():
    assert intervals(perfect(4), 0) is None


@pytest.mark.parametrize(("errors", "people"), [(40, 400), (0, 30), (3, 8), (50, 20_000)])
def test_with_one_frame_each_it_is_the_binomial_interval(errors, people):
    trials = Trials(np.where(np.arange(people) < errors, -1.0, 1.0), np.zeros(people, int), (), np.arange(people))
    assert intervals(trials, 0)["bpcer"] == pytest.approx(binomtest(errors, people).proportion_ci(), rel=0.08)

"""Probabilities, and the thresholds that are made for few people."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.calibration import _sigmoid_calibration

from pad.rates import Trials, choose_threshold
from pad.rates.one_class import AIMED_BPCER, bona_fide_threshold
from pad.rates.probability import fit_probability


def trials(real, attacks, people=None):
    scores, kinds = np.concatenate([real, attacks]), np.repeat([0, 1], [len(real), len(attacks)])
    return Trials(scores.astype(float), kinds, participant=np.arange(len(scores)) % (people or len(scores)))


def test_it_is_platts_method_for_independent_samples():
    rng = np.random.default_rng(0)
    own = trials(rng.normal(3, 2, 40), rng.normal(0, 2, 40))
    np.testing.assert_allclose(
        fit_probability(own), np.negative(_sigmoid_calibration(own.score, own.kind == 0)), atol=1e-3
    )


def test_it_finds_the_true_odds_whatever_the_classes_sizes():
    rng = np.random.default_rng(0)
    found = fit_probability(trials(rng.normal(6, 2, 3000), rng.normal(2, 2, 60_000)))
    np.testing.assert_allclose(found, (1, -4), rtol=0.05)  # the log of the two densities' ratio


@given(*[st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=20)] * 2)
def test_it_is_finite_and_never_falls_with_the_score(real, attacks):
    found = fit_probability(trials(real, attacks))
    probabilities = found.of(np.sort([*real, *attacks]))
    assert found.slope >= 0
    assert ((probabilities >= 0) & (probabilities <= 1)).all()


def test_few_people_claim_less_and_one_class_claims_nothing():
    real, attacks = np.linspace(4, 6, 50), np.linspace(-6, -4, 50)
    assert fit_probability(trials(real, attacks, people=2)).of(5) < 0.95 < fit_probability(trials(real, attacks)).of(5)
    assert fit_probability(trials(real, [np.nan])) is None


@pytest.mark.parametrize(("high_attacks", "people", "expected"), [(2, 4, 0), (3, 4, 1.5), (2, 10, 1.5), (4, 1, 1.5)])
def test_a_preferred_threshold_is_left_only_for_more_than_one_persons_errors(high_attacks, people, expected):
    attacks = np.where(np.arange(10) < high_attacks, 1.0, -1.0)
    assert choose_threshold(trials(np.full(10, 2.0), attacks, people), "prefer=0") == expected


def test_a_preferred_threshold_that_rejects_everybody_is_not_kept():
    assert choose_threshold(trials([0.1, 0.3], [0.1, 0.3]), "prefer=1") == pytest.approx(0.2)


@pytest.mark.parametrize("people", [1, 5])
def test_a_threshold_from_bona_fide_alone_loses_about_its_aim_of_new_people(people):
    rng = np.random.default_rng(0)

    def faces(count, frames, level):
        return trials(np.tile(rng.normal(level, 1, count), frames) + rng.normal(0, 0.7, count * frames), [], count)

    lost = [
        np.mean(faces(200, 1, -3).score < bona_fide_threshold(faces(people, 15 // people, -3), faces(12, 10, 2)))
        for _ in range(300)
    ]
    assert AIMED_BPCER / 2 < np.mean(lost) < 2.2 * AIMED_BPCER

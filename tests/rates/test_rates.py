import json
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, precision_score, roc_auc_score

from pad.metrics import ACER, APCER, BPCER, NPCER
from pad.rates import Trials, choose_threshold
from pad.runs.results import rates_at
from tests.support import ROOT, shared

SCORE = st.one_of(st.integers(-3, 3).map(float), st.floats(-5, 5, width=32), st.sampled_from([np.inf, -np.inf, np.nan]))
SAMPLES = st.lists(st.tuples(SCORE, st.integers(0, 2)), max_size=40).map(lambda rows: [(0.5, 0), (-0.5, 1), *rows])
CRITERIA = st.sampled_from(["eer", "min-hter", "apcer=20%", "bpcer=0.2", "apcer=0", "fixed=1"])


def trials(samples):
    return Trials(*map(np.array, zip(*samples, strict=True)), ("print", "mask"))


def counted(samples, threshold):
    """BPCER, worst APCER and pooled APCER, the slow way."""
    accepted = [[score >= threshold for score, own in samples if own == kind and score == score] for kind in range(3)]
    worst = max(np.mean(own) for own in accepted[1:] if own)
    return 1 - np.mean(accepted[0]), worst, np.mean(accepted[1] + accepted[2])


@pytest.mark.parametrize("system", ["auxiliary", "quality_rbf"])
def test_real_scores_give_bobs_thresholds_and_rates(system, cli):
    folder = shared(f"scores/{system}")
    for criterion, expected in json.loads((folder / "expected.json").read_text())["criteria"].items():
        files = folder / "scores-dev.csv", folder / "scores-eval.csv"
        options = "--criterion", criterion, "--allow", "different_people"  # claimed_id names a source data set
        result = json.loads(cli("metrics", *files, *options, "--json").out)
        assert result["threshold"] == pytest.approx(expected["threshold"], abs=1e-12)
        for ours, theirs in ((result["val"], expected["dev"]), (result["test"], expected["eval"])):
            assert ours["apcer_by_attack"] == pytest.approx(theirs["apcer_per_species"])
            assert ours["apcer"] == pytest.approx(theirs["apcer_worst"])
            for name in ("bpcer", "apcer_pooled", "acer", "hter"):
                assert ours[name] == pytest.approx(theirs[name])


def test_bob_reads_our_score_files_and_gives_our_figures(nir_run, cli):
    if not (python := ROOT / ".venv-bob/bin/python").exists():
        pytest.skip("bob.pad.base is not installed: make .venv-bob/.installed")
    files = nir_run.folder / "scores-val.csv", nir_run.folder / "scores-test.csv"
    answers = json.loads(subprocess.check_output([python, ROOT / "scripts/bob_rates.py", *files]))
    assert answers["eer"]["threshold"] == pytest.approx(nir_run.result["threshold"])
    for criterion, theirs in answers.items():
        ours = json.loads(cli("metrics", *files, "--criterion", criterion, "--json").out)
        assert theirs == pytest.approx({name: (ours | ours["test"])[name] for name in theirs})


@given(SAMPLES, CRITERIA, st.randoms())
def test_rates_are_direct_counts_in_any_order_and_any_number_of_passes(samples, criterion, random):
    threshold = choose_threshold(trials(samples), criterion)
    rates = rates_at(trials(samples), threshold)
    assert np.isfinite(threshold)
    assert (rates["bpcer"], rates["apcer"], rates["apcer_pooled"]) == pytest.approx(counted(samples, threshold))
    again = trials(random.sample(samples * 3, 3 * len(samples)))
    assert choose_threshold(again, criterion) == threshold
    assert rates_at(again, threshold)["acer"] == pytest.approx(rates["acer"])


@given(SAMPLES)
def test_no_other_threshold_meets_a_criterion_better(samples):
    samples = [(score, kind) for score, kind in samples if np.isfinite(score)]
    others = [counted(samples, score) for score in [*(score for score, _ in samples), 99]]

    def at(criterion):
        return counted(samples, choose_threshold(trials(samples), criterion))

    assert abs(at("eer")[0] - at("eer")[2]) == pytest.approx(min(abs(b - a) for b, _, a in others))
    assert at("min-hter")[0] + at("min-hter")[2] == pytest.approx(min(b + a for b, _, a in others))
    assert at("apcer=20%")[1] <= 0.2 + 1e-9
    assert at("bpcer=20%")[0] == pytest.approx(max(b for b, _, _ in others if b <= 0.2 + 1e-9))


@given(SAMPLES)
def test_auc_ap_and_precision_are_scikit_learns(samples):
    own = trials([(np.clip(score, -9, 9), kind) for score, kind in samples if score == score])
    assert own.curve.auc == pytest.approx(roc_auc_score(own.kind == 0, own.score))
    assert own.curve.average_precision == pytest.approx(average_precision_score(own.kind == 0, own.score))
    assert rates_at(own, 0)["precision"] == pytest.approx(precision_score(own.kind == 0, own.score >= 0))


@given(SAMPLES, st.integers(1, 9))
def test_torchmetrics_count_alike_at_any_batch_size(samples, size):
    scores, kinds = map(torch.tensor, zip(*samples, strict=True))
    bpcer, apcer, _ = counted(samples, 1.0)
    for metric, expected in ((APCER, apcer), (BPCER, bpcer), (NPCER, bpcer), (ACER, (apcer + bpcer) / 2)):
        metric = metric(threshold=1.0)
        for part, kind in zip(scores.split(size), kinds.split(size), strict=True):
            metric(part, kind == 0, kind - 1)
        assert float(metric.compute()) == pytest.approx(expected)


def test_torchmetrics_leave_a_missing_class_undefined():
    scores, labels = torch.tensor([0.2, -0.1]), torch.ones(2, dtype=torch.bool)
    assert APCER()(scores, labels).isnan()
    assert ACER()(scores, labels).isnan()
    assert BPCER()(scores, labels) == 0.5

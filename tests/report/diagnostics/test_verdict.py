"""Verdicts, groups and calibration, from score files in which we decide what is wrong."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.calibration import calibration_curve

from pad.config.run import Run
from pad.report.diagnostics.findings import condition_tables, contenders, of_100, thirds
from pad.report.diagnostics.pooled_results import PooledResults
from pad.report.diagnostics.sections import reliability, reliability_of
from pad.report.diagnostics.verdict import verdict_of
from pad.report.sweep import SweepReport
from pad.runs.results import assess
from tests.report.made_up import sound, stored

QUALITY = {"noise": "dimmed", "severity": 2.0, "attacks_accepted": 0.3, "rise": 0.2, "bona_fide_lost": 0.11}


def verdict(folder, table, **more):
    return verdict_of(PooledResults([stored(folder, table, **more)]))


def test_refusals_count_against_real_faces_and_stop_attacks(tmp_path):
    table = sound().assign(score=lambda own: np.where(own["is_bonafide"], 1.0, -1.0))
    table.loc[0:59, "score"] *= -1  # 30 of each class are wrong
    table.loc[60:89, "score"] = np.nan  # and 15 refused
    text = str(verdict(tmp_path, table))
    assert "turns away 15 (45 of 300 in the test, including 15 that" in text
    assert "lets through 10 (30 of 300" in text
    assert "95% confidence, from the 20 participants" in text


def test_a_missing_class_and_few_people_are_said(tmp_path):
    text = str(verdict(tmp_path, sound(people=3).query("is_bonafide")))
    assert "no attacks, so it cannot tell" in text
    assert "only 3 participants" in text
    assert "lets through" not in text
    assert "Warning" not in text
    assert [of_100(rate) for rate in (0, 0.001, 0.999, 1)] == ["0", "fewer than 1", "more than 99", "100"]


@pytest.mark.parametrize(("people", "seed"), [(20, 0), (20, 1), (6, 2), (3, 3), (1, 4)])
def test_a_sound_model_gets_no_warning(people, seed, tmp_path):
    assert verdict(tmp_path, sound(people, seed)).warnings == []


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"border_score": lambda own: own["score"] + 0.1}, "about as well as the model: the crop's border alone"),
        ({"brightness_score": lambda own: own["score"] + 3 * own["sharpness"]}, "may lean on: brightness alone"),
        ({"score": lambda own: own["score"] + 2}, "threshold is more at fault"),
        ({"score": lambda own: own["score"].mask(own["is_bonafide"] & (own["brightness"] < -1))}, "the darkest crops"),
        ({"score": lambda own: own["score"].mask(own["face_size"] > 1, 3)}, "the largest crops"),
        ({"noisy": lambda own: own["score"] + 3 * own["sharpness"]}, "Noise makes it"),
        ({"score": lambda own: own["border_score"]}, "from guessing"),
    ],
)
def test_each_fault_gets_its_own_warning_and_no_other(fault, words, tmp_path):
    (warning,) = verdict(tmp_path, sound().assign(**fault)).warnings
    assert words in warning.headline


def test_one_odd_person_among_three_is_no_weak_spot(tmp_path):
    table = sound(people=3)
    table.loc[:29, ["score", "brightness"]] = -9
    assert not any("concentrate" in str(own) for own in verdict(tmp_path, table).warnings)


def test_a_threshold_for_a_target_is_not_blamed(tmp_path):
    assert verdict(tmp_path, sound(), threshold=2, criterion="apcer=1%").warnings == []


def test_groups_keep_ties_together_and_count_each_class(tmp_path):
    assert [group.span for group in thirds(np.array([7, 1, 1, 1, 1, 1, 9, np.nan, 1200]))] == ["1", "7 to 1,200"]
    table = sound(people=2).assign(brightness=np.arange(60.0), score=1.0)
    table.loc[:9, "score"] = -1
    rows = condition_tables(PooledResults([stored(tmp_path, table)]))[0].rows
    assert rows[:2] == [["0 to 19", "10", "50.0", "10", "50.0"], ["20 to 39", "10", "0.0", "10", "100.0"]]


def test_reliability_is_that_of_equally_common_classes():
    random = np.random.default_rng(0)
    truth = np.arange(900) < 300
    probabilities = expit(random.normal(size=900) + 2 * truth - 1)
    found = reliability(np.append(probabilities, np.nan), np.append(truth, True))
    doubled = np.append(np.arange(900), np.arange(300))
    observed, predicted = calibration_curve(truth[doubled], probabilities[doubled], n_bins=10)
    np.testing.assert_allclose([found.observed, found.predicted], [observed, predicted])
    shares = np.histogram(probabilities[doubled], 10, (0, 1))[0] / 1200
    assert found.error == pytest.approx(shares @ abs(observed - predicted))
    assert (found.bona_fide.sum(), found.attacks.sum()) == (300, 600)
    assert reliability(probabilities[:300], truth[:300]) is None


def test_folds_with_other_scales_pool_decisions_and_probabilities(tmp_path):
    first, second = sound(), sound(seed=1)
    runs = [
        stored(tmp_path / "a", first, probability={"slope": 4, "offset": 0}),
        stored(tmp_path / "b", second.eval("score = 10 * score + 90"), 90, probability={"slope": 0.4, "offset": -36}),
    ]
    both = stored(tmp_path / "c", pd.concat([first, second]), probability={"slope": 4, "offset": 0})
    pooled, whole = PooledResults(runs), PooledResults([both])
    assert pooled.outcome == whole.outcome
    assert reliability_of(pooled).error == pytest.approx(reliability_of(whole).error)
    assert contenders(pooled)[0].auc > 0.99


def test_a_grid_of_split_seeds_is_repeats_and_not_arms(tmp_path):
    entries = []
    for arm, seed, refused in [("a", "1", 30), ("a", "2", 90), ("b", "1", 0), ("b", "2", 0)]:
        table = sound().assign(score=lambda own: np.where(own["is_bonafide"], 1.0, -1.0))
        table.loc[: 2 * refused - 1, "score"] = np.nan
        table.loc[599, "score"] = 1 if arm == "b" else -1
        stored(tmp_path / f"{arm}{seed}", table)
        entries.append({"id": f"{arm}{seed}", "arm": f"{arm}, {seed}", "place": [arm, seed], "fold": 0, "seed": 0})
    plan = {"name": "s", "axes": ["arm", "split.seed"], "baseline": "b, 1", "rates": ["acer"], "paper": []}
    Run(tmp_path).write("sweep", plan | {"runs": entries})
    report = SweepReport(tmp_path)
    page, summary = report.write().read_text(), json.loads((tmp_path / "summary.json").read_text())
    assert list(report.changes) == ["a"]
    assert [own["test_hter_with_refusals"] for own in summary["arms"][:2]] == pytest.approx([0.05, 0.15])
    assert summary["over_split_seeds"][0]["test_hter_with_refusals"] == pytest.approx(0.1)
    assert "arm 'a', which did best on the common validation set" in summary["verdict"]
    assert "turns away 20 (120 of 600" in page
    assert "| a | clean | 5.0 | 15.0 |" in (tmp_path / "table.md").read_text()


@pytest.fixture
def copied(nir_run, tmp_path):
    return Run(shutil.copytree(nir_run.folder, tmp_path / "run"))


def test_the_page_leads_with_the_verdict_and_ends_with_the_ids(copied, cli):
    copied.write("result", copied.result | {"probability": {"slope": 1.0, "offset": 0.0}})
    copied.write("evaluation", {"quality": [QUALITY | {"noise": "<i>"}, QUALITY | {"rise": None}]})
    cli("report", copied.folder)
    page = (copied.folder / "report.html").read_text()
    parts = ("Of 100 real", "&lt;i&gt;&#39; at severity 2", "Test ACER", "border alone</td>", "calibration error")
    places = [page.index(part) for part in (*parts, "Worse pictures", "sim0-")]
    assert places == sorted(places)
    assert "<i>" not in page


def test_a_model_with_no_test_shows_its_summary_and_no_rate_of_its_own(copied, cli):
    result, val = copied.result, copied.scores("val").query("is_bonafide")
    for file in ("scores-test.csv", "scores-test-noisy.csv", "audit.csv"):
        (copied.folder / file).unlink()
    copied.write_scores("val", val)
    copied.write_table("split", copied.table("split").query("split == 'val'"))
    copied.write("training", {"history": []})
    kept = {key: result[key] for key in ("id", "splits", "caveats")}
    estimate = {"summary": "So the folds say.", "test": result["test"], "test_noisy": result["test_noisy"]}
    copied.write("result", kept | assess({"val": val}, "bpcer=5%") | {"estimate": estimate})
    cli("report", copied.folder, "--gallery")
    page = (copied.folder / "report.html").read_text()
    assert page.index("So the folds say.") < page.index("Estimate from cross-validation")
    assert not any(words in page for words in ("Test ACER", "Of 100", "Worst errors"))
    assert "no test split" in cli("compare", copied.folder, copied.folder, status=2).err

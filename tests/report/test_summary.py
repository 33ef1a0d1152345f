"""What the terminal shows after a run or a sweep."""

import shutil

import numpy as np
import pytest

from pad.config.run import Run
from pad.report.arms import Arm
from pad.report.summary import run_summary, sweep_summary
from pad.report.sweep import SweepReport
from pad.workflows.finalize import _estimate
from tests.report.made_up import sound, stored

OVERLAP = "People were not kept apart. So the rates may be optimistic. Groups stand in for them."


@pytest.fixture
def shown(capsys, tmp_path, monkeypatch):
    """The text of a summary, which must be short, with its lines and columns run together."""
    monkeypatch.chdir(tmp_path)

    def show(summary, most_lines=14):
        summary.show()
        text = capsys.readouterr().out
        assert len(text.splitlines()) <= most_lines
        assert max(map(len, text.splitlines())) <= 80
        assert "\x1b" not in text
        return " ".join(text.split())

    return show


def with_errors(count, **options):
    """The first `count` samples of each class are wrong."""
    table = sound(**options).assign(score=lambda own: np.where(own["is_bonafide"], 1.0, -1.0))
    table.loc[: 2 * count - 1, "score"] *= -1
    return table


def swept(folder, runs, unfinished=()):
    """`runs` has an arm, a table and further facts for each."""
    entries = []
    for index, (arm, table, facts) in enumerate([*runs, *((arm, None, None) for arm in unfinished)]):
        fold = sum(entry["arm"] == arm for entry in entries)
        entries.append({"id": str(index), "arm": arm, "place": [arm], "fold": fold, "seed": 0})
        if table is not None:
            stored(folder / str(index), table, **facts)
    plan = {"name": "s", "axes": ["arm"], "baseline": runs[0][0], "rates": ["acer"], "paper": [], "runs": entries}
    Run(folder).write("sweep", plan)
    return sweep_summary(SweepReport(folder))


def test_a_run_shows_its_rates_refusals_and_caveats(shown, tmp_path):
    table = with_errors(25)
    table.loc[500::2, "score"] = np.nan
    text = shown(run_summary(stored(tmp_path / "my run", table, caveats=[OVERLAP])))
    assert "real faces rejected 10.0 [" in text  # 25 of the 250 with a score
    assert "worst type 8.3 [" in text
    assert "Real faces refused 50 of 300 50 of 300" in text
    assert "95% intervals over 20 participants" in text
    assert "Note: People were not kept apart. So the rates may be optimistic. All" in text
    assert text.endswith("pad report 'my run'")
    assert "report.html" not in text


def test_a_missing_class_and_missing_intervals_are_explained(shown, tmp_path):
    text = shown(run_summary(stored(tmp_path, sound(people=3).query("is_bonafide"))), most_lines=15)
    assert "worst type n/a n/a" in text
    assert "test: no attack sample has a score" in text
    assert "no intervals, since they need 5 participants and it has 3" in text
    assert "Brackets" not in text


def test_a_shortcut_is_named_even_behind_two_graver_warnings(shown, tmp_path):
    table = sound().eval("noisy = score + 4 * face_size").eval("brightness_score = score + 3 * sharpness")
    table = table.assign(score=table["score"].mask(table["is_bonafide"] & (table["brightness"] < -1)))
    text = shown(run_summary(stored(tmp_path, table)), most_lines=15)
    assert text.count("Warning:") == 3
    assert "may lean on: brightness alone" in text


def test_videos_are_told_from_frames(shown, tmp_path):
    table = with_errors(15).assign(video=lambda own: own["claimed_id"] + own["attack_type"])
    text = shown(run_summary(stored(tmp_path, table)))
    assert "Error rates by frame" in text
    assert "ACER by video 5.0 [" in text  # one person of twenty


def test_a_final_model_shows_the_rates_and_warnings_of_its_cross_validation(shown, tmp_path):
    table = with_errors(30).assign(border_score=lambda own: own["score"])
    fold = stored(tmp_path / "fold", table)
    fold.write("run", {"id": "x", "data": "", "start": None})
    estimate = _estimate(Arm("a", ["a"], 1, {(0, 0): fold}), arm_count=3)
    text = shown(run_summary(stored(tmp_path / "final", sound(), test=None, estimate=estimate)), most_lines=16)
    assert "the mean of those two 10.0 [" in text
    assert "chosen among 3, which makes this somewhat optimistic" in text
    assert "Warning: A shortcut does about as well as the model" in text


def test_folds_are_pooled_and_their_notes_said_once(shown, tmp_path):
    runs = [
        ("base", with_errors(count, seed=fold), {"domain": name, "caveats": [f"The test is on camera '{name}'."]})
        for fold, (name, count) in enumerate([("a", 30), ("b", 0)])
    ]
    text = shown(swept(tmp_path, runs, unfinished=["base"]))
    assert "Pooled over 2 runs" in text
    assert "the mean of those two 5.0 [" in text
    assert "over 40 participants" in text
    assert "left out: a 10.0, b 0.0." in text
    assert "Only 2 of the 3 runs have finished." in text
    assert "The test is on camera 'a'. (1 more like it.)" in text


def test_many_arms_are_cut_to_the_baseline_and_the_best_on_validation(shown, tmp_path):
    runs = [(f"arm\x1b{count:02}", with_errors(count, people=5), {}) for count in range(12, 0, -1)]
    text = shown(swept(tmp_path, runs), most_lines=18)
    assert [count for count in range(1, 13) if f"arm {count:02} " in text] == [*range(1, 10), 12]
    assert "10 of 12 arms" in text
    assert "Best on validation: arm 01." in text


def test_the_command_that_it_names_prints_the_rest(nir_run, shown, cli, tmp_path):
    run = Run(shutil.copytree(nir_run.folder, tmp_path / "run"))
    assert shown(run_summary(run), most_lines=20).endswith("and a report: pad report run")
    everything = cli("report", "run").out
    assert all(words in everything for words in ("validation", "AUC", "APCER of paper", *run.result["notes"]))
    assert "Report: run/report.html" in shown(run_summary(run), most_lines=20)

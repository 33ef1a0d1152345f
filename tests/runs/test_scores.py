"""`pad metrics` on score files as they come."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from tests.data.spellings import SPELLINGS

HEADER = "claimed_id,test_label,is_bonafide,attack_type,score\n"
CLEAN = HEADER + "".join(
    f"p{i % 6},v{i % 4}/é {i}.png,{i % 3 == 0},{['', 'print', 'mask'][i % 3]},{1.25 - i % 3 + i / 16}\n"
    for i in range(36)
)


@pytest.fixture
def metrics(cli, tmp_path):
    def run(*contents, options=("--json",), status=0):
        files = [tmp_path / f"{index}.csv" for index in range(len(contents))]
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        ended = cli("metrics", *files, *options, status=status)
        return ended.err if status else json.loads(ended.out) if "--json" in options else ended.out

    return run


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_gives_the_same(metrics, spelling):
    assert metrics(SPELLINGS[spelling](CLEAN)) == metrics(CLEAN)


def test_row_order_and_letter_case_change_nothing(metrics):
    rows = CLEAN.splitlines(keepends=True)[:0:-1]
    assert metrics(
        HEADER
        + "".join(rows)
        .replace("print", "Print", 3)
        .replace("True", "TRUE")
        .replace("mask", "mask.", 1)
        .replace(",-", ",\N{MINUS SIGN}")
    ) == metrics(CLEAN)


@pytest.mark.parametrize(("kept", "defined", "undefined"), [("True", "bpcer", "apcer"), ("False", "apcer", "bpcer")])
def test_a_missing_class_is_undefined_and_said(metrics, kept, defined, undefined):
    one_class = HEADER + "".join(row for row in CLEAN.splitlines(keepends=True) if kept in row)
    one_class = one_class.replace("\np", "\nq")
    result = metrics(CLEAN, one_class)
    assert [result["test"][name] for name in (undefined, "acer", "hter", "eer", "auc")] == [None] * 5
    assert result["test"][defined] is not None
    assert "undefined" in " ".join(result["notes"])
    unfitted = metrics(one_class, CLEAN)
    assert (unfitted["threshold"], unfitted["test"]["bpcer"], unfitted["test"]["apcer"]) == (None, None, None)
    assert "n/a" in metrics(CLEAN, one_class, options=())


def test_failures_are_counted_and_in_no_rate(metrics):
    result = metrics(CLEAN + "p1,a,False,replay,nan\np1,b,False,replay,\np2,c,True,NA,NA\n")
    assert result["val"]["failures"] == {"bona_fide": 1, "attack": 2, "by_attack": {"mask": 0, "print": 0, "replay": 2}}
    assert result["val"]["apcer_by_attack"]["replay"] is None
    assert result["val"]["acer"] == metrics(CLEAN)["val"]["acer"]
    assert "no replay attack was acquired" in " ".join(result["notes"])


def test_it_says_what_makes_the_rates_optimistic(metrics):
    assert "fitted on the scores that are reported" in metrics(CLEAN)["notes"][-1]
    assert "share 6 participants" in metrics(CLEAN, CLEAN, options=("--json", "--allow", "overlap"))["notes"][-1]
    assert metrics(CLEAN, CLEAN.replace("\np", "\nq"))["notes"] == []


def test_the_same_participants_in_both_files_are_refused(metrics):
    message = metrics(CLEAN, CLEAN.replace(",v", ".,w"), status=2)
    assert re.search(r"0\.csv and \S+1\.csv share 6 participants", message)
    for waiver in ("--allow overlap", "--allow different_people"):
        assert waiver in message
        assert waiver in metrics(CLEAN, CLEAN, options=("--json", *waiver.split()))["notes"][-1]


def test_the_same_samples_in_files_without_ids_are_refused(metrics):
    anonymous = re.sub(r"(?m)^\w+,", "", CLEAN)
    assert "share 36 samples" in metrics(anonymous, anonymous, status=2)
    metrics(anonymous, anonymous.replace(".png", ".jpg"))


def test_ids_made_from_files_give_no_intervals(metrics):
    file_ids = HEADER + "".join(f"{index}{row}" for index, row in enumerate(CLEAN.splitlines(keepends=True)[1:]))
    result = metrics(file_ids)
    assert result["val"]["intervals"] is None
    assert result["val"]["acer"] == metrics(CLEAN)["val"]["acer"]
    assert "36 of the 36 ids have only one file" in " ".join(result["notes"])
    allowed = metrics(file_ids, options=("--json", "--allow", "single_samples"))
    assert allowed["val"]["intervals"]
    assert "With --allow single_samples" in " ".join(allowed["notes"])


def test_an_accent_saved_in_another_unicode_form_is_the_same_person(metrics):
    composed, decomposed = (CLEAN.replace("\np", f"\n{letter}") for letter in ("\u00e9", "e\u0301"))
    assert "share 6 participants" in metrics(composed, decomposed, status=2)
    assert metrics(composed + decomposed.removeprefix(HEADER))["val"]["participants"] == 6


def test_upside_down_scores_are_noticed_and_can_be_flipped(metrics, tmp_path):
    expected = metrics(CLEAN)
    flipped = pd.read_csv(tmp_path / "0.csv").eval("score = -score").to_csv(index=False)
    assert "--flip" in " ".join(metrics(flipped)["notes"])
    assert metrics(flipped, options=("--json", "--flip")) == expected


def test_a_video_of_few_frames_gets_its_lowest_score(metrics):
    rows = "a,v/1,True,,3\na,v/2,True,,1\na,v/3,True,,nan\na,w/1,True,,-1\na,w/2,True,,9\na,x/1,False,print,nan\n"
    block = metrics(HEADER + rows, options=("--json", "--per-video", "--threshold", "1"))["val"]
    assert (block["bpcer"], block["scored"]["bona_fide"], block["failures"]["attack"]) == (0.5, 2, 1)


@pytest.mark.parametrize("scores", [[1, 1, 1, 1], [np.inf, 0, -np.inf, np.inf], [np.inf, np.inf, -np.inf, -np.inf]])
def test_extreme_scores_give_a_finite_threshold(metrics, scores):
    result = metrics(HEADER + "".join(f"p,{i},{i < 2},,{score}\n" for i, score in enumerate(scores)))
    assert result["val"]["bpcer"] == np.mean(np.array(scores[:2]) < result["threshold"])
    assert result["val"]["apcer"] == np.mean(np.array(scores[2:]) >= result["threshold"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("p,a,maybe,,1", "row 38: is_bonafide 'maybe'"),
        ("p,a,True,,high", "row 38: score 'high' is not a number"),
        ('p,a,True,,"1,234"', "row 38: the comma"),
        ("p,a,True,,0,5", "row 38: more cells"),
        ("p,a,True,,0,5,6,7", "row 38: more cells"),
        ('p,"a,True,,0', "row 38: more cells than the header has, or an unclosed quote"),
    ],
)
def test_a_bad_row_is_named(metrics, row, message):
    assert message in metrics(f"{CLEAN}{row}\n", status=2)


def test_names_stay_text_in_markdown_and_latex(metrics):
    hostile = CLEAN.replace("mask", r"<b>|\input{x}%")
    assert r"\<b\>\|\\input{x}%" in metrics(hostile, options=("--format", "markdown"))
    assert r"\textbackslash{}input\{x\}\%" in metrics(hostile, options=("--format", "latex"))

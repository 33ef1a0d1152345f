"""A column or label that plainly means something is understood or refused by name."""

import json

import numpy as np
import pytest

from pad.data.checks.validation import vet_manifest
from pad.data.manifest.manifest import read_manifest
from pad.errors import PadError
from tests.support import TINY, rows_of, saved

SCORES = "claimed_id,is_bonafide,attack_type,score\na,1,,1\nb,0,print,-1\nc,0,print,-1\nd,0,print,-1\ne,0,mask,1\n"


@pytest.fixture
def metrics(cli, tmp_path):
    def run(text, *options, status=0):
        (tmp_path / "s.csv").write_text(text)
        ended = cli("metrics", tmp_path / "s.csv", "--threshold", 0, "--json", *options, status=status)
        return ended.err if status else json.loads(ended.out)

    return run


@pytest.mark.parametrize("name", ["AttackType", "attack", "pai", "PAI species", "spoof_type", "Attack.Type"])
def test_a_score_files_attack_types_are_understood_under_any_plain_name(metrics, name):
    assert metrics(SCORES.replace("attack_type", name))["val"]["apcer"] == 1


@pytest.mark.parametrize("name", ["subject", "Participant", "client_id", "ClaimedID"])
def test_so_are_its_people(metrics, name):
    assert metrics(SCORES.replace("claimed_id", name)) == metrics(SCORES)


def test_what_is_ambiguous_in_a_score_file_is_named(metrics):
    assert "column 'kind' looks like 'attack_type'" in metrics(SCORES.replace("attack_type", "kind"), status=2)
    assert "attack, pai could each be" in metrics(
        SCORES.replace("claimed_id", "attack").replace("attack_type", "pai"), status=2
    )
    assert "row 2: the row is bona fide" in metrics(SCORES.replace("1,,1", "1,print,1"), status=2)


def test_thousands_of_attack_types_are_refused(metrics):
    many = SCORES + "".join(f"p{index},0,type{index},0\n" for index in range(10_000))
    assert "10,002 attack types, over the limit of 256" in metrics(many, status=2)


def test_spellings_of_a_number_are_one_person_in_score_files(metrics, cli, tmp_path):
    assert metrics(SCORES.replace("\na,", "\n8,").replace("\nb,", "\n8.0,"))["val"]["participants"] == 4
    (tmp_path / "t.csv").write_text("claimed_id,is_bonafide,score\n008,1,1\n")
    assert "share 1 participants" in cli("metrics", tmp_path / "s.csv", tmp_path / "t.csv", status=2).err


def test_a_video_with_hardly_any_scores_has_none(metrics):
    frames = "test_label,is_bonafide,score\nv/0,1,5\n" + "v/1,1,nan\n" * 99 + "w/0,1,5\nw/1,1,nan\n"
    block = metrics(frames, "--per-video")["val"]
    assert (block["scored"]["bona_fide"], block["failures"]["bona_fide"]) == (1, 1)


@pytest.fixture
def vet(tmp_path):
    def run(columns, *rows, label=None):
        lines = [f"{index}.png,p{index // 2},{row}\n" for index, row in enumerate(rows)]
        (tmp_path / "m.csv").write_text(f"path,participant,label,{columns}\n" + "".join(lines))
        return vet_manifest(read_manifest(tmp_path / "m.csv", label), None)

    return run


@pytest.mark.parametrize(
    ("columns", "cells", "message"),
    [
        ("subset", ("train", "Test"), "'subset' looks like 'split'"),
        ("anything", ("dev", "eval"), "'anything' looks like 'split'"),
        ("is_test", ("0", "1"), "'is_test' looks like 'split'"),
        ("AttackType", ("", "glass"), "'attacktype' looks like 'attack_type'"),
        ("video_id", ("1", "2"), "'video_id' looks like 'video'"),
        ("mask_id", ("", "2"), "'mask_id' looks like 'instrument'"),
        ("x,y,w,h", ("1,2,30,40",) * 2, "a box seems to be in x, y, w, h"),
        ("Left,Top,Right,Bottom", ("1,2,30,40",) * 2, "a box seems to be in left"),
        ("bbox_xmin,bbox_ymin,bbox_xmax,bbox_ymax", ("1,2,30,40",) * 2, "a box seems"),
        ("bbox", ("1 2 30 40",) * 2, "a box seems to be in bbox"),
        ("x1,y1,x2,y2", ("98,45,117,154", "1,2,30,40"), "row 2: the box is 19 x 109 pixels"),
        ("attack_type", ("paper", "glass"), "row 2: the row is bona fide, but has attack type 'paper'"),
        ("attack_type", ("glass", "Glass"), "row 2: the row is bona fide"),
    ],
)
def test_a_manifests_column_is_never_passed_over(vet, columns, cells, message):
    with pytest.raises(PadError, match=f"m.csv.*{message}"):
        vet(columns, f"live,{cells[0]}", f"spoof,{cells[1]}")


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("_subset", ("train", "test")),
        ("split,subset", ("train,test", "test,train")),
        ("width,height,session", ("640,480,test", "640,480,night")),
        ("attack_type", ("real", "paper")),
        ("attack_type", ("no_mask", "mask")),
        ("attack_type", ("-", "-")),
    ],
)
def test_the_users_own_columns_pass(vet, columns, cells):
    assert vet(columns, f"live,{cells[0]}", f"spoof,{cells[1]}") == []


def test_sizes_in_the_far_corner_are_noticed_even_if_every_box_is_plausible(vet):
    rng = np.random.default_rng(0)
    corners, sizes = rng.integers(5, 70, (30, 2)), rng.integers(120, 160, (30, 1)) * [1, 1.2]
    assert (
        vet("x1,y1,x2,y2", *("live," + ",".join(map(str, box)) for box in np.hstack([corners, corners + sizes]))) == []
    )
    with pytest.raises(PadError, match="seem to hold widths and heights"):
        vet("x1,y1,x2,y2", *("live," + ",".join(map(str, box)) for box in np.hstack([corners, sizes])))


@pytest.mark.parametrize("label", ["-1", "-1.0", "unknown", "?"])
def test_an_unlabelled_row_is_no_attack(vet, label):
    with pytest.raises(PadError, match=r"row 4: label .* often marks a row with no label"):
        vet("other", "1,", "0,", f"{label},", label="1")
    assert vet("other", "1,", "-1,", label="1") == []


def test_every_command_that_reads_a_manifest_refuses(nir_run, nir_manifest, cli, tmp_path):
    rows = rows_of(nir_manifest).rename(columns={"x1": "x", "y1": "y", "x2": "w", "y2": "h"})
    manifest = saved(rows, tmp_path / "m.csv")
    for command in (
        ("check", manifest),
        ("train", "nir", *TINY["nir"], f"data.manifest={manifest}"),
        ("sweep", "noise", *TINY["nir"], f"data.manifest={manifest}", "--dry-run"),
        ("evaluate", nir_run.folder, f"data.manifest={manifest}"),
        ("predict", nir_run.folder, manifest, "--detector", "none"),
    ):
        assert "a box seems to be in x, y, w, h" in cli(*command, status=2).err

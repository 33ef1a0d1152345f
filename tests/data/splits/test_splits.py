from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pad.data.manifest.manifest import read_manifest
from pad.data.splits.groups import grouped
from pad.data.splits.settings import SplitSettings
from pad.data.splits.splitter import split_rows
from pad.errors import PadError
from tests.support import saved

SEEDS = st.integers(0, 10_000)


def table(people=30, kinds=lambda _: ["", "print", "mask"]):
    rows = [
        (f"{person}/{kind}{frame}", f"p{person:02}", kind)
        for person in range(people)
        for kind in kinds(person)
        for frame in range(2)
    ]
    cells = pd.DataFrame(rows, columns=["path", "participant", "attack_type"])
    return cells.assign(label=np.where(cells["attack_type"] == "", "bona_fide", "attack"))


def split(cells, acquired=None, latest=None, **options):
    with TemporaryDirectory() as folder:
        manifest = read_manifest(saved(cells, Path(folder, "m.csv")), needs_ids="by" not in options)
    manifest = grouped(manifest, SplitSettings(**options))
    acquired = np.ones(len(cells), bool) if acquired is None else acquired
    return cells.assign(to=split_rows(manifest, SplitSettings(**options), acquired, latest))


def people(rows):
    return {name: set(group) for name, group in rows.groupby("to")["participant"]}


@given(SEEDS)
def test_thirty_people_are_21_6_3_in_any_row_order(seed):
    groups = people(split(table(), seed=seed))
    assert {name: len(group) for name, group in groups.items()} == {"train": 21, "val": 6, "test": 3}
    assert len(set.union(*groups.values())) == 30
    assert people(split(table().sample(frac=1, random_state=seed), seed=seed)) == groups


@given(SEEDS)
def test_every_split_gets_both_classes_and_rare_types(seed):
    cells = table(60, lambda person: [""] if person < 4 else ["mask"] if person < 7 else ["print"])
    acquired = (cells["participant"] != "p00").to_numpy()
    assert split(cells, acquired, seed=seed)[acquired].groupby("to")["attack_type"].nunique().tolist() == [3, 3, 3]


@pytest.mark.parametrize("cells", [table(2), table(10, lambda person: ["", "print"][: 1 + (person < 2)])])
def test_an_impossible_split_is_said(cells):
    with pytest.raises(PadError, match="cannot be split"):
        split(cells)


@pytest.mark.parametrize("seed", range(3))
def test_folds_test_everybody_once(seed):
    folds = [people(split(table(), seed=seed, folds=7, fold=fold)) for fold in range(7)]
    assert sorted(person for fold in folds for person in fold["test"]) == [f"p{i:02}" for i in range(30)]
    assert all(sum(map(len, fold.values())) == 30 and len(fold["val"]) == 6 for fold in folds)


@pytest.mark.parametrize(("contrast", "both", "live", "attack"), [(0.3, 6, 8, 7), (0.0, 0, 11, 10)])
def test_contrast_thins_only_training(contrast, both, live, attack):
    full, thin = split(table()), split(table(), contrast=contrast)
    kept = thin[thin["to"] == "train"].groupby("participant")["label"].agg(lambda labels: " ".join(sorted(set(labels))))
    assert [(kept == name).sum() for name in ("attack bona_fide", "bona_fide", "attack")] == [both, live, attack]
    assert thin[full["to"] != "train"].equals(full[full["to"] != "train"])


def test_a_split_column_is_followed_unless_it_leaks():
    cells = table(10).assign(split=np.repeat(["train"] * 7 + ["test"] * 3, 6))
    groups = people(split(cells))
    assert (groups["test"], len(groups["val"]), len(groups["train"])) == ({"p07", "p08", "p09"}, 2, 5)
    cells.loc[1, "split"] = "test"
    with pytest.raises(PadError, match="row 3: participant 'p00' is in train and test"):
        split(cells)
    assert "p00" in people(split(cells, allow_overlap=True))["test"]


def test_a_held_out_attack_is_only_tested():
    rows = split(table(), hold_out_attack="MASK")
    assert set(rows["to"][rows["attack_type"] == "mask"]) == {"", "test"}


def test_instruments_can_be_kept_apart():
    cells = table().assign(instrument=lambda rows: rows["attack_type"] + (rows.index % 2).astype(str))
    attacks = split(cells, disjoint_instruments=True).query("label == 'attack'").groupby("to")["instrument"].agg(set)
    assert attacks["test"]
    assert not attacks["test"] & (attacks["train"] | attacks["val"])


def make_shared_instruments(print_count=3, mask_count=6):
    """Every participant uses all of the prints, and one of the masks."""
    cells = table(30, kinds=lambda _: ["", "mask", *(f"print{index}" for index in range(print_count))])
    masks = "mask" + (cells["participant"].str[1:].astype(int) % mask_count).astype(str)
    instruments = cells["attack_type"].mask(cells["attack_type"] == "mask", masks)
    return cells.assign(instrument=instruments, attack_type=cells["attack_type"].str.rstrip("0123456789"))


def collect_attack_values(rows, column):
    return rows.query("label == 'attack'").groupby("to")[column].agg(set)


@given(SEEDS)
def test_instruments_are_disjoint_by_default(seed):
    rows = split(make_shared_instruments(), seed=seed)
    instruments, types = (collect_attack_values(rows, column) for column in ("instrument", "attack_type"))
    assert not instruments["test"] & (instruments["train"] | instruments["val"])
    assert types["test"] == types["train"] == {"print", "mask"}
    overlapping = split(make_shared_instruments(), seed=seed, disjoint_instruments=False)
    assert "" not in set(overlapping["to"])
    assert people(rows[rows["to"] != ""]) == people(overlapping)


def test_folds_test_different_instruments():
    cells = make_shared_instruments()
    tested = [collect_attack_values(split(cells, folds=3, fold=fold), "instrument")["test"] for fold in range(3)]
    assert sorted(name for names in tested for name in names if "print" in name) == ["print0", "print1", "print2"]


def test_only_an_attack_type_with_one_instrument_stays_shared():
    instruments = collect_attack_values(split(make_shared_instruments(mask_count=1)), "instrument")
    assert instruments["test"] & instruments["train"] == {"mask0"}


def test_no_sample_is_dropped_from_an_official_protocol_or_for_unshared_instruments():
    cells = make_shared_instruments()
    official = cells.assign(split=np.where(cells["participant"] < "p20", "train", "test"))
    personal = cells.assign(instrument=cells["participant"] + cells["instrument"])
    for manifest in (official, personal, cells.assign(instrument="")):
        assert "" not in set(split(manifest)["to"])


@given(SEEDS, st.sampled_from([None, 3]))
def test_a_parents_people_are_never_tested_and_its_training_people_never_validated(seed, folds):
    people = table()["participant"]
    latest = np.select([people < "p20", people < "p24"], [0, 1], 2)
    splits = split(table(), latest=latest, seed=seed, folds=folds)["to"]
    assert set(splits) == {"train", "val", "test"}
    assert set(splits[latest == 0]) == {"train"}
    assert "test" not in set(splits[latest == 1])


@given(SEEDS)
def test_balance_evens_out_the_samples_and_keeps_the_numbers_of_people(seed):
    cells = table(30, kinds=lambda person: ["", "print"] + [f"print{'!' * n}" for n in range(1, 30) if person < 5])
    cells["attack_type"] = cells["attack_type"].str.rstrip("!")
    folds = [split(cells, seed=seed, folds=5, fold=fold, balance=True).query("to == 'test'") for fold in (0, 4)]
    for fold in folds:  # each gets one of the five who hold most of the attacks
        assert fold["participant"].nunique() == 6
        assert (fold["participant"].unique() < "p05").sum() == 1
    assert people(split(table(), seed=seed, balance=True)) == people(split(table(), seed=seed))


@given(SEEDS, st.sampled_from([None, 4]))
def test_without_validation_the_same_people_are_tested(seed, folds):
    usual, merged = (people(split(table(12), seed=seed, folds=folds, val=val)) for val in (0.2, 0))
    assert merged == {"train": usual["train"] | usual["val"], "test": usual["test"]}

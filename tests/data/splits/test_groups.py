"""Splits with no person ids, by domain, and over several manifests."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pad.config import load_config
from pad.config.run import Run
from pad.errors import PadError
from pad.report.sweep import SweepReport
from pad.simulate import simulate
from pad.train import train
from pad.workflows.sweep.plan import plan_jobs, write_plan
from pad.workflows.sweep.spec import read_spec
from tests.data.splits.test_splits import SEEDS, people, split, table
from tests.support import COPIES, TINY, altered_copy, prepared, rows_of, saved, train_tiny

DIFFERENT_PEOPLE = "data.allow=[different_people]"


def splits_of(data):
    return data.manifest.cells.assign(to=data.splits)


@pytest.fixture
def nameless(nir_manifest, tmp_path):
    """Ten days, of which the last holds copies of the first one's images."""
    rows = rows_of(nir_manifest).rename(columns={"participant": "day"})
    copies = [altered_copy(rows.iloc[place], kind, tmp_path / kind) for place, kind in enumerate(COPIES)]
    copies = pd.DataFrame([*copies, rows.iloc[len(COPIES)]]).assign(day=rows["day"].iloc[-1])
    return saved(pd.concat([rows, copies]), tmp_path / "m.csv")


@pytest.mark.parametrize("by", ["image", "day"])
def test_copies_stay_together_whatever_the_seed(by, nameless):
    count = len(COPIES) + 1
    for seed in range(6):
        rows = splits_of(prepared("nir", nameless, f"split.by={by}", f"split.seed={seed}", "split.test=0.3"))
        assert rows["to"][:count].tolist() == rows["to"][-count:].tolist()
        assert (rows.groupby("day")["to"].nunique() == 1).all() == (by == "day")


def test_with_no_ids_nothing_is_split_unasked_and_results_say_what_was(nameless, tmp_path, cli):
    with pytest.raises(PadError, match=r"no 'participant' column.*split\.by=COLUMN.*split\.by=image"):
        prepared("nir", nameless)
    with pytest.raises(PadError, match=r"no 'dya' column.*Is it 'day'"):
        prepared("nir", nameless, "split.by=dya")
    run = train_tiny("nir", nameless, tmp_path / "run", "split.by=Day", "run.report=true")
    page = (run.folder / "report.html").read_text()
    assert "the samples of one day; copies and near copies of an image (found for 10 samples)" in page
    assert "People were not kept apart" in page
    assert sum(own["participants"] for own in run.result["splits"].values()) == 9
    assert "of 1 group" in page
    assert (
        json.loads(cli("evaluate", run.folder, "eval.severities=[1]", "--json").out)["test"]["auc"]
        == run.result["test"]["auc"]
    )

    rows = pd.read_csv(nameless)
    saved(rows.assign(day=np.arange(len(rows)) % 9), nameless)
    with pytest.raises(PadError, match="belongs to another run"):
        train_tiny("nir", nameless, tmp_path / "run", "split.by=day")


def test_an_official_split_with_no_ids_may_not_share_a_copy(nameless):
    rows = pd.read_csv(nameless)
    saved(rows.assign(split=np.where(rows["day"] == rows["day"].iloc[-1], "test", "train")), nameless)
    with pytest.raises(PadError, match=r"copies of an image\. Groups in several splits: 5"):
        prepared("nir", nameless, "split.by=image")


@given(SEEDS)
def test_a_video_stays_whole_and_row_order_has_no_say(seed):
    rows = table(12).assign(video=lambda rows: rows["participant"] + rows["attack_type"]).drop(columns="participant")
    first, second = (split(own, by="image", seed=seed) for own in (rows, rows.sample(frac=1, random_state=seed)))
    assert (first.groupby("video")["to"].nunique() == 1).all()
    assert first["to"].equals(second["to"].sort_index())


@given(SEEDS)
def test_known_people_stay_apart_under_any_grouping(seed):
    rows = table(24)
    rows["day"] = rows["participant"].str[1:].astype(int) // 2 * 2 + (rows["attack_type"] == "mask")
    rows = split(rows, by="day", seed=seed)
    assert all((rows.groupby(column)["to"].nunique() == 1).all() for column in ("day", "participant"))


def filmed(cameras_of, count=12):
    rows = table(count)
    parts = [
        rows[[camera in cameras_of(int(name[1:])) for name in rows["participant"]]].assign(camera=f"c{camera}")
        for camera in range(3)
    ]
    rows = pd.concat(parts, ignore_index=True)
    return rows.assign(path=rows["camera"] + rows["path"])


@given(SEEDS, st.sampled_from(["apart", "crossed", "a few shared"]))
def test_a_domain_is_tested_on_people_whom_no_other_split_has(seed, design):
    cameras = {
        "apart": lambda one: [one % 3],
        "crossed": lambda _: range(3),
        "a few shared": lambda one: [one % 3, 0 if one == 1 else -1],
    }
    rows, tested = filmed(cameras[design]), []
    for fold in range(3):
        result = split(rows, domain="Camera", fold=fold, seed=seed)
        train, val, test = (people(result)[name] for name in ("train", "val", "test"))
        assert len(train | val | test) == len(train) + len(val) + len(test)
        assert set(result["camera"][result["to"] == "test"]) == {f"c{fold}"}
        assert f"c{fold}" not in set(result["camera"][result["to"].isin(["train", "val"])])
        assert (result["to"][result["camera"] == f"c{fold}"] == "test").all() == (design != "crossed")
        tested += test
    assert len(set(tested)) == 12
    assert len(tested) == 12 + (design == "a few shared")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"fold": 3}, "makes 3 folds"), ({"folds": 5}, "makes 3 folds"), ({"domain": "site"}, "no 'site' column")],
)
def test_a_domain_that_is_not_there_is_named(options, message):
    with pytest.raises(PadError, match=message):
        split(filmed(lambda _: range(3)), **{"domain": "camera"} | options)


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    """Two data sets with the same ids and the same paths, for other people."""
    folder, manifests = tmp_path_factory.mktemp("labs"), []
    for seed, name in enumerate(("north", "south"), start=5):
        manifest = simulate("nir", folder / name, participants=5, frames=1, seed=seed)
        for person in (folder / name).glob("*/sim*"):
            person.rename(person.with_name(person.name.replace(f"sim{seed}-", "")))
        manifest.write_text(manifest.read_text().replace(f"sim{seed}-", ""))
        manifests.append(manifest)
    return manifests


def test_ids_of_several_manifests_collide_only_if_they_are_one_data_set(labs, tmp_path, cli):
    both = f"[{labs[0]},{labs[1]}]"
    assert load_config("nir", ["data.manifest=a,b.csv"]).data.manifest == "a,b.csv"
    assert "5 ids are in several of the data sets (north, south)" in cli("check", both, DIFFERENT_PEOPLE).out
    rows = splits_of(prepared("nir", both, DIFFERENT_PEOPLE))
    assert (rows["participant"].nunique(), rows["path"].is_unique) == (10, True)
    assert set(rows["dataset"]) == {"north", "south"}
    rows = splits_of(prepared("nir", both, "data.name=ours"))
    assert rows.groupby("participant")["to"].nunique().tolist() == [1] * 5

    broken = saved(
        rows_of(labs[1]).assign(path=lambda rows: rows["path"].str.replace("paper/01", "gone")), tmp_path / "b.csv"
    )
    with pytest.raises(PadError, match=r"row \d+ of \S*b.csv: \S*gone"):
        prepared("nir", f"[{labs[0]},{broken}]", DIFFERENT_PEOPLE)


def test_the_shipped_sweep_leaves_each_data_set_out(labs, tmp_path, cli):
    overrides = [*TINY["nir"], f"data.manifest=[{labs[0]},{labs[1]}]", f"run.dir={tmp_path}"]
    with pytest.raises(PadError, match="Are they the same people"):
        plan_jobs(read_spec("domains", overrides))
    spec = read_spec("domains", [*overrides, DIFFERENT_PEOPLE])
    jobs = plan_jobs(spec)
    assert [job.variant.title for job in jobs[:2]] == ["none, dataset north, seed 0", "none, dataset south, seed 0"]
    write_plan(spec, jobs)
    north, south = (train(job.config).result for job in jobs[:2])
    assert set(Run(jobs[0].run.folder).seen()["data_name"]) == {"south"}
    assert "5 ids are in several of the data sets" in " ".join(north["notes"])
    rates = [[100 * own["test"][name] for name in ("hter", "auc")] for own in (north, south)]
    grid = SweepReport(tmp_path).grids[0]
    assert [row[1] for row in grid.rows] == ["north", "south", "mean"]
    np.testing.assert_allclose(np.float64([row[2:4] for row in grid.rows]), [*rates, np.mean(rates, 0)], atol=0.051)
    # The model has seen the south's people, however their manifest is given.
    assert (
        "was trained or validated on" in cli("evaluate", jobs[0].run.folder, f"data.manifest={labs[1]}", status=2).err
    )


def test_results_count_what_was_left_out(nir_manifest, tmp_path):
    rows = rows_of(nir_manifest).assign(left_out="")
    rows.loc[:2, ["path", "label", "left_out"]] = "gone.png", "", "missing"
    result = train_tiny("nir", saved(rows, tmp_path / "m.csv"), tmp_path / "run", "trainer.max_epochs=1").result
    assert result["left_out"] == 3
    assert "3 of the listed captures were left out on purpose (missing)" in " ".join(result["notes"])

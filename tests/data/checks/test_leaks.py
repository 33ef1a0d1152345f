import re

import numpy as np
import pandas as pd
import pytest

from pad.capture.perceptual_hash import look_of
from pad.data.checks.leaks import was_seen
from pad.data.images import read_image
from pad.data.manifest.columns import normalize_id
from pad.data.near_duplicates import look_alikes
from pad.errors import PadError
from pad.labels import person_key
from pad.simulate import simulate
from tests.support import COPIES, TINY, altered_copy, rows_of, saved, train_tiny


def test_a_person_is_known_in_any_case_or_unicode_form():
    seen = pd.DataFrame({"participant": ["Jos\u00e9"], "data_name": "Caf\u00e9", "image_digest": "1"})
    rows = pd.DataFrame({"participant": ["JOSE\u0301", "Jose"], "data_name": "cafe\u0301", "image_digest": "2"})
    assert was_seen(rows, seen).tolist() == [True, False]


@pytest.mark.parametrize("other", ["7", "7.0", "7,00", "'007", "7E0", "+7", "\N{FULLWIDTH DIGIT SEVEN}"])
def test_a_number_is_one_id_in_any_spelling(other):
    assert person_key(other) == person_key("007")


def test_other_ids_stay_apart():
    ids = ["7", "70", "7.1", "0.7", "7a", "P7", "P07", "7_0", "1" * 24 + "2", "1" * 25]
    assert len({person_key(name) for name in ids}) == len(ids)
    ids += ["-7", "1_11", "11_1", "A+", "A-", "A", ".", ","]
    assert len({normalize_id(name) for name in ids}) == len(ids)


@pytest.mark.parametrize("other", ["anna_b.", "Anna B", "anna-b,", '"anna_b"', "anna_b/", "an\N{ZERO WIDTH SPACE}na_b"])
def test_stray_punctuation_does_not_hide_a_seen_participant(other):
    seen = pd.DataFrame({"participant": ["anna_b"], "data_name": "", "image_digest": "1"})
    assert was_seen(seen.assign(participant=other, image_digest="2"), seen).all()


def refused_by_check_and_training(cli, manifest):
    message = cli(
        "train", "nir", *TINY["nir"], f"data.manifest={manifest}", f"run.dir={manifest.parent}/run", status=2
    ).err
    assert message.partition("Error: ")[2] in cli("check", manifest, status=2).err
    assert not (manifest.parent / "run").exists()
    return message


def assert_a_waiver_is_recorded(cli, manifest, message):
    waiver = re.search(r"add (data\.allow=\S+)\.", message)[1]
    assert waiver in cli("check", manifest, waiver).out
    run = train_tiny("nir", manifest, manifest.parent / "run", waiver, "trainer.max_steps=1")
    assert any(waiver in note for note in run.result["notes"])
    return run


@pytest.mark.parametrize("ids", [("8", "8.0"), ("007", "7"), ("anna", "anna.")])
def test_one_id_in_two_spellings_is_refused(ids, nir_manifest, cli, tmp_path):
    rows = rows_of(nir_manifest).replace({"participant": dict(zip(("sim0-01", "sim0-02"), ids, strict=True))})
    message = refused_by_check_and_training(cli, manifest := saved(rows, tmp_path / "m.csv"))
    assert f"rows 2 and 14: participants '{ids[0]}' and '{ids[1]}'" in message
    assert len(assert_a_waiver_is_recorded(cli, manifest, message).table("split")) == 10


def test_one_video_under_two_people_is_refused(nir_manifest, cli, tmp_path):
    rows = rows_of(nir_manifest).assign(video=lambda rows: "v" + (rows.index // 3).astype(str))
    cli("check", saved(rows, tmp_path / "m.csv"))
    rows.loc[50, "video"] = "V1"
    message = refused_by_check_and_training(cli, manifest := saved(rows, tmp_path / "m.csv"))
    assert "rows 5 and 52: video 'v1' is under participants 'sim0-01' and 'sim0-05'" in message
    assert_a_waiver_is_recorded(cli, manifest, message)


@pytest.mark.parametrize("copy", COPIES)
def test_an_altered_copy_under_another_id_is_refused(copy, nir_manifest, cli, tmp_path):
    rows = rows_of(nir_manifest)
    rows.loc[50] = altered_copy(rows.loc[0], copy, tmp_path).replace("sim0-01", "sim0-05")
    message = refused_by_check_and_training(cli, manifest := saved(rows, tmp_path / "m.csv"))
    assert re.findall(r"row (\d+)", message) == ["2", "52"]
    if copy == "mirrored":
        assert_a_waiver_is_recorded(cli, manifest, message)


def test_a_sensors_hot_pixel_does_not_make_its_images_alike(nir_manifest):
    images = np.uint16([read_image(path) for path in rows_of(nir_manifest)["path"][::4]])
    images[:, 100, 100] = 65535
    assert not len(look_alikes(np.stack(list(map(look_of, images))), np.arange(len(images))))


def test_copies_are_found_among_many_images():
    rng = np.random.default_rng(0)
    bits = rng.random((20_000, 1024)) < 0.5
    bits[-50:] = bits[:50] ^ (rng.random((50, 1024)) < 0.04)
    pairs = look_alikes(np.packbits(bits, axis=1), np.arange(len(bits)))
    assert pairs.tolist() == [[first, len(bits) - 50 + first] for first in range(50)]


def test_ids_made_from_files_are_refused(nir_manifest, cli, tmp_path):
    rows = rows_of(nir_manifest)
    manifest = saved(rows.assign(participant=rows.index), tmp_path / "m.csv")
    message = refused_by_check_and_training(cli, manifest)
    assert "120 of the 120 ids have only one file" in message
    assert "split.by=image" in message
    assert_a_waiver_is_recorded(cli, manifest, message)
    by_video = saved(rows.assign(participant=rows.index // 3, video=rows.index // 3), tmp_path / "m.csv")
    assert "40 of the 40 ids have only one video" in cli("check", by_video, status=2).err
    attack_ids = rows["participant"].where(rows["participant"] < "sim0-05", rows["path"])
    assert "72 of the 76 ids" in cli("check", saved(rows.assign(participant=attack_ids), manifest), status=2).err
    sessions = saved(rows.assign(video=rows["participant"]), tmp_path / "m.csv")
    cli("check", sessions)
    assert "only one" not in cli("check", nir_manifest).out


@pytest.fixture(scope="module")
def new_rows(tmp_path_factory):
    return rows_of(simulate("nir", tmp_path_factory.mktemp("new"), participants=6, frames=2, seed=7))


def test_other_data_with_ids_made_from_files_is_refused(nir_run, new_rows, cli, tmp_path):
    manifest = saved(new_rows.assign(participant=new_rows.index), tmp_path / "m.csv")
    assert "[single_samples]" in cli("evaluate", nir_run.folder, f"data.manifest={manifest}", status=2).err


def test_one_study_in_two_manifests_is_refused(nir_manifest, cli, tmp_path):
    rows = rows_of(nir_manifest)
    manifests = f"[{saved(rows[::2], tmp_path / 'a.csv')},{saved(rows[1::2], tmp_path / 'b.csv')}]"
    command = ("train", "nir", *TINY["nir"], f"data.manifest={manifests}", f"run.dir={tmp_path}/run")
    message = cli(*command, status=2).err
    assert f"'sim0-01' is in row 2 of {tmp_path}/a.csv and in row 2 of {tmp_path}/b.csv" in message
    assert "Are they the same people? If so, set data.name" in message
    assert message.partition("Error: ")[2] in cli("check", manifests, status=2).err
    cli("check", manifests, "data.name=study")
    run = train_tiny("nir", manifests, tmp_path / "run", "data.allow=[different_people]", "trainer.max_steps=1")
    assert any("data.allow=[different_people]" in note for note in run.result["notes"])


def test_file_names_do_not_make_a_seen_participant_new(nir_run, new_rows, cli, tmp_path):
    seen_id = nir_run.seen().query("split == 'train'")["participant"].iloc[0]
    rows = new_rows.replace("sim7-01", seen_id)
    option = f"data.manifest=[{saved(rows[:24], tmp_path / 'a.csv')},{saved(rows[24:], tmp_path / 'b.csv')}]"
    evaluate = ("evaluate", nir_run.folder, option, "eval.severities=[0]")
    train = ("train", "nir", *TINY["nir"], option, f"model.init_from={nir_run.folder}", f"run.dir={tmp_path}/a")
    for command in (evaluate, train, ("calibrate", nir_run.folder, option, "-o", tmp_path / "b")):
        assert f"'{seen_id}' in row 2 of {tmp_path}/a.csv" in cli(*command, status=2).err
    assert "data.allow=[different_people]" in " ".join(cli(*evaluate, "data.allow=[different_people]").out.split())
    cli(*evaluate, "data.name=other")


@pytest.mark.parametrize("seed", [1, 2])
def test_a_parents_training_people_have_no_say_in_the_childs_threshold(seed, nir_run, nir_manifest, tmp_path):
    def people(run, split):
        return set(run.table("split").query("split == @split")["participant"])

    start = (f"split.seed={seed}", "split.val=0.4", "trainer.max_steps=1")
    child = train_tiny("nir", nir_manifest, tmp_path / "a", f"model.init_from={nir_run.folder}", *start)
    grandchild = train_tiny("nir", nir_manifest, tmp_path / "b", f"model.init_from={child.folder}", *start)
    assert people(nir_run, "train") <= people(child, "train") <= people(grandchild, "train")
    rows = rows_of(nir_manifest)
    rows["split"] = rows["participant"].map(nir_run.table("split").set_index("participant")["split"])
    swapped = saved(rows.replace({"split": {"train": "val", "val": "train"}}), tmp_path / "m.csv")
    with pytest.raises(PadError, match="cannot help to choose a threshold"):
        train_tiny("nir", swapped, tmp_path / "c", f"model.init_from={nir_run.folder}")

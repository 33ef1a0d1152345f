import re

import cv2
import numpy as np
import pandas as pd
import pytest

from pad.capture.perceptual_hash import HASH_BYTES, look_of
from pad.data.images import read_image
from pad.data.near_duplicates import find_trimmed_copies
from pad.simulate import simulate
from tests.support import prepared, rows_of, saved, write_image

TRIMS = {
    "each side": np.s_[4:-4, 4:-4],
    "one side": np.s_[:, 8:],
    "uneven": np.s_[1:-6, 5:-2],
    "mirrored": np.s_[4:-4, -5:3:-1],
}


def make_photograph(rng, side=160):
    """Noise whose amplitude falls with frequency as that of a photograph does."""
    spectrum = rng.standard_normal((side, side)) / (1 + np.hypot(*np.indices((side, side)))) ** 1.5
    return cv2.normalize(cv2.idct(spectrum), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)


@pytest.fixture(scope="module")
def photographs():
    rng = np.random.default_rng(0)
    return [make_photograph(rng) for _ in range(1500)]


@pytest.mark.parametrize("trim", TRIMS)
def test_exactly_the_copies_are_found_among_many_images(photographs, trim):
    images = [*photographs, *(image[TRIMS[trim]] for image in photographs[:20])]
    pairs = find_trimmed_copies(np.stack(list(map(look_of, images))), np.arange(len(images)))
    assert sorted(pairs.tolist()) == [[index, len(photographs) + index] for index in range(20)]


def test_copies_with_one_owner_and_flat_images_are_no_pairs(photographs):
    looks = np.stack([look_of(photographs[0]), look_of(photographs[0][4:-4, 4:-4]), look_of(np.zeros((9, 9)))])
    assert not len(find_trimmed_copies(looks, np.array([0, 0, 1])))
    assert not len(find_trimmed_copies(looks[[2, 2]], np.arange(2)))


def add_trimmed_copy(rows, original, directory):
    """`rows`, in which the one at index 50 shows the image of `original` less 4 pixels on each side."""
    rows.loc[50, "path"] = str(write_image(directory / "copy.png", read_image(original["path"])[4:-4, 4:-4]))
    return saved(rows, directory / "m.csv")


def test_a_trimmed_copy_under_another_participant_is_refused(nir_manifest, cli, tmp_path):
    rows = rows_of(nir_manifest)
    manifest = add_trimmed_copy(rows, rows.loc[0], tmp_path)
    assert re.findall(r"row (\d+)", cli("check", manifest, status=2).err) == ["2", "52"]


def test_a_trimmed_copy_joins_the_group_of_its_original(nir_manifest, tmp_path):
    rows = rows_of(nir_manifest).rename(columns={"participant": "day"})
    groups = prepared("nir", add_trimmed_copy(rows, rows.loc[0], tmp_path), "split.by=day").people
    assert groups[50] == groups[0]
    assert len(set(groups)) == 9


def test_a_trimmed_copy_of_a_seen_image_is_found_from_its_stored_hash(nir_run, nir_manifest, cli, tmp_path):
    seen, rows = nir_run.seen(), rows_of(nir_manifest)
    assert set(seen["image_look"].str.len()) == {2 * HASH_BYTES}  # no thumbnail is stored
    is_seen = rows["participant"].isin(seen["participant"])
    manifest = add_trimmed_copy(rows[~is_seen].reset_index(drop=True), rows[is_seen].iloc[0], tmp_path)
    assert re.findall(r"row (\d+)", cli("evaluate", nir_run.folder, f"data.manifest={manifest}", status=2).err) == [
        "52"
    ]


def test_thermal_masks_of_different_people_are_not_copies(tmp_path):
    rows = pd.read_csv(simulate("mwir", tmp_path, participants=12, frames=2))
    looks = np.array([look_of(read_image(tmp_path / path)) for path in rows["path_0"]])
    assert not len(find_trimmed_copies(looks, rows["participant"].factorize()[0]))

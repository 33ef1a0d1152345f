"""Work that results version 4 began keeps its split under today's rules."""

import pytest

import pad
from pad.data.images import read_image
from pad.errors import PadError
from tests.support import rows_of, saved, train_tiny, write_image

OVERRIDES = ("split.by=day", "trainer.max_epochs=1")


@pytest.fixture
def manifest(nir_manifest, tmp_path):
    """Two instruments are shared by all days, and two days hold trimmed copies of one image."""
    rows = rows_of(nir_manifest).rename(columns={"participant": "day"})
    rows.loc[50, "path"] = str(write_image(tmp_path / "copy.png", read_image(rows["path"][0])[4:-4, 4:-4]))
    return saved(rows.assign(instrument=rows["attack_type"] + (rows.index % 2).astype(str)), tmp_path / "m.csv")


def train_as_version_4(manifest, run_directory, *overrides):
    # Without the check for similar images, only exact copies are joined, and version 4 found no others here.
    options = "split.disjoint_instruments=false", "data.allow=[similar_images]"
    run = train_tiny("nir", manifest, run_directory, *overrides, *options)
    run.write("run", run.read("run") | {"results_version": 4})
    return run


def test_a_stored_run_is_returned_and_resumed_with_its_split(manifest, tmp_path):
    stored = train_as_version_4(manifest, tmp_path / "run", *OVERRIDES)
    expected = stored.table("samples")
    assert pad.fit(stored.folder / "config.yaml").result == stored.result
    (stored.folder / "result.json").unlink()
    assert pad.fit(stored.folder / "config.yaml", "data.allow=null").table("samples").equals(expected)
    with pytest.raises(PadError, match="disjoint_instruments was False"):
        train_tiny("nir", manifest, stored.folder, *OVERRIDES, "split.disjoint_instruments=true")

    new = train_tiny("nir", manifest, tmp_path / "new", *OVERRIDES)
    assert new.table("samples")["participant"].nunique() == expected["participant"].nunique() - 1
    assert "0 of the 3 test instruments were seen in training." in new.result["notes"]


def test_a_stored_run_continues_past_a_new_check_with_a_caveat(nir_manifest, tmp_path):
    manifest = saved(rows_of(nir_manifest).replace({"sim0-01": "anna", "sim0-02": "anna."}), tmp_path / "m.csv")
    stored = train_tiny(
        "nir", manifest, tmp_path / "run", "split.disjoint_instruments=false", "data.allow=[similar_ids]"
    )
    stored.write("run", stored.read("run") | {"results_version": 4})
    (stored.folder / "result.json").unlink()
    assert "fails today's check 'similar_ids'" in " ".join(
        pad.fit(stored.folder / "config.yaml", "data.allow=null").result["notes"]
    )

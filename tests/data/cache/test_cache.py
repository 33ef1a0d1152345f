import errno
import multiprocessing
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from pad.capture import cropper
from pad.config import load_config
from pad.data.cache import crop_cache, records
from pad.data.images import read_image
from pad.data.manifest.manifest import ANGLE_COLUMNS
from pad.datamodules.loaders import CropStore
from pad.errors import PadError
from pad.train.build import build_data
from tests.support import contents, needs_gpu, random_image, rows_of, saved, shared, write_image, zero_bytes

COUNT = 20


class Folder:
    def __init__(self, root):
        self.root = root
        self.images = [random_image(seed, (32, 32)) for seed in range(COUNT)]
        paths = [write_image(root / f"{index}.png", image).name for index, image in enumerate(self.images)]
        self.rows = pd.DataFrame({"path": paths, "participant": np.arange(COUNT) // 2, "label": ["live", "spoof"] * 10})

    def config(self, recipe="nir", *overrides):
        manifest = saved(self.rows, self.root / "m.csv")
        own = [
            f"data.manifest={manifest}",
            f"data.cache_dir={self.root}/cache",
            "data.detector=none",
            "data.image_size=32",
        ]
        return load_config(recipe, [*own, *overrides])

    def crops(self, config=None):
        config = config or self.config()
        return build_data(config).crops

    def assert_right(self, config=None):
        np.testing.assert_array_equal(self.crops(config).read(np.arange(COUNT))[:, 0], self.images)

    def cached(self, name):
        return next(self.root.glob(f"cache/*/{name}"))


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def test_it_is_built_once_even_for_a_moved_subset(folder, monkeypatch):
    folder.assert_right()
    monkeypatch.setattr(cropper, "picture_of", None)
    shutil.copy(folder.root / "3.png", folder.root / "moved.png")
    folder.rows = folder.rows[3:4].assign(path="moved.png")
    np.testing.assert_array_equal(folder.crops().read(np.arange(1))[0, 0], folder.images[3])


def test_an_edited_image_or_box_is_cropped_again(folder):
    folder.rows.loc[0, "path"] = write_image(file := folder.root / "0.bmp", folder.images[0]).name
    folder.assert_right()
    before, folder.images[0] = file.stat(), random_image(99, (32, 32))
    os.utime(write_image(file, folder.images[0]), ns=(before.st_atime_ns, before.st_mtime_ns))
    folder.assert_right()
    folder.rows = folder.rows.assign(x1=8, y1=0, x2=24, y2=16)
    part = folder.crops(folder.config("nir", "data.image_size=16", "data.margin=0"))
    np.testing.assert_array_equal(part.read(np.arange(1))[0, 0], folder.images[0][:16, 8:24])
    assert not np.array_equal(folder.crops().read(np.arange(1))[0, 0], folder.images[0])


@pytest.mark.parametrize("name", ["pixels", "index", "digests"])
@pytest.mark.parametrize("share", [0, 0.37, 0.99])
def test_a_cache_cut_short_mends_itself(folder, name, share):
    folder.assert_right()
    os.truncate(folder.cached(name), int(share * folder.cached(name).stat().st_size))
    folder.rows, folder.images = folder.rows[::-1], folder.images[::-1]
    folder.assert_right()
    folder.assert_right()


@pytest.mark.parametrize("name", ["pixels", "index", "digests"])
def test_a_cache_with_zeroed_bytes_returns_the_same_crops(folder, name):
    def read_contents():
        data = build_data(folder.config())
        return data.captures.keys.tolist(), data.crops.records[["image", "side", "high"]].tolist()

    expected, rng = read_contents(), np.random.default_rng(0)
    for length in (3, 8, 100, 4096) * 3:
        zero_bytes(folder.cached(name), rng.integers(folder.cached(name).stat().st_size), length)
        assert read_contents() == expected
        folder.assert_right()


def test_a_full_disk_keeps_what_was_cached(folder, monkeypatch):
    def fills_up(path, arrays):
        records.append(path if path.stat().st_size < 5000 else type(path)("/dev/full"), arrays)

    with monkeypatch.context() as patch:
        patch.setattr(crop_cache, "_COMMIT_EVERY", 4)
        patch.setattr(crop_cache, "append", fills_up)
        with pytest.raises(PadError, match="No space left"):
            folder.crops()
    assert folder.cached("index").stat().st_size > 0
    folder.assert_right()


def test_a_build_killed_at_random_moments_leaves_only_right_crops(folder, monkeypatch):
    monkeypatch.setattr(crop_cache, "_COMMIT_EVERY", 2)
    config = folder.config()
    for delay in np.random.default_rng(0).uniform(0, 0.05, 10):
        builder = multiprocessing.get_context("fork").Process(target=folder.crops, args=(config,))
        builder.start()
        builder.join(delay)
        builder.kill()
        builder.join()
        folder.assert_right(config)
        shutil.rmtree(folder.root / "cache")


def test_two_runs_build_one_cache(folder):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(folder.assert_right, [folder.config()] * 2))
    assert folder.cached("pixels").stat().st_size == COUNT * 32 * 32


def test_the_resize_is_pillows(folder):
    large = random_image(0, (75, 101))
    write_image(folder.root / "0.png", large)
    expected = Image.fromarray(large.astype(np.float32)).resize((32, 32), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(folder.crops().read(np.arange(1))[0, 0], expected, atol=0.501)


def test_radiometric_levels_survive_and_fill_the_range(folder):
    thermal = read_image(shared("images/thermal/example_radiometric.tiff"))
    assert (thermal.min(), thermal.max()) == (6743, 7077)
    folder.images = [thermal[10 * index : 10 * index + 32, 200:232] for index in range(COUNT)]
    for index, image in enumerate(folder.images):
        write_image(folder.root / f"{index}.png", image)
    folder.assert_right()
    data = build_data(folder.config())
    data.setup()
    scaled = data.levels(data.crops.read(data.rows("train")).float())
    assert (scaled.min(), scaled.max()) == (0, 1)


def test_blank_frames_are_failures_and_not_duplicates(folder):
    for index, pixels in (
        (0, np.zeros((32, 32), np.uint8)),
        (2, np.zeros((32, 32), np.uint8)),
        (4, random_image(0, high=5)),
    ):
        write_image(folder.root / f"{index}.png", pixels)
    assert np.flatnonzero(~build_data(folder.config()).crops.acquired).tolist() == [0, 2, 4]


def test_all_bad_rows_are_listed_by_training_and_by_check(folder, cli):
    (folder.root / "1.png").unlink()
    os.truncate(folder.root / "15.png", 100)
    folder.rows.loc[7, ["x1", "y1", "x2", "y2"]] = [40, 0, 60, 20]
    with pytest.raises(PadError) as error:
        folder.crops()
    for message in (str(error.value), cli("check", folder.root / "m.csv", status=2).err):
        assert all(
            part in message for part in ("row 3:", "1.png: No such file", "row 9: the box", "15.png is cut short")
        )


def test_one_image_under_two_people_names_both_rows(folder, cli):
    folder.rows.loc[5, "path"] = write_image(folder.root / "copy.bmp", folder.images[0]).name
    with pytest.raises(PadError, match="rows 2 and 7: the same image"):
        build_data(folder.config()).setup()
    assert "rows 2 and 7: the same image" in cli("check", folder.root / "m.csv", status=2).err


def test_mixed_depths_are_refused(folder):
    write_image(folder.root / "4.png", random_image(0, dtype=np.uint16, high=4096))
    with pytest.raises(PadError, match=r"row 6: 4\.png has another bit depth"):
        folder.crops()


@pytest.mark.parametrize(
    ("source", "message"), [("0.png", "differ in size"), (None, "one file is given for two angles")]
)
def test_bad_polarization_frames_name_the_row(folder, mwir_manifest, source, message):
    folder.rows = rows_of(mwir_manifest)[:2]
    folder.rows.loc[1, "path_90"] = source or folder.rows.loc[1, "path_0"]
    with pytest.raises(PadError, match=f"row 3: .*{message}"):
        folder.crops(folder.config("mwir"))


def test_frames_that_cannot_be_aligned_are_a_failure_to_acquire(folder, mwir_manifest):
    folder.rows = rows_of(mwir_manifest)[:2]
    folder.rows.loc[1, ANGLE_COLUMNS[2]] = write_image(
        folder.root / "x.png", random_image(0, (256, 320), np.uint16)
    ).name
    assert folder.crops(folder.config("mwir")).acquired.tolist() == [True, False]
    assert folder.crops(folder.config("mwir", "data.register=false")).acquired.all()


def test_a_mosaic_needs_its_layout(folder):
    with pytest.raises(PadError, match=r"data\.mosaic=\[90,45,135,0\]"):
        folder.crops(folder.config("mwir"))
    frames = folder.crops(folder.config("mwir", "data.mosaic=[90,45,135,0]")).read(np.arange(1))[0]
    np.testing.assert_array_equal(frames[0, 1::2, 1::2], folder.images[0][1::2, 1::2])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("budget", [0, 1e9], ids=["streamed", "resident"])
def test_crops_reach_the_device(folder, device, budget):
    deep = [
        write_image(folder.root / f"{i}.png", image.astype(np.uint16) * 250 * (i != 1))
        for i, image in enumerate(folder.images)
    ]
    store = CropStore(folder.crops(), torch.device(device), budget)
    assert (store.resident is not None) == bool(budget)
    np.testing.assert_array_equal(store.take(np.array([7, 0]))[:, 0].cpu(), [read_image(deep[7]), read_image(deep[0])])


def test_a_complete_cache_may_be_read_only(folder, monkeypatch):
    """Permissions do not bind root, so the refusal to write is made here."""
    folder.assert_right()
    before = contents(folder.root / "cache")

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    for name in ("append", "append_records"):
        monkeypatch.setattr(crop_cache, name, refuse)
    monkeypatch.setattr(records.FileLock, "acquire", refuse)
    os.utime(folder.root / "3.png")  # its digest has to be worked out again, and cannot be remembered
    folder.assert_right()
    write_image(folder.root / "3.png", random_image(99))
    with pytest.raises(PadError, match=r"cannot be written .*data\.cache_dir"):
        folder.crops()
    assert contents(folder.root / "cache") == before

"""Faces that a detector misses: sideways, tightly cropped, tiny or unlit."""

import re

import cv2
import numpy as np
import pandas as pd
import pytest
import torch

import pad
from pad.datamodules import NIRDataModule
from pad.models.detectors.yunet import YuNet
from pad.models.refusal.patterns import faceless_patterns
from tests.capture.decoding.test_images import ASTRONAUT
from tests.support import rows_of, saved, train_tiny, write_image

pytestmark = pytest.mark.usefixtures("yunet")
PORTRAIT = ASTRONAUT[:300, 30:430]


def manifest_of(folder, images, **columns):
    paths = [write_image(folder / f"{number}.png", image).name for number, image in enumerate(images)]
    rows = {"path": paths, "participant": "p", "label": ["live", "spoof"] * (len(paths) // 2)} | columns
    return saved(pd.DataFrame(rows), folder / "m.csv")


def test_a_tight_crop_is_found_and_patterns_are_not():
    face = ASTRONAUT[85:160, 190:260]
    oval = cv2.ellipse(np.zeros_like(face), ((35, 37.5), (70, 82.5), 0), 1, cv2.FILLED)
    crops = [cv2.resize((face // 16 + 60) * oval, None, fx=scale, fy=scale) for scale in (1, 1.5, 3)]
    detector = YuNet(torch.device("cpu"), None)
    assert any(not len(boxes) for boxes in detector.find_faces(crops, retries=False))
    for crop, box in zip(crops, detector(crops), strict=True):
        assert (box[2:4] - box[:2]).prod() > 0.4 * crop.size
    patterns = list((faceless_patterns()[:150, 0] * 255).byte().numpy())
    first, both = (sum(len(boxes) > 0 for boxes in detector.find_faces(patterns, is_old)) for is_old in (True, False))
    assert both <= first + 1


@pytest.mark.parametrize("turn", [90, 180, 270])
def test_a_turned_camera_gives_the_upright_crops(turn, tmp_path):
    lying = np.rot90(PORTRAIT, turn // 90)
    options = {"detector": "yunet", "image_size": 32}
    by_row = NIRDataModule(manifest_of(tmp_path, [PORTRAIT, lying], rotate=["", turn]), **options).crops
    by_key = NIRDataModule(manifest_of(tmp_path, [lying, lying + 1]), rotate=turn, **options).crops
    upright = by_row.read(np.array([0]))
    assert torch.equal(upright, by_row.read(np.array([1])))
    assert torch.equal(upright, by_key.read(np.array([0])))


def test_a_model_remembers_its_turn(nir_manifest, tmp_path):
    rows = rows_of(nir_manifest)
    upright = rows.copy()
    rows["path"] = [
        str(write_image(tmp_path / f"{number}.png", np.rot90(cv2.imread(path, 0))))
        for number, path in enumerate(rows["path"])
    ]
    run = train_tiny("nir", saved(rows, tmp_path / "m.csv"), tmp_path / "run", "data.rotate=90", "trainer.max_epochs=1")
    lying = pad.load(run.folder).predict(tmp_path / "m.csv")
    standing = pad.load(run.folder, rotate=0).predict(saved(upright, tmp_path / "upright.csv"))
    assert [own["score"] for own in lying] == [own["score"] for own in standing]
    assert sum(own["score"] is not None for own in lying) > 100


@pytest.mark.parametrize(
    ("bona_fide", "attack", "cause"),
    [
        (np.pad(PORTRAIT[::2, ::2], 600, "edge"), np.pad(PORTRAIT[::2, ::2], 600, "edge"), "data.detector_size=1024"),
        (PORTRAIT, 0 * PORTRAIT, "for attack. Most of the missed frames are flat or unlit"),
        (PORTRAIT, ASTRONAUT[300:], "these attacks may show no face"),
        (ASTRONAUT[400:, :100], ASTRONAUT[400:, :100], "crops already"),
    ],
    ids=["tiny", "unlit", "attacks", "crops"],
)
def test_check_shows_the_share_found_and_names_the_cause(bona_fide, attack, cause, tmp_path, cli):
    images = [np.roll(image, step) for step, image in enumerate([bona_fide, attack] * 2)]
    is_found = bona_fide is PORTRAIT
    out = cli("check", manifest_of(tmp_path, images), "data.detector=yunet", status=0 if is_found else 2).out
    shares = {line.split()[0]: line.split()[-1] for line in out.splitlines() if line.rstrip().endswith("%")}
    assert shares == {"attack": "0%", "bona_fide": "100%" if is_found else "0%"}
    assert cause in out


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_check_names_the_turn_even_where_faces_are_found(turn, tmp_path, cli):
    images = [np.rot90(np.roll(PORTRAIT, step), turn // 90) for step in range(4)]
    out = cli("check", manifest_of(tmp_path, images), "data.detector=yunet").out
    assert re.findall(r"data\.rotate=(\d+)", out) == ([str(turn)] if turn else [])

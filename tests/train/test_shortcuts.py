"""The measurements and the shortcut audit, on crops in which we decide what there is to find."""

import cv2
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.utils.class_weight import compute_sample_weight

from pad.train.metadata import split_summary
from pad.train.shortcuts import ShortcutClassifier, audit, measure
from tests.support import prepared, saved, scene, write_image

WHOLE = ("data.detector=none", "split.test=0.4")


def in_the_middle(image, _):
    image[10:22, 10:22] += 25 * (np.indices((12, 12)).sum(0) % 2 * 2 - 1)
    return image


def darker_or_brighter(image, seed):
    return image + (-45, 45)[seed % 2]


def on_the_border(image, _):
    image[:2] += 60
    image[-2:] -= 60  # which keeps the mean
    return image


def planted(folder, change):
    rows = []
    for seed in range(240):
        image, is_attack = scene(seed).astype(int), seed % 4 > 1
        image = (change(image, seed) if is_attack else image).clip(0, 255).astype(np.uint8)
        rows.append((write_image(folder / f"{seed}.png", image), f"p{seed // 12}", ("bona_fide", "attack")[is_attack]))
    return prepared(
        "nir", saved(pd.DataFrame(rows, columns=["path", "participant", "label"]), folder / "m.csv"), *WHOLE
    )


def aucs(data):
    table, truth = audit(data), data.manifest.is_bona_fide[data.splits == "test"]
    return [roc_auc_score(truth, table[f"{name}_score"]) for name in ("brightness", "border")]


def test_data_with_no_shortcut_shows_none(tmp_path):
    assert aucs(planted(tmp_path, in_the_middle)) == pytest.approx([0.5, 0.5], abs=0.15)


def test_attacks_on_both_sides_of_a_face_in_brightness_are_found(tmp_path):
    assert aucs(planted(tmp_path, darker_or_brighter))[0] > 0.99


def test_a_border_is_found_without_test_labels_and_without_a_validation_split(tmp_path):
    data = planted(tmp_path, on_the_border)
    brightness, border = aucs(data)
    assert abs(brightness - 0.5) < 0.15 < 0.97 < border

    before, is_test = audit(data), data.splits == "test"
    truth, cells = data.manifest.is_bona_fide[is_test], data.manifest.cells
    cells.loc[is_test, "label"] = np.where(truth, "attack", "bona_fide")
    assert (data.manifest.is_bona_fide[is_test] != truth).all()
    pd.testing.assert_frame_equal(audit(data), before)

    data.splits[data.splits == "val"] = "train"
    assert "val" not in split_summary(data)
    for table in (before, audit(data)):
        assert np.mean((table["border_score"] >= 0) == truth) > 0.9
    data.splits[is_test] = "train"
    assert audit(data).empty


def test_the_classifier_is_a_balanced_ridge_regression():
    random = np.random.default_rng(0)
    features, truth = random.normal(size=(200, 3)) * [1, 1000, 0], random.random(200) < 0.2
    ours = ShortcutClassifier(features, truth)
    weights = compute_sample_weight("balanced", truth) / 200
    reference = Ridge(0.03).fit(ours.terms(features), 2.0 * truth - 1, weights)
    np.testing.assert_allclose(ours(features), reference.predict(ours.terms(features)), atol=1e-8)


def test_measurements_are_of_the_light_stream_at_its_own_depth(tmp_path):
    rows, images = [], []
    for seed in range(24):
        sharp = 40.0 * scene(seed) + np.random.default_rng(seed).normal(0, 300, (32, 32))
        images.append((cv2.GaussianBlur(sharp, (0, 0), 1.5) if seed % 2 else sharp).astype(np.uint16))
        files = {"path_depth": scene(seed + 99).astype(np.uint16) + 500, "path_ir": images[-1]}
        row = {name: write_image(tmp_path / f"{name}{seed}.png", own) for name, own in files.items()}
        rows.append(row | {"participant": f"p{seed // 4}", "label": ("bona_fide", "attack")[seed % 4 > 1]})
    data = prepared("nir", saved(pd.DataFrame(rows), tmp_path / "m.csv"), *WHOLE, "data.streams=[depth,ir]")
    found, middles = measure(data.crops, data.modality, np.arange(24)), np.float64(images)[:, 8:24, 8:24]
    np.testing.assert_allclose(found.brightness, np.mean(images, (1, 2)), rtol=1e-4)
    expected = [100 * np.sqrt(np.mean(ndimage.laplace(own)[1:-1, 1:-1] ** 2)) / own.std() for own in middles]
    np.testing.assert_allclose(found.sharpness, expected, rtol=1e-3)
    assert found.sharpness[1::2].max() < found.sharpness[::2].min()
    assert set(audit(data)["face_size"]) == {32}


def test_a_run_stores_its_audit_apart_from_the_users_columns(svm_run):
    assert svm_run.table("audit")["test_label"].tolist() == svm_run.scores("test")["test_label"].tolist()
    assert np.isfinite(svm_run.table("audit").drop(columns="test_label").astype(float)).all(axis=None)
    assert not set(svm_run.table("audit")) & set(svm_run.table("samples"))

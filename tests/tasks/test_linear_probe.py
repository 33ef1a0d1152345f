"""A frozen network with a linear head: its cache, its inner folds, and the model that comes of them."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Trainer
from sklearn.linear_model import Ridge

import pad
from pad.data.cache.feature_cache import FeatureCache
from pad.data.images import read_image
from pad.datamodules import Treatment
from pad.datamodules.features import CachedFeatures
from pad.errors import PadError
from pad.models import heads
from pad.models.foundation import FoundationNetwork
from pad.models.heads import PENALTIES, LinearHead, RidgeDataset
from pad.rates import choose_threshold
from pad.runs.scores import trials_of
from pad.tasks import LivenessTask
from tests.support import prepared, rows_of, saved, task_of, tiny, train_tiny, weights_of, write_image, zero_bytes

CPU = torch.device("cpu")


@pytest.mark.parametrize(("count", "width"), [(30, 50), (50, 8)])
def test_the_head_is_scikit_learns_ridge_and_adapts_from_where_it_is(count, width, monkeypatch):
    monkeypatch.setattr(heads, "_TOLERANCE", 1e-6)
    rng = np.random.default_rng(0)
    features, labels, weights = rng.normal(size=(count, width)), rng.random(count) < 0.4, rng.uniform(0.5, 2, count)
    folds, head = np.arange(count) % 3, LinearHead(width).requires_grad_(False)
    examples = RidgeDataset(torch.tensor(features).float(), *map(torch.tensor, (labels, weights.astype("f4"), folds)))

    def predicted(penalty, chosen, start):
        ridge, shares = Ridge(penalty), weights[chosen] / weights[chosen].sum()
        return start + ridge.fit(features[chosen], (2 * labels - 1 - start)[chosen], shares).predict(features)

    for choice, penalty in enumerate(PENALTIES):
        start, lines = features @ head.slopes.numpy(), head.fitted(examples)
        held_out = head.held_out_values(lines, examples.features, examples.folds)[:, choice]
        expected = np.choose(folds, [predicted(penalty, folds != fold, start) for fold in range(3)])
        np.testing.assert_allclose(held_out, expected, atol=1e-4)
        head.take(lines, choice)
        np.testing.assert_allclose(head(examples.features), predicted(penalty, folds >= 0, start), atol=1e-4)


@torch.no_grad()
def test_the_head_settles_in_few_steps_on_features_like_a_networks(monkeypatch):
    """Their variances fall as a power, and there are more of them than the solver evens out."""
    rng, count, width = np.random.default_rng(0), 600, 900
    latent = rng.normal(size=(count, width)) * 30 / np.arange(1, width + 1) ** 0.6
    features, labels = latent @ np.linalg.qr(rng.normal(size=(width, width))).Q, latent[:, 5:9].sum(1) > 0
    examples = RidgeDataset(
        torch.tensor(features).float(), torch.tensor(labels), torch.ones(count), torch.arange(count) % 5
    )
    monkeypatch.setattr(heads, "_MOST_STEPS", 40)
    head = LinearHead(width)
    values = head.held_out_values(head.fitted(examples), examples.features, examples.folds)[::5]
    learned = np.arange(count) % 5 > 0
    for choice, penalty in enumerate(PENALTIES):
        ridge = Ridge(penalty * learned.sum()).fit(features[learned], 2 * labels[learned] - 1)
        np.testing.assert_allclose(values[:, choice], ridge.predict(features[::5]), atol=0.002)
    monkeypatch.setattr(heads, "_MOST_STEPS", 2)
    with pytest.raises(PadError, match="has not settled"):
        head.fitted(examples)


def test_features_that_never_vary_give_a_flat_line():
    labels = torch.arange(8) < 2
    lines = LinearHead(3).fitted(RidgeDataset(torch.zeros(8, 3), labels, torch.ones(8), torch.arange(8) % 2))
    assert not lines.slopes.any()
    assert (lines.offsets == -0.5).all()


def test_the_middle_of_the_crop_has_features_of_its_own():
    network, images = FoundationNetwork("test_resnet", 1, 512, pretrained=False), torch.rand(1, 1, 512, 512)
    framed = images.clone()
    framed[..., :4, :] = 1
    middle, whole = (network.features(images) != network.features(framed)).chunk(2, 1)
    assert whole.any()
    assert not middle.any()


def test_nobody_is_set_aside_and_the_threshold_is_from_inner_folds(foundation_run, nir_manifest):
    run, splits = foundation_run, foundation_run.table("split")
    assert set(splits["split"]) == {"train", "test"}
    validation = run.scores("val")
    assert set(validation["claimed_id"]) == set(splits.query("split == 'train'")["participant"])
    assert run.result["threshold"] == choose_threshold(trials_of(validation), run.config.eval.criterion)
    predicted, tested = pd.DataFrame(pad.load(run.folder).predict(nir_manifest)).set_index("path"), run.scores("test")
    np.testing.assert_allclose(predicted["score"][tested["test_label"]], tested["score"], atol=1e-3)


def test_inner_folds_show_that_labels_by_chance_cannot_be_learned(nir_manifest, frozen_vit, tmp_path):
    """Each person gets one class, which the head can learn by heart, but not for a person it has not seen."""
    rows = rows_of(nir_manifest).query("label == 'bona_fide'")
    is_attack = rows["participant"].factorize()[0] % 2 == 0
    manifest = saved(rows.assign(label=np.where(is_attack, "attack", "bona_fide"), attack_type=""), tmp_path / "m.csv")
    run = train_tiny("nir_foundation", manifest, tmp_path / "run", *frozen_vit, "augment.policy=none", "split.test=0.2")
    scores, validation = pd.DataFrame(pad.load(run.folder).predict(manifest)).set_index("path"), run.scores("val")
    by_heart = validation.assign(score=scores["score"][validation["test_label"]].to_numpy())
    assert trials_of(by_heart).curve.auc > run.result["val"]["auc"] + 0.25


def test_the_test_people_have_no_say(foundation_run, nir_manifest, frozen_vit, tmp_path):
    rows, tested = rows_of(nir_manifest), foundation_run.table("split").query("split == 'test'")["participant"]
    for index in rows.index[rows["participant"].isin(tested)]:
        rows.loc[index, "path"] = str(write_image(tmp_path / f"{index}.png", read_image(rows["path"][index]) // 2))
    other = train_tiny(
        "nir_foundation", saved(rows, tmp_path / "m.csv"), tmp_path / "run", *frozen_vit, "split.test=0.3"
    )
    torch.testing.assert_close(weights_of(other), weights_of(foundation_run), rtol=0, atol=0)
    assert other.result["probability"] == foundation_run.result["probability"]
    assert not np.allclose(other.scores("test")["score"], foundation_run.scores("test")["score"], atol=0.01)


@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
def test_folds_seeds_and_arms_share_the_features(depth, nir_manifest, frozen_vit, tmp_path):
    rows = rows_of(nir_manifest).iloc[::3]
    rows["path"] = [
        write_image(tmp_path / f"{n}.png", read_image(path).astype(depth)) for n, path in rows["path"].items()
    ]
    settings = (saved(rows, tmp_path / "m.csv"), f"data.cache_dir={tmp_path}/cache", *frozen_vit, "split.folds=2")

    def images_cached():
        return sum(file.stat().st_size for file in tmp_path.glob("cache/features-*/keys"))

    def images_computed(name, *more):
        before = images_cached()
        train_tiny("nir_foundation", settings[0], tmp_path / name, *settings[1:], *more)
        return images_cached() - before

    first, second = images_computed("a"), images_computed("b", "split.fold=1")
    assert first > second > 0
    assert images_computed("c", "seed=1", "split.seed=1") == images_computed("d", "augment.policy=none") == 0
    assert images_computed("e", "augment.severity=0.5") > 0


def test_cached_features_are_those_of_the_treated_images(nir_manifest, frozen_vit):
    data = prepared("nir_foundation", nir_manifest, *frozen_vit)
    network, rows = task_of(tiny("nir_foundation", nir_manifest, *frozen_vit)).network, data.rows("test")
    blur = data.test_noises[:1]
    for treatment in (Treatment(), data.treatment("val"), Treatment("noise", blur), Treatment("noise", blur, 2.0)):
        images = torch.cat([data.batch(request, CPU).images for request in data.requests(rows, treatment)])
        for _ in range(2):
            torch.testing.assert_close(CachedFeatures(network, data).of(rows, treatment), network.features(images))


def test_only_training_views_are_rounded_and_the_cache_keeps_them_apart(nir_manifest, frozen_vit):
    data = prepared("nir_foundation", nir_manifest, *frozen_vit)
    network, rows = task_of(tiny("nir_foundation", nir_manifest, *frozen_vit)).network, data.rows("test")[:4]
    exact, rounded = CachedFeatures(network, data), CachedFeatures(network, data)
    rounded.rounds_views = True
    views = [own.treated(rows, data.view_keys(rows, 9), data.treatment("train")) for own in (rounded, exact)]
    assert 1e-5 < (views[0] - views[1]).norm() / views[1].norm() < 0.02
    noisy = Treatment("noise", data.test_noises, 0.7)
    images = data.batch(data.requests(rows, noisy)[0], CPU).images
    torch.testing.assert_close(rounded.of(rows, noisy), network.features(images))


def test_runs_side_by_side_compute_each_feature_once(tmp_path):
    keys, asked = np.random.default_rng(0).integers(2**63, size=300, dtype=np.uint64), []

    def compute(some):
        asked.append(some)
        time.sleep(0.01)
        return some[:, None]

    with ThreadPoolExecutor(3) as pool:
        for values in pool.map(lambda _: FeatureCache(tmp_path, 1).get(keys, compute), range(3)):
            np.testing.assert_array_equal(values[:, 0], range(300))
    assert sum(map(len, asked)) == 300


@pytest.mark.parametrize("name", ["keys", "values"])
@pytest.mark.parametrize("start", [0, 19, 26, 44])
def test_a_feature_cache_with_zeroed_bytes_returns_the_same_rows(name, start, tmp_path):
    keys, rows = np.arange(5, dtype=np.uint64) + 2**60, np.random.default_rng(0).random((5, 3), np.float32)
    FeatureCache(tmp_path, 3).get(keys, rows.__getitem__)
    zero_bytes(tmp_path / name, start, 6)
    np.testing.assert_array_equal(FeatureCache(tmp_path, 3).get(keys, rows.__getitem__), rows)
    np.testing.assert_array_equal(FeatureCache(tmp_path, 3).get(keys, compute=None), rows)


def test_a_torn_feature_cache_is_mended(tmp_path):
    keys, asked = np.arange(5, dtype=np.uint64) * 7, []

    def compute(some):
        asked.extend(some)
        return np.repeat(keys[some, None], 3, 1)

    FeatureCache(tmp_path, 3).get(keys[:4], compute)
    (tmp_path / "values").write_bytes((tmp_path / "values").read_bytes()[:-5])
    np.testing.assert_array_equal(FeatureCache(tmp_path, 3).get(keys, compute), np.repeat(keys[:, None], 3, 1))
    assert len(asked) == 4 + 2


def test_an_official_validation_split_gives_the_threshold(nir_manifest, frozen_vit, tmp_path):
    rows = rows_of(nir_manifest)
    rows["split"] = np.array(["train"] * 6 + ["val"] * 2 + ["test"] * 2)[rows["participant"].factorize()[0]]
    run = train_tiny("nir_foundation", saved(rows, tmp_path / "m.csv"), tmp_path / "run", *frozen_vit)
    assert set(run.scores("val")["claimed_id"]) == set(rows.query("split == 'val'")["participant"])


def test_it_refuses_evaluates_and_loads_like_any_model(foundation_run, nir_manifest, frozen_vit, cli):
    run, stripes = foundation_run, (np.indices((90, 90))[0] // 6 % 2 * 200 + 20).astype(np.uint8)
    assert pad.load(run.folder, "none").predict(stripes)[0]["refusal"] == "not_a_face"
    evaluation = json.loads(cli("evaluate", run.folder, "eval.severities=[1]", "--json").out)
    assert evaluation["test_noisy"]["auc"] == run.result["test_noisy"]["auc"]
    data = prepared("nir_foundation", nir_manifest, *frozen_vit, "split.test=0.3")
    trainer = Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
    (logged,) = trainer.test(LivenessTask.load_from_checkpoint(run.folder), data, verbose=False)
    assert logged["test/acer"] == pytest.approx(run.result["test"]["acer"])


@pytest.mark.parametrize(
    ("recipe", "setting", "message"),
    [
        ("nir", "split.val=0", "nobody to choose the threshold"),
        ("nir_foundation", "split.test=0", "pad finalize"),
        ("nir_foundation", "model.freeze=1", "fitted at once"),
        ("nir_foundation", "trainer.devices=2", "one device"),
        ("nir_foundation", "model.backbone=block_head", "needs a timm backbone"),
    ],
)
def test_what_cannot_work_says_so(recipe, setting, message, nir_manifest, tmp_path):
    with pytest.raises(PadError, match=message):
        train_tiny(recipe, nir_manifest, tmp_path, setting)

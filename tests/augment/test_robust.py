"""The `robust` policy, the losses of quality, and the training that the `nir` recipe adds to them."""

import json

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import pad
from pad.augment import (
    Draws,
    Inversion,
    RandomClipping,
    RandomDimming,
    RandomEqualization,
    RandomGlare,
    RandomShrinking,
    policies,
)
from pad.config import load_config
from pad.data.images import read_image
from pad.datamodules.loaders import BatchRequest
from pad.train.trainer import lengths, passes
from tests.support import prepared, rows_of, saved, scene, tiny, train_tiny, write_image

CPU = torch.device("cpu")


def test_each_loss_of_quality_is_what_it_says():
    images = torch.rand(3, 1, 60, 80, generator=torch.Generator().manual_seed(0)) * 0.5
    np.testing.assert_allclose((RandomClipping(0.25)(images) == 1).float().mean((1, 2, 3)), 0.25, atol=0.03)
    torch.testing.assert_close(RandomDimming(0.5, severity=2)(images), images / 4)
    small = Image.fromarray(images[0, 0].numpy()).resize((24, 24), Image.BILINEAR)
    np.testing.assert_allclose(RandomShrinking(24)(images)[0, 0], small.resize((80, 60), Image.BILINEAR), atol=1e-5)


@pytest.mark.parametrize("clip_limit", [2, 4])
def test_equalization_matches_opencv_clahe(clip_limit):
    images = np.stack([scene(seed, 512) // (seed + 1) for seed in range(3)])
    expected = [cv2.createCLAHE(clip_limit, (8, 8)).apply(image) for image in images]
    actual = 255 * RandomEqualization(clip_limit)(torch.from_numpy(images)[:, None] / 255)[:, 0]
    assert np.abs(actual.numpy() - expected).mean() < 2 < np.abs(np.float32(images) - expected).mean() / 4


def test_glare_is_two_white_spots_and_inversion_is_the_negative():
    images = torch.full((4, 1, 200, 200), 0.25)
    torch.testing.assert_close(Inversion()(images), 1 - images)
    for image in RandomGlare(0.05)(images)[:, 0]:
        label_count, _, statistics, _ = cv2.connectedComponentsWithStats(np.uint8(image.numpy() > 0.625))
        assert (label_count, image.max()) == (3, 1)
        np.testing.assert_allclose(statistics[1:, cv2.CC_STAT_AREA], np.pi * 10**2, rtol=0.05)


def test_a_third_of_the_samples_keep_their_very_pixels_alone_or_in_a_batch():
    images = torch.rand(600, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    draws = Draws.from_keys(np.arange(600, dtype=np.uint64))
    result = policies.reframed(images, draws)
    for sharp in (images, images.flip(3)):
        assert (result == sharp).flatten(1).all(1).float().mean() == pytest.approx(1 / 6, abs=0.04)
    alone = torch.cat([policies.reframed(images[[sample]], draws[[sample]]) for sample in range(20)])
    torch.testing.assert_close(alone, result[:20])


def test_a_sample_is_treated_alike_in_any_batch_and_doubt_counts_against_it(nir_manifest):
    data = prepared("nir", nir_manifest)
    rows, treatment = np.repeat(data.rows("train"), 6), data.treatment("train")
    keys = np.arange(len(rows), dtype=np.uint64)
    whole, part = (
        data.batch(BatchRequest(rows[own], keys[own], treatment), CPU) for own in (slice(None), slice(5, 12))
    )
    torch.testing.assert_close(whole.images[5:12], part.images, atol=1e-4, rtol=0)
    assert 0 <= whole.images.min() <= whole.images.max() <= 1
    assert (whole.noise >= 0).mean() == pytest.approx(0.5, abs=0.08)
    plain = data.batch(BatchRequest(rows, keys, treatment._replace(policy="mixed")), CPU)
    factors, is_real = (whole.weights / plain.weights).numpy(), whole.is_bona_fide.bool().numpy()
    assert np.unique(factors[is_real].round(3)) == pytest.approx([0, 1 / 5, 1 / 3, 1 / 2, 1], abs=1e-3)
    assert set(factors[~is_real].round(3)) == {1, 2, 3, 5}
    assert (whole.noise[factors != 1] < 0).all()
    assert data.treatment("val") == data.treatment("val_common")


def test_small_data_is_repeated_unless_the_user_sets_the_length(nir_manifest):
    data = prepared("nir", nir_manifest)
    for settings, least, most in ((["trainer.max_epochs=null"], 400, 480), (["trainer.max_epochs=2"], 10, 30)):
        config = tiny("nir", nir_manifest, *settings)
        data.passes = passes(config, data)
        assert least <= lengths(config.trainer, data)["max_epochs"] * len(data.train_dataloader()) <= most
    data.passes = 3
    keys = np.concatenate([batch.request.keys for batch in data.train_dataloader()])
    assert len(set(keys)) == len(keys)


def test_a_person_with_nine_times_the_samples_is_drawn_three_times_as_often(nir_manifest, tmp_path):
    rows = rows_of(nir_manifest)
    rows["split"] = np.array(["train"] * 8 + ["val", "test"])[person := rows["participant"].factorize()[0]]
    is_attack = rows["label"] != "bona_fide"
    rows = rows[~(is_attack & (person == 1) & rows.assign(p=person).duplicated(["p", "label"]))]
    data = prepared("nir", saved(rows, tmp_path / "m.csv"))
    data.passes = 60
    drawn = np.concatenate([request.rows for request in data.train_dataloader()])
    counts = np.bincount(data.people[drawn][~data.manifest.is_bona_fide[drawn]])
    assert counts[0] / counts[1] == pytest.approx(3, rel=0.05)
    assert data.manifest.is_bona_fide[drawn].mean() == pytest.approx(0.5, abs=0.005)
    data.balance_classes = False
    drawn, share = np.concatenate([own.rows for own in data.train_dataloader()]), data.manifest.is_bona_fide
    assert share[drawn].mean() == pytest.approx(share[data.rows("train")].mean(), abs=0.005)


def test_the_recipes_frozen_stages_are_for_its_own_network_only():
    assert load_config("nir").model.freeze == 2
    for setting in ("model.pretrained=false", "model.backbone=resnet18", "model.network=mine.Net"):
        assert load_config("nir", [setting]).model.freeze == 0
        assert load_config("nir", [setting, "model.freeze=1"]).model.freeze == 1


def test_the_table_of_quality_counts_what_predict_accepts(nir_manifest, cli, tmp_path):
    run = train_tiny("nir", nir_manifest, tmp_path / "run", "split.test=0.5", "trainer.max_epochs=4")
    assert run.read("training")["best_epoch"] == 4  # the last
    evaluation = json.loads(cli("evaluate", run.folder, "eval.severities=[]", "--json").out)
    quality = {record["noise"]: record for record in evaluation["quality"]}
    assert list(quality) == ["clipped", "shrunk", "dimmed", "equalized", "glare", "inverted"]
    rows = rows_of(nir_manifest).merge(run.table("split")).query("split == 'test' and label != 'bona_fide'")
    clean = np.mean(run.scores("test").query("not is_bonafide")["score"] >= run.result["threshold"])
    rows["path"] = [write_image(tmp_path / f"{n}.png", read_image(path) // 2) for n, path in rows["path"].items()]
    accepted = np.mean(
        [own["decision"] == "bona_fide" for own in pad.load(run.folder).predict(saved(rows, tmp_path / "m.csv"))]
    )
    assert quality["dimmed"]["attacks_accepted"] == pytest.approx(accepted, abs=0.05)
    assert quality["dimmed"]["rise"] == pytest.approx(quality["dimmed"]["attacks_accepted"] - clean)


def test_the_probability_is_the_same_in_predict_the_result_and_the_onnx_file(nir_run, nir_manifest, cli, tmp_path):
    cli("export", nir_run.folder, "-o", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    formula, stored = session.get_modelmeta().custom_metadata_map["probability"], nir_run.result["probability"]
    assert [output.name for output in session.get_outputs()] == ["score", "decision"]
    result = pad.load(nir_run.folder).predict(nir_manifest)[0]
    assert eval(formula, {"exp": np.exp, "score": result["score"]}) == pytest.approx(result["probability"])
    assert np.log(1 / result["probability"] - 1) == pytest.approx(-stored["slope"] * result["score"] - stored["offset"])
    assert f"{result['probability']:.3f}" == cli("predict", nir_run.folder, nir_manifest).out.split()[2]

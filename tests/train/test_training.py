import json
import os
import pickle
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch

import pad
from pad.config.run import Run
from pad.data.images import read_image
from pad.datamodules.loaders import TrainingLoader
from pad.errors import PadError
from pad.runs.results import assess, assess_files
from tests.support import (
    TINY,
    contents,
    needs_gpu,
    prepared,
    rows_of,
    saved,
    task_of,
    tiny,
    train_tiny,
    weights_of,
    with_plain_attacks,
    write_image,
)

CPU = torch.device("cpu")


def test_the_run_folder_and_its_figures_come_from_the_score_files(nir_run, cli):
    names = (
        "config.yaml split.csv model.ckpt last.ckpt scores-val.csv scores-test.csv scores-test-noisy.csv result.json"
    )
    assert set(names.split()) <= {path.name for path in nir_run.folder.iterdir()}
    assert (
        (nir_run.folder / "scores-test.csv")
        .read_text()
        .startswith("claimed_id,test_label,is_bonafide,attack_type,score\n")
    )
    recomputed = json.loads(
        cli("metrics", nir_run.folder / "scores-val.csv", nir_run.folder / "scores-test.csv", "--json").out
    )
    for key in ("format", "threshold", "val", "test"):
        assert recomputed[key] == nir_run.result[key]
    assert weights_of(nir_run)["threshold"] == nir_run.result["threshold"]
    split = nir_run.table("split")
    assert split["participant"].is_unique
    assert set(nir_run.scores("test")["claimed_id"]) == set(split["participant"][split["split"] == "test"])


def test_it_learns_and_keeps_its_best_epoch(nir_manifest, tmp_path):
    def striped(image):  # evidence that survives 32 px
        image[np.arange(240) // 12 % 2 == 0] //= 2
        return image

    run = train_tiny(
        "nir_paper",
        with_plain_attacks(nir_manifest, tmp_path, striped),
        tmp_path / "run",
        "trainer.max_epochs=6",
        "optim.lr=0.005",
        "split.test=0.2",
    )
    training = run.read("training")
    best = min(training["history"], key=lambda epoch: (epoch["val_eer"], epoch["val_loss"]))
    assert (training["best_epoch"], run.result["val"]["eer"]) == (best["epoch"], pytest.approx(best["val_eer"]))
    assert run.result["test"]["auc"] > 0.95


@pytest.mark.parametrize("recipe", ["nir", "mwir", "mwir_svm"])
def test_test_labels_and_images_change_neither_weights_nor_threshold(recipe, request, tmp_path):
    rows = rows_of(request.getfixturevalue(f"{recipe.partition('_')[0]}_manifest"))
    if recipe == "nir":  # deep images, whose range is fitted too
        rows["path"] = [
            write_image(tmp_path / f"{i}.png", read_image(path).astype(np.uint16) * 4)
            for i, path in enumerate(rows["path"])
        ]
    first = train_tiny(recipe, saved(rows, tmp_path / "a.csv"), tmp_path / "a")
    tested = rows["participant"].isin(first.scores("test")["claimed_id"])
    rows.loc[tested, ["label", "attack_type"]] = rows.loc[tested, ["label", "attack_type"]].to_numpy()[::-1]
    for column in rows.filter(regex="^path"):
        for index in rows.index[tested]:
            rows.loc[index, column] = str(
                write_image(tmp_path / f"{column}{index}.png", read_image(rows[column][index])[::-1] * 2)
            )
    second = train_tiny(recipe, saved(rows, tmp_path / "b.csv"), tmp_path / "b")
    torch.testing.assert_close(weights_of(second), weights_of(first), rtol=0, atol=0)
    assert not np.allclose(first.scores("test")["score"], second.scores("test")["score"])


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("nir", ["augment.policy=geometric", "trainer.accumulate_grad_batches=2", "trainer.gradient_clip_val=1"]),
        ("nir", ["augment.policy=bsc", "trainer.max_steps=3", "trainer.limit_val_batches=1"]),
        ("nir", ["augment.policy=noise", "model.noise_head=true", "trainer.precision=bf16-mixed"]),
        ("nir", ["model.backbone=test_vit", "trainer.limit_train_batches=0.5", "eval.robustness=true"]),
        ("mwir", ["model.backbone=test_efficientnet"]),
        ("mwir", ["data.representation=stokes", "split.by=image", "split.allow_overlap=true", "split.folds=2"]),
        pytest.param("nir", ["trainer.accelerator=gpu"], marks=needs_gpu),
        pytest.param("mwir", ["trainer.accelerator=gpu"], marks=needs_gpu),
    ],
    ids=str,
)
def test_variants_train_and_predict_what_they_scored(recipe, overrides, request, tmp_path):
    manifest = request.getfixturevalue(f"{recipe}_manifest")
    run = train_tiny(recipe, manifest, tmp_path / "run", *overrides)
    predicted = pd.DataFrame(pad.load(run.folder, device="cpu").predict(manifest)).set_index("path")["score"]
    np.testing.assert_allclose(predicted[run.scores("test")["test_label"]], run.scores("test")["score"], atol=1e-3)
    assert ("Splits overlap" in " ".join(run.result["notes"])) == ("split.by=image" in overrides)


def test_the_head_reports_what_it_learned(mwir_run):
    assert mwir_run.result["learned"] == pytest.approx({"T": 77, "c1": 0.07, "c2": 2.5}, rel=0.2)
    assert mwir_run.result["learned"]["T"] != 77


def test_evaluation_noise_depends_only_on_the_sample_and_its_seed(nir_manifest, tmp_path):
    def images(manifest, *overrides):
        data = prepared("nir", manifest, *overrides)
        return torch.cat(
            [data.batch(part, CPU).images for part in data.requests(data.rows("test"), data.treatment("test_noisy"))]
        )

    shuffled = saved(rows_of(nir_manifest)[::-1], tmp_path / "m.csv")
    same = images(shuffled, "seed=5", "data.batch_size=5", "augment.policy=none", "augment.without=[blur]")
    assert (same - images(nir_manifest)).abs().mean() < 1e-6
    assert (same - images(nir_manifest, "eval.seed=1")).abs().mean() > 0.05


@pytest.mark.parametrize(("policy", "share"), [("none", 0), ("bsc", 0), ("mixed", 0.5), ("noise", 1)])
def test_validation_gets_trainings_share_of_noise(nir_manifest, policy, share):
    data = prepared("nir", nir_manifest, f"augment.policy={policy}", "split.val=0.45")
    for loader in (data.train_dataloader(), data.val_dataloader()):
        noises = np.concatenate([batch.noise for batch in loader])
        assert (noises >= 0).mean() == pytest.approx(share, abs=0.2 * (share == 0.5))


def test_ranks_share_an_epoch_and_draw_anew(nir_manifest):
    loader = TrainingLoader(prepared("nir_paper", nir_manifest), world_size=2)
    first, second, later = (list(loader.list_requests(epoch, rank)) for epoch, rank in ((0, 0), (0, 1), (1, 0)))
    rows = np.concatenate([request.rows for request in first + second])
    keys = np.concatenate([request.keys for request in first + second + later])
    assert (len(set(rows)), len(set(keys))) == (80, 120)


def test_a_folder_belongs_to_one_run(nir_run, nir_manifest, tmp_path, cli):
    before = contents(nir_run.folder)
    command = (
        "train",
        "nir",
        *TINY["nir"],
        f"data.manifest={nir_manifest}",
        f"run.dir={nir_run.folder}",
        "split.test=0.5",
    )
    assert "optim.lr was 0.001 and is now 0.1" in cli(*command, "optim.lr=0.1", status=2).err
    assert (
        "images or labels differ"
        in cli(*command, f"data.manifest={saved(rows_of(nir_manifest)[1:], tmp_path / 'm.csv')}", status=2).err
    )
    moved = shutil.copytree(nir_manifest.parent, tmp_path / "moved") / "manifest.csv"
    assert "ACER" in cli(*command, f"data.manifest={moved}", "wandb.project=x", "data.workers=1").out
    assert contents(nir_run.folder) == before


def test_a_test_split_without_attacks_is_undefined_not_perfect(nir_manifest, tmp_path):
    rows = rows_of(nir_manifest).assign(split=np.repeat(["train"] * 8 + ["test"] * 2, 12))
    manifest = saved(rows.query("split == 'train' or label == 'bona_fide'"), tmp_path / "m.csv")
    result = train_tiny("nir", manifest, tmp_path / "run", "run.report=true").result
    assert (result["test"]["apcer"], result["test"]["acer"]) == (None, None)
    assert "no attack sample has a score" in " ".join(result["notes"])


@pytest.mark.usefixtures("yunet")
def test_frames_with_no_face_are_failures_and_yunet_travels(nir_manifest, tmp_path, monkeypatch):
    rows = rows_of(nir_manifest)[["path", "participant", "label", "attack_type"]][::3]
    dark = rows.drop_duplicates("participant").assign(label="attack", attack_type="replay")
    dark["path"] = write_image(tmp_path / "dark.png", np.zeros((240, 320), np.uint8))
    run = train_tiny("nir", saved(pd.concat([rows, dark]), tmp_path / "m.csv"), tmp_path / "run", "data.detector=yunet")
    assert run.result["test"]["failures"]["by_attack"]["replay"] == 1
    assert run.result["test"]["apcer_by_attack"]["replay"] is None
    monkeypatch.setattr("pad.models.detectors.yunet.yunet_weights", None)
    scores = run.scores("test")
    predicted = pad.load(shutil.copy(run.model, tmp_path)).predict(list(scores["test_label"]))
    np.testing.assert_allclose(np.array([own["score"] for own in predicted], float), scores["score"], atol=1e-3)


def test_fine_tuning_starts_from_the_run_and_tests_only_new_people(nir_run, nir_manifest, tmp_path):
    start = f"model.init_from={nir_run.folder}"
    tuned = train_tiny("nir", nir_manifest, tmp_path / "a", start, "split.seed=7", "split.test=0.3", "optim.lr=0")
    assert set(tuned.scores("test")["claimed_id"]) < set(nir_run.scores("test")["claimed_id"])
    key = "network.backbone.conv_stem.weight"
    assert torch.equal(weights_of(tuned)[key], weights_of(nir_run)[key])
    assert set(nir_run.table("seen")["image_digest"]) < set(tuned.table("seen")["image_digest"])
    renamed = rows_of(nir_manifest).assign(
        participant=lambda rows: "x" + rows["participant"], split=np.repeat(["train"] * 4 + ["test"] * 6, 12)
    )
    with pytest.raises(PadError, match="who cannot be tested"):
        train_tiny("nir", saved(renamed, tmp_path / "m.csv"), tmp_path / "b", start, "data.name=other")
    with pytest.raises(PadError, match=r"Add data\.image_size=32"):
        train_tiny("nir", nir_manifest, tmp_path / "c", start, "data.image_size=48")


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("write", [torch.save, lambda content, path: path.write_bytes(pickle.dumps(content))])
def test_a_strangers_checkpoint_runs_no_code(write, tmp_path, cli):
    write({"format": 1, "settings": Payload(tmp_path / "ran")}, Run(tmp_path).model)
    assert "holds code" in cli("predict", tmp_path, "a.png", status=2).err
    assert not (tmp_path / "ran").exists()


def test_a_strangers_weights_run_no_code(nir_manifest, tmp_path):
    torch.save({"state_dict": Payload(tmp_path / "ran")}, tmp_path / "w.pth")
    with pytest.raises(PadError, match="Cannot get pretrained weights"):
        task_of(tiny("nir", nir_manifest, "model.pretrained=true", f"model.weights={tmp_path}/w.pth"))
    assert not (tmp_path / "ran").exists()


def test_the_checkpoint_names_no_person_and_no_path(nir_run, nir_manifest):
    assert not any(secret.encode() in nir_run.model.read_bytes() for secret in ("sim0-", str(nir_manifest.parent)))


def test_mwir_arms_face_one_test_whatever_noise_they_train_with(mwir_manifest):
    def images(split, *overrides):
        data = prepared("mwir", mwir_manifest, *overrides)
        return data.batch(data.requests(data.rows("val"), data.treatment(split))[0], CPU).images

    stronger = ("augment.slip=1", "augment.gain_drift=0.01", "augment.sensor_noise=30")
    for split in ("train", "val", "val_common", "test_noisy"):
        assert torch.equal(images(split), images(split, *stronger)) == (split in ("val_common", "test_noisy"))


@pytest.mark.parametrize("setting", ["model.gradient_threshold=50", "model.c1=0.2", "model.c2=4"])
def test_fine_tuning_does_not_drop_the_heads_settings_in_silence(setting, mwir_run, mwir_manifest, tmp_path):
    with pytest.raises(PadError, match=f"Add {setting.partition('=')[0]}="):
        train_tiny("mwir", mwir_manifest, tmp_path, f"model.init_from={mwir_run.folder}", setting)


def test_a_run_that_does_worse_than_chance_is_not_told_to_flip(nir_run):
    scores = {
        name: nir_run.scores(name).assign(score=lambda own: -1.0 * own["is_bonafide"]) for name in ("val", "test")
    }
    notes = " ".join(assess(scores, "eer")["notes"])
    assert "worse than chance" in notes
    assert "flip" not in notes
    assert "flip" not in " ".join(assess_files(scores | {"val": scores["val"].eval("score = -score")}, "eer")["notes"])


@pytest.mark.parametrize("backbone", ["swin_tiny_patch4_window7_224", "efficientformer_l1", "maxvit_pico_rw_256"])
def test_a_backbone_takes_the_image_size_or_says_which_it_wants(backbone, nir_manifest):
    config = tiny("nir", nir_manifest, f"model.backbone={backbone}", "data.image_size=112")
    try:
        outcome = task_of(config).scorer(torch.zeros(2, 1, 112, 112)).shape
    except PadError as error:
        outcome = re.search(r"cannot take images of 112 pixels. Set data.image_size=2\d\d", str(error)) and "named"
    assert outcome == ((2,) if backbone.startswith(("swin", "efficientformer")) else "named")


def test_only_the_head_starts_afresh(nir_manifest, monkeypatch):
    def with_a_gate(*arguments, **options):
        model = create(*arguments, **options)
        model.gate = torch.nn.Linear(8, 1)
        torch.nn.init.ones_(model.gate.weight)
        return model

    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", with_a_gate)
    backbone = task_of(tiny("nir", nir_manifest)).network.backbone
    assert (backbone.gate.weight == 1).all()
    assert backbone.classifier.weight.std() < 0.02


def test_small_data_is_repeated_to_reach_the_least_steps(nir_manifest, tmp_path):
    settings = ("trainer.max_epochs=null", "data.batch_size=64", "optim.least_steps=20")
    assert 20 <= train_tiny("nir", nir_manifest, tmp_path, *settings).read("training")["history"][-1]["step"] < 40

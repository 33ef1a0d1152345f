"""The GPU path: on a real GPU where there is one, and otherwise on a pretend one."""

import gc
import json

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from lightning.pytorch.plugins import MixedPrecision

import pad
from pad.augment import sensor
from pad.data.images import read_image
from pad.datamodules.loaders import CropStore
from pad.errors import PadError
from pad.ops.devices import pick_device
from pad.simulate import simulate
from pad.tasks import LivenessTask
from pad.train import trainer
from tests.pretend_gpu import GPU, any_gpu, pretend_gpu
from tests.support import ANY_RANKING, ROOT, TINY, rows_of, saved, train_tiny, write_image

ON_GPU = "trainer.accelerator=gpu"


class Killed(BaseException):
    pass


@pytest.fixture
def gpu():
    with any_gpu() as count_work:
        yield count_work


def kill_in_second_epoch(task):
    if task.current_epoch:
        raise Killed


@pytest.mark.parametrize("recipe", ["nir", "mwir", "mwir_svm"])
def test_training_resuming_evaluation_and_prediction(recipe, request, tmp_path, monkeypatch, cli):
    manifest, settings = request.getfixturevalue(f"{recipe.partition('_')[0]}_manifest"), ["trainer.max_epochs=2"]
    if recipe == "nir":
        torch.save(timm.create_model("test_efficientnet").state_dict(), tmp_path / "w.pth")
        settings += ["model.pretrained=true", f"model.weights={tmp_path}/w.pth", "model.noise_head=true"]
    gpu = request.getfixturevalue("gpu")
    if recipe != "mwir_svm":
        with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
            patch.setattr(LivenessTask, "on_train_epoch_start", kill_in_second_epoch)
            train_tiny(recipe, manifest, tmp_path / "run", ON_GPU, *settings)
    run = train_tiny(recipe, manifest, tmp_path / "run", ON_GPU, *settings)
    assert not [own for own in gc.get_objects() if type(own) is CropStore and own.device == GPU]

    trained = gpu()
    evaluation = json.loads(cli("evaluate", run.folder, "eval.severities=[1]", "--json").out)
    assert evaluation["test_noisy"]["auc"] == run.result["test_noisy"]["auc"]
    evaluated, scores = gpu(), run.scores("test")
    for device in ("auto", "cpu"):
        predicted = pd.DataFrame(pad.load(run.folder, device=device).predict(manifest)).set_index("path")["score"]
        np.testing.assert_allclose(predicted[scores["test_label"]], scores["score"], atol=1e-3)
    assert 0 < trained < evaluated < gpu()


def test_a_frozen_network_is_fitted_and_adapted(nir_manifest, frozen_vit, request, tmp_path):
    camera = simulate("nir", tmp_path / "camera", participants=1, frames=6, seed=7)
    request.getfixturevalue("gpu")
    settings = (*frozen_vit, ON_GPU, f"data.cache_dir={tmp_path}/cache", "eval.robustness=true", "eval.severities=[]")
    run = train_tiny("nir_foundation", nir_manifest, tmp_path / "run", *settings)
    predicted, scores = pd.DataFrame(pad.load(run.folder, device="cpu").predict(nir_manifest)), run.scores("test")
    np.testing.assert_allclose(predicted.set_index("path")["score"][scores["test_label"]], scores["score"], atol=2e-3)
    assert pad.calibrate(run.folder, tmp_path / "new", f"data.manifest={camera}", ANY_RANKING).result["calibration"][
        "held_out"
    ]


@pytest.mark.usefixtures("gpu")
def test_several_streams(nir_manifest, tmp_path):
    rows = rows_of(nir_manifest).rename(columns={"path": "path_rgb"})
    rows["path_depth"] = [
        write_image(tmp_path / f"{n}.png", read_image(path) * np.uint16(9)) for n, path in enumerate(rows["path_rgb"])
    ]
    manifest = saved(rows, tmp_path / "m.csv")
    run = train_tiny("nir", manifest, tmp_path / "run", ON_GPU, "data.streams=[rgb,depth]", "trainer.max_epochs=1")
    predicted, scores = pd.DataFrame(pad.load(run.folder).predict(manifest)), run.scores("test")
    np.testing.assert_allclose(predicted.set_index("path")["score"][scores["test_label"]], scores["score"], atol=1e-3)


@pytest.mark.usefixtures("gpu")
def test_the_users_own_network_loss_and_noise(nir_manifest, tmp_path):
    small = (*TINY["nir"], f"data.manifest={nir_manifest}", f"run.dir={tmp_path}", "model.freeze=1")
    run = pad.fit(ROOT / "examples/pixelwise/pixelwise.yaml", *small, ON_GPU)
    predicted = pd.DataFrame(pad.load(run.folder, device="cpu", trust_code=True).predict(nir_manifest))
    scores = run.scores("test")
    np.testing.assert_allclose(predicted.set_index("path")["score"][scores["test_label"]], scores["score"], atol=1e-3)


@pytest.mark.usefixtures("gpu")
def test_a_planted_mix_up_is_caught(nir_manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(
        sensor, "per_sample", lambda values, _: torch.tensor(values).float().view(len(values), -1, 1, 1)
    )
    train_tiny("nir", nir_manifest, tmp_path / "cpu", "trainer.max_steps=2")
    with pytest.raises(RuntimeError, match="same device"):
        train_tiny("nir", nir_manifest, tmp_path / "gpu", "trainer.max_steps=2", ON_GPU)


@pytest.mark.parametrize(
    ("card", "built_for", "works"),
    [
        ((6, 1), ("sm_75", "sm_90", "compute_90"), False),
        ((12, 0), ("sm_75", "sm_90"), False),
        ((8, 9), ("sm_75", "sm_86", "sm_90a"), True),
        ((12, 0), ("sm_90", "compute_90"), True),
        ((10, 3), ("sm_100", "sm_120"), True),
    ],
)
def test_a_card_with_no_kernels_is_not_picked(card, built_for, works):
    with pretend_gpu(card, built_for):
        assert pick_device("auto") == (GPU if works else torch.device("cpu"))
        if not works:
            with pytest.raises(PadError, match="has no kernels for GPU 0"):
                pick_device("cuda")


@pytest.fixture
def train_overflowing(nir_manifest, tmp_path, monkeypatch):
    """Train with a gradient scaler, as `16-mixed` does on a GPU, while some steps overflow in the first layer."""

    def run(steps):
        build, step = trainer.Trainer, LivenessTask.training_step

        def with_a_scaler(*, precision, plugins, **options):
            scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=16))
            return build(plugins=[*plugins, scaling], **options)

        def overflowing(task, batch, index):
            return step(task, batch._replace(images=batch.images * (np.inf if index in steps else 1)), index)

        monkeypatch.setattr(trainer, "Trainer", with_a_scaler)
        monkeypatch.setattr(LivenessTask, "training_step", overflowing)
        return train_tiny("nir", nir_manifest, tmp_path, "trainer.limit_train_batches=4", "run.checkpoint_minutes=0")

    return run


def test_one_overflow_does_not_end_a_run_in_float16(train_overflowing):
    run = train_overflowing({1})
    assert all(0 < epoch["train_loss"] < 5 for epoch in run.read("training")["history"])
    assert run.scores("test")["score"].notna().all()


def test_a_run_that_always_overflows_ends(train_overflowing):
    with pytest.raises(PadError, match="NaN or infinite"):
        train_overflowing(range(4))

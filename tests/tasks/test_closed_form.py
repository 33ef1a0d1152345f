"""`LinearProbeTask` and `SVMTask` under a plain Lightning Trainer."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy

import pad
from pad.datamodules import MWIRDataModule, NIRDataModule
from pad.errors import PadError
from pad.tasks import LinearProbeTask, LivenessTask, SVMTask
from tests.support import train_tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(params=["foundation_run", "svm_run"])
def recipe(request, tmp_path, monkeypatch):
    """A run of `pad train`, and a function that gives the same task and data module."""
    monkeypatch.chdir(tmp_path)
    run = request.getfixturevalue(request.param)
    manifest, weights = run.config.data.manifest, run.config.model.weights

    def build():
        if request.param == "svm_run":
            return SVMTask(), MWIRDataModule(manifest, image_size=56, batch_size=8, split={"test": 0.25})
        data = NIRDataModule(manifest, image_size=64, batch_size=8, split={"val": 0, "test": 0.3}, seed=0)
        return LinearProbeTask("test_vit", weights=weights), data

    return run, build


def build_trainer(**options):
    return Trainer(**{"accelerator": "cpu", "enable_progress_bar": False, "logger": False} | options)


def assert_predicts_like(run, trainer, task, data):
    batches, expected = trainer.predict(task, data), run.scores("test").set_index("test_label")["score"]
    paths = [path for batch in batches for path in batch["path"]]
    assert sorted(paths) == sorted(expected.index)
    np.testing.assert_allclose(torch.cat([batch["score"] for batch in batches]), expected[paths], atol=1e-5)
    assert task.threshold == pytest.approx(run.result["threshold"], abs=1e-5)


class RecordImageShapes(Callback):
    def __init__(self):
        self.shapes = set()

    def on_train_batch_end(self, trainer, task, outputs, batch, batch_idx):
        self.shapes.add(tuple(batch.images.shape[1:]))


def test_a_bare_trainer_gives_the_scores_of_pad_train_with_callbacks_logs_and_checkpoints(recipe, tmp_path):
    run, build = recipe
    (task, data), best, recorder = build(), ModelCheckpoint(monitor="val/eer"), RecordImageShapes()
    trainer = build_trainer(callbacks=[best, recorder], logger=CSVLogger(tmp_path))
    trainer.fit(task, data)
    assert trainer.current_epoch == 1  # of Lightning's default of 1,000
    assert recorder.shapes == {(1, run.config.data.image_size, run.config.data.image_size)}
    assert trainer.test(task, data, ckpt_path="best")[0]["test/acer"] == pytest.approx(run.result["test"]["acer"])
    logged = pd.read_csv(next(tmp_path.rglob("metrics.csv")))["val/auc"].dropna()
    assert logged.tolist() == pytest.approx([run.result["val"]["auc"]])
    assert pad.load(best.best_model_path).threshold == task.threshold
    for path in (best.best_model_path, run.folder):
        assert_predicts_like(run, build_trainer(), type(task).load_from_checkpoint(path), data)


@pytest.mark.parametrize(
    "options",
    [
        {"limit_train_batches": 1},
        {"max_steps": 2},
        {"val_check_interval": 2},
        {"check_val_every_n_epoch": 3},
        {"min_epochs": 2},
        {"precision": "bf16-mixed", "accumulate_grad_batches": 2},
        {"limit_val_batches": 0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_trainer_options_do_not_change_the_solution(recipe, options):
    run, build = recipe
    (task, data), trainer = build(), build_trainer(**options, enable_checkpointing=False)
    with patch.object(task, "solve", wraps=task.solve) as solve:
        trainer.fit(task, data)
    assert solve.call_count == 1
    assert_predicts_like(run, trainer, task, data)


def test_a_checkpoint_before_the_solver_has_no_threshold_and_resumes(recipe):
    run, build = recipe
    build_trainer(callbacks=[ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)]).fit(*build())
    with pytest.raises(PadError, match="no threshold"):
        pad.load("step=1.ckpt")
    (task, data), trainer = build(), build_trainer(enable_checkpointing=False)
    trainer.fit(task, data, ckpt_path="step=1.ckpt")
    assert_predicts_like(run, trainer, task, data)


def test_a_second_fit_forgets_the_first_and_leaves_the_data_module_to_other_tasks(recipe):
    run, build = recipe
    task, data = build()
    for _ in range(2):
        (trainer := build_trainer(enable_checkpointing=False)).fit(task, data)
    assert_predicts_like(run, trainer, task, data)
    trainer = build_trainer(max_steps=1, enable_checkpointing=False)
    trainer.fit(LivenessTask("test_efficientnet", pretrained=False), data)
    assert next(iter(trainer.train_dataloader)).request.treatment == data.training


def test_several_devices_are_refused_in_a_bare_trainer_and_unused_by_pad_train(svm_run, mwir_manifest, tmp_path):
    task = SVMTask()
    task.trainer = build_trainer(devices=2, strategy=DDPStrategy())
    with pytest.raises(PadError, match="one device"):
        task.setup("fit")
    run = train_tiny("mwir_svm", mwir_manifest, tmp_path, "split.test=0.25", "trainer.devices=2")
    pd.testing.assert_frame_equal(run.scores("test"), svm_run.scores("test"))

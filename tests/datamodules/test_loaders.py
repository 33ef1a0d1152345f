"""The loaders, as a user iterates them and as a Trainer resumes them."""

import numpy as np
import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from pad.datamodules import NIRDataModule
from pad.errors import PadError
from pad.tasks import LivenessTask


def build_data(manifest, **options):
    return NIRDataModule(manifest, **{"image_size": 32, "batch_size": 8, "seed": 0} | options)


@pytest.mark.parametrize("stage", ["train", "val", "test", "predict"])
def test_each_loader_yields_images_without_a_trainer(stage, nir_manifest):
    batch = next(iter(getattr(build_data(nir_manifest), f"{stage}_dataloader")()))
    assert (batch.images.shape, batch.is_bona_fide.shape) == ((8, 1, 32, 32), (8,))
    assert 0.05 < batch.images.mean() < 0.95


def test_the_training_loader_continues_from_its_state(nir_manifest):
    data = build_data(nir_manifest)
    first, second = data.train_dataloader(), data.train_dataloader()
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    remaining = torch.cat([batch.images for batch in second])
    assert len(remaining) == 8 * (len(first) - 2)
    assert torch.equal(remaining, torch.cat([batch.images for batch in batches]))
    assert len(list(second)) == len(first)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("has_loader_state", [True, False], ids=["current", "format 2"])
def test_a_bare_trainer_resumes_exactly_within_an_epoch(has_loader_state, nir_manifest, tmp_path):
    def fit(checkpoint=None):
        torch.manual_seed(0)
        task = LivenessTask("test_efficientnet", pretrained=False)
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=17, save_top_k=-1)
        trainer = Trainer(accelerator="cpu", max_epochs=2, logger=False, enable_progress_bar=False, callbacks=[saver])
        trainer.fit(task, build_data(nir_manifest), ckpt_path=checkpoint)
        assert 17 < trainer.global_step < 34
        return task.network.state_dict()

    expected, path = fit(), tmp_path / "step=17.ckpt"
    if not has_loader_state:
        checkpoint = torch.load(path)
        checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [{}]
        torch.save(checkpoint, path)
    torch.testing.assert_close(fit(path), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"margin": 5}, "data.margin=5 is out of range"),
        ({"image_size": 32.5}, "data.image_size=32.5 has the wrong type"),
        ({"even_draws": "false"}, "data.even_draws=false is not known"),
        ({"allow": ["similar_id"]}, "Did you mean 'similar_ids'"),
        ({"split": {"tset": 0.2}}, "unknown key 'split.tset'. Did you mean 'test'"),
        ({"split": {"val": 0.5, "test": 0.5}}, "leave nobody"),
        ({"split": {"folds": 3, "fold": 3}}, "split.fold=3 does not exist"),
    ],
)
def test_invalid_arguments_are_named(options, message, nir_manifest):
    with pytest.raises(PadError, match=message):
        build_data(nir_manifest, **options)


def test_numpy_arguments_become_plain_hyperparameters(nir_manifest):
    hyperparameters = build_data(nir_manifest, image_size=np.int64(32), margin=np.float32(0.5)).hparams
    assert (type(hyperparameters["image_size"]), type(hyperparameters["margin"])) == (int, float)

"""The data modules and the task under a plain Lightning Trainer."""

import inspect
from copy import deepcopy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import pad
from pad.config import load_config, settings_of
from pad.config.data import modality_of
from pad.datamodules import CaptureDataModule, MWIRDataModule, NIRDataModule
from pad.errors import PadError
from pad.modalities import MWIR
from pad.models import backbones
from pad.rates import Trials, choose_threshold
from pad.tasks import LivenessTask
from pad.train.build import build_task
from tests.support import rows_of, saved, train_tiny, weights_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


BY_NETWORK = ("freeze", "label_smoothing", "criterion")


@pytest.fixture
def data(nir_manifest):
    return NIRDataModule(nir_manifest, image_size=32, batch_size=8, split={"test": 0.5})


def small(**options):
    return LivenessTask("test_efficientnet", pretrained=False, **options)


def trainer(**options):
    return Trainer(**{"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False} | options)


def predicted(checkpoint, manifest, **options):
    return pd.DataFrame(pad.load(checkpoint, **options).predict(manifest)).set_index("path")["score"].astype(float)


def assert_threshold_is_for_its_weights(checkpoint, data):
    """For a data module whose validation has no noise."""
    rows = data.rows("val")
    scores = predicted(checkpoint, data.manifest.path).to_numpy()[rows]
    expected = choose_threshold(
        Trials(scores, (data.kinds[rows] > 0).astype(int), participant=data.people[rows]), "prefer=1"
    )
    assert pad.load(checkpoint).threshold == pytest.approx(expected, abs=1e-5)


class ZeroSmallWeights(Callback):
    """It prunes after the last validation, and leaves each parameter's largest value."""

    def on_train_end(self, trainer, task):
        for parameter in task.network.parameters():
            parameter.data *= parameter.abs() >= 0.3 * parameter.abs().max()


class RecordValidatedWeights(Callback):
    states = ()

    def on_validation_batch_start(self, trainer, task, batch, batch_index):
        if batch_index == 0 and not trainer.sanity_checking:
            RecordValidatedWeights.states += (deepcopy(task.network.state_dict()),)

    def on_fit_end(self, trainer, task):
        RecordValidatedWeights.states += (deepcopy(task.network.state_dict()),)


def test_a_bare_trainer_gets_what_pad_train_gives(data, nir_manifest, tmp_path):
    torch.save(timm.create_model("test_efficientnet").state_dict(), weights := tmp_path / "w.pth")
    settings = ("split.test=0.5", "model.pretrained=true", f"model.weights={weights}", "trainer.max_epochs=1")
    run = train_tiny("nir", nir_manifest, tmp_path / "run", *settings)
    torch.manual_seed(0)
    task, own = LivenessTask("test_efficientnet", weights=weights), trainer(max_epochs=1)
    own.fit(task, data)
    checkpoint = own.checkpoint_callback.best_model_path
    torch.testing.assert_close(pad.load(checkpoint).model.scorer.state_dict(), weights_of(run), rtol=0, atol=0)
    (logged,) = own.test(task, data, verbose=False)
    for rate in ("acer", "apcer", "bpcer", "hter", "eer", "auc", "bona_fide_refused"):
        assert logged[f"test/{rate}"] == pytest.approx(run.result["test"][rate])
    stored = open(checkpoint, "rb").read()  # noqa: SIM115, PTH123
    assert not any(secret.encode() in stored for secret in ("sim0-", str(nir_manifest.parent), "w.pth"))


def test_pretrained_weights_are_the_default():
    with pytest.raises(PadError, match="Cannot get pretrained weights"):  # tests have no network
        LivenessTask("test_efficientnet")


def test_logging_early_stopping_and_every_loop(data, nir_manifest, cli):
    stopping = EarlyStopping("val/loss", patience=1, min_delta=10)
    task, own = small(), trainer(max_epochs=9, callbacks=[stopping], logger=CSVLogger("logs"), log_every_n_steps=1)
    own.fit(task, data)
    log = pd.read_csv(f"{own.logger.log_dir}/metrics.csv")
    assert log[["train/loss", "train/lr", "val/loss", "val/eer", "val/acer"]].count().tolist() == [12, 12, 2, 2, 2]
    assert own.validate(task, data, verbose=False)[0]["val/loss"] == pytest.approx(log["val/loss"].dropna().iloc[-1])

    checkpoint = own.checkpoint_callback.best_model_path
    batches = trainer().predict(LivenessTask.load_from_checkpoint(checkpoint), data)
    paths, scores = sum((batch["path"] for batch in batches), []), torch.cat([batch["score"] for batch in batches])  # noqa: RUF017
    assert sorted(paths) == sorted(data.manifest.names[data.splits == "test"])
    np.testing.assert_allclose(scores, predicted(checkpoint, nir_manifest)[paths], atol=1e-4)
    assert torch.equal(torch.cat([batch["accepted"] for batch in batches]), scores.double() >= task.threshold)
    assert trainer().test(small(), data, ckpt_path=checkpoint, verbose=False) == own.test(task, data, verbose=False)
    assert len(cli("predict", checkpoint, nir_manifest).out.splitlines()) == 120


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"max_steps": 6},
        lambda: {"max_epochs": 3, "check_val_every_n_epoch": 2},
        lambda: {"max_epochs": 2, "callbacks": [ModelCheckpoint(every_n_train_steps=3, save_top_k=-1)]},
        lambda: {"max_epochs": 2, "callbacks": [EMAWeightAveraging(decay=0.5)]},
        lambda: {"max_epochs": 1, "callbacks": [EMAWeightAveraging(decay=0.5), ModelCheckpoint(every_n_train_steps=4)]},
        lambda: {
            "max_epochs": 2,
            "callbacks": [EMAWeightAveraging(decay=0.5), ModelCheckpoint(save_weights_only=True)],
        },
        lambda: {"max_epochs": 2, "callbacks": [ZeroSmallWeights()]},
        lambda: {"max_epochs": 3, "callbacks": [StochasticWeightAveraging(0.01, 2, device=None)]},
    ],
    ids=[
        "ends within an epoch",
        "ends after no validation",
        "saves by step",
        "EMA",
        "EMA by step",
        "EMA, weights only",
        "pruning",
        "SWA",
    ],
)
def test_a_threshold_is_stored_only_with_its_own_weights(options, nir_manifest, tmp_path):
    data = NIRDataModule(nir_manifest, image_size=32, batch_size=8, split={"test": 0.5}, policy="none")
    own = trainer(**options())
    own.fit(small(lr=0.01), data)
    own.save_checkpoint("end.ckpt")
    checkpoints = list(tmp_path.rglob("*.ckpt"))
    assert len(checkpoints) > 1
    for checkpoint in checkpoints:
        assert_threshold_is_for_its_weights(checkpoint, data)


@pytest.mark.parametrize(
    ("callback", "keep"),
    [
        ("EMAWeightAveraging, init_args: {decay: 0.9}", "last"),
        ("EMAWeightAveraging, init_args: {decay: 0.9}", "best"),
        ("StochasticWeightAveraging, init_args: {swa_lrs: 0.01, swa_epoch_start: 2, device: null}", "last"),
    ],
)
def test_a_run_ships_the_averaged_weights_with_their_scores(callback, keep, nir_manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(RecordValidatedWeights, "states", ())
    monkeypatch.setattr(LivenessTask, "configure_callbacks", lambda _: [RecordValidatedWeights()])
    settings = (f"trainer.callbacks=[{{class_path: {callback}}}]", f"optim.keep={keep}", "trainer.max_epochs=3")
    run = train_tiny("nir", nir_manifest, tmp_path / "run", *settings, "augment.policy=none", "optim.lr=0.01")
    expected = RecordValidatedWeights.states[-1 if keep == "last" else run.read("training")["best_epoch"] - 1]
    torch.testing.assert_close(pad.load(run.folder).model.scorer.network.state_dict(), expected, rtol=0, atol=0)
    scores = run.scores("val")
    np.testing.assert_allclose(predicted(run.folder, nir_manifest)[scores["test_label"]], scores["score"], atol=1e-4)


def test_weight_averaging_copies_the_task_with_the_datas_levels(mwir_manifest):
    data = MWIRDataModule(mwir_manifest, image_size=56, split={"test": 0.25})
    averaging_trainer = trainer(max_epochs=1, callbacks=[EMAWeightAveraging(decay=0.5)])
    averaging_trainer.fit(LivenessTask("block_head"), data)
    levels = pad.load(averaging_trainer.checkpoint_callback.best_model_path).model.scorer.levels
    torch.testing.assert_close(levels.state_dict(), data.fitted_levels.state_dict())


def test_a_checkpoint_with_no_validation_says_so(data):
    own = trainer(max_epochs=1, limit_val_batches=0)
    own.fit(small(), data)
    with pytest.raises(PadError, match="has no threshold"):
        pad.load(own.checkpoint_callback.best_model_path)
    assert np.isnan(LivenessTask.load_from_checkpoint(own.checkpoint_callback.best_model_path).threshold)


def test_another_split_cannot_test_on_people_that_the_task_has_seen(data, nir_run, nir_manifest):
    own = trainer(max_epochs=1)
    own.fit(task := small(), data)
    other = NIRDataModule(nir_manifest, image_size=32, split={"seed": 1, "test": 0.5})
    loaded = map(LivenessTask.load_from_checkpoint, (own.checkpoint_callback.best_model_path, nir_run.model))
    for trained in (task, *loaded):
        with pytest.raises(PadError, match="puts in its test split"):
            trainer().test(trained, other)
    with pytest.raises(PadError, match="trained with image_size 32, but the data has 48"):
        trainer().test(task, NIRDataModule(nir_manifest, image_size=48, split={"test": 0.5}))


@pytest.mark.parametrize("name", ["nir_run", "mwir_run", "svm_run"])
def test_a_runs_model_is_a_task_again(name, request):
    run = request.getfixturevalue(name)
    kind, config = NIRDataModule if name == "nir_run" else MWIRDataModule, run.config
    data = kind(config.data.manifest, image_size=config.data.image_size, split={"test": config.split.test})
    (logged,) = trainer().test(task := LivenessTask.load_from_checkpoint(run.folder), data, verbose=False)
    assert (task.threshold, logged["test/acer"]) == pytest.approx((run.result["threshold"], run.result["test"]["acer"]))


def test_a_test_split_without_attacks_logs_no_rate_for_them(nir_manifest, tmp_path):
    rows = rows_of(nir_manifest).assign(split=np.repeat(["train"] * 8 + ["test"] * 2, 12))
    data = NIRDataModule(
        saved(rows.query("split == 'train' or label == 'bona_fide'"), tmp_path / "m.csv"), image_size=32
    )
    (logged,) = trainer().test(small(), data, verbose=False)
    assert np.isnan([logged["test/apcer"], logged["test/acer"]]).all()
    assert 0 <= logged["test/bpcer"] <= 1


@pytest.mark.parametrize(("network", "representation"), [("block_head", "stokes"), ("test_vit", "dolp")])
def test_a_named_network_fits_itself_to_the_data(network, representation, mwir_manifest):
    data = MWIRDataModule(mwir_manifest, image_size=64, batch_size=8, representation=representation)
    own = trainer(max_epochs=1)
    own.fit(LivenessTask(network, pretrained=False), data)
    assert predicted(own.checkpoint_callback.best_model_path, mwir_manifest).notna().mean() > 0.9
    if network == "block_head":
        learned = [float(own.callback_metrics[f"head/{name}"]) for name in ("T", "c1", "c2")]
        assert learned == pytest.approx([77, 0.07, 2.5], rel=0.05)
        assert learned[0] != 77


def test_any_module_is_stored_with_its_arguments_and_loaded_only_on_trust(data, nir_manifest):
    class Local(nn.Module):
        """No other process could import it, and `view` needs the usual layout in memory."""

        def __init__(self, factor):
            super().__init__()
            self.hidden_factor, self.conv, self.head = factor, nn.Conv2d(1, 4, 8, 8), nn.Linear(64, 1)

        def forward(self, images):
            return self.hidden_factor * self.head(self.conv(images).view(len(images), -1))

    task, own = (
        LivenessTask(Local(3.0), optimizer=partial(torch.optim.SGD, momentum=0.9), lr=0.02),
        trainer(max_epochs=1),
    )
    own.fit(task, data)
    assert (type(own.optimizers[0]), own.optimizers[0].defaults["lr"]) == (torch.optim.SGD, 0.02)
    checkpoint = own.checkpoint_callback.best_model_path
    for load in (pad.load, LivenessTask.load_from_checkpoint):
        with pytest.raises(PadError, match=r"Local.*trust_code=True"):
            load(checkpoint)
    (first, *_), scores = own.predict(task, data), predicted(checkpoint, nir_manifest, trust_code=True)
    np.testing.assert_allclose(first["score"], scores[first["path"]], atol=1e-5)
    assert LivenessTask.load_from_checkpoint(checkpoint, network=Local(3.0)).threshold == task.threshold


@pytest.mark.parametrize("balances", [True, False])
@pytest.mark.parametrize("even_draws", [True, False])
def test_both_classes_weigh_the_same(nir_manifest, balances, even_draws):
    split = {"test": 0.5, "val": 0.2}
    data = NIRDataModule(nir_manifest, image_size=32, policy="mixed", even_draws=even_draws, split=split)
    weights = {0: 0.0, 1: 0.0}

    def loss(output, batch):
        for label, weight in zip(batch.is_bona_fide.tolist(), batch.weights.tolist(), strict=True):
            weights[label] += weight
        return output.mean()

    data.batch_size = 36  # the whole training split, of which a quarter is bona fide
    trainer(max_steps=1, limit_val_batches=0).fit(small(loss=loss, balance_classes=balances), data)
    assert weights == pytest.approx({0: 18, 1: 18} if balances else {0: 27, 1: 9})


def test_unbalanced_classes_keep_the_robust_policys_caution(nir_manifest):
    data, weights = NIRDataModule(nir_manifest, image_size=32, even_draws=False, batch_size=96), set()

    def loss(output, batch):
        weights.update(batch.weights[batch.is_bona_fide == 0].tolist())
        return output.mean()

    trainer(max_steps=1, limit_val_batches=0).fit(small(loss=loss, balance_classes=False), data)
    assert weights == {1, 2, 3, 5}


def test_frozen_stages_keep_their_weights_and_their_statistics(data):
    task = small(freeze=2)
    before = {name: value.clone() for name, value in task.network.backbone.state_dict().items()}
    trainer(max_epochs=2).fit(task, data)
    for name, value in task.network.backbone.state_dict().items():
        assert torch.equal(value, before[name]) == name.startswith(("conv_stem", "bn1", "blocks.0", "blocks.1")), name
    with pytest.raises(PadError, match="has 5 stages"):
        small(freeze=6)


def test_seed_everything_decides_the_order(nir_manifest, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that it is put back
    seed_everything(7, verbose=False)
    assert (NIRDataModule(nir_manifest).seed, NIRDataModule(nir_manifest, seed=1).seed) == (7, 1)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda path: NIRDataModule(path, image_size=5), "data.image_size=5 is out of range"),
        (lambda path: NIRDataModule(path, split={"fodls": 5}), "'split.fodls'. Did you mean 'folds'"),
        (lambda path: NIRDataModule(path, split={"by": "image"}), "allow_overlap"),
        (lambda path: NIRDataModule(path, noises=["slip"]), "not a noise of nir"),
        (lambda path: MWIRDataModule(path, policy="bsc"), "does not suit mwir"),
        (lambda path: MWIRDataModule(path), "MWIR needs path_0"),
        (lambda path: trainer().fit(small(), [torch.zeros(1)]), "one of pad's data modules"),
        (lambda path: trainer(precision="bf16-true").fit(small(), NIRDataModule(path, image_size=32)), "float32"),
        (
            lambda path: trainer().fit(LivenessTask(nn.Conv2d(1, 2, 32)), NIRDataModule(path, image_size=32)),
            "one score",
        ),
    ],
)
def test_mistakes_are_named(action, message, nir_manifest):
    with pytest.raises(PadError, match=message):
        action(nir_manifest)


@pytest.mark.parametrize(
    ("recipe", "kinds"),
    [("nir_paper", [CaptureDataModule]), ("nir", [NIRDataModule, LivenessTask]), ("mwir", [MWIRDataModule, MWIR])],
)
def test_the_defaults_are_the_recipes(recipe, kinds):
    settings = {key.rpartition(".")[2]: value for key, value in settings_of(load_config(recipe)).items() if "." in key}
    for kind in kinds:
        for name, own in inspect.signature(kind).parameters.items():
            if name in settings.keys() - {"manifest", "network", "seed"}:
                assert own.default == settings[name] or name in BY_NETWORK, name


@pytest.mark.parametrize("recipe", ["nir", "mwir"])
def test_a_network_gets_what_its_recipe_gives_it(recipe, monkeypatch):
    monkeypatch.setattr(backbones, "_pretrained", lambda name, _, options: timm.create_model(name, **options))
    config = load_config(recipe)
    own, built = LivenessTask(config.model.backbone).hparams, build_task(config, modality_of(config)).hparams
    assert [own[name] for name in BY_NETWORK] == [built[name] for name in BY_NETWORK]

"""Networks, losses, noises and Lightning's parts from YAML."""

import inspect
import json
import shutil
import sys
from dataclasses import fields
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning import Trainer

import pad
from pad.config import Config, load_config, to_yaml
from pad.config.run import Run, run_id
from pad.config.trainer import TrainerSettings
from pad.errors import PadError
from pad.train import train
from pad.workflows.sweep.plan import plan_jobs, write_plan
from pad.workflows.sweep.spec import read_spec
from tests.support import TINY, prepared, train_tiny

CPU = torch.device("cpu")
MINE = """
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn

from helper import FACTOR

Path(__file__).with_name("imported").touch()


class Net(nn.Module):
    def __init__(self, width: int = 4, note: str = ""):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, width, 4, 4), nn.Linear(width, 1)

    def forward(self, images):
        return FACTOR * self.head(self.conv(images).relu().mean((2, 3)))[:, 0]


class TwoClasses(nn.Conv2d):
    def __init__(self):
        super().__init__(1, 2, 32)

    def forward(self, images):
        return super().forward(images).flatten(1)


class Hinge(nn.Module):
    def __init__(self):
        super().__init__()
        self.margin = nn.Parameter(torch.ones(()))

    def forward(self, scores, batch):
        return (self.margin - scores.flatten() * (2 * batch.is_bona_fide - 1)).relu().mean()


def glare(images, most=0.3):
    return images + most * (torch.rand(()) + np.random.rand() + random.random())
"""
YAML = """
extends: nir
model:
  network: {class_path: mine.Net, init_args: {width: 6}}
  loss: {class_path: mine.Hinge}
augment:
  transforms: [{class_path: kornia.augmentation.RandomHorizontalFlip}]
  noises: [blur, {class_path: mine.glare}]
optim:
  optimizer: {class_path: torch.optim.SGD, init_args: {momentum: 0.9, lr: 1e-2}}
  scheduler: {class_path: torch.optim.lr_scheduler.StepLR, init_args: {step_size: 1, gamma: 0.5}}
trainer:
  logger: {class_path: lightning.pytorch.loggers.CSVLogger}
"""


@pytest.fixture
def lab(tmp_path, monkeypatch, nir_manifest):
    """The arguments of `pad train` for a YAML file with code beside it, from another working folder."""
    (folder := tmp_path / "lab").mkdir()
    for name, text in {"mine.py": MINE, "helper.py": "FACTOR = 1", "lab.yaml": YAML}.items():
        (folder / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield ("lab/lab.yaml", *TINY["nir"], f"data.manifest={nir_manifest}")
    forget_modules()


def forget_modules():
    for name in ("mine", "helper"):
        sys.modules.pop(name, None)


def test_every_kind_of_component_takes_effect(lab):
    run = pad.fit(*lab)
    last = torch.load(run.last, weights_only=True)
    assert last["state_dict"]["scorer.network.conv.weight"].shape[0] == 6
    assert last["state_dict"]["loss.margin"] < 1
    assert last["optimizer_states"][0]["param_groups"][0]["momentum"] == 0.9
    log = pd.read_csv(next(run.folder.rglob("metrics.csv")))
    assert log["train/lr"].dropna().unique().tolist() == pytest.approx([0.01, 0.005])
    assert log["test/acer"].dropna().iloc[-1] == pytest.approx(run.result["test"]["acer"])
    assert pad.fit(run.folder / "config.yaml").folder == run.folder


@pytest.mark.parametrize(("file", "old", "new"), [("mine.py", "relu()", "tanh()"), ("helper.py", "1", "2")])
def test_editing_a_file_makes_another_run_and_the_first_keeps_its_code(lab, file, old, new, nir_manifest, cli):
    first = pad.fit(*lab)
    before = pad.load(first.folder, trust_code=True).predict(nir_manifest)
    Path("lab", file).write_text(Path("lab", file).read_text().replace(old, new))
    second = pad.fit(*lab)
    assert first.folder != second.folder
    assert not first.scores("test").equals(second.scores("test"))
    assert f"{file} has changed" in cli("train", first.folder / "config.yaml", status=2).err
    assert pad.load(first.folder, trust_code=True).predict(nir_manifest) == before
    assert f"{file} changed after" in cli("predict", shutil.copy(first.model, "lab"), nir_manifest, "--trust-code").err


def test_nothing_is_imported_from_a_run_without_trust(lab, nir_manifest, cli, monkeypatch):
    run = pad.fit(*lab, "run.dir=run")
    forget_modules()
    tuning = ("train", "nir", *lab[1:], "model.init_from=run", "run.dir=tuned")
    commands = [("predict", "run", nir_manifest), ("export", "run"), ("evaluate", "run", "eval.severities=[0]"), tuning]
    for command in commands:
        assert "--trust-code" in cli(*command, status=2).err
    for command in (("report", "run", "--gallery"), ("compare", "run", "run"), ("config", "run/config.yaml")):
        cli(*command)
    assert "mine" not in sys.modules
    assert not Path("run/code/imported").exists()
    shutil.rmtree("lab")
    for command in commands:
        cli(*command, "--trust-code")
    assert Run("tuned").config.model.network == run.config.model.network


def test_a_checkpoint_cannot_name_code_as_one_of_our_networks(nir_run, tmp_path):
    stored = torch.load(nir_run.model, weights_only=True)
    stored["model"]["network"]["name"] = "hf-hub:somebody/model"
    torch.save(stored, tmp_path / "a.ckpt")
    with pytest.raises(PadError, match="not a timm model"):
        pad.load(tmp_path / "a.ckpt")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.network=mien.Net", "there is no module 'mien'"),
        ("model.network=mine.Nett", "Did you mean 'Net'"),
        ("model.network=Net", "must name a module and a class"),
        ("model.network={class_path: mine.Net, args: {}}", "Did you mean 'init_args'"),
        ("model.network.init_args.widht=3", "Did you mean 'width'"),
        ("model.network.init_args.width=six", "mine.py, line 17"),
        ("model.network=mine.TwoClasses", "returned (2, 2)"),
        ("model.network=mine.glare", "mine.glare failed"),
        ("model.loss=torch.nn.BCEWithLogitsLoss", "batch.is_bona_fide"),
        ("model.freeze=1", "nothing to train"),
        ("optim.optimizer.init_args.momentun=1", "Did you mean 'momentum'"),
        ("optim.optimizer.init_args.momentum=-1", "Invalid momentum"),
        ("optim.scheduler=StepLR", "step_size"),
        ("augment.noises=[slip]", "not a noise of nir"),
        ("augment.noises=[{class_path: pad.augment.RandomBlur, init_args: {sigma: [3, 1]}}]", "sigma takes"),
        ("augment.transforms.3.init_args.p=1", "leads nowhere"),
        ("trainer.callbacks=[mine.Net]", "is not a Callback"),
        ("trainer.callbacks=[EarlyStopping]", "monitor"),
        ("trainer.callbacks=[{class_path: EarlyStopping, init_args: {monitor: val_loss}}]", "Did you mean 'val/loss'"),
        ("trainer.logger=[mine.Net]", "is not a Logger"),
        ("trainer.max_time=soon", "trainer.*"),
        ("trainer.deterministic=maybe", "true, false or warn"),
        ("trainer.num_nodes=2", "NODE_RANK"),
        ("trainer.max_epoch=2", "Did you mean 'trainer.max_epochs'"),
        ("modality=mine.Net", "is no modality"),
        ("data.mosaic=[90,45,135,0]", "is for MWIR"),
    ],
)
def test_a_mistake_is_one_message_before_any_work(lab, override, message, cli):
    assert message in cli("train", *lab, "data.cache_dir=cache", override, status=2).err
    assert not list(Path().glob("cache/nir*"))
    assert not Path("runs").exists()


def test_an_error_in_the_users_file_names_its_line(lab, cli):
    Path("lab/helper.py").write_text("\nimport not_installed")
    assert "helper.py, line 2 (ModuleNotFoundError" in cli("train", *lab, status=2).err


def test_a_sweep_checks_every_arm_first_and_varies_components(lab, cli):
    Path("lab/sweep.yaml").write_text("base: lab.yaml\ngrid:\n  model.network.init_args.width: [2, x]")
    assert "x, seed 0: model.network" in cli("sweep", "lab/sweep.yaml", *lab[1:], status=2).err
    assert not Path("runs").exists()
    grid = (
        "  optim.optimizer: [Adam, {class_path: SGD, init_args: {lr: 0.1}}]\n  augment.noises: [[blur], [mine.glare]]"
    )
    Path("lab/sweep.yaml").write_text(f"base: lab.yaml\ngrid:\n{grid}")
    assert "SGD(lr=0.1), mine.glare" in (shown := cli("sweep", "lab/sweep.yaml", *lab[1:], "--dry-run").out)
    assert len({line.split()[0] for line in shown.splitlines() if "seed 0" in line}) == 4


def test_a_sweep_runs_the_code_that_it_was_planned_with(lab):
    Path("lab/sweep.yaml").write_text("base: lab.yaml")
    (job,) = plan_jobs(spec := read_spec("lab/sweep.yaml", lab[1:]))
    write_plan(spec, [job])
    Path("lab/helper.py").write_text("FACTOR = 2")
    assert train(job.config).result["id"] == job.id != plan_jobs(spec)[0].id


def test_later_values_win_inside_components_too(lab):
    Path("child.yaml").write_text("extends: lab/lab.yaml\nmodel: {network: {init_args: {note: '007', Size: 1e-3}}}")
    config = load_config(
        "child.yaml",
        ["optim.lr=0.5", "MODEL.Network.INIT_ARGS.Size=1e-3", "optim.scheduler.init_args.gamma=${data.margin}"],
    )
    assert config.model.network["init_args"] == {"width": 6, "note": "007", "Size": 0.001}
    assert (config.optim.lr, config.optim.optimizer["init_args"]) == (0.5, {"momentum": 0.9})
    assert config.optim.scheduler["init_args"]["gamma"] == config.data.margin == 0.5
    assert load_config("child.yaml", ["model.network=other.Net"]).model.network == {"class_path": "other.Net"}
    Path("copy.yaml").write_text(to_yaml(config))
    assert load_config("copy.yaml") == config


def test_aliases_cannot_blow_a_component_up(tmp_path):
    bomb = "".join(f"      k{i}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
    (tmp_path / "a.yaml").write_text(f"model:\n  loss:\n    class_path: a.B\n    init_args:\n      k: &a0 1\n{bomb}")
    with pytest.raises(PadError, match="over 2,000 values"):
        load_config(tmp_path / "a.yaml")


def test_the_users_noise_reaches_training_and_never_the_test(lab, nir_manifest):
    own = ("run.code_dirs=[lab]", "augment.noises=[mine.glare]", "augment.transforms=[mine.glare]")

    def images(block, *overrides):
        data = prepared("nir", nir_manifest, *overrides)
        return torch.cat([batch.images for batch in data.build_loader(data.get_subset(block))])

    for block in ("train", "val", "val_common", "test", "test_noisy"):
        assert torch.equal(images(block), images(block, *own)) == (block not in ("train", "val"))
    assert torch.equal(images("val", *own), images("val", *own[:2], "data.batch_size=5", "seed=3"))


def test_transforms_and_noise_combine(nir_manifest):
    flip = "augment.transforms=[{class_path: kornia.augmentation.RandomHorizontalFlip, init_args: {p: 1}}]"
    plain, flipped = (
        next(iter(data.train_dataloader()))
        for data in (prepared("nir_paper", nir_manifest), prepared("nir_paper", nir_manifest, flip))
    )
    is_same = (flipped.images == flipped.source.crops.flip(-1) / 255).flatten(1).all(1)
    assert is_same.tolist() == (plain.noise < 0).tolist()
    assert 0 < is_same.sum() < 8


def test_the_trainer_keys_are_lightnings():
    assert {own.name for own in fields(TrainerSettings)} == {*inspect.signature(Trainer).parameters, "compile"}


@pytest.mark.parametrize(
    "overrides",
    [
        ["trainer.fast_dev_run=true"],
        [
            "trainer.enable_checkpointing=false",
            "trainer.limit_test_batches=0.1",
            "trainer.limit_val_batches=0.1",
            "trainer.devices=auto",
        ],
        ["trainer.overfit_batches=2", "trainer.profiler=simple", "trainer.logger=true"],
        ["trainer.val_check_interval=0.5", "trainer.num_sanity_val_steps=2", "trainer.enable_model_summary=true"],
        ["trainer.max_time=00:01:00:00", "trainer.check_val_every_n_epoch=5", "trainer.deterministic=false"],
        [
            "trainer.callbacks=[ModelCheckpoint, LearningRateMonitor]",
            "trainer.logger=true",
            "optim.scheduler={class_path: OneCycleLR, init_args: {max_lr: 0.01}}",
        ],
        [
            "trainer.callbacks=[EMAWeightAveraging]",
            "model.freeze=1",
            "model.noise_head=true",
            "augment.noises=[blur, kornia.augmentation.RandomInvert]",
        ],
    ],
    ids=lambda overrides: overrides[0],
)
def test_lightnings_arguments_leave_the_result_whole(overrides, nir_manifest, tmp_path):
    run = train_tiny("nir", nir_manifest, tmp_path, *overrides)
    assert run.scores("test")["score"].count() >= 11
    assert pad.load(run.folder).threshold == run.result["threshold"]
    assert run.last.exists() == (
        overrides[0].partition("=")[0] not in ("trainer.fast_dev_run", "trainer.enable_checkpointing")
    )


def test_fine_tuning_takes_the_parents_architecture(mwir_manifest, tmp_path):
    parent = train_tiny(
        "mwir", mwir_manifest, tmp_path / "a", "model.block_size=7", "model.c2=3", "data.representation=s0"
    )
    sized = [own for own in TINY["mwir"] if "image_size" not in own]
    start = (f"data.manifest={mwir_manifest}", f"model.init_from={parent.folder}", f"run.dir={tmp_path}/b")
    child = pad.fit("mwir", *sized, *start, "optim.lr=0")
    assert (child.config.data.image_size, child.config.data.representation, child.config.model.block_size) == (
        56,
        "s0",
        7,
    )
    assert child.result["learned"] == parent.result["learned"]


def test_identity_is_only_what_was_chosen_and_changes_the_result():
    def id_of(*overrides):
        return run_id(load_config("nir_paper", overrides), "data", "", {})

    assert id_of() == run_id(Config(), "data", "", {}) == "5e9a0e9a5fc5"  # a new key must not change it
    assert id_of("trainer.logger=true", "trainer.log_every_n_steps=3", "model.freeze=0") == id_of()
    chosen = ["model.freeze=1", "trainer.limit_train_batches=1", "trainer.num_nodes=2", "trainer.callbacks=[Timer]"]
    assert len({id_of(), *map(id_of, chosen)}) == 5


def test_a_run_records_what_it_was_computed_with(nir_run, cli):
    environment = json.loads((nir_run.folder / "run.json").read_text())["environment"]
    assert (environment["precision"], environment["device"]) == ("32-true", "cpu")
    assert environment["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert cli("--version").out == f"pad {environment['versions']['pad']}\n"

"""From a config to objects. Past this module, everything takes plain arguments."""

import inspect
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from lightning import Callback
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pad.checkpoints.model import TrainedModel, read_checkpoint
from pad.config import Config, settings_of
from pad.config.data import modality_of
from pad.config.loading import ARCHITECTURE, HEAD_VALUES
from pad.config.run import Run
from pad.data.manifest.manifest import Manifest
from pad.datamodules import CaptureDataModule
from pad.errors import PadError, suggestion
from pad.labels import BLOCK_HEAD, NOISES
from pad.modalities import Modality
from pad.models import build_network
from pad.models.blocks import BlockSVM
from pad.models.contract import check_network
from pad.models.networks import is_timm
from pad.tasks import BaseTask, LinearProbeTask, LivenessTask, SVMTask
from pad.tasks.optimization import build_optimizer, build_schedule
from pad.utils import components


def build_data(config: Config, manifest: Manifest | None = None) -> CaptureDataModule:
    augment = config.augment
    noises = [own if isinstance(own, str) else _part(config, "augment.noises", own) for own in augment.noises or ()]
    return CaptureDataModule(
        manifest or config.require_manifest(),
        modality_of(config),
        **config.data_options(),
        split=asdict(config.split),
        policy=augment.policy,
        noises=None if augment.noises is None else noises,
        without=augment.without,
        severity=augment.severity,
        transforms=[_part(config, "augment.transforms", own) for own in augment.transforms or ()],
        seed=config.seed,
        init_from=config.model.init_from,
    )


def build_task(config: Config, modality: Modality, loads_weights: bool = True) -> BaseTask:
    """Without `loads_weights`, a timm model is left at random weights, and nothing is downloaded."""
    model, optim = config.model, config.optim
    if model.noise_head and tuple(modality.noises) != NOISES:
        raise PadError("model.noise_head names the twelve noises, and so needs NIR data. Set it to false.")
    torch.manual_seed(config.seed)
    network = _network(config, modality, pretrained=model.pretrained and loads_weights and not model.init_from)
    shared: dict[str, Any] = {"balance_classes": optim.balance_classes, "criterion": config.eval.criterion}
    if isinstance(network, BlockSVM):
        return SVMTask(network, **shared)
    if model.head:
        precision = config.trainer.precision
        return LinearProbeTask(
            network, bfloat16_views=None if precision == "auto" else precision == "bf16-mixed", **shared
        )
    parent = _parent(config, network, modality) if model.init_from else None
    task = LivenessTask(
        network,
        freeze=model.freeze,
        noise_head_weight=model.noise_head_weight,
        loss=model.loss and _loss(config),
        optimizer=optim.optimizer and components.factory("optim.optimizer", optim.optimizer, config.code_folders, 1),
        scheduler=optim.scheduler and components.factory("optim.scheduler", optim.scheduler, config.code_folders, 1),
        scheduler_interval=optim.scheduler_interval,
        lr=optim.lr,
        weight_decay=optim.weight_decay,
        warmup=optim.warmup,
        label_smoothing=optim.label_smoothing,
        **shared,
    )
    if parent:
        task.start_from(parent)
    _try_optimizer(config, task)
    return task


def build_callbacks(config: Config) -> list[Callback]:
    callbacks = [_part(config, "trainer.callbacks", own, Callback) for own in config.trainer.callbacks or ()]
    if all(type(own).__module__.startswith("lightning.") for own in callbacks):
        logged = BaseTask.LOGGED
        monitors = {getattr(own, "monitor", None) or "" for own in callbacks}
        for monitor in {name for name in monitors if name.startswith(("val", "train", "test"))} - {*logged}:
            hint = suggestion(monitor, logged)
            raise PadError(f"trainer.callbacks: nothing logs '{monitor}'.{hint} Choose from {', '.join(logged)}.")
    return callbacks


def _part(config: Config, key: str, component: components.Component, kind: type | None = None) -> Any:
    """The object, which must be of that kind, or else callable. A function stands for itself."""
    folders = config.code_folders
    is_function = kind is None and inspect.isfunction(components.imported(key, component["class_path"], folders))
    part = components.factory(key, component, folders) if is_function else components.build(key, component, folders)
    if not (isinstance(part, kind) if kind else callable(part)):
        wanted = f"a {kind.__name__}" if kind else "something that can be called"
        raise PadError(f"{key}: {component['class_path']} is not {wanted}. Correct the path.")
    return part


def _loss(config: Config) -> Any:
    loss = _part(config, "model.loss", config.model.loss)
    if type(loss).__module__.startswith("torch.nn."):
        raise PadError(
            f"model.loss: {config.model.loss['class_path']} takes scores and targets, but a loss gets the network's "
            "output and the batch. Call it from a class of your own, with batch.is_bona_fide as the target."
        )
    return loss


def _network(config: Config, modality: Modality, pretrained: bool) -> nn.Module:
    model, channels, size = config.model, modality.make_levels().channels, config.data.image_size
    if model.network:
        network = _part(config, "model.network", model.network, nn.Module)
        components.call("model.network", model.network["class_path"], partial(check_network, network, channels, size))
        return network
    network = build_network(
        model.backbone, **asdict(model) | {"pretrained": pretrained}, channels=channels, image_size=size
    )
    if is_timm(network):
        network.check_size(channels, size)  # type: ignore[operator]
    return network


def _parent(config: Config, network: nn.Module, modality: Modality) -> TrainedModel:
    """The model to fine-tune, whose weights go into `network`."""
    run = Run.finished(str(config.model.init_from))
    theirs, ours = settings_of(run.config), settings_of(config)
    # The parent's head has learned factors on its own T, c1 and c2, so others could not take effect.
    kept = ARCHITECTURE + (HEAD_VALUES if config.model.backbone == BLOCK_HEAD else ())
    if differing := [f"{key}={theirs[key]}" for key in kept if theirs[key] != ours[key]]:
        raise PadError(
            f"model.init_from was built with other settings, which fine-tuning keeps. Add {' '.join(differing)}, or "
            "leave those keys out."
        )
    parent = TrainedModel.of(read_checkpoint(run.model), run.model, network=network, modality=modality)
    if not parent.has_refusals and is_timm(network):  # it has kept no copy of the published weights, so its own serve
        network.is_pretrained = run.config.model.pretrained  # type: ignore[assignment]
    return parent


def _try_optimizer(config: Config, task: LivenessTask) -> None:
    """On a stand-in parameter, since Lightning would make them only after the cache has been filled."""
    optim = config.optim
    if not (optim.optimizer or optim.scheduler):
        return
    stand_in = [nn.Parameter(torch.zeros(1, 1)), nn.Parameter(torch.zeros(1))]
    make: Any = partial(build_optimizer, stand_in, task.make_optimizer, optim.lr, optim.weight_decay, False)
    optimizer = _tried("optim.optimizer", optim.optimizer, make, Optimizer)
    make = partial(build_schedule, optimizer, task.make_scheduler, None, optim.warmup, 100)
    _tried("optim.scheduler", optim.scheduler, lambda: make()["scheduler"], LRScheduler)


def _tried(key: str, component: components.Component | None, make: Any, kind: type) -> Any:
    name = component["class_path"] if component else "the default"
    if not isinstance(made := components.call(key, name, make), kind):
        raise PadError(f"{key}: {name} is not of the kind {kind.__name__}. Correct the path.")
    return made

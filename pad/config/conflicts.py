"""Settings that are each right, and do not go together."""

from collections.abc import Iterator
from typing import Any

from pad.config.schema import Config
from pad.errors import PadError
from pad.labels import BLOCK_HEAD, BLOCK_SVM, MWIR_NOISES, NOISES, TURNS
from pad.rates.thresholds import Criterion
from pad.utils.components import is_component
from pad.utils.validation import validate_choice

MAX_DEVICES = 64


def check_conflicts(config: Config) -> None:
    Criterion.parse(config.eval.criterion)
    config.split.validate()
    _check_noise_names(config)
    if message := next(_find_conflicts(config), None):
        raise PadError(message)


def _find_conflicts(config: Config) -> Iterator[str]:
    data, augment, model = config.data, config.augment, config.model
    optim, trainer = config.optim, config.trainer
    uses_blocks = model.backbone in (BLOCK_HEAD, BLOCK_SVM) and not model.network
    is_svm = uses_blocks and model.backbone == BLOCK_SVM
    if data.rotate not in TURNS:
        yield f"data.rotate={data.rotate} is no quarter turn. Give 0, 90, 180 or 270."
    if (data.color or data.streams) and config.modality == "mwir":
        yield "data.color and data.streams are for the nir recipe, and the modality is mwir. Remove them."
    if model.noise_head and (uses_blocks or model.network):
        yield "model.noise_head needs a timm backbone. Set it to false."
    if model.weights and model.network:
        yield "model.weights is for a timm backbone, and model.network is set. Drop one."
    if uses_blocks and model.block_size > data.image_size:
        yield "model.block_size is larger than data.image_size. Lower it."
    if model.backbone == BLOCK_HEAD and model.c1 > model.c2:
        yield "The learned head needs model.c1 <= model.c2. Lower model.c1."
    if is_svm and (augment.policy != "none" or model.init_from):
        yield "The SVM is fitted once, on clean captures. Set augment.policy=none and no model.init_from."
    if is_svm and (model.loss or model.freeze or augment.transforms or optim.optimizer or optim.scheduler):
        yield "The SVM takes no steps. Remove model.loss, model.freeze, augment.transforms and optim's components."
    if model.head and (uses_blocks or model.network):
        yield "model.head needs a timm backbone. Set model.head=null."
    if model.head and (model.loss or model.freeze or model.noise_head or optim.optimizer or optim.scheduler):
        yield (
            "model.head is fitted at once, in no steps. Remove model.loss, model.freeze, model.noise_head and optim's "
            "components, or use the recipe nir."
        )
    if model.head and model.init_from:
        yield "model.head is fitted anew, so model.init_from would have no effect. `pad calibrate` adapts such a model."
    if model.head and (trainer.devices not in (1, [0]) or trainer.num_nodes > 1):
        yield "model.head is fitted on one device. Leave trainer.devices and trainer.num_nodes at 1."
    if optim.scheduler_interval and not optim.scheduler:
        yield "optim.scheduler_interval needs optim.scheduler. Set both."
    if trainer.deterministic not in (True, False, "warn"):
        yield "trainer.deterministic is true, false or warn. Correct it."
    if not isinstance(trainer.fast_dev_run, int):
        yield "trainer.fast_dev_run is true, false or a count. Correct it."
    if config.modality is None:
        yield "modality is empty. Give nir, mwir or a component."
    if trainer.barebones:
        yield "trainer.barebones turns logging off, and the best epoch is chosen from it. Remove it."
    if not _names_devices(trainer.devices):
        yield (
            f"trainer.devices={trainer.devices} is no choice of devices. Give a count up to {MAX_DEVICES}, a list of "
            "GPUs such as [0,2], or auto."
        )
    if trainer.max_steps == 0:
        yield "trainer.max_steps=0 trains nothing. Raise it, or set -1."
    for name, limit in vars(trainer).items():
        if name.startswith("limit_") and (not isinstance(limit, int | float) or (limit > 1 and limit % 1)):
            yield f"trainer.{name}={limit} has the wrong type. Give a whole number, or a share up to 1.0."


def _names_devices(devices: Any) -> bool:
    if isinstance(devices, list):
        return bool(devices) and all(type(index) is int and index >= 0 for index in devices)
    return devices in ("auto", -1) or (type(devices) is int and 1 <= devices <= MAX_DEVICES)


def _check_noise_names(config: Config) -> None:
    """Catches a typing mistake at once. Which of the names suit it is the modality's to say."""
    for key, names in (("augment.noises", config.augment.noises), ("augment.without", config.augment.without)):
        for name in names or ():
            if isinstance(name, str) and not is_component(config.modality):
                validate_choice(key, name, NOISES + MWIR_NOISES)

"""A trained model: all that prediction needs, in tensors and plain values, with no paths and no people."""

from dataclasses import dataclass, field
from math import isnan
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from pad.capture.cropping import Cropping, Framing
from pad.checkpoints.io import PREFIX, read_tensors, versions, write_tensors
from pad.checkpoints.parts import Description, describe, restore_modality, restore_network
from pad.errors import PadError
from pad.inference.model import InferenceModel
from pad.migrations import migrate_checkpoint
from pad.modalities import Modality
from pad.models import Scorer
from pad.models.refusal.ood import FrozenFeatures, OODDetector, choose_feature_size
from pad.models.refusal.validator import CropInfo, InputValidator
from pad.ops.devices import pick_device
from pad.rates import Trials
from pad.rates.probability import Probability, fit_probability
from pad.runs.scores import read_scores, trials_of

_PLAIN_FIELDS = (
    *("depth", "peaks", "peak_limits", "needs_boxes", "yunet", "crop_shape", "needs_colour", "needs_grey"),
    *("has_refusals", "tests_at_training_noise", "validation_auc"),
)
_MISFITS = (KeyError, RuntimeError, AttributeError, TypeError, ValueError, AssertionError)


def checkpoint_file(path: Path) -> Path:
    """A run's folder stands for its model."""
    return path / "model.ckpt" if path.is_dir() else path


def read_checkpoint(path: Path) -> dict[str, Any]:
    """A task's checkpoint in today's form."""
    stored = read_tensors(path)
    try:
        content = migrate_checkpoint(stored)
        _ = content["model"]["network"], content["state_dict"]
    except _MISFITS as error:
        raise PadError(f"{path} is not a finished model. Give a run's folder, or its model.ckpt.") from error
    return content


def read_cropping(entry: dict[str, Any]) -> Cropping:
    """From a checkpoint's `model`."""
    cropping = Cropping(**entry["cropping"])
    return cropping._replace(framing=cropping.framing and Framing(*map(float, cropping.framing)))


@dataclass
class TrainedModel(InferenceModel):
    scorer: Scorer
    modality: Modality
    cropping: Cropping
    parts: dict[str, Description]  # of the `network` and the `modality`
    depth: str
    peaks: list[Any]
    needs_boxes: bool
    yunet: dict[str, torch.Tensor] | None
    crop_shape: list[float] | None = None
    needs_colour: bool = False
    needs_grey: bool = False
    peak_limits: list[Any] = field(default_factory=list)  # if none are given, the modality's
    has_refusals: bool = True
    tests_at_training_noise: bool = False
    probability: Probability | None = None
    validation_auc: float | None = None  # of the scores that gave the threshold

    def __post_init__(self) -> None:
        self.peak_limits = np.array(self.peak_limits or self.modality.peak_limits(self.peaks, self.depth)).tolist()

    @property
    def threshold(self) -> float:
        return float(self.scorer.threshold)

    def judge(self, crops: np.ndarray, sides: np.ndarray, peaks: np.ndarray, defects: np.ndarray) -> np.ndarray:
        device = self.scorer.threshold.device
        source = CropInfo(*(torch.from_numpy(part).to(device) for part in (crops, sides, peaks, defects)))
        return self.scorer.score(self.scorer.levels(source.crops), source).cpu().numpy()

    def calibrate(self, trials: Trials, threshold: float) -> None:
        """Take a threshold, and fit the probability to the validation scores that gave it."""
        self.scorer.threshold.fill_(threshold)
        self.probability, self.validation_auc = fit_probability(trials), float(trials.curve.auc)

    def save(self, path: Path, hyperparameters: dict[str, Any]) -> None:
        """Write a checkpoint that is only the model: no state of training, and no trace of any image."""
        weights = self.scorer.state_dict().items()
        state = {PREFIX + name: value.cpu() for name, value in weights if not name.startswith("guard.")}
        content = {"state_dict": state, "model": self.entry(), "hyper_parameters": hyperparameters}
        write_tensors(
            path, content | {"versions": (found := versions()), "pytorch-lightning_version": found["lightning"]}
        )

    def entry(self) -> dict[str, Any]:
        """What a checkpoint holds under `model`."""
        guard = self.scorer.guard
        features = guard and guard.likeness.network
        own: dict[str, Any] = {
            "cropping": self.cropping._asdict() | {"framing": self.cropping.framing and list(self.cropping.framing)},
            "guard_network": features and describe(features.network) | {"size": features.size},
            "guard": guard and {name: own.cpu() for name, own in guard.state_dict().items()},
        }
        own["probability"] = self.probability and list(self.probability)
        return self.parts | own | {name: getattr(self, name) for name in _PLAIN_FIELDS}

    @classmethod
    def load(cls, path: Path, trust_code: bool = False, device: str = "cpu") -> Self:
        """From a run's folder, or any checkpoint that a task wrote after a validation."""
        path = checkpoint_file(path)
        model = cls.of(read_checkpoint(path), path, trust_code)
        if isnan(model.threshold):
            raise PadError(
                f"{path} has no threshold, since its weights were not validated on both classes. Use a checkpoint "
                "that was written after a validation."
            )
        if (
            model.validation_auc is None
            and path.name == "model.ckpt"
            and (file := path.with_name("scores-val.csv")).exists()
        ):
            trials = trials_of(read_scores(file))
            model.probability = model.probability or fit_probability(trials)
            model.validation_auc = float(trials.curve.auc)
        model.scorer.eval().to(pick_device(device))
        return model

    @classmethod
    def of(
        cls,
        checkpoint: dict[str, Any],
        path: Path,
        trust_code: bool = False,
        network: nn.Module | None = None,
        modality: Modality | None = None,
    ) -> Self:
        """`network` gets the weights if it is given, and `modality` stands in for one of the user's."""
        entry = checkpoint["model"]
        try:
            parts = {kind: entry[kind] for kind in ("network", "modality")}
            if modality is None or "name" in parts["modality"]:
                modality = restore_modality(parts["modality"], path, trust_code)
            if network is None:
                network = restore_network(parts["network"], path, trust_code)
            scorer, cropping = Scorer(modality.make_levels(), network), read_cropping(entry)
            state = checkpoint["state_dict"]
            scorer.load_state_dict({name[len(PREFIX) :]: state[name] for name in state if name.startswith(PREFIX)})
            if entry["guard"]:
                scorer.guard = _restore_guard(entry, path, modality)
            facts = {name: entry[name] for name in _PLAIN_FIELDS}
            probability = Probability(*map(float, stored)) if (stored := entry["probability"]) else None
            return cls(scorer, modality, cropping, parts, **facts, probability=probability)
        except _MISFITS as error:
            raise PadError(
                f"{path} does not fit its network ({' '.join(str(error).split())[:200]}). If that is your own, restore "
                "its code as it was in training; otherwise restore the checkpoint."
            ) from error


def _restore_guard(entry: dict[str, Any], path: Path, modality: Modality) -> InputValidator:
    state, features = entry["guard"], None
    if described := entry["guard_network"]:
        network: Any = restore_network(described, path, trust_code=False)
        features = FrozenFeatures(network, min(described["size"], choose_feature_size(network, described["size"])))
    guard = modality.make_guard(features)
    if features is None and "likeness.faces.1.mean" in state:
        guard.likeness = OODDetector(is_lent=True)
    guard.load_state_dict(state)
    return guard.eval()

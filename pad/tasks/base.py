"""What every task shares: levels, refusals, the threshold, scoring and checkpoints."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from math import isnan, nan
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from pad.callbacks import WandbCharts
from pad.checkpoints.io import ONLY_TO_RESUME, PREFIX, versions
from pad.checkpoints.model import TrainedModel, checkpoint_file, read_checkpoint
from pad.datamodules import Batch, CaptureDataModule
from pad.datamodules.captures import Subset
from pad.errors import PadError, diverged
from pad.migrations import migrate_checkpoint
from pad.modalities import Modality
from pad.models import Levels, Scorer, build_network
from pad.models.contract import evaluating
from pad.rates import Trials, choose_threshold
from pad.rates.thresholds import Criterion
from pad.tasks.model_state import (
    SeenImageRegistry,
    WeightSnapshot,
    build_untrained_model,
    compute_weights_digest,
    validate_data,
)
from pad.tasks.refusals import fit_guard
from pad.tasks.scores import LOGGED_RATES, ScoreAccumulator, SplitScores
from pad.utils.components import accepted
from pad.utils.files import FORMAT
from pad.utils.validation import validate_arguments

_FLOAT32_WEIGHTS = ("32-true", "bf16-mixed", "16-mixed")


class BaseTask(LightningModule):
    """Validates, tests and predicts with a network, and puts a `TrainedModel` into every checkpoint.

    Each validation chooses the threshold, and logs `val/loss`, `val/eer`, `val/acer` and more. A test logs the same
    under `test/`, at that threshold. A subclass adds the training.

    `scorer` is a submodule, and holds the levels and the network. `trained_model` shares those two and adds the
    refusals and the threshold. It is no submodule, so optimisers, DDP and weight averaging leave it alone.

    Args:
        network: a module, or a name for `build_network`, which also gets `network_options` and the data's shape.
        criterion: how validation scores give the threshold, as in `eval.criterion`.
        balance_classes: whether both classes count equally in training.
        hyperparameters: plain values to store and to log. A logger must see no path.
    """

    LOGGED = ("train/loss", "train/lr", *(f"val/{name}" for name in ("loss", *LOGGED_RATES)))
    uses_augmentation = True
    _published: tuple[nn.Module | None]

    def __init__(
        self,
        network: str | nn.Module,
        criterion: str = "eer",
        balance_classes: bool = True,
        network_options: Mapping[str, Any] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        Criterion.parse(criterion)
        self.split_scores: dict[str, SplitScores] = {}  # of the last pass over `val` and over `test`
        self.model_fields: dict[str, Any] = {}  # of the `TrainedModel`, where they are not the defaults
        self._trained: TrainedModel | None = None
        self._seen_images = SeenImageRegistry()
        self._validated: WeightSnapshot | None = None  # the weights that the threshold is for
        self._validation_outcomes: dict[bytes, Tensor] = {}
        self._accumulator: ScoreAccumulator | None = None
        self._network_name, self._network_options = network if isinstance(network, str) else None, network_options or {}
        self._set_network(build_network(network, **self._network_options) if isinstance(network, str) else network)
        name = str(getattr(self.network, "name", type(self.network).__name__))
        balancing = validate_arguments("optim", balance_classes=balance_classes)
        self.save_hyperparameters({"network": name, **(hyperparameters or {}), **balancing, "criterion": criterion})

    @property
    def network(self) -> nn.Module:
        return self.scorer.network

    @property
    def trained_model(self) -> TrainedModel:
        """The network with its levels, refusals and threshold, on the task's device."""
        if self._trained is None:
            raise PadError("This task has met no data yet. Fit it, or load it from a checkpoint.")
        if self._trained.scorer.threshold.device != self.device:  # it moves with the refusals
            self._trained.scorer.to(self.device)
        return self._trained

    @property
    def threshold(self) -> float:
        """From the last validation; NaN before the first."""
        return self._trained.threshold if self._trained else nan

    @property
    def data(self) -> CaptureDataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, CaptureDataModule):
            raise PadError("Give the Trainer one of pad's data modules, which knows who is who: NIRDataModule(...).")
        return data

    @property
    def can_validate(self) -> bool:
        """Whether a threshold may be chosen outside Lightning's validation loop."""
        return bool(self.trainer.limit_val_batches) and "val" in self.data.splits

    def forward(self, images: Tensor) -> Any:
        return self.network(images)

    def setup(self, stage: str) -> None:
        if self.trainer.precision not in _FLOAT32_WEIGHTS:
            raise PadError(
                f"Scores are always float32. Set the Trainer's precision to {' or '.join(_FLOAT32_WEIGHTS)}."
            )
        data = self.data
        data.balance_classes, data.is_augmented = self.hparams["balance_classes"], self.uses_augmentation
        data.fixed_views = None
        self._validation_outcomes.clear()
        if self._trained is None or stage == "fit":
            self.initialize_from_data(data)

    def configure_model(self) -> None:
        """`WeightAveraging` calls this before it copies the task, which is earlier than `setup`."""
        if self._trained is None:
            self.initialize_from_data(self.data)

    def configure_callbacks(self) -> list[Callback]:
        return [] if self._has_callback(WandbCharts) else [WandbCharts()]

    def teardown(self, stage: str) -> None:
        self.trained_model.scorer.cpu()  # Lightning moves only the submodules

    def initialize_from_data(self, data: CaptureDataModule) -> None:
        """Take the shape, the levels and the metadata of the training split. The refusals wait for a validation."""
        shape = {"channels": data.fitted_levels.channels, "image_size": data.cropping.image_size}
        arguments: Any = getattr(self.network, "arguments", {})
        is_mismatched = any(arguments.get(name, value) != value for name, value in shape.items())
        if self._trained is None and self._network_name and is_mismatched:
            self._set_network(build_network(self._network_name, **{**self._network_options, **shape}))
        self.scorer.levels, self._validated = deepcopy(data.fitted_levels), None
        self._trained = build_untrained_model(Scorer(self.scorer.levels, self.network), data, **self.model_fields)

    def start_from(self, parent: TrainedModel) -> None:
        """Take over the pretrained network that another model's refusals use."""
        if guard := parent.scorer.guard:
            self._published = (guard.likeness.network,)

    def on_train_start(self) -> None:
        self.data.levels = self.scorer.levels
        self._seen_images.add("train", self.data)
        self._seen_images.add("test", self.data)
        self._seen_images.refuse_in("val", self.data)

    def on_train_end(self) -> None:
        if self.can_validate and not self._is_calibrated():
            self.calibrate()

    # Scoring. Every score, in each of Lightning's loops and in `calibrate`, comes from `score_batch`.

    def score_batch(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """(B,) scores before any refusal, and (B,) indices into `OUTCOMES`."""
        return self.scorer.unguarded(batch.images), self._get_outcomes(batch)

    def evaluate_batch(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """`score_batch`, and (B,) losses."""
        scores, outcomes = self.score_batch(batch)
        return scores, outcomes, F.binary_cross_entropy_with_logits(scores, batch.is_bona_fide, reduction="none")

    def prepare_scoring(self, split: str, subset: Subset) -> None:
        """Called before each pass over `subset`, whose `split` is `val`, `test` or `predict`."""
        model, data = self.trained_model, self.data
        validate_data(model, data)
        if split != "predict":
            self._seen_images.refuse_in(split, data)
        data.levels = self.scorer.levels
        if self.trainer.world_size > 1 and self._is_fitting():  # each rank's BatchNorm has seen its own last batch
            buffers = list(self.network.buffers())
            first_buffers = self.trainer.strategy.broadcast([buffer.cpu() for buffer in buffers])
            for buffer, first_buffer in zip(buffers, first_buffers, strict=True):
                buffer.copy_(first_buffer)
        if model.has_refusals and model.scorer.guard is None and not self.trainer.sanity_checking:
            self.fit_refusals()

    def on_validation_epoch_start(self) -> None:
        self.prepare_scoring("val", self.data.get_subset("val"))
        self._accumulator, self._scored_weights = ScoreAccumulator(self.data, self.device), self._snapshot_weights()

    def validation_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        return self._accumulate(batch, *self.evaluate_batch(batch))

    def on_validation_epoch_end(self) -> None:
        scores = self._finish_pass()
        if not self.trainer.sanity_checking:
            self._calibrate_on(scores, self._scored_weights)
            self.log_scores("val")

    def on_test_epoch_start(self) -> None:
        self._prepare_calibrated_scoring("test", self.data.get_subset("test"))
        self._accumulator = ScoreAccumulator(self.data, self.device)

    def test_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self._accumulate(batch, *self.evaluate_batch(batch))

    def on_test_epoch_end(self) -> None:
        self.split_scores["test"] = self._finish_pass()
        self.log_scores("test")

    def on_predict_start(self) -> None:
        self._prepare_calibrated_scoring("predict", self.data.predict_subset or self.data.get_subset("test"))

    def predict_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        """Each sample's `path`, its `score` and `probability` (NaN if it is refused), and whether it is `accepted`."""
        scores, model = self._accumulate(batch, *self.score_batch(batch)), self.trained_model
        slope, offset = model.probability or (nan, nan)
        return {
            "path": self.data.manifest.names.iloc[batch.rows].tolist(),
            "score": scores,
            "probability": torch.sigmoid(slope * scores + offset),
            "accepted": scores.double() >= model.scorer.threshold,
        }

    def predict_subset(self, trainer: Trainer, data: CaptureDataModule, subset: Subset) -> SplitScores:
        """The scores of `subset` from all ranks, through `trainer.predict`. Every rank must call it."""
        data.predict_subset, self._accumulator = subset, ScoreAccumulator(data, trainer.strategy.root_device)
        try:
            trainer.predict(self, data, return_predictions=False)
            return self._finish_pass()
        finally:
            data.predict_subset = self._accumulator = None

    def score_subset(self, subset: Subset) -> SplitScores:
        """The same inside a hook, where the Trainer cannot start another loop."""
        self.prepare_scoring("val", subset)
        accumulator = ScoreAccumulator(self.data, self.device)
        with evaluating(self.network), torch.no_grad():
            for batch in self.data.build_loader(subset):
                accumulator.add(batch, *self.evaluate_batch(batch))
        return accumulator.finish()

    def compute_mean_loss(self, scores: SplitScores) -> float:
        """The mean of the two classes' losses, so that they count equally."""
        return scores.compute_mean_loss(scores.trials.kind > 0, scores.trials.kind == 0)

    def log_scores(self, split: str) -> None:
        scores = self.split_scores[split]
        for name, value in ({"loss": self.compute_mean_loss(scores)} | scores.rates(self.threshold)).items():
            on_device = torch.as_tensor(value, dtype=torch.float32).to(self.device)
            self.log(f"{split}/{name}", on_device, prog_bar=name in ("eer", "acer"), sync_dist=True)

    # The refusals and the threshold.

    def fit_refusals(self, cached_features: Any = None) -> None:
        """Called before the first validation. `cached_features` are those of a frozen network."""
        with torch.inference_mode(False):  # their tensors outlive Lightning's loops
            guard = fit_guard(self.data, self._published[0], self.network, self.device, cached_features)
        self.trained_model.scorer.guard = guard
        self.start_from(self.trained_model)

    def calibrate(self, scores: SplitScores | None = None) -> None:
        """Choose the threshold on all of the data module's `val` subset. Every rank must call it.

        `scores` are an earlier validation's, which spare another if they are of these weights and lack no sample.
        """
        subset = self.data.get_subset("val")
        if not (scores and scores.covers(subset.rows) and scores.weights_digest == self._compute_digest()):
            scores = self.score_subset(subset)
        self._calibrate_on(scores, self._snapshot_weights())

    def choose_threshold(self, trials: Trials, weights: WeightSnapshot | None = None) -> None:
        """From scores of new people, which `weights` gave, or else the present ones."""
        self.trained_model.calibrate(trials, choose_threshold(trials, self.hparams["criterion"]))
        self.confirm_threshold(weights)

    def confirm_threshold(self, weights: WeightSnapshot | None = None) -> None:
        """Record that the threshold of `trained_model` is for `weights`, or else for the present ones."""
        self.scorer.threshold.fill_(self.threshold)
        self._validated = None if isnan(self.threshold) else weights or self._snapshot_weights()

    # Checkpoints.

    @classmethod
    def from_model(cls, model: TrainedModel, **arguments: Any) -> Self:
        """A task that scores with `model`. `arguments` are for the class."""
        arguments["network"] = model.scorer.network
        task = cls(**arguments)
        task._set_model(model)
        task.confirm_threshold()
        return task

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: str | torch.device | None = None,
        *,
        trust_code: bool = False,
        modality: Modality | None = None,
        strict: bool = True,
        weights_only: bool | None = None,
        **arguments: Any,
    ) -> Self:
        """The task of a checkpoint or a run's folder, with its levels, refusals and threshold. Nothing is downloaded.

        A network or modality of your own is imported only with `trust_code`. You can also hand it over, as `network`
        or `modality`. Other arguments replace the stored hyperparameters. The file is always read as weights only.
        """
        path = checkpoint_file(Path(checkpoint_path).expanduser())
        checkpoint = read_checkpoint(path)
        model = TrainedModel.of(checkpoint, path, trust_code, arguments.pop("network", None), modality)
        stored = checkpoint.get("hyper_parameters", {})
        if not inspect.getfullargspec(cls).varkw:  # a subclass may have stored more
            stored = accepted(cls, stored)
        task = cls.from_model(model, **stored | arguments)
        task.on_load_checkpoint(checkpoint)
        task.load_state_dict(checkpoint["state_dict"], strict)
        if path.name == "model.ckpt":
            task._seen_images.add_run(path.parent)
        return task.to(map_location or "cpu")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A threshold is stored only with the weights that it was chosen for."""
        state = checkpoint["state_dict"]
        may_validate = not checkpoint.pop(ONLY_TO_RESUME, False) and self.can_validate
        if may_validate and self._validated and self._is_fitting() and "optimizer_states" not in checkpoint:
            # No step has followed the validation. A callback may have swapped its averaged weights out again, and
            # Lightning asks it for them only in a full checkpoint.
            state.update(self._validated.state)
        is_calibrated = self._is_calibrated(state)
        if may_validate and not is_calibrated:
            self._calibrate_state(state)
        threshold = self.threshold if is_calibrated or may_validate else nan
        state[f"{PREFIX}threshold"] = torch.tensor(threshold, dtype=torch.float64)
        checkpoint.update(format=FORMAT, versions=versions(), seen=self._seen_images.state_dict())
        checkpoint["model"] = self.trained_model.entry()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(migrate_checkpoint(checkpoint))
        # A loss can have parameters, and a checkpoint is of use with another loss too.
        state = {name: value for name, value in self.state_dict().items() if name.startswith("loss.")}
        stored = checkpoint["state_dict"]
        checkpoint["state_dict"] = state | {
            name: stored[name] for name in stored if name in state or not name.startswith("loss.")
        }
        self._seen_images.load_state_dict(checkpoint.get("seen", {}))
        if "model" in checkpoint:
            parts = {"network": self.network, "modality": self.trained_model.modality}
            self._set_model(TrainedModel.of(checkpoint, Path("the checkpoint"), **parts))  # type: ignore[arg-type]
            self.confirm_threshold()

    def _has_callback(self, cls: type) -> bool:
        return any(type(callback) is cls for callback in self.trainer.callbacks)  # type: ignore[attr-defined]

    def _is_fitting(self) -> bool:
        return self.trainer.state.fn == "fit" and not self.trainer.state.finished

    def _set_network(self, network: nn.Module) -> None:
        self.scorer = Scorer(Levels(getattr(network, "arguments", {}).get("channels", 1)), network)
        # The refusals need the pretrained weights as they are now. The tuple keeps the copy from being a submodule.
        is_published = getattr(network, "is_pretrained", False)
        self._published = (deepcopy(network) if is_published else None,)

    def _set_model(self, model: TrainedModel) -> None:
        self._trained, self.scorer.levels = model, model.scorer.levels
        self.start_from(model)

    def _prepare_calibrated_scoring(self, split: str, subset: Subset) -> None:
        if not self._is_calibrated():
            self.calibrate()
        self.prepare_scoring(split, subset)

    def _get_outcomes(self, batch: Batch) -> Tensor:
        """The refusals do not learn, so they check each batch only once during a fit."""
        scorer, key = self.trained_model.scorer, batch.rows.tobytes()
        if scorer.guard is None or not self._is_fitting():
            return scorer.outcomes(batch.images, batch.source)
        if key not in self._validation_outcomes:
            self._validation_outcomes[key] = scorer.outcomes(batch.images, batch.source)
        return self._validation_outcomes[key]

    def _accumulate(self, batch: Batch, scores: Tensor, outcomes: Tensor, losses: Tensor | None = None) -> Tensor:
        """Returns the scores, with NaN for a refused sample."""
        if self._accumulator:
            self._accumulator.add(batch, scores, outcomes, losses)
        return torch.where(outcomes > 0, torch.nan, scores)

    def _finish_pass(self) -> SplitScores:
        accumulator, self._accumulator = self._accumulator, None
        assert accumulator
        return accumulator.finish()

    def _calibrate_on(self, scores: SplitScores, weights: WeightSnapshot) -> None:
        if not np.isfinite(scores.trials.score[scores.is_judged & (scores.refusals == "")]).all():
            raise diverged(self.trainer.global_step)
        self.split_scores["val"] = scores._replace(weights_digest=weights.digest)
        self._seen_images.add("val", self.data)
        self.choose_threshold(scores.trials, weights)

    def _calibrate_state(self, state: dict[str, Any]) -> None:
        """Choose the threshold for a checkpoint's weights, which a callback may have put in place of the task's."""
        checkpoint_weights, task_weights = WeightSnapshot.from_state(state), self._snapshot_weights()
        self.load_state_dict(checkpoint_weights.state, strict=False)
        self.calibrate()
        if checkpoint_weights.digest != task_weights.digest:
            state.update(self._snapshot_weights().state)  # the validation has shared the first rank's buffers
            self.load_state_dict(task_weights.state, strict=False)

    def _is_calibrated(self, state: dict[str, Any] | None = None) -> bool:
        """Whether the threshold is for the task's weights, or for those in `state`."""
        return self._validated is not None and self._validated.digest == self._compute_digest(state)

    def _compute_digest(self, state: dict[str, Any] | None = None) -> int:
        return compute_weights_digest(state or self.state_dict())

    def _snapshot_weights(self) -> WeightSnapshot:
        return WeightSnapshot.from_state(self.state_dict())

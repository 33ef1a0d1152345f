"""A linear head on a frozen backbone. Inner folds choose its penalty, and score everybody as if they were new."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pad.augment import Draws
from pad.data.splits.groups import units_of
from pad.data.splits.splitter import inner_folds
from pad.datamodules import Batch, CaptureDataModule, Treatment
from pad.datamodules.captures import Subset
from pad.datamodules.features import FILL_BATCH_SIZE, CachedFeatures
from pad.datamodules.loaders import BatchRequest
from pad.errors import PadError
from pad.labels import LINEAR_HEAD
from pad.models import Levels
from pad.models.heads import PENALTIES, RidgeDataset, RidgeSolutions
from pad.models.networks import is_foundation
from pad.ops.devices import full_precision, has_fast_bfloat16
from pad.rates import Trials
from pad.rates.probability import fit_probability
from pad.tasks.closed_form import ClosedFormTask
from pad.tasks.scores import SplitScores

_MAX_VIEWS = 6  # of one sample, under the training policy
_MAX_EXAMPLES = 24_000  # bounds memory. With more samples there are fewer views, and then fewer samples.


class _HeldOutHeads(NamedTuple):
    """Heads that each lack one inner fold's people."""

    folds: np.ndarray  # for each row of the manifest; -1 outside the training split
    solutions: RidgeSolutions
    penalty_index: int


class LinearProbeTask(ClosedFormTask):
    """The recipe `nir_foundation`: ridge regression on the cached features of a frozen timm model.

    If the data module has no validation split, the threshold and the `val/` rates come from the inner folds.

    Args:
        network: a timm name, or a `FoundationNetwork`.
        pretrained, weights: as for `LivenessTask`.
        bfloat16_views: compute the features of augmented views in bfloat16. If None, wherever that is faster.
        balance_classes, criterion: as for `BaseTask`.

    Example:
        Trainer(max_epochs=1).fit(LinearProbeTask(), NIRDataModule("manifest.csv", image_size=168, split={"val": 0}))
    """

    network: Any

    def __init__(
        self,
        network: str | nn.Module = "vit_small_patch14_dinov2.lvd142m",
        *,
        pretrained: bool = True,
        weights: str | Path | None = None,
        bfloat16_views: bool | None = None,
        balance_classes: bool = True,
        criterion: str = "eer",
    ) -> None:
        # Nearly every backbone takes this size. If the data has another, the network is built again.
        options = {"head": LINEAR_HEAD, "pretrained": pretrained, "weights": weights, "image_size": 224}
        super().__init__(network, criterion, balance_classes, options, {"bfloat16_views": bfloat16_views})
        if not is_foundation(self.network):
            raise PadError(f"LinearProbeTask needs the name of a timm model, and got {self.hparams['network']}.")
        self._cache: CachedFeatures | None = None
        self._held_out: _HeldOutHeads | None = None

    @property
    def cached_features(self) -> CachedFeatures:
        if self._cache is None or self._cache.data is not self.data:
            self._cache, self._held_out = CachedFeatures(self.network, self.data), None
        return self._cache

    def initialize_from_data(self, data: CaptureDataModule) -> None:
        super().initialize_from_data(data)
        if data.crops.depth != "uint8":
            _round_range(self.scorer.levels)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._cache = None

    def on_train_start(self) -> None:
        super().on_train_start()
        data, rounds_views = self.data, self.hparams["bfloat16_views"]
        self.cached_features.rounds_views = has_fast_bfloat16(self.device) if rounds_views is None else rounds_views
        folds = inner_folds(data.manifest, units_of(data.manifest, data.split), data.rows("train"), data.seed)
        if folds is None:
            raise PadError(
                f"{data.manifest.path}: inner folds need two training people with bona fide faces, and two with "
                "attacks. Add people, or test fewer."
            )
        self._folds = folds

    def list_views(self, data: CaptureDataModule) -> list[BatchRequest]:
        """Each sample under the training policy, and then as validation has it: clean, and noisy."""
        treatment, rows, is_bona_fide = data.treatment("train"), data.rows("train"), data.manifest.is_bona_fide
        is_augmented = treatment.policy != "none" or bool(treatment.transforms)
        unmoved = [Treatment()] if treatment.noisy_share < 1 else []
        unmoved += [Treatment("noise", treatment.noises, treatment.severity)] if treatment.noisy_share else []
        max_per_class = _MAX_EXAMPLES // (2 * (len(unmoved) + is_augmented))  # rows are in the order of digests
        rows = np.concatenate([rows[is_bona_fide[rows] == label][:max_per_class] for label in (True, False)])
        view_count = min(_MAX_VIEWS, _MAX_EXAMPLES // len(rows) - len(unmoved)) if is_augmented else 0
        views = [(data.view_keys(rows, index), treatment) for index in range(view_count)]
        views += [(data.evaluation_keys(rows), view_treatment) for view_treatment in unmoved]
        parts = [slice(start, start + FILL_BATCH_SIZE) for start in range(0, len(rows), FILL_BATCH_SIZE)]
        return [
            BatchRequest(rows[part], keys[part], view_treatment) for keys, view_treatment in views for part in parts
        ]

    def extract_features(self, request: BatchRequest) -> Tensor:
        return self.cached_features.treated(*request)

    def solve(self, views: list[BatchRequest], features: Tensor) -> None:
        head = self.network.head
        head.reset(features)
        odds = fit_probability(self._fit_head(views, features, self._folds))
        if odds and odds.slope:
            head.gain.fill_(odds.slope)
            head.shift.fill_(odds.offset)

    def adapt_head(self, folds: np.ndarray) -> SplitScores:
        """Move the head towards the training split, and return its clean held-out scores. The threshold stays.

        `folds` has each row's inner fold, as `inner_folds` gives it.
        """
        with full_precision(self.device):
            views = self.list_views(self.data)
            self._fit_head(views, torch.cat([self.extract_features(view) for view in views]), folds)
        return self.score_subset(Subset(self.data.rows("train"), Treatment()))

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        if "val" not in self.data.splits:
            self.calibrate()
            self.log_scores("val")

    def fit_refusals(self, cached_features: Any = None) -> None:
        super().fit_refusals(self.cached_features)

    def prepare_scoring(self, split: str, subset: Subset) -> None:
        super().prepare_scoring(split, subset)
        if not self.trainer.sanity_checking:
            self.cached_features.fill(*subset)

    def score_batch(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """A training sample is scored by the head that did not learn from its person."""
        head = self.network.head
        with full_precision(self.device):
            features = self.cached_features.of(batch.rows, batch.request.treatment)
            output = self.network.output_of(features)
            if self._held_out and (self._held_out.folds[batch.rows] >= 0).all():
                folds = torch.from_numpy(self._held_out.folds[batch.rows]).to(self.device)
                values = head.held_out_values(self._held_out.solutions, features, folds)
                output["score"] = head.gain * values[:, self._held_out.penalty_index] + head.shift
            result = self.trained_model.scorer.judge(batch.images, batch.source, output)
        return result.unguarded, result.outcomes

    def _fit_head(self, views: list[BatchRequest], features: Tensor, folds: np.ndarray) -> Trials:
        """With the penalty of least held-out error. Returns each example's held-out value."""
        data, head, is_bona_fide = self.data, self.network.head, self.data.manifest.is_bona_fide
        rows = np.concatenate([view.rows for view in views])
        factors = [view.treatment.weights(Draws.from_keys(view.keys), is_bona_fide[view.rows]) for view in views]
        weights = (np.concatenate(factors) * data.shares(rows)).astype(np.float32)
        columns = (torch.from_numpy(column).to(self.device) for column in (is_bona_fide[rows], weights, folds[rows]))
        dataset = RidgeDataset(features, *columns)
        solutions = head.fitted(dataset)
        values = head.held_out_values(solutions, features, dataset.folds)
        errors = dataset.weights @ (values - torch.where(dataset.is_bona_fide, 1.0, -1.0)[:, None]).square()
        penalty_index = int(errors.argmin())
        head.take(solutions, penalty_index)
        self._held_out = _HeldOutHeads(folds, solutions, penalty_index)
        self.solver_report = {"inner_folds": int(folds.max()) + 1, "penalty": PENALTIES[penalty_index]}
        return Trials(values[:, penalty_index].numpy(force=True), data.kinds[rows], participant=data.people[rows])


def _round_range(levels: Levels) -> None:
    """Widen a fitted range to round numbers. The folds of a data set then mostly agree on it, and so share features."""
    step = 2 ** (levels.scale.log2().floor() - 2)
    low, high = (levels.offset / step).floor() * step, ((levels.offset + levels.scale) / step).ceil() * step
    levels.set_range(low.flatten(), high.flatten())

"""Tasks whose model is solved in one step, from features that training collects."""

from typing import Any

import torch
from torch import Tensor

from pad.datamodules import Batch, CaptureDataModule, Treatment
from pad.datamodules.loaders import BatchRequest, LazyBatch
from pad.errors import PadError
from pad.labels import BLOCK_SVM
from pad.models.blocks import BlockSVM
from pad.ops.devices import full_precision
from pad.tasks.base import BaseTask
from pad.utils.validation import validate_arguments


class ClosedFormTask(BaseTask):
    """Collects the features of fixed views in one epoch on one device, solves once, and stops the Trainer.

    A subclass implements `list_views`, `extract_features` and `solve`. The solver runs before the first validation or
    at the epoch's end. It always gets all views, even if the Trainer's limits end the epoch early.
    """

    is_solved = True  # until a fit begins
    solver_report: dict[str, Any] = {}  # noqa: RUF012 (for a run's `training.json`; `solve` replaces it)

    def list_views(self, data: CaptureDataModule) -> list[BatchRequest]:
        """The batches of the epoch."""
        raise NotImplementedError

    def extract_features(self, request: BatchRequest) -> Tensor:
        """(B, D) features of one batch."""
        raise NotImplementedError

    def solve(self, views: list[BatchRequest], features: Tensor) -> None:
        """Fit the network to the (N, D) features of all `views`."""
        raise NotImplementedError

    @property
    def can_validate(self) -> bool:
        return self.is_solved and super().can_validate

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer.world_size > 1:
            raise PadError(f"{type(self).__name__} is fitted on one device. Give the Trainer devices=1.")
        super().setup(stage)
        if stage == "fit":
            self._views = self.data.fixed_views = self.list_views(self.data)
            self._features: dict[int, Tensor] = {}  # by each view's `id`, since a resumed epoch shifts `batch_idx`
            self.is_solved = False

    def configure_optimizers(self) -> None:
        """None. Automatic optimization still counts the steps, without which `ModelCheckpoint` saves nothing."""

    def training_step(self, batch: LazyBatch, batch_idx: int) -> None:
        if not self.is_solved:
            with full_precision(self.device):
                self._features[id(batch.request)] = self.extract_features(batch.request)

    def on_validation_start(self) -> None:
        if not self.trainer.sanity_checking:
            self._solve_once()

    def validation_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        return super().validation_step(batch, batch_idx) if self.is_solved else None

    def on_train_epoch_end(self) -> None:
        self._solve_once()
        self.trainer.should_stop = True

    def _solve_once(self) -> None:
        if self.is_solved:
            return
        with full_precision(self.device):
            missing_views = [view for view in self._views if id(view) not in self._features]
            self._features |= {id(view): self.extract_features(view) for view in missing_views}
            self.solve(self._views, torch.cat([self._features.pop(id(view)) for view in self._views]))
        self.is_solved = True


class SVMTask(ClosedFormTask):
    """The MWIR paper's SVM on gradient-block-max features. It is fitted and validated on clean captures.

    Args:
        network: a `BlockSVM`, in place of the one that the arguments describe.
        block_size, block_stride, gradient_threshold, c1, c2, svm_kernel, svm_c: the `model.*` keys of those names.
        balance_classes, criterion: as for `BaseTask`.

    Example:
        Trainer(max_epochs=1).fit(SVMTask(), MWIRDataModule("manifest.csv"))
    """

    network: BlockSVM
    uses_augmentation = False

    def __init__(
        self,
        network: BlockSVM | None = None,
        *,
        block_size: int = 14,
        block_stride: int | None = None,
        gradient_threshold: float = 77.0,
        c1: float = 0.07,
        c2: float = 2.5,
        svm_kernel: str = "rbf",
        svm_c: float = 10.0,
        balance_classes: bool = True,
        criterion: str = "eer",
    ) -> None:
        blocks = {"block_size": block_size, "block_stride": block_stride, "gradient_threshold": gradient_threshold}
        options = validate_arguments("model", **blocks, c1=c1, c2=c2, svm_kernel=svm_kernel, svm_c=svm_c)
        super().__init__(
            network or BLOCK_SVM, criterion, balance_classes, options, network.arguments if network else options
        )

    def list_views(self, data: CaptureDataModule) -> list[BatchRequest]:
        return data.requests(data.rows("train"), Treatment())

    def extract_features(self, request: BatchRequest) -> Tensor:
        return self.network.features(self.data.batch(request).images)

    def solve(self, views: list[BatchRequest], features: Tensor) -> None:
        is_bona_fide = torch.from_numpy(self.data.manifest.is_bona_fide[self.data.rows("train")])
        self.network.fit(features, is_bona_fide, self.hparams["balance_classes"])

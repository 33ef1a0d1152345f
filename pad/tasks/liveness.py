"""Training a network to tell bona fide from attack."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pad.augment.mixing import generator_of
from pad.callbacks import KeepStatisticsFinite
from pad.datamodules import Batch, CaptureDataModule
from pad.errors import PadError
from pad.labels import BLOCK_HEAD
from pad.models import scores_of
from pad.models.blocks import BlockNetwork
from pad.models.contract import check_network, freeze_stages
from pad.models.networks import is_timm
from pad.ops.devices import full_precision
from pad.tasks.base import BaseTask
from pad.tasks.optimization import LivenessLoss, OptimizerFactory, SchedulerFactory, build_optimizer, build_schedule
from pad.tasks.scores import SplitScores
from pad.utils.validation import validate_arguments

_USUAL_NETWORK = "mobilenetv3_large_100"


class LivenessTask(BaseTask):
    """Trains any network on one of pad's data modules.

    It logs `train/loss` and `train/lr` by step. Where `freeze`, `label_smoothing` and `criterion` are None, they are
    what the network gets in the recipe `nir`, or for `block_head` in `mwir`.

    Args:
        network: a timm name, `block_head`, or a module from (B, C, H, W) images in [0, 1] to the log-odds of bona
            fide. Those are (B,), (B, 1), or the "score" of a mapping whose other entries are for the loss.
        pretrained: start a timm model from its published weights.
        weights: a local file of those weights, in place of the download.
        noise_head: let a timm model also learn to name the noise, with the weight `noise_head_weight`.
        freeze: leave the stem and this many first stages as they are.
        loss: from the network's output and the `Batch` to a scalar. None is binary cross-entropy.
        optimizer: from parameter groups to an optimiser, such as `partial(SGD, momentum=0.9)`. None is AdamW.
        scheduler: from an optimiser to a scheduler. None is a warm-up and a cosine decay.
        scheduler_interval, lr, weight_decay, warmup, balance_classes, label_smoothing: the `optim.*`
            keys of those names.
        criterion: how validation scores give the threshold, as in `eval.criterion`.

    Example:
        Trainer(max_epochs=4).fit(LivenessTask("resnet18"), NIRDataModule("manifest.csv"))
    """

    def __init__(
        self,
        network: str | nn.Module = _USUAL_NETWORK,
        *,
        pretrained: bool = True,
        weights: str | Path | None = None,
        noise_head: bool = False,
        noise_head_weight: float = 0.2,
        freeze: int | None = None,
        loss: Callable[[Any, Batch], Tensor] | None = None,
        optimizer: OptimizerFactory | None = None,
        scheduler: SchedulerFactory | None = None,
        scheduler_interval: str | None = None,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        warmup: float = 0.1,
        balance_classes: bool = True,
        label_smoothing: float | None = None,
        criterion: str | None = None,
    ) -> None:
        is_blocks = network == BLOCK_HEAD or isinstance(network, BlockNetwork)
        if freeze is None:
            freeze = 2 if network == _USUAL_NETWORK and pretrained else 0
        if label_smoothing is None:
            label_smoothing = 0.0 if is_blocks else 0.1
        criterion = criterion or ("eer" if is_blocks else "prefer=1")
        optim = {"lr": lr, "weight_decay": weight_decay, "warmup": warmup, "scheduler_interval": scheduler_interval}
        hyperparameters = validate_arguments("model", freeze=freeze, noise_head_weight=noise_head_weight)
        hyperparameters |= validate_arguments("optim", **optim, label_smoothing=label_smoothing)
        options = {"pretrained": pretrained, "weights": weights, "noise_head": noise_head}
        super().__init__(network, criterion, balance_classes, options, hyperparameters)
        self.loss = loss or LivenessLoss(noise_head_weight, label_smoothing)
        self.make_optimizer, self.make_scheduler = optimizer, scheduler
        self._frozen_norms = freeze_stages(self.network, self.hparams["freeze"])
        self.compiled: Callable[[nn.Module, Tensor], Any] | None = None  # `CompileNetwork` sets it while training
        self._has_usual_momenta = True

    def forward(self, images: Tensor) -> Any:
        # Each momentum of BatchNorm would be compiled anew, so the first steps, which change it, are not compiled.
        if self.compiled and self.training and torch.is_grad_enabled() and self._has_usual_momenta:
            return self.compiled(self.network, images)
        return self.network(images)

    def initialize_from_data(self, data: CaptureDataModule) -> None:
        network = self.network
        super().initialize_from_data(data)
        if self.network is not network:
            self._frozen_norms = freeze_stages(self.network, self.hparams["freeze"])
        shape = data.fitted_levels.channels, data.cropping.image_size
        if is_timm(self.network):
            self.network.check_size(*shape)  # type: ignore[operator]
        elif list(self.network.parameters()):
            check_network(self.network, *shape)

    def configure_callbacks(self) -> list[Callback]:
        added = [] if self._has_callback(KeepStatisticsFinite) else [KeepStatisticsFinite()]
        return [*added, *super().configure_callbacks()]

    def configure_optimizers(self) -> Any:
        own, trainer = self.hparams, self.trainer
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise PadError("This network has no parameter to learn. For the SVM, use SVMTask.")
        clips = bool(trainer.gradient_clip_val)
        optimizer = build_optimizer(self.parameters(), self.make_optimizer, own["lr"], own["weight_decay"], clips)
        steps = int(max(-1, min(trainer.estimated_stepping_batches, 2**62)))
        schedule = build_schedule(optimizer, self.make_scheduler, own["scheduler_interval"], own["warmup"], steps)
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._loader_states: list[dict[str, int]] = []

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if "loops" in checkpoint:
            self._loader_states = checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])

    def on_train_start(self) -> None:
        super().on_train_start()
        # `estimated_stepping_batches` builds the loader before Lightning has read its state, which it then never loads.
        for state in self._loader_states:
            self.trainer.train_dataloader.load_state_dict(state)  # type: ignore[union-attr]
        for norm in self._frozen_norms:
            norm.eval()
        norms = (layer for layer in self.network.modules() if isinstance(layer, nn.BatchNorm2d))
        self._momenta = {norm: norm.momentum for norm in norms if norm.momentum}

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self._validated = None
        # Dropout then needs no stored state to resume, and differs by rank.
        place = [self.data.seed, self.current_epoch, batch_idx, self.global_rank]
        generator_of(self.device).manual_seed(int(np.random.SeedSequence(place).generate_state(1)[0]))
        # A plain average at first, or ImageNet's statistics would linger through a short run.
        least = 1 / (self.global_step + 1)
        for norm, momentum in self._momenta.items():
            if norm.momentum != (wanted := max(momentum, least)):
                norm.momentum = wanted
        self._has_usual_momenta = least <= min(self._momenta.values(), default=1)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss, size = self._loss_of(self(batch.images), batch), len(batch.rows)
        rate = torch.tensor(self.trainer.optimizers[0].param_groups[0]["lr"])
        self.log("train/loss", loss, prog_bar=not self.on_gpu, batch_size=size)  # a bar would read it at every step
        self.log("train/lr", rate, batch_size=size)
        return loss

    def on_train_epoch_end(self) -> None:
        if values := getattr(self.network, "logged_values", None):
            self.log_dict(values(), sync_dist=True)

    def on_train_end(self) -> None:
        for norm, momentum in self._momenta.items():
            norm.momentum = momentum
        super().on_train_end()

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        # Lightning would step these after the epoch's checkpoint, and so lose that step on resuming.
        for config in (
            self.trainer.lr_scheduler_configs if self._is_fitting() and not self.trainer.sanity_checking else ()
        ):
            if isinstance(config.scheduler, ReduceLROnPlateau):
                config.scheduler.step(self.compute_mean_loss(self.split_scores["val"]))

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()

    def evaluate_batch(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        if type(self.loss) is LivenessLoss:  # it needs only the scores, which a CPU gets faster in small parts
            return super().evaluate_batch(batch)
        with full_precision(self.device):
            output = self(batch.images)
            losses = self._loss_of(output, batch).expand(len(batch.rows))
        return scores_of(output), self._get_outcomes(batch), losses

    def compute_mean_loss(self, scores: SplitScores) -> float:
        if type(self.loss) is LivenessLoss:
            return super().compute_mean_loss(scores)
        return scores.compute_mean_loss(scores.is_judged)

    def _loss_of(self, output: Any, batch: Batch) -> Tensor:
        loss = self.loss(output, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise PadError(f"The loss returned {found}. It must return a tensor of one number, such as a mean.")
        return loss.reshape(())

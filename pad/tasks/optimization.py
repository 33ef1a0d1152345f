"""The default loss, the optimiser and the schedule of its learning rate."""

from collections.abc import Callable, Iterable, Mapping
from math import cos, pi
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from pad.augment.draws import to_device
from pad.datamodules import Batch
from pad.modalities.base import OTHER_NOISE
from pad.models import scores_of
from pad.utils.components import accepted

OptimizerFactory = Callable[..., Optimizer]  # from parameter groups
SchedulerFactory = Callable[..., LRScheduler]  # from an optimiser


def build_optimizer(
    parameters: Iterable[nn.Parameter], factory: OptimizerFactory | None, lr: float, weight_decay: float, clips: bool
) -> Optimizer:
    """AdamW, or the factory's. That gets `lr` and `weight_decay` if it has such arguments and lacks their values."""
    learned = [parameter for parameter in parameters if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in learned if weight.ndim > 1]},
        {"params": [weight for weight in learned if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    if factory is None:  # Lightning cannot clip a fused optimiser in mixed precision
        return torch.optim.AdamW(groups, lr, weight_decay=weight_decay, fused=not clips)
    return factory(groups, **accepted(factory, {"lr": lr, "weight_decay": weight_decay}))


def build_schedule(
    optimizer: Optimizer, factory: SchedulerFactory | None, interval: str | None, warmup: float, steps: int
) -> dict[str, Any]:
    """As `configure_optimizers` returns it. `steps` is the length of training, or -1 if it has no end."""
    if factory is None:
        return {"scheduler": _warm_cosine(optimizer, int(warmup * steps), steps), "interval": "step"}
    length = accepted(factory, {"total_steps": steps})
    scheduler = factory(optimizer, **length)
    by_step = hasattr(scheduler, "total_steps")
    return {
        "scheduler": scheduler,
        "interval": interval or ("step" if by_step else "epoch"),
        "monitor": "val/loss",
        "strict": False,
    }


def _warm_cosine(optimizer: Optimizer, warmup: int, steps: int) -> LambdaLR:
    def factor(step: int) -> float:
        if steps < 0:
            return 1.0
        if step < warmup:
            return (step + 1) / warmup
        return (1 + cos(pi * (step - warmup) / max(1, steps - warmup))) / 2

    return LambdaLR(optimizer, factor)


class LivenessLoss(nn.Module):
    """Binary cross-entropy under the batch's class weights. It takes a network's output and the `Batch`.

    Args:
        noise_head_weight: the weight of naming each sample's noise, if the output has `noise` logits.
        label_smoothing: the share of the way by which the targets move to 0.5.
    """

    def __init__(self, noise_head_weight: float = 0.2, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.noise_head_weight, self.label_smoothing = noise_head_weight, label_smoothing

    def forward(self, output: Any, batch: Batch) -> Tensor:
        smoothing = self.label_smoothing
        targets = batch.is_bona_fide * (1 - smoothing) + smoothing / 2 if smoothing else batch.is_bona_fide
        loss = F.binary_cross_entropy_with_logits(scores_of(output).float(), targets, batch.weights)
        if isinstance(output, Mapping) and "noise" in output:
            noise = to_device(batch.noise + 1, loss.device, torch.int64)  # clean is class 0
            naming = F.cross_entropy(output["noise"].float(), noise, ignore_index=OTHER_NOISE + 1, reduction="sum")
            loss = loss + self.noise_head_weight * naming / len(noise)
        return loss

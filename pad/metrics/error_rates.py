"""Counts on the device, with the rates themselves left to `pad.rates`."""

from math import isnan
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from pad.errors import PadError
from pad.rates.counting import error_rates


class ErrorRate(Metric):
    """A rate at a fixed threshold, NaN over no samples. NaN scores are failures to acquire, and left out.

    The state is a table of fixed size, so a rank with no samples still takes part in the reduction.
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    rate: ClassVar[str]
    errors: Tensor
    totals: Tensor

    def __init__(self, threshold: float = 0.0, max_attack_types: int = 256, **metric_options: Any) -> None:
        super().__init__(**metric_options)
        self.threshold = threshold
        for name in ("errors", "totals"):
            self.add_state(name, torch.zeros(1 + max_attack_types, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, scores: Tensor, is_bona_fide: Tensor, attack_type: Tensor | None = None) -> None:
        """`attack_type` holds integer ids from 0, and is ignored where `is_bona_fide`."""
        scores, labels = scores.flatten(), is_bona_fide.flatten()
        ids = torch.zeros_like(labels) if attack_type is None else attack_type.flatten()
        if not len(scores) == len(labels) == len(ids) or ((labels != 0) & (labels != 1)).any():
            raise PadError("Give one score, one is_bona_fide (true or false) and one attack type per sample.")
        is_attack = labels == 0
        if (is_attack & ((ids < 0) | (ids.long() >= len(self.totals) - 1))).any():
            raise PadError(f"Attack type ids must be from 0 to {len(self.totals) - 2}, or raise max_attack_types.")
        kind, acquired = (1 + ids.long()) * is_attack, ~scores.isnan() & (not isnan(self.threshold))
        wrong = acquired & ((scores.double() >= self.threshold) == is_attack)
        self.errors.index_add_(0, kind, wrong.long())
        self.totals.index_add_(0, kind, acquired.long())

    def compute(self) -> Tensor:
        names = [str(index) for index in range(len(self.totals) - 1)]
        rates = error_rates(self.errors.numpy(force=True), self.totals.numpy(force=True), names)
        return torch.tensor(rates[self.rate], device=self.totals.device)


class APCER(ErrorRate):
    """The share of attacks accepted, for the worst attack type."""

    rate = "apcer"


class BPCER(ErrorRate):
    """The share of bona fide presentations rejected."""

    rate = "bpcer"


class NPCER(BPCER):
    """BPCER under its older name."""


class HTER(ErrorRate):
    """The mean of BPCER and the share of all attacks accepted."""

    rate = "hter"


class ACER(ErrorRate):
    """The mean of APCER and BPCER."""

    rate = "acer"

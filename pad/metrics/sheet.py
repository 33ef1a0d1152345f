"""Collecting one row of values for each sample, over all batches and ranks."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric


class ScoreSheet(Metric):
    """A table with a row for each sample, which is NaN until that sample is entered.

    A sample that is entered twice still counts once, so ranks may repeat samples to even out their batches. The size
    is fixed, so a rank with no samples takes part in the reduction like any other.

    Args:
        samples: the number of rows.
        columns: the number of values for each sample.
    """

    is_differentiable = False
    full_state_update = False
    sums: Tensor
    counts: Tensor

    def __init__(self, samples: int, columns: int = 1, **metric_options: Any) -> None:
        super().__init__(**metric_options)
        # Float64, so that the mean of a float32 value's repeats is that value.
        self.add_state("sums", torch.zeros(samples, columns, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("counts", torch.zeros(samples, 1, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, rows: Tensor, values: Tensor) -> None:
        """Enter (B, columns) values in the (B,) rows."""
        self.sums.index_copy_(0, rows, values.double())
        self.counts.index_fill_(0, rows, 1)

    def compute(self) -> Tensor:
        return self.sums / self.counts

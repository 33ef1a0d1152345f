"""Collecting the scores of a split from all batches and ranks, and the rates that a task logs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import MetricCollection

from pad.augment.draws import to_device
from pad.datamodules import Batch, CaptureDataModule
from pad.labels import OUTCOMES
from pad.metrics import ACER, APCER, BPCER, HTER, ScoreSheet
from pad.rates import Trials

LOGGED_RATES = ("eer", "auc", "acer", "apcer", "bpcer", "hter", "bona_fide_refused")


class SplitScores(NamedTuple):
    """Each array has an entry for every row of the manifest."""

    is_judged: np.ndarray
    trials: Trials  # whose scores are NaN where the model refused a sample or did not see it
    refusals: np.ndarray  # keys of REFUSALS, or empty
    losses: np.ndarray
    weights_digest: int | None = None  # of the weights that gave the scores, in a validation

    def covers(self, rows: np.ndarray) -> bool:
        return bool(self.is_judged[rows].all())

    def compute_mean_loss(self, *groups: np.ndarray) -> float:
        """The mean over the masks `groups` of the mean loss in each."""
        means = [self.losses[mask].mean() for group in groups if (mask := group & self.is_judged).any()]
        return float(np.mean(means)) if means else np.nan

    def rates(self, threshold: float) -> dict[str, Tensor]:
        # Every rank holds all scores by now, so the metrics must not add the ranks' counts up again.
        kinds = (ACER, APCER, BPCER, HTER)
        metrics = MetricCollection({kind.rate: kind(threshold, sync_on_compute=False) for kind in kinds})
        scores, kind = torch.from_numpy(self.trials.score), torch.from_numpy(self.trials.kind)
        metrics.update(scores, kind == 0, (kind - 1).clamp(min=0))
        bona_fide = self.is_judged & (self.trials.kind == 0)
        refused = np.mean(self.refusals[bona_fide] != "") if bona_fide.any() else np.nan
        others = {"eer": self.trials.curve.eer, "auc": self.trials.curve.auc, "bona_fide_refused": refused}
        return metrics.compute() | {name: torch.tensor(float(value)) for name, value in others.items()}


class ScoreAccumulator:
    """One pass over a split. The host does not wait for the device until `finish`."""

    def __init__(self, data: CaptureDataModule, device: torch.device) -> None:
        self.data = data
        self.sheet = ScoreSheet(len(data.manifest), columns=3, sync_on_compute=data.place[1] > 1).to(device)
        self.sheet.update(torch.zeros(0, dtype=torch.int64, device=device), torch.zeros(0, 3, device=device))

    def add(self, batch: Batch, scores: Tensor, outcomes: Tensor, losses: Tensor | None = None) -> None:
        values = torch.stack([scores, outcomes, torch.zeros_like(scores) if losses is None else losses], dim=1)
        self.sheet.update(to_device(batch.rows, scores.device, torch.int64), values)

    def finish(self) -> SplitScores:
        """Every rank must call it."""
        scores, outcomes, losses = self.sheet.compute().numpy(force=True).T
        is_judged, kinds = ~np.isnan(outcomes), self.data.kinds
        refusals = self.data.crops.records["refusal"].astype(str).astype(object)
        refusals[is_judged] = np.array(OUTCOMES)[outcomes[is_judged].astype(int)]
        types = [str(kind) for kind in range(kinds.max())]
        return SplitScores(
            is_judged, Trials(np.where(outcomes == 0, scores, np.nan), kinds, types, self.data.people), refusals, losses
        )

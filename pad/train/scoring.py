"""Score tables of a model on a data module's splits, clean or under noise."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, Self

import pandas as pd
from lightning import Trainer

from pad.augment import QUALITY_LOSSES
from pad.checkpoints.model import TrainedModel
from pad.datamodules import CaptureDataModule, Treatment
from pad.datamodules.captures import Subset
from pad.models.networks import is_foundation
from pad.runs.results import rates_at
from pad.runs.scores import score_table, trials_of
from pad.tasks import BaseTask, LinearProbeTask
from pad.tasks.scores import SplitScores
from pad.train.trainer import build_scoring_trainer, running
from pad.utils.console import progress


class Scoring:
    """One task on one data module, through `Trainer.predict`. Ranks share the work, so all must make each call."""

    def __init__(self, trainer: Trainer, task: BaseTask, data: CaptureDataModule) -> None:
        self.trainer, self.task, self.data = trainer, task, data
        trainer.limit_predict_batches = 1.0
        if bar := trainer.progress_bar_callback:
            bar.disable()

    @classmethod
    def from_model(cls, model: TrainedModel, data: CaptureDataModule, accelerator: str) -> Self:
        task_class = LinearProbeTask if is_foundation(model.scorer.network) else BaseTask
        return cls(build_scoring_trainer(accelerator), task_class.from_model(model), data)

    def table(self, block: str, treatment: Treatment | None = None, known: SplitScores | None = None) -> pd.DataFrame:
        """For a block of `get_subset`. `known` are scores of it, which are used unless a limit left samples out."""
        rows, default_treatment = self.data.get_subset(block)
        if not (known and known.covers(rows)):
            with running(self.trainer):
                known = self.task.predict_subset(self.trainer, self.data, Subset(rows, treatment or default_treatment))
        return table_of(known, self.data, self.data.get_split(block))


def table_of(scores: SplitScores, data: CaptureDataModule, split: str) -> pd.DataFrame:
    """With a row for each of the split's captures, even those in which no face was found."""
    rows, manifest = data.splits == split, data.manifest
    return score_table(manifest.cells[rows], manifest.names[rows], scores.trials.score[rows], scores.refusals[rows])


def robustness(scoring: Scoring, clean: pd.DataFrame, severities: Sequence[float]) -> dict[str, list[dict[str, Any]]]:
    """Test rates at the stored threshold: under each noise and severity, and apart from those each loss of quality."""
    data, threshold = scoring.data, scoring.task.threshold
    by_noise = [{"noise": "clean", "severity": 0.0} | rates_at(trials_of(clean), threshold)]

    def under(name: str, noise: Any, severity: float) -> tuple[pd.DataFrame, dict[str, Any]]:
        scores = scoring.table("test", Treatment("noise", (noise,), severity))
        return scores, {"noise": name, "severity": severity} | rates_at(trials_of(scores), threshold)

    noises = zip(data.modality.noises, data.test_noises, strict=True)
    for (name, noise), severity in progress(list(product(noises, severities)), "Noises"):
        by_noise.append(under(name, noise, severity)[1])
    by_loss, before = [], _accepted(clean, threshold, is_bona_fide=False)
    for loss in progress(QUALITY_LOSSES if "robust" in data.modality.policies else (), "Losses of quality"):
        scores, record = under(loss.name, loss, 1.0)
        attacks, lost = _accepted(scores, threshold, False), 1 - _accepted(scores, threshold, True)
        by_loss.append(record | {"attacks_accepted": attacks, "rise": attacks - before, "bona_fide_lost": lost})
    return {"robustness": by_noise, "quality": by_loss}


def _accepted(scores: pd.DataFrame, threshold: float, is_bona_fide: bool) -> float:
    """The share of one class, in which the refused count as rejected."""
    return float((scores["score"][scores["is_bonafide"] == is_bona_fide] >= threshold).mean())


def flat_rates(records: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {key: record[key] for key in ("noise", "severity", "acer", "bpcer", "apcer", "hter", "bona_fide_refused")}
        | {f"apcer/{kind}": rate for kind, rate in record["apcer_by_attack"].items()}
        for record in records
    ]

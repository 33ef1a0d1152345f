"""Score histograms and curves for W&B. They hold counts and rates, and nothing about a single sample."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from lightning import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger
from scipy.special import ndtri

from pad.rates import Trials
from pad.tracking.runs import report_wandb_errors

_BINS = 40
_POINTS = 200  # of a curve
_RATE_LIMITS = (0.0005, 0.9995)  # on a DET curve's axes, where 0 would be infinitely far


def histograms(trials: Mapping[str, Trials]) -> dict[str, Any]:
    """For each block, one of the bona fide scores and one of the attacks', over the same bins."""
    import wandb

    found = {}
    for block, own in trials.items():
        is_scored = np.isfinite(own.score)
        edges = np.histogram_bin_edges(own.score[is_scored], _BINS)
        for label, members in (("bona_fide", own.kind == 0), ("attack", own.kind > 0)):
            counts: Any = np.histogram(own.score[is_scored & members], edges)
            found[f"{block}/scores_{label}"] = wandb.Histogram(np_histogram=counts)
    return found


def curves(trials: Mapping[str, Trials]) -> dict[str, Any]:
    """A ROC and a DET chart, with a line for each block that has both classes."""
    import wandb

    roc, det = [], []
    for block, curve in ((block, own.curve) for block, own in trials.items() if own.curve.is_defined):
        points = np.unique(np.linspace(0, len(curve.apcer) - 1, _POINTS).round().astype(int))[::-1]
        rates = np.column_stack([curve.apcer[points], curve.bpcer[points]])
        roc += [[apcer, 1 - bpcer, block] for apcer, bpcer in rates.tolist()]
        det += [[*deviates, block] for deviates in ndtri(rates.clip(*_RATE_LIMITS)).tolist()]

    def chart(title: str, rows: list[list[Any]], x: str, y: str) -> Any:
        return wandb.plot.line(wandb.Table([x, y, "split"], rows), x, y, stroke="split", title=title)

    if not roc:
        return {}
    return {
        "roc": chart("ROC", roc, "pooled APCER", "1 - BPCER"),
        "det": chart("DET", det, "normal deviate of pooled APCER", "normal deviate of BPCER"),
    }


class WandbCharts(Callback):
    """Logs each class's scores after a validation, and ROC and DET curves too after a test, unless told not to."""

    def __init__(self, after_test: bool = True) -> None:
        self.after_test = after_test

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if not trainer.sanity_checking:
            _log(
                trainer, lambda: histograms({"val": task.split_scores["val"].trials}) | {"epoch": trainer.current_epoch}
            )

    def on_test_end(self, trainer: Trainer, task: Any) -> None:
        if self.after_test:
            trials = {split: scores.trials for split, scores in task.split_scores.items()}
            _log(trainer, lambda: histograms({"test": trials["test"]}) | curves(trials))


def _log(trainer: Trainer, charts: Callable[[], dict[str, Any]]) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(logger, WandbLogger) and getattr(logger, "run", True):  # ours has None if it is disabled
            with report_wandb_errors():
                logger.log_metrics(charts(), max(0, trainer.global_step - 1))

"""What a run gives to W&B and to the user's loggers."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import pandas as pd
from lightning import Trainer

from pad.callbacks.charts import curves, histograms
from pad.config import Config, settings_of
from pad.config.run import Run
from pad.runs.scores import trials_of
from pad.tracking.logger import PrivateWandbLogger
from pad.tracking.runs import log_table, report_wandb_errors
from pad.train.scoring import flat_rates
from pad.utils.components import is_component

_RATES = ("acer", "apcer", "bpcer", "apcer_pooled", "hter", "eer", "auc", "bona_fide_refused")


def start_logger(config: Config, run: Run) -> PrivateWandbLogger:
    columns = {key: _redact(value) for key, value in settings_of(config, result_only=True).items()}
    return PrivateWandbLogger(run.folder, **asdict(config.wandb), run_id=run.record["tracking_id"], config=columns)


def log_result(trainer: Trainer, result: dict[str, Any], scores: Mapping[str, pd.DataFrame], noise_rates: Any) -> None:
    blocks = {block: result[block] for block in ("val", "val_common", "test", "test_noisy") if result.get(block)}
    blocks |= {f"{block}/by_video": rates for block, rates in result.get("by_video", {}).items()}
    summary = {f"{block}/{name}": rates[name] for block, rates in blocks.items() for name in _RATES}
    trials = {block: trials_of(scores[block]) for block in scores if block != "val_common"}
    tests = {block: trials[block] for block in trials if block != "val"}
    for logger in trainer.loggers:
        if not isinstance(logger, PrivateWandbLogger):
            logger.log_metrics({key: summary[key] for key in summary if key.startswith("test")}, trainer.global_step)
            logger.finalize("success")
        elif logger.run:
            with report_wandb_errors():
                logger.run.log(histograms(tests) | curves(trials))
                logger.run.summary.update(summary | {"threshold": result["threshold"]})
            log_table(logger.run, "robustness", flat_rates(noise_rates or result.get("by_noise", ())))


def _redact(value: Any, is_argument: bool = False) -> Any:
    """A setting without the text among a component's arguments, which could name a file or a person."""
    if is_component(value):
        return {"class_path": value["class_path"], "init_args": _redact(value.get("init_args", {}), True)}
    if isinstance(value, dict):
        return {name: _redact(inner, is_argument) for name, inner in value.items()}
    if isinstance(value, list):
        return [_redact(inner, is_argument) for inner in value]
    return "(text)" if is_argument and isinstance(value, str) else value

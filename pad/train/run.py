"""The order of a run: check, prepare, fit, score, and write `result.json` last."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from lightning import Trainer
from lightning.pytorch.loggers import WandbLogger

from pad.callbacks import WandbCharts
from pad.config import Config
from pad.config.loading import with_absolute_paths
from pad.config.run import Run, code_of, data_digest, identify
from pad.data.checks.input_warnings import input_of, not_fed
from pad.data.splits.settings import SplitRules
from pad.datamodules import CaptureDataModule
from pad.ops.devices import device_count
from pad.runs.directory import sole_use
from pad.runs.results import assess
from pad.runs.scores import trials_of
from pad.tasks import BaseTask
from pad.tracking.logger import PrivateWandbLogger
from pad.tracking.runs import finish_on_exit, report_wandb_errors
from pad.train import metadata
from pad.train.build import build_data, build_task
from pad.train.fitting import adapt_trainer_settings, fit
from pad.train.scoring import Scoring, robustness
from pad.train.tracking import log_result, start_logger
from pad.train.trainer import build_loggers, build_trainer, is_first_rank, passes, running
from pad.utils.console import say

_VALIDATED_BY_FOLDS = (
    "There is no validation split. The validation scores are the training people's, each from a fold whose model had "
    "not learned from them."
)


class CrossValidation(NamedTuple):
    """What a model from everybody's data has in place of a validation and a test."""

    scores: pd.DataFrame  # of people whom each fold's model had not seen
    estimate: dict[str, Any]


def train(config: Config, validated: CrossValidation | None = None) -> Run:
    """Train, or continue, the run that `config` describes. A finished one is returned as it is."""
    started = time.perf_counter()
    if validated is None:
        config.require_splits()
    config = with_absolute_paths(config)
    config.trainer.devices = device_count(config.trainer.devices, config.trainer.accelerator)
    data = build_data(config)
    identity = identify(config, data_digest(data.captures, config.split))
    run = Run(config.run.dir or Path("runs", f"{data.modality.name}-{identity.id}").absolute())
    config.run.dir = str(run.folder)
    run.check_is_for(config, identity)
    if run.is_finished:
        return run

    # Whatever can fail does so before the slow work.
    task = _build_task_for(run, config, data)
    trainer_config = adapt_trainer_settings(config, task)
    build_trainer(trainer_config)
    build_loggers(config, only_check=True)
    data.setup()
    data.passes = passes(config, data)

    is_first = is_first_rank(config.trainer)
    with ExitStack() as stack:
        stack.callback(data.release)
        if is_first:
            stack.enter_context(sole_use(run.folder))
            run.check_is_for(config, identity)
            run.begin(config, identity, code_of(config))
            run.write_table("split", metadata.who_is_where(data))
            say(f"{'Resuming' if run.last.exists() else 'Training'} in {run.folder}: {metadata.split_summary(data)}.")
            unused_inputs = not_fed(data.manifest, data.crops.records, data.modality)
            say(" ".join([f"The network is fed {input_of(data.modality, data.crops.depth)}.", *unused_inputs]))
            if config.split.domain:
                say(metadata.domain_summary(data))
        trainer, wandb_run = _start_trainer(trainer_config, data, run, is_first, stack)
        environment = metadata.environment(trainer)
        if is_first:
            run.record_environment(environment)
        if wandb_run:
            with report_wandb_errors():
                wandb_run.config.update({"environment": environment}, allow_val_change=True)

        prepared = time.perf_counter()
        training = fit(trainer, task, data, run, config)
        fitted, scoring = time.perf_counter(), Scoring(trainer, task, data)
        scores = _score_splits(scoring, validated)
        result = assess(scores, config.eval.criterion)
        if validated:
            result["estimate"] = validated.estimate
        model = task.trained_model
        is_wanted = config.eval.robustness and not validated
        evaluation = robustness(scoring, scores["test"], config.eval.severities) if is_wanted else {}
        scored = time.perf_counter()
        if not is_first:
            return run

        model.save(run.model, dict(task.hparams))
        metadata.write_files(run, data, scores, Run(data.init_from) if data.init_from else None)
        result |= metadata.run_facts(model, data, scores.get("test_noisy"), config) | {"id": run.identity.id}
        result["notes"] += result["caveats"]
        if "val" not in data.splits:
            result["notes"].append(_VALIDATED_BY_FOLDS)
        if evaluation:
            run.write("evaluation", evaluation)
        log_result(trainer, result, scores, evaluation.get("robustness"))
        seconds = {"prepare": prepared - started, "fit": fitted - prepared, "score": scored - fitted}
        run.write("training", training | {"seconds": seconds | {"record": time.perf_counter() - scored}})
        finish(run, result)
    return Run(run.folder)


def check_parts(config: Config) -> None:
    """Build all that a run would, without its data, its weights and its GPUs, to show any mistake."""
    config = replace(config, trainer=replace(config.trainer, accelerator="cpu", devices=1, precision="32"))
    build_task(config, build_data(config).modality, loads_weights=False)
    build_trainer(config)
    build_loggers(config, only_check=True)


def _build_task_for(run: Run, config: Config, data: CaptureDataModule) -> BaseTask:
    """A run that resumes keeps the rules that it began with, in the task and in `data`."""
    if not run.has_work:
        return build_task(config, data.modality)
    rules = run.record["rules"]
    task = build_task(config, data.modality, loads_weights=rules["model"].get("has_refusals", True))
    task.model_fields, data.split_rules = rules["model"], SplitRules(**rules["split_rules"])
    data.cropping = data.cropping._replace(**rules["cropping"])
    data.tests_at_training_noise = rules["model"].get("tests_at_training_noise", False)
    return task


def _start_trainer(
    config: Config, data: CaptureDataModule, run: Run, is_first: bool, stack: ExitStack
) -> tuple[Trainer, Any]:
    """And its W&B run, if it has one. `stack` finishes the loggers' runs."""
    loggers, wandb_run = build_loggers(config), None
    for logger in loggers:
        if isinstance(logger, WandbLogger):  # or the next run in this process would go on with its W&B run
            stack.callback(lambda own=logger: own.experiment.finish())  # type: ignore[misc]
    if config.wandb.mode != "disabled":  # on every rank, since they must agree on whether there is a logger
        loggers.append(logger := start_logger(config, run) if is_first else PrivateWandbLogger(mode="disabled"))
        wandb_run = stack.enter_context(finish_on_exit(logger.run))
    trainer = build_trainer(config, data, loggers)
    trainer.callbacks.append(WandbCharts(after_test=False))  # type: ignore[attr-defined]
    return trainer, wandb_run


def _score_splits(scoring: Scoring, validated: CrossValidation | None) -> dict[str, pd.DataFrame]:
    """A fit with no validation scores takes its threshold from `validated`."""
    trainer, task, data = scoring.trainer, scoring.task, scoring.data
    if validated and "val" not in task.split_scores:
        task.to(trainer.strategy.root_device).fit_refusals()
        task.choose_threshold(trials_of(validated.scores))
        return {"val": validated.scores}
    scores = {"val": scoring.table("val", known=task.split_scores["val"])}
    is_common = data.treatment("val") == data.treatment("val_common")
    scores["val_common"] = scores["val"] if is_common else scoring.table("val_common")
    if validated:
        return scores
    with running(trainer):
        trainer.test(task, data, verbose=False)
    scores["test"] = scoring.table("test", known=task.split_scores.get("test"))
    return scores | {"test_noisy": scoring.table("test_noisy")}


def finish(run: Run, result: dict[str, Any]) -> None:
    if run.config.run.report:
        from pad.report.run import write_run_report  # matplotlib is slow to import

        run.result = result  # the page comes before the file that marks the run as finished
        write_run_report(run)
    run.write("result", result)

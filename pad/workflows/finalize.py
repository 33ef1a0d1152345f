"""The model to ship: one arm of a cross-validation, trained again on everybody."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import median_high
from typing import Any

import pandas as pd

from pad.config import Config
from pad.config.loading import read_overrides
from pad.config.run import Run, data_digest, identify
from pad.data.checks.validation import find_inverted_ranking, settle
from pad.errors import PadError, listing, suggestion
from pad.modalities.base import NOISY_SHARE
from pad.report.arms import Arm, best_arms, over_split_seeds, read_arms
from pad.report.diagnostics.findings import find_warnings, of_100
from pad.report.diagnostics.pooled_results import PooledResults
from pad.report.render.text_table import percent
from pad.runs.scores import trials_of
from pad.train import train
from pad.train.run import CrossValidation
from pad.utils.components import SNAPSHOT
from pad.workflows.evaluate.inputs import config_for
from pad.workflows.sweep.plan import open_captures


def finalize(folder: Path, output: Path, overrides: Iterable[str], name: str | None, trust_code: bool) -> Run:
    """Train, continue or return it. `overrides` may set only what changes no result, such as where the data lies."""
    arm, arms = _chosen_arm(folder, name)
    fold = next(iter(arm.runs.values()))
    if not (fold.config.split.folds or fold.config.split.domain):
        raise PadError(f"{folder} tested one split, which is no cross-validation. Run the sweep with sweep.folds=5.")
    if fold.config.has_components and not trust_code:
        raise PadError(
            f"{folder} names components, and training with them runs their code. If you trust where the sweep comes "
            "from, add --trust-code (in Python, trust_code=True)."
        )
    config = _config_of(arm, fold, read_overrides(overrides), output)
    scores, estimate = _held_out_scores(arm, config), _estimate(arm, len(arms))
    validation_auc = float(pd.Series([run.result["val"]["auc"] for run in arm.runs.values()], dtype=float).mean())
    doubts = [
        *find_inverted_ranking(folder, validation_auc),
        *find_inverted_ranking(folder, trials_of(scores).curve.auc, "held-out samples of the folds"),
    ]
    estimate["warnings"] += settle(doubts[:1], config.data.allow)
    digest = data_digest(open_captures(config), fold.config.split)
    if (digest, identify(config, digest).start) != (fold.identity.data, fold.identity.start):
        raise PadError(
            f"{config.data.manifest}, its images or the starting weights have changed since {folder} was run, so its "
            "rates would not be this model's. Restore them, or run the sweep again in another run.dir."
        )
    return train(config, CrossValidation(scores, estimate))


def _chosen_arm(folder: Path, name: str | None) -> tuple[Arm, list[Arm]]:
    """And all of the sweep's arms."""
    if not (folder / "sweep.json").exists():
        raise PadError(
            f"{folder} is not a sweep's folder: it has no sweep.json. Give the folder that `pad sweep` names."
        )
    plan, planned = read_arms(folder)
    arms = over_split_seeds(plan["axes"], planned)[1]
    names = [arm.name for arm in arms]
    if name is not None and name not in names:
        raise PadError(
            f"{folder} has no arm '{name}'.{suggestion(name, names)} Choose from {listing(names, 20, '; ')}."
        )
    candidates = arms if name is None else [arms[names.index(name)]]
    for arm in candidates:
        if len(arm.runs) < arm.planned:
            raise PadError(
                f"Only {len(arm.runs)} of the {arm.planned} runs of '{arm.name}' have finished. Run the `pad sweep` "
                "command again."
            )
    if len(candidates) > 1 and len(candidates := best_arms(arms)) != 1:
        raise PadError(f"Validation singles out no arm of {folder}. Give --arm, from {listing(names, 20, '; ')}.")
    return candidates[0], arms


def _config_of(arm: Arm, fold: Run, changes: dict[str, Any], output: Path) -> Config:
    config, stored = config_for(fold, changes, ()), fold.config
    # The data is the sweep's own, wherever it lies now.
    config.data = replace(
        stored.data, **{key[5:]: getattr(config.data, key[5:]) for key in changes if key[:5] == "data."}
    )
    config.split = replace(config.split, val=0.0, test=0.0, folds=None, fold=0, domain=None)
    config.wandb.group = config.wandb.name = None
    config.run.dir, config.run.report = str(output), config.run.report or "run.report" not in changes
    if config.has_components:  # as they were in the sweep
        config.run.code_dirs = [str(fold.folder / SNAPSHOT), *(config.run.code_dirs or ())]
    callbacks = config.trainer.callbacks or []
    kept = [own for own in callbacks if not str(own.get("init_args", {}).get("monitor")).startswith("val")]
    if kept != callbacks:  # there is no validation to watch, so train as long as the folds did
        config.trainer.callbacks = kept or None
        epochs = median_high(len(run.read("training")["history"]) for run in arm.runs.values())
        config.trainer.max_epochs = epochs or config.trainer.max_epochs
    return config


def _held_out_scores(arm: Arm, config: Config) -> pd.DataFrame:
    """Each fold's scores of the people whom it had not seen, with the share of noise that validation has."""
    share = NOISY_SHARE.get(config.augment.policy, 0.0)
    blocks = [block for block, is_used in (("test", share < 1), ("test_noisy", share > 0)) if is_used]
    return pd.concat([run.scores(block) for run in arm.runs.values() for block in blocks], ignore_index=True)


def _estimate(arm: Arm, arm_count: int) -> dict[str, Any]:
    outcome, pooled = arm.outcomes["test"], arm.pooled["test"]
    summary = (
        f"This model has learned from everybody, so it has no test of its own. In the {len(arm.runs)} runs of the "
        f"cross-validation, models trained in the same way turned away {of_100(outcome.turned_away.value)} of 100 real "
        f"faces and let through {of_100(outcome.let_through.value)} of 100 attacks. Their pooled HTER, of samples that "
        f"had a score, was {percent(pooled['hter'], (pooled['intervals'] or {}).get('hter'))}%. Expect the same "
        "for new people recorded in the same way."
    )
    if arm_count > 1:
        summary += f" The arm '{arm.name}' was chosen among {arm_count}, which makes this somewhat optimistic."
    runs = [run.identity.id for run in arm.runs.values()]
    warnings = list(map(str, find_warnings(PooledResults(arm.runs.values()))))
    return {"summary": summary, "warnings": warnings, "arm": arm.name, "runs": runs} | arm.pooled

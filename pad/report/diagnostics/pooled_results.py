"""What the test samples of one run, or of the folds of one arm, can tell. Decisions are pooled, never raw scores."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pad.config.run import Run
from pad.rates import MIN_PARTICIPANTS, choose_threshold, intervals
from pad.report.render.tables import unit_of
from pad.report.render.text_table import percent
from pad.runs.results import compare, decisions, rates_at
from pad.runs.scores import trials_of


class Rate(NamedTuple):
    value: float  # NaN over no samples
    interval: list[float] | None

    def __str__(self) -> str:
        return percent(self.value, self.interval)


class OperationalRates(NamedTuple):
    """What users meet at the door, where a refusal is a rejection."""

    turned_away: Rate
    let_through: Rate
    hter: Rate


def outcome_of(decided: pd.DataFrame) -> OperationalRates:
    trials = trials_of(_reject_refusals(decided))
    rates, limits = rates_at(trials, 0), intervals(trials, 0) or {}
    return OperationalRates(*(Rate(rates[name], limits.get(name)) for name in ("bpcer", "apcer_pooled", "hter")))


def _reject_refusals(decided: pd.DataFrame) -> pd.DataFrame:
    """`decisions` as users meet them: a refused real face is an error, and a refused attack has been stopped."""
    # Only pooled rates are needed, and an interval for each attack type would take most of the time.
    return decided.assign(score=decided["score"].fillna(-1), attack_type=np.where(decided["is_bonafide"], "", "attack"))


class PooledResults:
    """Every table has a row for each test sample of each run, in one order."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self.runs = list(runs)
        self.scores = [run.scores("test") for run in self.runs]
        self.unit = unit_of(self.runs[0].result)
        self.clean = self.decide(self.scores)
        self.people = int(self.clean["claimed_id"].nunique())
        self.has_few_people = self.people < MIN_PARTICIPANTS

    def decide(self, scores: Iterable[pd.DataFrame], thresholds: Iterable[float] | None = None) -> pd.DataFrame:
        """The pooled decisions on a score table for each run, by default at the runs' own thresholds."""
        pairs = zip(scores, thresholds or [run.result["threshold"] for run in self.runs], strict=True)
        return pd.concat([decisions(*pair) for pair in pairs], ignore_index=True)

    def for_warnings(self, decided: pd.DataFrame) -> pd.DataFrame:
        """With too few people for an interval, samples stand in for them, and the verdict calls the result a hint."""
        return decided.assign(claimed_id=decided["test_label"]) if self.has_few_people else decided

    def find_hter_rise(self, before: pd.DataFrame, after: pd.DataFrame) -> float:
        """The paired rise between two tables of decisions, or 0 unless its interval rules out chance."""
        change = compare(*(_reject_refusals(self.for_warnings(decided)) for decided in (before, after)))["hter"]
        return change["difference"] if change["interval"] and change["interval"][0] > 0 else 0.0

    @cached_property
    def outcome(self) -> OperationalRates:
        return outcome_of(self.clean)

    @cached_property
    def noisy(self) -> pd.DataFrame:
        return self.decide(run.scores("test_noisy") for run in self.runs)

    @cached_property
    def with_hindsight(self) -> pd.DataFrame:
        """The decisions at each test split's own equal error rate. They explain errors, and are no result."""
        best = np.array([choose_threshold(trials_of(own)) for own in self.scores])
        stored = [run.result["threshold"] for run in self.runs]
        return self.decide(self.scores, np.where(np.isnan(best), stored, best).tolist())

    @cached_property
    def audits(self) -> list[pd.DataFrame]:
        """Each run's `audit.csv`, or none unless all have one, since a part would not match the other tables."""
        if not all((run.folder / "audit.csv").exists() for run in self.runs):
            return []
        return [run.table("audit").drop(columns="test_label").replace("", np.nan).astype(float) for run in self.runs]

    def has_audited(self, column: str) -> bool:
        return bool(self.audits) and all(column in own for own in self.audits)

    @cached_property
    def quality(self) -> list[Mapping[str, Any]]:
        """The changes of quality that `pad evaluate` tried on all of the runs, as the mean over those."""
        tables = [pd.DataFrame(run.read_if_there("evaluation").get("quality") or []) for run in self.runs]
        if any(table.empty for table in tables):
            return []
        rows = pd.concat(tables).set_index(["noise", "severity"])[["attacks_accepted", "rise", "bona_fide_lost"]]
        changes = rows.astype(float).groupby(level=[0, 1], sort=False)
        return list(changes.mean()[changes.size() == len(tables)].reset_index().to_dict("records"))

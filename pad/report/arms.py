"""A sweep's results, gathered by arm from its runs' files."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pad.config.run import Run
from pad.report.diagnostics.pooled_results import OperationalRates, outcome_of
from pad.report.render.tables import TESTS
from pad.runs.results import block_of, compare, decisions, same_samples
from pad.runs.scores import has_videos, per_video, trials_of
from pad.utils.files import read_json

_SPLIT_SEED = "split.seed"


@dataclass
class Arm:
    name: str
    place: list[str]  # its value on each of the sweep's axes
    planned: int = 0
    runs: dict[tuple[Any, ...], Run] = field(default_factory=dict)  # the finished ones, by fold and seed
    repeats: dict[str, "Arm"] = field(default_factory=dict)  # the planned arms that it pools, by split.seed

    def values(self, block: str, rate: str) -> np.ndarray:
        """One for each run in which the rate is defined."""
        values = np.array([run.result[block][rate] for run in self.runs.values()], float)
        return values[~np.isnan(values)]

    def mean_and_deviation(self, block: str, rate: str) -> tuple[float, float]:
        values = self.values(block, rate)
        return float(values.mean()) if len(values) else np.nan, float(values.std(ddof=1)) if len(values) > 1 else np.nan

    @cached_property
    def decisions(self) -> dict[str, pd.DataFrame]:
        """What each run decided at its own threshold, pooled over folds and seeds."""
        return {
            block: pd.concat(decisions(run.scores(block), run.result["threshold"]) for run in self.runs.values())
            for block in (*TESTS, "val_common")
        }

    @cached_property
    def pooled(self) -> dict[str, dict[str, Any]]:
        return {block: block_of(trials_of(self.decisions[block]), 0) for block in TESTS}

    @cached_property
    def outcomes(self) -> dict[str, OperationalRates]:
        """The pooled rates with refusals counted."""
        return {block: outcome_of(self.decisions[block]) for block in TESTS}

    @cached_property
    def pooled_by_video(self) -> dict[str, dict[str, Any]]:
        """The same from each video's score. It is empty for data with no videos."""
        pooled = {}
        for block in TESTS if any("by_video" in run.result for run in self.runs.values()) else ():
            tables = [(run.scores(block), run.result["threshold"]) for run in self.runs.values()]
            if videos := [
                decisions(per_video(scores), threshold) for scores, threshold in tables if has_videos(scores)
            ]:
                pooled[block] = block_of(trials_of(pd.concat(videos)), 0)
        return pooled

    def by_domain(self, rate: str, of_videos: bool = False) -> dict[str, float]:
        """A rate of the clean test for each held-out domain, as the mean over seeds. Undefined is NaN."""
        values = defaultdict(list)
        for run in self.runs.values():
            if "domain" in run.result:
                blocks = run.result.get("by_video", {}) if of_videos else run.result
                values[run.result["domain"]].append(blocks.get("test", {}).get(rate))
        return {domain: float(np.array(own, float).mean()) for domain, own in values.items()}

    def shares(self, block: str, other: "Arm") -> bool:
        return (
            bool(self.runs)
            and self.runs.keys() == other.runs.keys()
            and same_samples(self.decisions[block], other.decisions[block])
        )

    def change_from(self, baseline: "Arm", block: str) -> dict[str, Any] | None:
        """None unless both were tested on the same samples."""
        return compare(baseline.decisions[block], self.decisions[block]) if self.shares(block, baseline) else None


def read_arms(folder: Path) -> tuple[dict[str, Any], list[Arm]]:
    plan = read_json(folder / "sweep.json")
    arms: dict[str, Arm] = {}
    for entry in plan["runs"]:
        arm = arms.setdefault(entry["arm"], Arm(entry["arm"], entry["place"]))
        arm.planned += 1
        if (run := Run(folder / entry["id"])).is_finished:
            arm.runs[entry["fold"], entry["seed"]] = run
    return plan, list(arms.values())


def over_split_seeds(axes: list[str], planned: list[Arm]) -> tuple[list[str], list[Arm]]:
    """The axes and arms with a grid on `split.seed` taken as repeats, since another split is not another method."""
    if _SPLIT_SEED not in axes:
        return axes, planned
    index, arms = axes.index(_SPLIT_SEED), dict[str, Arm]()
    for part in planned:
        seed, place = part.place[index], part.place[:index] + part.place[index + 1 :]
        name = ", ".join(place) or "base"
        arm = arms.setdefault(name, Arm(name, place))
        arm.planned += part.planned
        arm.runs |= {(*key, seed): run for key, run in part.runs.items()}
        arm.repeats[seed] = part
    return [axis for axis in axes if axis != _SPLIT_SEED] or ["arm"], list(arms.values())


def best_arms(arms: list[Arm]) -> list[Arm]:
    """Those of least mean ACER on the common validation set, if all arms have one in common."""
    if len(arms) < 2 or not all(len(arm.runs) == arm.planned and arm.shares("val_common", arms[0]) for arm in arms):
        return []
    means = [arm.mean_and_deviation("val_common", "acer")[0] for arm in arms]
    return [arm for arm, mean in zip(arms, means, strict=True) if mean == min(means)]

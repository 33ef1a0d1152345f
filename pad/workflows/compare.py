"""Comparing two finished runs on the same test samples."""

from pathlib import Path
from typing import Any

from pad.config.run import Run
from pad.errors import PadError
from pad.rates import MIN_PARTICIPANTS
from pad.report.render.tables import TESTS, comparison_table
from pad.report.render.text_table import TextTable
from pad.runs.results import compare, decisions, same_samples


def compare_runs(first: Run, second: Run) -> dict[str, Any]:
    for run in (first, second):
        if not run.result["test"]:
            raise PadError(f"{run.folder} has no test split, so there is nothing to pair. Compare runs that have one.")
    comparison: dict[str, Any] = {"notes": []}
    for block in TESTS:
        before, after = (decisions(run.scores(block), run.result["threshold"]) for run in (first, second))
        if not same_samples(before, after):
            raise PadError(
                f"{first.folder} and {second.folder} were tested on different samples, so they cannot be paired. "
                "Train both on one manifest with the same split.* settings."
            )
        changes = compare(before, after)
        comparison[block] = {
            name: {"first": first.result[block][name], "second": second.result[block][name]} | change
            for name, change in changes.items()
        }
    if comparison["test"]["acer"]["interval"] is None:
        comparison["notes"].append(
            f"No intervals: they need {MIN_PARTICIPANTS} test participants. Compare arms of a sweep over folds."
        )
    return comparison


def compare_directories(first: Path, second: Path) -> tuple[dict[str, Any], list[TextTable]]:
    comparison = compare_runs(Run.finished(first), Run.finished(second))
    return comparison, [comparison_table(comparison)]

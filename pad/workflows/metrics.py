"""Error rates from any system's score files."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from pad.report.render.tables import result_tables
from pad.report.render.text_table import TextTable
from pad.runs.results import assess_files
from pad.runs.scores import read_scores


def assess_score_files(
    val: Path, test: Path | None, criterion: str, flip: bool, by_video: bool, allow: Collection[str]
) -> tuple[dict[str, Any], list[TextTable]]:
    """The threshold comes from `val`. `flip` negates the scores, and `allow` names the checks to waive."""
    scores = {name: read_scores(path) for name, path in (("val", val), ("test", test)) if path}
    if flip:
        scores = {name: table.assign(score=-table["score"]) for name, table in scores.items()}
    result = assess_files(scores, criterion, by_video, allow, f"{val} and {test}")
    return result, result_tables(result)

"""The plain sentences at the top of a report."""

from collections.abc import Iterator
from math import ceil, floor

import pandas as pd

from pad.config.run import Run
from pad.rates import MIN_PARTICIPANTS
from pad.report.diagnostics.findings import find_warnings, of_100, quality_finding
from pad.report.diagnostics.pooled_results import PooledResults
from pad.report.render.elements import Verdict
from pad.report.render.text_table import is_defined
from pad.runs.notes import Note

_MAIN_WARNINGS = 2


def run_verdict(run: Run) -> Verdict:
    """A recalibrated or a final model brings its own words, and a final one the warnings of its cross-validation."""
    summaries = [own["summary"] for key in ("calibration", "estimate") if (own := run.result.get(key))]
    if run.result["test"]:
        verdict = verdict_of(PooledResults([run]))
        return verdict._replace(paragraphs=[*verdict.paragraphs, *summaries])
    paragraphs = summaries or ["This run has no test split, so it cannot tell how new people fare."]
    return Verdict(paragraphs, list(map(Note.from_stored, (run.result.get("estimate") or {}).get("warnings", ()))))


def verdict_of(evidence: PooledResults) -> Verdict:
    found, certainty = find_warnings(evidence), _certainty(evidence)
    if evidence.has_few_people and found:
        certainty += " With so few, take each warning as a hint."
    warnings = [*found[:_MAIN_WARNINGS], *quality_finding(evidence)]
    if evidence.audits and not (warnings or evidence.has_few_people):
        certainty += " None of this report's checks found a cause of errors that stands out from chance."
    return Verdict([" ".join(_rates(evidence)), certainty], warnings, found[_MAIN_WARNINGS:])


def _rates(evidence: PooledResults) -> Iterator[str]:
    decided, outcome = evidence.clean, evidence.outcome
    real, attacks = decided[decided["is_bonafide"]], decided[~decided["is_bonafide"]]
    if len(real):
        counts = _counts(int((real["score"] != 1).sum()), real, "including {} that got no score")
        yield f"Of 100 real faces, the model turns away {of_100(outcome.turned_away.value)} ({counts})."
    else:
        yield "The test has no real faces, so it cannot tell how many are turned away."
    if len(attacks):
        counts = _counts(int((attacks["score"] == 1).sum()), attacks, "counting {} that got no score as stopped")
        yield f"Of 100 attacks, it lets through {of_100(outcome.let_through.value)} ({counts})."
        by_type = (attacks["score"] == 1).groupby(attacks["attack_type"]).mean()
        if of_100(by_type.max()) != of_100(outcome.let_through.value):
            yield f"For the worst type of attack, {by_type.idxmax()}, it is {of_100(by_type.max())} of 100."
    else:
        yield "The test has no attacks, so it cannot tell how many get through."
    if any("by_video" in run.result for run in evidence.runs):
        yield "These figures count single frames, not whole videos."
    if len(evidence.runs) > 1:
        is_repeated = decided.duplicated(["claimed_id", "test_label"]).any()
        repeats = ", and count a sample once for each run that tested it" if is_repeated else ""
        yield f"The figures pool the decisions of {len(evidence.runs)} runs{repeats}."


def _counts(errors: int, decided: pd.DataFrame, if_refused: str) -> str:
    refused = int(decided["score"].isna().sum())
    return f"{errors:,} of {len(decided):,} in the test" + (f", {if_refused.format(f'{refused:,}')}" if refused else "")


def _certainty(evidence: PooledResults) -> str:
    if evidence.has_few_people:
        unit = evidence.unit.removesuffix("s") if evidence.people == 1 else evidence.unit
        return (
            f"The test has only {evidence.people} {unit}, which is too few to say how sure this is: an interval needs "
            f"{MIN_PARTICIPANTS}. A sweep over folds tests everybody."
        )
    outcome = evidence.outcome
    ranges = [
        f"{floor(100 * rate.interval[0])} to {ceil(100 * rate.interval[1])} of 100 {what}"
        for what, rate in (
            ("real faces turned away", outcome.turned_away),
            ("attacks let through", outcome.let_through),
        )
        if rate.interval and is_defined(rate.value)
    ]
    return (
        f"For other {evidence.unit} recorded in the same way, expect {' and '.join(ranges)}. That is with 95% "
        f"confidence, from the {evidence.people:,} {evidence.unit} in the test."
    )

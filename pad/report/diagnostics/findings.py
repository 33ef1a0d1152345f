"""The warnings that a test supports. Each needs an effect that is large, and an interval that rules out chance."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pad.report.diagnostics.pooled_results import OperationalRates, PooledResults, outcome_of
from pad.report.render.text_table import TextTable, is_defined, percent
from pad.runs.notes import Note
from pad.runs.scores import trials_of

_NOTABLE = 0.05  # a smaller difference between two rates is not worth a warning
_CONCENTRATED = 0.1
_TELLING_AUC = 0.75
_CHANCE = 0.5
_SHORTCUTS = {"brightness_score": "brightness alone", "border_score": "the crop's border alone"}


class ClassifierResult(NamedTuple):
    name: str
    decided: pd.DataFrame
    outcome: OperationalRates
    auc: float  # the mean over runs, since their scores have different scales


def contenders(evidence: PooledResults) -> list[ClassifierResult]:
    """The model and then each shortcut, on the samples that the model scored. Empty for runs with no audit."""
    is_scored = evidence.clean["score"].notna()

    def contender(name: str, scores: Sequence[pd.DataFrame], thresholds: list[float] | None) -> ClassifierResult:
        decided = evidence.decide(scores, thresholds)[is_scored]
        aucs = [auc for own in scores if is_defined(auc := trials_of(own).curve.auc)]
        return ClassifierResult(name, decided, outcome_of(decided), float(np.mean(aucs)) if aucs else np.nan)

    found = []
    for column, name in _SHORTCUTS.items():
        if evidence.has_audited(column) and is_scored.any():
            pairs = zip(evidence.scores, evidence.audits, strict=True)
            scores = [own.assign(score=np.where(own["score"].isna(), np.nan, audit[column])) for own, audit in pairs]
            found.append(contender(name, scores, [0.0] * len(scores)))
    return [contender("the model", evidence.scores, None), *found] if found else []


def shortcut_tables(evidence: PooledResults) -> list[TextTable]:
    rows = [[own.name, *map(str, own.outcome), percent(own.auc)] for own in contenders(evidence)]
    note = (
        "Each shortcut is a simple classifier that was fitted and given its threshold without the test split. All rows "
        "count the samples that the model scored. Guessing gives an HTER and an AUC of 50%."
    )
    note += " The AUC is the mean over runs." if len(evidence.runs) > 1 else ""
    header = ["judged by", "BPCER", "APCER (pooled)", "HTER", "AUC"]
    return [TextTable("Shortcuts (%)", header, rows, note)] if rows else []


class Measure(NamedTuple):
    title: str
    meaning: str
    lowest: str  # what the faces of the first group are called
    highest: str


MEASURES = {
    "brightness": Measure(
        "brightness",
        "Brightness is the crop's mean level, in the camera's own units. In a thermal image it is warmth.",
        "darkest",
        "brightest",
    ),
    "sharpness": Measure(
        "sharpness",
        "Sharpness is the fine detail in the crop's middle, in percent of the contrast there. Grain raises it too.",
        "most blurred",
        "sharpest",
    ),
    "face_size": Measure(
        "face size", "Face size is the crop's shorter side in pixels, before it was resized.", "smallest", "largest"
    ),
}


class Group(NamedTuple):
    span: str  # its lowest and highest value
    member: np.ndarray  # for each test sample


def thirds(values: np.ndarray) -> list[Group]:
    """Up to three groups of about equal size, in rising order. Equal values stay together, and NaN is in none."""
    ranks = pd.Series(values).rank().to_numpy()
    places = np.floor(3 * (ranks - 0.5) / max(1, np.isfinite(ranks).sum()))
    members = [places == place for place in range(3) if (places == place).any()]
    return [Group(_span(values[member]), member) for member in members]


def _span(values: np.ndarray) -> str:
    ends = (f"{end:,.0f}" if abs(end) >= 100 else f"{end:.3g}" for end in (values.min(), values.max()))
    return " to ".join(dict.fromkeys(ends))


def groups_by(evidence: PooledResults, column: str) -> list[Group]:
    if not evidence.has_audited(column):
        return []
    return thirds(np.concatenate([own[column] for own in evidence.audits]))


def condition_tables(evidence: PooledResults) -> list[TextTable]:
    grids = []
    for column, measure in MEASURES.items():
        if not (groups := groups_by(evidence, column)):
            continue
        if (unmeasured := ~np.any([group.member for group in groups], axis=0)).any():
            groups.append(Group("no face to crop", unmeasured))
        rows = []
        for span, member in groups:
            own = evidence.clean[member]
            outcome, real = outcome_of(own), int(own["is_bonafide"].sum())
            rows.append([span, f"{real:,}", str(outcome.turned_away), f"{len(own) - real:,}", str(outcome.let_through)])
        header = [measure.title, "real faces", "turned away (%)", "attacks", "let through (%)"]
        grids.append(TextTable(f"By measured {measure.title}", header, rows, measure.meaning))
    return grids


def find_warnings(evidence: PooledResults) -> list[Note]:
    """The gravest comes first."""
    warnings = [*_shortcuts(evidence), *_threshold(evidence), *_chance(evidence)]
    if evidence.has_few_people:  # among so few, one odd person would pass for a weak spot or a lesser shortcut
        return [warning for warning in (*warnings, *_noise(evidence)) if warning.topic != "lesser_shortcut"]
    warnings += [*_conditions(evidence), *_noise(evidence)]
    return sorted(warnings, key=lambda warning: warning.topic == "lesser_shortcut")


def of_100(rate: float) -> str:
    """Rounding must not make a few into none, or most into all."""
    if 0 < rate < 0.01:
        return "fewer than 1"
    return "more than 99" if 0.99 < rate < 1 else f"{100 * rate:.0f}"


def _shortcuts(evidence: PooledResults) -> list[Note]:
    """At most one warning, on the best shortcut."""
    if not (found := contenders(evidence)):
        return []
    model, *shortcuts = found
    for own in sorted(shortcuts, key=lambda own: -own.auc):
        limits = outcome_of(evidence.for_warnings(own.decided)).hter.interval
        if not (limits and limits[1] < _CHANCE):
            continue
        hter, model_hter = own.outcome.hter.value, model.outcome.hter.value
        figures = (
            f"{own.name} misjudges {of_100(hter)} of 100 samples and the model {of_100(model_hter)}, as the mean over "
            "the two classes"
        )
        if hter <= model_hter + _NOTABLE and own.auc >= model.auc - _NOTABLE:
            how = "better than" if hter < model_hter - _NOTABLE and own.auc > model.auc else "about as well as"
            detail = (
                "So this test cannot show that the model has learned more than that. Record both classes in the same "
                "places and conditions."
            )
            return [Note("shortcut", f"A shortcut does {how} the model: {figures}.", detail)]
        if own.auc >= _TELLING_AUC:
            return [Note("lesser_shortcut", f"The data holds a shortcut that the model may lean on: {figures}.")]
    return []


def _threshold(evidence: PooledResults) -> Iterator[Note]:
    if any(run.result.get("criterion", "").lower().startswith(("apcer", "bpcer")) for run in evidence.runs):
        return  # the user asked for unequal errors
    now, best = evidence.outcome.hter.value, outcome_of(evidence.with_hindsight).hter.value
    if evidence.find_hter_rise(evidence.with_hindsight, evidence.clean) >= max(_NOTABLE, now / 2):
        yield Note(
            "threshold",
            "The threshold is more at fault than the ranking of the scores.",
            f"One chosen with hindsight on {'each' if len(evidence.runs) > 1 else 'the'} test split would cut the mean "
            f"of the two error rates from {percent(now)}% to {percent(best)}%. Hindsight flatters that figure, but "
            "more validation people may help.",
        )


def _chance(evidence: PooledResults) -> Iterator[Note]:
    hter = outcome_of(evidence.for_warnings(evidence.clean)).hter
    if hter.interval and hter.interval[1] >= _CHANCE and hter.value >= _CHANCE / 2:
        detail = f"The mean of the two error rates is {percent(hter.value)}%, and guessing gives 50%."
        yield Note("chance", "This test cannot tell the model's decisions from guessing.", detail)


def _conditions(evidence: PooledResults) -> Iterator[Note]:
    """The largest gap between an outer third and the rest. With twelve to choose from, intervals must not overlap."""
    decided, gaps = evidence.clean, []
    for column, measure in MEASURES.items():
        if len(groups := groups_by(evidence, column)) < 2:
            continue
        is_measured = np.any([group.member for group in groups], axis=0)
        for word, (span, member) in ((measure.lowest, groups[0]), (measure.highest, groups[-1])):
            inside, outside = outcome_of(decided[member]), outcome_of(decided[is_measured & ~member])
            for what, own, rest in (
                ("real faces are turned away", inside.turned_away, outside.turned_away),
                ("attacks get through", inside.let_through, outside.let_through),
            ):
                if own.interval and rest.interval and own.interval[0] > rest.interval[1]:
                    headline = f"Errors concentrate in the {word} crops ({measure.title} {span})."
                    detail = f"There {of_100(own.value)} of 100 {what}, against {of_100(rest.value)} among the others."
                    gaps.append((own.value - rest.value, Note("conditions", headline, detail)))
    if gaps and max(gaps)[0] >= _CONCENTRATED:
        yield max(gaps)[1]


def _noise(evidence: PooledResults) -> Iterator[Note]:
    if evidence.find_hter_rise(evidence.clean, evidence.noisy) >= _NOTABLE:
        noisy = outcome_of(evidence.noisy)
        detail = (
            f"On the noisy test, {of_100(noisy.turned_away.value)} of 100 real faces are turned away and "
            f"{of_100(noisy.let_through.value)} of 100 attacks get through."
        )
        yield Note("noise", "Noise makes it clearly worse.", detail)


def quality_finding(evidence: PooledResults) -> Iterator[Note]:
    if rows := [row for row in evidence.quality if is_defined(row["rise"]) and round(row["rise"], 9) > _NOTABLE]:
        worst = max(rows, key=lambda row: row["rise"])
        detail = (
            f"With the change '{worst['noise']}' at severity {worst['severity']:g}, {of_100(worst['attacks_accepted'])}"
            f" of 100 attacks get through, which is {percent(worst['rise'])} points more than without it."
        )
        yield Note("quality", "A worse picture helps an attacker.", detail)

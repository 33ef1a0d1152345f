"""A sweep's tables and plot, as HTML, Markdown, LaTeX and CSV."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from pad.errors import PadError
from pad.labels import ATTACK, BONA_FIDE
from pad.rates import MIN_PARTICIPANTS
from pad.report.arms import Arm, best_arms, over_split_seeds, read_arms
from pad.report.diagnostics.pooled_results import PooledResults
from pad.report.diagnostics.sections import probabilities, reliability_of, why_it_fails
from pad.report.diagnostics.verdict import verdict_of
from pad.report.render import figures
from pad.report.render.elements import Section
from pad.report.render.page import Page
from pad.report.render.tables import RATE_NAMES, TESTS, difference, format_refused_shares, quality_tables, rate, unit_of
from pad.report.render.text_table import UNDEFINED, TextTable, is_defined, number, percent, render
from pad.utils.files import FORMAT, to_json, write_whole

_CONDITIONS = {"test": "clean", "test_noisy": "noisy"}
_DOMAIN_RATES = {"hter": "HTER", "auc": "AUC", "bona_fide_refused": "bona fide refused"}


class SweepDiagnosis:
    """It leads with one arm, and no test result has a say in which."""

    def __init__(self, finished: list[Arm], best: list[Arm], baseline: Arm) -> None:
        if best:
            self.arm, why = best[0], "which did best on the common validation set"
        elif baseline.runs:
            self.arm, why = baseline, "which is the baseline"
        else:
            self.arm, why = finished[0], "which is the first with a finished run"
        self.others = [arm for arm in finished if arm is not self.arm]
        self.evidence = PooledResults(self.arm.runs.values())
        self.verdict = verdict_of(self.evidence)
        if self.others:
            opening = f"This verdict is on the arm '{self.arm.name}', {why}. The other arms have theirs further down."
            self.verdict = self.verdict._replace(paragraphs=[opening, *self.verdict.paragraphs])

    def sections(self, gallery: bool, trust_code: bool) -> list[Section]:
        sections = [why_it_fails(self.evidence, self.verdict.lesser_warnings), *probabilities(self.evidence)]
        if grids := quality_tables(self.evidence.quality):
            sections.append(Section(grids[0].title, grids, text="Each figure is the mean over the runs."))
        if gallery:
            from pad.report.gallery import gallery_sections  # it needs torch

            # One run for each fold, since repeats would show the same faces again.
            folds = {fold: run for (fold, *_), run in reversed(self.arm.runs.items())}
            sections += gallery_sections(list(folds.values())[::-1], trust_code)
        if not self.others:
            return sections
        sections = [replace(own, title=f"{own.title}: {self.arm.name}") for own in sections]
        return [*sections, Section("The other arms"), *map(_in_brief, self.others)]


def _in_brief(arm: Arm) -> Section:
    evidence = PooledResults(arm.runs.values())
    verdict, found = verdict_of(evidence), reliability_of(evidence)
    sentences = [*verdict.paragraphs, *([f"The calibration error is {100 * found.error:.1f} points."] if found else [])]
    grids = [*why_it_fails(evidence, ()).grids, *quality_tables(evidence.quality)]
    return Section(arm.name, grids, text=" ".join(sentences), warnings=verdict.all_warnings, is_folded=True)


class SweepReport:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan, planned = read_arms(folder)
        self.axes, self.arms = over_split_seeds(self.plan["axes"], planned)
        self.finished = [arm for arm in self.arms if arm.runs]
        if not self.finished:
            raise PadError(f"No run in {folder} has finished. Run its `pad sweep` command again.")
        self.baseline = next(
            arm for arm in self.arms if self.plan["baseline"] in [own.name for own in arm.repeats.values() or [arm]]
        )
        self.unit = unit_of(next(iter(self.finished[0].runs.values())).result)
        self.changes = {
            arm.name: {block: arm.change_from(self.baseline, block) for block in TESTS}
            for arm in self.finished
            if arm is not self.baseline
        }

    @cached_property
    def best(self) -> list[Arm]:
        return best_arms(self.arms)

    @cached_property
    def diagnosis(self) -> SweepDiagnosis:
        return SweepDiagnosis(self.finished, self.best, self.baseline)

    @cached_property
    def grids(self) -> list[TextTable]:
        pivot = [self._pivot()] if len(self.axes) == 2 else []
        pooled = [self._pooled("Pooled over runs (%)", {arm.name: arm.pooled for arm in self.finished})]
        pooled += [self._with_refusals(), *self._by_split_seed()]
        domains = self._domains(of_videos=False)
        if videos := {arm.name: arm.pooled_by_video for arm in self.finished if arm.pooled_by_video}:
            pooled.append(self._pooled("Pooled over runs, by video (%)", videos))
            domains += self._domains(of_videos=True)
        return [*domains, *pivot, self._means(), *pooled, *([self._paired()] if self.changes else []), self._sizes()]

    @cached_property
    def paper(self) -> list[TextTable]:
        if not (rows := self.plan["paper"]):
            return []
        note = "Measured by the paper's authors on their private data, and not comparable with the figures above."
        return [TextTable("The paper's own figures (%)", rows[0], rows[1:], note)]

    @cached_property
    def caveats(self) -> list[str]:
        runs = [run for arm in self.arms for run in arm.runs.values()]
        return list(dict.fromkeys(caveat for run in runs for caveat in run.result["caveats"]))

    @cached_property
    def notes(self) -> list[str]:
        notes = self.caveats + [
            f"{arm.name}: only {len(arm.runs)} of {arm.planned} runs have finished."
            for arm in self.arms
            if len(arm.runs) < arm.planned
        ]
        if not all(arm.pooled["test"]["intervals"] for arm in self.finished):
            notes.append(
                f"No intervals: they need {MIN_PARTICIPANTS} test participants. Set sweep.folds to test everybody."
            )
        if best := self.best:
            acer = percent(best[0].mean_and_deviation("val_common", "acer")[0])
            notes.append(
                f"Best on the common validation set, with ACER {acer}%: {'; '.join(arm.name for arm in best)}."
            )
        return notes

    def records(self) -> list[dict[str, Any]]:
        """One for each arm as it was planned, so for each `split.seed` of a grid, with rates as fractions."""
        return [
            self._record(own, self.baseline.repeats.get(seed, self.baseline))
            for arm in self.finished
            for seed, own in (arm.repeats or {"": arm}).items()
            if own.runs
        ]

    def _record(self, arm: Arm, baseline: Arm) -> dict[str, Any]:
        record: dict[str, Any] = {"arm": arm.name, "runs": len(arm.runs)}
        for block in (*TESTS, "val_common"):
            for name in RATE_NAMES:
                record[f"{block}_{name}_mean"], record[f"{block}_{name}_sd"] = arm.mean_and_deviation(block, name)

        def add(name: str, value: float, interval: list[float] | None) -> None:
            record[name] = value
            record[f"{name}_low"], record[f"{name}_high"] = interval or (np.nan, np.nan)

        for block in TESTS:
            record[f"{block}_bona_fide_refused"] = arm.pooled[block]["bona_fide_refused"]
            change = (arm is not baseline and arm.change_from(baseline, block)) or {"acer": {}}
            add(f"{block}_acer_change", change["acer"].get("difference", np.nan), change["acer"].get("interval"))
            if any(own.pooled_by_video for own in self.finished):
                record[f"{block}_by_video_acer"] = arm.pooled_by_video.get(block, {}).get("acer", np.nan)
        for block in TESTS:
            add(f"{block}_hter_with_refusals", *arm.outcomes[block].hter)
        return record

    @rc_context(figures.STYLE)
    def write(self, gallery: bool = False, trust_code: bool = False) -> Path:
        for form, suffix in (("markdown", "md"), ("latex", "tex")):
            write_whole(self.folder / f"table.{suffix}", render([*self.grids, *self.paper], self.notes, form))
        records = self.records()
        rows = [list(map(_format_csv_cell, record.values())) for record in records]
        write_whole(self.folder / "table.csv", TextTable("", list(records[0]), rows).csv())
        summary = {"verdict": str(self.diagnosis.verdict), "arms": records, "notes": self.notes}
        if repeated := [self._record(arm, self.baseline) for arm in self.finished if arm.repeats]:
            summary["over_split_seeds"] = repeated
        write_whole(self.folder / "summary.json", to_json({"format": FORMAT} | summary))
        runs = [
            [entry["arm"], entry["id"], entry.get("domain") or number(entry["fold"], "d"), str(entry["seed"])]
            for entry in self.plan["runs"]
        ]
        sections = [
            Section(
                "Results", self.grids, {"arms": ("Mean ACER of each arm, with a dot for each run.", self._figure())}
            ),
            *self.diagnosis.sections(gallery, trust_code),
            *([Section("For reference", self.paper)] if self.paper else []),
            Section("Runs", [TextTable("Runs", ["arm", "folder", "fold", "seed"], runs, "", 2)]),
        ]
        subtitle = f"{len(self.arms)} {'arm' if len(self.arms) == 1 else 'arms'}, "
        subtitle += f"{sum(len(arm.runs) for arm in self.arms)} of {len(runs)} runs finished"
        title = f"Sweep {self.plan['name']}"
        return Page(title, subtitle, self.diagnosis.verdict, self.notes, sections).write(self.folder)

    def _spread(self, arm: Arm, block: str, name: str) -> str:
        mean, deviation = arm.mean_and_deviation(block, name)
        return percent(mean) + (f" ± {100 * deviation:.1f}" if is_defined(deviation) else "")

    def _means(self) -> TextTable:
        names = self.plan["rates"]
        rows = _build_rows(self.arms, lambda arm, block: (self._spread(arm, block, name) for name in names))
        header = [", ".join(self.axes), "test", *(RATE_NAMES[name] for name in names)]
        return TextTable("Mean ± standard deviation over folds and seeds (%)", header, rows, "", 2)

    def _pivot(self) -> TextTable:
        cells = {tuple(arm.place): " / ".join(self._spread(arm, block, "acer") for block in TESTS) for arm in self.arms}
        down, across = (list(dict.fromkeys(values)) for values in zip(*cells, strict=True))
        rows = [[row, *(cells[row, column] for column in across)] for row in down]
        return TextTable("ACER, clean / noisy test (%)", [self.axes[0], *across], rows, f"Columns are {self.axes[1]}.")

    def _domains(self, of_videos: bool) -> list[TextTable]:
        """The field's table for leaving one camera or data set out."""
        domains = list(dict.fromkeys(entry["domain"] for entry in self.plan["runs"] if "domain" in entry))
        rows = []
        for arm in self.finished:
            if rates := [own for name in _DOMAIN_RATES if (own := arm.by_domain(name, of_videos))]:
                values = np.array([[own.get(domain, np.nan) for own in rates] for domain in domains])
                titles = [*domains, "mean"]
                rows += [
                    [arm.name, title, *map(percent, own)]
                    for title, own in zip(titles, [*values, values.mean(0)], strict=True)
                ]
        title = f"Each domain left out in turn{', by video' if of_videos else ''} (%)"
        note = "The clean test, at a threshold from the other domains' validation people, as the mean over seeds."
        return [TextTable(title, ["arm", "tested on", *_DOMAIN_RATES.values()], rows, note, 2)] if rows else []

    def _pooled(self, title: str, arms: dict[str, dict[str, Any]]) -> TextTable:
        columns = [(block, name) for block in TESTS for name in ("acer", "hter")]
        rows = [
            [arm, *(rate(blocks[block], name) for block, name in columns), format_refused_shares(blocks)]
            for arm, blocks in arms.items()
        ]
        titles = [f"{_CONDITIONS[block]} {RATE_NAMES[name]}" for block, name in columns]
        note = f"Each run's decisions at its own threshold, pooled. Brackets are 95% intervals over {self.unit}."
        return TextTable(title, ["arm", *titles, "bona fide refused, clean / noisy"], rows, note)

    def _with_refusals(self) -> TextTable:
        rows = _build_rows(self.finished, lambda arm, block: map(str, arm.outcomes[block]))
        header = ["arm", "test", "real faces turned away", "attacks let through", "HTER"]
        note = "A refused bona fide sample counts as an error here, and a refused attack as rejected."
        return TextTable("Pooled over runs, with refusals counted (%)", header, rows, note, 2)

    def _by_split_seed(self) -> list[TextTable]:
        def format_hters(arm: Arm, block: str) -> list[str]:
            return [percent(own.outcomes[block].hter.value if own.runs else None) for own in arm.repeats.values()]

        if not (seeds := list(self.baseline.repeats)):
            return []
        rows = _build_rows(self.finished, format_hters)
        note = "The spread shows the luck of the split. The other tables pool these repeats."
        header = ["arm", "test", *(f"split.seed={seed}" for seed in seeds)]
        return [TextTable("Pooled HTER for each split seed, with refusals counted (%)", header, rows, note, 2)]

    def _paired(self) -> TextTable:
        rows = [
            [name, *(difference(change["acer"]) if change else UNDEFINED for change in changes.values())]
            for name, changes in self.changes.items()
        ]
        note = f"Paired over {self.unit}, with 95% intervals; n/a where the arms were not tested on the same samples."
        return TextTable(
            f"Pooled ACER minus that of {self.baseline.name} (points)", ["arm", *_CONDITIONS.values()], rows, note
        )

    def _sizes(self) -> TextTable:
        def mean_count(arm: Arm, label: str) -> str:
            return f"{np.mean([run.result['splits']['train'][label] for run in arm.runs.values()]):,.0f}"

        rows = [
            [
                arm.name,
                next(iter(arm.runs.values())).result.get("input", UNDEFINED),
                str(len(arm.runs)),
                mean_count(arm, BONA_FIDE),
                mean_count(arm, ATTACK),
                self._spread(arm, "val_common", "acer"),
            ]
            for arm in self.finished
        ]
        header = ["arm", "input", "runs", "bona fide in training", "attacks in training", "common validation ACER (%)"]
        return TextTable("Training sets and validation", header, rows, "", 2)

    def _figure(self) -> Figure:
        figure, axes = figures.canvas("ACER (%)", size=(6, 1.2 + 0.42 * len(self.finished)))
        for index, (block, condition) in enumerate(_CONDITIONS.items()):
            places = np.arange(len(self.finished)) + 0.36 * index - 0.18
            means = [100 * arm.mean_and_deviation(block, "acer")[0] for arm in self.finished]
            axes.barh(places, means, 0.34, alpha=0.65, label=f"{condition} test")
            for place, arm in zip(places, self.finished, strict=True):
                values = 100 * arm.values(block, "acer")
                axes.plot(values, np.full(len(values), place), "k.", markersize=3, clip_on=False)
        axes.set_yticks(range(len(self.finished)), [arm.name for arm in self.finished])
        axes.invert_yaxis()
        figure.legend(loc="outside upper center", ncols=2)
        return figure


def _build_rows(arms: list[Arm], format_cells: Callable[[Arm, str], Iterable[str]]) -> list[list[str]]:
    """A row for each arm on each test."""
    return [[arm.name, title, *format_cells(arm, block)] for arm in arms for block, title in _CONDITIONS.items()]


def _format_csv_cell(value: str | float | None) -> str:
    return value if isinstance(value, str) else number(value, ".6g").replace(UNDEFINED, "")

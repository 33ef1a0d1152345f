"""What the terminal shows after a run or a sweep: a few rates, what speaks against them, and where the rest are."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from textwrap import TextWrapper
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console

from pad.config.run import Run
from pad.errors import listing
from pad.labels import ATTACK, BONA_FIDE
from pad.report.diagnostics.verdict import run_verdict
from pad.report.render.tables import BLOCK_NAMES, RATE_NAMES, TESTS, Block, format_refused_shares, rate, unit_of
from pad.report.render.text_table import TextTable, percent
from pad.runs.notes import Note, split_sentences
from pad.runs.results import find_block_problems
from pad.utils.console import printable

if TYPE_CHECKING:  # a run with no report does without matplotlib
    from pad.report.arms import Arm
    from pad.report.sweep import SweepReport

_WIDTH = 80
_MOST_ARMS = 10
_RATES = {
    "bpcer": "BPCER: real faces rejected",
    "apcer": "APCER: attacks accepted, worst type",
    "acer": "ACER: the mean of those two",
    "hter": "HTER: ACER with all types pooled",
}


class Summary(NamedTuple):
    folder: Path
    table: TextTable | None  # None if nothing was tested
    sentences: Sequence[str]  # how to read the table
    warnings: Sequence[str]
    notes: Sequence[str]

    def show(self) -> None:
        console = Console(markup=False, highlight=False, emoji=False)
        console.width = min(console.width, _WIDTH) if console.is_terminal else _WIDTH
        if self.table:
            table = self.table.terminal()
            table.show_edge = False
            console.print(table)
        for opening, texts, style in (
            ("", self.sentences, None),
            ("Warning: ", self.warnings, "red"),
            ("Note: ", self.notes, "yellow"),
        ):
            wrapper = TextWrapper(console.width, subsequent_indent="  " if opening else "", break_on_hyphens=False)
            for text in texts:
                console.print(wrapper.fill(opening + printable(text)), style=style, soft_wrap=True)
        for line in _where_the_rest_is(self.folder):  # never broken, so that they can be copied
            console.print(printable(line), soft_wrap=True)


def run_summary(run: Run) -> Summary:
    result, unit = run.result, unit_of(run.result)
    estimate, calibration = result.get("estimate"), result.get("calibration")
    warnings = _in_brief(run_verdict(run).all_warnings)
    caveats = _in_brief(map(Note.from_stored, result["caveats"]))
    by_frame = " by frame" if "by_video" in result else ""
    if estimate:
        table = _rates(f"Estimate from cross-validation{by_frame} (%)", estimate, {})
        sentences = [Note.from_stored(estimate["summary"]).headline, _how_to_read([estimate], unit, warnings)]
        notes = [*map(str, _find_pooled_problems(estimate)), *caveats]
        return Summary(run.folder, table, sentences, warnings, notes)
    if not result["test"]:
        return Summary(run.folder, None, split_sentences(calibration["summary"]) if calibration else [], [], caveats)
    table = _rates(f"Error rates{by_frame} (%)", result, result.get("by_video", {}))
    sentences = [_how_to_read([result], unit, warnings)]
    if calibration:  # its frames may well lack a class, which the summary says
        sentences.insert(0, " ".join(split_sentences(calibration["summary"])[:2]))
    blocks = {name: result[name] for name in (("test",) if calibration else ("val", "test"))}
    return Summary(run.folder, table, sentences, warnings, [*map(str, find_block_problems(blocks)), *caveats])


def sweep_summary(report: SweepReport) -> Summary:
    diagnosis, arms = report.diagnosis, report.finished
    lead, warnings = diagnosis.arm, _in_brief(diagnosis.verdict.all_warnings)
    by_frame = " by frame" if lead.pooled_by_video else ""
    sentences = [_how_to_read([arm.pooled for arm in arms], report.unit, warnings)]
    if len(report.arms) == 1:
        title = f"Pooled{by_frame} over {len(lead.runs)} {'run' if len(lead.runs) == 1 else 'runs'} (%)"
        table = _rates(title, lead.pooled, lead.pooled_by_video)
    else:
        table = _arms(report)
        sentences.insert(0, f"Runs are pooled{by_frame}. The last column is for real faces, clean / noisy.")
        sentences += _about_arms(report, len(table.rows))
        warnings = [f"For '{lead.name}': {warning}" for warning in warnings]
    if domains := lead.by_domain("hter"):
        whose = "" if len(report.arms) == 1 else f" of '{lead.name}'"
        rates = listing([f"{domain} {percent(hter)}" for domain, hter in domains.items()], _MOST_ARMS)
        sentences.append(f"HTER{whose} on each domain that was left out: {rates}.")
    done, planned = sum(len(arm.runs) for arm in arms), sum(arm.planned for arm in report.arms)
    notes = [f"Only {done} of the {planned} runs have finished."] if done < planned else []
    notes += _in_brief(note for arm in arms for note in _find_pooled_problems(arm.pooled))
    notes += _in_brief(map(Note.from_stored, report.caveats))
    return Summary(report.folder, table, sentences, warnings, notes)


def _rates(title: str, blocks: Mapping[str, Block], by_video: Mapping[str, Block]) -> TextTable:
    def refused(block: Block, label: str) -> str:
        return f"{block['failures'][label]:,} of {block['failures'][label] + block['scored'][label]:,}"

    tests = [blocks[name] for name in TESTS]
    rows = [[words, *(rate(block, name) for block in tests)] for name, words in _RATES.items()]
    for label, words in ((BONA_FIDE, "Real faces refused"), (ATTACK, "Attacks refused")):
        rows.append([words, *(refused(block, label) for block in tests)])
    if "test" in by_video:
        rows.append(["ACER by video", *(rate(by_video[name], "acer") for name in TESTS)])
        if any(by_video[name]["failures"][BONA_FIDE] for name in TESTS):
            rows.append(["Videos of real faces refused", *(refused(by_video[name], BONA_FIDE) for name in TESTS)])
    return TextTable(title, [title, *(BLOCK_NAMES[name] for name in TESTS)], rows)


def _arms(report: SweepReport) -> TextTable:
    name = next(own for own in (*report.plan["rates"], "acer") if own in ("acer", "hter"))
    rows = [
        [
            arm.name + (f" ({len(arm.runs)} of {arm.planned} runs)" if len(arm.runs) < arm.planned else ""),
            *(rate(arm.pooled[block], name) for block in TESTS),
            format_refused_shares(arm.pooled),
        ]
        for arm in _arms_to_show(report)
    ]
    header = [", ".join(report.axes), f"{RATE_NAMES[name]} (%)", f"noisy {RATE_NAMES[name]} (%)", "refused (%)"]
    return TextTable("Pooled over runs", header, rows)


def _arms_to_show(report: SweepReport) -> list[Arm]:
    """In the sweep's order. If there are too many, no test result has a say in which are left out."""
    arms = report.finished
    ranked = sorted(arms, key=lambda arm: arm.mean_and_deviation("val_common", "acer")[0]) if report.best else arms
    names = list(dict.fromkeys(arm.name for arm in (report.diagnosis.arm, report.baseline, *ranked) if arm.runs))
    return [arm for arm in arms if arm.name in names[:_MOST_ARMS]]


def _about_arms(report: SweepReport, shown: int) -> Iterator[str]:
    if shown < len(report.finished):
        which = ": the baseline, and the best on validation" if report.best else ""
        yield f"These are {shown} of {len(report.finished)} arms{which}."
    if report.best:
        yield f"Best on validation: {listing([arm.name for arm in report.best], 3, '; ')}."


def _how_to_read(results: Sequence[Mapping[str, Block]], unit: str, warnings: Sequence[str]) -> str:
    """Where there are no intervals, `find_block_problems` says why."""
    sentences = []
    if people := sorted({own["test"]["participants"] for own in results if own["test"]["intervals"]}):
        count = f"{people[0]:,}" + (f" to {people[-1]:,}" if len(people) > 1 else "")
        sentences.append(f"Brackets: 95% intervals over {count} {unit}.")
    sentences.append("Refusals are in no error rate.")
    if warnings and not people:
        sentences.append(f"With so few {unit}, warnings are hints.")
    return " ".join(sentences)


def _find_pooled_problems(blocks: Mapping[str, Block]) -> Iterator[Note]:
    """Pooled decisions have no AUC to remark on."""
    return find_block_problems({"test": {**blocks["test"], "auc": None}})


def _in_brief(notes: Iterable[Note]) -> list[str]:
    """The runs of a sweep repeat a note with other numbers and names. The first stands for the others."""
    headlines = defaultdict(list)
    for note in dict.fromkeys(notes):
        headlines[note.topic].append(note.headline)
    return [first + (f" ({len(others)} more like it.)" if others else "") for first, *others in headlines.values()]


def _where_the_rest_is(folder: Path) -> list[str]:
    folder = folder.absolute()
    folder = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    command, page = shlex.join(["pad", "report", str(folder)]), folder / "report.html"
    if page.exists():
        return [f"Report: {page}", f"All tables and notes: {command}"]
    return [f"All tables and notes, and a report: {command}"]

"""The page of one run."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
from matplotlib import rc_context

from pad.config import settings_of
from pad.config.run import Run
from pad.errors import listing
from pad.labels import ATTACK, BONA_FIDE
from pad.report.diagnostics.pooled_results import PooledResults
from pad.report.diagnostics.sections import probabilities, why_it_fails
from pad.report.diagnostics.verdict import run_verdict
from pad.report.differences import d_figure, d_statistic, d_table
from pad.report.render import figures, tables
from pad.report.render.elements import Card, Section
from pad.report.render.page import Page
from pad.report.render.text_table import TextTable, is_defined
from pad.runs.results import breakdown, grouping_columns
from pad.runs.scores import trials_of

_MOST_NAMES = 200


@rc_context(figures.STYLE)
def write_run_report(run: Run, by: Sequence[str] = (), gallery: bool = False, trust_code: bool = False) -> Path:
    """`by` names manifest columns to break the results down by. The gallery shows faces."""
    result, samples = run.result, run.table("samples")
    scores = {block: run.scores(block) for block in tables.BLOCK_NAMES if result.get(block)}
    headline, rates, sections = [], tables.result_tables(result), []
    verdict = run_verdict(run)
    if result["test"]:
        evidence, tested = PooledResults([run]), samples[samples["split"] == "test"]
        headline = [
            _card(f"Test {tables.RATE_NAMES[name]}", name, result["test"], scores["test"], result)
            for name in tables.MAIN_RATES[:3]
        ]
        headline.append(_card("Noisy test ACER", "acer", result["test_noisy"], scores["test_noisy"], result))
        rates += [
            tables.breakdown_table(column, breakdown(scores["test"], tested, column, result["threshold"]))
            for column in by or grouping_columns(tested)
        ]
        sections += [why_it_fails(evidence, verdict.lesser_warnings), *probabilities(evidence)]
    if gallery:
        from pad.report.gallery import gallery_sections  # it needs torch

        sections += gallery_sections([run], trust_code)
    sections += [_scores(scores, result["threshold"]), Section("Rates", rates), *_robustness(run), *_other_data(run)]
    if (training := run.read_if_there("training")).get("history"):
        curves = figures.training_curves(training["history"], training.get("best_epoch"))
        is_validated = any(record.get("val_eer") is not None for record in training["history"])
        is_chosen = is_validated and run.config.optim.keep == "best"
        caption = "The epoch of lowest validation EER is kept." if is_chosen else "The loss in each epoch."
        sections.append(Section("Training", figures={"training": (caption, curves)}))
    if "variance_dolp" in samples:
        sections.append(_polarization(run, samples, by))
    title = f"Run {run.folder.absolute().name}"
    return Page(title, _subtitle(run), verdict, result["notes"], [*sections, _people(run)], headline).write(run.folder)


def _subtitle(run: Run) -> str:
    config, result = run.config, run.result
    modality = config.modality.upper() if isinstance(config.modality, str) else config.modality["class_path"]
    network = config.model.network["class_path"] if config.model.network else config.model.backbone
    subtitle = f"{modality}, {network}, {config.data.image_size} px, policy {config.augment.policy}, run {result['id']}"
    if environment := run.read("run").get("environment"):
        subtitle += f", pad {environment['versions']['pad']}, trained in {environment['precision']}"
    return f"{subtitle}. Input: {result['input']}." if "input" in result else subtitle


def _card(title: str, name: str, block: tables.Block, scores: pd.DataFrame, result: tables.Block) -> Card:
    """A headline rate, with the samples and people that it was counted from."""
    by_type = {kind: rate for kind, rate in block["apcer_by_attack"].items() if is_defined(rate)}
    worst = max(by_type, key=by_type.__getitem__, default=ATTACK)
    counted, (one, several) = [], ("group", "groups") if "unit" in result else ("person", "people")
    for kind in {"acer": ("", worst), "apcer": (worst,), "bpcer": ("",)}[name]:
        own = scores[scores["attack_type"] == kind]
        scored = own.dropna(subset="score")
        people, refused = scored["claimed_id"].nunique(), len(own) - len(scored)
        counted.append(
            f"{len(scored):,} {kind or 'bona fide'} {'sample' if len(scored) == 1 else 'samples'} of {people:,} "
            f"{one if people == 1 else several}" + (f", and {refused:,} refused" if refused else "")
        )
    return Card(title, tables.rate(block, name), counted)


def _people(run: Run) -> Section:
    people = run.table("split").groupby("split")["participant"].agg(list)
    counts = {split: own for split, own in run.result["splits"].items() if split in people}
    names = [[split, listing(people[split], _MOST_NAMES)] for split in counts]
    sizes = [
        [split, *(f"{own[key]:,}" for key in ("participants", BONA_FIDE, ATTACK, "failures"))]
        for split, own in counts.items()
    ]
    title = "Who is in which split"
    header = ["split", run.result.get("unit", "people"), "bona fide", "attacks", "no face to crop"]
    return Section(
        title, [TextTable(title, header, sizes), TextTable(title, ["split", tables.unit_of(run.result)], names, "", 2)]
    )


def _scores(scores: dict[str, pd.DataFrame], threshold: float) -> Section:
    trials = {block: trials_of(table) for block, table in scores.items()}
    plots = {
        f"scores-{block.replace('_', '-')}": (
            f"Scores of the {tables.BLOCK_NAMES[block]} split.",
            figures.histogram(own, threshold),
        )
        for block, own in trials.items()
    }
    defined = {block: own for block, own in trials.items() if own.curve.is_defined}
    if defined:
        plots |= {
            "det": ("DET curves. The dots are at the stored threshold.", figures.det(defined, threshold)),
            "roc": ("ROC curves.", figures.roc(defined)),
            "precision-recall": ("Precision-recall curves.", figures.precision_recall(defined)),
        }
    return Section("Scores", figures=plots)


def _robustness(run: Run) -> Iterator[Section]:
    evaluation = run.read_if_there("evaluation")
    if records := evaluation.get("robustness"):
        yield Section("Noise", [tables.robustness_table(records)])
    elif records := run.result.get("by_noise"):
        text = (
            "The command pad evaluate adds the full table, with every test sample under each noise at several "
            "severities."
        )
        yield Section("Noise", [tables.robustness_table(records, "The noisy test, by the noise drawn (%)")], text=text)
    if grids := tables.quality_tables(evaluation.get("quality")):
        yield Section(grids[0].title, grids)


def _other_data(run: Run) -> Iterator[Section]:
    for path in sorted(run.folder.glob("evaluations/*/evaluation.json")):
        evaluation = Run(path.parent).read("evaluation")
        own = settings_of(run.config)
        changed = [f"With {key}={value}." for key, value in evaluation["settings"].items() if value != own[key]]
        text = " ".join([*changed, *evaluation["notes"]])
        grids = [*tables.result_tables(evaluation), *tables.quality_tables(evaluation.get("quality"))]
        yield Section(f"Evaluation: {path.parent.name}", grids, text=text)


def _polarization(run: Run, samples: pd.DataFrame, by: Sequence[str]) -> Section:
    plots, column = {}, next(iter(by), "temperature" if "temperature" in samples else None)
    if maps := run.result.get("block_maps"):
        plots["block-maps"] = ("The mean block map of each class in training.", figures.block_maps(maps))
    if (d := d_statistic(samples, column)).empty:
        return Section("Polarization", figures=plots, text="D needs people with both real and masked captures.")
    return Section(
        "Polarization", [d_table(d)], plots | {"d": ("D: a dot for each person, and the median.", d_figure(d))}
    )

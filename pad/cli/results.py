"""Commands that measure and report."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, echo

from pad.cli.arguments import AsJson, Overrides, TrainedRun, TrustCode
from pad.utils.files import FORMAT, run_folder, to_json

if TYPE_CHECKING:
    from pad.report.render.text_table import TextTable


class OutputFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    MARKDOWN = "markdown"
    LATEX = "latex"


class Waiver(StrEnum):
    OVERLAP = "overlap"
    DIFFERENT_PEOPLE = "different_people"
    SINGLE_SAMPLES = "single_samples"


Columns = Annotated[list[str] | None, Option("--by", help="A manifest column to break results down by.")]
AsForm = Annotated[OutputFormat, Option("--format", help="How to print the tables.", case_sensitive=False)]


def evaluate(
    run: TrainedRun,
    overrides: Overrides = None,
    by: Columns = None,
    form: AsForm = OutputFormat.TABLE,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Measure robustness to each noise, or test on data.manifest=OTHER, at the stored threshold."""
    from pad.report.render.tables import evaluation_tables
    from pad.workflows.evaluate.evaluation import evaluate

    directory, evaluation = evaluate(run, overrides or (), by or (), trust_code)
    emit(evaluation, evaluation_tables(evaluation), form, as_json)
    has_report = (run_folder(run) / "run.json").exists()
    echo(f"Saved in {directory}{'; `pad report` puts it on the page' if has_report else ''}.", err=True)


def metrics(
    val: Annotated[Path, Argument(metavar="VAL.csv", help="The scores that choose the threshold.")],
    test: Annotated[Path | None, Argument(metavar="[TEST.csv]")] = None,
    criterion: Annotated[
        str, Option(help="eer, min-hter, apcer=5%, bpcer=1%, bpcer10, bpcer20, bpcer100, fixed=VALUE or prefer=VALUE.")
    ] = "eer",
    threshold: Annotated[float | None, Option(help="Short for --criterion fixed=VALUE.")] = None,
    flip: Annotated[bool, Option("--flip", help="Negate the scores, where higher means attack.")] = False,
    by_video: Annotated[
        bool, Option("--per-video", help="One score for each value of the video column, or each folder in test_label.")
    ] = False,
    allow: Annotated[
        list[Waiver] | None, Option(help="Waive a check of the participant ids. The notes then say so.")
    ] = None,
    form: AsForm = OutputFormat.TABLE,
    as_json: AsJson = False,
) -> None:
    """ISO/IEC 30107-3 error rates and intervals from any system's score files."""
    from pad.rates.thresholds import Criterion

    criterion = criterion if threshold is None else f"fixed={threshold}"
    Criterion.parse(criterion)
    from pad.workflows.metrics import assess_score_files

    emit(*assess_score_files(val, test, criterion, flip, by_video, allow or ()), form, as_json)


def compare(first: Path, second: Path, form: AsForm = OutputFormat.TABLE, as_json: AsJson = False) -> None:
    """Compare two runs on the same test samples, with paired intervals."""
    from pad.workflows.compare import compare_directories

    emit(*compare_directories(first, second), form, as_json)


def report(
    folder: Annotated[Path, Argument(metavar="RUN_OR_SWEEP")],
    by: Columns = None,
    gallery: Annotated[
        bool, Option("--gallery", help="Add the worst errors and where the network looks. This shows faces.")
    ] = False,
    trust_code: TrustCode = False,
) -> None:
    """Print every table of a run or a sweep, and write report.html and its figures."""
    from pad.workflows.report import report_results

    print(f"Wrote {report_results(folder, by or (), gallery, trust_code)}")


def emit(content: dict[str, Any], tables: "list[TextTable]", form: OutputFormat, as_json: bool) -> None:
    from pad.report.render.text_table import render, show

    if as_json or form == OutputFormat.JSON:
        print(to_json({"format": FORMAT} | content), end="")
    elif form == OutputFormat.TABLE:
        show(tables, content["notes"])
    else:
        print(render(tables, content["notes"], form), end="")

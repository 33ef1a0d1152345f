"""The tables, verdict and page of a finished run or sweep."""

from collections.abc import Sequence
from pathlib import Path

from pad.config.run import Run
from pad.report.diagnostics.verdict import run_verdict
from pad.report.render.tables import result_tables
from pad.report.render.text_table import show
from pad.report.run import write_run_report
from pad.report.sweep import SweepReport


def report_results(directory: Path, by: Sequence[str], gallery: bool, trust_code: bool) -> Path:
    """Print every table and the verdict, and write `report.html`. Returns its path."""
    if (directory / "sweep.json").exists():
        sweep = SweepReport(directory)
        show([*sweep.grids, *sweep.paper], sweep.notes)
        print(f"\n{sweep.diagnosis.verdict}")
        return sweep.write(gallery, trust_code)
    run = Run.finished(directory)
    show(result_tables(run.result), run.result["notes"])
    print(f"\n{run_verdict(run)}")
    return write_run_report(run, by, gallery, trust_code)

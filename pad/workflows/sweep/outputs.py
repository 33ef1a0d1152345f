"""Protecting the tables in a sweep's directory from a later sweep in the same directory."""

from collections.abc import Collection
from itertools import count
from pathlib import Path

from pad.config.run import Run
from pad.errors import PadError
from pad.utils.console import say
from pad.utils.files import read_json

_PLAN = "sweep.json"
_OUTPUTS = ("report.html", "table.md", "table.tex", "table.csv", "summary.json")


def validate_sweep_directory(directory: Path, run_ids: Collection[str], data_digests: Collection[str]) -> None:
    """Raise if `directory` holds results for other data, or files that no sweep wrote and this one would replace."""
    if not (directory / _PLAN).exists():
        if conflicts := [name for name in ("run.json", *_OUTPUTS) if (directory / name).exists()]:
            raise PadError(
                f"{directory} contains {conflicts[0]} but no {_PLAN}, so it is not a sweep's directory. Nothing was "
                "changed. Set another run.dir."
            )
        return
    runs = _find_finished_runs(directory)
    if runs and not any(run.folder.name in run_ids or run.identity.data in data_digests for run in runs):
        raise PadError(
            f"{directory} holds a sweep on other data: the images, labels or groups differ from those of "
            f"data.manifest={runs[0].config.data.manifest} when it ran. Nothing was changed. Set another run.dir, or "
            "delete that directory."
        )


def archive_outputs(directory: Path, run_ids: Collection[str]) -> None:
    """Move the stored plan and its outputs to `previous/N` if they cover a finished run that `run_ids` lacks."""
    if not (directory / _PLAN).exists() or all(run.folder.name in run_ids for run in _find_finished_runs(directory)):
        return
    # The plan moves last, so an interrupted move continues into the same archive.
    archive = next(
        path for number in count(1) if not (path := directory / f"previous/{number}").joinpath(_PLAN).exists()
    )
    archive.mkdir(parents=True, exist_ok=True)
    for name in (*_OUTPUTS, "figures", _PLAN):
        if (directory / name).exists():
            (directory / name).rename(archive / name)
    say(f"This sweep omits runs of the previous one in {directory}, whose tables were moved to {archive}.")


def _find_finished_runs(directory: Path) -> list[Run]:
    runs = (Run(directory / entry["id"]) for entry in read_json(directory / _PLAN)["runs"])
    return [run for run in runs if run.is_finished]

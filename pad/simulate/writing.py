"""Writing a simulated data set as ordinary image files and a manifest."""

import csv
import io
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import cv2
import numpy as np

from pad.errors import PadError
from pad.labels import ANGLE_COLUMNS, ATTACK, BONA_FIDE, BOX_COLUMNS
from pad.simulate import mwir, nir
from pad.simulate.head import Person
from pad.utils.console import progress
from pad.utils.files import write_whole
from pad.utils.hardware import usable_cores

_SIMULATORS = {"nir": (nir, 12), "mwir": (mwir, 6)}  # each with its usual number of frames
_Row = dict[str, object]  # of the manifest


class _Job(NamedTuple):
    participant_index: int
    presentation_index: int
    frame_index: int


class _Capture(NamedTuple):
    row: _Row
    images: dict[str, np.ndarray]  # by path, relative to the manifest


def simulate(modality: str, folder: Path, participants: int = 30, frames: int | None = None, seed: int = 0) -> Path:
    """Write `frames` captures for each participant and presentation, and return the manifest's path.

    No file is replaced, except for the unedited manifest of a subset of these captures.
    """
    if modality not in _SIMULATORS:
        raise PadError(f"There is no '{modality}' simulator. Choose nir or mwir.")
    simulator, usual_frames = _SIMULATORS[modality]
    manifest = folder / "manifest.csv"
    if manifest.exists() and not manifest.read_bytes().partition(b"\n")[0].rstrip().endswith(b",simulated"):
        raise PadError(f"{manifest} exists and is not simulated. Choose another folder.")
    counts = participants, len(simulator.PRESENTATIONS), frames or usual_frames
    jobs = [_Job(*indices) for indices in product(*map(range, counts))]

    def process_jobs(selected: list[_Job], action: Callable[[Path, _Capture], _Row], title: str) -> dict[_Job, _Row]:
        with ThreadPoolExecutor(len(usable_cores())) as pool:
            rows = pool.map(lambda job: action(folder, _capture(simulator, seed, job)), selected)
            return dict(zip(selected, progress(rows, title, len(selected)), strict=True))

    if manifest.exists() or any((folder / name).exists() for name in simulator.PRESENTATIONS):
        _validate_manifest(manifest, process_jobs(jobs, _validate_images, "Comparing"))
    write_whole(manifest, _format_manifest(list(process_jobs(jobs, _write_images, "Simulating").values())))
    return manifest


def _validate_images(directory: Path, capture: _Capture) -> _Row:
    """Raise if an existing file differs from the capture's image. Returns the capture's row."""
    for name, image in capture.images.items():
        if (path := directory / name).exists():
            content = np.fromfile(path, np.uint8)
            if not (content.size and np.array_equal(cv2.imdecode(content, cv2.IMREAD_UNCHANGED), image)):
                raise _build_conflict_error(path)
    return capture.row


def _validate_manifest(manifest: Path, rows: dict[_Job, _Row]) -> None:
    """Raise unless `manifest` is absent, or is exactly that of at most as many participants and frames."""
    if not manifest.exists():
        return
    content = manifest.read_bytes()
    lines = set(content.splitlines())
    listed = [job for job, row in rows.items() if _format_manifest([row]).splitlines()[1] in lines]
    max_participant = max((job.participant_index for job in listed), default=-1)
    max_frame = max((job.frame_index for job in listed), default=-1)
    subset = [
        row for job, row in rows.items() if job.participant_index <= max_participant and job.frame_index <= max_frame
    ]
    if content != _format_manifest(subset):
        raise _build_conflict_error(manifest)


def _build_conflict_error(path: Path) -> PadError:
    return PadError(
        f"{path} differs from what this command would write: it was edited, or simulated with other arguments. "
        "Nothing was changed. Choose another directory, or delete that file."
    )


def _write_images(directory: Path, capture: _Capture) -> _Row:
    """Write those that are missing. Returns the capture's row."""
    for name, image in capture.images.items():
        if not (directory / name).exists():
            write_whole(directory / name, cv2.imencode(".png", image)[1].data)
    return capture.row


def _format_manifest(rows: Sequence[_Row]) -> bytes:
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows([*map(list, rows[:1]), *(row.values() for row in rows)])
    return table.getvalue().encode()


def _capture(simulator: ModuleType, seed: int, job: _Job) -> _Capture:
    number, kind, frame = job
    person = Person.draw(np.random.default_rng([seed, number]))
    presentation = simulator.PRESENTATIONS[kind]
    rng = np.random.default_rng([seed, number, kind + 1, frame])
    images, box, details = simulator.render(person, presentation, frame, rng)
    participant = f"sim{seed}-{number + 1:02}"  # another seed gives other people
    columns = ANGLE_COLUMNS if len(images) > 1 else ["path"]
    paths = {column: f"{presentation}/{participant}/{frame:04}{column.removeprefix('path')}.png" for column in columns}
    is_attack = presentation != BONA_FIDE
    row = {
        **paths,
        "participant": participant,
        "label": ATTACK if is_attack else BONA_FIDE,
        "attack_type": presentation if is_attack else "",
        **dict(zip(BOX_COLUMNS, box, strict=True)),
        **details,
        "simulated": "yes",
    }
    return _Capture(row, dict(zip(paths.values(), images, strict=True)))

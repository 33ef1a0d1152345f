"""The manifest: one row for each capture."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pad.capture.files import MEDIA_SUFFIXES, PREFIX, is_depth, streams_among
from pad.capture.records import Capture
from pad.data.manifest.columns import refuse_aliases, refuse_doubtful_labels, refuse_other_boxes
from pad.data.manifest.tables import MISSING, Table, column_or_empty, one_spelling, read_table, require_columns
from pad.errors import PadError, listing
from pad.labels import ANGLE_COLUMNS, ATTACK, BONA_FIDE, BOX_COLUMNS, class_of, folded, simplified, split_of

MAX_ATTACK_TYPES = 256
LEFT_OUT = "left_out"  # the column that says why a row is not to be used
_KEY_COLUMNS = ("path", "participant", "label", *ANGLE_COLUMNS, *BOX_COLUMNS, "path_ir", "path_depth", "path_rgb")
_WITHOUT_IDS = (
    "Splits are by person. If nobody knows who is who, keep days or recordings apart with split.by=COLUMN, or else set "
    "split.by=image; the results then say so."
)
BY_ROW = ("files", "leads", "boxes", "turns", "has_id", "copies")


@dataclass(frozen=True)
class Manifest(Table):
    """Each array has an entry for every row."""

    path_columns: list[str]  # those that the model is fed from
    name_column: str  # the one that score files know a row by
    files: np.ndarray  # (N, files of a capture) absolute paths
    leads: np.ndarray  # of captures with streams: the absolute path in `name_column`. Otherwise empty.
    boxes: np.ndarray  # (N, 4), NaN where a row has none
    turns: np.ndarray  # degrees clockwise, NaN where a row has none of its own
    has_id: np.ndarray  # whether the user has said who the participant is
    copies: np.ndarray  # a number that a row shares with those whose images are copies of its own, once that is known
    written: tuple["SourceTable", ...]  # one for each file
    left_out: pd.DataFrame  # the rows that are not to be used
    has_prefixes: bool = False  # whether ids start with their data set's name

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def names(self) -> pd.Series:
        """What score files call each row: its path as written, and for a video's frame `#` and its number."""
        return self.cells[self.name_column]

    @property
    def is_bona_fide(self) -> np.ndarray:
        return (self.cells["label"] == BONA_FIDE).to_numpy()

    @property
    def given_ids(self) -> pd.Series:
        """The participants that the user named. Where a group stands in for one, it is empty."""
        return self.cells["participant"].where(self.has_id, "")

    def take(self, rows: np.ndarray) -> "Manifest":
        return replace(self, cells=self.cells.iloc[rows], **{name: getattr(self, name)[rows] for name in BY_ROW})


class SourceTable(NamedTuple):
    """A manifest's file as the user wrote it, and with the standard spellings."""

    table: Table
    standard: pd.DataFrame


def read_captures(path: str | Path, columns: Sequence[str] | None = None, has_streams: bool = False) -> Manifest:
    """A manifest's files and boxes, which is all that prediction needs.

    `columns` name a capture's files. Without them, those of one image, of four polarizer frames or of all streams are
    looked for. With `has_streams`, rows are named after the manifest's first light image, whichever streams are chosen.
    """
    table, left_out = _without_left_out(read_table(Path(path).expanduser(), (*_KEY_COLUMNS, *(columns or ()))))
    cells, found = table.cells, _columns_found(table)
    columns = list(columns or found)
    _refuse_other_camera(table, found, columns, has_streams)
    require_columns(table, columns, "Name the column of image files so.")
    name_column = _lead_column(table, columns) if has_streams else columns[0]
    folder, paths = os.path.join(table.path.absolute().parent, ""), {}  # noqa: PTH118
    for column in dict.fromkeys([*columns, name_column]):
        table.refuse(cells[column] == "", f"{column} is empty. Fill it in, or remove the row.")
        cells[column] = own = cells[column].str.replace("\\", "/", regex=False)
        paths[column] = own.where(own.str.match("/|[A-Za-z]:/"), folder + own).to_numpy()
    return Manifest(
        table.path,
        cells,
        columns,
        name_column,
        files=np.column_stack([paths[column] for column in columns]),
        leads=paths[name_column] if has_streams else np.full(len(cells), "", object),
        boxes=_boxes(table),
        turns=_turns(table),
        has_id=(cells["participant"] != "").to_numpy() if "participant" in cells else np.zeros(len(cells), bool),
        copies=np.arange(len(cells)),
        written=(SourceTable(Table(table.path, cells.copy(deep=False)), cells),),
        left_out=left_out,
    )


def read_manifest(
    path: str | Path,
    bona_fide_label: str | None = None,
    columns: Sequence[str] | None = None,
    has_streams: bool = False,
    needs_ids: bool = True,
) -> Manifest:
    """A labelled manifest, with `label`, `attack_type` and any `split` in their standard spelling."""
    return labelled(read_captures(path, columns, has_streams), bona_fide_label, needs_ids)


def labelled(manifest: Manifest, bona_fide_label: str | None, needs_ids: bool) -> Manifest:
    require_columns(manifest, ["label"], "Say there whether each row is bona_fide or attack.")
    if needs_ids:
        require_columns(manifest, ["participant"], f"Say there whose face each row shows. {_WITHOUT_IDS}")
        manifest.refuse(~manifest.has_id, f"participant is empty. Say whose face it is. {_WITHOUT_IDS}")
    elif "participant" not in manifest.cells:
        manifest.cells["participant"] = ""
    check_participants(manifest)
    classify(manifest, bona_fide_label, "data.bona_fide_label=")
    if "split" in manifest.cells:
        splits = manifest.meanings("split", split_of)
        manifest.refuse(splits.isna(), "split '{}' is not train, val or test. Use one of those.", "split")
        manifest.cells["split"] = splits
    return manifest


def check_meanings(manifest: Manifest) -> None:
    """Refuse columns and labels of a labelled manifest that would be misread. Stored runs are past this."""
    for written, cells in manifest.written:
        refuse_other_boxes(written)
        refuse_doubtful_labels(written, cells["label"] == BONA_FIDE)
        is_typed = cells["attack_type"].nunique() > 2  # perhaps by its labels
        ours = ["split", "video", "instrument", *([] if is_typed else ["attack_type"])]
        known = (*_KEY_COLUMNS, *manifest.path_columns, "split", "attack_type", "video", "instrument")
        refuse_aliases(written, ours, known)


def _without_left_out(table: Table) -> tuple[Table, pd.DataFrame]:
    if LEFT_OUT not in table.cells:
        return table, pd.DataFrame(columns=[LEFT_OUT])
    is_kept = table.meanings(LEFT_OUT, simplified).isin((*MISSING, "0", "false", "no"))
    if not is_kept.any():
        raise PadError(f"{table.path}: every row is marked as {LEFT_OUT}. Empty that cell in the rows to use.")
    return Table(table.path, table.cells[is_kept].drop(columns=LEFT_OUT)), table.cells[~is_kept]


def _columns_found(table: Table) -> list[str]:
    if set(ANGLE_COLUMNS) & set(table.cells):
        return ANGLE_COLUMNS
    streams = [PREFIX + name for name in streams_among(list(table.cells))]
    return streams if streams and "path" not in table.cells else ["path"]


def _lead_column(table: Table, chosen: list[str]) -> str:
    cells = table.cells
    others = [PREFIX + name for name in streams_among(list(cells)) if not is_depth(name)]
    candidates = [column for column in cells if column == "path" or column in others]
    has_files = (
        own for own in candidates if own in chosen or cells[own].str.lower().str.endswith(MEDIA_SUFFIXES).all()
    )
    return next(has_files, chosen[0])


def _refuse_other_camera(table: Table, found: list[str], wanted: list[str], has_streams: bool) -> None:
    if found == ANGLE_COLUMNS and wanted == ["path"]:
        raise PadError(f"{table.path} has four frames in a row. Use an MWIR recipe or model, with no data.mosaic.")
    if wanted == ANGLE_COLUMNS and found == ["path"] and "path" in table.cells:
        raise PadError(
            f"{table.path} has one image in a row, but MWIR needs path_0, path_45, path_90 and path_135. If "
            "the files are 2 x 2 mosaics, give their angles row by row, such as data.mosaic=[90,45,135,0]."
        )
    if wanted == ["path"] and (streams := streams_among(found)):
        raise PadError(
            f"{table.path} has no 'path' column, but the streams {listing(streams)}. Choose among them, as in "
            f"data.streams=[{','.join(streams)}]. For a model that was trained without streams, rename one to 'path'."
        )
    if has_streams and (lacking := [column for column in wanted if column not in table.cells]):
        has = listing([column for column in table.cells if column.startswith("path")]) or "none"
        raise PadError(
            f"{table.path} has no '{lacking[0]}' column for the stream {lacking[0].removeprefix(PREFIX)}. Its columns "
            f"of files are: {has}. Rename one of them, or correct data.streams."
        )


def check_participants(table: Table) -> None:
    firsts = table.cells["participant"].drop_duplicates()
    keys = firsts.map(folded)
    if keys.duplicated().any():
        twins = firsts[keys == keys[keys.duplicated()].iloc[0]]
        raise PadError(
            f"{table.path}, rows {twins.index[0]} and {twins.index[1]}: participants '{twins.iloc[0]}' and "
            f"'{twins.iloc[1]}' differ only in letter case. Spell one person one way, or rename the other."
        )


def _turns(table: Table) -> np.ndarray:
    if "rotate" not in table.cells:
        return np.full(len(table.cells), np.nan)
    turns = table.numbers("rotate")
    table.refuse(
        ~np.isnan(turns) & ~np.isin(turns, range(-270, 360, 90)),
        "rotate '{}' is not 0, 90, 180 or 270. Correct it. If the column means something else, start its name with an "
        "underscore.",
        "rotate",
    )
    return turns % 360


def classify(table: Table, bona_fide_label: str | None, option: str) -> None:
    """Rewrite `label` as bona_fide or attack, and give every attack an `attack_type`."""
    cells = table.cells
    table.refuse(cells["label"] == "", "label is empty. Write bona_fide or attack.")
    classes = table.meanings("label", class_of)
    own_name = pd.Series(ATTACK, cells.index)
    if bona_fide_label is None:
        table.refuse(
            classes.isna(),
            f"label '{{}}' could mean either class, and data sets disagree. Write bona_fide or attack, or name "
            f"the bona fide label with {option}LABEL: every other one is then an attack.",
            "label",
        )
        is_bona_fide = classes == BONA_FIDE
    else:
        labels = table.meanings("label", simplified)
        is_bona_fide = labels == simplified(bona_fide_label)
        if not is_bona_fide.any():
            found = listing(sorted(cells["label"].unique()))
            raise PadError(f"{table.path}: no row fits {option}{bona_fide_label}. Choose one of {found}.")
        table.refuse(
            ~is_bona_fide & (classes == BONA_FIDE),
            f"label '{{}}' reads as bona fide, but {option}{bona_fide_label} makes it an attack. Use one spelling.",
            "label",
        )
        if labels[~is_bona_fide].nunique() > 1:
            own_name = cells["label"].where(classes.isna(), ATTACK)
    cells["attack_type"] = attack_types(table, is_bona_fide, own_name)
    cells["label"] = np.where(is_bona_fide, BONA_FIDE, ATTACK)


def attack_types(table: Table, is_bona_fide: pd.Series, unnamed: pd.Series | str = ATTACK) -> pd.Series:
    """Empty for bona fide, and `unnamed` for attacks with no type."""
    types = column_or_empty(table.cells, "attack_type")
    types = one_spelling(types.mask(types.str.lower().isin(MISSING), unnamed).mask(is_bona_fide, ""))
    if (count := types[~is_bona_fide].nunique()) > MAX_ATTACK_TYPES:
        raise PadError(
            f"{table.path} has {count:,} attack types, over the limit of {MAX_ATTACK_TYPES}. Name kinds of attack, "
            "such as print or mask, and keep single masks or prints in an 'instrument' column."
        )
    return types


def _boxes(table: Table) -> np.ndarray:
    if not set(BOX_COLUMNS) & set(table.cells):
        return np.full((len(table.cells), 4), np.nan)
    require_columns(table, BOX_COLUMNS, "A box needs x1, y1, x2 and y2.")
    boxes = np.column_stack([table.numbers(column) for column in BOX_COLUMNS])
    table.refuse(
        ~np.isnan(boxes).all(1) & ~np.isfinite(boxes).all(1),
        "the box is incomplete. Give x1, y1, x2 and y2, or leave all four empty.",
    )
    table.refuse(
        (boxes[:, 2:] - boxes[:, :2] <= 1).any(1),
        "the box is empty or inverted. Give its corners in pixels, not its size: x1 < x2 and y1 < y2.",
    )
    return boxes


def captures_of(manifest: Manifest, rows: np.ndarray) -> Iterator[Capture]:
    for row in rows:
        yield Capture(
            list(manifest.files[row]),
            None if np.isnan(manifest.boxes[row, 0]) else manifest.boxes[row],
            lead=manifest.leads[row] or None,
            rotate=None if np.isnan(manifest.turns[row]) else int(manifest.turns[row]),
        )

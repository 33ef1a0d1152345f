"""Reading the list files that data sets ship: paths and perhaps a label on each line, with or without a header."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from pad.capture.files import MEDIA_SUFFIXES, PREFIX, stream_in, stream_name
from pad.data.manifest.tables import HEADER_WITHIN, MAX_BYTES, SAMPLE_SIZE, Table, parse_cells
from pad.errors import PadError, listing
from pad.labels import class_of, column_name
from pad.utils.console import say
from pad.utils.files import read_text

LISTED_LABEL = "listed_label"
NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?\d{1,25}([.,]\d{0,20})?([eE][-+]?\d{1,2})?")
_COMMENT = re.compile(r'"?#(?![A-Z/0]+[!?]|N/A)|sep=.$')  # #DIV/0! is a spreadsheet's error
_FILE_HEADER = re.compile(
    r"((image|img|video|file|frame|clip)_?)?(path|file|name|folder|dir|directory)s?|image|img|clip|path_\w+|\w+_path"
    r"|rgb|colou?r|profile|depth|ir|nir|thermal"
)
_LABEL_HEADER = re.compile(
    r"labels?|class|target|liveness|gt|ground_?truth|y|(is_?)?(live|real|spoof|attack|bona_?fide)"
)
_PERSON_HEADER = re.compile(r"(participant|subject|person|client|user|identity)_?(id)?")

Line = tuple[int, list[str]]  # its number in the file, and its cells


def read_list(path: Path) -> Table:
    """With `path`, or a `path_STREAM` for each of several, then any `listed_label` and the header's other columns."""
    lines = _split_lines(path)
    width = Counter(len(cells) for _, cells in reversed(lines)).most_common(1)[0][0]
    header, body = _header_and_body(lines, width)
    if not body:
        raise PadError(f"{path} names no files. Give a list with a path on each line.")
    if titles := lines[: len(lines) - len(body) - bool(header)]:
        say(f"{path}: the lines up to row {titles[-1][0]} were taken for a title.")
    width = len(header) or width
    for number, cells in body:
        if len(cells) > width or (len(cells) < width and not header):
            raise PadError(
                f"{path}, row {number}: it has {len(cells)} cells, and the other lines have {width}. Complete it, or "
                "put a path that holds the separator in double quotes."
            )
    cells = pd.DataFrame([own + [""] * (width - len(own)) for _, own in body], [row for row, _ in body], dtype=str)
    if header:  # a header may be repeated, as where two lists were joined
        cells = cells[
            ~(cells.apply(lambda column: column.str.lower()) == [name.lower() for name in header]).all(axis=1)
        ]
    names = _column_names(path, cells, [column_name(name) for name in header])
    table = Table(path, cells[list(names)].rename(columns=names))
    for column in table.cells.filter(regex="^path"):
        table.refuse(table.cells[column] == "", "a path is empty. Fill it in, or remove the line.")
    return table


def _split_lines(path: Path) -> list[Line]:
    text = read_text(path, MAX_BYTES)
    if text.lstrip().startswith(("{", "[")):
        raise PadError(f"{path} seems to be JSON. Give the list as text, with a path and a label on each line.")
    stripped = (line.strip() for line in io.StringIO(text, newline=None))
    # Comments become empty lines, which keeps the row numbers.
    lines = [line if line.strip(',;|"\t ') and not _COMMENT.match(line) else "" for line in stripped]
    if not any(lines):
        raise PadError(f"{path} names no files. Give a list with a path on each line.")
    layout, table = parse_cells(path, "\n".join(lines))
    has_line_break = table.apply(lambda column: column.str.contains("\n", regex=False)).any(axis=1)
    Table(path, table).refuse(has_line_break, "it has an unclosed quote. Close or remove the quote.")
    rows = zip(table.index, table.to_numpy().tolist(), strict=True)
    return [(number, _trim_cells(cells, layout.separator)) for number, cells in rows]


def _trim_cells(cells: list[str], separator: str) -> list[str]:
    if separator == " ":
        return list(_with_paths_whole([cell for cell in cells if cell]))
    while not cells[-1]:
        cells.pop()
    return cells


def _with_paths_whole(words: list[str]) -> Iterator[str]:
    """A path may hold spaces, and ends with its suffix."""
    waiting: list[str] = []
    for word in words:
        if _is_media(word):
            while waiting and _is_label(waiting[0]):
                yield waiting.pop(0)
            yield " ".join([*waiting, word])
            waiting = []
        else:
            waiting.append(word)
    yield from waiting


def _header_and_body(lines: list[Line], width: int) -> tuple[list[str], list[Line]]:
    """Lines above the header, or above the first entry, are titles."""
    last = lines[-1][1]
    forms = {_form(cell) for cell in last if not _is_label(cell)}
    for place, (_, cells) in enumerate(lines[:HEADER_WITHIN]):
        if any(map(_is_media, cells)):
            return [], lines[place:]
        names = [column_name(cell) for cell in cells]
        known = sum(bool(_FILE_HEADER.fullmatch(name) or _LABEL_HEADER.fullmatch(name)) for name in names)
        if len(cells) >= width and 2 * known >= min(len(cells), 4) and not any(map(_is_label, cells[1:])):
            return cells, lines[place + 1 :]
        if not any(map(_is_media, last)) and (len(cells) == width or forms & {*map(_form, cells)}):
            return [], lines[place:]
    return [], lines


def _form(cell: str) -> str:
    """What the names of one list have in common, such as `9_9_9` or `a/9`."""
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d_]+", "a", cell))


def _column_names(path: Path, cells: pd.DataFrame, header: list[str]) -> dict[int, str]:
    """The name of each column that is kept, by its place."""
    files = _file_columns(cells, header)
    names = dict(zip(files, ["path"] if len(files) == 1 else _stream_columns(path, cells, files, header), strict=True))
    others = [place for place in cells if place not in files and (cells[place] != "").any()]
    if not header:  # with several, nothing tells which is the label, and then only the path can
        return names | ({others[0]: LISTED_LABEL} if len(others) == 1 else {})
    others = [place for place in others if header[place]]
    labels = [place for place in others if header[place] == "label"]
    labels = labels or [place for place in others if _LABEL_HEADER.fullmatch(header[place]) and header[place] != "y"]
    if len(labels) > 1:
        raise PadError(f"{path}: {listing([header[place] for place in labels])} could each be the label. Name one so.")
    for place in others:
        is_person = _PERSON_HEADER.fullmatch(header[place])
        names[place] = LISTED_LABEL if place in labels else "participant" if is_person else header[place]
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise PadError(f"{path}: two columns mean '{repeated[0]}'. Rename or remove one.")
    return names


def _file_columns(cells: pd.DataFrame, header: list[str]) -> list[int]:
    sample = cells[:: max(1, len(cells) // SAMPLE_SIZE)]
    if media := [place for place in sample if sample[place].map(_is_media).mean() >= 0.5]:
        return media
    if named := [place for place, name in enumerate(header) if _FILE_HEADER.fullmatch(name)]:
        return named
    if paths := [place for place in sample if sample[place].str.contains(r"[/\\]").mean() >= 0.5]:
        return paths
    # Bare names, of which there are more than of labels.
    return [max(sample, key=lambda place: (not sample[place].map(_is_label).all(), cells[place].nunique()))]


def _stream_columns(path: Path, cells: pd.DataFrame, files: list[int], header: list[str]) -> list[str]:
    if header:
        streams = [stream_name(header[place]) for place in files]
    else:
        first, last = (cells[files].iloc[row].str.replace("\\", "/") for row in (0, -1))
        streams = [(stream_in(one) or stream_in(other) or [""])[0] for one, other in zip(first, last, strict=True)]
    if not all(streams) or len(set(streams)) < len(streams):
        raise PadError(
            f"{path} has {len(files)} paths on a line, and they do not say which stream each is. Give it a header, "
            "such as 'rgb depth ir label'."
        )
    return [PREFIX + name for name in streams]


def _is_media(cell: str) -> bool:
    return cell.lower().endswith(MEDIA_SUFFIXES)


def _is_label(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or class_of(cell))

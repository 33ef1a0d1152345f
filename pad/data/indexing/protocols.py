"""The rows of a manifest from a data set's official lists."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from pad.capture.files import IMAGE_SUFFIXES, stream_in, without_suffix
from pad.data.indexing.lists import read_list
from pad.data.manifest.tables import column_or_empty
from pad.errors import PadError, listing
from pad.labels import folded, split_of
from pad.utils.console import say

Row = dict[str, str]
# Columns that no header can spell: the list and line that a row is from, and a file of it that is not there.
WHERE, MISSING = "list and row", "missing file"


class FileIndex:
    """The images and videos under a folder, by their paths relative to it."""

    def __init__(self, root: Path, files: Sequence[str], preferred: Collection[str] = ()) -> None:
        """The `preferred` files settle a name that could be a video or the folder of its frames."""
        self.root, self.files, self._preferred = root, set(files), preferred
        self._ordered, self._endings = files, dict[int, dict[str, list[str]]]()

    def locate(self, entries: Sequence[str], source: Path, folder: str = "") -> list[str | None]:
        """For each entry, its file or folder, or None. `folder` is where the entries start, if the user has said."""
        start = f"{_normal(folder)}/" if _normal(folder) else ""
        paths = [start + _normal(entry) for entry in entries]
        if self.files.issuperset(paths):
            return list(paths)
        keys = [folded(path) for path in paths]
        if folder or any(key in self._named for key in keys):
            return [self._one(key, path, source) for key, path in zip(keys, paths, strict=True)]
        if found := self._under_a_folder(keys, source):
            return [key and self._one(key, path, source) for key, path in zip(found, paths, strict=True)]
        # The longest end that is here. A file's name alone could be anybody's.
        for count in range(1, max(key.count("/") for key in keys)):
            ends = [key.split("/", count)[-1] for key in keys]
            if any("/" in end and end in self._named for end in ends):
                say(f"{source}: its paths are found without their start, as in '{paths[0].split('/', count)[-1]}'.")
                return [self._one(end, path, source) for end, path in zip(ends, paths, strict=True)]
        return [None] * len(keys)

    @cached_property
    def contents(self) -> dict[str, list[str]]:
        """The files under each folder, at any depth."""
        contents = defaultdict(list)
        for file in self._ordered:
            folder = file
            while folder := folder.rpartition("/")[0]:
                contents[folder].append(file)
        return dict(contents)

    @cached_property
    def _named(self) -> dict[str, list[str]]:
        """What each name can mean, in any letter case: a folder, a file, or a file without its suffix."""
        named = defaultdict(list)
        for folder in self.contents:
            named[folded(folder)].append(folder)
        for file in self._ordered:
            named[key := folded(file)].append(file)
            named[without_suffix(key)].append(file)
        return dict(named)

    def _one(self, key: str, written: str, source: Path) -> str | None:
        found = self._named.get(key, [])
        if len(found) > 1:
            exact = [own for own in found if own in self.files and written.endswith(own[-len(written) :])]
            fitting = [own for own in found if any(file in self._preferred for file in self.contents.get(own, [own]))]
            found = exact or fitting or found
        if len(found) > 1:
            raise PadError(
                f"{source}: '{written}' could be {listing(found, separator=' or ')}. Give a --pattern that fits only "
                "one of them, or move the other away."
            )
        return next(iter(found), None)

    def _under_a_folder(self, keys: list[str], source: Path) -> list[str | None]:
        """The full names of entries that lack their leading folders; an empty list if none is found that way."""
        candidates = [self._ending_in(key) for key in keys]
        starts = Counter(name.removesuffix(key) for key, own in zip(keys, candidates, strict=True) for name in own)
        if not starts:
            return []
        if all(len(own) < 2 for own in candidates):
            return [next(iter(own), None) for own in candidates]
        shown = {start: self._named[start.rstrip("/")][0] for start, _ in starts.most_common(9)}
        (best, most), (_, second) = starts.most_common(2)
        # As in NUAA, where some names recur in the other class. With less evidence, a wrong folder could be a label.
        if most < sum(map(bool, candidates)) or 2 * second > most:
            counts = listing([f"{starts[start]:,} under {name}" for start, name in shown.items()])
            raise PadError(
                f"{source}: its {len(keys):,} paths are found in several folders ({counts}). Say which is meant, as in "
                f"--list SPLIT={source}@FOLDER."
            )
        say(f"{source}: its paths start in {shown[best]}, which holds {most:,} of them. No other has over {second:,}.")
        return [best + key for key in keys]

    def _ending_in(self, key: str) -> list[str]:
        count = key.count("/") + 1
        if count not in self._endings:
            endings = self._endings[count] = defaultdict[str, list[str]](list)
            for name in self._named:
                endings["/".join(name.rsplit("/", count)[-count:])].append(name)
        return self._endings[count].get(key, [])


def _normal(path: str) -> str:
    return "/".join(part for part in re.split(r"[/\\]", path) if part not in ("", "."))


class ListArgument(NamedTuple):
    split: str
    file: Path
    folder: str  # where its paths start, if the user has said

    @classmethod
    def parse(cls, argument: str) -> "ListArgument":
        name, _, file = argument.partition("=")
        if not (split := split_of(name)) or not file:
            raise PadError(f"--list {argument}: write train=FILE, val=FILE or test=FILE.")
        path, at, folder = file.rpartition("@")
        if at and not Path(file).expanduser().is_file():
            return cls(split, Path(path).expanduser(), folder)
        return cls(split, Path(file).expanduser(), "")


def listed_rows(
    lists: Sequence[ListArgument], root: Path, files: Sequence[str], fitting: list[Row] | None
) -> pd.DataFrame:
    """One row for each capture that the lists name. `fitting` are the captures that fit the patterns, if any."""
    captures = _CaptureIndex(root, files, fitting)
    rows = [row for own in lists for row in _rows_of(own, captures)]
    if captures.unfitting:
        say(f"{len(captures.unfitting):,} listed files fit no pattern, such as {captures.unfitting[0]}. They are kept.")
    return _once_each(pd.DataFrame(rows, dtype=str).fillna(""))


class _CaptureIndex:
    """Looks up the capture that a listed file or folder stands for."""

    def __init__(self, root: Path, files: Sequence[str], fitting: list[Row] | None) -> None:
        self.has_patterns = fitting is not None
        self.unfitting: list[str] = []
        self.by_file = {row[name]: row for row in fitting or () for name in row if name.startswith("path")}
        self.tree = FileIndex(root, files, self.by_file)

    @cached_property
    def _by_rest(self) -> dict[str, Row]:
        """The captures, by what their streams' paths have in common."""
        return {own[1]: row for file, row in self.by_file.items() if (own := stream_in(file))}

    def of_files(self, files: Sequence[str]) -> Row:
        """Lists of one stream, such as CeFA's, also stand for the capture's other streams."""
        for file in files:
            if file in self.by_file:
                return self.by_file[file]
        if self.has_patterns:
            if (stream := stream_in(files[0])) and stream[1] in self._by_rest:
                return self._by_rest[stream[1]]
            self.unfitting.append(files[0])
        return {"path": files[0]}

    def in_folder(self, folder: str, where: str) -> list[Row]:
        files = self.tree.contents[folder]
        if self.has_patterns:
            rows = list({id(row): row for file in files if (row := self.by_file.get(file))}.values())
            if not rows:
                raise PadError(f"{where}: nothing in {folder} fits a --pattern. Add one for files such as {files[0]}.")
        elif len(streams := {own[0] for file in files if (own := stream_in(file[len(folder) :]))}) > 1:
            raise PadError(
                f"{where}: {folder} holds the streams {listing(sorted(streams))}. Give a --pattern with {{stream}}, or "
                f"one that fits a single stream. One of its files is {files[0]}."
            )
        else:
            rows = [{"path": file} for file in files]
        return [{"video": folder} | row if _first_file(row).lower().endswith(IMAGE_SUFFIXES) else row for row in rows]


def _rows_of(listed: ListArgument, captures: _CaptureIndex) -> Iterator[Row]:
    cells, tree = read_list(listed.file).cells, captures.tree
    columns = [column for column in cells if column.startswith("path")]
    found = [tree.locate(cells[column].tolist(), listed.file, listed.folder) for column in columns]
    if not any(map(any, found)):
        raise PadError(
            f"{listed.file}: none of its {len(cells):,} entries is under {tree.root}, not even "
            f"'{cells[columns[0]].iloc[0]}'. One file there is {min(tree.files)}. Check the folder and the list."
        )
    entries = zip(*(cells[column].tolist() for column in cells), strict=True)
    for number, entry, *targets in zip(cells.index, entries, *found, strict=True):
        own = dict(zip(cells, entry, strict=True)) | {"split": listed.split, WHERE: f"{listed.file}, row {number}"}
        written = {column: own.pop(column) for column in columns}
        own = {name: value for name, value in own.items() if value}
        if not all(targets):
            lacking = next(written[column] for column, target in zip(columns, targets, strict=True) if not target)
            yield own | {MISSING: lacking}
        elif len(columns) > 1:
            fields = {name: value for name, value in captures.of_files(targets).items() if not name.startswith("path")}
            yield fields | own | dict(zip(columns, targets, strict=True))
        elif targets[0] in tree.files:
            yield captures.of_files(targets) | own
        else:
            yield from (row | own for row in captures.in_folder(targets[0], own[WHERE]))


def _first_file(row: Row) -> str:
    return next(value for name, value in row.items() if name.startswith("path") and value)


def _once_each(rows: pd.DataFrame) -> pd.DataFrame:
    """Missing entries all count, since two lists may have meant different folders."""
    is_present = column_or_empty(rows, MISSING) == ""
    if (is_repeated := rows.drop(columns=WHERE).duplicated() & is_present).any():
        say(f"{is_repeated.sum():,} entries are listed twice, and were taken once.")
    present, files = rows[is_present & ~is_repeated], list(rows.filter(regex="^path"))
    if files and len(twins := present[present.duplicated([*files, *rows.filter(regex="^[xy][12]$")], keep=False)]):
        first, second = twins[(twins[files] == twins[files].iloc[0]).all(axis=1)].to_dict("records")[:2]
        raise PadError(
            f"{first[WHERE]} and {second[WHERE]} both name {_first_file(first)}, with another split or label. Remove "
            "one. If the lists' paths start in different folders, give them as FILE@FOLDER."
        )
    return rows[~is_repeated]

"""The one reader of CSV files and lists, as people and their programs really save them."""

import csv
import io
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pad.capture.files import MEDIA_SUFFIXES
from pad.errors import PadError, listing, suggestion
from pad.labels import column_name, folded
from pad.utils.files import read_text

MAX_BYTES = 2 << 30
MAX_ROWS = 10_000_000
MAX_COLUMNS = 1000
MISSING = ("", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none")
HEADER_WITHIN, SAMPLE_SIZE = 50, 1000  # lines


@dataclass(frozen=True)
class Table:
    """Cells as stripped text, under lower-case column names, indexed by their row in the file."""

    path: Path
    cells: pd.DataFrame

    def refuse(self, is_bad: pd.Series | np.ndarray, problem: str, column: str | None = None) -> None:
        """Raise for the first bad row. `{}` in `problem` stands for its cell in `column`."""
        rows = self.cells.index[np.asarray(is_bad, bool)]
        if len(rows):
            problem = problem.replace("{}", self.cells.at[rows[0], column]) if column else problem
            others = f" The same holds for {len(rows) - 1} more, such as {rows[1]}." if len(rows) > 1 else ""
            raise PadError(f"{self.path}, row {rows[0]}: {problem}{others}")

    def meanings(self, column: str, meaning: Callable[[str], object]) -> pd.Series:
        return meanings_of(self.cells[column], meaning)

    def numbers(self, column: str) -> np.ndarray:
        """Floats, with decimal points or commas; NaN where the cell is empty."""
        cells = self.cells[column].str.lower().str.replace("\N{MINUS SIGN}", "-", regex=False)
        if (has_comma := cells.str.contains(",", regex=False)).any():
            could_be_thousands = cells.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+")
            if could_be_thousands[has_comma].all() or cells.str.contains(".", regex=False).any():
                problem = f"the comma in {column} '{{}}' could mark decimals or thousands. Write plain numbers."
                self.refuse(has_comma, problem, column)
            cells = cells.str.replace(",", ".", regex=False)
        cells = cells.mask(cells.isin(MISSING), "nan")
        try:
            return cells.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        except ValueError:
            is_bad = pd.to_numeric(cells, errors="coerce").isna() & (cells != "nan")
            self.refuse(is_bad, f"{column} '{{}}' is not a number. Correct it, or leave it empty.", column)
            raise


class Layout(NamedTuple):
    start: int  # the index of the table's first line
    separator: str
    names: list[str]  # one for each column, empty if the column has no name


def read_table(path: Path, key_columns: Collection[str]) -> Table:
    """The header is the first line that names two of `key_columns`, or else one; it shows the separator."""
    (start, separator, names), cells = parse_cells(path, read_text(path, MAX_BYTES), key_columns)
    named = {index: name for index, name in enumerate(names) if name}
    if repeated := sorted(name for name in named.values() if names.count(name) > 1):
        raise PadError(f"{path}, row {start + 1}: column '{repeated[0]}' is there twice. Rename or remove one.")
    if (cells := cells[1:]).empty:
        raise PadError(f"{path} has a header but no rows. Add one row for each sample.")
    Table(path, cells).refuse(
        (cells.iloc[:, max(named) + 1 :] != "").any(axis=1),
        f"more cells than the header has. Name every column, and put cells that hold {separator!r} in quotes.",
    )
    return Table(path, cells[list(named)].set_axis(list(named.values()), axis=1))


def parse_cells(path: Path, text: str, key_columns: Collection[str] = ()) -> tuple[Layout, pd.DataFrame]:
    """The non-empty rows as stripped text in numbered columns, indexed by their row in the file.

    With `key_columns`, the rows start at the header that names them. Without, the file needs no header.
    """
    head = list(islice(io.StringIO(text[: 1 << 20], newline=""), HEADER_WITHIN))
    start, separator, names = layout = _header(path, head, key_columns) if key_columns else _infer_layout(text)
    column_count = sum(map(bool, names)) or len(names)
    if column_count > MAX_COLUMNS or max(text.count("\n"), text.count("\r")) > MAX_ROWS + HEADER_WITHIN:
        raise PadError(f"{path} is over the limit of {MAX_ROWS:,} rows or {MAX_COLUMNS} columns. Split it.")
    # One column more than the header has shows the rows that run over.
    columns = range(len(names) + 1)
    body = separator.join(map(str, columns)) + "\n" + text[sum(map(len, head[:start])) :]
    body = body.replace("\t", " ") if separator == " " else body
    try:
        cells = pd.read_csv(
            io.BytesIO(body.encode()),
            sep=separator,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        where = re.search(r"(line|row) (\d+)", str(error))
        row = f", row {int(where[2]) + start - (where[1] == 'line')}" if where else ""
        raise PadError(
            f"{path}{row}: more cells than the header has, or an unclosed quote. Put cells that hold "
            f"{separator!r} in double quotes."
        ) from error
    cells = cells.set_axis(columns, axis=1).set_axis(cells.index + start + 1).apply(lambda column: column.str.strip())
    return layout, cells[(cells != "").any(axis=1)]


def meanings_of(cells: pd.Series, meaning: Callable[[str], object]) -> pd.Series:
    """`meaning` of each cell, worked out once for each distinct one."""
    codes, distinct = cells.factorize()
    return pd.Series([meaning(cell) for cell in distinct]).take(codes).set_axis(cells.index)


def column_or_empty(cells: pd.DataFrame, column: str) -> pd.Series:
    return cells[column] if column in cells else pd.Series("", cells.index)


def require_columns(table: Table, columns: Collection[str], advice: str) -> None:
    for column in columns:
        if column not in table.cells:
            near = suggestion(column, set(table.cells) - set(columns)).replace("Did you mean", "Is it")
            raise PadError(f"{table.path} has no '{column}' column, only {listing(list(table.cells))}.{near} {advice}")


def one_spelling(values: pd.Series) -> pd.Series:
    """`Print` and `print` as one value."""
    distinct = values.unique()
    keys = {value: folded(value).removesuffix(".") or value for value in distinct}
    spellings = {
        keys[value]: value for value in sorted(distinct, key=lambda value: (value.isascii(), -len(value), value))
    }
    return meanings_of(values, lambda value: spellings[keys[value]])


def _header(path: Path, lines: list[str], key_columns: Collection[str]) -> Layout:
    candidates = []
    for index, line in enumerate(lines):
        for separator in ",;\t| ":
            cells = csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
            names = [column_name(cell) for cell in next(cells)]
            found = len({name.replace("_", "") for name in names} & {key.replace("_", "") for key in key_columns})
            if found > (separator == " "):  # one such word among spaces is a title
                candidates.append(((separator != " ", min(found, 2), -index, found), Layout(index, separator, names)))
    if not candidates:
        raise PadError(f"{path} has no header. Start it with a row of column names: {listing(list(key_columns), 3)}.")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _infer_layout(text: str) -> Layout:
    """For a file that may have no header. The separator is the first that most lines have outside quotes.

    A comma in a file's name, or in `1,0`, is none.
    """
    lines = [line for line in text.split("\n") if line]
    bare = [re.sub(r'"[^"]*"', "x", line) for line in lines[-SAMPLE_SIZE:]]
    for separator in "\t;,|":
        if 2 * sum(separator in line for line in bare) > len(bare):
            last_cells = lines[-1].split(separator)
            if not any(re.search(rf"({'|'.join(MEDIA_SUFFIXES)})\s+\S", cell.lower()) for cell in last_cells):
                return Layout(0, separator, [""] * max(line.count(separator) + 1 for line in lines))
    return Layout(0, " ", [""] * max(len(line.split()) for line in lines))

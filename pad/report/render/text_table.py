"""A table of text, and its forms for the terminal, Markdown, LaTeX and spreadsheets. Users' text stays text."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan

from pylatexenc import latexencode
from rich import box
from rich.console import Console
from rich.table import Table

from pad.utils.console import printable

UNDEFINED = "n/a"
# After a row's end, LaTeX would read a bracket as an argument; and its usual font has no bar.
_LATEX_EXTRAS = {ord("["): "{[}", ord("]"): "{]}", ord("|"): r"\textbar{}", ord("±"): r"$\pm$"}
# Other alphabets stay as they are: their macros would need packages that the user's document may lack.
_LATEX_ASCII = {code: text for code, text in latexencode.get_builtin_uni2latex_dict().items() if code < 128}
_LATEX_ENCODER = latexencode.UnicodeToLatexEncoder(
    conversion_rules=[latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, _LATEX_ASCII | _LATEX_EXTRAS)],
    replacement_latex_protection="braces-after-macro",
    unknown_char_warning=False,
)


@dataclass(frozen=True)
class TextTable:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    text_columns: int = 1  # the rest hold numbers

    def markdown(self) -> str:
        rule = [":--" if index < self.text_columns else "--:" for index in range(len(self.header))]
        header, *rows = ([_markdown(cell) for cell in row] for row in (self.header, *self.rows))
        lines = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        return f"### {_markdown(self.title)}\n\n{lines}\n" + (f"\n{_markdown(self.note)}\n" if self.note else "")

    def latex(self) -> str:
        """Needs the booktabs package."""
        header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in (self.header, *self.rows))
        alignment = "l" * self.text_columns + "r" * (len(self.header) - self.text_columns)
        caption = _latex(f"{self.title}. {self.note}".strip())
        start = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{alignment}}}"]
        return "\n".join(
            [*start, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", "\\end{table}\n"]
        )

    def csv(self) -> str:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in (self.header, *self.rows))
        return text.getvalue()

    def terminal(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for index, name in enumerate(self.header):
            table.add_column(printable(name), justify="left" if index < self.text_columns else "right", overflow="fold")
        for row in self.rows:
            table.add_row(*map(printable, row))
        return table


def render(grids: Sequence[TextTable], notes: Sequence[str], form: str) -> str:
    """`form` is `markdown` or `latex`."""
    if form == "markdown":
        parts = [grid.markdown() for grid in grids] + [f"- {_markdown(note)}" for note in notes]
    else:
        parts = [grid.latex() for grid in grids] + [rf"\par\noindent{{\footnotesize {_latex(note)}}}" for note in notes]
    return "\n".join(parts) + "\n"


def show(grids: Sequence[TextTable], notes: Sequence[str] = ()) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    for grid in grids:
        console.print(f"\n{printable(grid.title)}", style="bold", soft_wrap=True)
        console.print(grid.terminal())
        if grid.note:
            console.print(printable(grid.note), style="dim", soft_wrap=not console.is_terminal)
    for note in notes:
        console.print(f"Note: {printable(note)}", style="yellow", soft_wrap=not console.is_terminal)


def is_defined(value: float | None) -> bool:
    return value is not None and not isnan(value)


def number(value: float | None, form: str) -> str:
    return format(value, form) if is_defined(value) else UNDEFINED


def percent(value: float | None, interval: Sequence[float] | None = None, sign: str = "") -> str:
    """A fraction in percent, with its interval if it has one."""
    if value is None or isnan(value):
        return UNDEFINED
    # A few errors must not be rounded to none.
    shown = f"{100 * value:{sign}.{1 if value == 0 or abs(value) >= 0.0005 else 3}f}"
    if interval and all(map(is_defined, interval)):
        return f"{shown} [{100 * interval[0]:{sign}.1f}, {100 * interval[1]:{sign}.1f}]"
    return shown


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*|<>&~$]|\](?=[(\[:])|\b_|_\b)", r"\\\1", printable(text))


def _latex(text: str) -> str:
    return str(_LATEX_ENCODER.unicode_to_latex(printable(text)))


def _inert(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = cell.lstrip()[:1] in ("=", "+", "-", "@") and not re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", cell)
    return f"'{cell}" if is_formula else cell

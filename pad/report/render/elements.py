"""The parts of a page. Building them does not import matplotlib."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from pad.report.render.text_table import TextTable
from pad.runs.notes import Note
from pad.utils.console import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Verdict(NamedTuple):
    paragraphs: Sequence[str]
    warnings: Sequence[Note] = ()
    lesser_warnings: Sequence[Note] = ()  # for further down the page

    @property
    def all_warnings(self) -> list[Note]:
        return [*self.warnings, *self.lesser_warnings]

    def __str__(self) -> str:
        return "\n".join(map(printable, [*self.paragraphs, *(f"Warning: {warning}" for warning in self.all_warnings)]))


class Card(NamedTuple):
    title: str
    rate: str  # with any interval
    counted_from: Sequence[str]


@dataclass
class Section:
    title: str
    grids: Sequence[TextTable] = ()
    figures: Mapping[str, tuple[str, "Figure"]] = field(default_factory=dict)  # file name: caption and figure
    text: str = ""
    faces: Sequence[tuple[str, str]] = ()  # caption and data URL
    warnings: Sequence[Note] = ()
    is_folded: bool = False  # until the reader opens it

"""The patterns of `pad index`: globs with `{field}`s.

Libraries that read format strings backwards take the first reading that fits. With `{participant}_{label}`, that could
cut an id in two without a word, and so put one person in two splits. Here an ambiguous name is an error.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from pad.errors import PadError
from pad.labels import column_name

_TOKEN = re.compile(r"(\*\*/|\*|\?|\{[^{}]*\})")
_WILDCARDS = {"**/": "(?:[^/]+/)*", "?": "[^/]"}
_SEPARATORS = "_-. "


class Field(NamedTuple):
    name: str
    depth: int  # how many folders of the pattern come before it
    neighbours: str  # the separators on either side of it
    exactly: str  # an expression for a field of fixed width, such as `{day:8d}`; otherwise empty


class Pattern:
    """A glob with `{field}`s. If a field stands twice in one folder's or file's name, its parts are joined by `_`."""

    def __init__(self, text: str) -> None:
        self.text = text.replace("\\", "/").removeprefix("./")
        self._parts = _parts_of(self.text)
        self.fields = [part for part in self._parts if isinstance(part, Field)]
        self._tight = self._compiled(_without_separators)
        self._shortest, self._longest = self._compiled(lambda _: "[^/]+?"), self._compiled(lambda _: "[^/]+")

    def match(self, path: str) -> dict[str, str] | None:
        """The value of each field, or None if the path does not fit."""
        if not (match := self._read(path)):
            return None
        parts = defaultdict(list)
        for field, value in zip(self.fields, match.groups(), strict=True):
            parts[field.name, field.depth].append(value)
        values: dict[str, str] = {}
        for (name, _), own in parts.items():
            if values.setdefault(name, "_".join(own)) != "_".join(own):
                raise PadError(f"{path} has two different values for {{{name}}}. Name that field once.")
        return values

    def without(self, name: str, path: str) -> str:
        """The path with a `*` for that field: what the files of one capture have in common."""
        match = self._read(path)
        assert match
        for group, field in reversed(list(enumerate(self.fields, start=1))):
            if field.name == name:
                path = f"{path[: match.start(group)]}*{path[match.end(group) :]}"
        return path

    def _read(self, path: str) -> re.Match[str] | None:
        """A field holds the separators beside it only if the shortest and the longest reading agree on that."""
        if match := self._tight.fullmatch(path):
            return match
        match, other = self._shortest.fullmatch(path), self._longest.fullmatch(path)
        if match and other and match.groups() != other.groups():
            raise PadError(
                f"'{self.text}' can read {path} as {match.groups()} or as {other.groups()}. Give each part of "
                "the name a field or a *; repeat a field to join its parts."
            )
        return match

    def _compiled(self, expression_of: Callable[[Field], str]) -> re.Pattern[str]:
        parts = (
            f"({part.exactly or expression_of(part)})" if isinstance(part, Field) else part for part in self._parts
        )
        return re.compile("".join(parts), re.IGNORECASE)


def _parts_of(text: str) -> list[str | Field]:
    """Its fields, with regular expressions for what lies between them."""
    pieces = _TOKEN.split(text)  # literal text and tokens take turns
    parts: list[str | Field] = [re.escape(pieces[0])]
    for index in range(1, len(pieces), 2):
        before, token, after = pieces[index - 1 : index + 2]
        if token.startswith("{") and (name := column_name(token.strip("{}").partition(":")[0])):
            neighbours = "".join(char for char in before[-1:] + after[:1] if char in _SEPARATORS)
            parts.append(Field(name, "".join(pieces[:index]).count("/"), neighbours, _of_fixed_width(token)))
        else:
            parts.append(_WILDCARDS.get(token, "[^/]*"))
        parts.append(re.escape(after))
    return parts


def _of_fixed_width(token: str) -> str:
    width = re.search(r":([1-9]\d?)(d?)}", token)
    return f"{'[0-9]' if width[2] else '[^/]'}{{{width[1]}}}" if width else ""


def _without_separators(field: Field) -> str:
    known = "bona_fide|" if field.name == "label" else ""
    return f"{known}[^/{re.escape(field.neighbours)}]+"

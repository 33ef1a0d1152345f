"""A clean CSV text, as people and their programs would save it."""

import re


def _cells(text, change):
    return "".join(",".join(map(change, row.split(","))) + "\n" for row in text.splitlines())


def _header(text, change):
    header, rest = text.split("\n", 1)
    return f"{change(header)}\n{rest}"


def _numbered(text, first):
    return "".join(f"{index or first},{row}\n" for index, row in enumerate(text.splitlines()))


SPELLINGS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "Excel Unicode text": lambda text: text.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n,,,\n  \n"),
    "spaces": lambda text: _cells(text, " {}\t".format),
    "capitals": lambda text: _header(text, lambda header: header.title().replace("_", " ")),
    "title": lambda text: 'Lab "B", path and label of each score\n\n' + text,
    "Excel's separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "decimal commas": lambda text: re.sub(r"(?<=\d)\.(?=\d)", ",", text.replace(",", ";")),
    "trailing separators": lambda text: text.replace("\n", ",,\n"),
    "pandas with its index": lambda text: _numbered(text, ""),
    "R": lambda text: _numbered(_cells(text, lambda cell: f'"{cell}"' if cell else "NA"), '""'),
}

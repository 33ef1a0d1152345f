"""One manifest from those of one or several data sets."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pad.data.manifest.columns import normalize_id
from pad.data.manifest.manifest import (
    BY_ROW,
    MAX_ATTACK_TYPES,
    Manifest,
    check_participants,
    labelled,
    read_captures,
    read_manifest,
)
from pad.data.manifest.tables import column_or_empty, one_spelling
from pad.errors import PadError
from pad.labels import DATASET, class_of, folded

Paths = str | Path | Sequence[str | Path]
_OWN_TO_A_DATA_SET = ("participant", "video", "instrument")


def read_manifests(
    paths: Paths,
    bona_fide_label: str | None = None,
    columns: Sequence[str] | None = None,
    has_streams: bool = False,
    needs_ids: bool = True,
    data_name: str | None = None,
) -> Manifest:
    """With several paths, each row gets a `dataset`, and its ids start with that name and a colon.

    A `data_name` says that the manifests are of one data set, in which equal ids are one person.
    """
    listed = [paths] if isinstance(paths, str | Path) else paths
    if len(listed) == 1:
        return read_manifest(listed[0], bona_fide_label, columns, has_streams, needs_ids)
    parts = [read_captures(path, columns, has_streams) for path in listed]
    if not parts or len({part.path.resolve() for part in parts}) < len(parts):
        raise PadError("data.manifest must list each file once. Correct it.")
    for part in parts:
        is_in_words = "label" in part.cells and part.meanings("label", class_of).notna().all()
        labelled(part, None if is_in_words else bona_fide_label, needs_ids)
    names = _short_names([part.path for part in parts])
    cells = pd.concat([_named(part, name, parts[0], data_name) for part, name in zip(parts, names, strict=True)])
    cells = cells.fillna("")
    cells["attack_type"], cells[DATASET] = one_spelling(cells["attack_type"]), one_spelling(cells[DATASET])
    if cells["attack_type"].nunique() > MAX_ATTACK_TYPES + 1:
        raise PadError(f"The manifests have over the limit of {MAX_ATTACK_TYPES} attack types. Name fewer kinds.")
    arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in BY_ROW}
    arrays["copies"] = np.arange(len(cells))
    joined = replace(
        parts[0],
        path=Path(" + ".join(part.path.name for part in parts)),
        cells=cells,
        **arrays,
        written=tuple(own for part in parts for own in part.written),
        left_out=pd.concat([part.left_out for part in parts]).fillna(""),
        has_prefixes=not data_name,
    )
    check_participants(joined)
    return joined


def own_ids(manifest: Manifest) -> pd.Series:
    """Each participant as their own manifest calls them."""
    people = manifest.cells["participant"]
    if not manifest.has_prefixes:
        return people
    return people.mask(manifest.has_id, people.str.replace(r"^[^:]*:", "", regex=True))


def find_shared_ids(manifest: Manifest) -> pd.Series:
    """The normalized ids that are in several data sets, at the first row of each in each data set."""
    if not manifest.has_prefixes:
        return pd.Series(dtype=str)
    participants = manifest.cells["participant"]
    is_first = manifest.has_id & ~participants.duplicated().to_numpy()
    ids = pd.DataFrame(
        {"key": own_ids(manifest)[is_first].map(normalize_id), "prefix": participants[is_first].str.split(":").str[0]}
    ).drop_duplicates()
    return ids["key"][ids["key"].duplicated(keep=False)]


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The files' names, or else their folders', or as much of their paths as tells them apart."""
    parts = [path.absolute().with_suffix("").parts for path in paths]
    choices = [[own[-1] for own in parts], [own[-2] for own in parts]]
    choices += [["/".join(own[-count:]) for own in parts] for count in range(2, max(map(len, parts)) + 1)]
    return next((names for names in choices if len({*map(folded, names)}) == len(paths)), list(map(str, paths)))


def _named(part: Manifest, name: str, first: Manifest, data_name: str | None) -> pd.DataFrame:
    cells = part.cells.copy()
    own = column_or_empty(cells, DATASET)
    cells[DATASET] = own.mask(own == "", name)
    prefixes = cells[DATASET].map(folded).str.replace(":", "-", regex=False) + ":"
    for column in _OWN_TO_A_DATA_SET:
        if column in cells and not data_name:
            cells[column] = cells[column].mask(cells[column] != "", prefixes + cells[column])
    cells[first.name_column] = f"{name}:" + part.names
    return cells.set_axis(cells.index.astype(str) + f" of {part.path}")

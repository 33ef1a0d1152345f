"""Column names, labels and participant ids that would be misread, and so give a wrong result without an error.

A column whose name starts with `_` is the user's own.
"""

import re
import unicodedata
from collections.abc import Collection

import pandas as pd

from pad.data.manifest.tables import MISSING, Table, meanings_of
from pad.errors import PadError, listing
from pad.labels import folded, person_key, simplified, split_of
from pad.rates.intervals import MIN_PARTICIPANTS

# Whole names, without separators.
_ALIASES = {
    "attack_type": r"attacks?|pais?|species|typeofattack|presentationattack(type|instrument)?"
    r"|(attack|spoof|spoofing|fake|pai|pa)(types?|kind|name|class|category|species|mode|method)",
    "split": r"(is)?(train|test)(set)?|(data|traintest|trainvaltest)?split(s|name|type|label)?",
    "video": r"(videos?|vid|clip)(id|name|file|path)?",
    "instrument": r"(instruments?|art[ei]fact)(id|name)?|(mask|pai)id",
    "claimed_id": r"(claimed|participant|subject|person|client|user|identity|reference)(id|name)?",
    "test_label": r"testlabel|(image|file|sample)?path|file(name)?",
    "is_bonafide": r"(is)?bonafide|is(live|real|genuine)",
}
_BOX_PREFIX = "(face|(face|bounding|b)?box|bb|rect|roi)"
_BOX_PART = rf"{_BOX_PREFIX}?([xy](min|max|[0-2]|cent(er|re))?|(min|max|c)[xy]|left|top|right|bottom|[wh]|width|height)"
_WHOLE_BOX = r"(face|bounding|b|faceb)?box(es)?|(face)?rect|roi"
_ATTACK_WORDS = r"print|paper|photo|replay|screen|display|mask|mannequin|silicone|latex|makeup|spandex|cutout"
_NO_TYPE = (*MISSING, "-", "?", "unknown", "unlabeled", "unlabelled", "todo", "tbd")
_MOST_KINDS = 50  # of values in a column that is known by them
_KEEP = "If it means something else, start its name with an underscore."
_MIN_ID_FRACTION, _MIN_SAMPLE_FRACTION = 0.9, 0.5


def adopt_aliases(table: Table, ours: Collection[str]) -> None:
    """Fill each of our columns that the table lacks from the one that plainly means it."""
    for column in ours:
        found = [] if column in table.cells else _named_like(table, _ALIASES[column])
        if len(found) > 1:
            raise PadError(f"{table.path}: columns {listing(found)} could each be '{column}'. Rename one so.")
        if found:
            table.cells[column] = table.cells[found[0]]


def refuse_aliases(table: Table, ours: Collection[str], known: Collection[str]) -> None:
    """Refuse a column that is one of `ours` by its name or its values. The `known` columns are what they say."""
    others = [name for name in table.cells if name not in known and not name.startswith("_")]
    for column in ours:
        if column not in table.cells:
            by_values = [name for name in others if _has_values_of(column, table.cells[name])]
            for name in _named_like(table, _ALIASES[column]) + by_values:
                raise PadError(f"{table.path}: column '{name}' looks like '{column}'. Rename it so. {_KEEP}")


def refuse_other_boxes(table: Table) -> None:
    parts = _named_like(table, _BOX_PART)
    found = parts if len(parts) >= 4 else _named_like(table, _WHOLE_BOX)
    if found and "x1" not in table.cells:
        raise PadError(
            f"{table.path}: a box seems to be in {listing(found)}. Give its corners as x1, y1, x2 and y2, where x2 is "
            f"x1 plus the width. {_KEEP}"
        )


def refuse_doubtful_labels(table: Table, is_bona_fide: pd.Series) -> None:
    """Refuse what would be counted in a class that it may not be in. `table` is as the user wrote it."""
    if "label" in table.cells:
        table.refuse(
            is_unlabelled(table.cells["label"], is_bona_fide),
            "label '{}' often marks a row with no label, and would count as an attack. Remove such rows, or give "
            "them the name of their attack.",
            "label",
        )
    refuse_typed_bona_fide(table, is_bona_fide)


def is_unlabelled(labels: pd.Series, is_bona_fide: pd.Series) -> pd.Series:
    """Which attacks have a label that often means none. Alone, -1 is the other class of +1, and beside -2 a kind."""
    labels = meanings_of(labels, simplified)
    has_other_attacks = not all(re.fullmatch(r"-\d+", label) for label in labels[~is_bona_fide].unique())
    return ~is_bona_fide & (labels.isin(_NO_TYPE) | ((labels == "-1") & has_other_attacks))


def refuse_typed_bona_fide(table: Table, is_bona_fide: pd.Series) -> None:
    if "attack_type" in table.cells:
        types = table.meanings("attack_type", folded)
        named = {name for name in types.unique() if re.search(rf"(?<!no.)(?<!no)({_ATTACK_WORDS})", name)}
        table.refuse(
            is_bona_fide & types.isin({*named, *types[~is_bona_fide].unique()} - set(_NO_TYPE)),
            "the row is bona fide, but has attack type '{}'. Correct its label, or leave its attack type empty.",
            "attack_type",
        )


def _named_like(table: Table, pattern: str) -> list[str]:
    return [name for name in table.cells if name[0] != "_" and re.fullmatch(pattern, re.sub(r"[\W_]", "", name))]


def _has_values_of(column: str, cells: pd.Series) -> bool:
    if column not in ("split", "attack_type") or len(values := cells.unique()) > _MOST_KINDS:
        return False
    if column == "split":
        return len({split_of(value) for value in values} - {None}) > 1
    return sum(bool(re.fullmatch(rf"([^\W_]+[ _-])?({_ATTACK_WORDS})s?", folded(value))) for value in values) > 1


def normalize_id(text: str) -> str:
    """`person_key`, which here also ignores quotes, final punctuation, invisible characters and the word separator."""
    key = person_key(text)
    if not key.isascii():
        key = "".join(character for character in key if unicodedata.category(character) != "Cf")
    return person_key(re.sub(r"(?<=\w)[\s_-]+(?=[^\W_])", "_", key.lstrip("'\" ").rstrip(".,;:!?'\"_/\\ "))) or key


def describe_file_ids(
    participant_ids: pd.Series, videos: pd.Series | None, labels: pd.Series | None = None
) -> str | None:
    """A clause such as `16 of the 16 ids have only one file`, if the ids seem to be made from files or videos.

    That is so if such ids are nearly all of the ids, or hold half of the samples. An id with both `labels` in its one
    video names a person.
    """
    has_id = (participant_ids != "").to_numpy()
    codes, distinct_ids = participant_ids[has_id].factorize()
    sample_counts = pd.Series(codes).value_counts().sort_index()
    is_single = {"file": sample_counts == 1}
    if videos is not None:
        names = pd.Series(videos.to_numpy()[has_id])
        is_single["video"] = (names.groupby(codes).nunique() == 1) & (names != "").groupby(codes).all()
        if labels is not None:
            is_single["video"] &= pd.Series(labels.to_numpy()[has_id]).groupby(codes).nunique() == 1
    for unit, mask in is_single.items():
        if mask.sum() >= MIN_PARTICIPANTS and (
            mask.mean() >= _MIN_ID_FRACTION or sample_counts[mask].sum() >= _MIN_SAMPLE_FRACTION * len(codes)
        ):
            return f"{mask.sum():,} of the {len(distinct_ids):,} ids have only one {unit}"
    return None

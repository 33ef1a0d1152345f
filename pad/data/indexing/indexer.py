"""Making a manifest from the names of folders and files, and from a data set's lists."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

import pandas as pd

from pad.capture.files import (
    MEDIA_SUFFIXES,
    PREFIX,
    UNSUPPORTED_SUFFIXES,
    files_under,
    is_depth,
    is_infrared,
    stream_name,
    streams_among,
    without_suffix,
)
from pad.data.indexing.lists import LISTED_LABEL, NUMBER
from pad.data.indexing.patterns import Pattern
from pad.data.indexing.protocols import MISSING, WHERE, ListArgument, Row, listed_rows
from pad.data.manifest.columns import is_unlabelled, refuse_doubtful_labels, refuse_typed_bona_fide
from pad.data.manifest.manifest import LEFT_OUT, attack_types, classify
from pad.data.manifest.tables import Table, column_or_empty, meanings_of
from pad.errors import PadError, listing
from pad.labels import ANGLES, ATTACK, BONA_FIDE, class_of, simplified
from pad.utils.console import say
from pad.utils.files import write_whole

_MINUS = "\N{MINUS SIGN}"


def settled_labels(rows: pd.DataFrame, bona_fide: str | None, renames: Mapping[str, str]) -> pd.Series:
    """`bona_fide`, `attack`, or an attack's own label where it names a kind.

    Where rows have both labels, either one shows what the other means, also for the rows that have only that other.
    """
    renames = {_spelling(old): new for old, new in renames.items()}
    in_path, in_list = (_each(column_or_empty(rows, name), renames) for name in ("label", LISTED_LABEL))

    def refuse(is_bad: pd.Series, problem: str) -> None:
        if is_bad.any():
            row = is_bad.idxmax()
            own = [
                f"'{labels[row]}' in the {place}"
                for place, labels in (("list", in_list), ("path", in_path))
                if labels[row]
            ]
            others = f" The same holds for {is_bad.sum() - 1:,} more." if is_bad.sum() > 1 else ""
            raise PadError(f"{rows[WHERE][row]}: {problem.replace('{}', ' and '.join(own))}{others}")

    refuse(
        (in_path == "") & (in_list == ""),
        "nothing gives its label. Use a list with labels, under a header 'label' if it has further columns, or a "
        "--pattern with {label}.",
    )
    wanted = bona_fide and _spelling(renames.get(_spelling(bona_fide), bona_fide))
    by_path, by_list = _classes(in_path, wanted), _classes(in_list, wanted)
    if wanted and wanted not in {_spelling(label) for label in (*in_path.unique(), *in_list.unique())}:
        known = listing(sorted({*in_path.unique(), *in_list.unique()} - {""}))
        raise PadError(f"No label fits --bona-fide {bona_fide}. Choose one of {known}.")
    classes = by_path.fillna(by_list)
    for labels, own in ((in_path, by_path), (in_list, by_list)):
        is_telling = (labels != "") & classes.notna()
        usual = own.fillna(classes)[is_telling].groupby(labels[is_telling]).agg(lambda found: found.mode()[0])
        meant = labels.map(usual)
        refuse(is_telling & (meant != classes), "the labels {} contradict each other. Correct one, or --bona-fide.")
        classes = classes.fillna(meant)
    refuse(
        classes.isna(),
        "label {} could mean either class, and data sets disagree. Name the bona fide label with --bona-fide LABEL.",
    )
    is_attack, names = classes == ATTACK, pd.Series(ATTACK, rows.index)
    for labels in (in_list, in_path):
        is_own = is_attack & (labels != "")
        refuse(
            is_own & _each_class(labels).eq(BONA_FIDE),
            "label {} reads as bona fide, but --bona-fide makes it an attack.",
        )
        if labels[is_own].nunique() > 1 or labels[is_own].isin(renames.values()).any():
            names = names.mask(is_own & _each_class(labels).isna(), labels)
    refuse(
        is_unlabelled(in_path.mask(in_path == "", in_list), ~is_attack),
        "label {} often marks a row with no label, and would count as an attack. Remove such lines, or --rename it.",
    )
    distinct = set(in_list.unique()) - {"", *renames.values()}
    if words := [label for label in distinct if not (NUMBER.fullmatch(label) or class_of(label))]:
        is_stray = in_list.isin(words) & (len(distinct) - len(words) > 1)
        refuse(is_stray, "label {} is no number, as the list's others are. Correct it, or --rename it.")
    return names.where(is_attack, BONA_FIDE)


def _spelling(label: str) -> str:
    """`+1`, `1` and `1.0` are one label."""
    if NUMBER.fullmatch(label):
        return f"{float(label.replace(_MINUS, '-').replace(',', '.')):.15g}"
    return simplified(label)


def _each(labels: pd.Series, renames: Mapping[str, str]) -> pd.Series:
    """Renamed, and with one spelling of each."""
    spellings = {_spelling(label): label for label in sorted(labels.unique(), reverse=True)}
    spellings |= {key: key for key in spellings if NUMBER.fullmatch(key)}
    return labels.map({own: renames.get(key := _spelling(own), spellings[key]) for own in labels.unique()})


def _each_class(labels: pd.Series) -> pd.Series:
    return meanings_of(labels, class_of).astype(object)


def _classes(labels: pd.Series, bona_fide: str | None) -> pd.Series:
    """What these labels say by themselves, or None."""
    distinct = [label for label in labels.unique() if label]
    if bona_fide not in [_spelling(label) for label in distinct]:
        return _each_class(labels)
    return labels.map({own: BONA_FIDE if _spelling(own) == bona_fide else ATTACK for own in distinct}).astype(object)


def index_folder(
    root: Path,
    patterns: Sequence[str],
    output: Path,
    bona_fide: str | None,
    renames: Mapping[str, str],
    lists: Sequence[str] = (),
    skip_missing: bool = False,
) -> pd.DataFrame:
    """Write the manifest of the captures under `root` that fit the patterns, or that the lists name."""
    compiled, listed = [Pattern(text) for text in patterns], [ListArgument.parse(argument) for argument in lists]
    names = {field.name for pattern in compiled for field in pattern.fields}
    if not (listed or "label" in names) or any(name.startswith("path") for name in names):
        raise PadError("Give a --list, or a --pattern with {label} and no {path}: '{label}/{participant}/*.png'.")
    if not root.is_dir():
        raise PadError(f"{root} is not a folder. Give the folder that the pattern or the list starts in.")
    files = list(files_under(root, MEDIA_SUFFIXES + UNSUPPORTED_SUFFIXES))
    if unsupported := [file for file in files if file.lower().endswith(UNSUPPORTED_SUFFIXES)]:
        say(f"Skipped {len(unsupported):,} files in unsupported formats: {listing(unsupported, 3)}.")
    if not (files := [file for file in files if file.lower().endswith(MEDIA_SUFFIXES)]):
        raise PadError(f"{root} holds no images or videos. Check the folder.")
    fitting = _fitting(root, files, compiled, needs_label=not listed) if compiled else None
    rows = listed_rows(listed, root, files, fitting) if listed else pd.DataFrame(fitting, dtype=str).fillna("")
    rows, missing = _present_and_missing(root, rows, skip_missing)
    rows = _labelled(root, rows, bona_fide, renames)

    prefix = Path(os.path.relpath(root.resolve(), output.resolve().parent)).as_posix()
    paths = sorted(rows.filter(regex="^path"), key=lambda name: (is_depth(name), not is_infrared(name)))
    if len(missing):
        lost = missing.filter([*paths, "split"]).assign(**{LEFT_OUT: "missing"})
        lost[paths[0]] = lost[paths[0]].mask(lost[paths[0]] == "", missing[MISSING])
        rows = pd.concat([rows, lost]).fillna("")
    for column in paths:
        rows[column] = rows[column].mask(rows[column] != "", ("" if prefix == "." else f"{prefix}/") + rows[column])
    first = [column for column in (*paths, "participant", "label", "attack_type") if column in rows]
    rows = rows[list(dict.fromkeys([*first, *rows]))]
    content = rows.to_csv(index=False).encode()
    if output.exists() and output.read_bytes() != content:
        say(f"The earlier {output.name} is kept as {_back_up(output).name}.")
    write_whole(output, content)
    return rows


def summary(rows: pd.DataFrame) -> str:
    """What the manifest holds, and the settings that it needs."""
    used = rows[rows[LEFT_OUT] == ""] if LEFT_OUT in rows else rows
    ids = column_or_empty(used, "participant")
    kinds = ", ".join(f"{count:,} {kind or 'bona fide'}" for kind, count in used.groupby("attack_type").size().items())
    text = f"{ids[ids != ''].nunique():,} participants; {kinds}." if (ids != "").any() else f"{kinds}."
    if len(used) < len(rows):
        text += f" {len(rows) - len(used):,} missing captures are marked as left out."
    if streams := streams_among(list(rows)):
        text += f"\nTo train on its streams, set data.streams=[{','.join(streams)}], or fewer of them."
    if unknown := (ids == "").sum():
        text += (
            f"\n{unknown:,} rows have no participant, so set split.by=COLUMN (a day or a recording) or split.by=image."
        )
    return text


def _fitting(root: Path, files: list[str], patterns: list[Pattern], needs_label: bool) -> list[Row]:
    """One row for each capture. Every pattern that fits a file adds its fields, and the earlier one wins."""
    captures: dict[str, list[Row]] = defaultdict(list)
    skipped = []
    for file in files:
        matches = [(pattern, fields) for pattern in patterns if (fields := pattern.match(file)) is not None]
        row = {name: value for _, fields in reversed(matches) for name, value in fields.items()}
        if not matches or (needs_label and "label" not in row):
            skipped.append(file)
            continue
        shared = (
            pattern.without(name, file) for pattern, own in matches for name in ("angle", "stream") if name in own
        )
        key = next(shared, file)
        captures[without_suffix(key) if "stream" in row else key].append({"path": file} | row)
    if not captures:
        raise PadError(f"Nothing under {root} fits '{patterns[0].text}'. One of its images is {skipped[0]}.")
    if skipped and needs_label:
        say(f"Left out {len(skipped)} files that do not fit the pattern, such as {skipped[0]}.")
    return [_as_one_row(key, members) for key, members in captures.items()]


def _as_one_row(capture: str, members: list[Row]) -> Row:
    fields = {name: value for name, value in members[0].items() if name not in ("path", "angle", "stream")}
    if "angle" in members[0]:
        angles = [int(digits[0]) if (digits := re.search(r"\d+", member["angle"])) else -1 for member in members]
        if sorted(angles) != list(ANGLES):
            has = listing([member["angle"] for member in members])
            raise PadError(f"{capture} has the angles {has}. A capture needs 0, 45, 90 and 135, once each.")
        return {f"{PREFIX}{angle}": members[angles.index(angle)]["path"] for angle in ANGLES} | fields
    if "stream" in members[0]:
        paths = {PREFIX + stream_name(member["stream"]): member["path"] for member in members}
        if len(paths) < len(members):
            files = listing([member["path"] for member in members])
            raise PadError(f"{files}: two of these are the same stream of one capture. Make the pattern fit only one.")
        return paths | fields
    return members[0]


def _present_and_missing(root: Path, rows: pd.DataFrame, skip_missing: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A capture is missing if a list names it in vain, or if it lacks one of the streams."""
    paths = rows.filter(regex="^path")
    if "path" in paths and len(paths.columns) > 1:
        raise PadError(
            f"{paths['path'].max()} is a single file, but other captures have streams or angles. "
            "Add a --pattern that gives it those too, or make them all single."
        )
    lacking = column_or_empty(rows, MISSING)
    for column in paths:
        is_lacking = (paths[column] == "") & (lacking == "")
        if is_lacking.any():
            lacking = lacking.mask(
                is_lacking, f"the {column.removeprefix(PREFIX)} file beside " + paths[is_lacking].max(axis=1)
            )
    missing = rows.assign(**{MISSING: lacking})[lacking != ""]
    if len(missing) == len(rows) or (len(missing) and not skip_missing):
        sources = rows[WHERE].str.rpartition(", row ")[0] if WHERE in rows else pd.Series(str(root), rows.index)
        lines = [
            f"{source}: {len(own):,} of {(sources == source).sum():,} captures, such as {listing(own.tolist(), 3)}"
            for source, own in missing[MISSING].groupby(sources, sort=False)
        ]
        raise PadError(
            f"Files are missing under {root}. Restore them, or add --skip-missing to leave their captures out; results "
            "then say how many.\n  " + "\n  ".join(lines)
        )
    return rows[lacking == ""].drop(columns=MISSING, errors="ignore"), missing


def _labelled(root: Path, rows: pd.DataFrame, bona_fide: str | None, renames: Mapping[str, str]) -> pd.DataFrame:
    """With `label` and `attack_type` in their standard spelling."""
    files = pd.Index(rows.filter(regex="^path").iloc[:, 0].to_numpy())  # so that an error names the file
    if WHERE in rows:
        labels = settled_labels(rows, bona_fide, renames).set_axis(files)
        table = Table(root, rows.drop(columns=[WHERE, LISTED_LABEL], errors="ignore").set_axis(files))
        refuse_typed_bona_fide(table, is_bona_fide := labels == BONA_FIDE)
        types = attack_types(table, is_bona_fide, labels)
        return table.cells.assign(label=labels.where(is_bona_fide, ATTACK), attack_type=types).reset_index(drop=True)
    rows = rows.assign(label=rows["label"].replace(dict(renames))).set_axis(files)
    written = Table(root, rows.copy())
    classify(Table(root, rows), bona_fide, "--bona-fide ")
    refuse_doubtful_labels(written, rows["label"] == BONA_FIDE)
    return rows.reset_index(drop=True)


def _back_up(file: Path) -> Path:
    """Copy the file to the first of `.bak`, `.bak2` and so on that holds nothing else."""
    content = file.read_bytes()
    names = (file.with_name(f"{file.name}.bak{number if number > 1 else ''}") for number in count(1))
    backup = next(name for name in names if not name.exists() or name.read_bytes() == content)
    write_whole(backup, content)
    return backup

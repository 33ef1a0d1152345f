"""What a split keeps together beside the participant: groups, copies, and the domains of `split.domain`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from pad.capture.files import VIDEO_SUFFIXES, in_number_order
from pad.capture.readers import Reader
from pad.data.cache.records import has_crop
from pad.data.manifest.joining import Paths, read_manifests
from pad.data.manifest.manifest import Manifest
from pad.data.manifest.tables import column_or_empty, meanings_of, one_spelling, require_columns
from pad.data.near_duplicates import find_trimmed_copies, look_alikes
from pad.data.splits.settings import SplitSettings
from pad.errors import PadError, listing
from pad.labels import BY_IMAGE, BY_PARTICIPANT, DATASET, column_name, person_key

MAX_DOMAINS = 1000


def read_grouped_manifest(
    paths: Paths, modality: Reader, options: SplitSettings, bona_fide_label: str | None, data_name: str | None
) -> Manifest:
    """The manifests at `paths`, as the modality reads them and with a group for each row."""
    columns, needs_ids = (modality.columns, modality.has_streams), options.by == BY_PARTICIPANT
    return grouped(read_manifests(paths, bona_fide_label, *columns, needs_ids, data_name), options)


def grouped(manifest: Manifest, options: SplitSettings) -> Manifest:
    """The manifest in which each row with no id has its group's name as its participant."""
    if options.by == BY_PARTICIPANT or manifest.has_id.all():
        return manifest
    values = _values(manifest, options.by)
    names = f"{options.by} " + _first_of_each(values, _connected(_links(manifest, values, options.by)))
    people = manifest.cells["participant"].where(manifest.has_id, names)
    return replace(manifest, cells=manifest.cells.assign(participant=people))


def regrouped(
    manifest: Manifest,
    records: np.ndarray,
    options: SplitSettings,
    allowed: Collection[str] | None,
    joins_trimmed: bool = True,
) -> Manifest:
    """The same once the images are known, with copies and near copies in one group. `records` are the cache's."""
    rows = np.flatnonzero(has_crop(records))
    if options.by == BY_PARTICIPANT or not len(rows):
        return manifest
    _, firsts, owners = np.unique(records["image"][rows], return_index=True, return_inverse=True)
    distinct = rows[firsts]  # in the order of their digests, so that the manifest's order has no say
    pairs = [np.column_stack([rows, distinct[owners]])]
    looks, joins_similar = records["look"][distinct], "similar_images" not in (allowed or ())
    if joins_similar:
        pairs.append(distinct[look_alikes(looks, _connected([_videos(manifest)])[distinct])])
    while True:  # a search links each image to its nearest few in other groups, so merged groups need another
        manifest = replace(manifest, copies=_components(np.concatenate(pairs), len(manifest)))
        if joins_similar and joins_trimmed:
            groups = _connected(_links(manifest, _values(manifest, options.by), options.by))
            pairs.append(distinct[find_trimmed_copies(looks, groups[distinct])])
        if not (joins_similar and joins_trimmed and len(pairs[-1])):
            return grouped(manifest, options)


def check_grouping(manifest: Manifest, options: SplitSettings) -> None:
    """Whatever can be refused before any image is read."""
    if options.by == BY_PARTICIPANT:
        return
    _values(manifest, options.by)
    is_drawn = "split" not in manifest.cells or options.domain
    if options.by == BY_IMAGE and manifest.has_id.all() and is_drawn and not options.allow_overlap:
        raise PadError(
            f"{manifest.path} says who is who, and split.by=image would put people in two splits. Leave split.by out, "
            "or add split.allow_overlap=true if you mean that."
        )


def units_of(manifest: Manifest, options: SplitSettings) -> np.ndarray:
    """For each row, the number of what it must share a split with. Row order has no say in the numbers."""
    if options.by == BY_PARTICIPANT:
        return manifest.cells["participant"].factorize(sort=True)[0]
    values = _values(manifest, options.by)
    links = _links(manifest, values, options.by)
    if not options.allow_overlap:
        links.append(manifest.given_ids)
    return _first_of_each(values, _connected(links)).factorize(sort=True)[0]


def kept_apart(manifest: Manifest, options: SplitSettings, allowed: Collection[str] | None) -> Iterator[str]:
    """A caveat that says what the splits keep apart, and what they do not."""
    if options.by == BY_PARTICIPANT:
        return
    copied = int((np.bincount(manifest.copies)[manifest.copies] > 1).sum())
    near = "" if "similar_images" in (allowed or ()) else " and near copies"
    together = [f"copies{near} of an image (found for {copied:,} samples)"]
    together += ["the frames of a video"] if "video" in manifest.cells else []
    together += [] if options.by in (BY_IMAGE, "video") else [f"the samples of one {options.by}"]
    together += ["the samples of one participant"] if manifest.has_id.any() and not options.allow_overlap else []
    is_followed = "split" in manifest.cells and not options.domain
    if is_followed and options.allow_overlap:
        yield "Splits follow the manifest's 'split' column, with no check of what they share."
    else:
        how = "follow the manifest's 'split' column" if is_followed else f"are by {options.by}"
        yield f"Splits {how}. These stay together in one split: {'; '.join(reversed(together))}."
    if unknown := int((~manifest.has_id).sum()):
        share = "no sample has a" if unknown == len(manifest) else f"{unknown:,} of {len(manifest):,} samples have no"
        yield (
            f"People were not kept apart, since {share} participant id. One person can be in several splits, so the "
            f"rates may be optimistic and the intervals too narrow. Groups by {options.by} stand in for people."
        )


def _values(manifest: Manifest, by: str) -> pd.Series:
    if by == BY_IMAGE:
        return manifest.names
    column = column_name(by)
    has_files = column == "video" and manifest.names.str.lower().str.endswith(VIDEO_SUFFIXES).any()
    if has_files or (column == "video" and column in manifest.cells):
        videos = manifest.cells.get(column, manifest.names)
        return videos.mask(videos == "", manifest.names)
    require_columns(manifest, [column], "Give split.by the name of a column, or participant, or image.")
    manifest.refuse(manifest.cells[column] == "", f"{column} is empty, and split.by names it. Fill it in.")
    return manifest.cells[column]


def _links(manifest: Manifest, values: pd.Series, by: str) -> list[pd.Series]:
    """Rows that agree in any of these belong together."""
    if by != BY_IMAGE:  # `Day1` and `day1`, or `07` and `7`, may be one
        values = meanings_of(values, person_key)
    return [values, _videos(manifest), pd.Series(manifest.copies)]


def _videos(manifest: Manifest) -> pd.Series:
    """Labs may number videos within each person."""
    videos = column_or_empty(manifest.cells, "video")
    return videos.mask(videos != "", videos + "\0" + manifest.given_ids)


def _connected(links: Sequence[pd.Series]) -> np.ndarray:
    """A number for each row, shared by rows that a chain of equal, non-empty values joins."""
    pairs = []
    for link in links:
        codes = link.factorize()[0]
        rows = np.flatnonzero((link != "").to_numpy())
        pairs.append(np.column_stack([rows, np.unique(codes, return_index=True)[1][codes[rows]]]))
    return _components(np.concatenate(pairs), len(links[0]))


def _components(pairs: np.ndarray, count: int) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph  # 0.3 s of CPU to import, and splits by person need none of it

    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1])


def _first_of_each(values: pd.Series, groups: np.ndarray) -> pd.Series:
    """For each row, the value of its group that sorts first."""
    codes, distinct = values.factorize(sort=True)
    return pd.Series(distinct.take(pd.Series(codes).groupby(groups).transform("min")), values.index)


def overlap(manifest: Manifest, options: SplitSettings) -> str | None:
    """People, or groups, that the manifest's own `split` column puts in two splits."""
    pairs = manifest.cells[["participant", "split"]][manifest.has_id].drop_duplicates()
    again = pairs[pairs["participant"].duplicated()]
    if again.empty:
        return None if options.by == BY_PARTICIPANT else _group_overlap(manifest, options)
    person, *others = again["participant"].unique()
    splits = " and ".join(pairs["split"][pairs["participant"] == person])
    return (
        f"{manifest.path}, row {again.index[0]}: participant '{person}' is in {splits}"
        + (f", and {listing(others, 50)} are in several too" if others else "")
        + ". Put each person in one split, or drop the 'split' column. To follow an official protocol "
        "anyway, set split.allow_overlap=true."
    )


def _group_overlap(manifest: Manifest, options: SplitSettings) -> str | None:
    pairs = manifest.cells[["split"]].assign(unit=units_of(manifest, options), name=manifest.names)
    pairs = pairs.drop_duplicates(["unit", "split"])
    again = pairs["unit"][pairs["unit"].duplicated()]
    if again.empty:
        return None
    first, second = (
        f"row {row.Index} ({row.name}) in {row.split}" for row in pairs[pairs["unit"] == again.iloc[0]][:2].itertuples()
    )
    shared = "" if options.by in (BY_IMAGE, "video") else f"their {options.by}, "
    return (
        f"{manifest.path} has {first} and {second}, but they are joined by {shared}a video or copies of an image. "
        f"Groups in several splits: {again.nunique():,}. Put each in one split, or drop the 'split' column. To follow "
        "an official protocol anyway, set split.allow_overlap=true."
    )


def domains_of(manifest: Manifest, column: str) -> tuple[np.ndarray, list[str]]:
    """Each row's fold, and each fold's value."""
    column = column_name(column)
    advice = "Give split.domain the name of a column" + (", or give several manifests." if column == DATASET else ".")
    require_columns(manifest, [column], advice)
    manifest.refuse(manifest.cells[column] == "", f"{column} is empty, and split.domain names it. Fill it in.")
    values = one_spelling(manifest.cells[column])
    names = sorted(values.unique(), key=lambda name: (in_number_order(name.lower()), name))
    if not 2 <= len(names) <= MAX_DOMAINS:
        raise PadError(
            f"{manifest.path}: split.domain needs 2 to {MAX_DOMAINS:,} values, and '{column}' has {len(names):,} "
            f"({listing(names)}). Choose another column."
        )
    return values.map({name: fold for fold, name in enumerate(names)}).to_numpy(int), names


def check_domain(manifest: Manifest, options: SplitSettings) -> None:
    if not options.domain:
        return
    names = domains_of(manifest, options.domain)[1]
    if options.fold >= len(names) or options.folds not in (None, len(names)):
        raise PadError(
            f"split.domain={options.domain} makes {len(names)} folds ({listing(names)}). Leave the number of folds "
            f"out, and give a split.fold from 0 to {len(names) - 1}."
        )


def held_out_domain(manifest: Manifest, options: SplitSettings, splits: np.ndarray) -> Iterator[str]:
    """Caveats that say what a run was tested on, and what that cost."""
    if not options.domain:
        return
    folds, names = domains_of(manifest, options.domain)
    is_held_out, is_unused = folds == options.fold, splits == ""
    text = f"The test is on {options.domain} '{names[options.fold]}', which had no say in the model or its threshold."
    if (is_unused & is_held_out).any():
        tested, there = (manifest.cells["participant"][rows].nunique() for rows in (splits == "test", is_held_out))
        text += f" Its people are in the other domains too, so {tested} of the {there} were held out and tested."
    yield text
    if "split" in manifest.cells:
        yield "The manifest's 'split' column was not used, since split.domain is set."

"""What would make a result wrong unless the user knows better.

Each doubt stops training until the data is mended or `data.allow` names it. The results then say that it was allowed.
"""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pad.capture.readers import Reader
from pad.data.cache.records import has_crop
from pad.data.checks.leaks import find_namesakes, looks_seen, namesake_caveats, was_seen, with_their_people
from pad.data.manifest.columns import describe_file_ids, normalize_id
from pad.data.manifest.joining import find_shared_ids, own_ids
from pad.data.manifest.manifest import Manifest, check_meanings
from pad.data.near_duplicates import find_near_copies, look_alikes
from pad.data.splits.settings import SplitRules
from pad.data.splits.splitter import TEST, TRAIN, VAL
from pad.errors import PadError, listing
from pad.labels import DATASET, MIN_CONSISTENCY, folded, person_key

_WIDEST_FACE = 4  # the ratio of a box's sides
_SCALE_STEP = 3  # scales differ by two bits or more, so by a factor of 4
_FEW = 0.03  # a smaller share of dim or bright images is ordinary
_ONLY_ALIKE = "images that look like copies show different people"
_DIFFERENT_PEOPLE = "equal ids in different data sets are different people"


class CheckFailure(NamedTuple):
    name: str  # as `data.allow` spells it
    problem: str  # with the rows and the fix
    claim: str  # what the user asserts by allowing it

    @property
    def message(self) -> str:
        return f"{self.problem} If {self.claim}, add data.allow=[{self.name}]."

    @property
    def caveat(self) -> str:
        return f"A check was waived with data.allow=[{self.name}], on the user's word that {self.claim}."


def settle(doubts: Iterable[CheckFailure], allowed: Collection[str] | None) -> list[str]:
    """Raise one error for all doubts that are not allowed, or return the caveats of those that are."""
    doubts = list(doubts)
    if open_ones := [doubt.message for doubt in doubts if doubt.name not in (allowed or ())]:
        raise PadError("\n".join(open_ones))
    return [doubt.caveat for doubt in doubts]


def record_doubts(doubts: Iterable[CheckFailure], allowed: Collection[str] | None) -> list[str]:
    """`settle` for a run that an earlier release began, which continues with a caveat for each failed check."""
    return [
        doubt.caveat
        if doubt.name in (allowed or ())
        else f"This run keeps the split of an earlier release, and its data fails today's check '{doubt.name}', so "
        "the rates may be optimistic."
        for doubt in doubts
    ]


def vet_manifest(manifest: Manifest, allowed: Collection[str] | None) -> list[str]:
    """Every check of new training that needs no image. Returns the caveats."""
    check_meanings(manifest)
    return settle(manifest_doubts(manifest), allowed)


def manifest_doubts(manifest: Manifest) -> Iterator[CheckFailure]:
    yield from find_id_doubts(manifest)
    yield from _shared_videos(manifest)
    yield from box_doubts(manifest)


def find_id_doubts(manifest: Manifest) -> Iterator[CheckFailure]:
    """Reasons to think that two participant ids are one person."""
    yield from _similar_ids(manifest)
    cells = manifest.cells[manifest.has_id]
    if description := describe_file_ids(cells["participant"], cells.get("video"), cells["label"]):
        yield CheckFailure(
            "single_samples",
            f"{manifest.path}: {description}, so the column 'participant' seems to name recordings and not people. "
            "Give each person one id. If nobody knows who is who, remove that column, and set split.by=COLUMN or "
            "split.by=image.",
            "each id with one file or video is a different person",
        )
    if len(shared_ids := find_shared_ids(manifest)):
        first, second = shared_ids.index[shared_ids == shared_ids.iloc[0]][:2]
        yield CheckFailure(
            "different_people",
            f"Participant '{own_ids(manifest)[[first]].iloc[0]}' is in row {first} and in row {second}"
            f"{_more(shared_ids.nunique())}. Are they the same people? If so, set data.name=NAME, which makes the "
            "manifests one data set.",
            _DIFFERENT_PEOPLE,
        )


def find_seen_id_doubts(
    manifest: Manifest, rows: pd.DataFrame, seen: pd.DataFrame, is_checked: np.ndarray | bool = True
) -> Iterator[CheckFailure]:
    """Ids in `seen` that only the automatic names of several manifests set apart. `rows` are their `identities`."""
    if manifest.has_prefixes and (is_namesake := is_checked & manifest.has_id & find_namesakes(rows, seen)).any():
        ids = rows["participant"][is_namesake]
        yield CheckFailure(
            "different_people",
            f"Participant '{ids.iloc[0]}' in row {ids.index[0]} has the id of somebody whom the model has seen"
            f"{_more(ids.nunique())}. Are they the same people? If so, remove their rows, or give all rows in one "
            "manifest with no data.name.",
            _DIFFERENT_PEOPLE,
        )


def image_doubts(manifest: Manifest, records: np.ndarray, modality: Reader) -> Iterator[CheckFailure]:
    """`records` are the cache's, one for each row."""
    rows = np.flatnonzero(has_crop(records))
    if len(rows):
        yield from _similar_images(manifest, rows, records["look"][rows])
        peaks, depths = records["high"][rows].reshape(len(rows), -1), records["depth"][rows[0]].split(b"+")
        for stream in modality.light_streams:
            if depths[stream] != b"uint8":
                yield from _mixed_levels(manifest, rows, peaks[:, stream])
    if modality.uses_polarization and len(rows := rows[records["consistency"][rows] < MIN_CONSISTENCY]):
        yield CheckFailure(
            "weak_polarization",
            f"{manifest.path}: in {len(rows)} captures the frames show no polarization beyond the difference between "
            f"I0 + I90 and I45 + I135, which should be equal: {listing([_row(manifest, row) for row in rows])}. Check "
            "that the polarizer turned, that the angles are in order and that the frames are aligned.",
            "captures with hardly any polarization are sound",
        )


def _similar_ids(manifest: Manifest) -> Iterator[CheckFailure]:
    is_first = manifest.has_id & ~manifest.cells["participant"].duplicated()
    ids, keys = manifest.cells["participant"][is_first], own_ids(manifest)[is_first].map(normalize_id)
    if manifest.has_prefixes:
        keys = manifest.cells[DATASET][is_first] + ":" + keys
    if (count := keys.duplicated().sum()) > 0:
        twins = ids[keys == keys[keys.duplicated()].iloc[0]]
        yield CheckFailure(
            "similar_ids",
            f"{manifest.path}, rows {twins.index[0]} and {twins.index[1]}: participants '{twins.iloc[0]}' and "
            f"'{twins.iloc[1]}' seem to be two spellings of one id{_more(count)}. Spell one person one way, or "
            "rename the other.",
            "ids such as 007 and 7, or anna and anna., are different people",
        )


def _shared_videos(manifest: Manifest) -> Iterator[CheckFailure]:
    if "video" not in manifest.cells:
        return
    pairs = manifest.cells[["video", "participant"]][manifest.has_id].drop_duplicates().query("video != ''")
    videos = pairs["video"].str.replace("\\", "/", regex=False).map(person_key)
    owners = pairs.assign(key=videos).drop_duplicates(["key", "participant"])
    if len(again := owners[owners["key"].duplicated()]):
        twins = owners[owners["key"] == again["key"].iloc[0]][:2]
        yield CheckFailure(
            "shared_videos",
            f"{manifest.path}, rows {twins.index[0]} and {twins.index[1]}: video '{twins['video'].iloc[0]}' is under "
            f"participants '{twins['participant'].iloc[0]}' and '{twins['participant'].iloc[1]}'"
            f"{_more(again['key'].nunique())}. Give each video one participant.",
            "videos of one name are different recordings",
        )


def box_doubts(manifest: Manifest) -> Iterator[CheckFailure]:
    """A width and height in x2 and y2 make boxes whose shapes no faces have."""
    rows = np.flatnonzero(~np.isnan(manifest.boxes[:, 0]))
    if not len(rows):
        return
    x1, y1, x2, y2 = manifest.boxes[rows].T
    as_corners, as_sizes = np.log((x2 - x1) / (y2 - y1)), np.log(x2.clip(min=1) / y2.clip(min=1))
    # Faces have much the same shape wherever they are, so the right reading is the steadier one.
    is_unsteady = len(rows) >= 8 and as_corners.std() > max(0.15, 2 * as_sizes.std())
    if is_unsteady or np.abs(as_corners).max() > np.log(_WIDEST_FACE) or abs(np.median(as_corners)) > np.log(2):
        worst = np.abs(as_corners).argmax()
        yield CheckFailure(
            "odd_boxes",
            f"{manifest.path}, row {manifest.cells.index[rows[worst]]}: the box is {x2[worst] - x1[worst]:g} x "
            f"{y2[worst] - y1[worst]:g} pixels, so x2 and y2 seem to hold widths and heights. Give the far corner: "
            "x1 plus the width, and y1 plus the height.",
            "boxes of unusual shapes are right",
        )


def _similar_images(manifest: Manifest, rows: np.ndarray, looks: np.ndarray) -> Iterator[CheckFailure]:
    people = manifest.cells["participant"]
    if not manifest.has_id.any():  # copies have joined their groups
        return
    pairs = rows[find_near_copies(looks, people.factorize()[0][rows])]
    pairs = pairs[manifest.has_id[pairs].any(axis=1)]
    if len(pairs):
        shown = [" and ".join(_row(manifest, row, f" of '{people.iloc[row]}'") for row in pair) for pair in pairs[:20]]
        yield CheckFailure(
            "similar_images",
            f"{manifest.path}: one image seems to be under two participants, re-encoded, resized, trimmed or mirrored"
            f"{_more(len(pairs))}:\n  " + "\n  ".join(shown) + "\nRemove the copies, or give them their person's id.",
            _ONLY_ALIKE,
        )


def seen_image_doubts(manifest: Manifest, looks_seen: np.ndarray) -> Iterator[CheckFailure]:
    if looks_seen.any():
        yield CheckFailure(
            "similar_images",
            f"{manifest.path}: these seem to be copies of images that the model was trained or validated on: "
            f"{listing([_row(manifest, row) for row in np.flatnonzero(looks_seen)])}. Remove their people.",
            _ONLY_ALIKE,
        )


def _mixed_levels(manifest: Manifest, rows: np.ndarray, peaks: np.ndarray) -> Iterator[CheckFailure]:
    """Cameras put 10 to 16 bits in a 16-bit file, and nothing but the levels tells which."""
    if peaks.min() <= 0:
        return
    steps = np.log(peaks) / np.log(_SCALE_STEP)
    lower, middle, upper = np.quantile(steps, [0.25, 0.5, 0.75], method="lower")
    fence = 1.5 * (upper - lower)
    is_odd = (steps < min(lower - fence, middle - 1)) | (steps > max(upper + fence, middle + 1))
    if is_odd.mean() < _FEW:
        is_odd[:] = False
    ordered = np.sort(steps)
    for gap in np.flatnonzero(np.diff(ordered) > 1):
        beyond = steps > ordered[gap] if ordered[gap] >= middle else steps <= ordered[gap]
        if ordered[gap] >= middle or beyond.mean() >= _FEW:  # even one bright file would set the range
            is_odd |= beyond
    if is_odd.any():
        named = listing([_row(manifest, row) for row in rows[is_odd]])
        yield CheckFailure(
            "mixed_levels",
            f"{manifest.path}: {is_odd.sum()} images seem to be on another scale, as from another bit depth. They "
            f"reach about {np.median(peaks[is_odd]):.5g}, and the others about "
            f"{np.median(peaks[~is_odd]):.5g}: {named}. Bring all images to one scale.",
            "far brighter or darker images are on the same scale as the others",
        )


def _row(manifest: Manifest, row: int | np.integer, detail: str = "") -> str:
    return f"row {manifest.cells.index[row]} ({manifest.names.iloc[row]}{detail})"


def _more(count: int) -> str:
    return f" (and {count - 1} more like this)" if count > 1 else ""


def find_inverted_ranking(
    source: Path | str, auc: float | None, samples: str = "validation samples"
) -> Iterator[CheckFailure]:
    """A doubt if `auc` is under 0.5. It is NaN for samples of one class, and None if it was not stored."""
    if auc is not None and auc < 0.5:
        yield CheckFailure(
            "inverted_ranking",
            f"{source}: the model ranks the {samples} backwards, with an AUC of {auc:.2f} where chance is 0.5. Check "
            "whether the labels are swapped; otherwise train on more such data.",
            "the labels are right and a model that ranks them backwards is intended",
        )


def latest_splits(
    manifest: Manifest,
    records: np.ndarray,
    rows: pd.DataFrame,
    seen: pd.DataFrame,
    allowed: Collection[str],
    rules: SplitRules,
) -> tuple[np.ndarray, list[CheckFailure], list[str]]:
    """For each row the last split that it may be in, the doubts and the caveats.

    `records` are the cache's, and `rows` and `seen` are tables of identities.
    """
    if not rules.groups_copies:
        return np.where(was_seen(rows, seen, key=folded), VAL, TEST), [], []
    key, find_pairs = (normalize_id, find_near_copies) if rules.matches_loosely else (person_key, look_alikes)
    latest, doubts = np.full(len(rows), TEST), list(find_seen_id_doubts(manifest, rows, seen))
    for split, earlier in ((VAL, seen), (TRAIN, seen[seen["split"] == "train"])):
        latest[was_seen(rows, earlier, key)] = split
        copies = looks_seen(records, earlier, find_pairs) & (latest > split)
        if "similar_images" in allowed:
            doubts += seen_image_doubts(manifest, copies)
        else:
            latest[with_their_people(rows, copies)] = split
    return latest, doubts, namesake_caveats(rows, seen)

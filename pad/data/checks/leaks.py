"""The ways in which a test result can come from data that the model has seen."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from pad.capture.perceptual_hash import HASH_BYTES, LOOK_BYTES
from pad.data.cache.records import has_crop
from pad.data.manifest.columns import normalize_id
from pad.data.manifest.joining import own_ids
from pad.data.manifest.manifest import Manifest
from pad.data.near_duplicates import find_near_copies
from pad.labels import DATASET, folded


def duplicate_conflicts(manifest: Manifest, records: np.ndarray) -> Iterator[str]:
    """One image under two participants or two labels. Blank frames are all alike, so only usable ones count."""
    images = records["image"] + 2 * records["content"]
    repeated = has_crop(records) & pd.Series(images).duplicated(keep=False).to_numpy()
    rows = manifest.cells[repeated][["participant", "label"]].assign(image=images[repeated]).drop_duplicates()
    for _, twins in rows[rows["image"].duplicated(keep=False)].groupby("image", sort=False):
        column = "participant" if twins["participant"].nunique() > 1 else "label"
        first, second = twins[column].drop_duplicates().index[:2]
        yield (
            f"{manifest.path}, rows {first} and {second}: the same image has {column} '{twins[column][first]}' "
            f"and '{twins[column][second]}' ({manifest.names[first]}, {manifest.names[second]}). Remove or correct one."
        )


def identities(manifest: Manifest, records: np.ndarray, data_name: str | None) -> pd.DataFrame:
    """Who and what each row shows, in a form that outlives the manifest. `records` are the cache's."""
    usable = has_crop(records)
    return pd.DataFrame({"participant": own_ids(manifest)}).assign(
        data_name=manifest.cells[DATASET] if manifest.has_prefixes else data_name or "",
        image_digest=np.where(usable, records["image"].astype(str), ""),
        image_look=[
            look[:HASH_BYTES].tobytes().hex() if own else "" for look, own in zip(records["look"], usable, strict=True)
        ],
    )


def was_seen(rows: pd.DataFrame, seen: pd.DataFrame, key: Callable[[str], str] = normalize_id) -> np.ndarray:
    """Which rows show a person in `seen`. Both come from `identities`.

    Ids of equal `key` are one person, unless the rows have a data name of their own. A copied image gives its
    person away under any id.
    """
    is_known, seen_names = np.zeros(len(rows), bool), seen["data_name"].map(folded)
    for name in rows["data_name"].unique():
        people = seen["participant"][seen_names == folded(name)] if name else seen["participant"]
        is_known |= (_has_id_among(rows, people, key) & (rows["data_name"] == name)).to_numpy()
    return with_their_people(
        rows, is_known | (rows["image_digest"].isin(seen["image_digest"]) & (rows["image_digest"] != ""))
    )


def looks_seen(
    records: np.ndarray,
    seen: pd.DataFrame,
    find_pairs: Callable[[np.ndarray, np.ndarray], np.ndarray] = find_near_copies,
) -> np.ndarray:
    """Which of the cache's `records` are a re-encoded, resized, trimmed or mirrored copy of an image in `seen`."""
    rows = np.flatnonzero(has_crop(records))
    hashes = np.frombuffer(bytes.fromhex("".join(seen["image_look"])), np.uint8).reshape(-1, HASH_BYTES)
    if not (len(rows) and len(hashes)):
        return np.zeros(len(records), bool)
    looks = np.concatenate([records["look"][rows], np.pad(hashes, ((0, 0), (0, LOOK_BYTES - HASH_BYTES)))])
    pairs = find_pairs(looks, np.arange(len(looks)) >= len(rows))
    return np.isin(np.arange(len(records)), rows[pairs[:, 0]])


def with_their_people(rows: pd.DataFrame, chosen: pd.Series | np.ndarray) -> np.ndarray:
    people = rows["data_name"] + "\0" + rows["participant"]
    return people.isin(people[chosen].unique()).to_numpy()


def find_namesakes(rows: pd.DataFrame, seen: pd.DataFrame) -> np.ndarray:
    """Which rows only their data name keeps from being taken for people in `seen`."""
    return np.asarray(_has_id_among(rows, seen["participant"], normalize_id) & ~was_seen(rows, seen))


def namesake_caveats(rows: pd.DataFrame, seen: pd.DataFrame) -> list[str]:
    if count := rows["participant"][find_namesakes(rows, seen)].nunique():
        return [
            f"{count} ids are also those of people whom the model has seen. data.allow or data.name says that they are "
            "others."
        ]
    return []


def _has_id_among(rows: pd.DataFrame, people: pd.Series, key: Callable[[str], str]) -> pd.Series:
    keys = {key(person) for person in people.unique()}
    return rows["participant"].isin([person for person in rows["participant"].unique() if key(person) in keys])

"""What a network is fed, and what of the user's data it does not get."""

from collections.abc import Iterator

import numpy as np

from pad.capture.files import PREFIX, streams_among
from pad.capture.readers import Reader
from pad.data.cache.records import has_crop
from pad.data.manifest.columns import describe_file_ids
from pad.data.manifest.joining import find_shared_ids
from pad.data.manifest.manifest import LEFT_OUT, Manifest
from pad.errors import listing
from pad.labels import DATASET, DEPTH_NAMES

LOW_SHARE = 0.8  # of samples with a face


def input_of(modality: Reader, depth: str) -> str:
    depths = [DEPTH_NAMES[own] for own in depth.split("+")]
    return f"{modality.frames}, {' + '.join(depths if len(set(depths)) > 1 else depths[:1])}"


def not_fed(manifest: Manifest, records: np.ndarray, modality: Reader) -> Iterator[str]:
    """`records` are the cache's."""
    has_colour = records["has_colour"][has_crop(records)]
    if not modality.takes_colour and has_colour.any():
        advice = " data.color=true keeps their colour." if modality.name == "nir" and not modality.has_streams else ""
        yield f"{has_colour.sum():,} of {len(has_colour):,} samples are in colour, and were turned grey.{advice}"
    if modality.takes_colour and not has_colour.all():
        yield f"{(~has_colour).sum():,} of {len(has_colour):,} samples are grey, so their three colours are equal."
    others = [PREFIX + name for name in streams_among(list(manifest.cells)) if PREFIX + name not in modality.columns]
    if others and not modality.has_streams:
        yield f"The network does not see {listing(others)}. data.streams chooses which streams it does."


def data_caveats(manifest: Manifest, records: np.ndarray, modality: Reader) -> Iterator[str]:
    """What a reader of any result on this data must be told."""
    yield from not_fed(manifest, records, modality)
    if len(rows := manifest.left_out):
        counts = rows["split"].value_counts(sort=False).items() if "split" in rows else ()
        where = listing([f"{count:,} in {split}" for split, count in counts if split])
        yield (
            f"{len(rows):,} of the listed captures were left out on purpose ({listing(list(rows[LEFT_OUT].unique()))})"
            f"{f': {where}' if where else ''}. These rates are not those of the whole list."
        )
    if count := find_shared_ids(manifest).nunique():
        yield (
            f"{count:,} ids are in several of the data sets ({listing(list(manifest.cells[DATASET].unique()))}), "
            "and were taken for different people."
        )
    known = manifest.cells[manifest.has_id]
    if description := describe_file_ids(known["participant"], known.get("video")):
        yield f"{description}. If several show the same face, the rates are optimistic and the intervals too narrow."


def missed_faces(records: np.ndarray) -> Iterator[str]:
    """A caveat for results. `pad check` names the cause instead."""
    if (missed := records["refusal"] == b"not_found").mean() > 1 - LOW_SHARE:
        yield (
            f"The detector found no face in {missed.sum():,} of {len(missed):,} samples, which are in no error rate. "
            "`pad check` with the same settings looks for the cause."
        )

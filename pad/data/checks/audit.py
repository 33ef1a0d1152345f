"""The audit of a manifest before training: counts, leaks, duplicates and unreadable files."""

from collections.abc import Callable, Collection, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from pad.capture.cropper import Cropper
from pad.capture.decoding.clips import evenly, is_clip
from pad.capture.records import Capture, Crop
from pad.data.cache.crop_cache import describe, one_depth
from pad.data.cache.records import has_crop
from pad.data.checks.input_warnings import LOW_SHARE, data_caveats, input_of
from pad.data.checks.leaks import duplicate_conflicts
from pad.data.checks.validation import image_doubts, manifest_doubts, settle
from pad.data.manifest.manifest import Manifest, captures_of, check_meanings
from pad.data.splits.groups import kept_apart, overlap, regrouped
from pad.data.splits.settings import SplitSettings
from pad.errors import PadError, listing
from pad.labels import ATTACK, BONA_FIDE, DATASET, REFUSALS, TURNS
from pad.rates.intervals import MIN_PARTICIPANTS

_TRIED = 24
_SURER = 0.02  # a gain in the detector's confidence that is more than chance
_LARGEST_INPUT = 1024
_LARGEST_CROP, _WIDEST_CROP = 400, 1.45  # its longer side, and the ratio of its sides


def likely_causes(manifest: Manifest, records: np.ndarray, cropper: Cropper) -> Iterator[str]:
    """A note if some class has few usable samples, or if the camera is rotated. `records` are the cache's."""
    is_usable, is_read = has_crop(records), records["depth"] != b""
    kinds = manifest.cells["attack_type"].to_numpy()
    shares = {kind: is_usable[own].mean() for kind in np.unique(kinds) if (own := (kinds == kind) & is_read).any()}
    low = [kind for kind, share in shares.items() if share < LOW_SHARE]
    is_missed = np.isin(kinds, low) & np.isin(records["refusal"], [b"not_found", b"blank"])
    is_searched = is_read & np.isnan(manifest.boxes[:, 0]) & (cropper.cropping.detector != "none")

    def some_of(is_chosen: np.ndarray) -> list[Capture]:
        rows = np.flatnonzero(is_chosen)[evenly(_TRIED, int(is_chosen.sum()))]
        return [_frame_of(*pair) for pair in zip(captures_of(manifest, rows), records[rows], strict=True)]

    if not is_missed.any():  # a detector finds many faces that lie on their side, and the network would get them so
        yield from _rotation(cropper, some_of(is_searched))
        return
    searched = some_of(is_missed & is_searched)
    remedies = chain(_rotation(cropper, searched), _larger_input(cropper, searched))
    only_attacks = "" in shares and "" not in low
    cause = next(remedies, None) or _kind_of_image(cropper, some_of(is_missed), only_attacks)
    yield f"Few faces are found for {', '.join(kind or 'bona fide' for kind in low)}. {cause}"


def _rotation(cropper: Cropper, captures: list[Capture]) -> Iterator[str]:
    if not captures:
        return
    turned = [_tried(cropper, [capture._replace(rotate=turn) for capture in captures]) for turn in TURNS]
    confidences = np.array([[crop.confidence for crop in crops] for crops in turned])
    now = confidences[[TURNS.index(cropper.turn_of(capture)) for capture in captures], range(len(captures))]
    best = int(confidences.sum(1).argmax())
    if np.mean(confidences[best] > now + _SURER) >= 0.5:
        yield (
            f"The camera seems to be rotated. With data.rotate={TURNS[best]}, the detector finds "
            f"{np.count_nonzero(confidences[best])} of {len(captures)} faces tried, and is surer of them. If only "
            "some cameras are rotated, give the manifest a 'rotate' column."
        )


def _larger_input(cropper: Cropper, missed: list[Capture]) -> Iterator[str]:
    if missed and cropper.detector.size < _LARGEST_INPUT:
        found = sum(crop.pixels is not None for crop in _tried(cropper, missed, detector_size=_LARGEST_INPUT))
        if 2 * found >= len(missed):
            yield (
                f"The faces seem too small for the detector. With data.detector_size={_LARGEST_INPUT}, it finds "
                f"{found} of {len(missed)} that it missed."
            )


def _kind_of_image(cropper: Cropper, missed: list[Capture], only_attacks: bool) -> str:
    whole = _tried(cropper, missed, detector="none")
    shapes = np.array([crop.shape for crop in whole if crop.pixels is not None])
    if 2 * len(shapes) < len(missed):
        return (
            "Most of the missed frames are flat or unlit. A pulsed camera gives such frames, and so do displays in "
            "NIR; otherwise check the light and the exposure."
        )
    if only_attacks:
        return "Bona fide faces are found, so these attacks may show no face to this camera, as displays do in NIR."
    long, short = np.median(shapes.max(1)), np.median(shapes.min(1))
    if 0 < long <= _LARGEST_CROP and long / short < _WIDEST_CROP:
        return f"The images are only {long:.0f} pixels long, so they seem to be crops already: set data.detector=none."
    return "Neither turning the frames nor enlarging them helps. Try the other detector, or give boxes."


def _frame_of(capture: Capture, record: np.void) -> Capture:
    is_video = record["frames"] and is_clip(str(capture.sources[0]))
    return capture.frame(int(record["frame"])) if is_video else capture


def _tried(cropper: Cropper, captures: list[Capture], **changes: int | str) -> list[Crop]:
    if changes:
        cropping = cropper.cropping._replace(**changes)  # type: ignore[arg-type]
        cropper = Cropper(cropper.modality, cropping, cropper.build_detector, cropper.workers)
    return list(cropper(captures, list))


class AuditResult(NamedTuple):
    counts: pd.DataFrame  # indexed by split, class and attack type
    notes: list[str]
    problems: list[str]


def audit(
    listed: Manifest,
    cropper: Cropper,
    split: SplitSettings,
    allowed: Collection[str] | None,
    frames_per_video: int | None,
) -> AuditResult:
    """Crops every row as training would, without caching it, and applies training's checks."""
    modality = cropper.modality
    manifest, facts, problems = describe(listed, cropper, frames_per_video)
    manifest = regrouped(manifest, facts, split, allowed)
    unit = "participants" if manifest.has_id.all() else "groups"
    cells, usable = manifest.cells, has_crop(facts)
    problems += duplicate_conflicts(manifest, facts)
    if "split" in cells and not (split.allow_overlap or split.domain) and (message := overlap(manifest, split)):
        problems.append(message)
    notes = list(data_caveats(manifest, facts, modality))
    notes += [*kept_apart(manifest, split, allowed), *likely_causes(manifest, facts, cropper)]
    doubts = [*manifest_doubts(listed), *image_doubts(manifest, facts, modality)]
    checks: list[Callable[[], object]] = [
        lambda: check_meanings(manifest),
        lambda: notes.append(f"The network will be fed {input_of(modality, one_depth(manifest, facts))}."),
        lambda: notes.extend(settle(doubts, allowed)),
    ]
    for check in checks:
        try:
            check()
        except PadError as error:
            problems.append(str(error))

    for label in (BONA_FIDE, ATTACK):
        if lacking := sorted(
            set(cells["participant"][manifest.has_id].unique()) - set(cells["participant"][cells["label"] == label])
        ):
            notes.append(f"No {label} samples for {listing(lacking)}.")
    if repeats := pd.Series(facts["image"][usable]).duplicated().sum():
        notes.append(f"{repeats} rows repeat the image of another row.")
    for refusal, reason in REFUSALS.items():
        if len(rows := cells.index[facts["refusal"] == refusal.encode()]):
            named = listing(list(rows), separator="; " if facts["frames"].any() else ", ")
            count = "1 row will count as a failure" if len(rows) == 1 else f"{len(rows)} rows will count as failures"
            notes.append(f"{count} to acquire, since {reason}: {named}.")
    if cells["participant"].nunique() < 10 * MIN_PARTICIPANTS and "split" not in cells and not split.domain:
        notes.append(f"A tenth of these {unit} is too few for intervals. A sweep over folds tests them all.")
    if cropper.cropping.detector == "none" and "yunet" in modality.detectors and np.isnan(manifest.boxes[:, 0]).any():
        notes.append("No detector was tried. If these are whole frames, add data.detector=yunet to see what it finds.")
    return AuditResult(_counts(manifest, usable, unit), notes, problems)


def _counts(manifest: Manifest, is_usable: np.ndarray, unit: str) -> pd.DataFrame:
    cells = manifest.cells
    groups = cells.assign(found=is_usable).groupby(
        [own for own in (DATASET, "split", "label", "attack_type") if own in cells]
    )
    counts = groups["participant"].agg(**{"samples": "size", unit: "nunique"})
    if "video" in cells:
        counts["videos"] = groups["video"].agg(lambda own: own[own != ""].nunique())
    return counts.assign(**{"face found": groups["found"].mean().map("{:.0%}".format)})

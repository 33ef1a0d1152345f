"""Fitting a model's refusals, from its training and validation people alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pad.augment import Draws, apply_noises, pick_noises
from pad.augment.draws import mix, to_device
from pad.augment.policies import bsc, geometric
from pad.datamodules import CaptureDataModule, Treatment
from pad.datamodules.features import CachedFeatures
from pad.errors import PadError
from pad.labels import DEFECTS, MIN_CONSISTENCY
from pad.models.networks import build_network, is_foundation, is_timm
from pad.models.refusal.ood import FrozenFeatures, OODDetector, choose_feature_size, unit
from pad.models.refusal.patterns import faceless_patterns
from pad.models.refusal.validator import InputValidator, picture
from pad.ops.devices import full_precision
from pad.ops.functional import resize
from pad.utils.console import say

_TRAINING_PICTURES, _VALIDATION_PICTURES = 768, 256
_MOST_VARIANTS = 6  # of one face
_MOST_RANK = 96
_FACES_PER_AXIS = 3  # fewer would let the axes span single faces
_FOLDS = 8
_KEPT, _KEPT_BY_LAYOUT_ALONE = 0.992, 0.995  # of held-out faces, half of them noisy
_ROOM_GIVEN = 0.25  # of any gap from there to the most face-like pattern. Photographs lie in its further half.
_BATCH = 32
_REFERENCE_BACKBONE = "mobilenetv3_large_100"
_DEFECT_TAIL = 0.005  # the fraction of training faces that have no say in a defect's limit
_DEFECT_LIMITS: dict[str, Callable[[float], float]] = {  # from the largest value of the other training faces
    "cut_off": lambda overhang: max(0.1, overhang),
    "too_wide": lambda aspect: 1.6 * aspect,
    "too_tall": lambda aspect: 1.6 * aspect,
    "depth_holes": lambda fraction: 2 * fraction + 0.005,
}


class _FaceFeatures(NamedTuple):
    rows: np.ndarray
    is_moved: np.ndarray
    features: list[Tensor]


def fit_guard(
    data: CaptureDataModule,
    published: nn.Module | None,
    network: nn.Module,
    device: torch.device,
    cached: CachedFeatures | None = None,
) -> InputValidator:
    """`published` is a pretrained timm network that training has not changed, or an earlier guard's copy of one.

    Without one, `_REFERENCE_BACKBONE` takes its role, so that the refusals do not depend on the scoring network.
    `cached` are the features of `network`, if that is frozen and the caller has them.
    """
    if data.modality.is_like_photographs and is_foundation(network) and network.frozen.is_pretrained:
        guard, lender = data.modality.make_guard(None), cached or CachedFeatures(network, data)
        guard.likeness = OODDetector(is_lent=True)
    else:
        guard, lender = data.modality.make_guard(_build_frozen_features(data, published)), None
    guard.to(device).eval()
    records = data.crops.records[data.rows("train")]
    lowest, highest = data.modality.peak_limits(peaks_of(data), data.crops.depth)
    guard.lowest_peak.copy_(torch.tensor(lowest))
    guard.highest_peak.copy_(torch.tensor(highest))
    # Beyond the model's own size, more pixels add nothing that a smaller face would lack.
    guard.least_side.fill_(min(np.quantile(records["side"], 0.01) / 4, data.cropping.image_size / 2))
    guard.least_consistency.fill_(min(MIN_CONSISTENCY, np.quantile(records["consistency"], 0.01, method="lower") / 2))
    usual_defects = np.quantile(records["defects"], 1 - _DEFECT_TAIL, axis=0)
    # Attacks that were held half out of the frame in training must not make that acceptable.
    overhangs = records["defects"][data.manifest.is_bona_fide[data.rows("train")], DEFECTS.index("cut_off")]
    usual_defects[DEFECTS.index("cut_off")] = np.quantile(overhangs, 1 - _DEFECT_TAIL)
    guard.max_defects.copy_(
        torch.tensor([_DEFECT_LIMITS[name](usual) for name, usual in zip(DEFECTS, usual_defects, strict=True)])
    )
    with full_precision(device):
        guard.most_strangeness.copy_(_fit_likeness(guard.likeness, data, lender, device))
    return guard


def _build_frozen_features(data: CaptureDataModule, published: Any) -> Any:
    """The `FrozenFeatures` for `OODDetector`. None leaves it the layout alone, which a run's caveats then say."""
    if not data.modality.is_like_photographs:
        return None
    if published is None:
        try:
            with torch.random.fork_rng(devices=[]):
                published = build_network(_REFERENCE_BACKBONE)
        except PadError:  # a model that has no pretrained weights must train without a connection too
            say(f"Cannot download {_REFERENCE_BACKBONE} for the refusals, so they will pass more images with no face.")
            return None
    if not is_timm(published):
        return published
    return FrozenFeatures(published, choose_feature_size(published, data.cropping.image_size))


def peaks_of(data: CaptureDataModule) -> list[Any]:
    """The highest level of the darkest and of the brightest training crop: two numbers, or two for each stream."""
    peaks = data.crops.records["high"][data.rows("train")]
    return [peaks.min(0).tolist(), peaks.max(0).tolist()]


def _fit_likeness(
    likeness: OODDetector, data: CaptureDataModule, lender: CachedFeatures | None, device: torch.device
) -> Tensor:
    """Returns the limit of strangeness, from faces whose people were left out of the fit, as new people's will be."""
    # A cache fills best in one go. Otherwise only a batch at a time needs to be at full size.
    parts = [faceless_patterns()] if lender else faceless_patterns().split(_BATCH)
    pictures = (resize(part.to(device), data.cropping.image_size) for part in parts)
    patterns = _joined(
        likeness.features(part, lender.view(lender.of_pictures(part)) if lender else None) for part in pictures
    )
    for gaussian, own in zip(likeness.patterns, patterns, strict=True):
        gaussian.fit(own, _MOST_RANK)  # type: ignore[operator]

    def faces(split: str, most: int, moved_share: float) -> _FaceFeatures:
        if lender:
            return _cached_faces(lender, data.rows(split)[: most // 2], bool(moved_share))
        rows = _repeated(data.rows(split), most)
        is_moved = np.random.default_rng(0).random(len(rows)) < moved_share
        return _FaceFeatures(rows, is_moved, _joined(map(likeness.features, _pictures(data, rows, is_moved, device))))

    rows, is_moved, features = faces("train", _TRAINING_PICTURES, 1 / 3)

    def fit_faces(chosen: np.ndarray) -> None:
        rank = int(np.clip(len(set(rows[chosen])) // _FACES_PER_AXIS, 1, _MOST_RANK))
        for gaussian, own in zip(likeness.faces, _select(features, chosen), strict=True):
            gaussian.fit(own, rank)  # type: ignore[operator]

    folds = data.manifest.cells["participant"].iloc[rows].factorize()[0] % _FOLDS
    held_out, shares = [], np.bincount(folds) / len(folds)
    # Without a group that holds much of the data, such as one camera's, the fit is far poorer than the final one.
    for fold in np.flatnonzero(shares < np.clip(2 * np.median(shares), 0.25, 0.6)):
        fit_faces(folds != fold)
        held_out.append(likeness.strangeness(_select(features, (folds == fold) & ~is_moved)))
    fit_faces(folds >= 0)
    if len(data.rows("val")):
        held_out.append(likeness.strangeness(faces("val", _VALIDATION_PICTURES, 0).features))
    held_out = held_out or [likeness.strangeness(features)]  # if all of it is one person
    limit = torch.cat(held_out).quantile(_KEPT_BY_LAYOUT_ALONE if likeness.has_layout_alone else _KEPT)
    return limit + _ROOM_GIVEN * (likeness.strangeness(patterns).min() - limit).clamp(min=0)


def _repeated(rows: np.ndarray, most: int) -> np.ndarray:
    """A random sample, since rows come in the order of their digests; or all of them, several times."""
    return np.resize(rows, min(most, _MOST_VARIANTS * len(rows)))


def _pictures(
    data: CaptureDataModule, rows: np.ndarray, is_moved: np.ndarray, device: torch.device
) -> Iterator[Tensor]:
    """Faces, half of them under a noise. The moved ones are framed and exposed as another camera might."""
    for start in range(0, len(rows), _BATCH):
        part = rows[start : start + _BATCH]
        batches = [data.batch(request, device) for request in data.requests(part, Treatment())]
        images = torch.cat(
            [picture(batch.images, batch.source.crops, data.modality.face_channels) for batch in batches]
        )
        keys = data.sample_keys[part] + np.arange(start, start + len(part), dtype=np.uint64)
        framing, exposure, noise = (Draws.from_keys(mix(keys, salt)) for salt in range(3))
        moves = to_device(is_moved[start : start + _BATCH], device, torch.bool).view(-1, 1, 1, 1)
        images = torch.where(moves, bsc(geometric(images, framing), exposure), images)
        yield apply_noises(images, pick_noises(noise, p=0.5), noise)


def _cached_faces(lender: CachedFeatures, rows: np.ndarray, with_moved: bool) -> _FaceFeatures:
    """Each face clean, noisy and perhaps moved, in the views that a frozen network's cache holds anyway."""
    data, parts = lender.data, []
    noisy, moved = data.treatment("test_noisy"), Treatment("robust", data.test_noises, is_training=True)
    treatments = [Treatment(), noisy, *([moved] if with_moved and moved.policy in data.modality.policies else [])]
    for treatment in treatments:
        keys = data.view_keys(rows, 0) if treatment.is_training else data.evaluation_keys(rows)
        views = lender.view(lender.treated(rows, keys, treatment))
        parts.append([unit(lender.layouts(rows, keys, treatment)), unit(views)])
    is_moved = np.repeat([own.is_training for own in treatments], len(rows))
    return _FaceFeatures(np.tile(rows, len(treatments)), is_moved, _joined(parts))


def _joined(batches: Iterable[list[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def _select(features: Sequence[Tensor], chosen: np.ndarray) -> list[Tensor]:
    index = to_device(np.flatnonzero(chosen), features[0].device, torch.int64)
    return [own.index_select(0, index) for own in features]

"""The test samples that runs got most wrong, and where their networks look. It shows faces, so only on request."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import ceil

import cv2
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pad.capture.cropper import Cropper
from pad.capture.records import Capture
from pad.checkpoints.model import TrainedModel, read_checkpoint, read_cropping
from pad.checkpoints.parts import restore_modality
from pad.config.data import manifest_of
from pad.config.run import Run
from pad.data.cache.crop_cache import frame_in
from pad.data.manifest.manifest import Manifest, captures_of
from pad.errors import PadError
from pad.modalities import Modality
from pad.models.detectors import build_detector
from pad.report.render.elements import Section
from pad.report.render.page import data_url
from pad.runs.scores import trials_of
from pad.utils.console import progress

_ERRORS_PER_CLASS, _OTHERS_PER_CLASS = 12, 4
_FOR_BONA_FIDE, _FOR_ATTACK = (0.1, 0.45, 1.0), (1.0, 0.25, 0.0)  # blue and red
_LEGEND = (
    "Beside each face is a map of where the network looks, made by covering one part at a time. Blue parts speak for "
    "bona fide and red parts for an attack. Each caption gives the face's score, and the change of score that the "
    "map's strongest colour stands for. Strong colour on the background may point to a shortcut. A cue that is spread "
    "over the whole crop shows only weakly."
)
_NO_MAPS = "The network is your own. Add --trust-code to see where it looks, which runs its code."
_STEPS = 7  # covers along each side, with the first and the last on the edge
_COVERS_AT_ONCE = 16


@torch.no_grad()
def occlusion_map(score: Callable[[Tensor], Tensor], image: Tensor) -> Tensor:
    """(H, W): how far the score of a (C, H, W) image falls when the surroundings of each pixel are covered.

    A positive part speaks for bona fide, and a negative one for an attack. `score` maps (B, C, H, W) to (B,).
    """
    down, across = (_profiles(side).to(image) for side in image.shape[1:])
    covers = (down[:, None, :, None] * across[None, :, None, :]).flatten(0, 1)
    plain = image.mean((1, 2), keepdim=True)
    covered = torch.cat([score(image.lerp(plain, part[:, None])) for part in covers.split(_COVERS_AT_ONCE)])
    falls = (score(image[None]) - covered).nan_to_num(0, 0, 0).to(image)
    return (falls[:, None, None] * covers).sum(0) / covers.sum(0)


def _profiles(side: int) -> Tensor:
    """(steps, side). A cover fades out, since a hard edge would itself be evidence to a network that reads edges."""
    distances = (torch.linspace(0, _STEPS - 1, side) - torch.arange(_STEPS)[:, None]).abs()
    return (2 - 2 * distances).clamp(0, 1)


def gallery_sections(runs: Sequence[Run], trust_code: bool) -> list[Section]:
    """Several runs share the places. Each face is shown with the network that tested it."""
    runs = runs[:_ERRORS_PER_CLASS]
    faces: dict[bool, list[tuple[str, str]]] = {True: [], False: []}
    has_maps = False
    for run in runs:
        chosen = _chosen(run, len(runs))
        entry = read_checkpoint(run.model)["model"]
        modality = restore_modality(entry["modality"], run.model, trust_code)
        has_maps = trust_code or "name" in entry["network"]
        scorer = TrainedModel.load(run.model, trust_code, "auto").scorer if has_maps else None
        cropper = Cropper(modality, read_cropping(entry), partial(build_detector, yunet=entry["yunet"]))
        crops = list(_crops(cropper, manifest_of(run.config, modality), chosen["test_label"]))
        for sample, crop in progress(list(zip(chosen.itertuples(), crops, strict=True)), "Gallery"):
            picture = _picture(modality, crop)
            kind = "bona fide" if sample.is_bonafide else sample.attack_type
            caption = (
                f"{kind} {'accepted' if sample.is_bonafide != sample.is_wrong else 'rejected'}, {sample.score:.2f}"
            )
            if scorer:
                image = scorer.levels(crop.to(scorer.threshold.device))[0]
                falls = occlusion_map(scorer.unguarded, image).cpu().numpy()
                picture, caption = _with_map(picture, falls), f"{caption} (map up to {abs(falls).max():.2g})"
            content = cv2.imencode(".png", np.rint(255 * picture[..., ::-1]).astype(np.uint8))[1].tobytes()
            faces[sample.is_wrong].append((f"{caption}: {sample.test_label}", data_url(content, "png")))
    for own in faces.values():
        own.sort(key=lambda face: not face[0].startswith("bona fide"))
    split = "test" if runs[0].result["test"] else "validation"
    text = f"These {split} samples were judged rightly. {_LEGEND if has_maps else _NO_MAPS}"
    sections = [Section("Where the network looks", text=text, faces=faces[False])]
    if split == "test":
        sections.append(Section("Worst errors", text="" if faces[True] else "There are none.", faces=faces[True]))
    return sections


def _chosen(run: Run, shares: int) -> pd.DataFrame:
    """Some right decisions, spread over the people, and the worst errors of the test."""
    scores, threshold = run.scores("test" if run.result["test"] else "val"), run.result["threshold"]
    scores = scores.assign(is_wrong=trials_of(scores).wrong(threshold)).dropna(subset="score")
    wrong, right = scores[scores["is_wrong"]], scores[~scores["is_wrong"]].sample(frac=1, random_state=0)
    right = right.iloc[np.argsort(right.groupby(["claimed_id", "is_bonafide"]).cumcount().to_numpy(), kind="stable")]
    wrong = wrong.iloc[np.argsort(-(wrong["score"] - threshold).abs().to_numpy())]
    counts = (right, _OTHERS_PER_CLASS), (wrong, _ERRORS_PER_CLASS if run.result["test"] else 0)
    return pd.concat(own.groupby("is_bonafide").head(ceil(count / shares)) for own, count in counts)


def _crops(cropper: Cropper, manifest: Manifest, names: pd.Series) -> Iterator[Tensor]:
    """Each is (1, C, H, W), in raw levels."""
    places = {name: row for row, name in enumerate(manifest.names)}
    for name, crop in zip(names, cropper((_capture(manifest, places, name) for name in names), list), strict=True):
        if crop.pixels is None:
            raise PadError(f"{crop.error or name}: restore the image, or leave the gallery out.")
        yield torch.from_numpy(crop.pixels[None].astype(np.float32))


def _capture(manifest: Manifest, places: dict[str, int], name: str) -> Capture:
    file, frame = (name, -1) if name in places else frame_in(name)
    if file not in places:
        raise PadError(f"{manifest.path} no longer lists {name}. Restore it, or leave the gallery out.")
    (capture,) = captures_of(manifest, np.array([places[file]]))
    return capture if frame < 0 else capture.frame(frame)


def _picture(modality: Modality, crop: Tensor) -> np.ndarray:
    """(H, W, 3) in [0, 1], with any streams side by side."""
    streams = [own - own.min() for own in modality.separate(crop)]
    shown = modality.shown(torch.cat([own / own.max().clamp(min=1e-12) for own in streams], 1))[0].numpy()
    return np.atleast_3d(shown) * np.ones(3, np.float32)


def _with_map(picture: np.ndarray, falls: np.ndarray) -> np.ndarray:
    """The picture, and after it the first of its streams in grey under the map."""
    height = len(picture)
    strength = cv2.resize(falls / max(abs(falls).max(), 1e-12), (height, height))[..., None]
    grey, opacity = picture[:, :height].mean(2, keepdims=True), 0.7 * abs(strength)
    return np.hstack([picture, grey * (1 - opacity) + opacity * np.where(strength > 0, _FOR_BONA_FIDE, _FOR_ATTACK)])

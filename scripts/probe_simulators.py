"""The probes in docs/simulated.md: `python -m scripts.probe_simulators nir|mwir [SEED]`.

They fit scikit-learn models on fixed features, in folds over people, so that one cause at a time can be taken away.
"""

import sys
from itertools import product

import cv2
import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import Tensor

from pad.capture.cropping import square_window
from pad.models.blocks import GREY_LEVELS, gradient_block_max
from pad.models.levels import PolarizationLevels
from pad.polarization import dolp, register
from pad.simulate import mwir, nir
from pad.simulate.head import Person

PEOPLE, FOLDS = 30, 7


def captures(seed: int, kinds: int, frames: int) -> tuple[np.ndarray, list[tuple[Person, np.random.Generator]]]:
    """The person, kind and frame of each capture, and the draws that `pad simulate` gives it."""
    jobs = list(product(range(PEOPLE), range(kinds), range(frames)))
    draws = [
        (Person.draw(np.random.default_rng([seed, number])), np.random.default_rng([seed, number, kind + 1, frame]))
        for number, kind, frame in jobs
    ]
    return np.array(jobs).T, draws


def cropped(frames: np.ndarray, box: list[int], margin: float, size: int) -> np.ndarray:
    window = square_window(np.array(box), frames[0].shape, margin)
    return np.stack([cv2.resize(np.float32(own[window]), (size, size), None, 0, 0, cv2.INTER_AREA) for own in frames])


def equal_error_rate(is_bona_fide: np.ndarray, scores: np.ndarray) -> float:
    accepted, passed, _ = roc_curve(is_bona_fide, scores, drop_intermediate=False)
    return float(100 * np.interp(0, accepted + passed - 1, accepted))


def probe_mwir(seed: int) -> None:
    (people, kinds, frames), draws = captures(seed, 2, 6)
    ideal, recorded = [], []
    for kind, frame, (person, rng) in zip(kinds, frames, draws, strict=True):
        scenes, box = mwir.ideal_frames(person, mwir.PRESENTATIONS[kind], frame % 2 == 1, rng)
        aligned = register(torch.from_numpy(np.stack(mwir.recorded(scenes, rng)).astype(np.float32))).frames
        ideal.append(cropped(np.stack(scenes), box, 0, 196))
        recorded.append(cropped(aligned.numpy(), box, 0, 196))

    def show(title: str, images: Tensor, c1: float = 0.07) -> None:
        features = gradient_block_max(GREY_LEVELS * images.clamp(0, 1), c1=c1).numpy()
        svm, folds = make_pipeline(StandardScaler(), SVC(C=10)), PredefinedSplit(people % FOLDS)
        scores = cross_val_predict(svm, features, kinds == 0, cv=folds, method="decision_function")
        parts = (frames >= 0, frames % 2 == 0, frames % 2 == 1)
        print(f"{title:44}", *(f"{equal_error_rate(kinds[own] == 0, scores[own]):7.1f}" for own in parts))

    print(f"{'EER of the SVM (%)':44}     all  normal  warmed")
    for name, stack in (("recorded", recorded), ("ideal", ideal)):
        crops = torch.from_numpy(np.stack(stack))
        sample = crops[..., ::3, ::3]
        up_to_rim = dolp(crops) / dolp(sample).quantile(0.995)
        show(f"{name}, dolp, scaled up to the rim", up_to_rim)
        show(f"{name}, dolp, scaled up to the rim, no gate", up_to_rim, c1=2.5)
        for representation in ("dolp", "s0"):
            (levels := PolarizationLevels(representation)).fit(sample)
            show(f"{name}, {representation}", levels(crops))
            show(f"{name}, {representation}, no gate", levels(crops), c1=2.5)


def cheek_contrast(crop: np.ndarray) -> float:
    """Of the fine texture in a 112 px crop: a robust deviation, in percent of the local level."""
    smooth = cv2.GaussianBlur(crop, (0, 0), 1.5)
    detail = np.abs(crop - smooth) / np.maximum(smooth, 1)
    return float(148 * np.median(detail[58:80, np.r_[30:44, 68:82]]))


def probe_nir(seed: int) -> None:
    (people, kinds, frames), draws = captures(seed, 4, 12)
    is_bona_fide, crops = kinds == 0, []
    for kind, frame, (person, rng) in zip(kinds, frames, draws, strict=True):
        images, box, _ = nir.render(person, nir.PRESENTATIONS[kind], frame, rng)
        crops.append(cropped(np.stack(images), box, 0.1, 112))
    contrast = np.array([cheek_contrast(crop[0]) for crop in crops])
    for name, own in (("bona fide", is_bona_fide), ("attacks", ~is_bona_fide)):
        print(f"cheek contrast of {name}, 5th to 95th percentile:", np.percentile(contrast[own], [5, 95]).round(1))
    print(f"AUC of a smooth cheek: {roc_auc_score(is_bona_fide, -contrast):.2f}")
    print(f"AUC of mean brightness: {roc_auc_score(is_bona_fide, np.mean(crops, (1, 2, 3))):.2f}")

    network = timm.create_model("mobilenetv3_large_100", pretrained=True, features_only=True, in_chans=1).eval()
    with torch.no_grad():
        parts = ((torch.from_numpy(np.stack(crops)) / 255 - 0.45) / 0.225).split(32)
        features = np.vstack([np.hstack([stage.mean((2, 3)) for stage in network(part)[1:]]) for part in parts])

    def fitted(rows: np.ndarray, targets: np.ndarray) -> Pipeline:
        head = LogisticRegression(C=0.1, max_iter=300, class_weight="balanced")
        return make_pipeline(StandardScaler(), head).fit(features[rows], targets[rows])

    known, new = is_bona_fide & (frames < 8), is_bona_fide & (frames >= 8)
    print(f"people recognised in new captures: {100 * fitted(known, people).score(features[new], people[new]):.0f}%")
    errors: dict[str, list[float]] = {"everybody": [], "half of the people": [], "no contrast": []}
    for fold in range(FOLDS):
        is_tested = people % FOLDS == fold
        is_chosen = np.isin(people, np.random.default_rng(fold).permutation(np.unique(people[~is_tested]))[::2])
        for name, kept in zip(errors, (True, is_chosen, is_chosen == is_bona_fide), strict=True):
            is_wrong = fitted(~is_tested & kept, is_bona_fide).predict(features) != is_bona_fide
            errors[name] += [is_wrong[is_tested & own].mean() for own in (is_bona_fide, ~is_bona_fide)]
    for name, own in errors.items():
        print(f"HTER, trained on {name}: {100 * np.mean(own):.1f}%")


if __name__ == "__main__":
    {"nir": probe_nir, "mwir": probe_mwir}[sys.argv[1]](int(sys.argv[2]) if sys.argv[2:] else 0)

"""The shortcut audit: classifiers that know only a crop's brightness, or only its border."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pad.data.cache.crop_cache import Crops
from pad.datamodules import CaptureDataModule
from pad.modalities import Modality
from pad.models.preprocessing import middle
from pad.rates import Trials, choose_threshold

_MOST_PER_CLASS = 2000  # more would not change so simple a fit, and each has to be read
_BENDS = (0.25, 0.5, 0.75)
_RIDGE = 0.03
_BORDER_SHARE = 16  # the border is the side over this
_PIECES = 3  # of each edge
_LEVELS_AT_ONCE = 1 << 20


class ShortcutClassifier:
    """Ridge regression on the label, with the classes weighted equally, so that a score of 0 lies between them.

    It may bend at each feature's quartiles, since one attack can be darker than a face and another brighter. The terms
    are hinges, since the penalty on `SplineTransformer`'s B-splines would give other scores.
    """

    def __init__(self, features: np.ndarray, is_bona_fide: np.ndarray) -> None:
        from sklearn.linear_model import RidgeClassifier  # 0.2 s to import, and only the audit needs it

        self.low, self.high, *self.bends = np.quantile(features, (0, 1, *_BENDS), axis=0)
        self.spread = np.where(self.high > self.low, features.std(0), 1)
        self.ridge = RidgeClassifier(_RIDGE * len(features), class_weight="balanced")
        self.ridge.fit(self.terms(features), is_bona_fide)

    def terms(self, features: np.ndarray) -> np.ndarray:
        inside = features.clip(self.low, self.high)  # nothing is known of what lies beyond
        return np.hstack([(inside - bend).clip(min=0) / self.spread for bend in (self.low, *self.bends)])

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(self.ridge.decision_function(self.terms(features)))


def audit(data: CaptureDataModule) -> pd.DataFrame:
    """The measurements and shortcut scores of each test sample, in the order of the score file.

    A shortcut accepts at 0. It is fitted on the training split, and cut at equal error rates on the validation split
    if that has both classes.
    """
    is_bona_fide, tested = data.manifest.is_bona_fide, data.rows("test")
    train, val = (_some_of_each_class(data.rows(split), is_bona_fide) for split in ("train", "val"))
    table = pd.DataFrame({"test_label": data.manifest.names.to_numpy()})
    if len(tested):
        rows = np.concatenate([train, val, tested])
        ends = [len(train), len(train) + len(val)]
        measures = measure(data.crops, data.modality, rows)
        columns = {
            "brightness": measures.brightness[ends[1] :],
            "sharpness": measures.sharpness[ends[1] :],
            "face_size": data.crops.records["side"][tested].astype(float),
        }
        for name, features in (("brightness", measures.brightness[:, None]), ("border", measures.border)):
            if len(set(is_bona_fide[train])) == 2:
                classifier = ShortcutClassifier(features[: ends[0]], is_bona_fide[train])
                _, on_val, on_test = np.split(classifier(features), ends)
                threshold = choose_threshold(Trials(on_val, (~is_bona_fide[val]).astype(int)))
                columns[f"{name}_score"] = on_test - np.nan_to_num(threshold)
        table = table.join(pd.DataFrame(columns, tested).astype(np.float32))
    return table[data.splits == "test"]


def _some_of_each_class(rows: np.ndarray, is_bona_fide: np.ndarray) -> np.ndarray:
    """The rows are in the order of their hashes, so the first ones are a fair sample."""
    return np.concatenate([rows[is_bona_fide[rows] == label][:_MOST_PER_CLASS] for label in (True, False)])


class CropStatistics(NamedTuple):
    brightness: np.ndarray  # (N,): the mean level
    sharpness: np.ndarray  # (N,): fine detail in the middle, in percent of the contrast there
    border: np.ndarray  # (N, features): the level and roughness of each piece of each stream's border


def measure(crops: Crops, modality: Modality, rows: np.ndarray) -> CropStatistics:
    """For one or more acquired rows. Brightness and sharpness are those of the first stream that is not depth."""
    step, parts = max(1, _LEVELS_AT_ONCE // int(np.prod(crops.shape))), []
    for start in range(0, len(rows), step):
        streams = modality.separate(crops.read(rows[start : start + step]).float())
        # The mean of four polarizer frames is the ordinary thermal image.
        greys = [own[:, 0] if own.shape[1] == 1 else own.mean(1) for own in streams]
        face = greys[next(iter(modality.light_streams), 0)]
        parts.append((face.mean((1, 2)), _sharpness(face), torch.cat([_border(grey) for grey in greys], 1)))
    return CropStatistics(*(torch.cat(own).double().numpy() for own in zip(*parts, strict=True)))


def _sharpness(images: Tensor) -> Tensor:
    """The Laplacian's deviation over the image's, so that gain and offset have no say."""
    face = middle(images)
    face = face - face.mean((1, 2), keepdim=True)
    detail = face[:, :-2, 1:-1] + face[:, 2:, 1:-1] + face[:, 1:-1, :-2] + face[:, 1:-1, 2:] - 4 * face[:, 1:-1, 1:-1]
    return 100 * (detail.square().mean((1, 2)) / face.square().mean((1, 2)).clamp(min=1e-30)).sqrt()


def _border(images: Tensor) -> Tensor:
    width = max(1, images.shape[1] // _BORDER_SHARE)
    edges = torch.stack([images[:, :width], images[:, -width:], images[..., :width].mT, images[..., -width:].mT], 1)
    profiles = edges.mean(2), edges.diff(dim=3).abs().mean(2)
    return torch.cat([piece.mean(2) for profile in profiles for piece in profile.tensor_split(_PIECES, 2)], 1)

"""The stock recipe: decode each file, AlbumentationsX, three-channel timm and Lightning's defaults."""

import logging
import time
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import cv2
import lightning
import numpy as np
import pandas as pd
import timm
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_curve
from torch.utils.data import DataLoader, Dataset

from scripts.bench.peers import albumentations_mix

EPOCHS, SIZE = 8, 224
_BEST_WORKERS = 0  # on two cores; the benchmark `epoch` tries each count


class Faces(Dataset):
    def __init__(self, rows: pd.DataFrame, folder: Path, size: int, augments: bool = True) -> None:
        self.rows, self.folder, self.size = rows.to_dict("records"), folder, size
        self.augment = albumentations_mix(p=0.5) if augments else dict

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, float]:
        row = self.rows[index]
        image = cv2.imread(str(self.folder / row["path"]), cv2.IMREAD_COLOR_RGB)
        if "x1" in row:
            image = image[row["y1"] : row["y2"], row["x1"] : row["x2"]]
        image = self.augment(image=cv2.resize(image, (self.size, self.size)))["image"]
        return (torch.from_numpy(image).permute(2, 0, 1) / 255 - 0.45) / 0.225, float(row["label"] == "bona_fide")


class Classifier(lightning.LightningModule):
    def __init__(self, pretrained: bool = False) -> None:
        super().__init__()
        self.model, self.starts = timm.create_model("mobilenetv3_large_100", pretrained, num_classes=1), []

    def training_step(self, batch: Any, _: int) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(self.model(batch[0])[:, 0], batch[1].float())

    def validation_step(self, batch: Any, index: int) -> None:
        self.log("val_loss", self.training_step(batch, index))

    def on_train_epoch_start(self) -> None:
        self.starts.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def second_epoch(manifest: Path, run: Path, workers: int, accelerator: str, size: int) -> float:
    """Seconds, with validation and checkpoint, on the split of our `run`."""
    rows = pd.read_csv(manifest).merge(pd.read_csv(run / "split.csv"))
    train, val = (Faces(rows[rows["split"] == split], manifest.parent, size) for split in ("train", "val"))
    model = Classifier()
    _fit(model, train, val, workers, accelerator=accelerator, max_epochs=2, default_root_dir=run / "stock")
    return time.perf_counter() - model.starts[1]


class Validated(Classifier):
    """From ImageNet's weights. It notes each validation's EER, and keeps the best weights and their threshold."""

    def __init__(self, stops_when_perfect: bool) -> None:
        super().__init__(pretrained=True)
        self.stops_when_perfect = stops_when_perfect  # no later epoch could be better
        self.history: list[tuple[float, float]] = []  # the clock and the EER
        self.batches: list[torch.Tensor] = []

    def validation_step(self, batch: Any, index: int) -> None:
        self.batches.append(torch.stack([self.model(batch[0])[:, 0], batch[1].float()]))

    def on_validation_epoch_end(self) -> None:
        (scores, labels), self.batches = torch.cat(self.batches, 1).numpy(), []
        if self.trainer.sanity_checking:
            return
        eer, threshold = equal_error(scores, labels > 0)
        if all(eer < earlier for _, earlier in self.history):
            self.best, self.threshold = deepcopy(self.model), threshold
        self.history.append((time.time(), eer))
        self.trainer.should_stop = self.stops_when_perfect and not eer


def equal_error(scores: np.ndarray, is_bona_fide: np.ndarray) -> tuple[float, float]:
    """The EER and its threshold."""
    accepted_attacks, accepted_bona_fide, thresholds = roc_curve(is_bona_fide, scores, drop_intermediate=False)
    point = np.abs(accepted_attacks + accepted_bona_fide - 1).argmin()
    threshold = thresholds[point : point + 2].mean()
    return float(accepted_attacks[point] + 1 - accepted_bona_fide[point]) / 2, float(threshold)


def validation_history(rows: pd.DataFrame, folder: Path) -> list[tuple[float, float]]:
    return _trained(rows, folder, stops_when_perfect=True).history


@torch.no_grad()
def pooled_hter(folds: list[pd.DataFrame], folder: Path) -> float:
    """Each fold's test split is decided by its best epoch, at that epoch's threshold."""
    decisions = []
    for rows in folds:
        with torch.enable_grad():
            model = _trained(rows, folder)
        for images, labels in DataLoader(Faces(rows.query("split == 'test'"), folder, SIZE, augments=False), 32):
            decisions.append(torch.stack([model.best.eval()(images)[:, 0] >= model.threshold, labels > 0]))
    is_accepted, is_bona_fide = torch.cat(decisions, 1).numpy()
    return float(is_accepted[~is_bona_fide].mean() + 1 - is_accepted[is_bona_fide].mean()) / 2


def _trained(rows: pd.DataFrame, folder: Path, stops_when_perfect: bool = False) -> Validated:
    lightning.seed_everything(0, verbose=False)
    train, val = (Faces(rows[rows["split"] == split], folder, SIZE, split == "train") for split in ("train", "val"))
    model = Validated(stops_when_perfect)
    _fit(model, train, val, _BEST_WORKERS, accelerator="cpu", max_epochs=EPOCHS, default_root_dir=folder / "stock")
    return model


def _fit(model: Classifier, train: Faces, val: Faces, workers: int, **settings: Any) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    trainer = lightning.Trainer(devices=1, enable_progress_bar=False, enable_model_summary=False, **settings)
    trainer.fit(model, DataLoader(train, 32, shuffle=True, drop_last=True, **options), DataLoader(val, 32, **options))

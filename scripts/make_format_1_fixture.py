"""Store small runs in format 1, for tests/test_stored_runs.py.

Run it from a checkout of commit fcc506a: `PYTHONPATH=. python PATH/make_format_1_fixture.py OUTPUT.zip`. The data is
simulated, and has faults that later releases refuse in new training.
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import pandas as pd
import torch

import pad
from pad.config import load_config
from pad.simulate import simulate
from pad.tasks import LivenessTask
from pad.train import train

COMMON = ["data.detector=none", "data.batch_size=8", "split.test=0.25", "wandb.mode=disabled", "run.report=false"]
MWIR = ["data.manifest=mwir/manifest.csv", "data.image_size=28", "model.block_size=7", "data.register=false"]
RUNS = {
    "nir": [
        "nir",
        "data.manifest=nir/manifest.csv",
        "data.image_size=32",
        "model.backbone=test_efficientnet",
        "model.pretrained=false",
        "trainer.max_epochs=2",
    ],
    "svm": ["mwir_svm", *MWIR],
    "head": ["mwir", *MWIR, "trainer.max_epochs=3"],
}


def write_small_crops(modality: str, source: Path, folder: Path) -> None:
    rows = pd.read_csv(simulate(modality, source, participants=8, frames=1))
    (folder / modality).mkdir()
    for column in rows.filter(regex="^path"):
        for index, row in rows.iterrows():
            crop = cv2.imread(source / row[column], cv2.IMREAD_UNCHANGED)[row.y1 : row.y2, row.x1 : row.x2]
            crop = cv2.resize(crop, (32, 32), interpolation=cv2.INTER_AREA).astype(np.uint16)
            if modality == "nir" and index % 8 == 0:
                crop[5, 5] = 2000
            rows.loc[index, column] = name = f"{index}{column.removeprefix('path')}.png"
            cv2.imwrite(folder / modality / name, crop)
    rows["participant"] = rows["participant"].replace({"sim0-01": "7", "sim0-02": "007"})
    rows["subset"] = np.resize(["train", "test"], len(rows))
    rows.drop(columns=["x1", "y1", "x2", "y2"]).to_csv(folder / modality / "manifest.csv", index=False)


def stop_in_second_epoch(task: LivenessTask) -> None:
    if task.current_epoch == 1:
        raise InterruptedError


def main(output: Path, work: Path) -> None:
    folder = work / "stored"
    folder.mkdir()
    for modality in ("nir", "mwir"):
        write_small_crops(modality, work / modality, folder)

    def train_run(name: str, run: str) -> None:
        recipe, *own = (part.replace("manifest=", f"manifest={folder}/") for part in RUNS[name])
        train(load_config(recipe, [*COMMON, *own, f"run.dir={folder / run}"]))

    predictions = {}
    for name, (recipe, *_) in RUNS.items():
        train_run(name, f"runs/{name}")
        (folder / "runs" / name / "last.ckpt").unlink(missing_ok=True)
        predictions[name] = pad.load(folder / "runs" / name).predict(folder / recipe.partition("_")[0] / "manifest.csv")
    with patch.object(LivenessTask, "on_train_epoch_start", stop_in_second_epoch), suppress(InterruptedError):
        train_run("head", "runs/stopped")
    commands = {name: [*own, *COMMON] for name, own in RUNS.items()}
    (folder / "expected.json").write_text(json.dumps({"commands": commands, "predictions": predictions}))
    for config in folder.glob("runs/*/config.yaml"):
        config.write_text(config.read_text().replace(str(folder), "FOLDER"))
    shutil.make_archive(str(output.with_suffix("")), "zip", folder)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work:
        main(Path(sys.argv[1]).absolute(), Path(work))

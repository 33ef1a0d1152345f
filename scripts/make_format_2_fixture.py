"""Store small runs, a sweep and ONNX files in format 2, for tests/test_stored_format_2.py.

Run it from a checkout of commit 43e02b8: `PYTHONPATH=. python PATH/make_format_2_fixture.py OUTPUT.zip`. The data is
simulated, and the networks have random weights.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import cv2
import pandas as pd
import timm
import torch
from lightning import Trainer

import pad
from pad.datamodules import NIRDataModule
from pad.simulate import simulate
from pad.tasks import LivenessTask

COMMON = ["data.detector=none", "data.batch_size=8", "wandb.mode=disabled", "run.report=false"]
NIR = ["data.manifest=nir/manifest.csv", "data.image_size=32"]
TIMM = ["model.backbone=test_efficientnet", "model.pretrained=false", "trainer.max_epochs=2"]
MWIR = ["data.manifest=mwir/manifest.csv", "data.image_size=28", "model.block_size=7", "data.register=false"]
MWIR += ["data.allow=[weak_polarization]"]  # the crops are not registered
COMMANDS = {
    "nir": ["nir", *NIR, *TIMM, *COMMON, "split.test=0.25"],
    "frozen": ["nir_foundation", *NIR, "model.backbone=test_vit", "model.weights=vit.pth", *COMMON, "split.test=0.25"],
    "component": ["nir_paper", *NIR, "model.network.class_path=stored_network.Tiny", "trainer.max_epochs=2", *COMMON],
    "svm": ["mwir_svm", *MWIR, *COMMON, "split.test=0.25"],
}
SWEEP = ["sweep", "folds.yaml", *MWIR, *COMMON, "run.dir=sweep"]
NETWORK = """from torch import nn


class Tiny(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(1, 4, 5, 4), nn.ReLU(), nn.Flatten(), nn.Linear(196, 1), nn.Flatten(0))
"""


def write_crops(modality: str, name: str, source_directory: Path, participant_count: int, seed: int) -> None:
    """Write 32 px crops and their manifest into the directory `name`. Attacks reuse two instruments."""
    rows = pd.read_csv(simulate(modality, source_directory, participant_count, frames=2, seed=seed))
    Path(name).mkdir()
    for column in rows.filter(regex="^path"):
        for index, row in rows.iterrows():
            frame = cv2.imread(source_directory / row[column], cv2.IMREAD_UNCHANGED)
            crop = cv2.resize(frame[row.y1 : row.y2, row.x1 : row.x2], (32, 32), interpolation=cv2.INTER_AREA)
            rows.loc[index, column] = file_name = f"{index}{column.removeprefix('path')}.png"
            cv2.imwrite(f"{name}/{file_name}", crop)
    instruments = "instrument-" + pd.Series(rows["participant"].factorize()[0] % 2).astype(str)
    rows["instrument"] = instruments.where(rows["label"] != "bona_fide", "")
    rows.drop(columns=["x1", "y1", "x2", "y2"]).to_csv(f"{name}/manifest.csv", index=False)


def write_vit_weights(path: str) -> None:
    """Random weights, rounded to a few values so that the archive compresses them."""
    torch.manual_seed(0)
    state = timm.create_model("test_vit").state_dict()
    torch.save({name: (32 * value).round() / 32 for name, value in state.items()}, path)


def stop_in_second_epoch(task: LivenessTask) -> None:
    if task.current_epoch == 1:
        raise InterruptedError


def run_command(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pad", *arguments], check=True)


def write_runs() -> None:
    for name, command in COMMANDS.items():
        pad.fit(*command, f"run.dir=runs/{name}")
    with patch.object(LivenessTask, "on_train_epoch_start", stop_in_second_epoch), suppress(InterruptedError):
        pad.fit(*COMMANDS["component"], "run.dir=runs/stopped")
    pad.calibrate("runs/frozen", "runs/calibrated", "data.manifest=door/manifest.csv", "run.report=false")
    run_command(*SWEEP)
    pad.finalize("sweep", "runs/final", "run.report=false")
    for name in ("calibrated", "component", "svm"):
        run_command("export", f"runs/{name}", "-o", f"{name}.onnx", "--trust-code")
    trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    data = NIRDataModule("nir/manifest.csv", detector="none", image_size=32, batch_size=8)
    trainer.fit(LivenessTask(sys.modules["stored_network"].Tiny(), freeze=0), data)
    trainer.save_checkpoint("trainer.ckpt")


def write_archive(output: Path, work_directory: Path) -> None:
    write_crops("nir", "nir", work_directory / "nir", 8, seed=0)
    write_crops("nir", "door", work_directory / "door", 3, seed=1)
    write_crops("mwir", "mwir", work_directory / "mwir", 8, seed=0)
    write_vit_weights("vit.pth")
    Path("stored_network.py").write_text(NETWORK)
    Path("folds.yaml").write_text("base: mwir_svm\nfolds: 2\n")
    write_runs()
    models = [
        *map(str, Path().glob("*.onnx")),
        "trainer.ckpt",
        *(str(file.parent) for file in Path().glob("runs/*/model.ckpt")),
    ]
    manifests = {model: f"{'mwir' if Path(model).stem in ('svm', 'final') else 'nir'}/manifest.csv" for model in models}
    predictions = {model: pad.load(model, trust_code=True).predict(manifests[model]) for model in models}
    expected = {"commands": COMMANDS, "sweep": SWEEP, "manifests": manifests, "predictions": predictions}
    Path("expected.json").write_text(json.dumps(expected))
    for file in Path().rglob("*"):
        is_spare = file.name in ("last.ckpt", "best.ckpt") and file.with_name("result.json").exists()
        if is_spare or file.suffix in (".pyc", ".log", ".html", ".pdf") or file.match("sweep/**/*.png"):
            file.unlink()
        elif file.suffix in (".yaml", ".json"):
            file.write_text(file.read_text().replace(str(Path.cwd()), "FOLDER"))
    shutil.make_archive(str(output.with_suffix("")), "zip")


if __name__ == "__main__":
    torch.set_num_threads(1)
    output_file = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as work:
        os.environ |= {"XDG_CACHE_HOME": work, "TORCH_HOME": work, "OMP_NUM_THREADS": "1"}
        os.environ["PYTHONPATH"] = str(Path.cwd())
        Path(work, "stored").mkdir()
        with chdir(Path(work, "stored")):
            write_archive(output_file, Path(work))

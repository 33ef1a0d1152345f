"""pad's data module and task under a Trainer of your own.

Usage: python examples/bare_trainer.py MANIFEST FOLDER [--backbone NAME] [--size PIXELS] [--epochs N] [--from-scratch]
"""

from argparse import ArgumentParser
from pathlib import Path

from kornia.augmentation import RandomHorizontalFlip
from lightning import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import pad
from pad.datamodules import NIRDataModule
from pad.tasks import LivenessTask


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="of face crops, or of frames with boxes")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backbone", default="mobilenetv3_large_100")
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--from-scratch", action="store_true")
    given = parser.parse_args()

    seed_everything(0)
    data = NIRDataModule(given.manifest, detector="none", image_size=given.size, transforms=[RandomHorizontalFlip()])
    task = LivenessTask(given.backbone, pretrained=not given.from_scratch, freeze=1)
    best = ModelCheckpoint(given.folder, "best", monitor="val/loss")
    trainer = Trainer(
        max_epochs=given.epochs,
        callbacks=[best, EarlyStopping("val/loss")],
        logger=CSVLogger(given.folder),
        log_every_n_steps=1,
    )
    trainer.fit(task, data)
    trainer.test(task, data, ckpt_path="best")

    if trainer.is_global_zero:
        model = pad.load(best.best_model_path)  # `pad predict` and `pad export` take this file too
        print(f"{best.best_model_path} accepts scores from {model.threshold:.3f} up.")


if __name__ == "__main__":
    main()

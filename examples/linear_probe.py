"""The frozen recipe `nir_foundation` under a Trainer of your own.

Usage: python examples/linear_probe.py MANIFEST DIRECTORY [--backbone NAME] [--size PIXELS] [--weights FILE]
"""

from argparse import ArgumentParser
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from pad.datamodules import NIRDataModule
from pad.tasks import LinearProbeTask


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="of face crops, or of frames with boxes")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--backbone", default="vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--size", type=int, default=168)
    parser.add_argument("--weights", type=Path, help="a local file, in place of the download")
    arguments = parser.parse_args()

    # With no validation split, inner folds of the training people give the threshold.
    data = NIRDataModule(arguments.manifest, detector="none", image_size=arguments.size, split={"val": 0})
    task = LinearProbeTask(arguments.backbone, weights=arguments.weights)
    checkpoint = ModelCheckpoint(arguments.directory, "probe")
    trainer = Trainer(max_epochs=1, devices=1, callbacks=[checkpoint], logger=CSVLogger(arguments.directory))
    trainer.fit(task, data)
    trainer.test(task, data)
    print(f"{checkpoint.best_model_path} accepts scores from {task.threshold:.3f} up.")


if __name__ == "__main__":
    main()

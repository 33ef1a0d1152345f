"""Face presentation-attack detection with infrared cameras."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from pad.utils.version import __version__

if TYPE_CHECKING:
    from pad.config.run import Run
    from pad.inference.predictor import Predictor

__all__ = ["__version__", "calibrate", "finalize", "fit", "load"]

# Each function imports what it needs, so that `import pad` does not import torch.


def fit(config: str | Path, *overrides: str, trust_code: bool = False) -> Run:
    """`pad train` from Python: train, continue or return the run that a recipe or YAML file describes.

    Example:
        run = pad.fit("nir", "data.manifest=manifest.csv", "data.detector=none")
        print(run.folder, run.result["test"]["acer"])
    """
    from pad.config import load_config
    from pad.train import train

    return train(load_config(config, overrides, trust_code))


def finalize(
    sweep: str | Path, output: str | Path, *overrides: str, arm: str | None = None, trust_code: bool = False
) -> Run:
    """`pad finalize` from Python: the model to ship, trained on everybody as one arm of a finished sweep was.

    Example:
        run = pad.finalize("runs/sweep-five", "runs/final")
        print(run.result["estimate"]["test"]["hter"])
    """
    from pad.workflows.finalize import finalize

    return finalize(Path(sweep).expanduser(), Path(output).expanduser(), overrides, arm, trust_code)


def calibrate(
    run: str | Path, output: str | Path, *overrides: str, adapt: bool = True, trust_code: bool = False
) -> Run:
    """`pad calibrate` from Python: a new run with the threshold for the camera of `data.manifest`.

    With `adapt`, a frozen backbone's head learns from the frames too, if they hold both classes.

    Example:
        run = pad.calibrate("runs/final", "runs/door", "data.manifest=door.csv")
    """
    from pad.workflows.calibrate import calibrate

    return calibrate(Path(run), Path(output).expanduser(), overrides, adapt, trust_code)


def load(
    run: str | Path,
    detector: str | None = None,
    device: str = "auto",
    *,
    trust_code: bool = False,
    rotate: int | None = None,
) -> Predictor:
    """Open a run's folder, any checkpoint that was written after a validation, or an exported ONNX file, to predict.

    An ONNX file runs on the CPU, and opens much sooner, since only its detector needs torch.
    `detector` and `rotate` stand in for the model's own.
    A model with the user's own network or modality imports that code, and only if `trust_code` allows it.
    """
    from pad.workflows.predict import load_predictor

    return load_predictor(Path(run).expanduser(), detector, device, trust_code, rotate)

"""A checkpoint from a user's own Trainer, in the role of a finished run."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pad.checkpoints.model import read_checkpoint, read_cropping
from pad.config import Config, build_config
from pad.config.run import Run
from pad.config.settings import declared
from pad.data.cache.fingerprints import file_digest
from pad.errors import PadError
from pad.labels import BLOCK_SVM
from pad.runs.directory import RunIdentity
from pad.runs.scores import COLUMNS
from pad.tasks.model_state import SeenImageRegistry
from pad.utils.components import files_of


def open_trained_run(path: Path) -> Run:
    """The finished run that `path` names, or else the checkpoint at `path`."""
    path = path.expanduser()
    return CheckpointRun(path) if path.is_file() and not path.with_name("run.json").exists() else Run.finished(path)


class CheckpointRun(Run):
    """Its `folder`, in which evaluations are saved, has the checkpoint's name without the suffix."""

    def __init__(self, path: Path) -> None:
        super().__init__(path.parent / path.stem)
        checkpoint = read_checkpoint(path)
        if "seen" not in checkpoint:
            raise PadError(f"{path} has no record of its training images. Give the folder of the run that made it.")
        self.model, self._parts = path, [checkpoint["model"][part] for part in ("network", "modality")]
        self.config = build_config(_recover_settings(checkpoint))
        self.identity = RunIdentity(f"{file_digest(path):016x}"[:12], data="", start="", code={})
        self.images = SeenImageRegistry()
        self.images.load_state_dict(checkpoint["seen"])

    @property
    def code_files(self) -> dict[str, Path]:
        return files_of(self._parts, [self.model.parent, Path()])

    def seen(self) -> pd.DataFrame:
        digests = self.images.digests
        rows = [(str(digest), split) for split in ("train", "val") for digest in digests[split]]
        return pd.DataFrame(rows, columns=["image_digest", "split"]).assign(participant="", data_name="", image_look="")

    def scores(self, block: str) -> pd.DataFrame:
        """A checkpoint holds none."""
        return pd.DataFrame(columns=COLUMNS).astype({"score": float})

    def find_test_rows(self, images: np.ndarray) -> np.ndarray | None:
        """The mask of the fit's test split, if the (N,) digests `images` hold all of that fit's training images."""
        train, test = self.images.digests["train"], self.images.digests["test"]
        return np.isin(images, test) if len(test) and np.isin(train, images).all() else None


def _recover_settings(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The settings that describe the model and its preprocessing. Those of training have their defaults."""
    entry, settings = checkpoint["model"], dict[str, Any]()
    loading = checkpoint.get("datamodule_hyper_parameters", {}) | read_cropping(entry)._asdict()
    for part, name_key, class_key in (("network", "model.backbone", "model.network"), ("modality", *["modality"] * 2)):
        if "name" in entry[part]:
            settings[name_key], loading = entry[part]["name"], loading | entry[part]["init_args"]
        else:
            settings[class_key] = entry[part]["class_path"].replace("__main__.", "main.")
    for key in declared(Config):
        section, _, name = key.partition(".")
        if section in ("data", "augment", "model") and name in loading:
            settings[key] = loading[name]
    if settings.get("model.backbone") == BLOCK_SVM:
        settings["augment.policy"] = "none"
    return settings | {"eval.criterion": checkpoint.get("hyper_parameters", {}).get("criterion", "eer")}

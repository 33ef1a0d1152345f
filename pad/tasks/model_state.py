"""What ties a task's model to its data and to one set of weights."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import xxhash
from torch import Tensor

from pad.checkpoints.io import PREFIX
from pad.checkpoints.model import TrainedModel
from pad.checkpoints.parts import describe
from pad.datamodules import CaptureDataModule
from pad.errors import PadError
from pad.labels import SPLITS
from pad.models import Scorer
from pad.models.detectors.yunet import yunet_file, yunet_weights
from pad.runs.directory import RunDirectory
from pad.tasks.refusals import peaks_of

_SCORING_KEYS = (f"{PREFIX}levels.", f"{PREFIX}network.")


class WeightSnapshot(NamedTuple):
    """A copy of the levels and the network on the host. Callbacks that average or prune change them unannounced."""

    state: dict[str, Any]
    digest: int

    @classmethod
    def from_state(cls, task_state: dict[str, Any]) -> Self:
        state = {name: value for name, value in task_state.items() if name.startswith(_SCORING_KEYS)}
        state |= {name: value.to("cpu", copy=True) for name, value in state.items() if isinstance(value, Tensor)}
        return cls(state, compute_weights_digest(state))


def compute_weights_digest(task_state: dict[str, Any]) -> int:
    digest = xxhash.xxh3_64()
    for name, value in sorted(task_state.items()):
        if name.startswith(_SCORING_KEYS) and isinstance(value, Tensor):
            digest.update(value.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.intdigest()


def build_untrained_model(scorer: Scorer, data: CaptureDataModule, **fields: Any) -> TrainedModel:
    """With the metadata of the training split, and any other `fields`."""
    rows, records, cropping, modality = data.rows("train"), data.crops.records, data.cropping, data.modality
    uncut_shapes = records["shape"][rows][records["shape"][rows].all(1)]
    max_aspect = (uncut_shapes.max(1) / uncut_shapes.min(1)).max(initial=1)
    has_boxes = not np.isnan(data.manifest.boxes[rows, 0]).any()
    # YuNet's weights travel with any model that may need them, unless that would take a needless download.
    has_yunet = yunet_file().exists() or (cropping.detector == "yunet" and not has_boxes)
    return TrainedModel(
        scorer,
        modality,
        cropping._replace(framing=data.framing),
        {"network": describe(scorer.network), "modality": describe(modality)},
        data.crops.depth,
        peaks_of(data),
        needs_boxes=has_boxes and cropping.detector != "yunet",
        yunet=yunet_weights() if has_yunet and "yunet" in modality.detectors else None,
        crop_shape=[float(uncut_shapes.max()), float(max_aspect)] if len(uncut_shapes) else None,
        needs_colour=modality.takes_colour and bool(records["has_colour"][rows].all()),
        needs_grey=not records["has_colour"][np.concatenate([rows, data.rows("val")])].any(),
        **fields,
    )


def validate_data(model: TrainedModel, data: CaptureDataModule) -> None:
    """Raise if `data` prepares its images otherwise than the model's training did."""
    is_cut = not data.crops.records["shape"][data.crops.acquired].all()  # ready-made crops get no margin
    margins = [max(0.0, cropping.effective_framing.margin) * is_cut for cropping in (model.cropping, data.cropping)]
    for name, trained, given in (
        ("modality", model.modality.name, data.modality.name),
        ("input", model.modality.frames, data.modality.frames),
        ("image_size", model.cropping.image_size, data.cropping.image_size),
        ("margin", *margins),
        ("depth", model.depth, data.crops.depth),
    ):
        if trained != given:
            raise PadError(f"This task was trained with {name} {trained}, but the data has {given}. Make them agree.")


class SeenImageRegistry:
    """64-bit digests of the pixels of each image in each split of a fit. They show nothing of a face."""

    def __init__(self) -> None:
        self.digests = {split: np.empty(0, np.uint64) for split in SPLITS}

    def add(self, split: str, data: CaptureDataModule) -> None:
        rows = np.flatnonzero(data.splits == split) if split == "test" else data.rows(split)  # refused ones are tested
        self._add(split, data.crops.records["image"][rows])

    def add_run(self, folder: Path) -> None:
        """A run's `model.ckpt` has none of its own, but its folder lists them."""
        if (folder / "seen.csv").exists():
            seen = RunDirectory(folder).seen().query("image_digest != ''")
            for split in self.digests:
                self._add(split, np.array(seen["image_digest"][seen["split"] == split].tolist(), np.uint64))

    def refuse_in(self, split: str, data: CaptureDataModule) -> None:
        earlier = [self.digests[own] for own in (("train",) if split == "val" else ("train", "val"))]
        count = np.isin(data.crops.records["image"][data.rows(split)], np.concatenate(earlier)).sum()
        if count and not data.split.allow_overlap:
            raise PadError(
                f"This task has learned from {count:,} of the images that this data module puts in its {split} split. "
                "Give the data module the manifest and the split of the training, or only new people."
            )

    def state_dict(self) -> dict[str, Tensor]:
        return {split: torch.from_numpy(own.view(np.int64)) for split, own in self.digests.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for split, own in state.items():
            self._add(split, own.numpy(force=True).view(np.uint64))

    def _add(self, split: str, digests: np.ndarray) -> None:
        self.digests[split] = np.union1d(self.digests[split], digests)

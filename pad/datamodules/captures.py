"""The data module: the cache, the split by person, and batches with their noise."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from lightning import LightningDataModule

from pad.augment import Draws
from pad.augment.draws import mix, to_device
from pad.augment.mixing import Transform
from pad.capture.cropper import Cropper
from pad.capture.cropping import Cropping, Framing
from pad.data.cache.crop_cache import Crops, cached_crops
from pad.data.cache.fingerprints import FingerprintedManifest, fingerprinted, row_digests
from pad.data.checks.leaks import duplicate_conflicts, identities
from pad.data.checks.validation import CheckFailure, image_doubts, latest_splits, manifest_doubts, record_doubts, settle
from pad.data.manifest.joining import Paths
from pad.data.manifest.manifest import Manifest, check_meanings
from pad.data.splits.groups import check_domain, check_grouping, read_grouped_manifest, regrouped
from pad.data.splits.settings import SplitRules, SplitSettings
from pad.data.splits.splitter import split_rows
from pad.datamodules.framing import measure_framing
from pad.datamodules.loaders import Batch, BatchRequest, CropStore, FixedLoader, LazyBatch, TrainingLoader
from pad.errors import PadError, listing
from pad.labels import CHECKS, DEFECTS
from pad.modalities import Modality, Treatment
from pad.modalities.base import NOISY_SHARE
from pad.models.detectors import build_detector
from pad.models.refusal.validator import CropInfo
from pad.runs.directory import RunDirectory
from pad.utils.validation import LIMITS, validate_arguments, validate_choice, validate_number

_VIEW_SALT = 2**32  # beyond every seed, so that no view has the draws of a test


class Subset(NamedTuple):
    """Samples to score, and what is done to them first."""

    rows: np.ndarray
    treatment: Treatment


class CaptureDataModule(LightningDataModule):
    """The captures of a manifest: checked, cropped once into a cache, and split by person.

    Its loaders yield `Batch`es on the task's device. Each evaluation sample has the same noise in every run.

    Args:
        manifest: the CSV file of captures, or a list of several.
        modality: the kind of camera.
        name, bona_fide_label, allow, detector, detector_size, rotate, frames_per_video, margin, image_size, batch_size,
            even_draws, cache_dir, workers: the `data.*` keys of those names.
        split: the `split.*` keys, such as `{"seed": 1, "test": 0.2}`.
        policy, without, severity: the `augment.*` keys of those names.
        noises: training noises, as names or as callables from images to images. None is all of the modality's.
        transforms: callables from (B, C, H, W) images to images, applied in training before the policy.
        seed: decides the order of samples, their noise and dropout. None is that of `seed_everything`, or else 0.
        eval_seed: decides each validation and test sample's noise.
        init_from: a finished run that the network starts from, whose people are kept out of the test split.
        accelerator: where faces are detected while no Trainer is attached.
    """

    splits: np.ndarray  # for each row of the manifest, once `setup` has run
    split_rules = SplitRules()
    tests_at_training_noise = False  # otherwise at the modality's default sizes
    # A task sets these for each of the Trainer's loops.
    balance_classes = True  # in `shares` and in a batch's weights
    is_augmented = True  # otherwise training and validation are clean
    fixed_views: list[BatchRequest] | None = None  # the batches of training, in place of shuffled ones
    predict_subset: Subset | None = None  # in place of the test split

    def __init__(
        self,
        manifest: Paths | Manifest,
        modality: Modality,
        *,
        name: str | None = None,
        bona_fide_label: str | None = None,
        allow: Sequence[str] | None = None,
        detector: str = "retinaface",
        detector_size: int | None = None,
        rotate: int = 0,
        frames_per_video: int | None = None,
        margin: float = 0.1,
        image_size: int = 224,
        batch_size: int = 32,
        even_draws: bool = False,
        cache_dir: str | Path | None = None,
        workers: int | None = None,
        split: Mapping[str, Any] | None = None,
        policy: str = "mixed",
        noises: Iterable[str | Transform] | None = None,
        without: Iterable[str] | None = None,
        severity: float = 1.0,
        transforms: Iterable[Transform] | None = None,
        seed: int | None = None,
        eval_seed: int = 0,
        init_from: str | Path | None = None,
        accelerator: str = "auto",
    ) -> None:
        super().__init__()
        sizes = {"detector_size": detector_size, "margin": margin, "image_size": image_size}
        cropping: dict[str, Any] = {"detector": str(detector).lower()} | validate_arguments("data", **sizes)
        self.cropping = Cropping(**cropping, **validate_arguments("data", rotate=rotate))
        loading = validate_arguments("data", frames_per_video=frames_per_video, batch_size=batch_size, workers=workers)
        self.frames_per_video, self.batch_size, self.workers = loading.values()
        self.even_draws = validate_arguments("data", even_draws=even_draws)["even_draws"]
        self.modality, self.name, self.init_from, self.accelerator = modality, name, init_from, accelerator
        self.allowed = [validate_choice("data.allow", check, CHECKS) for check in allow or ()]
        self.cache_dir = str(cache_dir) if cache_dir else None
        self.split = SplitSettings.from_mapping(split or {})
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.seed = int(validate_number("seed", seed, *LIMITS["seed"]))
        self.eval_seed = validate_arguments("eval", seed=eval_seed)["seed"]

        augment: dict[str, Any] = {"policy": str(policy).lower()} | validate_arguments("augment", severity=severity)
        modality.check_choices(self.cropping.detector, augment["policy"])
        noises = modality.training_noises([noises] if isinstance(noises, str) else noises, without or ())
        self.training = Treatment(**augment, noises=noises, is_training=True, transforms=tuple(transforms or ()))
        # Nothing that names a file or a person, since loggers and checkpoints get these.
        self.save_hyperparameters(cropping | {"batch_size": self.batch_size} | augment)
        self.allow_zero_length_dataloader_with_multiple_devices = True  # in prediction, a rank may have no batch

        if not isinstance(manifest, Manifest):
            manifest = read_grouped_manifest(manifest, modality, self.split, bona_fide_label, name)
        self.listed = manifest  # with one row for a video. `manifest` has one for each of its chosen frames.
        check_grouping(self.listed, self.split)
        # Batches are scaled by `levels`. A task that was trained on other data puts its own there.
        self.levels = self.fitted_levels = modality.make_levels()
        self.caveats: list[str] = []
        self.passes = 1  # over the training split, in each epoch
        self._class_weights = (1.0, 1.0)
        self._store: CropStore | None = None

    @cached_property
    def captures(self) -> FingerprintedManifest:
        return fingerprinted(self.listed, self.cache_dir)

    @property
    def manifest(self) -> Manifest:
        """With one row for each sample. Asking for it fills the cache, which decides on the frames of videos."""
        return self._samples[0]

    @property
    def crops(self) -> Crops:
        return self._samples[1]

    @cached_property
    def _samples(self) -> tuple[Manifest, Crops]:
        device = str(self.trainer.strategy.root_device) if self.trainer else self.accelerator
        detector = partial(build_detector, device=device)
        cropper = Cropper(self.modality, self.cropping, detector, self.workers, describes=True)
        manifest, crops = cached_crops(self.captures, cropper, self.cache_dir, self.frames_per_video)
        if self.split_rules.groups_copies:
            manifest = regrouped(manifest, crops.records, self.split, self.allowed, self.split_rules.matches_loosely)
        if conflicts := list(duplicate_conflicts(manifest, crops.records)):
            raise PadError(listing(conflicts, 20, "\n"))
        return manifest, crops

    @cached_property
    def _is_bona_fide(self) -> np.ndarray:
        return self.manifest.is_bona_fide

    @cached_property
    def identities(self) -> pd.DataFrame:
        return identities(self.manifest, self.crops.records, self.name)

    @cached_property
    def framing(self) -> Framing | None:
        """That of the training images if they are ready-made crops in which it can be measured."""
        return measure_framing(self.crops, self.rows("train"), self.modality)

    @cached_property
    def sample_keys(self) -> np.ndarray:
        """From a sample's pixels and box alone, so that every run gives it the same evaluation noise."""
        return row_digests(self.crops.records["image"], self.manifest.boxes)

    @cached_property
    def kinds(self) -> np.ndarray:
        """For each row, 0 if it is bona fide, and otherwise the number of its attack type, from 1."""
        types = self.manifest.cells["attack_type"]
        return types.mask(self._is_bona_fide).factorize(sort=True)[0] + 1

    @cached_property
    def people(self) -> np.ndarray:
        """For each row, the number of its participant."""
        return np.asarray(self.manifest.cells["participant"].factorize(sort=True)[0])

    @property
    def place(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks. They are the Trainer's, which may be one of several."""
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def prepare_data(self) -> None:
        """Check the manifest, and then fill the cache, which is slow."""
        if not hasattr(self, "splits"):
            if self.split_rules.enforces_checks:
                check_meanings(self.listed)
            self.caveats = self._enforce_checks(manifest_doubts(self.listed))
            check_domain(self.listed, self.split)
        _ = self.crops

    def setup(self, stage: str = "fit") -> None:
        """Check the images, split the people, and fit the range of levels on the training split."""
        if hasattr(self, "splits"):
            return
        self.prepare_data()
        self.caveats += self._enforce_checks(image_doubts(self.manifest, self.crops.records, self.modality))
        latest = None
        if self.init_from:
            tables = self.manifest, self.crops.records, self.identities, RunDirectory.finished(self.init_from).seen()
            latest, doubts, caveats = latest_splits(*tables, self.allowed, self.split_rules)
            self.caveats += self._enforce_checks(doubts) + caveats
        self.splits = split_rows(self.manifest, self.split, self.crops.acquired, latest, self.split_rules)
        self.modality.fit_levels(self.fitted_levels, self.crops, self.rows("train"))
        share = self._is_bona_fide[self.rows("train")].mean()
        self._class_weights = 0.5 / (1 - share), 0.5 / share

    def _enforce_checks(self, failures: Iterable[CheckFailure]) -> list[str]:
        return (settle if self.split_rules.enforces_checks else record_doubts)(failures, self.allowed)

    def shares(self, rows: np.ndarray) -> np.ndarray:
        """How much each row counts in training, as a multiple of the average.

        With `even_draws`, a person's samples count as the root of their number, since they tell much the same.
        """
        labels = self._is_bona_fide[rows].astype(int)
        cells = 2 * self.people[rows] + labels
        weights = np.bincount(cells)[cells] ** (-0.5 if self.even_draws else 0.0)
        totals = len(rows) / 2 if self.balance_classes else np.bincount(labels)[labels]
        return np.asarray(weights * totals / np.bincount(labels, weights)[labels])

    def rows(self, split: str) -> np.ndarray:
        """The split's acquired rows, in an order that the manifest's has no say in."""
        return self._by_key[((self.splits == split) & self.crops.acquired)[self._by_key]]

    @cached_property
    def _by_key(self) -> np.ndarray:
        return np.argsort(self.sample_keys, kind="stable")

    @property
    def test_noises(self) -> tuple[Any, ...]:
        """The modality's own, whatever this module trains with."""
        return self.modality.training_noises() if self.tests_at_training_noise else tuple(self.modality.noises.values())

    def treatment(self, block: str) -> Treatment:
        """For `train`, `val`, `val_common`, `test` or `test_noisy`."""
        if block in ("train", "val") and not self.is_augmented:
            return Treatment()
        if block == "train":
            return self.training
        if block == "val" and self.training.policy in NOISY_SHARE:
            policy = "mixed" if self.training.policy == "robust" else self.training.policy  # only its share of noise
            return self.training._replace(policy=policy, is_training=False, transforms=())
        common = {"val_common": "mixed", "test_noisy": "noise"}.get(block)
        return Treatment(common, self.test_noises) if common else Treatment()

    def evaluation_keys(self, rows: np.ndarray) -> np.ndarray:
        return mix(self.sample_keys[rows], self.eval_seed)

    def view_keys(self, rows: np.ndarray, view_index: int) -> np.ndarray:
        """Of the draws for a fixed training view of each sample. No seed changes them, so runs share their features."""
        return mix(self.sample_keys[rows], _VIEW_SALT, view_index)

    def get_split(self, block: str) -> str:
        """For `val`, `val_common`, `test` or `test_noisy`. Training stands in for a missing validation split."""
        split = block.partition("_")[0]
        return "train" if split == "val" and "val" not in self.splits else split

    def get_subset(self, block: str) -> Subset:
        return Subset(self.rows(self.get_split(block)), self.treatment(block))

    def requests(self, rows: np.ndarray, treatment: Treatment) -> list[BatchRequest]:
        parts = (rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size))
        return [BatchRequest(part, self.evaluation_keys(part), treatment) for part in parts]

    def build_loader(self, subset: Subset, pads_ranks: bool = True) -> FixedLoader:
        """This rank's batches of `subset`."""
        return FixedLoader(self.batch, self.requests(*subset), *self.place, pads_ranks)

    def train_dataloader(self) -> TrainingLoader | FixedLoader:
        self.setup()
        if self.fixed_views:
            return FixedLoader(partial(LazyBatch, self.batch), self.fixed_views)
        return TrainingLoader(self, self.place[1])

    def val_dataloader(self) -> FixedLoader:
        self.setup()
        return self.build_loader(Subset(self.rows("val"), self.treatment("val")))

    def test_dataloader(self) -> FixedLoader:
        self.setup()
        return self.build_loader(self.get_subset("test"))

    def predict_dataloader(self) -> FixedLoader:
        """The test split, with each sample on exactly one rank."""
        self.setup()
        return self.build_loader(self.predict_subset or self.get_subset("test"), pads_ranks=bool(self.predict_subset))

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        """The loaders have built it there."""
        return batch

    def batch(self, request: BatchRequest, device: torch.device | None = None) -> Batch:
        """On `device`, or else on the task's, or on the CPU if there is no Trainer."""
        device = device or (self.trainer.lightning_module.device if self.trainer else torch.device("cpu"))
        if self._store is None or self._store.device != device:
            self._store = CropStore(self.crops, device)
        rows, keys, treatment = request
        crops, draws = self._store.take(rows), Draws.from_keys(keys)
        images, noise = self.modality.treat(crops, self.levels.to(crops.device), draws, treatment)
        records, labels = self.crops.records[rows], self._is_bona_fide[rows]
        # Even draws have balanced the classes already.
        weighs = self.balance_classes and not (self.even_draws and treatment.is_training)
        loss_weights = (np.take(self._class_weights, labels) if weighs else 1.0) * treatment.weights(draws, labels)
        facts = np.column_stack([labels, loss_weights, records["side"], records["defects"], records["high"]])
        on_device = to_device(np.ascontiguousarray(facts.T), crops.device)  # in one copy
        (is_bona_fide, weights, sides), defects, peaks = on_device.tensor_split([3, 3 + len(DEFECTS)])
        source = CropInfo(crops, sides, peaks.T.reshape(records["high"].shape), defects.T)
        return Batch(images, is_bona_fide, weights, noise, rows, source, request)

    def release(self) -> None:
        """Free the device's copy of the crops. Lightning's objects refer to one another, and would keep it."""
        self._store = None

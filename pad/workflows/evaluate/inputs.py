"""Giving a finished run's model data to score, without trusting the run and without meeting its people again."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pad.checkpoints.model import TrainedModel
from pad.config import Config, build_config, settings_of
from pad.config.run import Run
from pad.config.settings import about, declared
from pad.data.checks.input_warnings import data_caveats, missed_faces
from pad.data.checks.leaks import looks_seen, namesake_caveats, was_seen
from pad.data.checks.validation import (
    CheckFailure,
    box_doubts,
    find_id_doubts,
    find_seen_id_doubts,
    seen_image_doubts,
    settle,
)
from pad.data.manifest.manifest import Manifest, check_meanings, read_captures
from pad.datamodules import CaptureDataModule
from pad.errors import PadError, listing
from pad.labels import BY_PARTICIPANT
from pad.modalities import Modality, build_modality

CHANGE_SCORES = (
    "data.detector",
    "data.detector_size",
    "data.rotate",
    "data.frames_per_video",
    "data.register",
    "data.mosaic",
    "eval.seed",
)
MAY_CHANGE = ("data.name", "split.by", *CHANGE_SCORES, "data.batch_size", "eval.severities")


def config_for(run: Run, changes: dict[str, Any], may_change: Sequence[str] = MAY_CHANGE) -> Config:
    for key in changes:
        if key not in declared(Config) or (about(Config, key).changes_result and key not in may_change):
            raise PadError(f"{key} is fixed once a model is trained. These can change: {listing(may_change, 20)}.")
    # Another data set's labels may be numbered the other way round, and its name is its own.
    forgotten = dict.fromkeys(("data.bona_fide_label", "data.name", "data.allow")) if "data.manifest" in changes else {}
    # Nothing goes online because a run folder, which may be a stranger's, says so.
    offline = {"wandb.mode": "disabled" if run.config.wandb.mode == "disabled" else "offline"}
    return build_config(settings_of(run.config) | forgotten | offline | {"trainer.accelerator": "auto"} | changes)


def data_for(model: TrainedModel, config: Config, changes: dict[str, Any]) -> CaptureDataModule:
    """At the model's levels, and with no splits yet."""
    # The run's config is not trusted with imports. Only the checkpoint's parts are, and only with the user's leave.
    modality = model.modality
    if name := model.parts["modality"].get("name"):
        modality = build_modality(name, config.camera_options())
    elif changed := {"data.register", "data.mosaic"} & changes.keys():
        raise PadError(f"{listing(sorted(changed))} cannot change for a modality of your own. Leave that out.")
    # No split is drawn here. Rows with no id still need groups, for the intervals.
    split = {"by": config.split.by if _lacks_ids(config, modality) else BY_PARTICIPANT, "allow_overlap": True}
    data = CaptureDataModule(
        config.require_manifest(),
        modality,
        **config.data_options(),
        split=split,
        policy=config.augment.policy,
    )
    data.levels, data.tests_at_training_noise = model.scorer.levels, model.tests_at_training_noise
    is_cut = (
        config.data.detector != "none" or not np.isnan(data.listed.boxes).all()
    )  # otherwise training's cache serves
    data.cropping = model.cropping._replace(**config.cropping, framing=model.cropping.framing if is_cut else None)
    return data


def _lacks_ids(config: Config, modality: Modality) -> bool:
    if config.split.by == BY_PARTICIPANT:
        return False
    paths = np.ravel(config.require_manifest()).tolist()
    return not all(read_captures(path, modality.columns, modality.has_streams).has_id.all() for path in paths)


def vet_rows(data: CaptureDataModule, model: TrainedModel, changes: dict[str, Any]) -> list[str]:
    """Whatever can be refused before any image of another manifest is read. Returns the caveats."""
    listed = data.listed
    check_meanings(listed)
    if model.needs_boxes and "data.detector" not in changes:
        listed.refuse(
            np.isnan(listed.boxes[:, 0]),
            "no box, but the model was trained from given boxes. Add one, or set data.detector.",
        )
    return settle(box_doubts(listed), data.allowed)


def vet_images(data: CaptureDataModule, model: TrainedModel, changes: dict[str, Any], is_used: np.ndarray) -> list[str]:
    """Whether the model can score these rows. Returns the caveats."""
    manifest = data.manifest
    if "data.detector" not in changes:
        manifest.refuse(
            is_used & model.is_whole_frame(*data.crops.records["shape"].T.astype(float)),
            "{} looks like a whole frame, but the model was trained on crops of faces. Add boxes or set "
            "data.detector=yunet; if it is a crop, say so with data.detector=none.",
            manifest.name_column,
        )
    peak = np.median(data.crops.records["high"][data.crops.acquired], axis=0)
    has_colour = bool(data.crops.records["has_colour"].any())
    if problem := model.depth_problem(data.crops.depth, peak) or model.colour_problem(has_colour):
        raise PadError(f"{manifest.path}: {problem}.")
    used = np.flatnonzero(is_used)
    records = data.crops.records[used]
    caveats = settle(_find_colour_images(manifest, used[records["has_colour"] & model.needs_grey]), data.allowed)
    return [*caveats, *data_caveats(manifest.take(used), records, data.modality), *missed_faces(records)]


def _find_colour_images(manifest: Manifest, rows: np.ndarray) -> Iterator[CheckFailure]:
    if len(rows):
        yield CheckFailure(
            "colour_images",
            f"{manifest.path}: {len(rows):,} images are in colour, such as {manifest.names.iloc[rows[0]]} in row "
            f"{manifest.cells.index[rows[0]]}, but the model has seen only grey ones. Give infrared images.",
            "colour images are meant to be scored by a model of grey ones",
        )


def vet_people(data: CaptureDataModule, seen: pd.DataFrame, must_be_new: np.ndarray, how: str) -> list[str]:
    """Refuse those rows if they show anybody in `seen`, on whom the model was `how`. Returns the caveats."""
    manifest, rows = data.manifest, data.identities
    manifest.refuse(
        must_be_new & was_seen(rows, seen),
        f"the model was {how} on participant '{{}}', or on one of their images. Remove them; if only "
        "the id is the same, give this data its own data.name.",
        "participant",
    )
    doubts = [*find_id_doubts(data.listed), *find_seen_id_doubts(manifest, rows, seen, must_be_new)]
    doubts += seen_image_doubts(manifest, must_be_new & looks_seen(data.crops.records, seen))
    caveats = settle(doubts, data.allowed)
    caveats += namesake_caveats(rows[must_be_new], seen)
    if (seen["participant"] == "").any():
        caveats.append("A checkpoint holds no participant ids, so only identical images could show whom it has seen.")
    elif not manifest.has_id.all():
        caveats.append("With no participant ids, only copies of images could show whom the model has seen before.")
    return caveats

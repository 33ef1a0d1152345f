"""From what earlier releases stored to today's fields. No other module knows their formats.

Each function transforms plain dictionaries, and returns today's content unchanged.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pad.labels import DEFECTS, NO_LIMIT

_PREPROCESSING_STEPS = ("correct_defective_pixels", "reject_noise_frames", "retry_detection")
_CROPPING_LIST = ("detector", "detector_size", "margin", "image_size", "as_format_1", "rotate")
_MODEL_DEFAULTS = {
    **dict.fromkeys(("framing", "crop_shape", "probability", "validation_auc", "guard_network", "peak_limits")),
    **dict.fromkeys(("needs_colour", "needs_grey"), False),
}
_FORMAT_1_MODEL = {"has_refusals": False, "tests_at_training_noise": True}
_FORMAT_1_LEVEL_FACTOR = 3
_LOOSE_MATCHING_VERSION = 5  # the `results_version` that brought it

# What a pickled network or modality can refer to: its module in a release, and its module now.
_MOVED_MODULES = {
    "pad.data.readers": "pad.capture.readers",
    "pad.augment.modules": "pad.augment.mixing",
    "pad.augment.tampering": "pad.augment.quality",
    "pad.modalities.treatment": "pad.modalities.base",
    "pad.models.block_networks": "pad.models.blocks",
    "pad.models.stored": "pad.models.contract",
    "pad.polarization.mosaic": "pad.capture.registration",
    "pad.rates.curves": "pad.rates.counting",
    "pad.rates.paired": "pad.rates.intervals",
}
_MOVED_NAMES = {
    ("pad.modalities.streams", "Stream"): "pad.capture.readers",
    ("pad.polarization.registration", "RegistrationError"): "pad.capture.registration",
}


def migrate_pickled_module(module: str, name: str) -> str:
    """The module that holds a pickle's global `name` today."""
    return _MOVED_NAMES.get((module, name)) or _MOVED_MODULES.get(module, module)


def migrate_checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    checkpoint = _convert_settings_checkpoint(stored) if "settings" in stored else dict(stored)
    if isinstance(checkpoint.get("model", {}).get("cropping"), list):
        checkpoint["model"] = _migrate_model(checkpoint["model"])
    if checkpoint.get("format", 3) < 3:
        defaults = {"label_smoothing": 0.0, "criterion": "eer"}
        checkpoint["hyper_parameters"] = defaults | checkpoint.get("hyper_parameters", {})
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if loop and (checkpoint.get("format") == 1 or loop["state_dict"].get("combined_loader") == [{}]):
        # The loader had no state, and read the loop's counters.
        epoch, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]["current"]
        loop["state_dict"]["combined_loader"] = [{"epoch": epoch["completed"], "batch_index": batches["processed"]}]
    return checkpoint


def _convert_settings_checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 described its model by the run's settings, and had no prefix in its state's keys."""
    settings, state = stored["settings"], stored["state_dict"]

    def get_sections(*sections: str) -> dict[str, Any]:
        return {key.partition(".")[2]: value for key, value in settings.items() if key.partition(".")[0] in sections}

    guard = {name.removeprefix("guard."): value for name, value in state.items() if name.startswith("guard.")}
    shape = {"channels": len(state["levels.offset"]), "image_size": settings["data.image_size"]}
    model = {name: stored.get(name) for name in ("depth", "peaks", "needs_boxes", "yunet", "crop_shape")} | {
        "network": {"name": settings["model.backbone"], "init_args": get_sections("model") | shape},
        "modality": {"name": settings["modality"], "init_args": get_sections("data", "augment")},
        "cropping": [*(settings[f"data.{name}"] for name in _CROPPING_LIST[:4]), not guard],
        "guard": guard or None,
    }
    weights = {f"scorer.{name}": value for name, value in state.items() if not name.startswith("guard.")}
    return {"format": stored["format"], "state_dict": weights, "model": model}


def _migrate_model(stored: dict[str, Any]) -> dict[str, Any]:
    model: dict[str, Any] = _MODEL_DEFAULTS | {"has_refusals": True, "tests_at_training_noise": False} | stored
    cropping = dict(zip(_CROPPING_LIST, stored["cropping"], strict=False))
    is_format_1 = cropping.pop("as_format_1")
    model["cropping"] = cropping | dict.fromkeys(_PREPROCESSING_STEPS, not is_format_1)
    model["cropping"]["framing"] = model.pop("framing")
    if is_format_1:
        lowest, highest = model["peaks"]
        limits = [lowest / _FORMAT_1_LEVEL_FACTOR, highest * _FORMAT_1_LEVEL_FACTOR]
        is_unlimited = model["depth"] == "uint8" or lowest <= 0
        model |= _FORMAT_1_MODEL | {"peak_limits": [-NO_LIMIT, NO_LIMIT] if is_unlimited else limits}
    if guard := model["guard"]:
        model["guard"] = {"max_defects": guard["least_side"].new_full((len(DEFECTS),), NO_LIMIT)} | guard
        if not model["guard_network"] and any(name.startswith("likeness.network.") for name in guard):
            model["guard_network"] = model["network"] | {"size": cropping["image_size"]}
    return model


def split_resume_checkpoint(last: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None] | None:
    """Today's `last.ckpt` and `best.ckpt`, if `last` is of format 1, which kept both in one callback's state."""
    if "history" not in (history := dict(last["callbacks"].get("BestEpoch", {}))):
        return None
    best = history.pop("best")
    rank = tuple(np.array(best["rank"], "f4").tolist()) if best else None  # as logged, so that an equal EER ties
    callbacks = {"History": history, "BestEpoch": {"rank": rank}}
    return last | {"callbacks": callbacks}, best and {"state_dict": best["state_dict"], "epoch": best["epoch"] - 1}


def migrate_onnx_description(stored: dict[str, Any]) -> dict[str, Any]:
    if "as_format_1" not in stored:
        return stored
    is_current = stored["as_format_1"] is False
    return {"needs_grey": False} | dict.fromkeys((*_PREPROCESSING_STEPS, "has_refusals"), is_current) | stored


def migrate_run(stored: dict[str, Any]) -> dict[str, Any]:
    """`run.json`, with the fields of `Cropping`, `SplitRules` and the model that the run must keep when it resumes."""
    rules: dict[str, dict[str, bool]] = {"cropping": {}, "split_rules": {}, "model": {}}
    if stored.get("results_version", 1) < _LOOSE_MATCHING_VERSION:
        rules["split_rules"] |= {"matches_loosely": False, "enforces_checks": False}
    if stored["format"] == 1:
        rules["split_rules"]["groups_copies"] = False
        rules |= {"cropping": dict.fromkeys(_PREPROCESSING_STEPS, False), "model": _FORMAT_1_MODEL}
    return {"tracking_id": stored["id"], "code": {}, "rules": rules} | stored


def migrate_seen_table(seen: Mapping[str, Any], splits: Mapping[str, Any], is_fine_tuned: bool) -> dict[str, Any]:
    """The columns that `seen.csv` lacks in format 1, from its own columns and those of `split.csv`."""
    pairs = list(zip(splits["participant"], splits["split"], strict=True))
    not_only_validated = {name for name, split in pairs if split != "val"}
    # In a fine-tuned run, validation may hold the parent's training people.
    validated = set() if is_fine_tuned else {name for name, _ in pairs} - not_only_validated
    return {"image_look": "", "split": ["val" if name in validated else "train" for name in seen["participant"]]}

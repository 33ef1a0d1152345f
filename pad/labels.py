"""The words for classes, splits, decisions, noises and parts, and the spellings that users have for them."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

BONA_FIDE = "bona_fide"
ATTACK = "attack"
NO_FACE = "no_face"
SPLITS = ("train", "val", "test")
ANGLES = (0, 45, 90, 135)
ANGLE_COLUMNS = [f"path_{angle}" for angle in ANGLES]
BOX_COLUMNS = ["x1", "y1", "x2", "y2"]
DEPTH_NAMES = {"uint8": "8-bit", "uint16": "16-bit", "float32": "floating-point"}
NO_LIMIT = 1e30  # finite, since JSON and some ONNX runtimes have no infinity
TURNS = (0, 90, 180, 270)
BY_PARTICIPANT, BY_IMAGE = "participant", "image"  # any other value of `split.by` is a column
DATASET = "dataset"  # the column that several manifests get
FRAME_COUNTS = ("video_frames", "usable_frames")  # columns of a score file whose videos were sampled

# Why a presentation has no score. Score files, the cache and `predict` use these names.
REFUSALS = {
    "blank": "the image is flat or unlit",
    "not_found": "the detector found no face",
    "not_aligned": "the four frames cannot be aligned",
    "whole_frame": "it looks like a whole frame, and the model was trained on crops. Choose a detector, or none",
    "levels": "its levels are far from those of the training images",
    "too_small": "the face is far smaller than any in training",
    "polarization": "the four frames show no polarization, or are out of order",
    "not_a_face": "it is unlike the faces in training",
    "cut_off": "part of the face lies outside the frame",
    "too_wide": "the crop is stretched: it is far wider for its height than those in training",
    "too_tall": "the crop is stretched: it is far taller for its width than those in training",
    "depth_holes": "its depth map has far more unmeasured pixels than those in training",
    "colour": "it is in colour, and the model has seen only grey images. Use the infrared camera, or calibrate",
    "too_few_frames": "too few of its frames have a face",
}
DEFECTS = ("cut_off", "too_wide", "too_tall", "depth_holes")  # refusals for a measurement of the face before resizing
OUTCOMES = ("", "levels", "too_small", "polarization", "not_a_face", *DEFECTS)  # ONNX files store indices into it

NOISES = (
    "blur",
    "dark_noise",
    "shot_noise",
    "salt_and_pepper",
    "under_exposure",
    "over_exposure",
    "point_source",
    "point_shadow",
    "streak_source",
    "streak_shadow",
    "pipe_source",
    "pipe_shadow",
)
MWIR_NOISE_SIZES: dict[str, Any] = {"sensor_noise": None, "gain_drift": 0.001, "slip": 0.1}  # the defaults
MWIR_NOISES = tuple(MWIR_NOISE_SIZES)
POLICIES = ("none", "geometric", "bsc", "noise", "mixed", "robust")
DETECTORS = ("retinaface", "yunet", "none")
BLOCK_HEAD, BLOCK_SVM = "block_head", "block_svm"
LINEAR_HEAD = "linear"

_SPELLINGS = {
    BONA_FIDE: ("bonafide", "live", "real", "genuine", "authentic"),
    ATTACK: ("attack", "spoof", "fake", "imposter", "impostor", "presentationattack"),
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "devel", "development"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_MEANINGS = {spelling: word for word, spellings in _SPELLINGS.items() for spelling in spellings}
# Sound captures give 30 or more, a stuck polarizer about 1, and frames out of order less than 4.
MIN_CONSISTENCY = 5.0
# The values of `data.allow`.
CHECKS = (
    "similar_ids",
    "single_samples",
    "similar_images",
    "shared_videos",
    "odd_boxes",
    "mixed_levels",
    "weak_polarization",
    "colour_images",
    "different_people",
    "inverted_ranking",
    "lower_threshold",
)


def folded(text: str) -> str:
    """`text` without differences of letter case or of Unicode form."""
    return unicodedata.normalize("NFKC", text).casefold()


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def person_key(text: str) -> str:
    """An id without what typing and spreadsheets do to it: `P01` and `p01` agree, and so do `007`, `7` and `7.0`."""
    key = folded(text).strip().removeprefix("'")
    if re.fullmatch(r"\+?\d{1,25}([.,]\d{0,20})?(e[-+]?\d{1,2})?", key):
        return format(Decimal(key.replace(",", ".")).normalize(), "f")
    return key


def simplified(text: str) -> str:
    """`text` without the differences that typing makes: case, word separators, `1.0` for `1`."""
    return re.sub(r"[\s_-]+(?=[^\d])|[.,]0*$", "", folded(text).strip())


def class_of(text: str) -> str | None:
    meaning = _MEANINGS.get(simplified(text))
    return meaning if meaning in (BONA_FIDE, ATTACK) else None


def split_of(text: str) -> str | None:
    meaning = _MEANINGS.get(simplified(text))
    return meaning if meaning in SPLITS else None

"""What prediction needs of a model, whether that comes from a checkpoint or from an ONNX file. It needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from pad.capture.cropping import Cropping
from pad.capture.readers import Reader
from pad.labels import DEPTH_NAMES, NO_LIMIT
from pad.rates.probability import Probability
from pad.utils.console import say

_SMALLEST_FRAME = 320


class InferenceModel(ABC):
    """How a model's images are read, which of them it must not be given, and how it scores the others."""

    modality: Reader
    cropping: Cropping
    depth: str  # of the training images
    peaks: list[Any]  # the highest level of the darkest and of the brightest training crop, for each stream
    peak_limits: list[Any]  # the levels that a crop's peak must lie between, for each stream
    has_refusals: bool  # otherwise it refuses only blank crops
    needs_boxes: bool  # it was trained from given boxes, so it has no detector of its own
    yunet: Mapping[str, Any] | None  # that detector's weights
    crop_shape: list[float] | None  # if it was trained on ready crops: their longest side and widest aspect
    needs_colour: bool  # it takes colour, and has never seen a grey image
    needs_grey: bool  # it has never seen a colour image
    probability: Probability | None  # from the scores that gave the threshold

    @property
    @abstractmethod
    def threshold(self) -> float:
        """A score of this or more is bona fide."""

    @abstractmethod
    def judge(self, crops: np.ndarray, sides: np.ndarray, peaks: np.ndarray, defects: np.ndarray) -> np.ndarray:
        """(2, B) scores and indices into OUTCOMES, for resized float32 crops and what they were before."""

    def say_if_unguarded(self) -> None:
        if not self.has_refusals:
            say("This model has no refusals, and scores even what is no face. Train or fine-tune it again to get them.")

    def depth_problem(self, depth: str, peak: float | np.floating | np.ndarray | None = None) -> str | None:
        """Why an image of this depth, whose highest level is `peak`, would get a wrong score."""
        subjects = [f"its {column}" for column in self.modality.columns] if self.modality.stream_count > 1 else ["it"]
        for subject, given, trained in zip(subjects, depth.split("+"), self.depth.split("+"), strict=True):
            if given != trained:
                return (
                    f"{subject} is {DEPTH_NAMES[given]}, but the model was trained on {DEPTH_NAMES[trained]} "
                    "images. Give images of that bit depth, or fine-tune on these"
                )
        if peak is None:
            return None
        levels = np.vstack([np.ravel(peak), np.reshape(self.peaks, (2, -1)), np.reshape(self.peak_limits, (2, -1))]).T
        for subject, (own, lowest, highest, least, most) in zip(subjects, levels, strict=True):
            if not least < own < most:
                return (
                    f"{'its' if subject == 'it' else subject} levels reach {own:.5g}, but those of the training images "
                    f"reached {lowest:.5g} to {highest:.5g}, which suggests another bit depth or offset. Bring it to "
                    "that range, or fine-tune on such images"
                )
        return None

    def colour_problem(self, has_colour: bool) -> str | None:
        if self.needs_colour and not has_colour:
            return "it is grey, but the model was trained on colour images. Give it in colour"
        return None

    def is_whole_frame(self, height: Any, width: Any) -> Any:
        """Whether uncut images are both far larger and longer than the ready crops of training.

        The sides are numbers, arrays or tensors, so that the ONNX graph holds the same rule.
        """
        max_side, max_aspect = self.crop_shape or (NO_LIMIT, 1)
        long, short = (height + width + abs(height - width)) / 2, (height + width - abs(height - width)) / 2
        return (long >= max(_SMALLEST_FRAME, 1.5 * max_side)) & (long >= 1.2 * max_aspect * short)

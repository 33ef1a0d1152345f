"""The one module that holds a model's scaling, network, refusals and threshold."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pad.models.contract import scores_of
from pad.models.levels import Levels
from pad.models.refusal.validator import CHUNK_PIXELS, CropInfo, InputValidator, outcomes_of
from pad.ops.devices import full_precision
from pad.ops.functional import in_chunks


class ScorerOutput(NamedTuple):
    """Each is (B,)."""

    scores: Tensor  # NaN if refused
    outcomes: Tensor  # indices into OUTCOMES
    unguarded: Tensor  # the scores before any refusal
    likeness: Tensor  # how far inside the limit of strangeness


class Scorer(nn.Module):
    """A model's scaling, network, refusals and threshold. A score of `threshold` or more is bona fide.

    It has no `guard` before its first validation, or if the model has no refusals.
    """

    threshold: Tensor

    def __init__(self, levels: Levels, network: nn.Module) -> None:
        super().__init__()
        self.levels, self.network = levels, network
        self.guard: InputValidator | None = None
        # Float64, since it lies between two float32 scores that may be neighbours.
        self.register_buffer("threshold", torch.tensor(torch.nan, dtype=torch.float64))

    def forward(self, crops: Tensor) -> Tensor:
        """Resized crops in raw levels -> (B,) scores, with no refusals."""
        return scores_of(self.network(self.levels(crops)))

    def judge(self, images: Tensor, source: CropInfo, output: Any = None) -> ScorerOutput:
        """For images that `levels` has scaled. `output` is the network's, if that is known."""
        output = self.network(images) if output is None else output
        scores, lent = scores_of(output), output["view"] if self._lends_view else None
        margins = {"not_a_face": torch.zeros_like(scores)} if self.guard is None else self.guard(images, source, lent)
        outcomes = outcomes_of(margins)
        return ScorerOutput(torch.where(outcomes > 0, torch.nan, scores), outcomes, scores, margins["not_a_face"])

    def unguarded(self, images: Tensor) -> Tensor:
        """(B,) scores before any refusal, in full float32 and in parts that suit the device."""
        with full_precision(images.device):
            return in_chunks(lambda part: scores_of(self.network(part)), images, CHUNK_PIXELS)

    def outcomes(self, images: Tensor, source: CropInfo) -> Tensor:
        """(B,) indices into OUTCOMES, computed in that way, and without the network where that can be."""
        if self.guard is None:
            return images.new_zeros(len(images))
        return self.score(images, source)[1] if self._lends_view else self.guard.outcomes(images, source)

    def score(self, images: Tensor, source: CropInfo, output: Any = None) -> Tensor:
        """(2, B): the scores and outcomes of `judge`, computed in that way."""
        if output is not None or self._lends_view:
            with full_precision(images.device):
                return torch.stack(self.judge(images, source, output)[:2])
        scores, outcomes = self.unguarded(images), self.outcomes(images, source)
        return torch.stack([torch.where(outcomes > 0, torch.nan, scores), outcomes])

    @property
    def _lends_view(self) -> bool:
        return self.guard is not None and self.guard.likeness.is_lent

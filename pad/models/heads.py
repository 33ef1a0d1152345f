"""A linear head on frozen features, fitted by ridge regression on the label.

That did as well on real faces as logistic regression, and all inner folds and penalties are solved at once.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pad.errors import PadError
from pad.ops.functional import linear, main_directions

# The strongest first, which wins a tie. Inner folds have less data and would pick still stronger ones, which did worse.
PENALTIES = (1.0, 0.3, 0.1)
# Of the gradient's first length. At ten times this, a weak penalty's unfinished line can win the inner folds.
_TOLERANCE = 1e-4
_ROUNDING = 1e-6
_MOST_STEPS = 1000  # some 45 are needed
_EVENED_DIRECTIONS = 256


class RidgeDataset(NamedTuple):
    """What a head learns from. One sample can give several examples."""

    features: Tensor  # (N, D)
    is_bona_fide: Tensor  # (N,) bool
    weights: Tensor  # (N,)
    folds: Tensor  # (N,): the inner fold of each one's person


class RidgeSolutions(NamedTuple):
    """Linear functions of the standardised features: those without each inner fold, and last those from all folds."""

    slopes: Tensor  # (folds + 1, penalties, D)
    offsets: Tensor  # (folds + 1, penalties)


class LinearHead(nn.Module):
    """(B, D) features -> (B,) log-odds of bona fide.

    Its line gives about 1 for bona fide and -1 for an attack, and `gain` and `shift` turn that into log-odds.
    """

    mean: Tensor
    spread: Tensor
    gain: Tensor
    shift: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.slopes, self.offset = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(1))
        for name, value in (("mean", torch.zeros(width)), ("spread", torch.ones(width))):
            self.register_buffer(name, value)
        for name, value in (("gain", torch.ones(1)), ("shift", torch.zeros(1))):
            self.register_buffer(name, value)

    def forward(self, features: Tensor) -> Tensor:
        return self.gain * ((self.standardised(features) * self.slopes).sum(1) + self.offset) + self.shift

    def standardised(self, features: Tensor) -> Tensor:
        return (features - self.mean).div_(self.spread)

    def reset(self, features: Tensor) -> None:
        """Forget any earlier fit, and standardise for these (N, D) features."""
        for tensor, value in ((self.slopes, 0), (self.offset, 0), (self.gain, 1), (self.shift, 0)):
            tensor.fill_(value)
        self.mean = features.mean(0)
        spread = (features - self.mean).square_().mean(0).sqrt()  # four times as fast as `std`
        self.spread = spread.clamp(min=1e-3 * float(spread.mean()) + 1e-12)  # a dead channel stays dead

    def fitted(self, examples: RidgeDataset) -> RidgeSolutions:
        """The penalty is on the distance from the head's present line, so that a trained head adapts."""
        inputs, folds = self.standardised(examples.features), examples.folds
        targets = torch.where(examples.is_bona_fide, 1.0, -1.0) - inputs @ self.slopes
        left_out = torch.arange(int(folds.max()) + 2, device=folds.device)[:, None, None]
        weights = examples.weights * (folds != left_out)
        weights = weights / weights.sum(-1, keepdim=True)
        changes = _ridge_slopes(inputs, targets, weights, inputs.new_tensor(PENALTIES)[:, None])
        return RidgeSolutions(self.slopes + changes, (weights * (targets - linear(changes, inputs))).sum(-1))

    def held_out_values(self, lines: RidgeSolutions, features: Tensor, folds: Tensor) -> Tensor:
        """(N, penalties): each sample on the lines that its own fold had no say in."""
        values = linear(lines.slopes, self.standardised(features)) + lines.offsets[..., None]
        return values[folds, :, torch.arange(len(folds), device=folds.device)]

    def take(self, lines: RidgeSolutions, choice: int) -> None:
        """Become the line from all folds, with the penalty of that index."""
        self.slopes.copy_(lines.slopes[-1, choice])
        self.offset.copy_(lines.offsets[-1, choice])


def _ridge_slopes(inputs: Tensor, targets: Tensor, weights: Tensor, penalties: Tensor) -> Tensor:
    """(K, P, D) slopes for (N, D) inputs, (K, 1, N) weights that each sum to 1, and (P, 1) penalties.

    Conjugate gradients share each pass over the inputs between all K x P regressions, and need no square matrix. The
    inputs vary far more in a few directions than in the rest, and evening those out saves most of the steps.
    """
    variances, directions = main_directions(inputs * weights[-1].T.sqrt(), _EVENED_DIRECTIONS, rounds=2)
    damping = (variances[-1] + penalties) / (variances + penalties) - 1

    def evened(gradient: Tensor) -> Tensor:
        return gradient + linear(damping * linear(gradient, directions), directions.T)

    def covariance_with(values: Tensor) -> Tensor:
        return linear(weights * (values - _dot(weights, values)), inputs.T)

    residual = covariance_with(targets).repeat(1, len(penalties), 1)
    slopes, direction = torch.zeros_like(residual), evened(residual)
    length = _dot(residual, direction)
    first_length = length
    for _ in range(_MOST_STEPS):
        if (length <= _TOLERANCE**2 * first_length).all():
            return slopes
        is_open = length > _ROUNDING**2 * first_length  # until the slowest has settled, the others go on for free
        curved = covariance_with(linear(direction, inputs)) + penalties * direction
        step = torch.where(is_open, length / _dot(direction, curved), 0)
        slopes, residual = slopes + step * direction, residual - step * curved
        before, length = length, _dot(residual, downhill := evened(residual))
        direction = downhill + torch.where(is_open, length / before, 0) * direction
    raise PadError(f"The linear head has not settled after {_MOST_STEPS} steps. Choose another model.backbone.")


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True)

"""Plain modules: from raw crops to a score and a decision."""

from pad.models.blocks import BlockNetwork, GradientBlockMaxHead, gradient_block_max
from pad.models.contract import scores_of
from pad.models.levels import Levels
from pad.models.networks import build_network
from pad.models.scorer import Scorer

__all__ = [
    "BlockNetwork",
    "GradientBlockMaxHead",
    "Levels",
    "Scorer",
    "build_network",
    "gradient_block_max",
    "scores_of",
]

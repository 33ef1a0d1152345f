"""The networks that pad has, by name."""

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

from torch import nn

from pad.models.blocks import BlockNetwork, BlockSVM
from pad.utils.components import accepted

if TYPE_CHECKING:
    from pad.models.foundation import FoundationNetwork

_BLOCK_NETWORKS: dict[str, Any] = {kind.name: kind for kind in (BlockNetwork, BlockSVM)}


def build_network(name: str, **options: Any) -> nn.Module:
    """`block_head`, `block_svm` or a timm model, with those of `options` that its class takes.

    With the option `head`, a timm model is frozen under a linear head.
    """
    if name in _BLOCK_NETWORKS:
        return _BLOCK_NETWORKS[name](**accepted(_BLOCK_NETWORKS[name], options))
    from pad.models.backbones import TimmNetwork  # timm takes seconds to import
    from pad.models.foundation import FoundationNetwork

    kind = FoundationNetwork if options.get("head") else TimmNetwork
    return kind(name, **accepted(kind, options))


def is_built_in(network: nn.Module) -> bool:
    """Whether `build_network` makes it again from its `name` and `arguments`."""
    return type(network) in _BLOCK_NETWORKS.values() or is_timm(network) or is_foundation(network)


def is_timm(network: nn.Module) -> bool:
    backbones = sys.modules.get("pad.models.backbones")  # if that was never imported, it is none
    return backbones is not None and type(network) is backbones.TimmNetwork


def is_foundation(network: nn.Module) -> "TypeGuard[FoundationNetwork]":
    foundation = sys.modules.get("pad.models.foundation")
    return foundation is not None and type(network) is foundation.FoundationNetwork

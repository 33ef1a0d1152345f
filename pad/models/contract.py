"""What pad asks of any network, and what it does to one without knowing its insides."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pad.errors import PadError

_CONTRACT = 'A network returns one score for each image: (B,), (B, 1), or a mapping with such a "score".'


def scores_of(output: Any) -> Tensor:
    """(B,) scores from a network's output."""
    scores = output.get("score") if isinstance(output, Mapping) else output
    if not isinstance(scores, Tensor) or scores.ndim == 0 or scores.shape[1:] not in ((), (1,)):
        raise PadError(f"The network returned {_shape_of(output)}. {_CONTRACT}")
    return scores if scores.ndim == 1 else scores[:, 0]


def check_network(network: nn.Module, channels: int, size: int) -> None:
    """Try it on two images, so that a mistake shows before any work is done."""
    device = next(network.parameters(), torch.empty(0)).device
    with torch.no_grad(), evaluating(network):
        output = network(torch.full((2, channels, size, size), 0.5, device=device))
    if len(scores_of(output)) != 2:
        raise PadError(f"The network returned {_shape_of(output)} for 2 images. {_CONTRACT}")


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """In evaluation mode, after which each layer is in its own mode again."""
    modes = {layer: layer.training for layer in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def freeze_stages(network: nn.Module, count: int) -> list[nn.Module]:
    """Stop the stem and `count` stages from learning. Returns their layers that keep running statistics.

    A network may say what its stages are, with `stages()`. Otherwise they are its children that have parameters.
    """
    if not count:
        return []
    own_stages: Any = getattr(network, "stages", None)
    if callable(own_stages) and not isinstance(own_stages, nn.Module):
        stages = own_stages()
    else:
        stages = [found for child in network.children() if (found := list(child.parameters()))]
    if not 0 < count <= len(stages) - 2:
        raise PadError(
            f"model.freeze={count} would leave nothing to train: this network has {max(0, len(stages) - 2)} stages "
            "between its stem and its head. Lower it."
        )
    frozen = {parameter.requires_grad_(False) for stage in stages[: count + 1] for parameter in stage}
    norms = (layer for layer in network.modules() if getattr(layer, "track_running_stats", False))
    return [norm for norm in norms if frozen & set(norm.parameters())]


def _shape_of(output: Any) -> str:
    if isinstance(output, Mapping):
        return "{" + ", ".join(f"{name!r}: {_shape_of(value)}" for name, value in output.items()) + "}"
    return str(tuple(output.shape)) if isinstance(output, Tensor) else f"a {type(output).__name__}"


class FittedBuffers(nn.Module):
    """Holds empty buffers of the given names, which take the stored shapes when a state is loaded."""

    def __init__(self, *names: str) -> None:
        super().__init__()
        for name in names:
            self.register_buffer(name, torch.empty(0))
        self.register_load_state_dict_pre_hook(_take_stored_shapes)


def _take_stored_shapes(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, _buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, torch.empty_like(state[prefix + name]))

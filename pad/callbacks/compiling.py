"""Training through `torch.compile`, with CUDA graphs."""

from functools import partial
from types import MethodType
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pad.errors import PadError

_SETTINGS = {
    "recompile_limit": 256,  # each network and image size of a sweep is a version of one function; the default is 8
    "optimize_ddp": False,  # under DDP it would cut the graph at each bucket of gradients
}


class CompileNetwork(Callback):
    """Runs the forward and backward passes of a `LivenessTask`'s network through `torch.compile` while it trains.

    A small network keeps a GPU waiting while Python launches its hundreds of kernels. The compiler fuses them, and a
    CUDA graph launches them all in one call. The network itself is left as it is, so its checkpoints, its validation
    and its export are those of any other run. Each image size is compiled once for all runs in a process.

    Args:
        options: for `torch.compile`. The usual mode is `reduce-overhead`, which uses CUDA graphs on a GPU.

    Example:
        Trainer(callbacks=[CompileNetwork()]).fit(LivenessTask("resnet18"), NIRDataModule("manifest.csv"))
    """

    def __init__(self, **options: Any) -> None:
        self.options = options
        self._own_forwards: dict[nn.Module, partial[Any]] = {}

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        task.compiled = CompiledForward(**self.options)
        # PyTorch 2.11 compiles anew for each network with a layer whose `forward` is a partial, but not if it is a
        # bound method. That cannot be pickled, so it is one only while training lasts.
        for layer in task.network.modules():
            if isinstance(own := layer.forward, partial) and own.args == (layer,) and not own.keywords:
                self._own_forwards[layer], layer.forward = own, MethodType(own.func, layer)

    def on_after_backward(self, trainer: Trainer, task: LightningModule) -> None:
        """New gradients lie in the graph's own memory, which the next batch overwrites."""
        if trainer.accumulate_grad_batches > 1 and task.on_gpu:
            for parameter in task.parameters():
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.clone()

    def on_train_batch_start(self, *_: Any) -> None:
        torch.compiler.cudagraph_mark_step_begin()

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        task.compiled = None
        for layer, forward in self._own_forwards.items():
            layer.forward = forward
        self._own_forwards.clear()

    def on_exception(self, trainer: Trainer, task: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, task)


class CompiledForward:
    """`network(images)` through `torch.compile`. The network is an argument, so others of its kind reuse the code."""

    def __init__(self, **options: Any) -> None:
        options.setdefault("dynamic", False)
        if not options.keys() & {"mode", "options", "backend"}:
            options["mode"] = "reduce-overhead"
        self._forward = torch.compile(_forward, **options)

    def __call__(self, network: nn.Module, images: Tensor) -> Any:
        # The strides of a single channel mean nothing and vary with the noise, but each would be compiled anew.
        images = images.flatten().view(images.shape)
        try:
            with torch._dynamo.config.patch(_SETTINGS):
                output = self._forward(network, images)
        except torch._dynamo.exc.TorchDynamoException as error:  # as on a host with no C++ compiler
            reason = " ".join(str(error).strip().partition("\n\n")[0].split())[:300]
            raise PadError(f"torch.compile failed ({reason}). Set trainer.compile=false.") from error
        return tree_map_only(Tensor, Tensor.clone, output)  # a loss may keep it, and the next replay overwrites it


def _forward(network: nn.Module, images: Tensor) -> Any:
    return network(images)

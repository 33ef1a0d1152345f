"""Any timm model as a liveness network."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, cast

import timm
import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from torch import Tensor, nn

from pad.errors import PadError, suggestion
from pad.labels import BLOCK_HEAD, BLOCK_SVM, NOISES
from pad.models.contract import evaluating
from pad.ops.devices import float32

_WEIGHTS = "model.safetensors"
_SHAPE_ERRORS = (RuntimeError, AssertionError, ValueError, ZeroDivisionError)


class TimmNetwork(nn.Module):
    """A timm model from (B, C, H, W) images in [0, 1] to (B, 1) log-odds of bona fide.

    Args:
        name: as timm spells it.
        channels: C.
        image_size: H and W. It matters only to models of a fixed size, such as vision transformers.
        pretrained: start from the published weights, which are downloaded once.
        weights: a local file of those weights, in place of the download.
        noise_head: return {"score": (B,), "noise": (B, 13)} instead, with logits for clean and each noise.
    """

    def __init__(
        self,
        name: str = "mobilenetv3_large_100",
        channels: int = 1,
        image_size: int = 224,
        pretrained: bool = True,
        weights: str | Path | None = None,
        noise_head: bool = False,
    ) -> None:
        super().__init__()
        check_backbone(name)
        self.name, self.is_pretrained, self.noise_head = name, pretrained, noise_head
        self._checked = (0, 0)
        self.arguments: dict[str, Any] = {"channels": channels, "noise_head": noise_head}
        options: dict[str, Any] = {"in_chans": channels, "num_classes": 2 + len(NOISES) if noise_head else 1}
        if (published := timm.get_pretrained_cfg(name)) and published.fixed_input_size:
            options["img_size"] = self.arguments["image_size"] = image_size
        try:
            self.backbone: Any = (
                _pretrained(name, weights, options) if pretrained else timm.create_model(name, **options)
            )
        except _SHAPE_ERRORS as error:
            raise _size_error(name, image_size) from error
        statistics: Any = self.backbone.pretrained_cfg
        self.mean, self.deviation = mean(statistics["mean"]), mean(statistics["std"])
        # timm scales a fresh head by its outputs alone, so one output starts with huge logits.
        for layer in _heads(self.backbone):
            nn.init.normal_(layer.weight, std=0.01)
        first = statistics.get("first_conv") or ()
        for name, layer in self.backbone.named_modules():
            if name in ([first] if isinstance(first, str) else first):
                layer.forward = partial(_in_float32, layer)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor | dict[str, Tensor]:
        outputs = self.backbone(self.standardised(images))
        return {"score": outputs[:, 0], "noise": outputs[:, 1:]} if self.noise_head else outputs

    def stages(self) -> list[list[nn.Parameter]]:
        """The parameters of the stem, of each stage, and of the head, as timm groups them."""
        groups = timm.models.group_parameters(
            self.backbone, self.backbone.group_matcher(coarse=True), return_values=True
        )
        return [groups[index] for index in sorted(groups)]

    def standardised(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation

    def check_size(self, channels: int, size: int) -> None:
        """Many backbones take only multiples of their window, and would say so in terms of tensors."""
        if self._checked != (channels, size) and not self.takes(channels, size):
            raise _size_error(self.name, size)
        self._checked = channels, size

    def takes(self, channels: int, size: int) -> bool:
        """Whether the backbone works on images of this side."""
        try:
            with torch.no_grad(), evaluating(self):
                self(torch.zeros(1, channels, size, size))
        except _SHAPE_ERRORS:
            return False
        return True


def _in_float32(layer: nn.Module, *inputs: Tensor) -> Tensor:
    """For the layer that meets the image. Mixed precision would merge the levels of a 12-bit camera in threes."""
    device = inputs[0].device
    if not torch.compiler.is_compiling():
        exactly: Any = float32(device)
    else:  # the compiler cannot trace that one's lock, and an export must hold no autocast
        is_mixed = torch.is_autocast_enabled(device.type)
        exactly = torch.autocast(device.type, enabled=False) if is_mixed else nullcontext()
    with exactly:
        return cast(Tensor, type(layer).forward(layer, *inputs))


def _heads(backbone: Any) -> list[nn.Linear]:
    """The last layer of each classifier. Other layers may happen to be as wide, and keep their weights."""
    found = backbone.get_classifier()
    layers = (
        [layer for layer in head.modules() if isinstance(layer, nn.Linear)]
        for head in (found if isinstance(found, tuple) else [found])
    )
    return [own[-1] for own in layers if own]


def _size_error(name: str, image_size: int) -> PadError:
    published = timm.get_pretrained_cfg(name)
    return PadError(
        f"model.backbone={name} cannot take images of {image_size} pixels. Set "
        f"data.image_size={published.input_size[-1] if published else 224}, which it was made for."
    )


def check_backbone(name: str) -> None:
    """Only timm's own names pass, so a checkpoint cannot point at somebody's repository."""
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture) or (tag and name not in timm.list_pretrained()):
        known = timm.list_pretrained() if tag else [BLOCK_HEAD, BLOCK_SVM, *timm.list_models()]
        raise PadError(f"model.backbone={name} is not a timm model.{suggestion(name, known)}")


def _pretrained(name: str, weights: str | Path | None, options: dict[str, Any]) -> nn.Module:
    published = timm.get_pretrained_cfg(name)
    repository = published.hf_hub_id if published else None
    # A cached file spares the request that the hub makes on every load.
    file = str(weights) if weights else (repository and try_to_load_from_cache(repository, _WEIGHTS))
    overlay = {"file": str(Path(file).expanduser())} if isinstance(file, str) else None
    try:
        if repository and not overlay:  # one try: with no network, the download would retry for a minute
            get_hf_file_metadata(hf_hub_url(repository, _WEIGHTS), timeout=15)
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
    except Exception as error:  # the hub, its HTTP client and the file readers each have their own
        timm.create_model(name, **options)  # if this fails too, the weights are not the cause
        raise PadError(
            f"Cannot get pretrained weights for {name} ({str(error).partition('. ')[0]}). Connect "
            f"once, or copy {_WEIGHTS} from huggingface.co/{repository or 'timm'} and set "
            "model.weights=FILE. To start from random weights, set model.pretrained=false."
        ) from error

"""The YuNet detector, and its published weights."""

import warnings
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import is_offline_mode
from kornia.models.yunet import YuNet as Network
from kornia.models.yunet.processors import PriorBox, decode
from torch import Tensor
from torchvision.ops import nms

from pad.errors import PadError
from pad.models.detectors.base import BaseDetector


class YuNet(BaseDetector):
    """kornia's network and decoding. Its `FaceDetector` would rebuild the anchors for every image."""

    default_size = 320
    confidence = 0.7  # kornia's 0.3 lets false boxes through

    def __init__(self, device: torch.device, size: int | None, weights: Mapping[str, Any] | None = None) -> None:
        """`weights` are tensors or arrays. Without them, the published ones are used."""
        super().__init__(device, size)
        self.network = Network("test", pretrained=False).eval()
        state = {name: torch.as_tensor(own) for name, own in (weights or yunet_weights()).items()}
        try:
            self.network.load_state_dict(state)
        except RuntimeError as error:
            raise PadError("The weights of YuNet in the model's file are damaged. Restore that file.") from error
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def find(self, images: Tensor) -> list[np.ndarray]:
        height, width = images.shape[1:3]
        outputs = self.network(images.permute(0, 3, 1, 2))
        confidences = (outputs["conf"][..., 1] * outputs["iou"][..., 0].clamp(0, 1)).sqrt().cpu()
        found = []
        for offsets, confidence in zip(outputs["loc"].cpu(), confidences, strict=True):
            sure = (confidence > self.confidence).nonzero()[:, 0]
            boxes = decode(offsets[sure], _anchors(height, width)[sure], [0.1, 0.2])[:, :4]
            kept = torch.column_stack([boxes, confidence[sure]])[nms(boxes, confidence[sure], 0.3)]
            found.append(kept.numpy() * [width, height, width, height, 1])
        return found


@lru_cache(maxsize=32)
def _anchors(height: int, width: int) -> Tensor:
    return PriorBox([[10, 16, 24], [32, 48], [64, 96], [128, 192, 256]], [8, 16, 32, 64], False, (height, width))()


def yunet_file() -> Path:
    return Path(torch.hub.get_dir()) / "checkpoints" / "yunet_final.pth"


def yunet_weights() -> dict[str, Tensor]:
    try:
        if is_offline_mode() and not yunet_file().exists():  # kornia downloads from the hub, and ignores this setting
            raise ConnectionError("HF_HUB_OFFLINE is set")
        with warnings.catch_warnings(action="ignore"):  # one for each retry
            return dict(Network("test", pretrained=True).state_dict())
    except (OSError, RuntimeError) as error:
        raise PadError(
            "Cannot download YuNet's weights. Connect once, or copy yunet_final.pth from github.com/kornia/data "
            f"to {yunet_file()}."
        ) from error

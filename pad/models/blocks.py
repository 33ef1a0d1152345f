"""The MWIR paper's gradient-block-max features, and the learned head and the SVM that classify them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pad.errors import PadError
from pad.labels import BLOCK_HEAD, BLOCK_SVM
from pad.models.contract import FittedBuffers
from pad.ops.functional import in_chunks
from pad.polarization.parameters import root

GREY_LEVELS = 255
_CHUNK_PIXELS = 1 << 19
_WIDTH = 32


def gradient_block_max(
    images: Tensor,
    block_size: int = 14,
    stride: int | None = None,
    threshold: float = 77.0,
    c1: float = 0.07,
    c2: float = 2.5,
) -> Tensor:
    """(B, C, H, W) in grey levels -> (B, M): each block's largest scaled gradient, row by row."""
    if 0 <= c1 <= c2:  # scaling then keeps the order, and can follow the pooling
        return scaled(largest_gradients(images, block_size, stride), threshold, c1, c2).flatten(1)
    return block_max(scaled(root(squared_gradient(images)), threshold, c1, c2), block_size, stride).flatten(1)


def squared_gradient(images: Tensor) -> Tensor:
    """Of pixels two to either side, with replicated borders."""
    padded = F.pad(images if images.dtype == torch.float64 else images.float(), (2, 2, 2, 2), mode="replicate")
    dx = padded[..., 2:-2, :-4] - padded[..., 2:-2, 4:]
    dy = padded[..., :-4, 2:-2] - padded[..., 4:, 2:-2]
    return dx.square_().addcmul_(dy, dy)


def scaled(gradient: Tensor, threshold: float, c1: float, c2: float) -> Tensor:
    return torch.where(gradient < threshold, c1 * gradient, c2 * gradient)


def block_max(images: Tensor, size: int, stride: int | None) -> Tensor:
    stride = size if stride is None else stride
    if not (1 <= size <= min(images.shape[-2:]) and stride >= 1):
        raise PadError(f"Blocks of {size} px at stride {stride} do not fit images of {tuple(images.shape)}.")
    if torch.compiler.is_exporting():  # ONNX has this as one operator; on a CPU it is several times slower
        return F.max_pool2d(images, size, stride)
    return images.unfold(-2, size, stride).amax(-1).unfold(-1, size, stride).amax(-1)


def largest_gradients(images: Tensor, size: int, stride: int | None) -> Tensor:
    return root(in_chunks(lambda part: block_max(squared_gradient(part), size, stride), images, _CHUNK_PIXELS))


class GradientBlockMaxHead(nn.Module):
    """`gradient_block_max` with a smooth gate at T, so that T, c1 and c2 can be learned.

    Each is learned as a factor on its starting value, which keeps 0 <= c1 <= c2. As `temperature` (in
    grey levels) goes to 0, the features become the paper's.
    """

    def __init__(
        self,
        block_size: int = 14,
        stride: int | None = None,
        threshold: float = 77.0,
        c1: float = 0.07,
        c2: float = 2.5,
        temperature: float = 8.0,
    ) -> None:
        super().__init__()
        if not (0 <= c1 <= c2 and temperature > 0):
            raise PadError("The head needs 0 <= c1 <= c2 and a temperature above 0.")
        self.block_size, self.stride, self.temperature = block_size, stride, temperature
        self.start: Tensor
        self.register_buffer("start", torch.tensor([threshold, c1, c2 - c1], dtype=torch.float32))
        self.log_factors = nn.Parameter(torch.zeros(3))

    def forward(self, images: Tensor) -> Tensor:
        """(B, C, H, W) in grey levels -> (B, M)."""
        threshold, c1, rise = (self.start * self.log_factors.exp()).unbind()
        gradient = largest_gradients(images, self.block_size, self.stride).flatten(1)
        return gradient * (c1 + rise * torch.sigmoid((gradient - threshold) / self.temperature))

    def values(self) -> dict[str, float]:
        threshold, c1, rise = (self.start * self.log_factors.exp()).tolist()
        return {"T": threshold, "c1": c1, "c2": c1 + rise}


class BlockNetwork(nn.Module):
    """The learned head, then a small convolutional network over the map of blocks.

    Args:
        channels: C, which is 3 for the Stokes channels and otherwise 1.
        block_size: the side B of a block.
        block_stride: the stride S of the blocks; B if it is None.
        gradient_threshold: where T starts, in grey levels.
        c1: where the factor for gradients under T starts.
        c2: where the factor for gradients from T up starts.
        temperature: the width of the gate at T, in grey levels.
    """

    name = BLOCK_HEAD

    def __init__(
        self,
        channels: int = 1,
        block_size: int = 14,
        block_stride: int | None = None,
        gradient_threshold: float = 77.0,
        c1: float = 0.07,
        c2: float = 2.5,
        temperature: float = 8.0,
    ) -> None:
        super().__init__()
        self.arguments = _block_arguments(block_size, block_stride, gradient_threshold, c1, c2)
        self.head = GradientBlockMaxHead(*self.arguments.values(), temperature=temperature)  # type: ignore[misc]
        self.arguments |= {"channels": channels, "temperature": temperature}
        layers: list[nn.Module] = [nn.BatchNorm2d(channels)]
        for inputs, stride in ((channels, 1), (_WIDTH, 2), (_WIDTH, 1)):
            layers += [nn.Conv2d(inputs, _WIDTH, 3, stride, 1, bias=False), nn.BatchNorm2d(_WIDTH), nn.ReLU()]
        self.classifier = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(_WIDTH, 1))
        self.to(memory_format=torch.channels_last)

    def features(self, images: Tensor) -> Tensor:
        return self.head(images * GREY_LEVELS)

    def forward(self, images: Tensor) -> Tensor:
        rows = (images.shape[2] - self.head.block_size) // (self.head.stride or self.head.block_size) + 1
        # The gate spreads the features over orders of magnitude; the logarithm keeps both sides of T in view.
        return self.classifier(self.features(images).log1p().unflatten(1, (images.shape[1], rows, -1)))

    def stages(self) -> list[list[nn.Parameter]]:
        """Nothing is learned before the gate, so the stem is empty and `freeze=1` holds T, c1 and c2 alone."""
        return [[], list(self.head.parameters()), list(self.classifier.parameters())]

    def logged_values(self) -> dict[str, float]:
        return {f"head/{name}": value for name, value in self.head.values().items()}


class BlockSVM(FittedBuffers):
    """The paper's SVM. scikit-learn fits it; what it found is kept as tensors, with no pickle.

    It takes the block arguments of `BlockNetwork`, a kernel (`rbf` or `linear`) and C.
    """

    name = BLOCK_SVM
    mean: Tensor
    deviation: Tensor
    vectors: Tensor
    weights: Tensor
    bias: Tensor
    gamma: Tensor

    def __init__(
        self,
        block_size: int = 14,
        block_stride: int | None = None,
        gradient_threshold: float = 77.0,
        c1: float = 0.07,
        c2: float = 2.5,
        svm_kernel: str = "rbf",
        svm_c: float = 10.0,
    ) -> None:
        super().__init__("mean", "deviation", "vectors", "weights", "bias", "gamma")
        self.arguments = _block_arguments(block_size, block_stride, gradient_threshold, c1, c2)
        self.blocks, self.kernel, self.c = tuple(self.arguments.values()), svm_kernel, svm_c
        self.arguments |= {"svm_kernel": svm_kernel, "svm_c": svm_c}

    def features(self, images: Tensor) -> Tensor:
        return gradient_block_max(images * GREY_LEVELS, *self.blocks)

    def fit(self, features: Tensor, is_bona_fide: Tensor, balance_classes: bool) -> None:
        from sklearn.preprocessing import StandardScaler  # slow to import, and only fitting needs it
        from sklearn.svm import SVC

        scaler = StandardScaler()
        standard = scaler.fit_transform(features.double().numpy(force=True))
        gamma = 1 / (standard.shape[1] * (standard.var() or 1))  # scikit-learn's "scale"
        svm = SVC(C=self.c, kernel=self.kernel, gamma=gamma, class_weight="balanced" if balance_classes else None)
        svm.fit(standard, is_bona_fide.numpy(force=True))
        found = (scaler.mean_, scaler.scale_, svm.support_vectors_, svm.dual_coef_.T, svm.intercept_, gamma)
        for name, value in zip(list(self._buffers), found, strict=True):
            setattr(self, name, torch.tensor(value, dtype=torch.float32, device=features.device))

    def forward(self, images: Tensor) -> Tensor:
        standard = (self.features(images) - self.mean) / self.deviation
        similarity = standard @ self.vectors.T
        if self.kernel == "rbf":
            distance = standard.square().sum(1, keepdim=True) - 2 * similarity + self.vectors.square().sum(1)
            similarity = torch.exp(-self.gamma * distance)
        return similarity @ self.weights + self.bias


def _block_arguments(*values: Any) -> dict[str, Any]:
    return dict(zip(("block_size", "block_stride", "gradient_threshold", "c1", "c2"), values, strict=True))

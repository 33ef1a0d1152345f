"""Chunked evaluation, large matrix products, principal components and resizing."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from pad.utils.hardware import reuse_small_blocks


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, and twice as fast for float32 inference on AMD's CPUs.

    PyTorch gives such products to MKL, which leaves those CPUs' widest instructions unused. This is the operator of
    oneDNN that `torch.compile` puts in their place.
    """
    is_inference = not (torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    if is_inference and inputs.is_cpu and inputs.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def main_directions(rows: Tensor, count: int, rounds: int) -> tuple[Tensor, Tensor]:
    """The `count` largest eigenvalues of `rows.T @ rows`, falling, and their (count, D) orthonormal eigenvectors.

    They are estimates, from `rounds` of subspace iteration, and exact if `count` reaches a side of `rows`. Unlike
    `torch.svd_lowrank`, this leaves the global random state alone and gives the same on every device.
    """
    start = torch.randn(min(count, *rows.shape), len(rows), generator=torch.Generator().manual_seed(0))
    along = start.to(rows.device)
    for _ in range(rounds):
        basis = torch.linalg.qr(linear(along, rows.T).T).Q.T
        along = linear(basis, rows)
    values, mixes = torch.linalg.eigh(along @ along.T)
    return values.flip(0).clamp(min=0), mixes.flip(1).T @ basis


def samples_per_chunk(batch: Tensor, elements: int) -> int:
    """As many as make up about `elements` on a CPU. A GPU does best with the whole batch."""
    reuse_small_blocks()
    return max(1, elements // max(1, batch.shape[1:].numel()) if batch.is_cpu else len(batch))


def in_chunks(function: Callable[[Tensor], Tensor], batch: Tensor, elements: int) -> Tensor:
    """`function(batch)`, for a function that treats each sample on its own."""
    if torch.compiler.is_compiling() or len(batch) <= (size := samples_per_chunk(batch, elements)):
        return function(batch)
    return torch.cat([function(part) for part in batch.split(size)])


def resize(images: Tensor, size: int) -> Tensor:
    """(B, C, H, W) float32 -> (B, C, size, size)."""
    if torch.compiler.is_exporting():  # OpenVINO ignores ONNX's `antialias`, and TensorRT rejects it
        return resize_by_products(images, size)
    return F.interpolate(images, (size, size), mode="bilinear", antialias=True)


def resize_by_products(images: Tensor, size: int) -> Tensor:
    """The same as two matrix products."""
    if all(not isinstance(side, torch.SymInt) and side == size for side in images.shape[-2:]):
        return images
    level = images.mean((2, 3), keepdim=True).round()  # thermal counts are large, and differ by little
    images = images - level
    for _ in range(2):
        images = (images @ resizing_weights(images.shape[-1], size, images.device)).transpose(-1, -2)
    return images + level


def resizing_weights(length: int, size: int, device: torch.device) -> Tensor:
    """(length, size): a triangle about each output pixel, as wide as the larger of the two kinds of pixel."""
    places = torch.arange(length, device=device).float()[:, None] + 0.5
    step = (places[-1] + 0.5) / size
    centres = (torch.arange(size, device=device).float() + 0.5) * step
    weights = (1 - (places - centres).abs() / step.clamp(min=1)).clamp(min=0)
    return weights / weights.sum(0, keepdim=True)

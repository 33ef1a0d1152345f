"""Giving each sample of a batch one noise out of several, as a function and as a module."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeGuard

import numpy as np
import torch
from kornia.augmentation import IntensityAugmentationBase2D
from torch import Tensor, nn

from pad.augment import exposure, lighting, sensor
from pad.augment.base import Noise, Values, check_strength
from pad.augment.draws import CHOICE, GATE, OWN_GATE, Draws, to_device
from pad.errors import PadError, suggestion
from pad.labels import NOISES
from pad.ops.devices import float32
from pad.ops.functional import samples_per_chunk

CLEAN = -1
_CHUNK_PIXELS = 1 << 20
_Parts = list[tuple[Any, list[int]]]  # the noises of one group, each with its samples

# With the paper's ranges. The noisy test is made of these, in this order.
STANDARD_NOISES: tuple[Noise, ...] = (
    sensor.RandomBlur(),
    sensor.RandomDarkNoise(),
    sensor.RandomShotNoise(),
    sensor.RandomSaltAndPepper(),
    exposure.RandomUnderExposure(),
    exposure.RandomOverExposure(),
    lighting.RandomPointSource(),
    lighting.RandomPointShadow(),
    lighting.RandomStreakSource(),
    lighting.RandomStreakShadow(),
    lighting.RandomPipeSource(),
    lighting.RandomPipeShadow(),
)
Transform = Callable[[Tensor], Tensor]


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator


def apply_seeded(transform: Transform, images: Tensor, seed: int) -> Tensor:
    """`transform(images)`, with the same result whenever the seed is the same. That keeps resuming exact."""
    if isinstance(transform, nn.Module):
        tensors = (*transform.parameters(), *transform.buffers())
        if any(tensor.device != images.device for tensor in tensors):
            transform.to(images.device)
    with torch.no_grad(), _seeded(seed, images.device):
        result = transform(images)
    if not isinstance(result, Tensor) or result.ndim != images.ndim or result.shape[:2] != images.shape[:2]:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise PadError(
            f"{type(transform).__name__} turned images of {tuple(images.shape)} into {found}. A transform or a noise "
            "must return (B, C, H, W) images with the same B and C."
        )
    return result.to(images.dtype)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds PyTorch's, NumPy's and Python's generators, and gives them their states back afterwards."""
    states = {generator: generator.get_state() for generator in (torch.default_generator, generator_of(device))}
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    for generator in states:
        generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def noise_named(name: str) -> Noise:
    known = {noise.name: noise for noise in STANDARD_NOISES}
    if name not in known:
        raise PadError(f"Unknown noise '{name}'.{suggestion(name, known)} Choose from {', '.join(known)}.")
    return known[name]


def pick_noises(draws: Draws, noises: Sequence[Transform] = STANDARD_NOISES, p: float = 1.0) -> np.ndarray:
    """For each sample, an index into `noises` with probability `p`, and otherwise `CLEAN`."""
    picks = draws.uniform(CHOICE, 0, len(noises)).astype(int)
    own_p = np.array([noise.p if _is_ours(noise) else 1.0 for noise in noises])
    return np.where((draws.uniform(GATE) < p) & (draws.uniform(OWN_GATE) < own_p[picks]), picks, CLEAN)


@torch.no_grad()
def apply_noises(
    images: Tensor,
    picks: np.ndarray,
    draws: Draws,
    severity: float = 1.0,
    noises: Sequence[Transform] = STANDARD_NOISES,
) -> Tensor:
    """A noisy copy of (B, C, H, W) images in [0, 1]. `picks` is what `pick_noises` gives.

    A sample's result depends only on its own draws. Each noise sees only the samples that picked it.
    """
    if images.ndim != 4 or not images.is_floating_point():
        raise PadError(f"Noise needs (B, C, H, W) floats in [0, 1], not {images.dtype} {tuple(images.shape)}.")
    if severity == 0 or images.numel() == 0:
        return images.clone()
    if len(picks) != len(images) or picks.min() < CLEAN or picks.max() >= len(noises):
        raise PadError(f"Each of the {len(images)} images needs one pick, from {CLEAN} to {len(noises) - 1}.")
    # Made outside inference mode, so that a network can learn from it.
    results = images.clone(memory_format=torch.contiguous_format) if CLEAN in picks else images.new_empty(images.shape)
    most = samples_per_chunk(images, _CHUNK_PIXELS)
    with torch.inference_mode(), float32(images.device):
        for groups in _chunks(_groups(picks, noises, most), most):
            samples = [_samples(parts) for parts in groups]
            index = to_device(np.concatenate(samples), images.device, torch.int64)
            chunk = images.index_select(0, index).float().clamp_(0, 1)
            for parts, own in zip(groups, chunk.split([len(own) for own in samples]), strict=True):
                torch.clamp(_rendered(own, parts, draws, severity), 0, 1, out=own)
            results.index_copy_(0, index, chunk.to(images.dtype))
    return results


def _samples(parts: _Parts) -> list[int]:
    return [sample for _, own in parts for sample in own]


def _rendered(images: Tensor, parts: _Parts, draws: Draws, severity: float) -> Tensor:
    """The images of one group under its noises."""
    noise, own_draws = parts[0][0], draws[_samples(parts)]
    if not _is_ours(noise):
        return images.lerp(_checked(apply_seeded(noise, images.clone(), own_draws.seed), images, noise), severity)
    values = _joined([member.sample(draws[own], *images.shape[-2:]) for member, own in parts])
    noisy = noise.render(images, values, own_draws, severity * noise.flags["severity"])
    return _checked(noisy, images, noise).float().contiguous()  # a view of the input cannot be written back over it


def _is_ours(noise: Transform) -> TypeGuard[Noise]:
    """Whether `sample` and `render` are all there is to it."""
    return getattr(type(noise), "apply_transform", None) is Noise.apply_transform


def _groups(picks: np.ndarray, noises: Sequence[Transform], most: int) -> Iterator[_Parts]:
    """For each call, the noises that it applies, each with its samples. No call has over `most` samples.

    Noises that share one `render` share a call, which halves the operations that a GPU has to launch.
    """
    families: dict[Any, list[tuple[Any, int]]] = defaultdict(list)
    for pick, noise in enumerate(noises):
        members = [(noise, sample) for sample in np.flatnonzero(picks == pick).tolist()]
        if _is_ours(noise):
            families[noise.render, noise.flags["severity"]] += members
        else:
            yield from ([(noise, [sample])] for _, sample in members)  # alone, since each sample has its own seed
    for members in families.values():
        for start in range(0, len(members), most):
            by_noise = groupby(members[start : start + most], key=itemgetter(0))
            yield [(noise, [sample for _, sample in own]) for noise, own in by_noise]


def _chunks(groups: Iterable[_Parts], most: int) -> Iterator[list[_Parts]]:
    """Groups that share one gather and one scatter, up to `most` samples in all. On a GPU, that is every group."""
    chunk: list[_Parts] = []
    count = 0
    for parts in groups:
        size = len(_samples(parts))
        if count + size > most:
            yield chunk
            chunk, count = [], 0
        chunk.append(parts)
        count += size
    if chunk:
        yield chunk


def _joined(values: Sequence[Values]) -> Values:
    first, *others = values
    return {name: np.concatenate([own[name] for own in values]) for name in first} if others else first


def _checked(noisy: Tensor, images: Tensor, noise: Transform) -> Tensor:
    if noisy.shape != images.shape:
        raise PadError(f"{type(noise).__name__} changes the image's size, which a noise may not. Make it a transform.")
    return noisy


class NoiseAugmentation(nn.Module):
    """With probability `p`, give each of (B, C, H, W) images in [0, 1] one of `noises`.

    A noise is a name, or an augmentation such as `RandomBlur(sigma=(1, 2))`. The draws depend on `seed`, the
    distributed rank and the number of earlier calls, which is in `state_dict()`. The input is left untouched.
    """

    def __init__(
        self, noises: str | Sequence[str | Transform] = NOISES, p: float = 1.0, severity: float = 1.0, seed: int = 0
    ) -> None:
        super().__init__()
        check_strength(p, severity)
        listed = [noises] if isinstance(noises, str) else list(noises) or [""]
        self.noises = tuple(noise_named(noise) if isinstance(noise, str) else noise for noise in listed)
        self.p, self.severity, self.seed, self.calls = p, severity, seed, 0

    def forward(self, images: Tensor) -> Tensor:
        return self.apply_draws(images, self.next_draws(len(images)))

    def next_draws(self, count: int) -> Draws:
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self.calls += 1
        return Draws.from_generator(np.random.default_rng([self.seed, rank, self.calls]), count)

    def apply_draws(self, images: Tensor, draws: Draws) -> Tensor:
        return apply_noises(images, pick_noises(draws, self.noises, self.p), draws, self.severity, self.noises)

    def get_extra_state(self) -> int:
        return self.calls

    def set_extra_state(self, state: int) -> None:
        self.calls = state


class RandomNoise(IntensityAugmentationBase2D):
    """The same as a kornia augmentation: masks, boxes and keypoints pass, and `params` replay."""

    def __init__(
        self, noises: str | Sequence[str | Transform] = NOISES, p: float = 1.0, severity: float = 1.0, seed: int = 0
    ) -> None:
        super().__init__(p=1.0)  # with its own p < 1, kornia would transform every sample and discard some
        self.noise = NoiseAugmentation(noises, p, severity, seed)

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> dict[str, Tensor]:
        count = batch_shape[0]
        table = self.noise.next_draws(1 if self.same_on_batch else count).table
        return {"draws": torch.from_numpy(table).expand(count, -1)}

    def apply_transform(
        self, input: Tensor, params: dict[str, Tensor], flags: dict[str, Any], transform: Tensor | None = None
    ) -> Tensor:
        return self.noise.apply_draws(input, Draws(params["draws"].numpy(force=True)))

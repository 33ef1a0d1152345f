"""The twelve-noise mix."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pad.augment import NoiseAugmentation
from pad.simulate import nir
from pad.simulate.head import Person
from scripts.bench.peers import albumentations_mix, papers_way
from scripts.bench.timing import in_turns, versus


def faces(count: int, size: int = 224) -> np.ndarray:
    rng = np.random.default_rng(0)
    frames = (nir.render(Person.draw(rng), "bona_fide", index, rng)[0][0] for index in range(count))
    return np.stack([cv2.resize(frame[:, 40:280], (size, size)) for frame in frames])


def cpu(_: Path) -> Iterator[str]:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    images, rng = np.tile(faces(32), (6, 1, 1)), np.random.default_rng(0)
    batches, floats = torch.from_numpy(images)[:, None].div(255).split(32), images / 255
    noise, light, grainy = NoiseAugmentation(), albumentations_mix(), albumentations_mix(grain=True)
    times = in_turns(
        lambda: [noise(batch).shape for batch in batches],
        lambda: [light(image=image[..., None])["image"].shape for image in images],
        lambda: [grainy(image=image[..., None])["image"].shape for image in images],
        lambda: [papers_way(image, rng).shape for image in floats],
    )
    ours, nearest, same_work, paper = (time / len(images) for time in times)
    yield versus("AlbumentationsX, one nearest transform for each noise", ours, nearest, 2, "ms")
    yield versus("AlbumentationsX, with the lighting's shot and dark noise", ours, same_work, 3, "ms")
    yield versus("scikit-image and OpenCV", ours, paper, 20, "ms")


class DeviceTrace(TorchDispatchMode):
    """Counts what would be kernels on a GPU, and the reads of device values that would make the host wait."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels = self.waits = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # in inference mode, composite operators arrive whole and would hide their kernels
            if (result := operator.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                return result
        from_device = any(isinstance(value, torch.Tensor) and value.is_meta for value in args)
        if from_device and operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default):
            self.waits += 1
            return 0
        result = operator(*args, **(kwargs or {}))  # any other read of a meta tensor raises
        self.kernels += isinstance(result, torch.Tensor) and result.is_meta and not operator.is_view
        return result


def launches(_: Path) -> Iterator[str]:
    noise = NoiseAugmentation()
    for size in (32, 512):
        images = torch.empty(size, 1, 224, 224, device="meta")
        noise(images)  # fills the tables
        with DeviceTrace() as trace:
            noise(images)
        yield f"batch of {size}, traced: {trace.kernels} device operations, {trace.waits} host synchronisations"

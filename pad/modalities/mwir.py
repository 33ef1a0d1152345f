"""Mid-wave infrared cameras behind a polarizer."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pad.augment import Draws, mwir
from pad.augment.draws import GATE, to_device
from pad.capture.readers import PolarizerReader
from pad.data.cache.crop_cache import Crops
from pad.labels import ANGLES, MWIR_NOISE_SIZES
from pad.modalities.base import Modality, Tile, Treatment
from pad.models.blocks import GREY_LEVELS
from pad.models.levels import Levels, PolarizationLevels
from pad.polarization.parameters import consistency
from pad.utils.validation import validate_arguments

_FIT_CAPTURES = 256
_FIT_PIXELS_PER_SIDE = 64
_READ_AT_ONCE = 32
_USUAL_SENSOR_NOISE = 0.0003  # of the mean level


class FrameNoise(NamedTuple):
    """A noise on the raw frames. Its name is an argument of `pad.augment.mwir.frame_noise`."""

    name: str
    size: float | None


class MWIR(PolarizerReader, Modality):
    """Four frames through a polarizer, which become DoLP, S0 or Stokes channels on the device, after their noise.

    The arguments are the `data.*` and `augment.*` keys of those names. The sizes of the three noises are for training
    and its validation. The noisy test keeps the default sizes, so that all runs face the same one.
    """

    name = "mwir"
    frames = "the four registered frames at 0, 45, 90 and 135 degrees"
    policies = ("none", "noise", "mixed")  # turning a frame or changing its gain would falsify polarization
    fault_size = 0.5  # nothing real comes near, and every faulty pixel would look polarized
    level_factor = 1.15  # a face has much the same level every day, and an offset changes the degree of polarization
    is_like_photographs = False

    def __init__(
        self,
        representation: str = "dolp",
        scaling: str = "fitted",
        dark_level: float = 0.0,
        register: bool = True,
        mosaic: Sequence[int] | None = None,
        sensor_noise: float | None = None,
        gain_drift: float = MWIR_NOISE_SIZES["gain_drift"],
        slip: float = MWIR_NOISE_SIZES["slip"],
    ) -> None:
        super().__init__(register, mosaic)
        self.arguments |= validate_arguments(
            "data", representation=representation, scaling=scaling, dark_level=dark_level, register=register
        )
        self.arguments |= validate_arguments("augment", sensor_noise=sensor_noise, gain_drift=gain_drift, slip=slip)
        self.uses_polarization = self.arguments["representation"] != "s0"
        self.noises = {name: FrameNoise(name, size) for name, size in MWIR_NOISE_SIZES.items()}

    def measure_consistency(self, crop: np.ndarray) -> float:
        return float(consistency(torch.from_numpy(crop[None])))

    def cache_key(self) -> Any:
        return [self.arguments["register"], self.arguments["mosaic"]] if type(self) is MWIR else super().cache_key()

    def make_levels(self, representation: str | None = None) -> PolarizationLevels:
        own = self.arguments
        return PolarizationLevels(
            representation or own["representation"], own["dark_level"], own["scaling"] == "per_image"
        )

    def fit_levels(self, levels: Levels, crops: Crops, rows: np.ndarray) -> None:
        step = max(1, crops.shape[-1] // _FIT_PIXELS_PER_SIDE)
        sample = [crops.read(part)[..., ::step, ::step].clone() for part in _parts(rows[:_FIT_CAPTURES])]
        cast(PolarizationLevels, levels).fit(torch.cat(sample))

    def example(self, scene: Tensor, grain: Tensor, levels: Levels, peaks: Sequence[float]) -> Tensor:
        return peaks[0] * (0.8 + 0.2 * scene) * (1 + 0.002 * grain)

    def training_noises(self, chosen: Iterable[Any] | None = None, without: Iterable[str] = ()) -> tuple[Any, ...]:
        return tuple(
            noise._replace(size=self.arguments[noise.name]) if isinstance(noise, FrameNoise) else noise
            for noise in super().training_noises(chosen, without)
        )

    def treat(self, crops: Tensor, levels: Levels, draws: Draws, treatment: Treatment) -> tuple[Tensor, np.ndarray]:
        """A noisy sample gets all of the chosen noises of its frames, and then one of any others on its image."""
        if treatment.noisy_share:
            mirrored = np.flatnonzero((draws.uniform(mwir.MIRROR) < 0.5) & treatment.is_training)
            noisy = np.flatnonzero(draws.uniform(GATE) < treatment.noisy_share)
            if len(mirrored):
                index = to_device(mirrored, crops.device, torch.int64)
                crops.index_copy_(0, index, mwir.mirror(crops.index_select(0, index)))
            if len(noisy):
                index, sizes = to_device(noisy, crops.device, torch.int64), self._sizes(treatment, levels)
                crops.index_copy_(0, index, mwir.frame_noise(crops.index_select(0, index), draws[noisy], **sizes))
        others = tuple(noise for noise in treatment.noises if not isinstance(noise, FrameNoise))
        return super().treat(crops, levels, draws, treatment._replace(noises=others))

    def _sizes(self, treatment: Treatment, levels: Levels) -> dict[str, float]:
        usual = _USUAL_SENSOR_NOISE * abs(cast(PolarizationLevels, levels).mean_level)
        sizes = dict.fromkeys(self.noises, 0.0) | {"dark_level": self.arguments["dark_level"]}
        for name, size in (noise for noise in treatment.noises if isinstance(noise, FrameNoise)):
            sizes[name] = (usual if size is None else size) * treatment.severity
        return sizes

    def noises_drawn(self, draws: Draws) -> dict[str, np.ndarray]:
        return {"all": np.ones(len(draws), bool)}

    def describe_samples(self, crops: Crops, fit_rows: np.ndarray) -> pd.DataFrame:
        """The variances of each capture's DoLP and S0 images in grey levels, for the paper's D."""
        levels = {f"variance_{name}": self._fitted(name, crops, fit_rows) for name in ("dolp", "s0")}
        table = pd.DataFrame(np.nan, range(len(crops.records)), list(levels))
        for rows in _parts(np.flatnonzero(crops.acquired)):
            frames = crops.read(rows)
            for column, own in enumerate(levels.values()):
                table.iloc[rows, column] = (own(frames).flatten(1).var(1, correction=0) * GREY_LEVELS**2).numpy()
        return table

    def steps(self, crops: Crops, rows: np.ndarray, fit_rows: np.ndarray) -> list[Tile]:
        frames, unit = crops.read(rows), {"cmap": "gray", "vmin": 0, "vmax": 1}
        counts = unit | {"vmin": float(frames.min()), "vmax": float(frames.max())}
        return [
            *((f"{angle}°", frames[:, index], counts) for index, angle in enumerate(ANGLES)),
            *((title, self._fitted(title.lower(), crops, fit_rows)(frames)[:, 0], unit) for title in ("S0", "DoLP")),
        ]

    def _fitted(self, representation: str, crops: Crops, rows: np.ndarray) -> Levels:
        self.fit_levels(levels := self.make_levels(representation), crops, rows)
        return levels


def _parts(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + _READ_AT_ONCE] for start in range(0, len(rows), _READ_AT_ONCE)]

"""Everything that differs between kinds of camera."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import pandas as pd
import torch
import xxhash
from torch import Tensor

from pad.augment import STANDARD_NOISES, Draws, apply_noises, pick_noises
from pad.augment.mixing import CLEAN, Transform, apply_seeded
from pad.augment.policies import bsc, caution, degraded, geometric, reframed, retoned
from pad.capture.cropping import Cropping
from pad.capture.readers import Reader, ResizedCrop
from pad.data.cache.crop_cache import Crops
from pad.errors import PadError, suggestion
from pad.labels import POLICIES
from pad.models.levels import Levels
from pad.models.preprocessing import PreprocessedBatch, mend, prepare
from pad.models.refusal.validator import InputValidator
from pad.utils.components import digests_of, imported_files

Tile = tuple[str, Tensor, dict[str, Any]]  # of a preview: a title, (B, H, W) images, and arguments of `imshow`
NOISY_SHARE = {"noise": 1.0, "mixed": 0.5, "robust": 0.5}
OTHER_NOISE = -2  # in `Batch.noise`: one that is not the modality's


class Treatment(NamedTuple):
    """The default is nothing."""

    policy: str = "none"
    noises: tuple[Any, ...] = ()
    severity: float = 1.0
    is_training: bool = False
    transforms: tuple[Transform, ...] = ()

    @property
    def noisy_share(self) -> float:
        return NOISY_SHARE.get(self.policy, 0.0)

    def weights(self, draws: Draws, is_bona_fide: np.ndarray) -> np.ndarray:
        """The policy's own factor on each sample's loss."""
        return caution(draws, is_bona_fide) if self.policy == "robust" else np.ones(len(draws))


class Modality(Reader):
    """A kind of camera. As it stands, it is one grey image of any depth. A subclass changes what differs.

    Attributes:
        name: names run folders and the cache's, and stands in reports and ONNX files.
        columns: the manifest's columns that hold a capture's files.
        channels: of a capture after `develop`.
        frames: those channels in words, for the user of an ONNX file.
        detectors: the choices of `data.detector` that work on such images.
        policies: the choices of `augment.policy` that make physical sense.
        noises: by name, what the noisy test, the robustness table and by default training are made of.
        fault_size: a pixel that differs from its neighbours by this many times the picture's range is mended.
        level_factor: a crop whose peak is this many times beyond those in training is refused.
        is_like_photographs: whether a network pretrained on photographs can tell a face from other things in it.
    """

    policies: Sequence[str] = POLICIES
    noises: Mapping[str, Any] = {noise.name: noise for noise in STANDARD_NOISES}
    fault_size: float = 2.5  # glints in eyes reach 2.4
    level_factor: float = 3.0  # cameras put 10 to 16 bits in a 16-bit file, and nothing but the levels tells which
    is_like_photographs: bool = True
    face_channels: slice | None = None  # among several streams or colours, those that show the face

    # From files to crops, with what `Reader` has. This happens once for each capture, into the cache.

    def mended(self, frames: np.ndarray) -> np.ndarray:
        return mend(torch.from_numpy(frames[None]), self.fault_size)[0][0].numpy()

    def resized(self, faces: Sequence[np.ndarray], depth: str, cropping: Cropping) -> ResizedCrop:
        prepared = self.prepare([torch.from_numpy(face[None]) for face in faces], depth, cropping)
        pixels, low, high, is_blank = (own[0].numpy()[()] for own in prepared)
        return ResizedCrop(pixels, low, high, bool(is_blank))

    def separate(self, crops: Tensor) -> list[Tensor]:
        """The channels of each stream, from a (B, channels, H, W) batch."""
        return [crops]

    def prepare(self, faces: Sequence[Tensor], depth: str, cropping: Cropping) -> PreprocessedBatch:
        """From the face that is cut out of each stream to one crop. The ONNX file runs this too."""
        return prepare(faces[0], cropping, self.fault_size, self.rounds(depth))

    def crop_dtype(self, depth: str) -> np.dtype:
        return np.dtype(depth if self.rounds(depth) else np.float32)

    def rounds(self, depth: str) -> bool:
        """Whether crops are kept in the whole numbers of their source, which saves space."""
        return False

    def cache_key(self) -> Any:
        """Plain values that change whenever the crops would: here, the class's files and the object's attributes."""
        modules = sorted({kind.__module__ for kind in type(self).__mro__})
        if "__main__" in modules:  # in a notebook, code has no file; its pickle holds the code itself
            return xxhash.xxh3_64_hexdigest(cloudpickle.dumps(self))
        attributes = {name: value for name, value in vars(self).items() if name != "noises"}
        files = [digests_of(imported_files(module)) for module in modules]
        return [type(self).__qualname__, files, xxhash.xxh3_64_hexdigest(cloudpickle.dumps(attributes))]

    # From crops to the network's input. This happens to each batch, and inside the ONNX file.

    def make_levels(self) -> Levels:
        """The module that maps (B, channels, H, W) raw crops to about [0, 1]."""
        return Levels(self.channels)

    def make_guard(self, features: Any) -> InputValidator:
        return InputValidator(self.uses_polarization, features, self.face_channels, self.stream_count)

    def fit_levels(self, levels: Levels, crops: Crops, rows: np.ndarray) -> None:
        """Set its range from the training rows. A deep file rarely uses its whole range."""
        records = crops.records[rows]
        levels.set_range(float(records["low"].min()), float(records["high"].max()))

    def peak_limits(self, peaks: Sequence[Any], depth: str) -> tuple[Any, Any]:
        """The levels that a crop's peak must lie between, from the lowest and highest peaks in training."""
        lowest, highest = peaks
        if lowest <= 0:
            return lowest - 3 * (highest - lowest), highest + 3 * (highest - lowest)
        return lowest / self.level_factor, highest * self.level_factor

    def example(self, scene: Tensor, grain: Tensor, levels: Levels, peaks: Sequence[float]) -> Tensor:
        """Raw crops in the range of training, for checking an ONNX file. `scene` is smooth and in about [0, 1]."""
        return levels.offset.mean() + levels.scale.mean() * (0.2 + 0.6 * scene + 0.01 * grain)

    # Noise.

    def training_noises(self, chosen: Iterable[Any] | None = None, without: Iterable[str] = ()) -> tuple[Any, ...]:
        """The named noises in the modality's own order, then those that are objects."""
        chosen, without = list(self.noises if chosen is None else chosen), list(without)
        names = [noise for noise in chosen if isinstance(noise, str)]
        for name in (*names, *without):
            if name not in self.noises:
                raise PadError(
                    f"{name}: not a noise of {self.name}.{suggestion(name, self.noises)} Remove it from augment.*, or "
                    f"choose from {', '.join(self.noises)}."
                )
        own = [noise for name, noise in self.noises.items() if name in names]
        others = [noise for noise in chosen if not isinstance(noise, str)]
        left_out = [self.noises[name] for name in without]
        if not (noises := [n for n in (*own, *others) if n not in left_out and getattr(n, "name", "") not in without]):
            raise PadError("No training noise is left. Use augment.policy=none for that.")
        return tuple(noises)

    def treat(self, crops: Tensor, levels: Levels, draws: Draws, treatment: Treatment) -> tuple[Tensor, np.ndarray]:
        """Raw crops -> the network's input, and which of `noises` each sample got. It may overwrite `crops`."""
        images, clean = levels(crops), np.full(len(crops), CLEAN)
        for index, transform in enumerate(treatment.transforms, start=1):
            images = apply_seeded(transform, images, (draws.seed + index) % 2**32)
        if treatment.policy == "geometric":
            return geometric(images, draws), clean
        if treatment.policy == "bsc":
            return self.on_light(images, lambda own: bsc(own, draws)), clean
        if treatment.policy == "robust":
            images = reframed(images, draws)
            images = self.on_light(images, lambda own: degraded(retoned(own, draws), draws))
        if not (treatment.noisy_share and treatment.noises and self.light_streams):
            return images, clean
        picks = pick_noises(draws, treatment.noises, treatment.noisy_share)
        places = {name: place for place, name in enumerate(self.noises)}
        ids = np.array([*(places.get(getattr(noise, "name", ""), OTHER_NOISE) for noise in treatment.noises), CLEAN])
        noisy = self.on_light(images, lambda own: apply_noises(own, picks, draws, treatment.severity, treatment.noises))
        return noisy, ids[picks]

    def on_light(self, images: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        """The images with `change` made to each stream that light can disturb."""
        return change(images)

    def noises_drawn(self, draws: Draws) -> dict[str, np.ndarray]:
        """For each noise's name, the samples that get it in the noisy test."""
        picks = pick_noises(draws, list(self.noises.values()))
        return {name: picks == index for index, name in enumerate(self.noises)}

    def check_choices(self, detector: str, policy: str) -> None:
        for key, value, choices in (
            ("data.detector", detector, self.detectors),
            ("augment.policy", policy, self.policies),
        ):
            if value not in choices:
                raise PadError(f"{key}={value} does not suit {self.name} images. Set {key}={' or '.join(choices)}.")

    # What reports and previews show.

    def describe_samples(self, crops: Crops, fit_rows: np.ndarray) -> pd.DataFrame:
        """Further columns for a run's `samples.csv`, with a row for each of the manifest's."""
        return pd.DataFrame(index=range(len(crops.records)))

    def shown(self, images: Tensor) -> Tensor:
        """The network's input as (B, H, W) grey or (B, H, W, 3) colour pictures."""
        return images[:, 0]

    def steps(self, crops: Crops, rows: np.ndarray, fit_rows: np.ndarray) -> list[Tile]:
        """The way from a capture to the network's input. With none, a preview shows the noises."""
        return []

"""A frozen network's features of a data module's samples, through the cache."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from pad.augment import QUALITY_LOSSES, STANDARD_NOISES, Draws
from pad.augment.draws import GATE, mix
from pad.data.cache.feature_cache import FeatureCache
from pad.data.cache.records import cache_root
from pad.datamodules.captures import CaptureDataModule
from pad.datamodules.loaders import Batch, BatchRequest
from pad.modalities import Treatment, is_built_in
from pad.models.refusal.ood import LayoutFeatures
from pad.models.refusal.validator import picture
from pad.ops.devices import full_precision
from pad.utils.components import digests_of, imported_files

if TYPE_CHECKING:
    from pad.models.foundation import FoundationNetwork

_VERSION = 5  # raise it when the same settings would give other features, as when a noise or a policy changes
FILL_BATCH_SIZE = 2048


class CachedFeatures:
    """Features on the network's device. They depend on neither the split nor the seed, so runs share them.

    Set `rounds_views` to compute training views in bfloat16. Whatever gets a score stays in float32.
    """

    def __init__(self, network: "FoundationNetwork", data: CaptureDataModule) -> None:
        self.network, self.data = network, data
        self.rounds_views = False
        recipe = _digest([_VERSION, network.arguments, network.depths, _state_digest(network.frozen)])
        folder = cache_root(data.cache_dir) / f"features-{network.name.partition('.')[0]}-{recipe:016x}"
        self.cache = FeatureCache(folder, len(network.head.mean))
        self._layouts = FeatureCache(folder / "layouts", LayoutFeatures.width)

    @property
    def device(self) -> torch.device:
        return self.network.head.mean.device

    def of(self, rows: np.ndarray, treatment: Treatment) -> Tensor:
        """(N, D) under a treatment of validation or test."""
        keys = self.data.evaluation_keys(rows)
        if treatment.policy != "mixed":
            return self.treated(rows, keys, treatment)
        # Its images are those of the clean and of the noisy test, which other folds need anyway.
        is_noisy = Draws.from_keys(keys).uniform(GATE) < treatment.noisy_share
        parts = [
            self.treated(rows[chosen], keys[chosen], own)
            for chosen, own in ((~is_noisy, Treatment()), (is_noisy, treatment._replace(policy="noise")))
        ]
        return torch.cat(parts)[np.argsort(np.argsort(is_noisy, kind="stable")).tolist()]

    def fill(self, rows: np.ndarray, treatment: Treatment) -> None:
        """Compute what the cache lacks, in larger batches than scoring asks for."""
        for start in range(0, len(rows), FILL_BATCH_SIZE):
            self.of(rows[start : start + FILL_BATCH_SIZE], treatment)

    def of_pictures(self, pictures: Tensor) -> Tensor:
        """(N, D) for (N, 1, H, W) pictures of the network's size that are no samples."""
        keys, channels = _digests(pictures.numpy(force=True)), self.network.arguments["channels"]
        images = pictures.to(self.device).expand(-1, channels, -1, -1)
        return self._through(self.cache, keys, lambda some: self.network.features(images[some.tolist()]))

    def view(self, features: Tensor) -> Tensor:
        """The part that the refusals judge by."""
        return self.network.output_of(features)["view"]

    def treated(self, rows: np.ndarray, draw_keys: np.ndarray, treatment: Treatment) -> Tensor:
        """(N, D) with the given key for each sample's draws."""
        rounds = self.rounds_views and treatment.is_training
        keys = mix(self._keys(rows, draw_keys, treatment), int(rounds))

        def compute(some: np.ndarray) -> Tensor:
            images = torch.cat([batch.images for batch in self._batches(rows[some], draw_keys[some], treatment)])
            with torch.autocast(self.device.type, torch.bfloat16) if rounds else nullcontext():
                return self.network.features(images)

        return self._through(self.cache, keys, compute)

    def layouts(self, rows: np.ndarray, draw_keys: np.ndarray, treatment: Treatment) -> Tensor:
        """The refusals' other view of the same images, which would otherwise be treated again in every run."""
        layout, channels = LayoutFeatures().to(self.device), self.data.modality.face_channels

        def compute(some: np.ndarray) -> Tensor:
            batches = self._batches(rows[some], draw_keys[some], treatment)
            return torch.cat([layout(picture(batch.images, batch.source.crops, channels)) for batch in batches])

        return self._through(self._layouts, self._keys(rows, draw_keys, treatment), compute)

    def _keys(self, rows: np.ndarray, draw_keys: np.ndarray, treatment: Treatment) -> np.ndarray:
        """They differ whenever the treated images would."""
        data, records = self.data, self.data.crops.records[rows]
        keys = _digests(data.crops.pixels[start:end] for start, end in records[["start", "end"]].tolist())
        if treatment != Treatment():
            keys += draw_keys
        modality = data.modality.arguments if is_built_in(data.modality) else data.modality.cache_key()  # type: ignore[attr-defined]
        changes = [[_description(own) for own in part] for part in (treatment.noises, treatment.transforms)]
        how = [modality, _state_digest(data.levels), treatment.policy, float(treatment.severity), changes]
        return mix(keys, _digest([*how, treatment.is_training]))

    def _batches(self, rows: np.ndarray, draw_keys: np.ndarray, treatment: Treatment) -> Iterator[Batch]:
        # A transform draws once for its whole batch, and what the cache keeps must not depend on the batch.
        for part in np.arange(len(rows))[:, None] if treatment.transforms else [slice(None)]:
            yield self.data.batch(BatchRequest(rows[part], draw_keys[part], treatment), self.device)

    def _through(self, cache: FeatureCache, keys: np.ndarray, compute: Callable[[np.ndarray], Tensor]) -> Tensor:
        with full_precision(self.device):
            return torch.from_numpy(cache.get(keys, lambda some: compute(some).numpy(force=True))).to(self.device)


def _description(change: Any) -> Any:
    """Of a noise or transform. It differs whenever its arguments or its code do."""
    if any(change is own for own in (*STANDARD_NOISES, *QUALITY_LOSSES)):
        return change.name
    module = getattr(change, "__module__", "__main__")
    return cloudpickle.dumps(change), {} if module == "__main__" else digests_of(imported_files(module))


def _state_digest(module: nn.Module) -> int:
    return _digest(_digests(value.contiguous().numpy(force=True) for value in module.state_dict().values()).tolist())


def _digests(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).data) for array in arrays), np.uint64)


def _digest(values: list[Any]) -> int:
    return xxhash.xxh3_64_intdigest(repr(values).encode())

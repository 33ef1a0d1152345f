"""Near-infrared cameras."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pad.data.cache.crop_cache import Crops
from pad.labels import NO_LIMIT
from pad.modalities.base import Modality
from pad.models.levels import Levels


class NIR(Modality):
    """One grey image of a lit face, under the twelve noises. An 8-bit image always spans 0 to 255."""

    name = "nir"

    @property
    def arguments(self) -> dict[str, Any]:
        return {}

    def rounds(self, depth: str) -> bool:
        return depth != "float32"

    def cache_key(self) -> Any:
        return [] if type(self) is NIR else super().cache_key()

    def fit_levels(self, levels: Levels, crops: Crops, rows: np.ndarray) -> None:
        if crops.depth == "uint8":
            levels.set_range(0.0, 255.0)
        else:
            super().fit_levels(levels, crops, rows)

    def peak_limits(self, peaks: Sequence[Any], depth: str) -> tuple[Any, Any]:
        return (-NO_LIMIT, NO_LIMIT) if depth == "uint8" else super().peak_limits(peaks, depth)

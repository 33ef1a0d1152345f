"""The data module for each of pad's own modalities."""

from collections.abc import Mapping, Sequence
from typing import Any

from pad.data.manifest.joining import Paths
from pad.datamodules.captures import CaptureDataModule
from pad.modalities import MWIR, NIR, build_modality
from pad.utils.components import accepted


class NIRDataModule(CaptureDataModule):
    """Near-infrared faces under the twelve noises, with the defaults of the `nir` recipe.

    It takes the arguments of `CaptureDataModule`. `color` and `streams` are the `data.*` keys of those names.

    Example:
        data = NIRDataModule("manifest.csv", detector="none", image_size=128, split={"folds": 5, "fold": 0})
    """

    def __init__(
        self,
        manifest: Paths,
        *,
        color: bool = False,
        streams: Sequence[str] | None = None,
        margin: float = 0.5,
        even_draws: bool = True,
        policy: str = "robust",
        split: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        camera = build_modality(NIR.name, {"color": color, "streams": streams})
        split = {"val": 0.12, "balance": True, **(split or {})}
        super().__init__(manifest, camera, margin=margin, even_draws=even_draws, policy=policy, split=split, **options)


class MWIRDataModule(CaptureDataModule):
    """MWIR polarization captures, with the defaults of the `mwir` recipe.

    It takes the arguments of `CaptureDataModule`, and those of `pad.modalities.MWIR`, such as `representation`.
    """

    def __init__(
        self,
        manifest: Paths,
        *,
        detector: str = "none",
        image_size: int = 196,
        margin: float = 0.0,
        batch_size: int = 16,
        **options: Any,
    ) -> None:
        camera = MWIR(**{name: options.pop(name) for name in accepted(MWIR, options)})
        super().__init__(
            manifest, camera, detector=detector, image_size=image_size, margin=margin, batch_size=batch_size, **options
        )

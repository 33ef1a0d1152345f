"""Every setting of a run. The defaults are the recipe `nir_paper`; docs/configs.md is generated from here.

A key that declares no limits has those of its name in `pad.utils.validation.LIMITS`, as the Python argument does.
"""

from dataclasses import asdict, dataclass, field
from math import inf
from typing import Any, cast

from pad.config.settings import settings_of
from pad.config.trainer import TrainerSettings
from pad.data.splits.settings import SplitSettings
from pad.errors import PadError
from pad.labels import (
    BLOCK_HEAD,
    BLOCK_SVM,
    CHECKS,
    DETECTORS,
    LINEAR_HEAD,
    MWIR_NOISE_SIZES,
    MWIR_NOISES,
    NOISES,
    POLICIES,
)
from pad.utils.components import SNAPSHOT, components_in
from pad.utils.validation import CHOICES, neutral_setting, setting

_CAMERA_KEYS = (
    "color",
    "streams",
    "representation",
    "scaling",
    "dark_level",
    "register",
    "mosaic",
    "sensor_noise",
    "gain_drift",
    "slip",
)


@dataclass
class RunSettings:
    dir: str | None = neutral_setting(None, "The run's folder. If null, it is `runs/<modality>-<id>`.", is_path=True)
    report: bool = neutral_setting(True, "Write `report.html` after training.")
    checkpoint_minutes: float = neutral_setting(
        5.0, "Minutes between saves of `last.ckpt` within a long epoch.", limits=(0, inf)
    )
    code_dirs: list[str] | None = neutral_setting(
        None, "More folders to search for the modules of your components.", is_path=True
    )


@dataclass
class DataSettings:
    manifest: Any = neutral_setting(
        None, "The CSV file that lists the captures, or a list of such files.", is_path=True
    )
    name: str | None = setting(
        None, "A name for the data set. Equal ids count as one person, unless their data sets have different names."
    )
    bona_fide_label: str | None = neutral_setting(
        None, "The label that means bona fide. All other labels then mean an attack."
    )
    allow: list[str] | None = neutral_setting(
        None, "A list of data checks to waive, which the results then name.", choices=CHECKS
    )
    detector: str = setting(
        "retinaface", "The face detector for rows that have no box. `none` takes the whole image.", choices=DETECTORS
    )
    detector_size: int | None = setting(
        None, "Long side of the detector's input, in pixels. If null, 640 for RetinaFace and 320 for YuNet."
    )
    rotate: int = setting(0, "Degrees to turn every frame clockwise: 0, 90, 180 or 270.", limits=(0, 270))
    frames_per_video: int | None = setting(
        None, "Frames to take from each video. If null, 10 from a video file, or all frames that the manifest lists."
    )
    color: bool = setting(False, "Feed the network red, green and blue in place of grey.")
    streams: list[str] | None = setting(
        None, "Streams to stack into one input: `[ir,depth]` reads `path_ir` and `path_depth`."
    )
    margin: float = setting(0.1, "Widen the square around the face by this share of its side.")
    image_size: int = setting(224, "Side of the model's input, in pixels.")
    batch_size: int = setting(32, "Samples per step on each device.")
    even_draws: bool = setting(
        False,
        "In training, draw both classes equally often, and weight each person by the root of their sample count.",
    )
    cache_dir: str | None = neutral_setting(
        None, "Where crops are cached. If null, in the folder `pad` inside your cache folder.", is_path=True
    )
    workers: int | None = neutral_setting(None, "Threads that fill the cache. If null, one for each core, up to 16.")
    representation: str = setting("dolp", "MWIR: the image that the model is given.", choices=CHOICES["representation"])
    scaling: str = setting(
        "fitted",
        "MWIR: scale all images by one range that is fitted in training, or each image by its own range.",
        choices=CHOICES["scaling"],
    )
    dark_level: float = setting(0.0, "MWIR: counts that the camera gives for no radiation.")
    register: bool = setting(True, "MWIR: align the four frames. Mosaics are never aligned.")
    mosaic: list[int] | None = setting(
        None, "MWIR: the angles of a 2 x 2 mosaic file, row by row, such as `[90,45,135,0]`."
    )


@dataclass
class AugmentSettings:
    policy: str = setting("mixed", "How training images are augmented.", choices=POLICIES)
    transforms: list[Any] | None = setting(
        None, "Components that change training images before the policy does.", is_component=True
    )
    noises: list[Any] | None = setting(
        None,
        "Training noises, as names or components. If null, all noises of the modality.",
        choices=NOISES + MWIR_NOISES,
        is_open=True,
        is_component=True,
        home="pad.augment",
    )
    without: list[str] | None = setting(
        None, "Noises left out of training.", choices=NOISES + MWIR_NOISES, is_open=True
    )
    severity: float = setting(1.0, "Strength of training noise.")
    sensor_noise: float | None = setting(
        None, "MWIR: the noise's standard deviation, in counts. If null, 0.03% of the training frames' mean."
    )
    gain_drift: float = setting(MWIR_NOISE_SIZES["gain_drift"], "MWIR: largest relative change of a frame's gain.")
    slip: float = setting(MWIR_NOISE_SIZES["slip"], "MWIR: largest shift of a frame, in pixels.")


@dataclass
class ModelSettings:
    backbone: str = setting("mobilenetv3_large_100", f"A timm model, `{BLOCK_HEAD}` or `{BLOCK_SVM}`.")
    head: str | None = setting(
        None, "Freeze the timm model, and fit only this head on its cached features.", choices=(LINEAR_HEAD,)
    )
    network: Any = setting(None, "Your own network as a component, in place of the backbone.", is_component=True)
    loss: Any = setting(None, "Your own loss as a component. If null, binary cross-entropy.", is_component=True)
    freeze: int = setting(0, "Freeze the stem and this many of the first stages. 0 freezes nothing.")
    pretrained: bool = setting(True, "Start a timm model from its published weights.")
    weights: str | None = neutral_setting(
        None, "A local file of the published weights, to use instead of downloading them.", is_path=True
    )
    init_from: str | None = neutral_setting(None, "A finished run to fine-tune.", is_path=True)
    noise_head: bool = setting(False, "NIR: add a head that learns which noise a sample has.")
    noise_head_weight: float = setting(0.2, "Weight of the noise head's loss.")
    block_size: int = setting(14, "MWIR: the side B of a block, in pixels.")
    block_stride: int | None = setting(None, "MWIR: the stride S of the blocks. If null, it is B.")
    gradient_threshold: float = setting(77.0, "MWIR: the gradient threshold T, in grey levels.")
    c1: float = setting(0.07, "MWIR: the factor for gradients under T.")
    c2: float = setting(2.5, "MWIR: the factor for gradients of T or more.")
    temperature: float = setting(
        8.0, "MWIR: width of the smooth change from c1 to c2, in grey levels.", limits=(1e-6, inf)
    )
    svm_kernel: str = setting("rbf", "The SVM's kernel.", choices=CHOICES["svm_kernel"])
    svm_c: float = setting(10.0, "The SVM's C.")


@dataclass
class OptimSettings:
    optimizer: Any = setting(
        None, "The optimiser, as a component. If null, AdamW.", is_component=True, home="torch.optim"
    )
    scheduler: Any = setting(
        None,
        "The scheduler, as a component. If null, a warm-up and then a cosine decay.",
        is_component=True,
        home="torch.optim.lr_scheduler",
    )
    scheduler_interval: str | None = setting(
        None,
        "When your scheduler steps. If null, after each epoch, or after each step if it takes `total_steps`.",
        choices=CHOICES["scheduler_interval"],
    )
    lr: float = setting(1e-3, "The learning rate, at its peak.")
    weight_decay: float = setting(0.01, "Weight decay. Biases and norm layers get none.")
    warmup: float = setting(0.1, "Share of the steps in which the learning rate rises to its peak.")
    balance_classes: bool = setting(True, "Weight the loss so that both classes count equally.")
    label_smoothing: float = setting(0.0, "Move the loss's targets this share of the way to 0.5.")
    least_steps: int = setting(
        0,
        "Repeat small data within each epoch to reach this many steps, unless `trainer.*` sets the length.",
        limits=(0, inf),
    )
    keep: str = setting(
        "best", "The weights to keep: those with the lowest validation EER, or the last.", choices=("best", "last")
    )


@dataclass
class EvalSettings:
    criterion: str = setting("eer", "The rule that chooses the threshold on validation. See `pad metrics --help`.")
    seed: int = setting(0, "The seed for the noise of validation and test samples.")
    robustness: bool = setting(False, "After training, also measure the error rates under each noise.")
    severities: list[float] = setting([0.5, 1.0, 1.5], "The strengths at which each noise is measured.", limits=(0, 10))


@dataclass
class WandbSettings:
    mode: str = neutral_setting(
        "offline", "How to log to W&B. Only `online` sends anything.", choices=("offline", "online", "disabled")
    )
    project: str = neutral_setting("pad", "The W&B project.")
    entity: str | None = neutral_setting(None, "The W&B team or user.")
    group: str | None = neutral_setting(None, "The W&B group. In a sweep, the default is its name.")
    name: str | None = neutral_setting(None, "The run's name in W&B.")


@dataclass
class Config:
    modality: Any = setting(
        "nir", "The kind of camera, as a name or a component.", choices=("nir", "mwir"), is_component=True
    )
    seed: int = setting(0, "The seed for the initial weights, the sample order and the training noise.")
    run: RunSettings = field(default_factory=RunSettings)
    data: DataSettings = field(default_factory=DataSettings)
    split: SplitSettings = field(default_factory=SplitSettings)
    augment: AugmentSettings = field(default_factory=AugmentSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)

    def require_manifest(self) -> str | list[str]:
        if not self.data.manifest:
            raise PadError("No data is given. Add data.manifest=FILE.csv; `pad index` or `pad simulate` makes one.")
        return cast(str | list[str], self.data.manifest)

    def require_splits(self) -> None:
        if not self.split.test:
            raise PadError("split.test=0 tests nobody. Raise it; `pad finalize` makes a model from everybody's data.")
        if not (self.split.val or self.model.head):
            raise PadError("split.val=0 leaves nobody to choose the threshold on. Raise it, or use nir_foundation.")

    @property
    def has_components(self) -> bool:
        return any(components_in(settings_of(self)))

    @property
    def code_folders(self) -> list[str]:
        """Where the modules of components are looked for, in order."""
        snapshot = [f"{self.run.dir}/{SNAPSHOT}"] if self.run.dir else []
        return [*(self.run.code_dirs or ()), ".", *snapshot]

    @property
    def cropping(self) -> dict[str, Any]:
        """The keys that say how a face is found and cut out."""
        return {
            name: getattr(self.data, name) for name in ("detector", "detector_size", "margin", "image_size", "rotate")
        }

    def camera_options(self) -> dict[str, Any]:
        """The keys that a modality may take as arguments."""
        both = asdict(self.data) | asdict(self.augment)
        return {name: both[name] for name in _CAMERA_KEYS}

    def data_options(self) -> dict[str, Any]:
        """The arguments of a data module that is only to be scored."""
        own = {name: value for name, value in asdict(self.data).items() if name not in (*_CAMERA_KEYS, "manifest")}
        return own | {"eval_seed": self.eval.seed, "accelerator": self.trainer.accelerator}

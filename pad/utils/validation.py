"""Declaration of settings, and validation of plain arguments by the same limits."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from math import inf
from numbers import Integral, Real
from typing import Any

from pad.errors import PadError, suggestion
from pad.labels import CHECKS, TURNS

UNLIMITED = (-inf, inf)
# For the arguments of data modules, tasks and modalities, and the config keys of the same names.
# Two integer limits require an integer.
LIMITS: dict[str, tuple[float, float]] = {
    "seed": (0, 2**32 - 1),
    "detector_size": (64, 1024),
    "frames_per_video": (1, 1000),
    "margin": (0, 4.0),
    "image_size": (16, 1024),
    "batch_size": (1, 65536),
    "workers": (1, 256),
    "dark_level": UNLIMITED,
    "severity": (0, 10.0),
    "sensor_noise": (0, inf),
    "gain_drift": (0, 0.1),
    "slip": (0, 5.0),
    "freeze": (0, 1000),
    "noise_head_weight": (0, inf),
    "block_size": (1, 1024),
    "block_stride": (1, 1024),
    "gradient_threshold": (0.001, inf),
    "c1": (0, inf),
    "c2": (0, inf),
    "svm_c": (1e-9, inf),
    "lr": (0, inf),
    "weight_decay": (0, inf),
    "warmup": (0, 1.0),
    "label_smoothing": (0, 0.99),
}
CHOICES: dict[str, Sequence[Any]] = {
    "allow": CHECKS,
    "rotate": TURNS,
    "representation": ("dolp", "s0", "stokes"),
    "scaling": ("fitted", "per_image"),
    "svm_kernel": ("rbf", "linear"),
    "scheduler_interval": ("epoch", "step"),
} | dict.fromkeys(("color", "register", "even_draws", "balance_classes"), (True, False))


@dataclass(frozen=True)
class SettingInfo:
    doc: str
    choices: Sequence[str] = ()
    limits: tuple[float, float] = UNLIMITED
    changes_result: bool = True
    is_open: bool = False  # a user's modality can add to the choices
    is_path: bool = False
    is_component: bool = False  # it may be one, or for a list hold them
    home: str = ""  # the module in which a component's bare class name is looked for


def setting(default: Any, doc: str, **about: Any) -> Any:
    return field(default_factory=lambda: copy(default), metadata={"about": SettingInfo(doc, **about)})


def neutral_setting(default: Any, doc: str, **about: Any) -> Any:
    """A setting that changes no result."""
    return setting(default, doc, changes_result=False, **about)


def validate_choice(key: str, value: Any, choices: Sequence[Any]) -> Any:
    """Return `value`, in lower case if it is text, or raise if it is not among `choices`."""
    value, names = value.lower() if isinstance(value, str) else value, [str(choice) for choice in choices]
    if value not in choices:
        raise PadError(f"{key}={value} is not known.{suggestion(str(value), names)} Choose from {', '.join(names)}.")
    return choices[choices.index(value)]


def validate_range(key: str, value: Any, low: float, high: float) -> None:
    if not (low <= value <= high and abs(value) != inf):
        expected = f"from {low:g} to {high:g}" if high < inf else f"of at least {low:g}" if low > -inf else ""
        raise PadError(f"{key}={value} is out of range. Give a finite number {expected}".rstrip() + ".")


def validate_number(key: str, value: Any, low: float, high: float) -> float:
    """Return `value` as a plain `int` if both limits are integers, and otherwise as a `float`."""
    cls, abstract_type = (int, Integral) if isinstance(low + high, int) else (float, Real)
    if not isinstance(value, abstract_type):
        raise PadError(f"{key}={value!r} has the wrong type. Give a value of type {cls.__name__}.")
    validate_range(key, value, low, high)
    return cls(value)  # type: ignore[call-overload]


def validate_arguments(section: str, /, **arguments: Any) -> dict[str, Any]:
    """The arguments as plain values, checked against `LIMITS` and `CHOICES`. Errors call them `section.name`."""
    for name, value in arguments.items():
        if value is not None and name in LIMITS:
            arguments[name] = validate_number(f"{section}.{name}", value, *LIMITS[name])
        elif value is not None:
            arguments[name] = validate_choice(f"{section}.{name}", value, CHOICES[name])
    return arguments

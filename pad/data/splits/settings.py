"""The `split.*` settings."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

from pad.errors import PadError, suggestion
from pad.labels import BY_IMAGE, BY_PARTICIPANT
from pad.utils.validation import LIMITS, setting, validate_choice, validate_number


@dataclass
class SplitSettings:
    seed: int = setting(0, "The seed that decides who is in which split.", limits=LIMITS["seed"])
    val: float = setting(
        0.2, "Share of participants for validation. It may be 0 if `model.head` is set.", limits=(0, 0.9)
    )
    test: float = setting(0.1, "Share of participants for testing, if there are no folds.", limits=(0, 0.9))
    balance: bool = setting(False, "Give each split its share of each class's samples, as well as of the people.")
    folds: int | None = setting(None, "Number of cross-validation folds.", limits=(2, 1000))
    fold: int = setting(0, "The fold to test, counted from 0.", limits=(0, 999))
    contrast: float = setting(
        1.0, "Share of training participants who keep both classes. The others keep one.", limits=(0, 1.0)
    )
    hold_out_attack: str | None = setting(None, "An attack type to leave out of training and validation.")
    disjoint_instruments: bool | None = setting(
        None,
        "Drop samples so that no `instrument` in the test is also in another split. If null, wherever the split can.",
    )
    by: str = setting(
        "participant", "What stays in one split: a participant, an `image`, or each value of another column."
    )
    domain: str | None = setting(None, "A column, such as the camera. Each fold tests on one of its values.")
    allow_overlap: bool = setting(False, "Let a person be in two splits. The results then say so.")

    def __post_init__(self) -> None:
        self.by = self.by.strip().lower()

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Raises `PadError` for an unknown key or an invalid value."""
        declared, arguments = {field.name: field for field in fields(cls)}, dict(values)
        for name, value in values.items():
            if name not in declared:
                raise PadError(f"unknown key 'split.{name}'.{suggestion(name, declared)}")
            if value is not None and declared[name].type in (bool, bool | None):
                arguments[name] = validate_choice(f"split.{name}", value, (True, False))
            elif value is not None and declared[name].type not in (str, str | None):
                arguments[name] = validate_number(f"split.{name}", value, *declared[name].metadata["about"].limits)
        (settings := cls(**arguments)).validate()
        return settings

    def validate(self) -> None:
        if self.val + self.test >= 1:
            raise PadError("split.val and split.test leave nobody to train on. Lower them.")
        if self.fold >= (self.folds or 1) and not self.domain:
            raise PadError(f"split.fold={self.fold} does not exist. Folds count from 0 and must be below split.folds.")

    @property
    def columns(self) -> list[str]:
        """Those of the user's that the split depends on."""
        return [name for name in (self.by, self.domain) if name and name not in (BY_PARTICIPANT, BY_IMAGE)]


class SplitRules(NamedTuple):
    """Protections against leaks. A resumed run keeps those that it began with, so that its split does not change."""

    groups_copies: bool = True  # and, under `model.init_from`, keeps the parent's training people out of validation
    matches_loosely: bool = True  # trimmed copies of an image, and ids that differ only in punctuation
    enforces_checks: bool = True  # otherwise a failed check becomes a caveat

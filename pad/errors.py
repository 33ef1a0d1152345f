"""Errors that the user can mend, and help with wording them."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class PadError(Exception):
    """A mistake in the input or the set-up. The message names the cause and the fix."""


class Interrupted(Exception):
    """Work was stopped by a signal, after saving what the same command needs to continue."""


def diverged(step: int) -> PadError:
    return PadError(
        f"The loss or the scores became NaN or infinite by step {step}. The last checkpoint is intact, and no result "
        "was written. Lower optim.lr, or set trainer.precision=32."
    )


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' for the nearest known word, or nothing."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def listing(items: Sequence[object], most: int = 8, separator: str = ", ") -> str:
    shown = separator.join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown}{separator}and {len(items) - most} more"

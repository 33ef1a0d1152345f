"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

import sys
from collections.abc import Iterable

from rich.console import Console
from rich.progress import Progress

# No markup: messages quote the user's own text.
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """The user's text on one line, with nothing that a terminal would obey."""
    return "".join(char if char.isprintable() else " " for char in text)


def say(message: str) -> None:
    stderr.print(message)


def progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    if not stderr.is_terminal:
        yield from items
        return
    # Results that go to a file or a pipe must not be drawn into the bar's stream.
    with Progress(console=stderr, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        yield from bar.track(items, total, description=description)

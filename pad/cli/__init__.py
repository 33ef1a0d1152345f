"""Arguments, messages and exit codes. Commands import what they need when they run, so help is instant."""

import signal
import sys
from io import TextIOWrapper
from typing import Annotated

import typer

import pad
from pad.cli import data, deploying, results, training
from pad.errors import Interrupted, PadError
from pad.utils.hardware import collect_less_often, keep_freed_memory

app = typer.Typer(
    help="Face presentation-attack detection with NIR and MWIR polarization cameras.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    data.simulate,
    data.index,
    data.check,
    training.config,
    data.preview,
    data.difference,
    training.train,
    training.sweep,
    results.evaluate,
    results.metrics,
    results.compare,
    results.report,
    training.finalize,
    training.calibrate,
    deploying.predict,
    deploying.export,
):
    app.command(short_help=command.__doc__)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"pad {pad.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up as Ctrl-C does
    keep_freed_memory()
    collect_less_often()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit the terminal's encoding
    try:
        app(prog_name="pad")
    except PadError as error:
        _fail(f"Error: {error}", 2)
    except Interrupted as stop:
        _fail(str(stop), 130)
    except OSError as error:  # a full disk, a missing permission, a file where a folder should be
        _fail(f"Error: {error}. Mend that, and run the same command again.", 2)


def _fail(message: str, status: int) -> None:
    print(message, file=sys.stderr)
    sys.exit(status)

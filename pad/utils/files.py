"""Reading text and writing files whole."""

import json
import os
from math import inf
from pathlib import Path
from typing import Any

from pad.errors import PadError

FORMAT = 3  # of checkpoints, run folders and JSON output; every earlier one is still read
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: Path, max_bytes: int) -> str:
    """The text of a file in any encoding that editors and spreadsheets save."""
    from charset_normalizer import from_bytes  # 0.02 s, which `pad predict` and `pad --help` need not wait for

    if not path.is_file():
        raise PadError(f"{path}: no such file. Check the path.")
    if path.stat().st_size > max_bytes:
        raise PadError(f"{path} is over the limit of {max_bytes >> 20} MB. Check that it is the right file.")
    # A sample of one byte turns off the language heuristics, which take some valid UTF-8 for Windows-1252.
    decoded = from_bytes(
        path.read_bytes(), steps=1, chunk_size=1, threshold=inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise PadError(f"{path} is not a text file. Save it as UTF-8 text (from a spreadsheet: as CSV).")
    return text


def write_whole(path: Path, content: bytes | memoryview | str) -> None:
    """Write a file so that a kill or a full disk leaves either the old one or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        partial.unlink(missing_ok=True)


def write_error(path: Path, error: OSError) -> PadError:
    return PadError(
        f"Cannot write {path}: {error.strerror}. Free some space or choose another place, then run the same "
        "command again. What was saved before is intact."
    )


def to_json(value: Any) -> str:
    """Strict JSON, in which an undefined number is `null`."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=1) + "\n"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise PadError(f"{path} cannot be read ({error}). Restore it, or train the run again.") from error
    check_format(content.get("format"), path)
    return content


def check_format(version: object, path: Path) -> None:
    if version not in range(1, FORMAT + 1):
        raise PadError(f"{path} has format {version!r}, and this pad reads up to format {FORMAT}. Upgrade pad.")


def run_folder(run: str | Path) -> Path:
    """A run is named by its folder, or by a checkpoint in it."""
    run = Path(run).expanduser()
    return run.parent if run.suffix == ".ckpt" else run

"""A run's directory, and the files in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd
import yaml
from filelock import FileLock, Timeout

from pad.errors import PadError
from pad.migrations import migrate_run, migrate_seen_table
from pad.runs.scores import read_scores, write_scores
from pad.utils.files import FORMAT, read_json, run_folder, to_json, write_whole


class RunIdentity(NamedTuple):
    id: str
    data: str
    start: str  # the local weights that training starts from
    code: dict[str, str]  # the digest of each of the user's files


@contextmanager
def sole_use(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", timeout=5):
            yield
    except Timeout:
        raise PadError(f"Another process is working in {folder}. Wait for it, or set another run.dir.") from None


class RunDirectory:
    """The files of one model on one split."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = run_folder(folder)
        self.model, self.last = self.folder / "model.ckpt", self.folder / "last.ckpt"
        self.best = self.folder / "best.ckpt"

    @classmethod
    def finished(cls, folder: str | Path) -> Self:
        run = cls(folder)
        if not run.is_finished:
            fix = "Run its `pad train` command again to finish it." if run.last.exists() else "Give a run's folder."
            raise PadError(f"{run.folder} is not a finished run: it has no result.json. {fix}")
        return run

    @property
    def is_finished(self) -> bool:
        return (self.folder / "result.json").exists()

    @property
    def has_work(self) -> bool:
        return self.is_finished or self.last.exists() or self.model.exists()

    @property
    def record(self) -> dict[str, Any]:
        """`run.json`, with the run's `tracking_id` in W&B and the `rules` that it resumes under."""
        return migrate_run(self.read("run"))

    @cached_property
    def identity(self) -> RunIdentity:
        return RunIdentity(*map(self.record.__getitem__, RunIdentity._fields))

    @cached_property
    def result(self) -> dict[str, Any]:
        return self.read("result")

    def read(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / f"{name}.json")

    def read_if_there(self, name: str) -> dict[str, Any]:
        return self.read(name) if (self.folder / f"{name}.json").exists() else {}

    def write(self, name: str, content: dict[str, Any]) -> None:
        write_whole(self.folder / f"{name}.json", to_json({"format": FORMAT} | content))

    def table(self, name: str) -> pd.DataFrame:
        content = (file := self.folder / f"{name}.csv").read_bytes()
        if b"\0" in content:  # pandas would skip the zeroed rows, and with them people whom the model has seen
            raise PadError(f"{file} is damaged: it holds zero bytes. Restore it, or train the run again.")
        return pd.read_csv(BytesIO(content), dtype=str, na_filter=False)

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        write_whole(self.folder / f"{name}.csv", table.to_csv(index=False, lineterminator="\n"))

    def seen(self) -> pd.DataFrame:
        """The people and images that this run or one before it learned from, and in which `split`."""
        seen = self.table("seen")
        if "split" in seen:
            return seen
        is_fine_tuned = yaml.safe_load((self.folder / "config.yaml").read_bytes())["model"]["init_from"] is not None
        return seen.assign(**migrate_seen_table(seen, self.table("split"), is_fine_tuned))

    def scores(self, block: str) -> pd.DataFrame:
        return read_scores(self._score_file(block))

    def write_scores(self, block: str, scores: pd.DataFrame) -> None:
        write_scores(self._score_file(block), scores)

    def _score_file(self, block: str) -> Path:
        return self.folder / f"scores-{block.replace('_', '-')}.csv"

    def record_environment(self, environment: dict[str, Any]) -> None:
        """The versions, device and precision. If the run is continued with others, `run.json` lists those too."""
        stored = self.read("run")
        if "environment" not in stored and not self.has_work:
            self.write("run", stored | {"environment": environment})
        elif environment not in [stored.get("environment"), *(later := stored.get("continued_with", []))]:
            self.write("run", stored | {"continued_with": [*later, environment]})

"""A run's identity, and its directory together with its config."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from secrets import token_hex
from typing import Any

import xxhash

from pad.config.loading import stored_config, to_yaml
from pad.config.schema import Config
from pad.config.settings import settings_of
from pad.data.cache.fingerprints import FingerprintedManifest, file_digest
from pad.data.splits.settings import SplitSettings
from pad.errors import PadError
from pad.labels import column_name
from pad.runs.directory import RunDirectory, RunIdentity
from pad.utils.components import SNAPSHOT, digests_of, files_of
from pad.utils.files import run_folder, write_whole

_RESERVED_FILES = ("config.yaml", "split.csv", "samples.csv", "result.json", "sweep.json")
RESULTS_VERSION = 5  # raise it when the same data and settings would give other results, as when a default changes
_RESULT_COLUMNS = ("participant", "label", "attack_type", "split", "instrument", "video")


def data_digest(captures: FingerprintedManifest, split: SplitSettings) -> str:
    """Of the images, boxes, labels and groups, whatever their order and wherever the manifest lies."""
    manifest = captures.manifest
    lines = manifest.names + "\0" + captures.keys.astype(str)
    for column in (*_RESULT_COLUMNS, *map(column_name, split.columns)):
        lines = lines + "\0" + manifest.cells.get(column, "")
    return xxhash.xxh3_64_hexdigest("\n".join(sorted(lines.tolist())).encode())


def code_of(config: Config) -> dict[str, Path]:
    """The user's files that the result depends on. Those of a logger do not count."""
    return files_of(settings_of(config, result_only=True), config.code_folders)


def identify(config: Config, digest: str) -> RunIdentity:
    """`digest` is `data_digest` of the config's data."""
    start = Path(config.model.init_from or config.model.weights or "").expanduser()
    if config.model.init_from:
        start = run_folder(start) / "model.ckpt"
    start_digest = str(file_digest(start)) if config.model.init_from or config.model.weights else ""
    code = digests_of(code_of(config))
    return RunIdentity(run_id(config, digest, start_digest, code), digest, start_digest, code)


def run_id(config: Config, data: str, start: str, code: Mapping[str, str]) -> str:
    everything = json.dumps([RESULTS_VERSION, data, start, code, _chosen_settings(config)], sort_keys=True)
    return xxhash.xxh3_64_hexdigest(everything.encode())[:12]


def _chosen_settings(config: Config) -> dict[str, Any]:
    """Those that change the result and are not at their default, so that a new key renames no run."""
    defaults = settings_of(Config())
    # By their text, since 1 is a count of batches and 1.0 is all of them.
    return {key: own for key, own in settings_of(config, result_only=True).items() if repr(own) != repr(defaults[key])}


class Run(RunDirectory):
    """One model on one split."""

    @cached_property
    def config(self) -> Config:
        return stored_config(self.folder / "config.yaml")

    @property
    def code_files(self) -> dict[str, Path]:
        """The run's copies of the user's files, by relative name."""
        return {str(file.relative_to(self.folder / SNAPSHOT)): file for file in (self.folder / SNAPSHOT).rglob("*.py")}

    def check_is_for(self, config: Config, identity: RunIdentity) -> None:
        """Refuse a folder that holds the work of another run."""
        if not (self.folder / "run.json").exists():
            taken = [name for name in _RESERVED_FILES if (self.folder / name).exists()]
            differences = [f"it holds a {taken[0]} of its own"] if taken else []
            differences += ["it holds another checkpoint"] if self.model.exists() or self.last.exists() else []
        elif self.has_work:
            before, now = (settings_of(own, result_only=True) for own in (self.config, config))
            differences = [f"{key} was {before[key]} and is now {now[key]}" for key in now if before[key] != now[key]]
            differences += ["the images or labels differ"] if self.identity.data != identity.data else []
            differences += ["the starting weights differ"] if self.identity.start != identity.start else []
            then, code = self.identity.code, identity.code
            differences += [f"{file} has changed" for file in then.keys() & code.keys() if then[file] != code[file]]
        else:
            return
        if differences:
            raise PadError(
                f"{self.folder} belongs to another run: {'; '.join(differences)}. Nothing was changed. Set "
                "another run.dir, or delete that folder. `pad train RUN/config.yaml` continues a stored run."
            )

    def begin(self, config: Config, identity: RunIdentity, code: Mapping[str, Path]) -> None:
        """`code` is the user's files, of which the run keeps a copy."""
        for leftover in self.folder.glob(".*.partial"):
            leftover.unlink()
        if not self.has_work:
            self.best.unlink(missing_ok=True)
            for name, file in code.items():
                write_whole(self.folder / SNAPSHOT / name, file.read_bytes())
            # W&B never takes an id twice, and the same run may be trained again or belong to two sweeps.
            own = {"results_version": RESULTS_VERSION, "tracking_id": f"{identity.id}-{token_hex(4)}"}
            self.write("run", identity._asdict() | own)
        write_whole(self.folder / "config.yaml", to_yaml(config))
        self.config = config

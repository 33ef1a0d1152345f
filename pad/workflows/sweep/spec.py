"""A sweep file: a base recipe, arms or a grid, folds and seeds. Nothing here needs the data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from math import inf, prod
from pathlib import Path
from typing import Any, NamedTuple

from pad.config import Config
from pad.config.loading import SWEEPS, ConfigLayers, config_of, locate, parse_overrides, read_layers
from pad.config.settings import COMMAND_LINE, flattened, instantiate, leaves
from pad.config.text import PYTHON_NONE, read_yaml, rename_keys
from pad.errors import PadError, listing, suggestion
from pad.report.render.tables import RATE_NAMES
from pad.utils.components import is_component
from pad.utils.validation import setting

MAX_RUNS = 10_000
_STRUCTURE = ("base", "set", "arms", "grid", "paper")
_REPEATS = {"seed": "sweep.seeds", "split.folds": "sweep.folds"}


@dataclass
class SweepSettings:
    folds: int | None = setting(None, "Test each arm on this many folds. If null, on one split.", limits=(2, 1000))
    seeds: list[int] = setting([0], "Training seeds.", limits=(0, 2**32 - 1))
    baseline: str | None = setting(None, "The arm that the others are compared with. If null, the first arm.")
    rates: list[str] = setting(["acer", "bpcer", "apcer", "hter"], "The table's columns.", choices=tuple(RATE_NAMES))
    workers: int | None = setting(None, "Runs at once without a GPU. If null, one per core, up to 8.", limits=(1, 1024))
    runs_per_gpu: int = setting(1, "Runs at once on each GPU.", limits=(1, 64))
    reports: bool = setting(False, "Write each run's `report.html` too.")


@dataclass
class SlurmSettings:
    partition: str | None = setting(None, "Set it to run the sweep as a Slurm job array.")
    gpus: int = setting(1, "GPUs for each run.", limits=(0, 64))
    cpus: int = setting(4, "Cores for each run.", limits=(1, 1024))
    minutes: int = setting(240, "Time limit. A run that reaches it is saved and requeued.", limits=(1, inf))
    memory_gb: int | None = setting(None, "Memory for each run.", limits=(1, inf))
    account: str | None = setting(None, "The account to charge.")
    qos: str | None = setting(None, "The quality of service.")
    parallel: int = setting(64, "Most runs at once.", limits=(1, inf))


@dataclass
class SweepOptions:
    sweep: SweepSettings = field(default_factory=SweepSettings)
    slurm: SlurmSettings = field(default_factory=SlurmSettings)


class Variant(NamedTuple):
    arm: str
    place: list[str]  # the arm's value on each axis
    config: Config
    domain: str = ""  # the value of `split.domain` that it tests

    @property
    def title(self) -> str:
        split = self.config.split
        fold = f", fold {split.fold}" if split.folds or split.domain else ""
        fold = f", {split.domain} {self.domain}" if self.domain else fold
        return f"{self.arm}{fold}, seed {self.config.seed}"


class SweepSpec(NamedTuple):
    name: str
    folder: Path
    options: SweepOptions
    axes: list[str]
    variants: list[Variant]
    paper: list[list[str]]


Axis = dict[str, dict[str, Any]]  # for each value's name, what it sets


def read_spec(source: str | Path, overrides: Iterable[str] = (), trust_code: bool = False) -> SweepSpec:
    """Every run's config is built, and so checked, here."""
    path = locate(source, SWEEPS)
    tree = read_yaml(path)
    parts = {key: tree.pop(key, "") for key in _STRUCTURE}
    given = {_REPEATS.get(key, key): value for key, value in parse_overrides(overrides).items()}
    for_sweep = {key: given.pop(key) for key in list(given) if key.partition(".")[0] in ("sweep", "slurm")}
    for_runs = flattened(Config, given, COMMAND_LINE)
    base, axes = _base(parts, path), dict(_axes(parts, path))

    # Seeds and folds are the sweep's own, wherever the user put them.
    repeats = {name: base.own.pop(key) for key, name in _REPEATS.items() if key in base.own}
    repeats |= {"sweep.seeds": list(axes.pop("seed"))} if "seed" in axes else {}
    options = instantiate(
        SweepOptions, repeats | _file_options(tree, path) | flattened(SweepOptions, for_sweep, COMMAND_LINE)
    )
    varied = {key for axis in axes.values() for values in axis.values() for key in values}
    if clash := sorted(varied & set(for_runs)):
        raise PadError(f"{path}: {listing(clash)} cannot be both varied and fixed. Remove it from a copy of the file.")
    if own := sorted(varied & {*_REPEATS, "run.dir"} | {"split.fold"} & {*varied, *for_runs}):
        raise PadError(f"{path}: the sweep itself sets {listing(own)}. Use sweep.seeds and sweep.folds.")

    variants = list(_variants(base, list(axes.values()), for_runs, options.sweep, path, trust_code))
    arms = list(dict.fromkeys(variant.arm for variant in variants))
    options.sweep.baseline = baseline = options.sweep.baseline or arms[0]
    if baseline not in arms:
        raise PadError(f"{path}: the baseline '{baseline}' is not an arm. Choose from {listing(arms, 20, '; ')}.")
    folder = Path(variants[0].config.run.dir or f"runs/sweep-{path.stem}").expanduser().absolute()
    return SweepSpec(path.stem, folder, options, list(axes) or ["arm"], variants, _paper(parts["paper"], path))


def _base(parts: dict[str, Any], path: Path) -> ConfigLayers:
    if not parts["base"] or not isinstance(parts["base"], str):
        raise PadError(f"{path} names no base. Add 'base: nir', or another recipe or file.")
    layers = read_layers(locate(parts["base"], relative_to=path.parent))
    folders = () if path.parent == SWEEPS else (path.resolve().parent,)
    layers = layers._replace(folders=(*layers.folders, *folders))
    return layers.then(flattened(Config, _mapping(parts["set"], path, "set"), str(path)))


def _variants(
    base: ConfigLayers, axes: list[Axis], for_runs: dict[str, Any], sweep: SweepSettings, path: Path, trust_code: bool
) -> Iterator[Variant]:
    folds, seeds = range(sweep.folds or 1), dict.fromkeys(sweep.seeds)
    if not 0 < (count := prod(map(len, axes)) * len(folds) * len(seeds)) <= MAX_RUNS:
        raise PadError(f"{path} makes {count:,} runs, and a sweep has 1 to {MAX_RUNS:,}. Change its grid or seeds.")
    for place in product(*axes):
        arm, changes = ", ".join(place) or "base", [axis[name] for axis, name in zip(axes, place, strict=True)]
        # The command line's components come before the arms' arguments to them, and its arguments after.
        arguments = {key: value for key, value in for_runs.items() if ".init_args." in key}
        layers = base.then(for_runs, {"split.folds": sweep.folds, "split.fold": 0}, *changes, arguments)
        try:
            config = config_of(layers, trust_code)
        except PadError as error:
            raise PadError(f"{path}, arm '{arm}': {error}") from error
        if config.split.domain:  # its values are the folds
            config.split.folds = None
        for fold, seed in product([0] if config.split.domain else folds, seeds):
            yield Variant(arm, list(place), replace(config, seed=seed, split=replace(config.split, fold=fold)))


def _file_options(tree: dict[str, Any], path: Path) -> dict[str, Any]:
    """In a file, the `sweep.` keys stand at the top."""
    known = [*_STRUCTURE, *vars(SweepSettings()), "slurm", "sweep"]
    for key in tree:
        if key.partition(".")[0] not in known:
            raise PadError(
                f"{path}: unknown key '{key}'.{suggestion(key, known)} Settings for every run go under 'set:'."
            )
    options = rename_keys(tree, lambda key: f"sweep.{key}" if key in vars(SweepSettings()) else key, path)
    return flattened(SweepOptions, options, str(path))


def _axes(parts: dict[str, Any], path: Path) -> Iterator[tuple[str, Axis]]:
    if arms := _mapping(parts["arms"], path, "arms"):
        yield (
            "arm",
            {name: flattened(Config, _mapping(own, path, name), f"{path}, arm '{name}'") for name, own in arms.items()},
        )
    for key, values in leaves(Config, _mapping(parts["grid"], path, "grid"), source := f"{path}, grid"):
        if not isinstance(values, list):
            raise PadError(f"{path}: the grid's '{key}' needs a list of values, such as [{values}].")
        settings = [flattened(Config, {key: value}, source) for value in values]
        yield key, dict(zip(map(_name_of, values), settings, strict=True))


def _name_of(value: Any) -> str:
    """A value of the grid, as the table shows it."""
    if is_component(value):
        arguments = _name_of(value.get("init_args") or {})
        return f"{value['class_path']}({arguments})" if arguments else str(value["class_path"])
    if isinstance(value, dict):
        return " ".join(f"{name}={_name_of(inner)}" for name, inner in value.items())
    return " + ".join(map(_name_of, value)) or "none" if isinstance(value, list) else str(value)


def _mapping(value: Any, path: Path, name: str) -> dict[str, Any]:
    if value and not isinstance(value, dict) and value not in ("null", "~", PYTHON_NONE):
        raise PadError(f"{path}: '{name}' needs 'key: value' lines under it.")
    return value if isinstance(value, dict) else {}


def _paper(rows: Any, path: Path) -> list[list[str]]:
    if not all(
        isinstance(row, list) and len(row) == len(rows[0]) and all(isinstance(cell, str) for cell in row)
        for row in rows
    ):
        raise PadError(f"{path}: 'paper' needs a list of rows of equal length, the header first.")
    return list(rows)

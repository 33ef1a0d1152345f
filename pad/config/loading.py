"""From a recipe or YAML file, with `extends:` and overrides, to a checked `Config`."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from pad.config.conflicts import check_conflicts
from pad.config.schema import Config
from pad.config.settings import COMMAND_LINE, about, as_list, flattened, instantiate, merged, settings_of
from pad.config.text import dump_yaml, normal_key, read_yaml
from pad.errors import PadError, suggestion
from pad.utils.components import SNAPSHOT, components_in
from pad.utils.files import run_folder

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
SWEEPS = RECIPES / "sweeps"
MAX_EXTENDS = 32
# What the weights of a trained network belong to, and so what fine-tuning takes over.
ARCHITECTURE = (
    "modality",
    "data.image_size",
    "data.color",
    "data.streams",
    "data.representation",
    "model.backbone",
    "model.head",
    "model.network",
    "model.noise_head",
    "model.block_size",
    "model.block_stride",
)
HEAD_VALUES = ("model.gradient_threshold", "model.c1", "model.c2")
_INHERITED = (*ARCHITECTURE, *HEAD_VALUES, "model.temperature", "data.scaling")
# A recipe's value for such a key holds only while the other keys have the recipe's values too.
_SUITED_TO = {
    "model.freeze": ("model.backbone", "model.network", "model.head", "model.pretrained"),
    "augment.policy": ("modality",),
}


class ConfigLayers(NamedTuple):
    """Settings by dotted key, before they are typed."""

    recipe: dict[str, Any]  # from the files that pad ships
    own: dict[str, Any]  # from the user, who has the last word
    folders: tuple[Path, ...] = ()  # of the user's files

    def then(self, *changes: Mapping[str, Any]) -> "ConfigLayers":
        return self._replace(own=merged(self.own, *changes))


def load_config(source: str | Path, overrides: Iterable[str] = (), trust_code: bool = False) -> Config:
    """`source` is a recipe's name or a YAML file; `overrides` are `key=value`, and the later one wins.

    `trust_code` lets `model.init_from` name components. Nothing is imported here.
    """
    return config_of(read_layers(locate(source)).then(read_overrides(overrides)), trust_code)


def config_of(layers: ConfigLayers, trust_code: bool = False) -> Config:
    values, folders = merged(layers.recipe, layers.own), list(layers.folders)
    if parent := values.get("model.init_from"):
        inherited = _inherited(str(parent), layers.own, trust_code)
        values = merged(layers.recipe, inherited, layers.own)
        folders = [run_folder(parent).absolute() / SNAPSHOT, *folders] if any(components_in(inherited)) else folders
    is_nir = layers.recipe.get("modality") == "nir"
    for key, premises in _SUITED_TO.items() if is_nir else ():
        if key not in layers.own and any(values.get(own) != layers.recipe.get(own) for own in premises):
            values.pop(key, None)
    config = build_config(values)
    if config.has_components:
        config.run.code_dirs = list(dict.fromkeys([*map(str, folders), *(config.run.code_dirs or ())])) or None
    return config


def build_config(values: Mapping[str, Any]) -> Config:
    config = instantiate(Config, values)
    check_conflicts(config)
    return config


def stored_config(file: Path) -> Config:
    """A run's `config.yaml` as it stands, with nothing extended or inherited."""
    return build_config(flattened(Config, read_yaml(file, is_generated=True), str(file)))


def with_absolute_paths(config: Config) -> Config:
    """A copy that means the same from any working folder."""
    config = deepcopy(config)
    if config.has_components:
        config.run.code_dirs = [*(config.run.code_dirs or ()), "."]
    for key, value in settings_of(config).items():
        if value and about(Config, key).is_path:
            paths = list(dict.fromkeys(str(Path(own).expanduser().absolute()) for own in as_list(value)))
            section, _, name = key.partition(".")
            setattr(getattr(config, section), name, paths if isinstance(value, list) else paths[0])
    return config


def to_yaml(config: Config) -> str:
    return dump_yaml(asdict(config))


def recipe_names(folder: Path = RECIPES) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def locate(source: str | Path, folder: Path = RECIPES, relative_to: Path = Path()) -> Path:
    """The shipped file of that name, or else the user's file."""
    names = recipe_names(folder)
    if str(source) in names:
        return folder / f"{source}.yaml"
    path = relative_to / Path(str(source).replace("\\", "/")).expanduser()
    if path.is_file():
        return path
    if str(source).lower() in names:
        return folder / f"{str(source).lower()}.yaml"
    raise PadError(f"'{path}' is neither a file nor one of {', '.join(names)}.{suggestion(str(source), names)}")


def parse_overrides(overrides: Iterable[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise PadError(f"'{override}' is not an override. Write key=value, with no spaces around '='.")
        values = merged(values, {normal_key(key): value.strip()})
    return values


def read_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    return flattened(Config, parse_overrides(overrides), COMMAND_LINE)


def read_layers(path: Path, children: tuple[Path, ...] = ()) -> ConfigLayers:
    """A file's settings, over those of the file that it extends."""
    chain = (*children, path.resolve())
    if path.resolve() in children:
        raise PadError(f"'extends' goes in a circle: {' -> '.join(map(str, chain))}. Remove one of them.")
    if len(chain) > MAX_EXTENDS:
        raise PadError(f"{chain[0]}: 'extends' is more than {MAX_EXTENDS} files deep. Merge some of them.")
    tree = read_yaml(path, is_generated=path.name == "config.yaml" and path.with_name("run.json").exists())
    parent = tree.pop("extends", "")
    if not isinstance(parent, str):
        raise PadError(f"{path}: 'extends' takes one recipe or file.")
    layers = read_layers(locate(parent, relative_to=path.parent), chain) if parent else ConfigLayers({}, {})
    values, folder = flattened(Config, tree, str(path)), path.resolve().parent
    if folder == RECIPES.resolve():
        return layers._replace(recipe=merged(layers.recipe, values))
    return layers.then(values)._replace(folders=(folder, *layers.folders))


def _inherited(parent: str, own: Mapping[str, Any], trust_code: bool) -> dict[str, Any]:
    """The architecture of the run to fine-tune, where the user has not set it. Training says if that run is gone."""
    file = run_folder(parent).absolute() / "config.yaml"
    if not file.is_file() or own.keys() >= set(_INHERITED):
        return {}
    theirs = settings_of(stored_config(file))
    inherited = {key: theirs[key] for key in _INHERITED if key not in own}
    if isinstance(inherited.get("modality"), str):
        del inherited["modality"]  # that choice is the recipe's, and goes with its other settings
    if not trust_code and (component := next(components_in(inherited), None)):
        raise PadError(
            f"model.init_from={parent} uses {component['class_path']}, and importing that runs its code. If you "
            "trust it, add --trust-code (in Python, trust_code=True)."
        )
    return inherited

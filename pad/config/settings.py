"""Declaring a setting, and turning dotted keys with text values into a checked dataclass."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field, fields, is_dataclass
from functools import cache, reduce
from types import NoneType
from typing import Any, cast, get_args, get_origin

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pad.config.text import PYTHON_NONE, PlainScalar, normal_key, parse_yaml, register_key, typed
from pad.errors import PadError, suggestion
from pad.utils.components import normalised
from pad.utils.validation import LIMITS, UNLIMITED, SettingInfo, validate_choice, validate_range

COMMAND_LINE = "command line"
_NULLS = ("", "~", "null", "Null", "NULL")
# An optimiser's own spelling of these would otherwise make an override of ours do nothing.
_SAME_KEYS = {f"optim.optimizer.init_args.{name}": f"optim.{name}" for name in ("lr", "weight_decay")}


@cache
def declared(schema: type) -> dict[str, Field[Any]]:
    """Every setting of a schema, by dotted key."""
    found: dict[str, Field[Any]] = {}
    for item in fields(schema):
        if is_dataclass(item.type):
            found |= {f"{item.name}.{key}": inner for key, inner in declared(cast(type, item.type)).items()}
        elif "about" in item.metadata:
            found[item.name] = item
    return found


def about(schema: type, key: str) -> SettingInfo:
    return cast(SettingInfo, declared(schema)[key].metadata["about"])


def settings_of(config: Any, *, result_only: bool = False) -> dict[str, Any]:
    """Values by dotted key. With `result_only`, those that make up a run's identity."""
    return {
        key: reduce(getattr, key.split("."), config)
        for key in declared(cast(Any, type(config)))
        if not result_only or about(type(config), key).changes_result
    }


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Settings by dotted key, of which the later wins. A new component drops the arguments of the one before."""
    values: dict[str, Any] = {}
    for key, value in (item for layer in layers for item in layer.items()):
        for replaced in [old for old in values if old.startswith(key) and old[len(key) :][:1] in ("", ".")]:
            del values[replaced]
        values[key] = value
    return values


def flattened(schema: type, tree: Mapping[str, Any], source: str) -> dict[str, Any]:
    """A nested mapping by dotted key, refusing keys that the schema lacks."""
    values: dict[str, Any] = {}
    for key, value in leaves(schema, tree, source):
        is_unquoted = isinstance(value, PlainScalar) or source == COMMAND_LINE
        if is_unquoted and value == PYTHON_NONE and _is_optional(schema, key):
            value = PlainScalar("null")
        if key in declared(schema) and not about(schema, key).is_component:
            if any(isinstance(item, dict | list) for item in as_list(value)):
                raise PadError(f"{source}: '{key}' takes a value or a plain list, not a nested one.")
            values[key] = value
            continue
        if type(value) is str and source == COMMAND_LINE:
            value = parse_yaml(_bracketed(value) if _is_list(schema, key) else value, f"{source}, {key}")
        values[_SAME_KEYS.get(key, key)] = value = typed(value, f"{source}: '{key}'")
        if key == "optim.optimizer" and isinstance(value, dict) and isinstance(value.get("init_args"), dict):
            names = {ours: theirs.rpartition(".")[2] for theirs, ours in _SAME_KEYS.items()}
            values |= {ours: value["init_args"].pop(name) for ours, name in names.items() if name in value["init_args"]}
    return values


def leaves(schema: type, tree: Mapping[str, Any], source: str) -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value as written. A key may also lead into a component: `KEY.init_args.width`."""
    first_keys: dict[str, str] = {}
    for key, written_key, value in _walk_tree(schema, tree, source):
        register_key(first_keys, key, written_key, source)  # `optim.lr` and `optim: {lr: ...}` are one key
        yield key, value


def _walk_tree(schema: type, tree: Mapping[str, Any], source: str, prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    known = declared(schema)
    for name, value in tree.items():
        key = normal_key(prefix + str(name))
        members = [] if key in known else [other for other in known if other.startswith(f"{key}.")]
        owner = _owner(schema, key)
        # Arguments with no `class_path` are added to the component, and do not replace it.
        if isinstance(value, dict) and (
            members or (owner and key == f"{owner}.init_args") or (key == owner and set(value) == {"init_args"})
        ):
            yield from _walk_tree(schema, value, source, f"{key}.")
        elif owner or key in known:
            yield key, name, value
        elif members and value:
            raise PadError(f"{source}: '{key}' is a section. Set one of its keys, such as '{members[0]}'.")
        elif not members:
            same_name = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
            sections = {other.rpartition(".")[0] for other in known}
            hint = suggestion(key, same_name) or suggestion(key, [*known, *sections])
            hint = hint or (f" Did you mean '{same_name[0]}'?" if same_name else " `pad config nir` lists them.")
            raise PadError(f"{source}: unknown key '{key}'.{hint}")


def instantiate[T](schema: type[T], values: Mapping[str, Any]) -> T:
    """The schema's defaults with `values` set, converted to their types and checked."""
    node = OmegaConf.structured(schema)
    for key, value in _with_whole_components(schema, values).items():
        try:
            OmegaConf.update(node, key, _prepared(schema, key, value), merge=False)
        except (OmegaConfBaseException, ValueError) as error:
            kind = declared(cast(Any, schema))[key].type
            wanted = getattr(kind, "__name__", None) if kind in (int, float, bool, str) else kind
            raise PadError(f"{key}={value!r} has the wrong type. Give a value of type {wanted}.") from error
    try:
        config = cast(T, OmegaConf.to_object(node))
    except OmegaConfBaseException as error:
        raise PadError(f"{error.full_key}: {str(error).splitlines()[0]}. Correct its ${{...}}.") from error
    for key, value in settings_of(config).items():
        rules = about(schema, key)
        limits = LIMITS.get(key.rpartition(".")[2], rules.limits) if rules.limits == UNLIMITED else rules.limits
        for item in as_list(value):
            if isinstance(item, str) and rules.choices and not rules.is_open:
                validate_choice(key, item, rules.choices)
            elif isinstance(item, int | float):
                validate_range(key, item, *limits)
    return config


@cache
def _owner(schema: type, key: str) -> str | None:
    """The component setting that `key` is, or leads into."""
    owners = (own for own in declared(schema) if f"{key}.".startswith(f"{own}.") and about(schema, own).is_component)
    return next(owners, None)


def _is_optional(schema: type, key: str) -> bool:
    item: Any = declared(schema).get(key)
    return item is not None and (NoneType in get_args(item.type) or item.default_factory() is None)


def _is_list(schema: type, key: str) -> bool:
    kind = declared(schema)[key].type if key in declared(schema) else None
    return list in map(get_origin, (kind, *get_args(kind)))


def _bracketed(text: str) -> str:
    """On the command line, a list may leave out its brackets."""
    return text if text.startswith(("[", "${")) or text in _NULLS else f"[{text}]"


def _with_whole_components(schema: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """With keys that lead into a component applied to it."""
    whole: dict[str, Any] = {}
    for key, value in values.items():
        owner = _owner(schema, key)
        if owner is None:
            whole[key] = value
        elif owner == key:
            whole[key] = _as_components(schema, key, value)
        else:
            try:
                holder = OmegaConf.create({"value": whole.get(owner) if whole.get(owner) else {}})
                OmegaConf.update(holder, f"value{key.removeprefix(owner)}", value, merge=False)
            except (OmegaConfBaseException, LookupError, TypeError, ValueError) as error:
                raise PadError(
                    f"{key} leads nowhere in {owner}. In a list, count from 0: {owner}.0.init_args."
                ) from error
            whole[owner] = cast(dict[str, Any], OmegaConf.to_container(holder))["value"]
    return {key: _as_components(schema, key, value) if _owner(schema, key) else value for key, value in whole.items()}


def _as_components(schema: type, key: str, value: Any) -> Any:
    """Components in their full form. A name with no dot stays a name where the setting has such names."""
    rules = about(schema, key)

    def full(item: Any) -> Any:
        is_name = isinstance(item, str) and "." not in item and rules.choices
        return item.lower() if is_name else normalised(key, item, rules.home)

    if key == "trainer.logger" and value in (True, False, [True], [False]):  # as Lightning takes it
        return [full("CSVLogger")] if value in (True, [True]) else None
    if value is None:
        return None
    if _is_list(schema, key):
        listed = value.split(",") if isinstance(value, str) else as_list(value)
        found = [full(item.strip() if isinstance(item, str) else item) for item in listed]
        return found if found or rules.choices else None  # for noises, null means all of them
    return full(value)


def _prepared(schema: type, key: str, value: Any) -> Any:
    """What OmegaConf can convert to the setting's type."""
    rules, is_untyped = about(schema, key), declared(schema)[key].type is Any
    if rules.is_component or not isinstance(value, str | list):
        return value
    if value in _NULLS:
        return None
    if rules.is_path and is_untyped:  # one path or several; a comma may be part of a name
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
            value = parse_yaml(value, key)
        return [str(path) for path in value] if isinstance(value, list) else str(value)
    if is_untyped:  # Lightning tells 1 (a count) from 1.0 (a share)
        return typed(PlainScalar(value) if isinstance(value, str) else value, key)
    if isinstance(value, str) and _is_list(schema, key) and not value.startswith("${"):
        value = parse_yaml(_bracketed(value), key)
    if isinstance(value, list):
        return [_spelled(item, rules.choices) for item in value]
    return _spelled(value, rules.choices)


def _spelled(value: Any, choices: Sequence[str]) -> Any:
    if not isinstance(value, str):
        return value
    return value.lower() if choices else str(value)

"""YAML whose values stay text until a schema types them, so that `007` and `no` mean what they say."""

import re
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pad.errors import PadError
from pad.utils.files import read_text

MAX_YAML_BYTES = 1 << 20
PYTHON_NONE = "None"  # unquoted, it is another spelling of null
MAX_VALUES, MAX_DEPTH = 2000, 20  # in one setting; aliases can make billions from a few lines


class PlainScalar(str):
    """Text that YAML could read as a number, a truth value or null."""


class Key(str):
    """A mapping's key, with its `position` in the YAML text as (line, column), both counted from 1."""

    position: tuple[int, int]

    def rename(self, name: str) -> "Key":
        key = Key(name)
        key.position = self.position
        return key


class _TextLoader(yaml.BaseLoader):
    def __init__(self, text: str, source: object, is_generated: bool) -> None:
        super().__init__(text)
        self.source, self.is_generated = source, is_generated

    def construct_scalar(self, node: Any) -> str:
        is_text = node.style is not None or (self.is_generated and node.value == PYTHON_NONE)
        return str(node.value) if is_text else PlainScalar(node.value)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping, first_keys = super().construct_mapping(node, deep), dict[str, str]()
        for key_node, _ in node.value:
            key = Key(key_node.value)
            key.position = (key_node.start_mark.line + 1, key_node.start_mark.column + 1)
            register_key(first_keys, key, key, self.source)
        return {first_keys[str(name)]: value for name, value in mapping.items()}


def register_key(first_keys: dict[str, str], name: str, key: str, source: object) -> None:
    """Record that `key` sets `name`, and raise if another key of the same YAML text has set it."""
    first = first_keys.setdefault(name, key)
    if isinstance(first, Key) and isinstance(key, Key) and first is not key:
        (first_line, first_column), (line, column) = sorted([first.position, key.position])
        positions = f"on lines {first_line} and {line}"
        if first_line == line:
            positions = f"on line {line}, at columns {first_column} and {column}"
        raise PadError(f"{source}: the key '{name}' is set twice, {positions}. Merge the two entries, or remove one.")


def parse_yaml(text: str, source: object, is_generated: bool = False) -> Any:
    """`is_generated` marks PyYAML's output, in which an unquoted `None` is text."""
    try:
        return _TextLoader(text, source, is_generated).get_single_data()
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise PadError(
            f"{source}{f', line {mark.line + 1}' if mark else ''}: {getattr(error, 'problem', error)}. Write "
            "YAML as 'key: value', indent with spaces, and put Windows paths in single quotes."
        ) from error
    except RecursionError:
        raise PadError(f"{source} is nested too deeply. Check its brackets.") from None


def read_yaml(path: Path, is_generated: bool = False) -> dict[str, Any]:
    tree = parse_yaml(read_text(path, MAX_YAML_BYTES), path, is_generated)
    if not isinstance(tree, dict):
        raise PadError(f"{path} holds no settings. Write one 'key: value' on each line.")
    return rename_keys(tree, normal_key, path)


def rename_keys(tree: dict[Any, Any], get_name: Callable[[str], str], source: object) -> dict[str, Any]:
    """`tree` is a parsed mapping. Two of its keys that get the same name are an error."""
    first_keys: dict[str, str] = {}
    for key in tree:
        register_key(first_keys, get_name(key), key, source)
    return {key.rename(get_name(key)): value for key, value in tree.items()}


class _TextDumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "'" if value == PYTHON_NONE else style)


def dump_yaml(tree: dict[str, Any]) -> str:
    """The text `None` is quoted, so that it is not read back as null."""
    return yaml.dump(tree, Dumper=_TextDumper, sort_keys=False, allow_unicode=True)


def normal_key(key: str) -> str:
    """In lower case, except for the names of a component's arguments."""
    return re.sub(r"^.*?(init_args\.|$)", lambda ours: ours[0].lower(), str(key).strip(), count=1, flags=re.IGNORECASE)


def typed(value: Any, source: str) -> Any:
    """For a value that no schema types: what OmegaConf makes of it, to which `1e-3` is a number."""
    return _typed(value, source, count(), depth=0)


def _typed(value: Any, source: str, counter: Iterator[int], depth: int) -> Any:
    if next(counter) > MAX_VALUES or depth > MAX_DEPTH:
        raise PadError(
            f"{source} has over {MAX_VALUES:,} values or {MAX_DEPTH} levels. Check its brackets and aliases."
        )
    if isinstance(value, dict):
        return {str(name): _typed(inner, source, counter, depth + 1) for name, inner in value.items()}
    if isinstance(value, list):
        return [_typed(inner, source, counter, depth + 1) for inner in value]
    if not isinstance(value, PlainScalar):
        return value
    if value == PYTHON_NONE:
        return None
    try:
        return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={value}"]))["value"]  # type: ignore[call-overload, index]
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        raise PadError(f"{source}: '{value}' cannot be read. Put it in quotes.") from error

"""Components: classes that a `class_path` names, as LightningCLI spells it, and the user's files that hold them."""

import ast
import importlib
import importlib.util
import inspect
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from pad.errors import PadError, listing, suggestion

Component = dict[str, Any]
Folders = Sequence[str | Path]
_PARTS = ("class_path", "init_args", "dict_kwargs")
_EXAMPLE = "{class_path: module.Class, init_args: {name: value}}"
_ORIGIN = "_pad_component"
SNAPSHOT = "code"  # the folder in which a run keeps a copy of them
_imported: dict[Path, str] = {}  # each file's digest when it was imported here


def own_files(module: str, folders: Sequence[str | Path]) -> dict[str, Path]:
    """The module's file and the files beside it that it imports, by relative name. A library has none."""
    root = _root_of(module, folders)
    found: dict[str, Path] = {}
    waiting = [module]
    while root and waiting:
        for file in _files_of(waiting.pop(), root):
            if (name := file.relative_to(root).as_posix()) not in found:
                found[name] = file
                waiting += _imports_of(file, package=name.rpartition("/")[0].replace("/", "."))
    return found


def imported_files(module: str) -> dict[str, Path]:
    """`own_files` of a module that has been imported already."""
    file = _file_of(sys.modules[module]) if module in sys.modules else None
    if file is None or _is_library(file):
        return {}
    return own_files(module, [file.parents[module.count(".") + (file.name == "__init__.py")]])


def digests_of(files: Mapping[str, Path]) -> dict[str, str]:
    """Line endings do not count, since git changes them between systems."""
    return {name: xxhash.xxh3_64_hexdigest(b"\n".join(files[name].read_bytes().splitlines())) for name in sorted(files)}


def import_module(module: str, folders: Sequence[str | Path]) -> ModuleType:
    """Import a library, or the user's module as its files are now, even if this process has imported it before."""
    if (root := _root_of(module, folders)) is None:
        return importlib.import_module(module)
    files = own_files(module, folders)
    digests = {files[name]: digest for name, digest in digests_of(files).items()}
    names = {name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): file for name, file in files.items()}
    loaded = {name: _file_of(sys.modules[name]) for name in names if name in sys.modules}
    for name, file in loaded.items():
        if file is None or _is_library(file):
            raise PadError(f"{names[name]} has the name of another Python module. Rename it.")
    if any(file != names[name] or _imported.get(file, digests[file]) != digests[file] for name, file in loaded.items()):
        for name in loaded:
            del sys.modules[name]
    importlib.invalidate_caches()
    # Python would take a cached compilation for current if an edit kept the file's size and second.
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, str(root))
    try:
        imported = importlib.import_module(module)
    finally:
        sys.dont_write_bytecode = writes_none
        sys.path.remove(str(root))
    if str(root) not in sys.path:
        sys.path.append(str(root))  # for imports inside its functions
    _imported.update(digests)
    return imported


def _root_of(module: str, folders: Sequence[str | Path]) -> Path | None:
    """The folder that the module is imported from, if it is the user's."""
    top = module.partition(".")[0]
    if top == "pad":
        return None
    for folder in (Path(folder).expanduser().resolve() for folder in folders):
        if _files_of(module, folder):
            return folder
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):  # on PYTHONPATH, or installed as editable
            for place in spec.submodule_search_locations or [spec.origin or ""]:
                root = Path(place).resolve().parent
                if _files_of(module, root) and not _is_library(root) and not any(root.glob("*.dist-info")):
                    return root
    return None


def _files_of(module: str, root: Path) -> list[Path]:
    """Those that importing it runs: its packages' and its own."""
    parts = module.split(".")
    places = [root.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)]
    return [file for place in places for file in (place / "__init__.py", Path(f"{place}.py")) if file.is_file()]


def _imports_of(file: Path, package: str) -> Iterator[str]:
    """Every name that may be a module. A file with a syntax error has none, and importing it then says so."""
    with suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{source}.{alias.name}" for alias in node.names]
            yield from (name for name in names if name.partition(".")[0] != "pad")


def _file_of(module: ModuleType) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file).resolve() if file else None


def _is_library(path: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(is_installed) or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


def normalised(key: str, value: Any, home: str = "") -> Component:
    """In its full form. A bare class path is short for that, and a bare class name is looked for in `home`."""
    value = {"class_path": value} if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise PadError(f"{key}={value} is not a component. Write {_EXAMPLE}.")
    for name in value.keys() - set(_PARTS):
        raise PadError(f"{key}: unknown key '{name}'.{suggestion(str(name), _PARTS)} Write {_EXAMPLE}.")
    path, *arguments = (value.get(part) or {} for part in _PARTS)
    if isinstance(path, str) and home and "." not in path:
        path = f"{home}.{path}"
    if not isinstance(path, str) or not re.fullmatch(r"\w+(\.\w+)+", path):
        raise PadError(f"{key}: the class_path {path or 'is missing and'} must name a module and a class: {_EXAMPLE}.")
    if path.startswith("__main__."):
        raise PadError(f"{key}: no other process could find {path}. Move the class to a file of its own.")
    if not all(isinstance(own, dict) for own in arguments):
        raise PadError(f"{key}: init_args must be 'name: value' pairs. Write {_EXAMPLE}.")
    init_args = arguments[0] | arguments[1]
    return {"class_path": path} | ({"init_args": init_args} if init_args else {})


def is_component(value: Any) -> bool:
    return isinstance(value, dict) and "class_path" in value


def components_in(value: Any) -> Iterator[Component]:
    """Every component in a setting, those among the `init_args` of others too."""
    if is_component(value):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from components_in(inner)


def files_of(value: Any, folders: Folders) -> dict[str, Path]:
    """The user's own files that the components in `value` come from."""
    modules = (str(component["class_path"]).rpartition(".")[0] for component in components_in(value))
    return {name: file for module in modules for name, file in own_files(module, folders).items()}


def factory(key: str, component: Component, folders: Folders, leading: int = 0) -> "partial[Any]":
    """The class with its checked arguments. It is still to get `leading` positional ones, and any that it lacks."""
    target = imported(key, component["class_path"], folders)
    arguments = {name: _built(key, value, folders) for name, value in component.get("init_args", {}).items()}
    with suppress(ValueError):  # some classes that are written in C have no signature
        parameters = list(inspect.signature(target).parameters.values())[leading:]
        names = [own.name for own in parameters if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)]
        if not any(own.kind == own.VAR_KEYWORD for own in parameters):
            for name in arguments.keys() - set(names):
                raise PadError(
                    f"{key}: {component['class_path']} has no argument '{name}'.{suggestion(str(name), names)} "
                    f"It takes {listing(names, 20) or 'none'}."
                )
    return partial(target, **arguments)


def build(key: str, component: Component, folders: Folders, defaults: Mapping[str, Any] | None = None) -> Any:
    """The object. It gets those of `defaults` that it has as arguments, unless its `init_args` give them."""
    make = factory(key, component, folders)
    filled = accepted(make, defaults) if defaults else {}
    built = call(key, component["class_path"], partial(make, **filled))
    origin = component | {"init_args": component.get("init_args", {}) | filled}
    with suppress(AttributeError):  # only networks and modalities are asked, and they take attributes
        setattr(built, _ORIGIN, origin | {"files": digests_of(files_of(component, folders))})
    return built


def origin_of(built: object) -> Component | None:
    """The component that `build` made the object from, with the digests of its `files`."""
    return getattr(built, _ORIGIN, None)


def call(key: str, name: str, function: Callable[[], Any]) -> Any:
    """Run the user's code, and turn any failure into one message that says where it was."""
    try:
        return function()
    except Exception as error:
        if isinstance(error, PadError):
            raise PadError(f"{key}: {name}: {error}") from error
        frames = [own for own in traceback.extract_tb(error.__traceback__) if _is_users(own.filename)]
        place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        problem = f"{type(error).__name__}: {error}".strip().rstrip(".")
        raise PadError(f"{key}: {name} failed{place} ({problem}). Correct it, or its init_args.") from error


def _is_users(file: str) -> bool:
    return not (file.startswith(("<", str(Path(__file__).parents[1]))) or f"{Path('lib', 'python')}" in file)


def _built(key: str, value: Any, folders: Folders) -> Any:
    if is_component(value):
        return build(key, normalised(key, value), folders)
    if isinstance(value, dict):
        return {name: _built(key, inner, folders) for name, inner in value.items()}
    return [_built(key, inner, folders) for inner in value] if isinstance(value, list) else value


def imported(key: str, path: str, folders: Folders) -> Callable[..., Any]:
    module_name, _, name = path.rpartition(".")
    try:
        module = call(key, f"importing {module_name}", lambda: import_module(module_name, folders))
    except PadError as error:
        cause = error.__cause__
        if isinstance(cause, ModuleNotFoundError) and f"{module_name}.".startswith(f"{cause.name}."):
            raise PadError(
                f"{key}: there is no module '{cause.name}' for {path}. It was looked for in "
                f"{listing(list(dict.fromkeys(folders)))} and among the installed packages. Correct the path."
            ) from None
        raise
    if not callable(target := getattr(module, name, None)):
        known = [own for own in dir(module) if callable(getattr(module, own, None))]
        raise PadError(f"{key}: {module_name} has no class '{name}'.{suggestion(name, known)} Correct {path}.")
    return target


def accepted(target: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `options` that `target` names as parameters, and that no `partial` has given it already."""
    given = target.keywords if isinstance(target, partial) else {}
    parameters = inspect.signature(target).parameters
    return {name: value for name, value in options.items() if name in parameters and name not in given}

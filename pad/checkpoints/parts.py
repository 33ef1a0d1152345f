"""How a checkpoint names its network and its modality, and how they are made again."""

import io
import pickle
import sys
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn

from pad import modalities
from pad.errors import PadError, listing
from pad.migrations import migrate_pickled_module
from pad.modalities import Modality, build_modality
from pad.models.networks import build_network, is_built_in
from pad.utils import components
from pad.utils.components import SNAPSHOT, digests_of, import_module, imported_files
from pad.utils.console import say

Description = dict[str, Any]


def describe(part: Any) -> Description:
    """One of ours has a `name` and `init_args`, and the user's has a `class_path`.

    If a config made it, that has `init_args` too. An object from a script has no record of its arguments, and is
    pickled. Loading the checkpoint leaves those bytes alone.
    """
    if modalities.is_built_in(part) or (isinstance(part, nn.Module) and is_built_in(part)):
        return {"name": part.name, "init_args": dict(part.arguments)}
    if origin := components.origin_of(part):
        return origin
    kind = type(part)
    described = {"class_path": f"{kind.__module__}.{kind.__name__}"}
    try:
        pickled = cloudpickle.dumps(deepcopy(part).cpu() if isinstance(part, nn.Module) else part)
    except (pickle.PicklingError, TypeError, RuntimeError):
        return described  # whoever loads it has to bring the object
    files = {} if kind.__module__ == "__main__" else digests_of(imported_files(kind.__module__))
    return described | {"pickle": torch.frombuffer(bytearray(pickled), dtype=torch.uint8), "files": files}


def name_of(described: Mapping[str, Any]) -> str:
    return str(described.get("name") or described["class_path"])


def restore_network(described: Description, path: Path, trust_code: bool) -> nn.Module:
    """With weights that are still to be loaded."""
    with torch.random.fork_rng(devices=[]):
        if "name" in described:
            return build_network(described["name"], **described["init_args"] | {"pretrained": False})
        return _users_part("network", described, path, trust_code)


def restore_modality(described: Description, path: Path, trust_code: bool) -> Modality:
    if "name" in described:
        return build_modality(str(described["name"]), described["init_args"])
    return _users_part("modality", described, path, trust_code)


def _users_part(kind: str, described: Description, path: Path, trust_code: bool) -> Any:
    name = name_of(described)
    if not trust_code:
        raise PadError(
            f"{path} needs the {kind} {name}, and loading that runs its code. If you trust where the checkpoint and "
            "that code come from, add --trust-code (in Python, trust_code=True)."
        )
    folders, key = [path.parent / SNAPSHOT, path.parent, Path()], f"{path}, its {kind}"
    if "init_args" in described:
        part = components.build(key, {"class_path": name, "init_args": described["init_args"]}, folders)
    elif "pickle" in described:
        part = components.call(key, name, _Unpickler(described["pickle"], folders).load)
    else:
        raise PadError(f"{path}: {name} could not be pickled. Give LivenessTask.load_from_checkpoint {kind}=OBJECT.")
    now = digests_of(components.files_of(described, folders))
    if changed := [file for file, digest in described["files"].items() if now.get(file, digest) != digest]:
        say(f"{listing(changed)} changed after {path} was trained. If that changes scores, its threshold is wrong.")
    return part


class _Unpickler(pickle.Unpickler):
    """It looks for the user's modules where components are looked for."""

    def __init__(self, pickled: torch.Tensor, folders: components.Folders) -> None:
        super().__init__(io.BytesIO(pickled.numpy().tobytes()))
        self.folders = folders

    def find_class(self, module: str, name: str) -> Any:
        module = migrate_pickled_module(module, name)
        if module not in sys.modules:
            import_module(module, self.folders)
        return super().find_class(module, name)

"""Kinds of camera. Each is one object, and nothing else asks which one it is."""

from collections.abc import Mapping
from typing import Any

from pad.errors import PadError
from pad.modalities.base import Modality, Treatment
from pad.modalities.mwir import MWIR
from pad.modalities.nir import NIR
from pad.modalities.streams import Streams
from pad.utils import components
from pad.utils.components import accepted

__all__ = [
    "BUILT_IN",
    "MWIR",
    "NIR",
    "Modality",
    "Streams",
    "Treatment",
    "build_modality",
    "is_built_in",
]

BUILT_IN: dict[str, type[Modality]] = {kind.name: kind for kind in (NIR, MWIR)}


def is_built_in(modality: object) -> bool:
    """Whether `build_modality` makes it again from its `name` and `arguments`."""
    return type(modality) in (NIR, Streams, MWIR)


def build_modality(
    named: str | components.Component, options: Mapping[str, Any], folders: components.Folders = ()
) -> Modality:
    """One of ours by name, or the user's component, with those of `options` that its class takes."""
    if isinstance(named, str):
        kind = Streams if named == NIR.name and (options.get("color") or options.get("streams")) else BUILT_IN[named]
        modality = kind(**accepted(kind, options))
    else:
        modality = components.build("modality", named, folders, options)
    if not isinstance(modality, Modality):
        raise PadError(f"modality: {type(modality).__name__} is no modality. Derive it from pad.modalities.Modality.")
    for key, home in (("mosaic", "MWIR"), ("color", "the nir recipe"), ("streams", "the nir recipe")):
        if options.get(key) and not accepted(type(modality), {key: None}):
            raise PadError(f"data.{key} is for {home}, and the modality is {modality.name}. Remove it.")
    return modality

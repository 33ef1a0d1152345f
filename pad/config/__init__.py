"""Typed settings, from recipes, YAML files and `key=value` overrides. Nothing here imports torch."""

from pad.config.loading import build_config, load_config, recipe_names, to_yaml
from pad.config.schema import Config
from pad.config.settings import settings_of

__all__ = ["Config", "build_config", "load_config", "recipe_names", "settings_of", "to_yaml"]

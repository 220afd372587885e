"""The parse step of `train`, `plan` and `prepare`: from a recipe and keys to the config that the user gave."""

import os
from pathlib import Path
from typing import Any

from kilnlm.config.keys import flatten
from kilnlm.config.recipe_keys import drop_overridden_keys, resolve_aliases
from kilnlm.config.schema import Config, overlay
from kilnlm.config.yaml_files import is_built_in, read_keys
from kilnlm.data.in_memory import with_data_stored
from kilnlm.data.readers.hf_datasets import is_hub_source
from kilnlm.data.readers.synthetic import is_copy_paste

Recipe = Config | dict[str, Any] | str | Path | None

# Each of these may also be a built-in name or a Hub name.
_MAYBE_PATH_KEYS = ("tokenizer", "branch_from", "model.init_from", "model.config", "model.overrides")


def parse_config(recipe: Recipe, keys: dict[str, Any]) -> Config:
    return _with_absolute_paths(merge_config(recipe, keys))


def merge_config(recipe: Recipe, keys: dict[str, Any]) -> Config:
    """`keys` laid over a config, a dict of keys, a built-in recipe or a YAML file."""
    keys = flatten(keys)
    if isinstance(recipe, str | Path):
        base = read_keys(recipe)
    elif isinstance(recipe, Config):
        base = recipe.given()
    else:
        base = flatten(recipe or {})
    if is_built_in(recipe):
        keys = resolve_aliases(str(recipe), keys)
        base = drop_overridden_keys(str(recipe), base, keys)
    return Config(**with_data_stored(overlay(base, keys)))


def _with_absolute_paths(config: Config) -> Config:
    """So that a resume finds them from any folder."""
    keys = config.given()
    for source in (*keys.get("data.train", ()), *keys.get("data.val", ())):
        if not is_hub_source(source["path"]) and not is_copy_paste(source["path"]):
            source["path"] = _absolute(source["path"])
    for key in _MAYBE_PATH_KEYS:
        if keys.get(key) and Path(keys[key]).expanduser().exists():
            keys[key] = _absolute(keys[key])
    if config.data.cache_dir:
        keys["data.cache_dir"] = _absolute(config.data.cache_dir)
    file, _, class_name = config.model.arch.rpartition(":")
    if file.endswith(".py"):
        keys["model.arch"] = f"{_absolute(file)}:{class_name}"
    return Config(**keys)


def _absolute(path: str) -> str:
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100  # unlike `resolve`, this keeps a link's name

"""The parse step of `train`, `plan` and `prepare`: from a recipe and keys to the config that the user gave."""

import os
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kilnlm.config.ambiguity import refuse_ambiguous_values
from kilnlm.config.data import FIRST_PIPELINE_VERSION
from kilnlm.config.flags.foreign_flags import translate_flags, with_dependent_flags_on_top
from kilnlm.config.flags.recipe_keys import drop_overridden_keys, resolve_aliases
from kilnlm.config.keys import SOURCE_KEYS, flatten, quoted
from kilnlm.config.model import ModelConfig
from kilnlm.config.schema import Config, overlay
from kilnlm.config.yaml_files import is_built_in, read_keys, recipes
from kilnlm.data.in_memory import with_data_stored, with_named_sources
from kilnlm.data.readers.hf_datasets import is_hub_source
from kilnlm.data.readers.synthetic import is_copy_paste
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.launch import find_placement, ranks_to_launch
from kilnlm.tokenizers.loading import BUILT_IN, has_tokenizer

Recipe = Config | dict[str, Any] | str | Path | None

# Each of these may also be a built-in name or a Hub name.
_MAYBE_PATH_KEYS = ("tokenizer", "branch_from", "model.init_from", "model.config", "model.overrides")


class StoredKeys(dict[str, Any]):
    """The keys that a run was given. What was a name then is one now, whatever the working folder holds."""


def with_model_object_among_keys(recipe: Recipe, keys: dict[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    if not isinstance(recipe, dict) or not callable(recipe.get("model")):
        return recipe, keys
    others = {key: value for key, value in recipe.items() if key != "model"}
    if isinstance(keys.get("model"), Mapping):  # the object's arguments
        return others, keys | flatten({"model": keys["model"]}) | {"model": recipe["model"]}
    return others, {"model": recipe["model"]} | keys


@contextmanager
def taking_model_object(recipe: Recipe, keys: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`keys`, with the name of a class, a factory or an instance under `model` in its place."""
    model = keys.get("model")
    if not callable(model):
        yield keys
        return
    # These import torch, as the caller has.
    from kilnlm.models.external.custom import fixed_vocab_size
    from kilnlm.models.external.given_model import arch_of, using_model

    keys = flatten(with_named_sources({key: value for key, value in keys.items() if key != "model"}, "val"))
    if "model.arch" in keys:
        raise UserError("model is a Python object, and model.arch names another. Give only one of them.")
    keys["model.arch"] = arch_of(model)
    given = read_recipe(recipe) | keys
    _check_pretrained_instance(model, given)
    section = {key.removeprefix("model."): value for key, value in given.items() if key.startswith("model.")}
    if "model.vocab_size" not in given and (size := fixed_vocab_size(model, ModelConfig(**section).own)):
        keys["model.vocab_size"] = size
    with using_model(model):
        yield keys


def _check_pretrained_instance(model: Any, keys: dict[str, Any]) -> None:
    from kilnlm.inference.loaded_module import loaded_from

    origin = loaded_from(model)
    if origin and not keys.get("tokenizer"):
        raise UserError(
            f"The model was loaded from {origin}, so it needs that tokenizer. Add tokenizer={origin!r}."
        )
    if origin and not keys.keys() & {"optim.lr", "optim.name", "learning_rate"}:
        notices.warn(
            "The learning rates are those for a model from scratch, which undo a pretrained one. Give optim.lr and "
            f"optim.adam_lr, or model.init_from={origin!r} in place of the instance."
        )


def parse_config(recipe: Recipe, keys: dict[str, Any]) -> Config:
    config = merge_config(recipe, keys)
    typed_now = flatten(keys) if isinstance(recipe, StoredKeys) else config.given()
    return _with_absolute_paths(config, typed_now)


def merge_config(recipe: Recipe, keys: dict[str, Any]) -> Config:
    """`keys` laid over a config, a dict of keys, a built-in recipe or a YAML file."""
    keys = flatten(with_named_sources(keys, "val"))
    base, keys = with_dependent_flags_on_top(read_recipe(recipe), keys)
    base = translate_flags(base, {}, _count_ranks)
    if is_built_in(recipe):
        keys = resolve_aliases(str(recipe), keys)
    keys = translate_flags(keys, base, _count_ranks)
    if is_built_in(recipe):
        base = drop_overridden_keys(str(recipe), base, keys)
    # `model.rope_scaling: null` replaces `model.rope_scaling.factor`, and `data.train` a lone source's keys.
    replaced = tuple(f"{key}." for key in keys if "." in key)
    base = {key: value for key, value in base.items() if not key.startswith(replaced)}
    merged = overlay(base, keys)
    if _is_config_of_first_release(base) and not keys.keys() & {"data.train", "data.pipeline_version"}:
        merged["data.pipeline_version"] = FIRST_PIPELINE_VERSION  # so that it repeats its run

    is_stored = isinstance(recipe, StoredKeys) or "format_version" in base
    refuse_ambiguous_values(keys if is_stored else merged, merged.get("model.arch"))
    return Config(**with_data_stored(merged))


def _count_ranks(keys: dict[str, Any]) -> int:
    config = Config(**{key: keys[key] for key in ("devices", "train.device") if key in keys})
    placement = find_placement()
    return (placement.size if placement else 1) * ranks_to_launch(config.devices, config.train.device)


def _is_config_of_first_release(keys: dict[str, Any]) -> bool:
    """A stored config lists every key, down to `guard.rollbacks`, and a later one also the pipeline's version."""
    return keys.keys() >= {"format_version", "guard.rollbacks"} and "data.pipeline_version" not in keys


def read_recipe(recipe: object) -> dict[str, Any]:
    if recipe is None or isinstance(recipe, Mapping):
        return flatten(with_named_sources(dict(recipe or {}), "val"))
    if isinstance(recipe, Config):
        keys = recipe.given()
        for key in keys.keys() & SOURCE_KEYS:
            if all(source.keys() == {"path"} for source in keys[key]):
                keys[key] = [source["path"] for source in keys[key]]  # as they were given: they may be texts
        return keys
    if not isinstance(recipe, str | Path):
        raise UserError(
            f"The first argument is {quoted(recipe)}, but should be a Config, a dict of keys, a recipe or a YAML "
            "file. Data is given as data=..."
        )
    if isinstance(recipe, str) and recipe in recipes() and not is_built_in(recipe):
        notices.note(f"Reading the file ./{recipe}, and not the built-in recipe of that name.")
    return read_keys(recipe)


def _with_absolute_paths(config: Config, typed_now: Container[str]) -> Config:
    """So that a resume finds them from any folder."""
    keys = config.given()
    for key in SOURCE_KEYS:
        if key in typed_now:
            for source in keys.get(key, ()):
                source["path"] = _source_path(source["path"])
    for key in _MAYBE_PATH_KEYS:
        if key in typed_now and keys.get(key) and _is_local(key, keys[key]):
            keys[key] = _absolute(keys[key])
    if config.data.cache_dir:
        keys["data.cache_dir"] = _absolute(config.data.cache_dir)
    file, _, class_name = config.model.arch.rpartition(":")
    if file.endswith(".py"):
        keys["model.arch"] = f"{_absolute(file)}:{class_name}"
    return Config(**keys)


def _source_path(path: str) -> str:
    if is_copy_paste(path) and os.path.lexists(path) and not RunFolder(path).exists():
        raise UserError(
            f"{path} is both the built-in task and something in this folder. Write {path}: for the task, or "
            f"./{path} for the data."
        )
    # Made absolute, an empty path would be the working folder, and a URL a file in it.
    is_no_path = is_hub_source(path) or is_copy_paste(path) or not path.strip() or "://" in path
    return path if is_no_path else _absolute(path)


def _is_local(key: str, name: str) -> bool:
    if key == "tokenizer" and name in BUILT_IN:
        if has_tokenizer(Path(name)):
            raise UserError(
                f"{name} is both a built-in tokenizer and a folder here. Write ./{name} for the folder, or rename it."
            )
        return False
    return os.path.exists(_absolute(name))  # noqa: PTH110  # pathlib's raises on a long name


def _absolute(path: str) -> str:
    # Unlike pathlib's, these keep a link's name, and take the home of an unknown user for a folder's name.
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111

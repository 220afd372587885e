"""From a config to its tokenizer and its data."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from kilnlm.config.keys import flatten
from kilnlm.config.recipe_keys import given_way, without_aliases
from kilnlm.config.schema import Config, overlay
from kilnlm.config.yaml_files import is_built_in, read_keys
from kilnlm.data.corpus import Corpus, Survey, open_corpus, resolve_tokenizer, survey
from kilnlm.data.in_memory import with_data_stored
from kilnlm.data.readers import is_copy_paste, is_hub_source
from kilnlm.planning import budget, sizes
from kilnlm.planning.choices import Choices
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer

Recipe = Config | dict[str, Any] | str | Path | None


def as_config(recipe: Recipe, keys: dict[str, Any]) -> Config:
    """`keys` laid over a config, a dict of keys, a built-in recipe or a YAML file."""
    keys = flatten(keys)
    if isinstance(recipe, str | Path):
        base = read_keys(recipe)
    else:
        base = recipe.given() if isinstance(recipe, Config) else flatten(recipe or {})
    if is_built_in(recipe):
        keys = without_aliases(str(recipe), keys)
        base = given_way(str(recipe), base, keys)
    merged = overlay(base, keys)
    return Config(**with_data_stored(merged))


def anchored(config: Config) -> Config:
    """With local paths made absolute, so that a resume finds them from any folder."""

    def absolute(path: str) -> str:
        return os.path.abspath(Path(path).expanduser())  # noqa: PTH100  # links keep their names

    keys = config.given()
    for source in (*keys.get("data.train", ()), *keys.get("data.val", ())):
        if not is_hub_source(source["path"]) and not is_copy_paste(source["path"]):
            source["path"] = absolute(source["path"])
    for key in (
        "tokenizer",
        "branch_from",
        "data.cache_dir",
        "model.init_from",
        "model.config",
        "model.overrides",
    ):
        if keys.get(key) and (key == "data.cache_dir" or Path(keys[key]).expanduser().exists()):
            keys[key] = absolute(keys[key])
    file, _, name = keys.get("model.arch", "").rpartition(":")
    if file.endswith(".py"):
        keys["model.arch"] = f"{absolute(file)}:{name}"
    return Config(**keys)


def survey_data(config: Config) -> Survey:
    if not config.data.train:
        raise UserError(
            "There is no training data. Give --data and a file, a folder, a glob or a Hub data set."
        )
    try:
        return survey(config.data)
    except UserError as error:
        if "--data" in str(error):
            raise
        raise UserError(f"{error} --data and --val name other data.") from None


def find_tokenizer(choices: Choices, found: Survey) -> Tokenizer | None:
    """None where the data is token ids and only `model.vocab_size` is given."""
    if found.needs_tokenizer:
        if not choices["tokenizer"] and (origin := choices["branch_from"] or choices["model.init_from"]):
            raise UserError(f"{origin} comes with no tokenizer, and the data is text. Give its --tokenizer.")
        if choices["budget"]:
            budget.stream_if_large(choices, found.text_bytes)
        tokens = budget.rough_tokens(choices) if choices["budget"] else choices["train.tokens"]
        sizes.choose_tokenizer(choices, found.text_bytes, tokens)
    elif found.rows:
        choices.fill("tokenizer", "byt5", "the copy-paste task's")
    if (spec := choices["tokenizer"]) is None:
        return None
    if spec.startswith("bpe:") and spec[4:].isdigit():
        sizes.check_vocabulary(choices, int(spec[4:]))  # before the time goes into training it
    return resolve_tokenizer(spec, choices.config().data)


def open_data(choices: Choices, tokenizer: Tokenizer | None) -> AbstractContextManager[Corpus]:
    sizes.choose_vocabulary(choices, tokenizer.vocab_size if tokenizer else None)
    if tokenizer:
        sizes.check_vocabulary(choices, tokenizer.vocab_size)
    elif not choices["model.vocab_size"]:
        raise UserError("The data is token ids. Give the --tokenizer that made them, or --model.vocab_size.")
    needed = choices["train.tokens"]
    if all(factors := [choices[f"train.{key}"] for key in ("steps", "batch_size", "seq_len")]):
        needed = factors[0] * factors[1] * factors[2]
    return open_corpus(
        choices.config().data, tokenizer, vocab_size=choices["model.vocab_size"], needed_tokens=needed
    )

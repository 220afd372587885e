"""From a config to its tokenizer and its data."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from kilnlm.config.files import read_keys
from kilnlm.config.keys import flatten
from kilnlm.config.tree import Config, overlay
from kilnlm.data.corpus import Corpus, Survey, open_corpus, resolve_tokenizer, survey
from kilnlm.data.sources import is_virtual
from kilnlm.data.text import is_hub_source
from kilnlm.planning import sizes
from kilnlm.planning.architecture import choose_vocabulary
from kilnlm.planning.choices import Choices
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer

Recipe = Config | dict[str, Any] | str | Path | None


def as_config(recipe: Recipe, keys: dict[str, Any]) -> Config:
    """`keys` laid over a config, a dict of keys, a built-in recipe or a YAML file."""
    if isinstance(recipe, str | Path):
        base = read_keys(recipe)
    else:
        base = recipe.given() if isinstance(recipe, Config) else flatten(recipe or {})
    return Config(**overlay(base, flatten(keys)))


def anchored(config: Config) -> Config:
    """With local paths made absolute, so that a resume finds them from any folder."""

    def absolute(path: str) -> str:
        return os.path.abspath(Path(path).expanduser())  # noqa: PTH100  # links keep their names

    keys = config.given()
    for source in (*keys.get("data.train", ()), *keys.get("data.val", ())):
        if not is_hub_source(source["path"]) and not is_virtual(source["path"]):
            source["path"] = absolute(source["path"])
    for key in ("tokenizer", "data.cache_dir", "model.init_from", "model.config", "model.overrides"):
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
    return survey(config.data)


def find_tokenizer(choices: Choices, found: Survey) -> Tokenizer | None:
    """None where the data is token ids and only `model.vocab_size` is given."""
    if found.needs_tokenizer:
        sizes.choose_tokenizer(choices, found.text_bytes)
    if (spec := choices["tokenizer"]) is None:
        return None
    if spec.startswith("bpe:") and spec[4:].isdigit():
        sizes.check_vocabulary(choices, int(spec[4:]))  # before the time goes into training it
    return resolve_tokenizer(spec, choices.config().data)


def open_data(choices: Choices, tokenizer: Tokenizer | None) -> AbstractContextManager[Corpus]:
    if tokenizer:
        choose_vocabulary(choices, tokenizer.vocab_size)
        sizes.check_vocabulary(choices, tokenizer.vocab_size)
    elif not choices["model.vocab_size"]:
        raise UserError("The data is token ids. Give the --tokenizer that made them, or --model.vocab_size.")
    needed = choices["train.tokens"]
    if all(factors := [choices[f"train.{key}"] for key in ("steps", "batch_size", "seq_len")]):
        needed = factors[0] * factors[1] * factors[2]
    return open_corpus(
        choices.config().data, tokenizer, vocab_size=choices["model.vocab_size"], needed_tokens=needed
    )

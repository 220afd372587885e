"""A saved model's config.json and generation_config.json: what kilnlm writes into them, and checks on reading."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from kilnlm.config.schema import Config
from kilnlm.models.protocol import LanguageModel
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import check_version, read_json
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.chat_template import ChatTemplate, has_chat_template

FORMAT_VERSION = 1
"""Of the `kilnlm` entry in a `config.json`."""
CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"


class _Checked(BaseModel):
    """The types of the keys that kilnlm itself reads. A model's own keys are checked as it is built."""

    model_config = ConfigDict(strict=True, defer_build=True, protected_namespaces=())


class _GenerationKeys(_Checked):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None


class _TrainingKeys(_Checked):
    seq_len: PositiveInt | None = None
    marks: Literal["eos", "bos_eos", "none"] = "eos"
    layout: Literal["packed", "rows"] | None = None
    mask_documents: bool = False
    parse_special_tokens: bool = False
    chat_loss: Literal["assistant", "all"] | None = None
    add_eos: bool = False
    generation_config: _GenerationKeys = _GenerationKeys()


class _ConfigKeys(_GenerationKeys):
    model_type: str
    vocab_size: PositiveInt | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    auto_map: dict[str, Any] | None = None
    kilnlm: _TrainingKeys = _TrainingKeys()


def read_config_json(path: Path) -> dict[str, Any]:
    config = read_json(path)
    training = config.get("kilnlm")
    if isinstance(training, dict):  # first, as a later version may have other types
        check_version(training.get("format_version"), FORMAT_VERSION, path)
    _check(_ConfigKeys, config, path)
    return config


def read_generation_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    _check(_GenerationKeys, config, path)
    return config


def _check(keys: type[_Checked], config: dict[str, Any], path: Path) -> None:
    try:
        keys.model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][: 2 if problem["loc"][0] == "kilnlm" else 1]))
        found = (
            "missing"
            if problem["type"] == "missing"
            else f"{json.dumps(problem['input']):.80}, which it cannot be"
        )
        raise UserError(f"In {path}, {key} is {found}. Fix or restore the file.") from None


def as_id_list(declared: int | list[int] | None) -> list[int]:
    """A config gives one id, several or none. Old ones write -1 for none."""
    ids = declared if isinstance(declared, list) else [declared]
    return [token_id for token_id in ids if token_id is not None and token_id >= 0]


def special_token_ids(tokenizer: Tokenizer | None) -> dict[str, int | None]:
    """Under the keys of a `config.json`."""
    return {
        "bos_token_id": tokenizer.bos_id if tokenizer else None,
        "eos_token_id": tokenizer.eos_id if tokenizer else None,
        "pad_token_id": tokenizer.pad_id if tokenizer else None,
    }


def make_config_json(model: LanguageModel, tokenizer: Tokenizer | None, config: Config) -> dict[str, Any]:
    """The `config.json` to save. Its `kilnlm` entry lets `eval` and `generate` treat text as training did."""
    inherited = json.loads(config.model.generation or "{}")
    inherited_ids = inherited.pop("config", {})
    if tokenizer and config.data.chat_loss and has_chat_template(tokenizer):
        generation = inherited.get("generation_config") or special_token_ids(tokenizer)
        stop_ids = [*as_id_list(generation.get("eos_token_id")), *ChatTemplate(tokenizer).end_ids]
        inherited["generation_config"] = generation | {"eos_token_id": list(dict.fromkeys(stop_ids))}
        inherited["chat_loss"] = config.data.chat_loss
    training = {
        "format_version": FORMAT_VERSION,
        "seq_len": config.train.seq_len,
        **config.data.model_dump(include={"marks", "layout", "mask_documents", "parse_special_tokens"}),
        "by_distance": config.eval.by_distance,
        **inherited,
    }
    return {
        **model.saved_config(),
        **special_token_ids(tokenizer),
        **inherited_ids,
        "torch_dtype": "float32",  # transformers' older name for `dtype`
        "dtype": "float32",
        "kilnlm": training,
    }

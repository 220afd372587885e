"""The keys that follow from a pretrained model or a transformers config."""

import json
from pathlib import Path
from typing import Any

from kilnlm.config.keys import flatten
from kilnlm.config.model import ModelConfig
from kilnlm.planning.choices import Choices
from kilnlm.runs.loading import SavedModel, find_model
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import read_json
from kilnlm.tokenizers import Tokenizer, has_tokenizer

# Keys that may differ from a pretrained model's: its weights still mean the same.
_ADJUSTABLE = (
    "vocab_size",
    "max_",
    "rope_",
    "dropout",
    "memory_cumsum",
    "lambda_",
    "use_checkpoint",
    "full_attn",
)


def adopt_architecture(choices: Choices) -> None:
    """For a new run, before its tokenizer is found."""
    config = choices.config().model
    if config.init_from:
        _adopt_pretrained(choices, config)
    elif config.arch == "hf" and not config.definition:
        _adopt_definition(choices, config)
    if choices["model.arch"] == "hf":
        _fold_overrides(choices)
    if choices["model.arch"] == "bit":
        choices.fill("tokenizer", "bits", "the bit transformer's")
        choices.fill("model.vocab_size", 2, "0 and 1")
        if choices["model.use_checkpoint"]:
            choices.fill("train.recompute", True, "model.use_checkpoint")


def _adopt_tokenizer(choices: Choices, saved: SavedModel, name: str) -> None:
    if has_tokenizer(saved.folder):
        choices.fill("tokenizer", str(saved.folder) if Path(name).exists() else name, "comes with the model")


def _adopt_pretrained(choices: Choices, config: ModelConfig) -> None:
    name, wanted = config.init_from or "", choices["model.arch"]
    saved = find_model(name, trusted=config.trust_remote_code, weights=False)
    theirs = saved.model_config()
    if wanted == "hf":
        from kilnlm.models import hf

        theirs = hf.from_saved(saved.description, saved.folder, saved.trusted)
    if wanted not in (None, theirs.arch) and ":" not in f"{wanted}{theirs.arch}":
        if theirs.arch != "hf" or wanted != saved.description.get("model_type"):
            raise UserError(
                f"model.arch is {wanted}, but {name} is a {theirs.arch} model. Leave model.arch out."
            )
        del choices.keys["model.arch"]
    if theirs.arch == "hf" and wanted != "hf":
        console.say(f"{name} has features that kilnlm's own models lack, so transformers runs it.")
    keys = flatten(theirs.model_dump(mode="json", exclude_unset=True), "model.")
    for key, value in keys.items():
        if value is None or key in ("model.vocab_size", "model.trust_remote_code"):
            continue
        given = choices.fill(key, value, "the pretrained model's")
        if given != value and key != "model.arch" and not any(part in key for part in _ADJUSTABLE):
            raise UserError(f"{key} is {given}, but {name} has {value}. Leave it out.")
    choices.least_vocabulary = keys.get("model.vocab_size") or saved.description.get("vocab_size") or 0
    if (choices["model.vocab_size"] or 2**63) < choices.least_vocabulary:
        raise UserError(
            f"model.vocab_size is below the {choices.least_vocabulary} ids of {name}. Leave it out."
        )
    _adopt_tokenizer(choices, saved, name)
    for key in ("data.marks", "train.seq_len"):
        if value := saved.training.get(key.partition(".")[2]):
            choices.fill(key, value, "as the model was trained")


def _adopt_definition(choices: Choices, config: ModelConfig) -> None:
    definition: dict[str, Any]
    if not config.config:
        if not (kind := choices["model.model_type"]):
            raise UserError(
                "model.arch is hf, so give --model.config (a Hub name, a folder or a config.json) "
                "or --model.model_type."
            )
        definition = {"model_type": kind}
    elif Path(config.config).is_file():
        definition = read_json(Path(config.config))
    elif config.config.endswith(".json"):
        raise UserError(f"model.config names {config.config}, which does not exist. Check the path.")
    else:
        saved = find_model(config.config, weights=False)
        definition = saved.description
        _adopt_tokenizer(choices, saved, config.config)
    # With a pad id, that row of the embedding would never learn, whatever the id means to our tokenizer.
    definition = {key: value for key, value in definition.items() if key != "kilnlm"} | {"pad_token_id": None}
    choices.least_vocabulary = definition.get("vocab_size") or 0
    choices.fill("model.definition", json.dumps(definition), f"from {config.config or 'model.model_type'}")


def _fold_overrides(choices: Choices) -> None:
    from kilnlm.models import hf

    config = choices.config().model
    if config.overrides:
        changes = read_json(Path(config.overrides))
        definition = hf.overridden(json.loads(config.definition or "{}"), changes, config)
        choices.keys["model.definition"] = json.dumps(definition)
        if "vocab_size" in changes:
            choices.fill("model.vocab_size", changes["vocab_size"], "model.overrides")
    hf.settings(choices.config().model)  # a wrong key is refused before the data is read


def warn_of_another_tokenizer(config: ModelConfig, tokenizer: Tokenizer | None) -> None:
    if config.init_from and tokenizer and (theirs := find_model(config.init_from, weights=False).tokenizer):
        text = "The 12 quick brown foxes jumped."
        if theirs.encode(text) != tokenizer.encode(text):
            console.warn(
                f"The tokenizer gives other ids than that of {config.init_from}, so the model must learn "
                "their meanings anew. Leave out --tokenizer to keep its own."
            )

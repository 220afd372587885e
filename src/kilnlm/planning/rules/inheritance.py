"""Once the tokenizer is known: what a run keeps of its pretrained model's way with text, and whether the two fit."""

import json
from typing import TYPE_CHECKING, Any

from kilnlm.config.data import FIRST_PIPELINE_VERSION
from kilnlm.planning.draft import Draft
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import notices
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.comparison import ids_mean_the_same
from kilnlm.tokenizers.through_transformers import warn_if_overruled

if TYPE_CHECKING:
    from kilnlm.runs.saved_model import SavedModel

_PLAIN_TEXT = "The 12 quick brown foxes jumped."
_BOOKKEEPING_KEYS = ("_from_model_config", "transformers_version")


def inherit_text_settings(draft: Draft, saved: "SavedModel", tokenizer: Tokenizer | None) -> None:
    """`tokenizer` is the run's, which may be the pretrained model's with more tokens, or quite another."""
    name = draft.config.model.init_from
    theirs = saved.readable_tokenizer
    if tokenizer and theirs and not _fits(tokenizer, theirs):
        notices.warn(
            f"The tokenizer gives other ids than that of {name}, so the model must learn their meanings anew, "
            "and its stop ids and chat template are dropped. Leave out --tokenizer to keep its own."
        )
        return
    if tokenizer and theirs and theirs.chat_templates and not tokenizer.chat_templates:
        notices.warn(
            f"{name} has a chat template, and the --tokenizer has none, so the new model will have none. "
            "To keep it, put its chat_template.jinja or tokenizer_config.json beside the new tokenizer.json."
        )
    if settings := _generation_settings(saved, tokenizer):
        draft.choose("model.generation", json.dumps(settings), "the pretrained model's")


def _fits(tokenizer: Tokenizer, theirs: Tokenizer) -> bool:
    return theirs.encode(_PLAIN_TEXT) == tokenizer.encode(_PLAIN_TEXT) or ids_mean_the_same(tokenizer, theirs)


def _generation_settings(saved: "SavedModel", tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The value of `model.generation`: all that an export would not take from the tokenizer anyway."""
    from kilnlm.runs.saved_config import as_id_list, special_token_ids

    own_ids = special_token_ids(tokenizer)

    def with_own_eos(declared: int | list[int] | None) -> int | list[int] | None:
        """Training ends each document with the tokenizer's EOS, so generation must stop there too."""
        ids = list(dict.fromkeys(as_id_list(declared) + as_id_list(own_ids["eos_token_id"])))
        return ids if isinstance(declared, list) or len(ids) > 1 else next(iter(ids), None)

    generation = own_ids | {
        key: value
        for key, value in saved.generation_config.items()
        if value is not None and key not in _BOOKKEEPING_KEYS
    }
    generation["eos_token_id"] = with_own_eos(generation["eos_token_id"])
    settings: dict[str, Any] = {}
    if generation != own_ids:
        settings["generation_config"] = generation
    declared_eos = saved.config_json.get("eos_token_id")
    if isinstance(declared_eos, list):
        settings["config"] = {"eos_token_id": with_own_eos(declared_eos)}
        settings["generation_config"] = generation  # or that list would take its place
    if saved.adds_eos:
        settings["add_eos"] = True
    return settings


def warn_if_transformers_overrules(draft: Draft, tokenizer: Tokenizer | None) -> None:
    model = draft.config.model
    if tokenizer is None or model.arch != "hf":
        return
    warn_if_overruled(tokenizer, json.loads(model.definition or "{}").get("model_type"))


def warn_if_split_has_moved(draft: Draft, saved: "SavedModel") -> None:
    """Where the first pipeline version held out the tail, a later one validates on what that run trained on."""
    data, run = draft.config.data, RunFolder(saved.folder.parent)
    record = run.readable_record()
    if record is None or data.val or not data.val_fraction or not run.exists():
        return
    old = run.config().data
    took_tail = any(source.get("held_out_by") == "tail" for source in record.data.get("sources", []))
    shares_a_source = {source.path for source in old.train} & {source.path for source in data.train}
    if (
        took_tail
        and shares_a_source
        and old.pipeline_version == FIRST_PIPELINE_VERSION < data.pipeline_version
    ):
        notices.warn(
            f"{run.path} split the same data by earlier rules, so it may have trained on this run's validation "
            f"text. Add --data.pipeline_version {old.pipeline_version} to keep its split."
        )

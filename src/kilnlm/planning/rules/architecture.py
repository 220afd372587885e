"""The keys that follow from a pretrained model or a transformers config.

Modules that need torch are imported where they are used, as `prepare` otherwise runs without it.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kilnlm.config.keys import flatten
from kilnlm.config.model import ModelConfig
from kilnlm.config.resolved import Choice
from kilnlm.config.schema import Config
from kilnlm.planning.draft import Draft
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import read_json
from kilnlm.tokenizers import has_tokenizer

if TYPE_CHECKING:
    from kilnlm.runs.saved_model import SavedModel

# A key whose name contains one of these may differ from the pretrained model's: the weights still mean the same.
_ADJUSTABLE = (
    "model.arch",
    "max_",
    "rope_",
    "dropout",
    "memory_cumsum",
    "lambda_",
    "use_checkpoint",
    "full_attn",
)


class Origin(NamedTuple):
    """What a new run starts from."""

    vocab_size: int = 0
    """0 where nothing sets it."""
    pretrained: "SavedModel | None" = None


def adopt_architecture(draft: Draft) -> Origin:
    """For a new run."""
    config = draft.config
    base = Origin()
    if config.model.init_from:
        base = _adopt_pretrained(draft, config.model.init_from)
    elif config.model.arch == "hf" and not config.model.definition:
        base = Origin(_adopt_hf_definition(draft))

    if config.model.arch == "hf":
        _apply_hf_overrides(draft)
    if config.model.arch == "bit":
        draft.choose("tokenizer", "bits", "the bit transformer's")
        draft.choose("model.vocab_size", 2, "0 and 1")
        if config.model.own.get("use_checkpoint"):
            draft.choose("train.recompute", True, "model.use_checkpoint")
    return base


def choose_remote_code(draft: Draft, *, is_new_run: bool) -> None:
    """A resume or a branch runs the code that it was trained with, of which each checkpoint has a copy."""
    config = draft.config
    if config.model.arch != "hf" and not config.model.init_from:
        return
    from kilnlm.models.external import hf
    from kilnlm.runs.checkpoints import TENSOR_KINDS
    from kilnlm.runs.folder import RunFolder

    folder = Path(config.branch_from) if config.branch_from else None
    if not is_new_run and config.out:
        newest = RunFolder(config.out).newest_checkpoint(skip=TENSOR_KINDS)
        folder = newest.path if newest else folder
    hf.use_code_from(folder, config.model)


def _adopt_pretrained(draft: Draft, name: str) -> Origin:
    from kilnlm.runs.model_location import lacks_safetensors
    from kilnlm.runs.saved_model import find_model

    ours = draft.config.model
    saved = find_model(name, trusted=ours.trust_remote_code, weights=False)
    requested_arch = ours.arch if draft.is_set("model.arch") else None
    if requested_arch == "hf":
        from kilnlm.models.external import hf

        theirs = hf.from_saved(saved.config_json, saved.folder, saved.trusted)
    else:
        theirs = saved.model_config()
    is_custom = ":" in theirs.arch or ":" in ours.arch
    if theirs.arch == "hf" and requested_arch == saved.config_json.get("model_type"):
        ours.model_fields_set.discard("arch")  # the right family, but not one that our own code can run
    elif requested_arch not in (None, theirs.arch) and not is_custom:
        raise UserError(
            f"model.arch is {requested_arch}, but {name} is a {theirs.arch} model. Leave model.arch out."
        )
    # Before the data is read. A Hub model's weights are left for training to download, as a plan needs none.
    if saved.hub_name is None or lacks_safetensors(saved.hub_name):
        saved.checked_tensors(theirs)
    if theirs.arch == "hf" and requested_arch != "hf":
        console.say(f"{name} has features that kilnlm's own models lack, so transformers runs it.")
    _merge_model_keys(draft, theirs, name)

    base_vocab_size = theirs.own.get("vocab_size") or saved.config_json.get("vocab_size") or 0
    vocab_size = draft.shape.vocab_size
    if vocab_size is not None and vocab_size < base_vocab_size:
        raise UserError(
            f"model.vocab_size is below that of {name}, which is {base_vocab_size}. Leave it out."
        )
    if not draft.is_set("tokenizer") and saved.tokenizer:  # which refuses one that cannot be read
        _adopt_tokenizer(draft, saved.folder, name)
    if saved.marks == saved.training.get("marks"):
        draft.choose("data.marks", saved.marks, "as the model was trained")
    elif saved.marks == "bos_eos":
        draft.choose("data.marks", saved.marks, "the model's tokenizer adds BOS")
    if seq_len := saved.training.get("seq_len"):
        draft.choose("train.seq_len", seq_len, "as the model was trained")
    return Origin(base_vocab_size, saved)


def _merge_model_keys(draft: Draft, theirs: ModelConfig, name: str) -> None:
    """Key by key and not through `choose`, as some are nested, such as `model.rope_scaling.factor`."""
    keys = flatten(draft.config.model.model_dump(mode="json", exclude_unset=True), "model.")
    for key, value in flatten(theirs.model_dump(mode="json", exclude_unset=True), "model.").items():
        if value is None or key in ("model.vocab_size", "model.trust_remote_code"):
            continue
        if keys.get(key) in (None, "auto"):
            keys[key] = value
            draft.choices[key] = Choice(value, "the pretrained model's")
        elif keys[key] != value and not any(part in key for part in _ADJUSTABLE):
            raise UserError(f"{key} is {keys[key]}, but {name} has {value}. Leave it out.")
    draft.config.model = Config(**keys).model


def _adopt_tokenizer(draft: Draft, folder: Path, name: str) -> None:
    if has_tokenizer(folder):
        draft.choose("tokenizer", str(folder) if Path(name).exists() else name, "comes with the model")


def _adopt_hf_definition(draft: Draft) -> int:
    from kilnlm.models.external.rope_keys import with_rope_keys_as_installed
    from kilnlm.runs.saved_model import find_model

    source = draft.config.model.config
    definition: dict[str, Any]
    if not source:
        model_type = draft.config.model.own.get("model_type")
        if not model_type:
            raise UserError(
                "model.arch is hf, so give --model.config (a Hub name, a folder or a config.json) "
                "or --model.model_type."
            )
        definition = {"model_type": model_type}
    elif Path(source).is_file():
        definition = read_json(Path(source))
    elif source.endswith(".json"):
        raise UserError(f"model.config names {source}, which does not exist. Check the path.")
    else:
        saved = find_model(source, weights=False)
        definition = dict(saved.config_json)
        _adopt_tokenizer(draft, saved.folder, source)
    definition = with_rope_keys_as_installed(definition)
    definition.pop("kilnlm", None)
    # With a pad id, that row of the embedding would never learn, whatever the id means to our tokenizer.
    definition["pad_token_id"] = None
    draft.choose("model.definition", json.dumps(definition), f"from {source or 'model.model_type'}")
    return definition.get("vocab_size") or 0


def _apply_hf_overrides(draft: Draft) -> None:
    from kilnlm.models.external import hf

    model = draft.config.model
    if model.overrides:
        assert model.definition is not None
        changes = read_json(Path(model.overrides))
        definition = hf.apply_overrides(json.loads(model.definition), changes, model)
        draft.override("model.definition", json.dumps(definition), "with model.overrides")
        if "vocab_size" in changes:
            draft.choose("model.vocab_size", changes["vocab_size"], "model.overrides")
    hf.build_transformers_config(model)  # refuses a wrong key before the data is read

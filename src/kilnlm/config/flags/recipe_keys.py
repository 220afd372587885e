"""Rules for the built-in recipes only: aliases for their keys, and keys that a user's keys make void."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from kilnlm.config.keys import quoted
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError

# The command-line flags of the published set-up, and the key that each one sets.
_ALIASES = {
    "nanomind": {
        "data_path": "data.train",
        "out_dir": "out",
        "seq_len": "train.seq_len",
        "num_workers": "data.workers",
        "tokenizer_name": "tokenizer",
        "tokenizer_dir": "tokenizer",  # listed later, so it beats the name
        "model_name": "model.init_from",
        "vocab_size_override": "model.vocab_size",
        "hidden_size": "model.hidden_size",
        "n_layers": "model.num_hidden_layers",
        "n_heads": "model.num_attention_heads",
        "n_kv_heads": "model.num_key_value_heads",
        "rope_theta": "model.rope_theta",
        "max_position_embeddings": "model.max_position_embeddings",
        "global_batch_size": "train.batch_size",
        "micro_batch_size": "train.micro_batch_size",
        "lr": "optim.lr",
        "weight_decay": "optim.weight_decay",
        "warmup_steps": "optim.warmup_steps",
        "max_steps": "train.steps",
        "save_every": "checkpoint.every",
        "clip_grad": "optim.clip",
        "bf16": "train.precision",
    }
}


def resolve_aliases(recipe: str, keys: dict[str, Any]) -> dict[str, Any]:
    """`keys`, with each of the recipe's aliases replaced by the key that it stands for."""
    aliases = _ALIASES.get(recipe, {})
    translated = {key: value for key, value in keys.items() if key not in aliases}
    for alias, key in aliases.items():
        if alias not in keys:
            continue
        if key in keys:
            raise UserError(f"--{alias} is another name for --{key}. Give only one of them.")
        translated[key] = _precision_for(keys[alias]) if alias == "bf16" else keys[alias]
    return translated


def _precision_for(bf16: object) -> str:
    """`--bf16` asks for bf16 where the device has it, which is what `auto` does."""
    try:
        return "auto" if bf16 is None or TypeAdapter(bool).validate_python(bf16) else "fp32"
    except ValidationError:
        raise UserError(
            f"--bf16 is followed by {quoted(bf16)}. Give it alone, or with true or false."
        ) from None


def drop_overridden_keys(
    recipe: str, recipe_keys: dict[str, Any], user_keys: dict[str, Any]
) -> dict[str, Any]:
    """The recipe's keys, less those that make sense only beside one that the user has replaced."""
    dropped = set()
    if "data.train" in user_keys:
        dropped.add("data.val")
    is_pretrained = bool(user_keys.get("model.init_from"))
    if is_pretrained:
        dropped.update(key for key in recipe_keys if key.startswith("model."))

    # This recipe's tokenizer is a guess from its vocabulary size, so it goes when that does.
    if recipe == "apex-350m" and "tokenizer" not in user_keys:
        if is_pretrained or "model.vocab_size" in user_keys:
            dropped.add("tokenizer")
        else:
            console.say("apex-350m's tokenizer is not known. Its vocabulary fits GPT-2's, so that is taken.")
    return {key: value for key, value in recipe_keys.items() if key not in dropped}

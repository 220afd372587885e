"""What holds for the built-in recipes alone: other names for their keys, and keys that give way to a user's."""

from typing import Any

from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError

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


def without_aliases(recipe: str, keys: dict[str, Any]) -> dict[str, Any]:
    aliases = _ALIASES.get(recipe, {})
    result = {key: value for key, value in keys.items() if key not in aliases}
    for alias, key in aliases.items():
        if alias in keys and key in keys:
            raise UserError(f"--{alias} is another name for --{key}. Give only one of them.")
        if alias in keys:
            result[key] = keys[alias]
    if "bf16" in keys and aliases:  # asks for bf16 where the device has it, which `auto` does
        result["train.precision"] = "fp32" if str(keys["bf16"]).lower() in ("false", "0", "no") else "auto"
    return result


def given_way(recipe: str, own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The recipe's keys, less those that make sense only beside one that the user has replaced."""
    dropped = ["data.val"] if "data.train" in given else []
    if given.get("model.init_from"):
        dropped += [key for key in own if key.startswith("model.")]
        dropped += ["tokenizer"] if recipe == "apex-350m" else []
    elif recipe == "apex-350m" and "tokenizer" not in given:
        if "model.vocab_size" in given:  # the guess rested on the vocabulary
            dropped.append("tokenizer")
        else:
            console.say("apex-350m's tokenizer is not known. Its vocabulary fits GPT-2's, so that is taken.")
    return {key: value for key, value in own.items() if key not in dropped}

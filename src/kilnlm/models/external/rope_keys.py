"""RoPE in a config.json. transformers 5 writes `rope_parameters`, which 4 ignores in silence."""

from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

_GPT_NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def older_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """What transformers 4 needs in place of `rope_parameters`. 5 reads the same from both together."""
    rope = config.get("rope_parameters")
    if not isinstance(rope, dict):
        return {}
    keys = {}
    # One RoPE per type of layer.
    if config.get("model_type") == "gemma3_text" and "sliding_attention" in rope:
        keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if any(isinstance(value, dict) for value in rope.values()):
        return {}
    scaling = dict(config.get("rope_scaling") or rope)  # as transformers 5 ranks them
    keys |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    if config.get("model_type") == "gpt_neox":
        keys |= {name: keys[key] for key, name in _GPT_NEOX_NAMES.items() if key in keys}
    is_scaled = scaling.get("rope_type", scaling.get("type", "default")) != "default"
    return keys | {"rope_scaling": scaling if is_scaled else None}


def with_rope_keys_as_installed(config: dict[str, Any]) -> dict[str, Any]:
    """In the one spelling that the installed transformers reads, so that an override cannot miss the other."""
    keys = older_rope_keys(config)
    if not keys or find_spec("transformers") is None or not version("transformers").startswith("4."):
        return config
    return {key: value for key, value in config.items() if key != "rope_parameters"} | keys

"""Values with two plausible readings. They are refused as they are typed; a stored run keeps the one that it took."""

from typing import Any

from kilnlm.config.values import MINUTES_OR_MILLIONS, THOUSANDS_SEPARATED
from kilnlm.runtime.errors import UserError

_DURATION_KEYS = ("budget", "train.timeout", "train.time_limit")
_INTERVAL_KEYS = ("checkpoint.every", "eval.every", "log.every")


def refuse_ambiguous_values(keys: dict[str, Any], arch: object) -> None:
    is_own_model = isinstance(arch, str) and ":" in arch
    for key, value in keys.items():
        text = value.strip() if isinstance(value, str) else ""
        if key in (*_DURATION_KEYS, *_INTERVAL_KEYS) and MINUTES_OR_MILLIONS.fullmatch(text):
            number = text.removesuffix("M").strip()
            other = f"{number}e6 for steps" if key in _INTERVAL_KEYS else f"--train.tokens {text} for tokens"
            raise UserError(
                f"{key} is {text}, which may be minutes or millions. Write {number}m for minutes, or {other}."
            )
        is_own_models_key = is_own_model and key.startswith("model.") and key != "model.vocab_size"
        if is_own_models_key and THOUSANDS_SEPARATED.fullmatch(text):
            raise UserError(
                f"{key} is {text}, which may be a number or a list. Write {text.replace(',', '')} or [{text}]."
            )

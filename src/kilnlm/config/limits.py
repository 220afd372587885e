"""Values that no run can have. They are refused at once, where building the model or the batch would hang or crash."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from kilnlm.config.keys import MAX_DEPTH, flatten, quoted
from kilnlm.runtime.errors import UserError

# These are stored and compared, and never handed to the system or to a library.
_FREE_TEXT_KEYS = ("data.separator", "log.prompts")
# The surrogates from DC80 to DCFF are how Python holds a file name that is not UTF-8.
_NOT_IN_A_NAME = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")


@dataclass(frozen=True)
class Limit:
    what: str
    most: int
    keys: str
    """A pattern, as transformers' architectures each have names of their own."""
    binds_own_models: bool = True
    """False where a user's own class may mean something else by the name."""


LIMITS = (
    Limit("Layers", 8192, r"model\.(\w+\.)?(n|num|num_hidden|decoder)_layers?"),
    Limit("Experts in a layer", 8192, r"model\.(\w+\.)?(n|num)_(local_|routed_)?experts", False),
    Limit(
        "A width, or a number of heads or of memory slots",
        131_072,
        r"model\.(\w+\.)?(hidden_size|d_model|n_embd|head_dim|memory_size|num_memory|n_?head|num_\w+_heads)",
        False,
    ),
    Limit("The FFN width", 1_048_576, r"model\.(\w+\.)?(intermediate_size|dim_feedforward|n_inner)", False),
    Limit("The vocabulary size", 2**31, r"model\.vocab_size"),
    Limit("The sequence length", 2**27, r"train\.seq_len|model\.max_seq_len", False),
    Limit("The global batch size", 2**27, r"train\.batch_size"),
    Limit("Threads", 4096, r"train\.threads|data\.workers"),
    Limit("Ranks", 1_048_576, r"devices"),
    Limit("Newton-Schulz iterations", 1000, r"optim\.ns_steps"),
    Limit("Tokens in a sample", 1_048_576, r"log\.sample_tokens"),
)


def check_limits(keys: dict[str, Any]) -> None:
    """`keys` are dotted, and have their types."""
    for key, value in keys.items():
        if key not in _FREE_TEXT_KEYS:
            _check_storable(key, value)
    is_own_model = ":" in keys.get("model.arch", "")
    for key, value in (_defined_keys(keys.get("model.definition")) | keys).items():
        for limit in LIMITS:
            is_past = isinstance(value, int | float) and value > limit.most
            binds = limit.binds_own_models or not (is_own_model and key.startswith("model."))
            if is_past and binds and re.fullmatch(limit.keys, key):
                raise UserError(f"{key} is {quoted(value)}, but the limit is {limit.most:,}. Lower it.")


def _defined_keys(definition: str | None) -> dict[str, Any]:
    """The keys of a transformers config."""
    with suppress(ValueError, RecursionError):
        if isinstance(keys := json.loads(definition or "{}"), dict):
            return flatten(keys, "model.")
    raise UserError("model.definition is not a JSON object. Leave it out, and give --model.config.")


def _check_storable(key: str, value: Any, depth: int = 0) -> None:
    """No class declares the keys of `hf` or of a user's model, so they may hold anything."""
    if depth > MAX_DEPTH // 2:
        raise UserError(f"The value of {key} nests too deep. Flatten it.")
    if isinstance(value, dict):
        value = [item for name, item in value.items() if f"data.{name}" not in _FREE_TEXT_KEYS]
    if isinstance(value, list | tuple):
        for item in value:
            _check_storable(key, item, depth + 1)
    elif isinstance(value, str):
        if _NOT_IN_A_NAME.search(value):
            raise UserError(f"{key} holds a NUL or half a surrogate pair. Remove it.")
    elif not _is_json(value):
        raise UserError(
            f"{key} is {quoted(value)}, which a run's files cannot store. Give a finite number, a text, or a list."
        )


def _is_json(value: object) -> bool:
    try:
        json.dumps(to_jsonable_python(value), allow_nan=False)
    except ValueError:
        return False
    return True

"""Dotted keys such as `train.seq_len`: to and from nested sections, and what to say when one is wrong."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from kilnlm.runtime.errors import UserError, did_you_mean

_SHORT_KEYS = {"data": "data.train", "val": "data.val", "from": "branch_from"}
_MAX_QUOTED_CHARS = 80


def canonical_key(key: str) -> str:
    """The key under its full name, with underscores for hyphens."""
    key = key.strip().replace("-", "_")
    return _SHORT_KEYS.get(key, key)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"train": {"steps": 1}}` as `{"train.steps": 1}`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, BaseModel):
            value = value.model_dump(exclude_unset=True)
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[canonical_key(f"{prefix}{name}")] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """`{"train.steps": 1}` as `{"train": {"steps": 1}}`."""
    tree: dict[str, Any] = {}
    # Nulls go in first, so that `model.rope_scaling: null` gives way to `model.rope_scaling.factor`.
    nulls_first = sorted(flat.items(), key=lambda item: item[1] is not None)
    for key, value in nulls_first:
        *parents, name = key.split(".")
        section = tree
        for parent in parents:
            if section.get(parent) is None:
                section[parent] = {}
            section = section[parent]
            if not isinstance(section, dict):
                raise _both_value_and_section(key)
        if value is not None and isinstance(section.get(name), dict):
            raise _both_value_and_section(key)
        section.setdefault(name, value)
    # YAML reads a section's heading with no keys under it as null.
    return {name: value for name, value in tree.items() if value is not None}


def _both_value_and_section(key: str) -> UserError:
    return UserError(f"{key} is used both as a value and as a section. Remove one of the two.")


def unknown_key_message(key: str, known: list[str]) -> str:
    """The message for a key that does not exist. It suggests the same name in another section first."""
    name = key.rpartition(".")[2]
    same_name = [other for other in known if other.rpartition(".")[2] == name]
    if same_name:
        return f"Unknown key {key}. Did you mean {' or '.join(same_name)}?"
    hint = did_you_mean(key, known) or " `kilnlm keys` lists them all."
    return f"Unknown key {key}.{hint}"


def explain_validation_error(error: ValidationError, known: list[str], within: str = "") -> UserError:
    """The first of pydantic's errors, as one plain message. `within` is the section that was validated."""
    problem = error.errors()[0]
    value = problem["input"]
    path = [str(part) for part in problem["loc"]]
    if within:
        path.insert(0, within)

    if problem["type"] == "extra_forbidden":
        key = ".".join(path)
        if isinstance(value, dict):  # an unknown section: name the first key in it, as the user typed that
            key = next(iter(flatten(value, f"{key}.")), key)
        return UserError(unknown_key_message(key, known))

    key = ".".join(part for part in path if not _is_union_member(part))
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "missing":
        return UserError(f"{key} is missing. Add it.")
    if problem["type"] == "model_type":
        return UserError(f"{key} is a section and takes no value. Set one of its keys, as {key}.KEY.")
    if problem["type"] == "value_error" and isinstance(value, dict):
        return UserError(message)  # from a check over a whole section, which names its keys itself
    return UserError(f"{key} is {str(value)[:_MAX_QUOTED_CHARS]!r}, but {message}.")


def _is_union_member(part: str) -> bool:
    """Pydantic's path goes on past the key to the member of a union, such as `int` or `literal['all']`."""
    return part in ("bool", "int", "str") or not part.replace("_", "").isalnum()

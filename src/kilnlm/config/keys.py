"""Dotted keys: to and from nested sections, and what to say when one is wrong."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from kilnlm.config.values import parse_count, parse_real
from kilnlm.runtime.errors import UserError, did_you_mean

_SHORT = {"data": "data.train", "val": "data.val", "from": "branch_from"}


def canonical(key: str) -> str:
    key = key.strip().replace("-", "_")
    return _SHORT.get(key, key)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, BaseModel):
            value = value.model_dump(exclude_unset=True)
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[canonical(f"{prefix}{name}")] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in sorted(flat.items(), key=lambda item: item[1] is not None):
        *parents, name = key.split(".")
        branch = tree
        for parent in parents:
            if branch.get(parent) is None:
                branch[parent] = {}
            branch = branch[parent]
            if not isinstance(branch, dict):
                break
        if not isinstance(branch, dict) or (value is not None and isinstance(branch.get(name), dict)):
            raise UserError(f"{key} is used both as a value and as a section. Remove one of the two.")
        branch.setdefault(name, value)
    # A heading with nothing under it says nothing.
    return {name: value for name, value in tree.items() if value is not None}


def loosely_typed(value: Any) -> Any:
    """Read typed text as a number, a boolean or JSON, for keys whose types we do not know."""
    if isinstance(value, dict):
        return {key: loosely_typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [loosely_typed(item) for item in value]
    if not isinstance(value, str):
        return value
    for parse in (json.loads, parse_count, parse_real):
        try:
            return parse(value.lower() if value in ("True", "False") else value)
        except ValueError:
            pass
    return value


def unknown_key(key: str, known: list[str]) -> str:
    same_name = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = f" Did you mean {' or '.join(same_name)}?" if same_name else did_you_mean(key, known)
    return f"Unknown key {key}.{hint or ' `kilnlm keys` lists them all.'}"


def explain(error: ValidationError, known: list[str], within: str = "") -> UserError:
    """The first of pydantic's complaints, as one plain message."""
    problem = error.errors()[0]
    path = [within, *map(str, problem["loc"])] if within else list(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        inner = problem["input"]
        key = next(iter(flatten(inner, ".".join(path) + ".")), None) if isinstance(inner, dict) else None
        return UserError(unknown_key(key or ".".join(path), known))
    # Past the key, the path names the members of a union.
    key = ".".join(
        part for part in path if part.replace("_", "").isalnum() and part not in ("bool", "int", "str")
    )
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "missing":
        return UserError(f"{key} is missing. Add it.")
    if problem["type"] == "model_type":
        return UserError(f"{key} is a section and takes no value. Set one of its keys, as {key}.KEY.")
    if isinstance(problem["input"], dict) and problem["type"] == "value_error":
        return UserError(message)
    return UserError(f"{key} is {str(problem['input'])[:80]!r}, but {message}.")

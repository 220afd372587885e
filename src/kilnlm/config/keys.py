"""Dotted keys such as `train.seq_len`: to and from nested sections, and what to say when one is wrong."""

import difflib
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from kilnlm.config.flag_names import RENAMED
from kilnlm.runtime.errors import UserError

_SHORT_KEYS = {"data": "data.train", "val": "data.val", "from": "branch_from"}
_MAX_QUOTED_CHARS = 80
_MIN_NAME_SIMILARITY = 0.75  # on difflib's scale: a slip of the fingers, and not another word
_MAX_SUGGESTIONS = 3
MAX_DEPTH = 32
SOURCE_KEYS = ("data.train", "data.val")


def canonical_key(key: str) -> str:
    """The key under its full name, with underscores for hyphens."""
    key = key.strip().replace("-", "_")
    return _SHORT_KEYS.get(key, key)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"train": {"steps": 1}}` as `{"train.steps": 1}`."""
    return dict(dotted_items(tree, prefix))


def dotted_items(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A key comes twice where it is given under two of its names."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key.count(".") > MAX_DEPTH:
            raise UserError(f"The key {quoted(key)} nests deeper than {MAX_DEPTH} levels. Flatten it.")
        if isinstance(value, BaseModel):
            value = value.model_dump(exclude_unset=True)
        if isinstance(value, Mapping):
            yield from dotted_items(value, f"{key}.")
        else:
            yield canonical_key(key), value


def as_path_sources(value: Any) -> Any:
    """From Python, a list of strings may be the documents themselves. `{"path": ...}` never is."""
    if isinstance(value, list):
        return [{"path": item} if isinstance(item, str) else as_path_sources(item) for item in value]
    return value


def quoted(value: object) -> str:
    """The start of a value, for a message."""
    try:
        text = reprlib.repr(value) if isinstance(value, list | tuple | dict) else str(value)
    except ValueError:  # Python prints no integer of over 4,300 digits
        return "a huge number"
    return repr(text[:_MAX_QUOTED_CHARS])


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
    """The message for a key that does not exist. It suggests only keys of the same name, or of nearly that."""
    key = key[:_MAX_QUOTED_CHARS]
    name = key.rpartition(".")[2]
    same_name = [other for other in known if other.rpartition(".")[2] == name]
    if same_name:
        return f"Unknown key {key}. Did you mean {' or '.join(same_name)}?"
    # A shared section makes any two keys look alike, so the names alone are compared.
    names = [other.rpartition(".")[2] for other in known]
    near_names = difflib.get_close_matches(name, names, n=1, cutoff=_MIN_NAME_SIMILARITY)
    words = set(name.split("_"))
    near = [other for other, its_name in zip(known, names, strict=True) if its_name in near_names]
    near = near or [other for other in known if other.replace(".", "_") == key.replace(".", "_")]
    near = near or [other for other in known if other == RENAMED.get(name)][:1]
    if not near:
        near = [
            other for other, its_name in zip(known, names, strict=True) if words <= set(its_name.split("_"))
        ]
    in_section = [other for other in near if other.rpartition(".")[0] == key.rpartition(".")[0]]
    if 0 < len(in_section or near) <= _MAX_SUGGESTIONS:
        return f"Unknown key {key}. Did you mean {' or '.join(in_section or near)}?"
    return f"Unknown key {key}. `kilnlm keys WORD` searches the keys, and `kilnlm keys` lists them all."


def explain_validation_error(error: ValidationError, known: list[str], within: str = "") -> UserError:
    """The first of pydantic's errors, as one plain message. `within` is the section that was validated."""
    problem = error.errors(include_url=False)[0]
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
    if problem["type"] == "missing" and key.startswith(SOURCE_KEYS):
        return UserError(
            f"{key} is missing. A source with keys of its own is written as [{{path: a.txt, weight: 2}}]."
        )
    if problem["type"] == "missing":
        return UserError(f"{key} is missing. Add it.")
    if problem["type"] == "model_type" and key.startswith(SOURCE_KEYS):
        return UserError(
            f"{key} is {quoted(value)}, which is no source. Give a path, or from Python also a list of texts, a "
            "Dataset or a generator."
        )
    if problem["type"] == "model_type":
        return UserError(f"{key} is a section and takes no value. Set one of its keys, as {key}.KEY.")
    if problem["type"] == "value_error" and isinstance(value, dict):
        return UserError(message)  # from a check over a whole section, which names its keys itself
    if value is None:
        return UserError(f"{key} cannot be null. Give it a value, or leave it out for its default.")
    if value is True:
        return UserError(f"{key} needs a value.")  # an option with nothing after it is `true`
    return UserError(f"{key} is {quoted(value)}, but {message}.")


def _is_union_member(part: str) -> bool:
    """Pydantic's path goes on past the key to the member of a union, such as `int` or `literal['all']`."""
    return part in ("bool", "int", "str") or not part.replace("_", "").isalnum()

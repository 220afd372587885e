"""Config keys as command-line options: `--section.key VALUE`."""

import glob
import os
import re
from collections.abc import Sequence
from typing import Any

from kilnlm.cli.parser import OPTION, say_last_counts
from kilnlm.config.data import Source
from kilnlm.config.keys import SOURCE_KEYS, as_path_sources, canonical_key, flatten, quoted
from kilnlm.config.yaml_files import is_built_in, parse_yaml
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError

_PATH_LIST_KEYS = (*SOURCE_KEYS, "data_path")  # the last is nanomind's
_COMMA_SEPARATED_KEYS = ("data.weights", "optim.betas", "log.trackers", "languages", "clean.languages")
# A path or a prompt may hold a comma.
_LIST_KEYS = (*_COMMA_SEPARATED_KEYS, *_PATH_LIST_KEYS, "log.prompts", "clean.held_out")
# Free text, in which `null` and `[...]` mean just that.
_VERBATIM_KEYS = ("data.separator", "log.prompts")
# Paths whose absence changes the run, with no error.
_OPTIONAL_PATH_KEYS = (
    *_PATH_LIST_KEYS,
    "clean.held_out",
    "branch_from",
    "model.init_from",
    "model_name",
    "model.overrides",
)
_NAMED_SOURCE = re.compile(r"([\w-]+)=(.+)")
_YAML_SUFFIXES = (".yaml", ".yml")
_DASHES_OF_A_WORD_PROCESSOR = ("\u2013", "\u2014")


def parse_options(words: Sequence[str]) -> dict[str, Any]:
    """Dotted keys. An option with no value is `true`. Repeats of a list add up; of other keys, the last counts."""
    keys: dict[str, Any] = {}
    sources_before: dict[str, int] = {}  # how many had been named when each key was last given
    repeated: dict[str, None] = {}  # a set that keeps its order
    for key, texts in _group_by_option(words):
        _check_words(key, texts)
        values = [_parse_value(key, text) for text in texts]
        if key in _LIST_KEYS:
            if not values:
                raise UserError(f"--{key} needs a value.")
            for value in values:
                keys.setdefault(key, []).extend(_as_list_items(key, value))
            continue
        if len(values) > 1:
            raise UserError(
                f"--{key} takes one value, but is followed by {len(values)}. Quote one with spaces."
            )
        # A section may be given as `{key: value}`.
        for name, value in flatten({key: values[0] if values else True}).items():
            if name in _LIST_KEYS:
                value = [] if value is None else _as_list_items(name, value)
            source_count = sum(len(keys.get(sources, ())) for sources in _PATH_LIST_KEYS)
            if keys.get(name, value) != value:
                if source_count > max(1, sources_before.get(name, source_count)):
                    _refuse_option_per_source(name)
                repeated[name] = None
            keys[name] = value
            sources_before[name] = source_count
    for key in repeated:
        say_last_counts(f"--{key}")
    return keys


def parse_varied(texts: Sequence[str]) -> dict[str, list[Any]]:
    """Of `--vary KEY=A,B,C`. A value with commas of its own goes in brackets or quotes."""
    varied: dict[str, list[Any]] = {}
    for text in texts:
        name, _, listed = text.partition("=")
        key = canonical_key(name.removeprefix("--"))
        values = _split_at_commas(listed)
        if not key or not all(values):
            raise UserError(
                f"--vary is followed by {quoted(text)}. Write KEY=A,B,C, with no space and no empty value."
            )
        if any(re.fullmatch(r"0\d\d", value) for value in values[1:]):
            raise UserError(
                f"In --vary {text}, each comma parts two values. Write 1000 or 1k, and not 1,000."
            )
        for value in values:
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            parsed = value[1:-1] if is_quoted else _parse_value(key, value)
            varied.setdefault(key, []).append(_as_list_items(key, parsed) if key in _LIST_KEYS else parsed)
    return varied


def _split_at_commas(text: str) -> list[str]:
    values, depth = [""], 0
    for piece in re.findall(r"""\B'[^']*'|\B"[^"]*"|.""", text, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _group_by_option(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each option's key, with the words that follow it."""
    options: list[tuple[str, list[str]]] = []
    for word in words:
        if OPTION.match(word):
            name, equals, value = word.removeprefix("--").partition("=")
            options.append((canonical_key(name), [value] if equals else []))
        elif options:
            _, texts = options[-1]
            texts.append(word)
        else:
            raise UserError(f"Unexpected {quoted(word)}. Options look like --train.steps 100.")
    return options


def _check_words(key: str, texts: list[str]) -> None:
    """A list takes all the words that follow it, so it may have swallowed one that was meant otherwise."""
    if key in _OPTIONAL_PATH_KEYS and "" in texts:
        console.warn(f"--{key} is given an empty word, which is left out. Is a shell variable unset?")
    if len(texts) < 2:
        return
    for text in texts[1:]:
        if text.startswith(_DASHES_OF_A_WORD_PROCESSOR) and OPTION.match(f"--{text[1:]}"):
            raise UserError(
                f"{text} starts with a long dash. Write --{text[1:]}, or repeat --{key} before it."
            )
    *earlier, last = texts
    is_only_yaml_file = last.endswith(_YAML_SUFFIXES) and not any(
        text.endswith(_YAML_SUFFIXES) for text in earlier
    )
    if is_only_yaml_file or is_built_in(last):
        raise UserError(
            f"{last} may be the config, or one more value of --{key}. Put it right after the command, or repeat "
            f"--{key} before it."
        )


def _refuse_option_per_source(key: str) -> None:
    """`--data a --data.split x --data b --data.split y` looks as if each source had its own."""
    section, _, name = key.partition(".")
    if section == "data" and name in Source.model_fields:
        raise UserError(
            f"--{key} is given twice, but holds for all sources. Give it once, or on each source: "
            f"--data '[{{path: a, {name}: ...}}, {{path: b, {name}: ...}}]'"
        )


def _parse_value(key: str, text: str) -> Any:
    """None, inline YAML, or else the text, for the key's own type to parse."""
    if key in _VERBATIM_KEYS:
        return text
    if text in ("null", "None"):
        return None
    is_existing_path = key in _PATH_LIST_KEYS and os.path.lexists(text)
    named = _NAMED_SOURCE.fullmatch(text) if key in SOURCE_KEYS else None
    # A partitioned data set has folders such as `lang=en`.
    if named and not is_existing_path and not next(glob.iglob(text.partition("/")[0]), None):  # noqa: PTH207
        return [{"name": named[1], "path": named[2]}]
    if (text[:1], text[-1:]) in (("[", "]"), ("{", "}")) and not is_existing_path:
        return parse_yaml(text, f"--{key}")
    return text


def _as_list_items(key: str, value: Any) -> list[Any]:
    if key in _COMMA_SEPARATED_KEYS and isinstance(value, str):
        return list(value.split(","))
    if not isinstance(value, list):
        value = [value] if value else []
    return as_path_sources(value) if key in _PATH_LIST_KEYS else value

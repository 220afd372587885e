"""Config keys as command-line options: `--section.key VALUE`."""

from collections.abc import Sequence
from typing import Any

from kilnlm.config.keys import canonical_key, flatten
from kilnlm.config.yaml_files import parse_yaml
from kilnlm.runtime.errors import UserError

_COMMA_SEPARATED_KEYS = ("data.weights", "optim.betas", "log.trackers")
# A path or a prompt may hold a comma.
_LIST_KEYS = (*_COMMA_SEPARATED_KEYS, "data.train", "data.val", "log.prompts")
# Free text, in which `null` and `[...]` mean just that.
_VERBATIM_KEYS = ("data.separator", "log.prompts")


def parse_options(words: Sequence[str]) -> dict[str, Any]:
    """Dotted keys. An option with no value is `true`. Repeats of a list add up; of other keys, the last counts."""
    keys: dict[str, Any] = {}
    for key, texts in _group_by_option(words):
        values = [_parse_value(key, text) for text in texts]
        if key in _LIST_KEYS:
            if not values:
                raise UserError(f"--{key} needs a value.")
            for value in values:
                keys.setdefault(key, []).extend(_as_list_items(key, value))
        elif len(values) > 1:
            raise UserError(
                f"--{key} takes one value, but is followed by {len(values)}. Quote one with spaces."
            )
        else:
            value = values[0] if values else True
            keys |= flatten({key: value})  # a section may be given as `{key: value}`
    return keys


def _group_by_option(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each option's key, with the words that follow it."""
    options: list[tuple[str, list[str]]] = []
    for word in words:
        is_option = word.startswith("--") and word[2:3].isalpha()  # so `---` can be a value
        if is_option:
            name, equals, value = word.removeprefix("--").partition("=")
            options.append((canonical_key(name), [value] if equals else []))
        elif options:
            _, texts = options[-1]
            texts.append(word)
        else:
            raise UserError(f"Unexpected {word!r}. Options look like --train.steps 100.")
    return options


def _parse_value(key: str, text: str) -> Any:
    """None, inline YAML, or else the text, for the key's own type to parse."""
    if key in _VERBATIM_KEYS:
        return text
    if text in ("null", "None"):
        return None
    if (text[:1], text[-1:]) in (("[", "]"), ("{", "}")):
        return parse_yaml(text, f"--{key}")
    return text


def _as_list_items(key: str, value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    if key in _COMMA_SEPARATED_KEYS and isinstance(value, str):
        return value.split(",")
    return [value] if value else []

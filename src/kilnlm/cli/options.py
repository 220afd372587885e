"""Config keys as command-line options: `--section.key VALUE`."""

from collections.abc import Sequence
from typing import Any

from kilnlm.config.keys import canonical, flatten
from kilnlm.config.yaml_files import parse_yaml
from kilnlm.runtime.errors import UserError

_LISTS = ("data.train", "data.val", "data.weights", "optim.betas", "log.trackers", "log.prompts")
_VERBATIM = ("data.separator", "log.prompts")


def _value(key: str, text: str) -> Any:
    if key in _VERBATIM:
        return text
    if text in ("null", "None"):
        return None
    return parse_yaml(text, f"--{key}") if text[:1] + text[-1:] in ("[]", "{}") else text


def _grouped(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    options: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--") and word[2:3].isalpha():
            name, equals, value = word[2:].partition("=")
            options.append((canonical(name), [value] if equals else []))
        elif options:
            options[-1][1].append(word)
        else:
            raise UserError(f"Unexpected {word!r}. Options look like --train.steps 100.")
    return options


def parse_options(words: Sequence[str]) -> dict[str, Any]:
    """An option with no value is `true`. Lists gather their values; of other keys the last one counts."""
    keys: dict[str, Any] = {}
    for key, texts in _grouped(words):
        values = [_value(key, text) for text in texts]
        if key in _LISTS:
            if not values:
                raise UserError(f"--{key} needs a value.")
            split = key not in ("data.train", "data.val", "log.prompts")
            for value in values:
                parts = value.split(",") if split and isinstance(value, str) else value
                keys.setdefault(key, []).extend(
                    parts if isinstance(parts, list) else [parts] if parts else []
                )
        elif len(values) > 1:
            raise UserError(
                f"--{key} takes one value, but is followed by {len(values)}. Quote one with spaces."
            )
        else:
            keys |= flatten({key: values[0] if values else True})
    return keys

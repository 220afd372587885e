"""What a tokenizer's folder says beside the vocabulary: chat templates, named special tokens and settings."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import read_json

TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
CONFIG_FILES = (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, "config.json", "generation_config.json")
"""The files that may declare special tokens. Where they disagree, the earlier one wins."""
DEFAULT_TEMPLATE_FILE = "chat_template.jinja"
NAMED_TEMPLATE_FILES = "additional_chat_templates/*.jinja"

Configs = dict[str, dict[str, Any]]
"""The content of each of `CONFIG_FILES` that a folder holds, in that order."""

_ROLES = ("bos_token", "eos_token", "pad_token")
_STANDARD_NAMES = (*_ROLES, "unk_token", "sep_token", "cls_token", "mask_token")
_TOKEN_GROUPS = ("additional_special_tokens", "extra_special_tokens")  # transformers 4's name, and 5's
# These mean the same to every tokenizer class.
_KEPT_SETTINGS = (
    "model_max_length",
    "padding_side",
    "truncation_side",
    "response_schema",
    "split_special_tokens",
)
_KEYS_OF_A_PLAIN_COPY = {"tokenizer_class", *_ROLES, "model_input_names", "clean_up_tokenization_spaces"}


def read_configs(folder: Path) -> Configs:
    return {file: read_json(folder / file) for file in CONFIG_FILES if (folder / file).is_file()}


def is_plain_copy(configs: Configs) -> bool:
    """Whether kilnlm saved it, with no further settings. Release 0.1.0 saved every tokenizer so."""
    return configs.get(TOKENIZER_CONFIG, {}).keys() == _KEYS_OF_A_PLAIN_COPY


def suits_transformers_4(configs: Configs) -> bool:
    """5 saves class names and lists that 4 cannot load, and leaves out flags. With no class, each guesses its own."""
    config = configs.get(TOKENIZER_CONFIG, {})
    is_from_5 = "backend" in config or isinstance(config.get("extra_special_tokens"), list)
    return not is_from_5 and config.get("tokenizer_class") not in (None, "TokenizersBackend")


def read_chat_templates(folder: Path, configs: Configs) -> dict[str, str]:
    """By name. As in transformers, template files take the place of the entry in tokenizer_config.json."""
    paths = {path.stem: path for path in sorted(folder.glob(NAMED_TEMPLATE_FILES))}
    if (folder / DEFAULT_TEMPLATE_FILE).is_file():
        paths = {"default": folder / DEFAULT_TEMPLATE_FILE} | paths
    if paths:
        return {name: _read_template(path) for name, path in paths.items()}

    entry = configs.get(TOKENIZER_CONFIG, {}).get("chat_template") or {}
    if isinstance(entry, str):
        return {"default": entry}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {str(item.get("name")): item.get("template") for item in entry}
    if not isinstance(entry, dict) or not all(isinstance(template, str) for template in entry.values()):
        raise UserError(
            f"In {folder / TOKENIZER_CONFIG}, chat_template is neither text nor a list of named templates. "
            "Fix or remove that entry."
        )
    return entry


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore or remove the file.") from None


def chat_template_entry(templates: Mapping[str, str]) -> dict[str, Any]:
    """For tokenizer_config.json, where transformers 4.57 and 5 both look."""
    if not templates:
        return {}
    if list(templates) == ["default"]:
        return {"chat_template": templates["default"]}
    return {"chat_template": [{"name": name, "template": template} for name, template in templates.items()]}


def named_tokens(config: Mapping[str, Any]) -> Iterator[tuple[str | None, str]]:
    """Each special token in a config, after its name, such as `unk_token`. The members of a list have none."""
    entries: list[tuple[str | None, Any]] = [item for item in config.items() if item[0].endswith("_token")]
    for group in map(config.get, _TOKEN_GROUPS):
        if isinstance(group, dict):
            entries += group.items()
        elif isinstance(group, list):
            entries += [(None, token) for token in group]
    for name, token in entries:
        content = token.get("content") if isinstance(token, dict) else token  # a dict is an AddedToken
        if isinstance(content, str):
            yield name, content


def settings_to_keep(config: Mapping[str, Any], added_tokens: set[str]) -> dict[str, Any]:
    """The entries of a tokenizer_config.json that a saved copy needs, apart from BOS, EOS, padding and templates.

    Only `added_tokens` are named, as transformers would add any other, and so change the ids.
    """
    tokens = [(name, token) for name, token in named_tokens(config) if token in added_tokens]
    by_name = {name: token for name, token in tokens if name and name not in _ROLES}
    groups = {
        "additional_special_tokens": list(dict.fromkeys(token for name, token in tokens if name is None)),
        "extra_special_tokens": {name: by_name[name] for name in by_name if name not in _STANDARD_NAMES},
    }
    settings = {key: config[key] for key in _KEPT_SETTINGS if key in config}
    return settings | by_name | {key: group for key, group in groups.items() if group}

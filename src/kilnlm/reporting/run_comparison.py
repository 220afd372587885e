"""Setting runs side by side: what to call each, and whether their validation losses can be compared."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from kilnlm.config.schema import kind_of
from kilnlm.data.digest_labels import TOKENIZER_LABEL, TRAIN_SOURCE_LABEL, VALIDATION_SOURCE_LABEL
from kilnlm.reporting.history import History
from kilnlm.runtime import console
from kilnlm.runtime.system.file_system import stored_name

_MAX_NAMING_KEYS = 3
_MAX_VALUE_CHARS = 24
_MAX_NAME_CHARS = 40
_USUAL_NAMES = {"data.train": "data", "data.val": "val", "optim.name": "optim", "branch_from": "from"}


def shorten(text: str, length: int) -> str:
    """From the middle, as paths and names differ at either end."""
    head = (length - 1) // 3
    return text if len(text) <= length else f"{text[:head]}\u2026{text[head + 1 - length :]}"


def short_value(value: Any) -> str:
    """A path goes by its last part."""
    if isinstance(value, list) and value and all(isinstance(source, dict) for source in value):
        return "+".join(short_value(source.get("name") or source.get("path")) for source in value)
    if isinstance(value, str):
        return stored_name(value) or value
    return "null" if value is None else console.format_value(value)


def short_keys(keys: Iterable[str]) -> dict[str, str]:
    """Without its section, where that leaves a key clear."""
    short = {key: _USUAL_NAMES.get(key, key.rpartition(".")[2]) for key in keys}
    names = list(short.values())
    return {key: name if names.count(name) == 1 and name != "every" else key for key, name in short.items()}


def describe_setting(setting: Mapping[str, Any]) -> str:
    names = short_keys(setting)
    return " ".join(f"{names[key]}={shorten(short_value(setting[key]), _MAX_VALUE_CHARS)}" for key in setting)


def differing_keys(histories: Sequence[History]) -> list[str]:
    keys = dict.fromkeys(key for history in histories for key in history.config if key != "out")
    return [
        key for key in keys if any(one.config.get(key) != histories[0].config.get(key) for one in histories)
    ]


def name_runs(histories: Sequence[History]) -> list[str]:
    """By the few keys that were given and differ; else, or where that leaves two alike, by their folders."""
    folders = folder_names([history.path for history in histories])
    given = [key for key in differing_keys(histories) if any(key in one.record.given for one in histories)]
    keys = [key for key in given if kind_of(key) in ("identity", "content")] or given
    keys.sort(key=lambda key: key == "seed")
    if not 0 < len(keys) <= _MAX_NAMING_KEYS:
        return folders
    names = [describe_setting({key: history.config.get(key) for key in keys}) for history in histories]
    return [
        name if names.count(name) == 1 else f"{name} ({folder})"
        for name, folder in zip(names, folders, strict=True)
    ]


def folder_names(paths: Sequence[PurePath]) -> list[str]:
    """The shortest end of each path that no other has."""

    def unique_end(path: PurePath) -> str:
        others = [other for other in paths if other != path]
        for length in range(1, len(path.parts)):
            if all(other.parts[-length:] != path.parts[-length:] for other in others):
                return "/".join(path.parts[-length:])
        return str(path)

    ends = [unique_end(path) for path in paths]
    short = [shorten(end, _MAX_NAME_CHARS) for end in ends]
    return short if len(paths) > 1 and len(set(short)) == len(set(ends)) else ends


def have_one_tokenizer(histories: Sequence[History]) -> bool:
    return len({history.record.content.get(TOKENIZER_LABEL) for history in histories}) <= 1


def comparison_warnings(histories: Sequence[History]) -> list[str]:
    validated = [history for history in histories if history.evaluations]
    warnings = []
    one_tokenizer = have_one_tokenizer(validated)
    texts = [_validation_text(history, by_tokens=one_tokenizer) for history in validated]
    if any(text != texts[0] for text in texts):
        other = next(history for history, text in zip(validated, texts, strict=True) if text != texts[0])
        warnings.append(
            f"These runs were validated on different text ({validated[0].name} and {other.name}, for one), so neither "
            "their losses nor their bits per byte compare. Score them on the same: kilnlm eval RUN --data PATH"
        )
    elif len({_scored_tokens(history) for history in validated}) > 1:
        warnings.append(
            "These runs were validated on different samples of the same text, so small differences may come from "
            "that. Give them one eval.max_tokens."
        )
    if not one_tokenizer:
        warnings.append(
            "These runs have different tokenizers, so compare their bits per byte, and not their losses."
        )
    return warnings


def _validation_text(history: History, *, by_tokens: bool) -> object:
    """The digests are of token ids. Under different tokenizers, the sizes of the sources have to do."""
    has_own_source = any(source.get("role") == "validation" for source in history.sources)
    role, label = ("validation", VALIDATION_SOURCE_LABEL) if has_own_source else ("train", TRAIN_SOURCE_LABEL)
    fraction = None if has_own_source else history.config["data.val_fraction"]
    if by_tokens:
        return fraction, sorted(
            digest for name, digest in history.record.content.items() if name.startswith(label)
        )
    is_read_whole = has_own_source or history.record.data.get("complete", True)
    fields = ("documents", "bytes") if is_read_whole else ("name",)
    sources = [source for source in history.sources if source.get("role") == role]
    return fraction, sorted(str([source.get(field) for field in fields]) for source in sources)


def _scored_tokens(history: History) -> float | None:
    """None for all that there are."""
    limit, available = history.config["eval.max_tokens"], history.record.data.get("validation_tokens")
    return limit if isinstance(available, int) and limit and limit < available else None

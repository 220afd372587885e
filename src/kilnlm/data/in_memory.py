"""Data given as Python objects. It is written to the cache, named by its content, and read as any file is."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kilnlm.config.data import DataConfig, Source
from kilnlm.config.keys import SOURCE_KEYS, quoted
from kilnlm.config.schema import Config
from kilnlm.data.iterables import Bounds, as_json_value, is_iterable_source, json_lines
from kilnlm.data.readers.formats.conversation_records import find_columns, is_message_list
from kilnlm.data.readers.synthetic import is_copy_paste
from kilnlm.data.tokenize.cache import cache_folder, explain_write_errors, use_entry
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError, first_line
from kilnlm.runtime.files import checksum, draft_folder, move_file

# Of `datasets`, pandas and NumPy. They are known by name, so that none of those is imported here.
_COLUMN_TYPE_NAMES = ("Column", "Series", "ndarray")
_PATH = re.compile(r"(?=\S*\Z)(.*[/*].*|.*\.\w{1,7})")  # no spaces, and a slash, a star or a suffix
_PATH_WITH_SPACES = re.compile(r"[.~]*/.*|.*(/\*|\*/).*|.*\S(\.[a-z]\w{0,6}|/)")
_LISTED_PATH = re.compile(r"[.~]*/\w.*\.\w{1,7}")
_BARE_NAME = re.compile(r"[\w-]{1,32}")
_MAX_PATH_CHARS = 4096  # PATH_MAX on Linux
_MAX_TYPED_PATHS = 100  # a longer list comes from a listing, so its paths exist
_MIN_LONE_DOCUMENT_CHARS = 200


def with_data_stored(keys: dict[str, Any]) -> dict[str, Any]:
    """The config keys, with any data set or list of texts among the sources replaced by its file."""
    cache_dir = Config(**{"data.cache_dir": keys.get("data.cache_dir")}).data.cache_dir

    def store(key: str, value: Any) -> Any:
        is_table = hasattr(value, "to_parquet") and hasattr(value, "__len__")
        if is_iterable_source(value) and not is_table:
            return _write_lines(json_lines(key, value, _bounds(key, keys)), cache_dir)
        if isinstance(value, NamedSource):
            source = store(key, value.source)
            if not isinstance(source, str | os.PathLike | dict):
                raise UserError(f"{key} names {quoted(source)} {value.name}. Give each name one source.")
            return (source if isinstance(source, dict) else {"path": source}) | {"name": value.name}
        return _replace_object_by_file(key, value, cache_dir)

    stored = dict(keys)
    for key in SOURCE_KEYS:
        if key in keys:
            stored[key] = store(key, keys[key])
            if isinstance(stored[key], list | tuple):
                stored[key] = [store(key, item) for item in stored[key]]
    return stored


@dataclass(frozen=True)
class NamedSource:
    name: str
    source: Any


def with_named_sources(keys: dict[str, Any], key: str) -> dict[str, Any]:
    """Takes `{"wiki": path, "code": texts}` under `key` for sources, unless it has a key of the data section.

    Beside other names, `train` and `val` are names too.
    """
    value = keys.get(key)
    own_keys = DataConfig.model_fields.keys() | Source.model_fields.keys()
    if (
        not isinstance(value, Mapping)
        or value.keys() <= own_keys
        or value.keys() & (own_keys - {"train", "val"})
    ):
        return keys
    return keys | {key: [NamedSource(str(name), source) for name, source in value.items()]}


def _bounds(key: str, keys: dict[str, Any]) -> Bounds:
    """Also checks the other keys, before any time goes into reading."""
    config = Config(
        **{name: value for name, value in keys.items() if name not in (*SOURCE_KEYS, "data.weights")}
    )
    train = config.train
    tokens = train.tokens or (train.steps or 0) * (train.batch_size or 0) * (train.seq_len or 0)
    return Bounds(config.data.max_rows, tokens if key == "data.train" else None)


def _replace_object_by_file(key: str, value: Any, cache_dir: str | None) -> Any:
    if type(value).__name__ in _COLUMN_TYPE_NAMES and getattr(value, "ndim", 1) == 1:
        value = list(value)
    if hasattr(value, "to_parquet"):  # a Dataset or a DataFrame
        return _write_to_cache("dataset.parquet", partial(_write_table, value), cache_dir)
    if not isinstance(value, list | tuple) or not value:
        return value
    if _is_conversation(value[0]):
        return _write_records(
            [item if isinstance(item, dict) else {"messages": item} for item in value], cache_dir
        )
    if all(isinstance(item, dict) and isinstance(item.get("text"), str) for item in value):
        return _write_records([item["text"] for item in value], cache_dir)
    if all(isinstance(item, str) for item in value) and _are_documents(key, value):
        notices.note(f"Taking the {len(value):,} strings of {key} as documents.")
        return _write_records(value, cache_dir)
    for index, item in enumerate(value):
        if item is None or isinstance(item, float):  # pandas has NaN for a missing text
            raise UserError(f"Item {index} of {key} is {item}, and not a text or a path. Leave it out.")
    return value


def _is_conversation(item: object) -> bool:
    """A record with the fields of one, or a bare list of messages."""
    if isinstance(item, dict):
        return any(map(is_message_list, item.values())) or bool(
            find_columns(list(map(str, item)), lambda _: True, None)
        )
    return is_message_list(item)


def _are_documents(key: str, strings: Sequence[str]) -> bool:
    """As opposed to paths. Raises where they may well be either."""
    if len(strings) == 1 and len(strings[0]) < _MIN_LONE_DOCUMENT_CHARS and "\n" not in strings[0]:
        return False  # too short to train on, so it is a path
    is_short = len(strings) <= _MAX_TYPED_PATHS
    sample = strings[:: max(1, len(strings) // _MAX_TYPED_PATHS)]
    lines = [string for string in sample if len(string) < _MAX_PATH_CHARS and not {"\n", "\0"} & set(string)]
    found = [line for line in lines if _is_found(line)]
    paths = [line for line in lines if line in found or _PATH.fullmatch(_in_posix_form(line))]
    if 2 * len(paths) >= len(sample) and (found or is_short):
        return False

    forms = (_PATH_WITH_SPACES, _BARE_NAME) if is_short else (_LISTED_PATH,)
    possible_paths = [
        line for line in lines if line in paths or any(form.fullmatch(_in_posix_form(line)) for form in forms)
    ]
    has_one_found = any(line.strip("./") for line in found) and is_short and len(lines) == len(sample)
    if 2 * len(possible_paths) >= len(sample) or has_one_found:
        missing = next(line for line in (*possible_paths, *lines) if line not in found)
        raise UserError(
            f"The strings of {key} may be paths or texts, and there is no file or folder {quoted(missing)}. "
            'Check the paths, or give each text as {"text": ...}.'
        )
    return True


def _in_posix_form(string: str) -> str:
    """On Windows, without a drive and with slashes, as the patterns above expect."""
    return os.path.splitdrive(string)[1].replace(os.sep, "/")


def _is_found(string: str) -> bool:
    path = os.path.expanduser(string)  # noqa: PTH111  # pathlib raises on an unknown user, or a long name
    if is_copy_paste(string) or string.startswith("hf:") or os.path.exists(path):  # noqa: PTH110
        return True
    # Only a pattern that starts with a name is tried, as a comment such as `/** x */` would search the whole disk.
    form = _in_posix_form(path)
    is_glob = glob.has_magic(form) and _PATH_WITH_SPACES.fullmatch(form) and re.match(r"[./]*\w", form)
    return bool(is_glob and next(glob.iglob(path, recursive=True), None))  # noqa: PTH207


def _write_table(table: Any, path: Path) -> None:
    try:
        table.to_parquet(str(path))
    except (TypeError, ValueError, NotImplementedError) as error:  # Arrow's, for a mixed column
        raise UserError(
            f"The table cannot be stored: {first_line(error)}. Give its column of texts alone."
        ) from None


def _write_records(items: Iterable[Any], cache_dir: str | None) -> str:
    records = (item if isinstance(item, dict) else {"text": item} for item in items)
    return _write_lines((json.dumps(record, default=as_json_value) + "\n" for record in records), cache_dir)


def _write_lines(lines: Iterable[str], cache_dir: str | None) -> str:
    def write(path: Path) -> None:
        with path.open("w", encoding="ascii", newline="\n") as file:
            file.writelines(lines)

    return _write_to_cache("texts.jsonl", write, cache_dir)


def _write_to_cache(name: str, write: Callable[[Path], None], cache_dir: str | None) -> str:
    """Returns the file's path. The same content gets the same path, so its tokens are found again."""
    cache = cache_folder(cache_dir)
    with explain_write_errors(cache):
        cache.mkdir(parents=True, exist_ok=True)
        with draft_folder(cache, "given") as scratch:
            draft = scratch / name
            write(draft)
            content = checksum(draft)
            with use_entry(cache, "given", content, "data given from Python") as entry:
                path = entry / draft.name
                if not path.is_file() or checksum(path) != content:
                    move_file(draft, path)
    return str(path)

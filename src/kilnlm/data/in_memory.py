"""Data given as Python objects. It is written to the cache, named by its content, and read as any file is."""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from kilnlm.data.readers.synthetic import is_copy_paste
from kilnlm.data.tokenize.cache import cache_folder, explain_write_errors, use_entry
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import checksum

# Of `datasets`, pandas and NumPy. They are known by name, so that none of those is imported here.
_COLUMN_TYPE_NAMES = ("Column", "Series", "ndarray")
_PATH_LIKE = re.compile(r"\S*([/*]\S*|\.\w{1,7})")  # no spaces, and a slash, a star or a suffix
_MAX_PATH_CHARS = 4096  # PATH_MAX on Linux
_STRINGS_SAMPLED = 100
_MIN_LONE_DOCUMENT_CHARS = 200


def with_data_stored(keys: dict[str, Any]) -> dict[str, Any]:
    """The config keys, with any data set or list of texts among the sources replaced by its file."""
    stored = dict(keys)
    for key in ("data.train", "data.val"):
        if key in keys:
            stored[key] = _replace_objects_by_files(keys[key], keys.get("data.cache_dir"))
    return stored


def _replace_objects_by_files(value: Any, cache_dir: str | None) -> Any:
    documents = _as_documents(value)
    if documents is not None:
        console.say(f"Taking the {len(documents):,} strings as documents.")
        return _write_to_cache(documents, cache_dir)
    if isinstance(value, list | tuple):
        return [_replace_objects_by_files(item, cache_dir) for item in value]
    if type(value).__name__ == "IterableDataset":
        raise UserError(
            "An IterableDataset cannot be resumed exactly. Give a Dataset, or the Hub name with data.stream."
        )
    if hasattr(value, "to_parquet"):  # a Dataset or a DataFrame
        return _write_to_cache(value, cache_dir)
    return value


def _as_documents(value: Any) -> list[str] | None:
    """A list of strings is documents, unless at least half of them look like paths."""
    if type(value).__name__ in _COLUMN_TYPE_NAMES:
        value = list(value)
    if not isinstance(value, list | tuple) or not value:
        return None
    # Strings that have been through a `Config` come as {"path": string}.
    strings = [item["path"] if isinstance(item, dict) and item.keys() == {"path"} else item for item in value]
    if not all(isinstance(string, str) for string in strings):
        return None
    if len(strings) == 1 and len(strings[0]) < _MIN_LONE_DOCUMENT_CHARS and "\n" not in strings[0]:
        return None  # too short to train on, so it is a mistyped path
    sample = strings[:: max(1, len(strings) // _STRINGS_SAMPLED)]
    num_paths = sum(_looks_like_path(string) for string in sample)
    return None if 2 * num_paths >= len(sample) else strings


def _looks_like_path(string: str) -> bool:
    if is_copy_paste(string):
        return True
    if len(string) >= _MAX_PATH_CHARS:
        return False
    exists = os.path.exists(string)  # noqa: PTH110  # Path.exists raises on a long name
    return exists or _PATH_LIKE.fullmatch(string) is not None


def _write_to_cache(data: Any, cache_dir: str | None) -> str:
    """Returns the file's path. The same content gets the same path, so its tokens are found again."""
    cache = cache_folder(cache_dir)
    with explain_write_errors(cache):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            if hasattr(data, "to_parquet"):
                draft = Path(scratch, "dataset.parquet")
                data.to_parquet(str(draft))
            else:
                draft = Path(scratch, "texts.jsonl")
                with draft.open("w", encoding="ascii") as file:
                    file.writelines(json.dumps({"text": text}) + "\n" for text in data)
            with use_entry(cache, "given", checksum(draft), "data given from Python") as entry:
                path = entry / draft.name
                if not path.exists():
                    draft.replace(path)
    return str(path)

"""Data given as Python objects. It is written to the cache, named by its content, and read as any file is."""

import json
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kilnlm.data.readers import is_copy_paste
from kilnlm.data.tokenize.cache import cache_folder, use_entry, writing_to
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import checksum

_PATH_LIKE = re.compile(r"\S*([/*]\S*|\.\w{1,7})")


def _names_a_source(text: str) -> bool:
    exists = len(text) < 4096 and os.path.exists(text)  # noqa: PTH110  # Path.exists raises on a long name
    return exists or is_copy_paste(text) or (len(text) < 4096 and bool(_PATH_LIKE.fullmatch(text)))


def _texts(value: Any) -> Sequence[str] | None:
    """A list of strings is documents, unless most of them look like paths."""
    if type(value).__name__ in ("Column", "Series", "ndarray"):
        value = list(value)
    if not isinstance(value, list | tuple) or not value:
        return None
    items = [one["path"] if isinstance(one, dict) and one.keys() == {"path"} else one for one in value]
    if not all(isinstance(one, str) for one in items):
        return None
    sample = items[:: max(1, len(items) // 100)]
    if len(items) == 1 and len(items[0]) < 200 and "\n" not in items[0]:
        return None  # too short to train on, so it is a path with a slip in it
    return None if 2 * sum(map(_names_a_source, sample)) >= len(sample) else items


def _stored(data: Any, cache_dir: str | None) -> str:
    cache = cache_folder(cache_dir)
    with writing_to(cache):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            if hasattr(data, "to_parquet"):
                data.to_parquet(str(draft := Path(scratch, "dataset.parquet")))
            else:
                with (draft := Path(scratch, "texts.jsonl")).open("w", encoding="ascii") as file:
                    file.writelines(json.dumps({"text": text}) + "\n" for text in data)
            with use_entry(cache, "given", checksum(draft), "data given from Python") as entry:
                if not (path := entry / draft.name).exists():
                    draft.replace(path)
    return str(path)


def as_sources(value: Any, cache_dir: str | None) -> Any:
    """The value of `data.train` or `data.val`, with data sets and lists of texts replaced by their files."""
    if (texts := _texts(value)) is not None:
        console.say(f"Taking the {len(texts):,} strings as documents.")
        return _stored(texts, cache_dir)
    if isinstance(value, list | tuple):
        return [as_sources(one, cache_dir) for one in value]
    if type(value).__name__ == "IterableDataset":
        raise UserError(
            "An IterableDataset cannot be resumed exactly. Give a Dataset, or the Hub name with data.stream."
        )
    return _stored(value, cache_dir) if hasattr(value, "to_parquet") else value


def with_data_stored(keys: dict[str, Any]) -> dict[str, Any]:
    sources = {key: keys[key] for key in ("data.train", "data.val") if key in keys}
    return keys | {key: as_sources(value, keys.get("data.cache_dir")) for key, value in sources.items()}

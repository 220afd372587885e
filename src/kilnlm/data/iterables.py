"""Records from a generator or an `IterableDataset`, which can be neither counted nor sought in.

They are read once, into the cache. A run then shuffles and resumes over that copy as over any file.
"""

import inspect
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any, NamedTuple

from kilnlm.config.data import Source
from kilnlm.config.keys import quoted
from kilnlm.data.readers.formats.conversation_records import is_message_list
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import UserError

# Without a bound from the run, a source that goes past these is taken to be endless.
MAX_BYTES = 2_000_000_000
MAX_RECORDS = 10_000_000
_BYTES_PER_RUN_TOKEN = 8  # about twice what a token holds
_MIN_BYTES = 16_000_000  # enough for a tokenizer and a validation split, however short the run
_RECORDS_PER_REPORT = 1000


class Bounds(NamedTuple):
    max_rows: int | None = None
    run_tokens: int | None = None


def is_iterable_source(value: Any) -> bool:
    """Also torch's map-style data sets, and a function that makes any of these."""
    is_data_set = any(cls.__name__ in ("IterableDataset", "Dataset") for cls in type(value).__mro__)
    is_of_unknown_length = isinstance(value, Iterable) and not isinstance(value, Sized | Source)
    return is_of_unknown_length or is_data_set or _is_function(value)


def _is_function(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, partial)


def json_lines(key: str, source: Any, bounds: Bounds) -> Iterator[str]:
    enough = bounds.run_tokens and max(_MIN_BYTES, _BYTES_PER_RUN_TOKEN * bounds.run_tokens)
    count = size = 0
    with console.progress(f"Reading {key}") as progress:
        for count, item in enumerate(_items(key, source), 1):
            names_a_file = count == 1 and isinstance(item, str) and os.path.isfile(item)  # noqa: PTH113  # of any length
            if isinstance(item, os.PathLike) or names_a_file:
                raise UserError(f"{key} yields paths. Give them as a list, such as sorted(folder.glob(...)).")
            line = _as_json_line(key, count, item)
            yield line
            size += len(line)
            if count % _RECORDS_PER_REPORT == 0:
                progress(None, f"{count:,} records, {console.format_bytes(size)}")
            if count == bounds.max_rows:
                return
            if enough and size >= enough:
                notices.note(
                    f"The first {count:,} records of {key} are enough for this run, so no more are read."
                )
                return
            if not (enough or bounds.max_rows) and (size > MAX_BYTES or count > MAX_RECORDS):
                raise UserError(
                    f"{key} has given {count:,} records and {console.format_bytes(size)}, and may have no end. "
                    "Say how much to read, with data.max_rows or train.tokens."
                )
    if not count:
        raise UserError(
            f"{key} gave no records. A generator can be read only once: make a new one, or give its function."
        )


def _items(key: str, source: Any) -> Iterator[Any]:
    try:
        if _is_function(source):
            source = source()
        if isinstance(source, str | Mapping) or not (
            isinstance(source, Iterable) or is_iterable_source(source)
        ):
            raise UserError(
                f"The function under {key} returned {quoted(source)}. It should yield the documents."
            )
        yield from source if isinstance(source, Iterable) else map(source.__getitem__, range(len(source)))
    except OSError as error:  # it would be taken for a failure to write the cache
        raise UserError(f"Reading {key} failed: {error}. Fix it, and call again.") from error


def _as_json_line(key: str, number: int, item: Any) -> str:
    if hasattr(item, "tolist"):
        item = item.tolist()
    record: Mapping[str, Any]
    if isinstance(item, str):
        record = {"text": item}
    elif isinstance(item, Mapping):
        record = item
    elif is_message_list(item):
        record = {"messages": item}
    elif isinstance(item, list) and all(type(token) is int for token in item):
        record = {"input_ids": item}
    else:
        raise UserError(
            f"Item {number:,} of {key} is {quoted(item)}. Yield texts, dicts, lists of messages or lists of token "
            "ids, one document at a time."
        )
    return json.dumps(dict(record), default=as_json_value, skipkeys=True) + "\n"


def as_json_value(value: Any) -> Any:
    """An array or a tensor is a list. Anything else, such as a date, is nothing to train on."""
    return value.tolist() if hasattr(value, "tolist") else None

"""Finding and opening a source's pre-tokenized files, and inferring a dtype that they do not record."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from kilnlm.config.data import FIRST_PIPELINE_VERSION, Source
from kilnlm.data.readers.discovery import list_files, local_path
from kilnlm.data.readers.hf_datasets import is_hub_source
from kilnlm.data.readers.reader_messages import abbreviate, say_files
from kilnlm.data.store.file_arrays import FilePool
from kilnlm.data.store.token_formats import (
    TokenFormat,
    detect_format,
    open_array,
    open_llmc,
    open_megatron,
    open_npy,
    open_raw,
    read_recorded_itemsize,
)
from kilnlm.data.store.token_store import Segment, TokenStore
from kilnlm.runtime import notices
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer

_Item = TypeVar("_Item")

_OPEN_WITH_HEADER = {"llm.c": open_llmc, "npy": open_npy, "megatron": open_megatron}
_SIDECAR_SUFFIXES = (".idx", ".index", ".metadata", ".loss")
_VALIDATION_NAME = re.compile(r"(?<![a-z])(val|valid|validation|test)(?![a-z])")

# The sample from which formats and dtypes are inferred.
_PROBED_FILES = 32
_PROBED_WINDOWS = 16
_PROBED_WINDOW_IDS = 1024
_MIN_NONZERO_IDS = 8
# The upper 16 bits of a uint32 id stay below this in any vocabulary of up to 2,097,152.
_UPPER_HALF_LIMIT = 32
# Lower halves that exceed the upper ones by this factor and margin are not uint16 neighbours of theirs.
_LOWER_HALF_FACTOR = 32
_LOWER_HALF_MARGIN = 1024


def take_evenly(items: Sequence[_Item], at_most: int) -> Sequence[_Item]:
    return items[:: max(1, ceil_div(len(items), at_most))]


@contextmanager
def _explain_read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check the file.") from None


def find_token_files(source: Source, *, validation: bool) -> dict[Path, TokenFormat]:
    """The source's token files with their formats, or none unless they make up most of its bytes."""
    root = local_path(source.path)
    with _explain_read_errors():
        # Megatron names a data set by the prefix of its .bin and .idx.
        prefix = str(root).removesuffix(".idx")
        if not root.is_dir() and Path(f"{prefix}.idx").is_file() and Path(f"{prefix}.bin").is_file():
            return {Path(f"{prefix}.bin"): "megatron"}
        if source.format or is_hub_source(source.path):
            return {}

        paths = [
            path
            for path in list_files(source.path, source.pipeline_version)
            if path.suffix not in _SIDECAR_SUFFIXES
        ]
        formats = _detect_formats(paths, dtype_declared=source.token_dtype is not None)
        if not formats:
            return {}
        # OLMo lists each file's documents in a .csv.gz of the same name.
        olmo_indexes = {path.with_suffix(".csv.gz") for path in formats}
        other_paths = [path for path in paths if path not in formats and path not in olmo_indexes]
        if _total_size(other_paths) > _total_size(list(formats)):
            return {}

    _refuse_lookalikes(other_paths, list(formats))
    say_files("Skipped", "file{} beside the token files", other_paths)
    named_validation = [path for path in formats if _VALIDATION_NAME.search(path.name.lower())]
    if not validation and 0 < len(named_validation) < len(formats):
        notices.warn(
            f"Training on files that are named like validation data: {abbreviate(named_validation)}. "
            "Name the training files with --data, and these with --val."
        )
    return formats


def _detect_formats(paths: list[Path], *, dtype_declared: bool) -> dict[Path, TokenFormat]:
    """Probes a few files first, which spares opening every file of a large text corpus."""
    probed = {
        detect_format(path, dtype_declared=dtype_declared) for path in take_evenly(paths, _PROBED_FILES)
    }
    if not any(probed):
        return {}
    formats: dict[Path, TokenFormat] = {}
    for path in paths:
        token_format = detect_format(path, dtype_declared=dtype_declared, among_raw_files="raw" in probed)
        if token_format is not None:
            formats[path] = token_format
    return formats


def _total_size(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _refuse_lookalikes(other_paths: list[Path], token_paths: list[Path]) -> None:
    """Skipping such a file would silently drop a shard of the data."""
    token_suffixes = {path.suffix for path in token_paths if path.suffix}
    for path in other_paths:
        if path.suffix in token_suffixes:
            raise UserError(
                f"{path} is named like the token files beside it, but is not one. If it is a Git LFS pointer, "
                "run git lfs pull; otherwise unpack it, or move it away."
            )


def open_token_files(
    formats: dict[Path, TokenFormat], source: Source, tokenizer: Tokenizer | None, file_pool: FilePool
) -> TokenStore:
    with _explain_read_errors():
        raw_paths = [path for path, token_format in formats.items() if token_format == "raw"]
        itemsizes = _find_raw_itemsizes(raw_paths, source, file_pool)
        segments = []
        for path, token_format in formats.items():
            if token_format == "raw":
                segments.append(open_raw(path, itemsizes[path], file_pool))
            else:
                segments.append(_OPEN_WITH_HEADER[token_format](path, file_pool))
    if tokenizer is not None:
        segments = [_use_separator_of(tokenizer, segment) for segment in segments]
    return TokenStore(segments)


def _use_separator_of(tokenizer: Tokenizer, segment: Segment) -> Segment:
    if segment.separator_is_bos and tokenizer.bos_id is not None:
        return replace(segment, separator_id=tokenizer.bos_id)
    return replace(segment, separator_id=tokenizer.eos_id)


def _find_raw_itemsizes(paths: list[Path], source: Source, file_pool: FilePool) -> dict[Path, int]:
    """The bytes per id of each raw file. Those that do not record it are taken to share one dtype."""
    itemsizes = {}
    unrecorded = []
    for path in paths:
        itemsize = read_recorded_itemsize(path, file_pool)
        if itemsize is None:
            unrecorded.append(path)
        else:
            itemsizes[path] = itemsize
    if unrecorded:
        itemsizes |= dict.fromkeys(unrecorded, _choose_itemsize(unrecorded, source, file_pool))
    return itemsizes


def _choose_itemsize(paths: list[Path], source: Source, file_pool: FilePool) -> int:
    """That of `data.token_dtype`, unless a sample contradicts it; else what the sample shows."""
    example_by_itemsize: dict[int, Path] = {}
    for path in take_evenly(paths, _PROBED_FILES):
        inferred = _infer_itemsize(path, file_pool)
        if inferred is not None:
            example_by_itemsize[inferred] = path
    if 8 in example_by_itemsize and source.pipeline_version == FIRST_PIPELINE_VERSION:
        example_by_itemsize[4] = example_by_itemsize.pop(8)
        notices.warn(
            f"{example_by_itemsize[4]} seems to hold 64-bit ids, but this run began to read it as uint32: "
            "every second id is 0. A new run reads it rightly."
        )

    if source.token_dtype:
        declared = np.dtype(source.token_dtype).itemsize
        for itemsize, path in example_by_itemsize.items():
            if itemsize != declared:
                too_narrow = itemsize > declared
                symptom = (
                    "every second id would be 0 or tiny" if too_narrow else "the ids would be huge, or cut"
                )
                way_out = "Leave out --data.token_dtype"
                if itemsize != 8:
                    way_out = f"Set --data.token_dtype uint{8 * itemsize}, or leave it out"
                raise UserError(
                    f"{path} seems to hold uint{8 * itemsize} ids, and not {source.token_dtype}: "
                    f"{symptom}. {way_out}."
                )
        return declared
    if len(example_by_itemsize) > 1:
        (narrow, narrow_path), (wide, wide_path), *_ = sorted(example_by_itemsize.items())
        raise UserError(
            f"{narrow_path} seems to hold uint{8 * narrow} ids and {wide_path} uint{8 * wide} ids. "
            "Give them as two sources."
        )
    if not example_by_itemsize:
        raise UserError(
            f"Cannot tell whether {source.path} holds uint16 or uint32 ids. Set --data.token_dtype."
        )
    (itemsize,) = example_by_itemsize
    notices.note(f"Reading {source.path} as uint{8 * itemsize} ids, judged by a sample of them.")
    return itemsize


def _infer_itemsize(path: Path, file_pool: FilePool) -> int | None:
    """2, 4 or 8, or None where a sample does not tell.

    Read as uint32, a file of uint16 ids has upper and lower halves that look alike. In a file of uint32 ids
    the upper halves are 0, or nearly so while the lower halves are large. In a file of 64-bit ids, which is
    what NumPy's `tofile` writes by default, every second uint32 is 0.
    """
    as_uint16 = open_array(path, "<u2", file_pool)
    as_uint32 = replace(as_uint16, dtype=np.dtype("<u4"), length=len(as_uint16) // 2)
    windows = list(TokenStore([Segment(as_uint32)]).sample_windows(_PROBED_WINDOWS, _PROBED_WINDOW_IDS))
    sample = np.concatenate([values for _, values in windows])
    if np.count_nonzero(sample) < _MIN_NONZERO_IDS:
        return None
    if not any(values[1 - start % 2 :: 2].any() for start, values in windows):
        return 8
    max_lower = int((sample & 0xFFFF).max())
    max_upper = int((sample >> 16).max())
    if max_upper >= _UPPER_HALF_LIMIT:
        return 2
    if max_upper == 0 or max_lower >= _LOWER_HALF_FACTOR * max_upper + _LOWER_HALF_MARGIN:
        return 4  # even if the size is not a multiple of 4: such a file is cut short
    return 2 if max_lower > 0 else None

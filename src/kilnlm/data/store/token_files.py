"""Finding a source's token files, and the width of those that do not record it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from kilnlm.config.data import Source
from kilnlm.data.readers import is_hub_source, list_files, local_path, say_files, say_once
from kilnlm.data.store.file_arrays import OpenFiles
from kilnlm.data.store.token_formats import WITH_HEADER, Format, identify, ids_in, open_raw, recorded_width
from kilnlm.data.store.token_store import Span, Store
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer

_Item = TypeVar("_Item")
_SIDE_SUFFIXES = (".idx", ".index", ".metadata", ".loss")
_FOR_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|test)(?![a-z])")
_PROBED_FILES = 32
_ENOUGH_IDS = 8


def spread(items: Sequence[_Item], most: int) -> Sequence[_Item]:
    return items[:: max(1, -(-len(items) // most))]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check the file.") from None


def find_token_files(source: Source, *, validation: bool) -> dict[Path, Format]:
    """The source's files with their formats, or none if it is not, for the most part, token files."""
    root = local_path(source.path)
    stem = str(root).removesuffix(".idx")
    with _explained():
        if not root.is_dir() and Path(f"{stem}.idx").is_file() and Path(f"{stem}.bin").is_file():
            return {Path(f"{stem}.bin"): "megatron"}
        if source.format or is_hub_source(source.path):
            return {}
        paths = [path for path in list_files(source.path) if path.suffix not in _SIDE_SUFFIXES]
        declared = source.token_dtype is not None
        probed = {identify(path, declared) for path in spread(paths, _PROBED_FILES)}
        if not any(probed):
            return {}
        found = {path: kind for path in paths if (kind := identify(path, declared, "raw" in probed))}
        # OLMo lists each part's documents in a .csv.gz of the same name.
        indexes = {path.with_suffix(".csv.gz") for path in found}
        others = [path for path in paths if path not in found and path not in indexes]
        if sum(path.stat().st_size for path in others) > sum(path.stat().st_size for path in found):
            return {}
    suffixes = {path.suffix for path in found} - {""}
    for path in (path for path in others if path.suffix in suffixes):
        raise UserError(
            f"{path} is named like the token files beside it, but is not one. If it is a Git LFS pointer, "
            "run git lfs pull; otherwise unpack it, or move it away."
        )
    say_files("Skipped", "file{} beside the token files", others)
    suspects = [path for path in found if _FOR_VALIDATION.search(path.name.lower())]
    if not validation and len(suspects) < len(found):
        say_files(
            "Warning: training on", "file{} named like validation data (give such with --val)", suspects
        )
    return found


def open_token_files(
    found: dict[Path, Format], source: Source, tokenizer: Tokenizer | None, files: OpenFiles
) -> Store:
    with _explained():
        recorded = {path: recorded_width(path, files) for path, kind in found.items() if kind == "raw"}
        unknown = [path for path, width in recorded.items() if width is None]
        width = _raw_width(unknown, source, files) if unknown else 0
        spans = [
            open_raw(path, recorded[path] or width, files)
            if kind == "raw"
            else WITH_HEADER[kind](path, files)
            for path, kind in found.items()
        ]
    return Store(_with_separator(span, tokenizer) for span in spans)


def _with_separator(span: Span, tokenizer: Tokenizer | None) -> Span:
    if tokenizer is None:
        return span
    leads = span.separator_leads and tokenizer.bos_id is not None
    return replace(span, separator=tokenizer.bos_id if leads else tokenizer.eos_id)


def _raw_width(paths: list[Path], source: Source, files: OpenFiles) -> int:
    evidence = {
        width: path for path in spread(paths, _PROBED_FILES) if (width := _evident_width(path, files))
    }
    if source.token_dtype:
        declared = np.dtype(source.token_dtype).itemsize
        for width, path in evidence.items():
            if width != declared:
                sign = "every second id would be 0 or tiny" if width == 4 else "the ids would be huge, or cut"
                raise UserError(
                    f"{path} seems to hold uint{8 * width} ids, and not {source.token_dtype}: "
                    f"{sign}. Set --data.token_dtype uint{8 * width}, or leave it out."
                )
        return declared
    if len(evidence) > 1:
        raise UserError(
            f"{evidence[2]} seems to hold uint16 ids and {evidence[4]} uint32 ids. Give them as two sources."
        )
    if not evidence:
        raise UserError(
            f"Cannot tell whether {source.path} holds uint16 or uint32 ids. Set --data.token_dtype."
        )
    (width,) = evidence
    say_once(f"Reading {source.path} as uint{8 * width} ids, judged by a sample of them.")
    return width


def _evident_width(path: Path, files: OpenFiles) -> int | None:
    """In uint32 ids, each one's upper half is 0, or nearly so while the lower halves are large."""
    halves = ids_in(path, "<u2", files)
    pairs = Store([Span(replace(halves, dtype=np.dtype("<u4"), count=len(halves) // 2))])
    ids = np.concatenate([ids for _, ids in pairs.sample(16, 1024)])
    if np.count_nonzero(ids) < _ENOUGH_IDS:
        return None
    lower, upper = int((ids & 0xFFFF).max()), int((ids >> 16).max())
    if upper == 0 or (upper < 32 and lower >= 32 * upper + 1024):
        return 4  # even if the size is not a multiple of 4: such a file is cut short
    return 2 if upper >= 32 or lower else None

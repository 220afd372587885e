"""The warning for a validation source that is mostly training data. It takes a bounded time and memory."""

from collections.abc import Container
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kilnlm.data.source_files import SourceFiles
from kilnlm.data.store.token_store import READ_BLOCK, TokenStore
from kilnlm.data.store.tokenized_source import TokenizedSource
from kilnlm.runtime import notices
from kilnlm.runtime.arithmetic import ceil_div

_MAX_SHARE = 0.5  # honest splits share boilerplate too; `prepare` counts every shared document
_SAMPLED_DOCUMENTS = 1024
_MAX_HASH_BLOCKS = 64  # of a shard's documents each: about 2 GB of text
_PASSAGES = 16
_PASSAGE_TOKENS = 256  # too long to recur by chance
_MAX_SEARCHED_TOKENS = 16 * READ_BLOCK


def warn_if_trained_on(
    val_files: SourceFiles,
    val: TokenizedSource,
    train_files: list[SourceFiles],
    train: list[TokenizedSource],
    unfinished_streams: Container[str],
) -> None:
    """Each test finds what the others cannot: in a stream, in another order, and cut into other documents."""
    if not train:
        return
    train_store = TokenStore.concatenate(source.store for source in train)
    large_enough = [
        source
        for source in train
        if source.name in unfinished_streams or source.store.num_tokens > _MAX_SHARE * val.store.num_tokens
    ]
    if (
        _share_of_files(val_files, train_files) > _MAX_SHARE
        or any(_starts_alike(val.store, source.store) for source in large_enough)
        or _share_of_documents(val.store, train_store) > _MAX_SHARE
        or _share_of_passages(val.store, train_store) > _MAX_SHARE
    ):
        notices.warn(
            f"Most of the validation data {val.name} is also training data, so the validation loss shows what "
            "was memorized. Give --val other text, or leave it out to have a split made."
        )


def _share_of_files(val: SourceFiles, train: list[SourceFiles]) -> float:
    """By size, of the files that a training source reads whole, and in the same way."""
    trained = {
        file
        for source in train
        if source.options.max_rows is None and source.options.text_field == val.options.text_field
        for file in _list_files(source)
    }
    sizes = _list_files(val)
    return sum(size for file, size in sizes.items() if file in trained) / max(1, sum(sizes.values()))


def _list_files(source: SourceFiles) -> dict[object, int]:
    """The size of each file, by what identifies it under any spelling of its path."""
    sizes: dict[object, int] = {file.stamp: file.size for file in source.inputs}
    return sizes | {path.resolve(): path.stat().st_size for path in source.token_files}


def _starts_alike(val: TokenStore, train: TokenStore) -> bool:
    """Whether the one is a copy of the other, as far as both go. A stream is known by its head alone."""
    common = val.slice(0, min(val.num_tokens, train.num_tokens))
    return common.num_tokens >= _PASSAGE_TOKENS and all(
        np.array_equal(passage, train.read(start, start + len(passage)))
        for start, passage in common.sample_windows(_PASSAGES, _PASSAGE_TOKENS)
    )


def _share_of_documents(val: TokenStore, train: TokenStore) -> float:
    """By length, of a sample of the validation documents, those whose hash a training document has."""
    if any(segment.document_hashes is None for segment in val.segments):
        return 0.0
    stride = ceil_div(val.num_documents, _SAMPLED_DOCUMENTS)
    hashes = np.concatenate([block[::stride].copy() for block in val.iter_document_hashes()])
    lengths = np.concatenate([block[::stride].copy() for block in val.iter_document_lengths()])
    is_found = np.zeros(len(hashes), bool)
    for block in islice(train.iter_document_hashes(), _MAX_HASH_BLOCKS):
        ordered = np.sort(block)
        is_found |= ordered.take(ordered.searchsorted(hashes), mode="clip") == hashes
    return float(lengths[is_found].sum() / lengths.sum())


def _share_of_passages(val: TokenStore, train: TokenStore) -> float:
    """Of evenly spaced passages, those that occur in the first part of the training tokens."""
    if val.num_tokens < _PASSAGE_TOKENS:
        return 0.0
    passages = [_as_bytes(passage) for _, passage in val.sample_windows(_PASSAGES, _PASSAGE_TOKENS)]
    missing = passages
    for start in range(0, min(train.num_tokens, _MAX_SEARCHED_TOKENS), READ_BLOCK):
        block = _as_bytes(train.read(start, min(train.num_tokens, start + READ_BLOCK + _PASSAGE_TOKENS)))
        missing = [passage for passage in missing if passage not in block]
    return 1 - len(missing) / len(passages)


def _as_bytes(token_ids: NDArray[Any]) -> bytes:
    """The low byte of each id tells passages of this length apart, and is the quickest to search."""
    return token_ids.astype(np.uint8).tobytes()

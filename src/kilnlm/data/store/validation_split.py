"""Splitting a source into training and validation data, where the user names no validation source.

A document is validation data if its 64-bit content hash lies in the lowest `val_fraction` of all values. That
needs no seed and no pass over the data, does not depend on the order of files, and puts exact duplicates on
the same side. With few documents it can select far too much or too little, and token files have no hashes. In
both cases the tail of the source is taken instead, as nanoGPT does for Shakespeare.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kilnlm.config.data import DataConfig
from kilnlm.data.store.token_store import READ_BLOCK, TokenStore
from kilnlm.runtime.arithmetic import round_up
from kilnlm.tokenizers import Tokenizer

# A split may miss the requested size by this factor in either direction.
_SIZE_TOLERANCE = 3
# Stored runs depend on both: they decide which documents a stream validates on.
_HEAD_BYTES_PER_WINDOW_TOKEN = 4
_MIN_HEAD_BYTES = 2_000_000


class Split(NamedTuple):
    train: TokenStore
    val: TokenStore
    by_hash: bool
    """False where the tail was taken."""


def effective_val_fraction(data: DataConfig) -> float:
    """Nothing is split off the training sources when there are validation sources."""
    return 0.0 if data.val else data.val_fraction


def stream_head_bytes(data: DataConfig) -> int:
    """A stream's validation data comes from its head: the first shards that cover this much text."""
    return max(_HEAD_BYTES_PER_WINDOW_TOKEN * data.shuffle_window, _MIN_HEAD_BYTES)


def hash_selects_validation(document_hashes: NDArray[np.uint64], val_fraction: float) -> NDArray[np.bool_]:
    return document_hashes < np.uint64(int(val_fraction * 2**64))


def is_near_requested_size(val_size: int, total_size: int, val_fraction: float) -> bool:
    """Within the tolerance, and leaving at least half of the training data that was asked for."""
    lowest = val_fraction / _SIZE_TOLERANCE
    highest = min(_SIZE_TOLERANCE * val_fraction, (1 + val_fraction) / 2)
    return lowest * total_size <= val_size <= highest * total_size


def choose_split(
    hash_split: Split, val_fraction: float, tokenizer: Tokenizer | None, *, whole_documents: bool
) -> Split:
    """The hash split if it has about the right size, else the tail. `whole_documents` cuts none in two."""
    if not val_fraction:
        return hash_split
    # What the hashes selected goes first, so that the tail comes from the other documents.
    store = TokenStore([*hash_split.val.segments, *hash_split.train.segments])

    # Text is measured in bytes, so that all tokenizers get the same split, and BPE training can avoid it.
    text_bytes = store.text_bytes
    if tokenizer is not None and text_bytes:
        if is_near_requested_size(hash_split.val.text_bytes or 0, text_bytes, val_fraction):
            return hash_split
        tail_start = _find_tail_start(store, int(text_bytes * val_fraction), tokenizer.byte_lengths())
        tail_start = round_up(tail_start, tokenizer.ids_per_symbol)
    else:
        if is_near_requested_size(hash_split.val.num_tokens, store.num_tokens, val_fraction):
            return hash_split
        tail_start = store.num_tokens - int(store.num_tokens * val_fraction)

    if store.has_document_index:
        tail_start = _move_to_document_boundary(store, tail_start, whole_documents)
    if not 0 < tail_start < store.num_tokens - 1:  # nothing to train on, or no validation target
        tail_start = store.num_tokens
    return Split(store.slice(0, tail_start), store.slice(tail_start, store.num_tokens), by_hash=False)


def _find_tail_start(store: TokenStore, tail_bytes: int, byte_lengths: NDArray[np.float64]) -> int:
    """The first position from which the tokens stand for no more than `tail_bytes` of text."""
    stop = store.num_tokens
    bytes_left = float(tail_bytes)
    # Whole segments know their size, and need not be read.
    for segment in reversed(store.segments):
        segment_bytes = segment.text_bytes or 0
        if segment_bytes > bytes_left:
            break
        stop -= len(segment.token_ids)
        bytes_left -= segment_bytes
    while stop > 0:
        start = max(0, stop - min(READ_BLOCK, int(bytes_left) + 1))
        backwards = store.read(start, stop)[::-1]
        cumulative_bytes = np.cumsum(byte_lengths.take(backwards, mode="clip"))
        if cumulative_bytes[-1] > bytes_left:
            return stop - int(np.searchsorted(cumulative_bytes, bytes_left, "right"))
        stop = start
        bytes_left -= cumulative_bytes[-1]
    return 0


def _move_to_document_boundary(store: TokenStore, tail_start: int, whole_documents: bool) -> int:
    """The next start of a document, if that leaves enough of a tail.

    Otherwise the tail starts inside a document or, with `whole_documents`, at the start of that document.
    """
    documents_before = store.slice(0, max(0, tail_start - 1)).num_documents
    next_boundary = store.document_end(min(documents_before, store.num_documents - 1))
    if tail_start <= next_boundary < store.num_tokens:
        leaves_enough = _SIZE_TOLERANCE * (store.num_tokens - next_boundary) >= store.num_tokens - tail_start
        if whole_documents or leaves_enough:
            return next_boundary
    return store.document_end(documents_before - 1) if whole_documents else tail_start

"""Splitting a source into training and validation data, where the user names no validation source.

A document is validation data if its 64-bit content hash lies in the lowest `val_fraction` of all values. That
needs no seed and no pass over the data, does not depend on the order of files, and puts exact duplicates on
the same side. With few documents it can select far too much or too little, and token files have no hashes.
Stretches from all over the source are taken instead, or of a short text its tail, as nanoGPT does.

Stored runs depend on every constant and rule here. A change needs a new `data.pipeline_version`.
"""

import math
from bisect import bisect_right
from itertools import accumulate, chain, pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kilnlm.config.data import FIRST_PIPELINE_VERSION, DataConfig
from kilnlm.data.store.token_store import READ_BLOCK, TokenStore
from kilnlm.runtime.arithmetic import round_up
from kilnlm.tokenizers import Tokenizer

# A split may miss the requested size by this factor in either direction.
_SIZE_TOLERANCE = 3
_MIN_HASH_DOCUMENTS = 8  # fewer are no fair sample of a source
_MIN_STRETCH = 128  # in bytes of text, or in tokens where the text is not known
_PERIOD_GROWTH = 8  # a stretch stands for at most 1/8 of what lies before it
_LONG_TEXT = 2_000_000  # in the same unit. A lone document under this is taken to be of one kind throughout
_HEAD_BYTES_PER_WINDOW_TOKEN = 4
MIN_HEAD_BYTES = 2_000_000
_BYTE_COUNT_BLOCK = 1 << 16  # tokens

SplitMethod = Literal["document", "stretches", "tail"]


class Split(NamedTuple):
    train: TokenStore
    val: TokenStore
    by_hash: bool
    stretches: int = 0
    """How many were taken. 0 where the hash or the tail was."""

    @property
    def method(self) -> SplitMethod:
        if self.by_hash:
            return "document"
        return "stretches" if self.stretches else "tail"


class HashSelection(NamedTuple):
    """What the hash selects of a source. Sizes are bytes of text, or tokens where the text is not known."""

    size: int
    total_size: int
    documents: int
    total_documents: int


class SplitRule(NamedTuple):
    """Shared by the split and by BPE training, which must avoid the validation text before it has tokens."""

    val_fraction: float
    whole_documents: bool
    """No document is cut in two."""
    pipeline_version: int

    def choose_method(self, selection: HashSelection, *, is_whole_source: bool) -> SplitMethod:
        fits = _is_near_requested_size(selection.size, selection.total_size, self.val_fraction)
        if not self._has_room_for_stretches(selection):
            return "document" if fits else "tail"
        # Stretches of whole documents would be no more of them, and those of a stream's head no fairer.
        has_too_few = (
            selection.documents < _MIN_HASH_DOCUMENTS and is_whole_source and not self.whole_documents
        )
        return "document" if fits and not has_too_few else "stretches"

    def stretches(self, length: int, *, is_whole_source: bool) -> list[tuple[int, int]]:
        """(start, stop) of the last `val_fraction` of each period. Under `whole_documents`, in documents.

        The periods do not depend on the length, so a stream's head and a BPE sample agree with the whole
        source. They grow, so that a terabyte has under 200.
        """
        min_period = math.ceil(self._min_stretch / self.val_fraction)
        stretches = []
        start = 0
        while start < length:
            stop = start + max(min_period, start // _PERIOD_GROWTH)
            if stop > length and not is_whole_source:
                break
            stop = min(stop, length)
            size = round((stop - start) * self.val_fraction)
            if size:
                stretches.append((stop - size, stop))
            start = stop
        return stretches

    @property
    def _min_stretch(self) -> int:
        return 1 if self.whole_documents else _MIN_STRETCH

    def _has_room_for_stretches(self, selection: HashSelection) -> bool:
        if self.pipeline_version == FIRST_PIPELINE_VERSION:
            return False
        if selection.total_documents <= 1 and selection.total_size < _LONG_TEXT:
            return False
        length = selection.total_documents if self.whole_documents else selection.total_size
        return length * min(self.val_fraction, 1 - self.val_fraction) >= 2 * self._min_stretch


def effective_val_fraction(data: DataConfig) -> float:
    """Nothing is split off the training sources when there are validation sources."""
    return 0.0 if data.val else data.val_fraction


def stream_head_bytes(data: DataConfig) -> int:
    """A stream's validation data comes from its head: the first shards that cover this much text."""
    return max(_HEAD_BYTES_PER_WINDOW_TOKEN * data.shuffle_window, MIN_HEAD_BYTES)


def hash_selects_validation(document_hashes: NDArray[np.uint64], val_fraction: float) -> NDArray[np.bool_]:
    return document_hashes < np.uint64(int(val_fraction * 2**64))


def _is_near_requested_size(val_size: int, total_size: int, val_fraction: float) -> bool:
    """Within the tolerance, and leaving at least half of the training data that was asked for."""
    lowest = val_fraction / _SIZE_TOLERANCE
    highest = min(_SIZE_TOLERANCE * val_fraction, (1 + val_fraction) / 2)
    return lowest * total_size <= val_size <= highest * total_size


def split_source(
    hash_split: Split, rule: SplitRule, tokenizer: Tokenizer | None, *, is_whole_source: bool = True
) -> Split:
    """The hash split if it is a fair sample, else stretches or the tail."""
    if not rule.val_fraction:
        return hash_split
    # What the hashes selected goes first, so that the tail comes from the other documents.
    store = TokenStore([*hash_split.val.segments, *hash_split.train.segments])

    # Text is measured in bytes, so that all tokenizers get the same split, and BPE training can avoid it.
    text_tokenizer = tokenizer if store.text_bytes else None
    # Of token files, each file stands for a document, as they seldom record any.
    counts_documents = rule.whole_documents or store.segments[0].document_hashes is not None
    selection = HashSelection(
        size=_measure(hash_split.val, text_tokenizer),
        total_size=_measure(store, text_tokenizer),
        documents=hash_split.val.num_documents,
        total_documents=store.num_documents if counts_documents else len(store.segments),
    )
    method = rule.choose_method(selection, is_whole_source=is_whole_source)
    if method == "document":
        return hash_split
    if method == "tail":
        return _split_tail(store, rule, text_tokenizer)

    # Each side of the hash has its own stretches, so that no position depends on the size of the other.
    train_parts, val_parts = [], []
    for side in (hash_split.train, hash_split.val):
        stretches = _find_stretches(side, rule, text_tokenizer, is_whole_source)
        cuts = [0, *chain.from_iterable(stretches), side.num_tokens]
        parts = [side.slice(start, stop) for start, stop in pairwise(cuts)]
        train_parts += parts[::2]
        val_parts += parts[1::2]
    train = TokenStore(segment for part in train_parts for segment in part.segments)
    return Split(train, TokenStore.concatenate(val_parts), by_hash=False, stretches=len(val_parts))


def _measure(store: TokenStore, text_tokenizer: Tokenizer | None) -> int:
    return store.num_tokens if text_tokenizer is None else store.text_bytes or 0


def _find_stretches(
    store: TokenStore, rule: SplitRule, text_tokenizer: Tokenizer | None, is_whole_source: bool
) -> list[tuple[int, int]]:
    """In tokens."""
    length = store.num_documents if rule.whole_documents else _measure(store, text_tokenizer)
    stretches = rule.stretches(length, is_whole_source=is_whole_source)
    if rule.whole_documents:
        return [(store.document_end(start - 1), store.document_end(stop - 1)) for start, stop in stretches]
    if text_tokenizer is None:
        return stretches
    text = _TextPositions(store, text_tokenizer.byte_lengths())
    symbol = text_tokenizer.ids_per_symbol
    found = []
    for start_byte, stop_byte in stretches:  # the tokens that lie wholly inside
        start = round_up(text.count_tokens_within(start_byte - 1) + 1, symbol)
        stop = text.count_tokens_within(stop_byte) // symbol * symbol
        if start < stop:
            found.append((start, stop))
    return found


class _TextPositions:
    """From bytes of text to token positions. A segment is read once, and only if a position falls in it."""

    def __init__(self, store: TokenStore, byte_lengths: NDArray[np.float64]) -> None:
        self._store = store
        self._byte_lengths = byte_lengths
        self._byte_offsets = [0, *accumulate(segment.text_bytes or 0 for segment in store.segments)]
        self._token_offsets = [0, *accumulate(len(segment.token_ids) for segment in store.segments)]
        self._block_offsets: dict[int, list[float]] = {}
        """By segment: the bytes before each block of its tokens, and then the total."""

    def count_tokens_within(self, num_bytes: int) -> int:
        """The tokens that the first so many bytes hold whole."""
        if num_bytes >= self._byte_offsets[-1]:
            return self._store.num_tokens
        number = bisect_right(self._byte_offsets, max(0, num_bytes)) - 1
        if number not in self._block_offsets:
            blocks = range(0, len(self._store.segments[number].token_ids), _BYTE_COUNT_BLOCK)
            sizes = (float(self._read_lengths(number, start).sum()) for start in blocks)
            self._block_offsets[number] = [0.0, *accumulate(sizes)]
        block_offsets = self._block_offsets[number]

        # The scale is 1 unless the tokenizer changes the text, as a normaliser does.
        scale = block_offsets[-1] / (self._byte_offsets[number + 1] - self._byte_offsets[number])
        wanted_bytes = max(0, num_bytes - self._byte_offsets[number]) * scale
        block = bisect_right(block_offsets, wanted_bytes) - 1
        block = max(0, min(block, len(block_offsets) - 2))
        token_ends = block_offsets[block] + self._read_lengths(number, block * _BYTE_COUNT_BLOCK).cumsum()
        in_block = int(token_ends.searchsorted(wanted_bytes, "right"))
        return self._token_offsets[number] + block * _BYTE_COUNT_BLOCK + in_block

    def _read_lengths(self, number: int, start: int) -> NDArray[np.float64]:
        token_ids = self._store.segments[number].token_ids.read(start, start + _BYTE_COUNT_BLOCK)
        return self._byte_lengths.take(token_ids, mode="clip")


def _split_tail(store: TokenStore, rule: SplitRule, text_tokenizer: Tokenizer | None) -> Split:
    tail_size = int(_measure(store, text_tokenizer) * rule.val_fraction)
    if text_tokenizer is None:
        tail_start = store.num_tokens - tail_size
    else:
        tail_start = _find_tail_start(store, tail_size, text_tokenizer.byte_lengths())
        tail_start = round_up(tail_start, text_tokenizer.ids_per_symbol)
    if store.has_document_index:
        tail_start = _move_to_document_boundary(store, tail_start, rule.whole_documents)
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

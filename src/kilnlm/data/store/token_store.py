"""Token ids in many files, seen as one array with a document index, like Megatron's indexed data set."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kilnlm.data.store.file_arrays import FileArray
from kilnlm.runtime.errors import UserError

READ_BLOCK = 1 << 20
"""The values that a pass over a whole store reads at once. It bounds the memory of such a pass."""


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens in one file. A document may begin in one segment and end in a later one."""

    token_ids: FileArray
    document_ends: FileArray | None = None
    """The document index: for each document that ends here, the position after its last token.

    Positions count from the start of the file's tokens, so they include `first_token`."""
    document_hashes: FileArray | None = None
    """For each of those documents, a hash of its content."""
    loss_mask: FileArray | None = None
    """For each token, 0 if it is left out of the loss as a target."""
    text_bytes: int | None = None
    """The UTF-8 size of the text behind the tokens, where that is known."""
    max_document_length: int | None = None
    first_token: int = 0
    """Where the segment starts among the file's tokens: 0 unless it is a slice."""
    separator_id: int | None = None
    """The id between documents, which stands in for a missing document index."""
    separator_is_bos: bool = False
    """Whether the separator starts a document, as in llm.c, or else ends one."""
    has_conversations: bool = False
    """Then the loss mask marks the replies."""
    starts_source: bool = False
    """A document starts here, even if the previous source was cut in the middle of its last one."""

    @property
    def num_documents(self) -> int:
        return 0 if self.document_ends is None else len(self.document_ends)

    def slice(self, start: int, stop: int) -> Self:
        if start == 0 and stop == len(self.token_ids):
            return self
        # Empty documents at the very start end at position 0, and belong to the first slice.
        first_document = self._count_documents_ended_by(start) if start > 0 else 0
        stop_document = self._count_documents_ended_by(stop)
        return replace(
            self,
            token_ids=self.token_ids.slice(start, stop),
            document_ends=_slice_optional(self.document_ends, first_document, stop_document),
            document_hashes=_slice_optional(self.document_hashes, first_document, stop_document),
            loss_mask=_slice_optional(self.loss_mask, start, stop),
            text_bytes=None,
            first_token=self.first_token + start,
        )

    def document_boundaries(self, start: int, stop: int) -> NDArray[np.int64]:
        """The positions from `start` to `stop` at which one document ends and the next begins."""
        if self.document_ends is None:
            separators = np.flatnonzero(self.token_ids.read(start, stop) == self.separator_id)
            return separators + (start if self.separator_is_bos else start + 1)
        first_document = self._count_documents_ended_by(start)
        # Unless documents are empty, no more of them than tokens can end in the range.
        ends = self.document_ends.read(first_document, first_document + stop - start)
        ends = ends[: ends.searchsorted(self.first_token + stop, "right")]
        return ends.astype(np.int64) - self.first_token

    def _count_documents_ended_by(self, position: int) -> int:
        if self.document_ends is None:
            return 0
        fraction = position / max(1, len(self.token_ids))
        return self.document_ends.bisect_right(self.first_token + position, fraction)


def _slice_optional(array: FileArray | None, start: int, stop: int) -> FileArray | None:
    return None if array is None else array.slice(start, stop)


class TokenStore:
    """Segments end to end. Immutable, and cheap to build or slice: no token is read until it is asked for."""

    def __init__(self, segments: Iterable[Segment]) -> None:
        self.segments = [segment for segment in segments if len(segment.token_ids) or segment.num_documents]
        # Where each segment starts in the store, and then the total.
        self._token_offsets = [0, *accumulate(len(segment.token_ids) for segment in self.segments)]
        self._document_offsets = [0, *accumulate(segment.num_documents for segment in self.segments)]
        self.num_tokens = self._token_offsets[-1]
        self.num_documents = self._document_offsets[-1]
        self.has_document_index = all(segment.document_ends is not None for segment in self.segments)
        self.has_loss_mask = any(segment.loss_mask is not None for segment in self.segments)
        # Records with `labels` are cached, and so have hashes. The loss mask of a token file is for packed
        # data.
        self.has_labels = any(
            segment.loss_mask and segment.document_hashes and not segment.has_conversations
            for segment in self.segments
        )
        self.has_conversations = any(segment.has_conversations for segment in self.segments)

    @classmethod
    def concatenate(cls, sources: Iterable["TokenStore"]) -> "TokenStore":
        """Several sources as one store, with a document boundary between each two."""
        segments = []
        for source in sources:
            if source.segments:
                segments.append(replace(source.segments[0], starts_source=True))
                segments += source.segments[1:]
        return cls(segments)

    @property
    def text_bytes(self) -> int | None:
        return sum_if_known(segment.text_bytes for segment in self.segments)

    def slice(self, start: int, stop: int) -> "TokenStore":
        return TokenStore(segment.slice(low, high) for segment, low, high, _ in self._overlaps(start, stop))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """The token ids from `start` up to `stop`."""
        number = bisect_right(self._token_offsets, start) - 1
        if start < stop <= self._token_offsets[number + 1]:  # in one segment, as nearly every sequence is
            segment_offset = self._token_offsets[number]
            return self.segments[number].token_ids.read(start - segment_offset, stop - segment_offset)
        return _join(
            [segment.token_ids.read(low, high) for segment, low, high, _ in self._overlaps(start, stop)]
        )

    def read_loss_mask(self, start: int, stop: int) -> NDArray[Any]:
        """For the same tokens: 0 where one is left out of the loss."""
        masks = []
        for segment, low, high, _ in self._overlaps(start, stop):
            if segment.loss_mask is None:
                masks.append(np.ones(high - low, np.uint8))
            else:
                masks.append(segment.loss_mask.read(low, high))
        return _join(masks)

    def read_document_starts(self, start: int, stop: int) -> NDArray[np.int64]:
        """Which of the same tokens, other than the first, begin a document. Counted from `start`."""
        found = []
        for segment, low, high, segment_offset in self._overlaps(start, stop):
            found.append(segment.document_boundaries(low, high) + (segment_offset - start))
            if segment.starts_source and segment_offset > start:
                found.append(np.array([segment_offset - start]))
        starts = _join(found)
        return starts[(starts > 0) & (starts < stop - start)]

    def document_end(self, index: int) -> int:
        """The position after the document's last token. For index -1 it is 0, where document 0 starts."""
        if index < 0:
            return 0
        number = bisect_right(self._document_offsets, index) - 1
        segment = self.segments[number]
        assert segment.document_ends is not None
        end_in_file = segment.document_ends[index - self._document_offsets[number]]
        return self._token_offsets[number] + end_in_file - segment.first_token

    def max_document_length(self) -> int:
        """In tokens. For a slice of cached shards it is an upper bound."""
        recorded = [segment.max_document_length for segment in self.segments]
        if None in recorded:
            return max((int(lengths.max()) for lengths in self.iter_document_lengths()), default=0)
        return max((length for length in recorded if length is not None), default=0)

    def iter_token_ids(self) -> Iterator[NDArray[Any]]:
        for segment in self.segments:
            yield from iter_blocks(segment.token_ids)

    def iter_document_lengths(self) -> Iterator[NDArray[np.int64]]:
        previous_end = 0
        for segment, segment_offset in zip(self.segments, self._token_offsets, strict=False):
            if segment.document_ends is None:
                continue
            for ends_in_file in iter_blocks(segment.document_ends):
                ends = ends_in_file.astype(np.int64) + (segment_offset - segment.first_token)
                yield np.diff(ends, prepend=previous_end)
                previous_end = ends[-1]

    def iter_document_hashes(self) -> Iterator[NDArray[np.uint64]]:
        for segment in self.segments:
            if segment.document_hashes is not None:
                yield from iter_blocks(segment.document_hashes)

    def sample_windows(self, count: int, length: int) -> Iterator[tuple[int, NDArray[Any]]]:
        """(position, token ids) of evenly spaced windows from the first token to the last."""
        for start in evenly_spaced(max(0, self.num_tokens - length), count):
            yield start, self.read(start, min(start + length, self.num_tokens))

    def check_token_ids(self, start: int, token_ids: NDArray[Any], vocab_size: int) -> None:
        """Refuse ids, read at `start`, that the model has no embedding for."""
        invalid = np.flatnonzero((token_ids < 0) | (token_ids >= vocab_size))
        if len(invalid) == 0:
            return
        index = int(invalid[0])
        segment, position, _, _ = next(self._overlaps(start + index, start + index + 1))
        raise UserError(
            f"{segment.token_ids.path} holds the id {token_ids[index]} at token "
            f"{segment.first_token + position:,}, outside the vocabulary of {vocab_size:,}. Give the tokenizer "
            "that made the data with --tokenizer, or its vocabulary size with --model.vocab_size; for a raw "
            "token file, also check --data.token_dtype."
        )

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Segment, int, int, int]]:
        """Each segment that a range touches: (segment, start in it, stop in it, its offset in the store)."""
        number = bisect_right(self._token_offsets, start) - 1
        while start < stop:
            segment_offset = self._token_offsets[number]
            end = min(stop, self._token_offsets[number + 1])
            yield self.segments[number], start - segment_offset, end - segment_offset, segment_offset
            start = end
            number += 1


def _join(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    """Files may differ in their integer types. The usual case, one array, is not copied."""
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate([np.empty(0, np.int64), *arrays], dtype=np.int64)


def iter_blocks(array: FileArray) -> Iterator[NDArray[Any]]:
    """The whole array, READ_BLOCK values at a time."""
    for start in range(0, len(array), READ_BLOCK):
        yield array.read(start, start + READ_BLOCK)


def evenly_spaced(last: int, count: int) -> list[int]:
    """Up to `count` distinct integers from 0 to `last`, both included."""
    return sorted({last * index // (count - 1) for index in range(count)})


def sum_if_known(values: Iterable[int | None]) -> int | None:
    """The sum, or None if any value is."""
    total = 0
    for value in values:
        if value is None:
            return None
        total += value
    return total

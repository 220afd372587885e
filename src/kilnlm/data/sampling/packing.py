"""Cutting a token store into sequences, and reading them as a batch. Labels are shifted here alone.

A sequence of length T is read as T + 1 tokens: the first T are its inputs, and the last T its targets.

    packed   Documents are concatenated and cut every T tokens, as in GPT pretraining. Consecutive
             sequences share one token, so no target is lost or counted twice at a cut.
    rows     Each document is one sequence, truncated or padded.

Conversations are never split. Where the layout is packed and documents are masked, several share a sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch
from kilnlm.data.sampling.conversation_packing import PackedConversations, pack_conversations
from kilnlm.data.store.token_store import TokenStore
from kilnlm.runtime.arithmetic import ceil_div

Layout = Literal["packed", "rows"]
SequenceRef = tuple[TokenStore, int]
"""A store, and the index of one of its sequences."""
Window = tuple[TokenStore, int, int]
"""A store, and where at most `seq_len + 1` of its tokens start and stop."""

_LENGTH_SAMPLE_SIZE = 1000  # the mixing weights of stored runs depend on it


class PackingWaste(NamedTuple):
    truncated_documents: int
    unused_tokens: int


@dataclass(frozen=True)
class SequencePacker:
    layout: Layout
    seq_len: int
    vocab_size: int
    mask_documents: bool
    ids_per_symbol: int = 1
    learns_whole_conversations: bool = False

    def conversations(self, store: TokenStore) -> PackedConversations:
        return pack_conversations(
            store, self.seq_len + 1, share=self.layout == "packed" and self.mask_documents
        )

    @property
    def stride(self) -> int:
        """The tokens from one packed sequence to the next.

        That is `seq_len`, rounded down to whole symbols so that no sequence of bits starts inside a byte.
        """
        if self.seq_len < self.ids_per_symbol:
            return self.seq_len
        return self.seq_len - self.seq_len % self.ids_per_symbol

    def count_sequences(self, store: TokenStore, *, drop_last: bool = True) -> int:
        """Without `drop_last`, a last packed sequence that needs padding is counted too."""
        if store.has_conversations:
            return len(self.conversations(store))
        if self.layout == "rows":
            return store.num_documents
        num_targets = max(0, store.num_tokens - 1)
        return num_targets // self.stride if drop_last else ceil_div(num_targets, self.stride)

    def token_range(self, store: TokenStore, index: int) -> tuple[int, int]:
        """Where a sequence starts and stops in its store: at most `seq_len + 1` tokens."""
        if self.layout == "rows":
            start = store.document_end(index - 1)
            return start, min(store.document_end(index), start + self.seq_len + 1)
        stride = self.stride
        start = index * stride
        return start, min(store.num_tokens, start + stride + 1)

    def read_batch(self, sequences: Sequence[SequenceRef]) -> Batch:
        return self.read_windows([self._windows(store, index) for store, index in sequences])

    def _windows(self, store: TokenStore, index: int) -> list[Window]:
        if store.has_conversations:
            return [(store, start, stop) for start, stop in self.conversations(store).spans_of(index)]
        return [(store, *self.token_range(store, index))]

    def read_windows(self, rows: list[list[Window]]) -> Batch:
        """Each sequence is its windows, end to end."""
        shape = (len(rows), self.seq_len + 1)
        token_ids = np.zeros(shape, np.int64)
        loss_masked = np.zeros(shape, bool)
        starts_document = np.zeros(shape, bool)
        sizes = np.zeros(len(rows), np.int64)
        for row, windows in enumerate(rows):
            size = 0
            for store, start, stop in windows:
                place = row, slice(size, size + stop - start)
                token_ids[place] = store.read(start, stop)
                if store.has_loss_mask and not (store.has_conversations and self.learns_whole_conversations):
                    loss_masked[place] = store.read_loss_mask(start, stop) == 0
                if self.mask_documents and store.has_conversations:
                    starts_document[row, size] = size > 0
                elif self.mask_documents:
                    starts_document[row, store.read_document_starts(start, stop)] = True
                size += stop - start
            sizes[row] = size
        self._check_token_ids(token_ids, rows)

        # The label shift.
        inputs = token_ids[:, :-1].copy()
        targets = token_ids[:, 1:].copy()
        # Under document masking, a document's first token cannot be predicted from the document before it.
        np.copyto(targets, IGNORE_INDEX, where=(loss_masked | starts_document)[:, 1:])

        # Padding is masked by position, never by id: any id may also be a real token.
        lengths = np.maximum(0, sizes - 1)
        for short_row in np.flatnonzero(lengths < self.seq_len):
            inputs[short_row, lengths[short_row] :] = 0
            targets[short_row, lengths[short_row] :] = IGNORE_INDEX

        segment_ids = starts_document[:, :-1].cumsum(axis=1, dtype=np.int64) if self.mask_documents else None
        return Batch(inputs, targets, lengths, segment_ids)

    def _check_token_ids(self, token_ids: NDArray[np.int64], rows: list[list[Window]]) -> None:
        # Seen as unsigned, a negative id is huge, so one pass finds both faults.
        if len(rows) and token_ids.view(np.uint64).max() >= self.vocab_size:
            for store, start, stop in chain.from_iterable(rows):
                store.check_token_ids(start, store.read(start, stop), self.vocab_size)

    def mean_sequence_length(self, store: TokenStore) -> float:
        """The inputs of an average sequence, without padding. For the rows layout, from an even sample."""
        if store.has_conversations:
            packed = self.conversations(store)
            return max(1.0, packed.used_tokens / max(1, len(packed)) - 1)
        if self.layout == "packed":
            return self.stride
        num_sequences = self.count_sequences(store)
        sampled = range(0, num_sequences, max(1, num_sequences // _LENGTH_SAMPLE_SIZE))
        ranges = [self.token_range(store, index) for index in sampled]
        total_inputs = sum(stop - start - 1 for start, stop in ranges)
        return max(1.0, total_inputs / max(1, len(ranges)))

    def count_waste(self, store: TokenStore) -> PackingWaste:
        """What the store's training sequences leave out."""
        if store.has_conversations:
            packed = self.conversations(store)
            return PackingWaste(packed.cut + packed.left_out, packed.unused_tokens)
        if self.layout == "packed":
            num_sequences = self.count_sequences(store)
            used_tokens = num_sequences * self.stride + 1 if num_sequences else 0
            return PackingWaste(truncated_documents=0, unused_tokens=store.num_tokens - used_tokens)
        truncated_documents = unused_tokens = 0
        if store.max_document_length() > self.seq_len + 1:
            for lengths in store.iter_document_lengths():
                excess = np.maximum(0, lengths - (self.seq_len + 1))
                truncated_documents += int(np.count_nonzero(excess))
                unused_tokens += int(excess.sum())
        return PackingWaste(truncated_documents, unused_tokens)

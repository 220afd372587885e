"""Cutting a token store into sequences, and reading them as a batch. Labels are shifted here alone.

A sequence of length T is read as T + 1 tokens: the first T are its inputs, and the last T its targets.

    packed   Documents are concatenated and cut every T tokens, as in GPT pretraining. Consecutive
             sequences share one token, so no target is lost or counted twice at a cut.
    rows     Each document is one sequence, truncated or padded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch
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
        return self.read_windows([(store, *self.token_range(store, index)) for store, index in sequences])

    def read_windows(self, windows: list[Window]) -> Batch:
        shape = (len(windows), self.seq_len + 1)
        token_ids = np.zeros(shape, np.int64)
        loss_masked = np.zeros(shape, bool)
        starts_document = np.zeros(shape, bool)
        for row, (store, start, stop) in enumerate(windows):
            token_ids[row, : stop - start] = store.read(start, stop)
            if store.has_loss_mask:
                loss_masked[row, : stop - start] = store.read_loss_mask(start, stop) == 0
            if self.mask_documents:
                starts_document[row, store.read_document_starts(start, stop)] = True
        self._check_token_ids(token_ids, windows)

        # The label shift.
        inputs = token_ids[:, :-1].copy()
        targets = token_ids[:, 1:].copy()
        # Under document masking, a document's first token cannot be predicted from the document before it.
        np.copyto(targets, IGNORE_INDEX, where=(loss_masked | starts_document)[:, 1:])

        # Padding is masked by position, never by id: any id may also be a real token.
        lengths = np.array([max(0, stop - start - 1) for _, start, stop in windows], np.int64)
        for short_row in np.flatnonzero(lengths < self.seq_len):
            inputs[short_row, lengths[short_row] :] = 0
            targets[short_row, lengths[short_row] :] = IGNORE_INDEX

        segment_ids = starts_document[:, :-1].cumsum(axis=1, dtype=np.int64) if self.mask_documents else None
        return Batch(inputs, targets, lengths, segment_ids)

    def _check_token_ids(self, token_ids: NDArray[np.int64], windows: list[Window]) -> None:
        # Seen as unsigned, a negative id is huge, so one pass finds both faults.
        if len(windows) and token_ids.view(np.uint64).max() >= self.vocab_size:
            for (store, start, stop), row in zip(windows, token_ids, strict=True):
                store.check_token_ids(start, row[: stop - start], self.vocab_size)

    def mean_sequence_length(self, store: TokenStore) -> float:
        """The inputs of an average sequence, without padding. For the rows layout, from an even sample."""
        if self.layout == "packed":
            return self.stride
        num_sequences = self.count_sequences(store)
        sampled = range(0, num_sequences, max(1, num_sequences // _LENGTH_SAMPLE_SIZE))
        ranges = [self.token_range(store, index) for index in sampled]
        total_inputs = sum(stop - start - 1 for start, stop in ranges)
        return max(1.0, total_inputs / max(1, len(ranges)))

    def count_waste(self, store: TokenStore) -> PackingWaste:
        """What the store's training sequences leave out."""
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

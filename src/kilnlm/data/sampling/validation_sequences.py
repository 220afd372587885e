"""The validation set of one source: the same sequences, in the same order, at every evaluation."""

from functools import cached_property

from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch, split_range
from kilnlm.data.sampling.packing import SequencePacker
from kilnlm.data.store.token_store import READ_BLOCK, TokenStore
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer


class ValidationSequences:
    """All of a store's sequences or, with `max_tokens`, evenly spaced ones that hold about so many tokens."""

    def __init__(
        self, store: TokenStore, packer: SequencePacker, max_tokens: int | None, tokenizer: Tokenizer | None
    ) -> None:
        self._store = store
        self._packer = packer
        self._tokenizer = tokenizer
        self.has_conversations = store.has_conversations
        self._num_available = self._count_sequences()
        self._num_chosen = self._num_available
        if max_tokens is not None:
            num_fitting = int(max_tokens // self._targets_per_sequence())
            self._num_chosen = min(self._num_available, max(1, num_fitting))

    def __len__(self) -> int:
        return self._num_chosen

    def batch(self, indices: range) -> Batch:
        return self._read([index * self._num_available // self._num_chosen for index in indices])

    def _count_sequences(self) -> int:
        return self._packer.count_sequences(self._store, drop_last=False)

    def _targets_per_sequence(self) -> float:
        return self._packer.mean_sequence_length(self._store)

    def _read(self, indices: list[int]) -> Batch:
        return self._packer.read_batch([(self._store, index) for index in indices])

    def text_bytes(self) -> float | None:
        return self._text_bytes

    @cached_property
    def _text_bytes(self) -> float | None:
        if self._tokenizer is None:
            return None
        byte_lengths = self._tokenizer.byte_lengths()
        batch_size = max(1, READ_BLOCK // self._packer.seq_len)
        total = 0.0
        for indices in split_range(range(len(self)), batch_size):
            targets = self.batch(indices).targets
            # The model's vocabulary may be larger than the tokenizer's.
            scored = targets[(targets >= 0) & (targets < len(byte_lengths))]
            total += float(byte_lengths[scored].sum())
        return total


class SlidingWindows(ValidationSequences):
    """Packed sequences that start `stride` tokens apart. Each scores the targets that no earlier one has."""

    def __init__(
        self,
        store: TokenStore,
        packer: SequencePacker,
        max_tokens: int | None,
        tokenizer: Tokenizer | None,
        stride: int,
    ) -> None:
        if store.has_conversations:
            raise UserError(
                "--stride slides a window along plain text, and not along conversations. Leave it out."
            )
        if packer.layout != "packed":
            raise UserError(
                "--stride slides a window along packed text, but here each document is one sequence. "
                "Give --data.layout packed, or leave --stride out."
            )
        if stride > packer.stride:
            raise UserError(
                f"--stride is {stride:,}, but a window scores at most {packer.stride:,} tokens, so some would be "
                "left out. Lower it, or raise --seq-len."
            )
        if stride % packer.ids_per_symbol:
            raise UserError(
                f"--stride is {stride:,}, so windows would start inside a byte. "
                f"Give a multiple of {packer.ids_per_symbol}."
            )
        self._stride = stride
        self._overlap = packer.stride - stride
        super().__init__(store, packer, max_tokens, tokenizer)

    def _count_sequences(self) -> int:
        num_targets = self._store.num_tokens - 1
        return max(1, ceil_div(num_targets - self._overlap, self._stride)) if num_targets > 0 else 0

    def _targets_per_sequence(self) -> float:
        return self._stride

    def _read(self, indices: list[int]) -> Batch:
        store, length = self._store, self._packer.stride + 1
        starts = [index * self._stride for index in indices]
        batch = self._packer.read_windows(
            [[(store, start, min(start + length, store.num_tokens))] for start in starts]
        )
        batch.targets[[row for row, start in enumerate(starts) if start], : self._overlap] = IGNORE_INDEX
        return batch

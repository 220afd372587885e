"""The validation set of one source: the same sequences, in the same order, at every evaluation."""

from functools import cached_property

from kilnlm.data.sampling.batch import Batch, split_range
from kilnlm.data.sampling.packing import SequencePacker
from kilnlm.data.store.token_store import READ_BLOCK, TokenStore
from kilnlm.tokenizers import Tokenizer


class ValidationSequences:
    """All of a store's sequences or, with `max_tokens`, evenly spaced ones that hold about so many tokens."""

    def __init__(
        self, store: TokenStore, packer: SequencePacker, max_tokens: int | None, tokenizer: Tokenizer | None
    ) -> None:
        self._store = store
        self._packer = packer
        self._tokenizer = tokenizer
        self._num_available = packer.count_sequences(store, drop_last=False)
        self._num_chosen = self._num_available
        if max_tokens is not None:
            num_fitting = int(max_tokens // packer.mean_sequence_length(store))
            self._num_chosen = min(self._num_available, max(1, num_fitting))

    def __len__(self) -> int:
        return self._num_chosen

    def batch(self, indices: range) -> Batch:
        sequences = [(self._store, index * self._num_available // self._num_chosen) for index in indices]
        return self._packer.read_batch(sequences)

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

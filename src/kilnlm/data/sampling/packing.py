"""Cutting a store into rows. This is the one place where targets are shifted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch, split_range
from kilnlm.data.store.token_store import BLOCK, Store
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer

Layout = Literal["packed", "rows"]
Row = tuple[Store, int]


@dataclass(frozen=True)
class Cutter:
    layout: Layout
    seq_len: int
    vocab_size: int
    mask_documents: bool
    ids_per_symbol: int = 1

    @property
    def stride(self) -> int:
        """The targets of a packed row: whole symbols, so that no row starts in the middle of one."""
        return self.seq_len // self.ids_per_symbol * self.ids_per_symbol or self.seq_len

    def count(self, store: Store, *, partial: bool = False) -> int:
        """The rows in a store. `partial` includes a last packed row that has to be padded."""
        if self.layout == "rows":
            return store.documents
        return max(0, store.tokens - 1 + (self.stride - 1) * partial) // self.stride

    def bounds(self, store: Store, row: int) -> tuple[int, int]:
        if self.layout == "rows":
            start = store.document_end(row - 1)
            return start, min(store.document_end(row), start + self.seq_len + 1)
        return row * self.stride, min(store.tokens, (row + 1) * self.stride + 1)

    def batch(self, rows: Sequence[Row]) -> Batch:
        shape = (len(rows), self.seq_len + 1)
        ids, ignored, begins = np.zeros(shape, np.int64), np.zeros(shape, bool), np.zeros(shape, bool)
        bounds = [self.bounds(*row) for row in rows]
        for row, ((store, _), (start, stop)) in enumerate(zip(rows, bounds, strict=True)):
            for span, low, high, base in store.pieces(start, stop):
                shift = base - start
                ids[row, low + shift : high + shift] = span.ids.read(low, high)
                if span.counted is not None:
                    ignored[row, low + shift : high + shift] = span.counted.read(low, high) == 0
                if self.mask_documents:
                    places = span.boundaries(low, high) + shift
                    begins[row, places[(places > 0) & (places < stop - start)]] = True
                    begins[row, low + shift] |= span.opens_source and shift > 0
        if len(rows) and ids.view(np.uint64).max() >= self.vocab_size:
            for (store, _), (start, stop), row_ids in zip(rows, bounds, ids, strict=True):
                check_ids(store, start, row_ids[: stop - start], self.vocab_size)

        inputs, targets = ids[:, :-1].copy(), ids[:, 1:].copy()
        lengths = np.array([max(0, stop - start - 1) for start, stop in bounds], np.int64)
        np.copyto(targets, IGNORE_INDEX, where=(ignored | begins)[:, 1:])
        for short in np.flatnonzero(lengths < self.seq_len):
            inputs[short, lengths[short] :], targets[short, lengths[short] :] = 0, IGNORE_INDEX
        documents = begins[:, :-1].cumsum(axis=1, dtype=np.int64) if self.mask_documents else None
        return Batch(inputs, targets, lengths, documents)


def check_ids(store: Store, start: int, ids: NDArray[Any], vocab_size: int) -> None:
    """Refuse ids, read at `start`, that the model has no embedding for."""
    for at in np.flatnonzero((ids < 0) | (ids >= vocab_size))[:1].tolist():
        span, low, _, _ = next(store.pieces(start + at, start + at + 1))
        raise UserError(
            f"{span.ids.path} holds the id {ids[at]} at token {span.origin + low:,}, outside the "
            f"vocabulary of {vocab_size:,}. Give the tokenizer that made the data with --tokenizer, or its "
            "size with --model.vocab_size; for a raw token file, also check --data.token_dtype."
        )


class HeldOutRows:
    """A store in order, or rows spread evenly over it that hold about `max_tokens`."""

    def __init__(
        self, store: Store, cutter: Cutter, max_tokens: int | None, tokenizer: Tokenizer | None
    ) -> None:
        self._store, self._cutter, self._tokenizer = store, cutter, tokenizer
        self._all = self._chosen = cutter.count(store, partial=True)
        if max_tokens is not None and self._all:
            self._chosen = min(self._all, max(1, int(max_tokens // mean_row_tokens(store, cutter))))

    def __len__(self) -> int:
        return self._chosen

    def batch(self, rows: range) -> Batch:
        return self._cutter.batch([(self._store, row * self._all // self._chosen) for row in rows])

    def text_bytes(self) -> float | None:
        return self._text_bytes

    @cached_property
    def _text_bytes(self) -> float | None:
        if self._tokenizer is None:
            return None
        lengths, total = self._tokenizer.byte_lengths(), 0.0
        for rows in split_range(range(len(self)), max(1, BLOCK // self._cutter.seq_len)):
            targets = self.batch(rows).targets
            total += float(lengths[targets[(targets >= 0) & (targets < len(lengths))]].sum())
        return total


def mean_row_tokens(store: Store, cutter: Cutter) -> float:
    """The inputs in an average row, padding aside, from an even sample."""
    if cutter.layout == "packed":
        return cutter.stride
    rows = cutter.count(store)
    bounds = [cutter.bounds(store, row) for row in range(0, rows, max(1, rows // 1000))]
    return max(1.0, sum(stop - start - 1 for start, stop in bounds) / max(1, len(bounds)))

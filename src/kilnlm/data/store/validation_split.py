"""What is held out of a source: whole documents by their hash, or else its tail."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kilnlm.config.data import DataConfig
from kilnlm.data.store.token_store import BLOCK, Store
from kilnlm.tokenizers import Tokenizer


def held_fraction(data: DataConfig) -> float:
    return 0.0 if data.val else data.val_fraction


def stream_head_bytes(data: DataConfig) -> int:
    """A stream's held-out data comes from its first shards that cover this much text."""
    return max(4 * data.shuffle_window, 2_000_000)


def is_held(hashes: NDArray[np.uint64], fraction: float) -> NDArray[np.bool_]:
    return hashes < np.uint64(int(fraction * 2**64))


def is_fair(held: int, total: int, fraction: float) -> bool:
    """Whether the hashes picked about the share that was asked for, which takes many documents."""
    return fraction / 3 * total <= held <= min(3 * fraction, (1 + fraction) / 2) * total


def split(
    kept: Store, held: Store, fraction: float, tokenizer: Tokenizer | None, *, whole_documents: bool
) -> tuple[Store, Store, bool]:
    """The training store, the held-out store, and whether the choice by hash stood."""
    if not fraction:
        return kept, held, True
    both = Store([*held.spans, *kept.spans])
    # By text where there is text, so that all tokenizers hold out the same, and BPE training can avoid it.
    total = both.text_bytes if tokenizer else None
    if is_fair((held.text_bytes or 0) if total else held.tokens, total or both.tokens, fraction):
        return kept, held, True
    if total and tokenizer:
        cut = _start_of_tail(both, int(total * fraction), tokenizer.byte_lengths())
        cut += -cut % tokenizer.ids_per_symbol
    else:
        cut = both.tokens - int(both.tokens * fraction)
    if both.indexed:
        cut = _at_boundary(both, cut, whole_documents)
    if not 0 < cut < both.tokens - 1:
        cut = both.tokens
    return both.cut(0, cut), both.cut(cut, both.tokens), False


def _start_of_tail(store: Store, text_bytes: int, byte_lengths: NDArray[Any]) -> int:
    """The first position from which the ids stand for no more than `text_bytes`."""
    stop, left = store.tokens, float(text_bytes)
    for span in reversed(store.spans):
        if (span.text_bytes or 0) > left:
            break
        stop, left = stop - len(span.ids), left - (span.text_bytes or 0)
    while stop > 0:
        start = max(0, stop - min(BLOCK, int(left) + 1))
        sizes = np.cumsum(byte_lengths.take(store.read(start, stop)[::-1], mode="clip"))
        if sizes[-1] > left:
            return stop - int(np.searchsorted(sizes, left, "right"))
        stop, left = start, left - sizes[-1]
    return 0


def _at_boundary(store: Store, cut: int, whole_documents: bool) -> int:
    """The start of the next document, unless that would leave too little of the tail."""
    before = store.cut(0, max(0, cut - 1)).documents
    later = store.document_end(min(before, store.documents - 1))
    if cut <= later < store.tokens and (whole_documents or 3 * (store.tokens - later) >= store.tokens - cut):
        return later
    return store.document_end(before - 1) if whole_documents else cut

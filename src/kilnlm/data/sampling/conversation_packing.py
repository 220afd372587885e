"""Whole conversations in sequences, by best-fit decreasing (Ding et al., 2024, arXiv 2404.10830).

The result depends on the tokens and the sequence length alone. Stored runs depend on every rule here.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from kilnlm.data.store.token_store import TokenStore

Integers: TypeAlias = NDArray[np.int64]
_SCATTER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing


@dataclass(frozen=True)
class PackedConversations:
    spans: Integers
    """[conversations, 2]: the start and the stop of each in the store, sequence after sequence."""
    offsets: Integers
    """[sequences + 1]: where each sequence begins in `spans`."""
    cut: int
    """The conversations that lose their last turns."""
    left_out: int
    """Those whose first reply does not fit."""
    unused_tokens: int
    used_tokens: int

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def spans_of(self, sequence: int) -> list[list[int]]:
        return self.spans[self.offsets[sequence] : self.offsets[sequence + 1]].tolist()


_packed: WeakKeyDictionary[TokenStore, dict[tuple[int, bool], PackedConversations]] = WeakKeyDictionary()


def pack_conversations(store: TokenStore, capacity: int, *, share: bool) -> PackedConversations:
    """Into sequences of `capacity` tokens. Without `share`, each has its own."""
    known = _packed.setdefault(store, {})
    if (capacity, share) not in known:
        known[capacity, share] = _pack(store, capacity, share)
    return known[capacity, share]


def conversation_lengths(store: TokenStore) -> Integers:
    return np.concatenate([np.empty(0, np.int64), *store.iter_document_lengths()])


def _pack(store: TokenStore, capacity: int, share: bool) -> PackedConversations:
    lengths = conversation_lengths(store)
    starts = lengths.cumsum() - lengths
    cut = 0
    for index in np.flatnonzero(lengths > capacity):
        in_reply = store.read_loss_mask(int(starts[index]), int(starts[index] + lengths[index]))
        reply_ends = np.flatnonzero(np.diff(in_reply.astype(np.int8), append=0) < 0) + 1
        lengths[index] = reply_ends[reply_ends <= capacity].max(initial=0)
        cut += bool(0 < lengths[index] < reply_ends.max(initial=0))
    kept = np.flatnonzero(lengths)
    sequences = assign_sequences(lengths[kept], capacity) if share else np.arange(len(kept))
    order = kept[sequences.argsort(kind="stable")]
    return PackedConversations(
        spans=np.stack([starts[order], starts[order] + lengths[order]], axis=1),
        offsets=np.concatenate([[0], np.bincount(sequences).cumsum()]),
        cut=cut,
        left_out=len(lengths) - len(kept),
        unused_tokens=store.num_tokens - int(lengths.sum()),
        used_tokens=int(lengths.sum()),
    )


def assign_sequences(lengths: Integers, capacity: int) -> Integers:
    """The longest first, each into the fullest sequence that has room for it."""
    # Equal lengths are scattered, or a file that is sorted by topic would give sequences of one topic.
    order = np.lexsort((np.arange(len(lengths), dtype=np.uint64) * _SCATTER, -lengths))
    sequences = np.zeros(len(lengths), np.int64)
    with_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # the keys that have a sequence, in order
    count = 0
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect_left(rooms, length)
        if place == len(rooms):
            sequence, room = count, capacity
            count += 1
        else:
            room = rooms[place]
            sequence = with_room[room].pop()
            if not with_room[room]:
                del rooms[place]
        sequences[index] = sequence
        if not with_room[room - length]:
            insort(rooms, room - length)
        with_room[room - length].append(sequence)
    return sequences

"""Which sequence each position of a run gets.

A position in the run is interleaved to a source and a position in that source, which the source's shuffle
turns into the index of a sequence. The packer then reads it.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

from kilnlm.data.sampling.batch import Batch
from kilnlm.data.sampling.order import FeistelPermutation, WeightedInterleave
from kilnlm.data.sampling.packing import SequencePacker, SequenceRef
from kilnlm.data.store.token_store import TokenStore, sum_if_known
from kilnlm.data.tokenize.streaming import TokenStream

# Consecutive positions share a permutation, whose round keys are then made once.
_get_permutation = lru_cache(maxsize=256)(FeistelPermutation)


class Shuffle(Protocol):
    """The sequences of one source in training order, epoch after epoch."""

    @property
    def num_sequences(self) -> int | None:
        """Per epoch. None for a stream."""

    def sequence_at(self, position: int) -> SequenceRef: ...

    def epochs_at(self, position: int) -> float: ...


class EpochShuffle:
    """A full shuffle: every sequence once per epoch, in a new order each epoch."""

    def __init__(self, store: TokenStore, packer: SequencePacker, seed_key: str) -> None:
        self._store = store
        self._seed_key = seed_key
        self.num_sequences = packer.count_sequences(store)

    def sequence_at(self, position: int) -> SequenceRef:
        epoch, index = divmod(position, self.num_sequences)
        permutation = _get_permutation(self.num_sequences, self._seed_key, epoch)
        return self._store, permutation(index)

    def epochs_at(self, position: int) -> float:
        return position / self.num_sequences


class WindowShuffle:
    """For a stream, whose length is unknown until it ends.

    The first epoch takes fixed windows of sequences in source order, and permutes each one once all of it is
    tokenized. Unlike a shuffle buffer, that has no state to save, and does not depend on how fast the stream
    is read. Later epochs are full shuffles.
    """

    num_sequences = None

    def __init__(
        self, stream: TokenStream, packer: SequencePacker, seed_key: str, window_tokens: int
    ) -> None:
        self._stream = stream
        self._packer = packer
        self._seed_key = seed_key
        self._window_sequences = max(1, window_tokens // packer.seq_len)
        self._last_request = (0, TokenStore([]))
        """The count last waited for, and the store that came: one tuple, so threads see a matching pair."""

    def sequence_at(self, position: int) -> SequenceRef:
        window_start = position - position % self._window_sequences
        store = self._wait_for_sequences(window_start + self._window_sequences)
        num_available = self._packer.count_sequences(store)
        if position >= num_available:  # the stream has ended, and this is a later epoch
            return EpochShuffle(store, self._packer, self._seed_key).sequence_at(position)
        window_size = min(self._window_sequences, num_available - window_start)
        permutation = _get_permutation(window_size, self._seed_key, "window", window_start)
        return store, window_start + permutation(position - window_start)

    def epochs_at(self, position: int) -> float:
        store = self._wait_for_sequences(position + 1)
        num_available = self._packer.count_sequences(store)
        if position >= num_available:
            return position / num_available
        first_token, _ = self._packer.token_range(store, position)
        return self._stream.source_fraction_at(first_token)

    def _wait_for_sequences(self, count: int) -> TokenStore:
        """A store with at least so many sequences, or else the whole source."""
        last_count, store = self._last_request
        if count > last_count:
            store = self._stream.wait_until(lambda store: self._packer.count_sequences(store) >= count)
            if self._packer.count_sequences(store) >= count:
                _, stop_token = self._packer.token_range(store, count - 1)
                self._stream.read_ahead_of(stop_token)
            self._last_request = (count, store)
        return store


@dataclass(frozen=True)
class MixtureComponent:
    shuffle: Shuffle
    source_names: list[str]
    """Several where sources without weights are shuffled as one."""
    weight: float
    """Its part of the sequences, relative to the other components."""
    num_tokens: float
    """An estimate for a stream."""
    defines_epoch: bool = False
    """If any component has this, an epoch is one pass over those that do."""


class MixtureSampler:
    """The `Sampler` of a run. Each component has its own order and epochs, and repeats when it runs out."""

    def __init__(self, components: list[MixtureComponent], packer: SequencePacker) -> None:
        self._components = components
        self._packer = packer
        self._interleave = WeightedInterleave([component.weight for component in components])
        self.sequences_per_epoch = sum_if_known(component.shuffle.num_sequences for component in components)
        if defining := [component for component in components if component.defines_epoch]:
            share = sum(one.weight for one in defining) / sum(one.weight for one in components)
            self.sequences_per_epoch = round(sum(one.shuffle.num_sequences or 0 for one in defining) / share)

    def batch(self, positions: range) -> Batch:
        sequences = []
        for position in positions:
            component, position_in_component = self._interleave(position)
            sequences.append(self._components[component].shuffle.sequence_at(position_in_component))
        return self._packer.read_batch(sequences)

    def epochs_at(self, position: int) -> float:
        if self.sequences_per_epoch is not None:
            return position / self.sequences_per_epoch
        # With a stream among them: the components' epochs, averaged by their sizes.
        total_tokens = sum(component.num_tokens for component in self._components)
        return sum(
            component.num_tokens / total_tokens * epochs
            for component, epochs in self._component_epochs(position)
        )

    def source_epochs_at(self, position: int) -> dict[str, float]:
        return {
            name: epochs
            for component, epochs in self._component_epochs(position)
            for name in component.source_names
        }

    def _component_epochs(self, position: int) -> list[tuple[MixtureComponent, float]]:
        counts = self._interleave.counts_before(position)
        return [
            (component, component.shuffle.epochs_at(count))
            for component, count in zip(self._components, counts, strict=True)
        ]

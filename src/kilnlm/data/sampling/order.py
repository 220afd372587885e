"""Orders that can be computed at any position, with no table. Stored runs depend on every bit of them."""

import math
from collections.abc import Sequence

from xxhash import xxh64_intdigest

_ROUNDS = 6
_WEIGHT_SCALE = 720_720  # divisible by 1 to 16, so that the usual ratios are exact


class Permutation:
    """A keyed shuffle of range(size): a Feistel network on the smallest grid that holds it."""

    def __init__(self, size: int, *key: object) -> None:
        self._size = size
        self._side = math.isqrt(max(size, 16) - 1) + 1
        self._keys = [f"{round_} {' '.join(map(str, key))}".encode() for round_ in range(_ROUNDS)]

    def __call__(self, index: int) -> int:
        side = self._side
        while True:  # a cell of the grid that is past the end is shuffled again
            left, right = divmod(index, side)
            for key in self._keys:
                left, right = right, (left + xxh64_intdigest(key, right)) % side
            index = left * side + right
            if index < self._size:
                return index


class Interleave:
    """Deals positions to sources so that every stretch holds their shares, give or take a row a source."""

    def __init__(self, weights: Sequence[float]) -> None:
        whole = [max(1, round(weight / sum(weights) * _WEIGHT_SCALE)) for weight in weights]
        # Each source takes its share of the positions that the sources before it left.
        self._shares = [(weight, sum(whole[index:])) for index, weight in enumerate(whole)]

    def __call__(self, position: int) -> tuple[int, int]:
        """The source of this position, and how many positions that source had before."""
        for source, (weight, total) in enumerate(self._shares):
            taken = position * weight // total
            if (position + 1) * weight // total > taken:
                return source, taken
            position -= taken
        raise AssertionError("the last source takes all that is left")

    def counts(self, position: int) -> list[int]:
        """How many of the positions before this one each source has."""
        counts = []
        for weight, total in self._shares:
            counts.append(position * weight // total)
            position -= counts[-1]
        return counts

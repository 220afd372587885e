"""Shuffling and mixing with random access: any position is computed in constant time, with no table or state.

Megatron stores its shuffle and blending indices in files that grow with the data. These orders need no such
files, and a resume needs no replay. Stored runs depend on every bit of them.
"""

import math
from collections.abc import Sequence

from xxhash import xxh64_intdigest

# Four rounds make a strong pseudorandom permutation of a large domain (Luby and Rackoff, 1988). Small ones
# need more.
_FEISTEL_ROUNDS = 6
_MIN_GRID_CELLS = 16
_WEIGHT_SCALE = 720_720  # the least common multiple of 1 to 16, so that the usual ratios are exact


class FeistelPermutation:
    """A pseudorandom permutation of range(size), chosen by `key`.

    An index is taken as a cell (left, right) of the smallest square grid that holds `size` cells. Each round
    adds a hash of one coordinate to the other and swaps the two. That can be undone whatever the hash, so the
    rounds permute the grid. A result past `size` is permuted again until it falls within range: cycle walking
    (Black and Rogaway, 2002, "Ciphers with Arbitrary Finite Domains"). The grid is hardly larger than `size`,
    so that is rare.
    """

    def __init__(self, size: int, *key: object) -> None:
        self._size = size
        self._grid_side = math.isqrt(max(size, _MIN_GRID_CELLS) - 1) + 1  # the square root, rounded up
        key_text = " ".join(map(str, key))
        self._round_keys = [f"{number} {key_text}".encode() for number in range(_FEISTEL_ROUNDS)]

    def __call__(self, index: int) -> int:
        side = self._grid_side
        while True:
            left, right = divmod(index, side)
            for round_key in self._round_keys:
                # The round function is XXH64 of the round's key, seeded with `right`.
                left, right = right, (left + xxh64_intdigest(round_key, right)) % side
            index = left * side + right
            if index < self._size:
                return index


class WeightedInterleave:
    """Assigns positions to sources in proportion to their weights, without sampling noise.

    Of the first n positions, the first source takes floor(n * weight / total), evenly spaced as in
    Bresenham's line algorithm. The second source takes its part of the positions that are left in the same
    way, and so on. So every run of consecutive positions holds the mixture, give or take one position for
    each source.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        # Integers keep the arithmetic exact at any position.
        scaled = [max(1, round(weight / sum(weights) * _WEIGHT_SCALE)) for weight in weights]
        self._ratios = [(weight, sum(scaled[source:])) for source, weight in enumerate(scaled)]
        """For each source: its weight, and the total of its own and all later ones."""

    def __call__(self, position: int) -> tuple[int, int]:
        """The source of this position, and how many earlier positions that source has."""
        for source, (weight, remaining_weight) in enumerate(self._ratios):
            taken_before = position * weight // remaining_weight
            taken_after = (position + 1) * weight // remaining_weight
            if taken_after > taken_before:
                return source, taken_before
            position -= taken_before
        raise AssertionError("the last source takes all that is left")

    def counts_before(self, position: int) -> list[int]:
        """How many of the positions before this one each source has."""
        counts = []
        for weight, remaining_weight in self._ratios:
            taken = position * weight // remaining_weight
            counts.append(taken)
            position -= taken
        return counts

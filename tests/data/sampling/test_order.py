from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kilnlm.data.sampling.order import FeistelPermutation, WeightedInterleave


@given(st.integers(1, 600), st.integers(0, 2**64))
def test_a_permutation_visits_each_index_once(size, key):
    assert sorted(map(FeistelPermutation(size, key), range(size))) == list(range(size))


def test_permutations_are_uniform_and_never_change():
    firsts = Counter(FeistelPermutation(10, key)(0) for key in range(3000))
    assert min(firsts[index] for index in range(10)) > 240
    order = np.array(list(map(FeistelPermutation(5000, 0), range(5000))))
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.05
    assert [FeistelPermutation(10**12, "0 0", 0)(index) for index in (0, 10**12 - 1)] == [
        881890799267,
        723561073119,
    ]


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5), st.sampled_from([0, 999, 10**15]))
def test_an_interleave_is_seekable_and_true_in_every_stretch(weights, start):
    interleave = WeightedInterleave(weights)
    before = interleave.counts_before(start)
    counts = list(before)
    for position in range(start, start + 200):
        source, index = interleave(position)
        assert index == counts[source]
        counts[source] += 1
    assert counts == interleave.counts_before(start + 200)
    shares = 200 * np.array(weights) / sum(weights)
    assert np.abs(np.subtract(counts, before) - shares).max() <= len(weights)

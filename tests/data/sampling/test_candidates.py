import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kilnlm.data.sampling.batch import Batch
from kilnlm.data.sampling.candidates import CandidateSampler, candidate_count, inclusion_probabilities


def batch_of(ids, lengths=None):
    ids = np.array(ids)
    lengths = np.full(len(ids), ids.shape[1] - 1) if lengths is None else np.array(lengths)
    is_text = np.arange(ids.shape[1] - 1) < lengths[:, None]
    return Batch(np.where(is_text, ids[:, :-1], 0), np.where(is_text, ids[:, 1:], -100), lengths)


@given(st.lists(st.floats(0.3, 1e6), min_size=2, max_size=40), st.data())
def test_probabilities_add_up_to_the_samples_and_follow_the_weights(weights, data):
    weights = np.sort(weights)[::-1]
    samples = data.draw(st.integers(1, len(weights) - 1))
    probabilities = inclusion_probabilities(weights, samples)
    assert probabilities.sum() == pytest.approx(samples) and probabilities.max() <= 1
    ratios = (probabilities / weights)[probabilities < 1]
    assert ratios == pytest.approx(ratios[0])


@given(st.integers(0, 2**32), st.integers(1, 199), st.integers(0, 2**40))
def test_a_sequence_keeps_its_own_tokens_once_and_uncorrected(seed, samples, position):
    random = np.random.default_rng(seed)
    ids, lengths = random.integers(200, size=(3, 16)), [15, 4, 0]
    sampler = CandidateSampler(random.zipf(1.5, 200), samples, 15, seed)
    candidates = sampler.attach(batch_of(ids, lengths), position + np.arange(3)).candidates
    assert candidates.ids.shape == (3, candidate_count(samples, 15))
    for row, length in enumerate(lengths):
        is_used = np.isfinite(candidates.corrections[row])
        used = candidates.ids[row, is_used]
        own = set(ids[row, : length + 1]) if length else set()
        assert (np.diff(candidates.ids[row]) >= 0).all() and (np.diff(used) > 0).all()
        assert own <= set(used) and samples <= len(used) <= samples + len(own)
        assert not candidates.corrections[row, is_used][np.isin(used, list(own))].any()
    trimmed = candidates.trimmed()
    assert np.isfinite(trimmed.corrections).sum() == np.isfinite(candidates.corrections).sum()


def test_there_is_room_for_every_target_whatever_the_inputs():
    inputs, targets = np.arange(30).reshape(2, 1, 15) + 900
    sampler = CandidateSampler(np.arange(1000)[::-1], 16, 15, seed=0)
    candidates = sampler.attach(Batch(inputs, targets, np.array([15])), np.array([0])).candidates
    assert set(targets[0]) <= set(candidates.ids[0])


def test_over_many_positions_every_id_counts_once_in_the_denominator():
    counts = (1000 / np.arange(1, 301) ** 1.3).astype(int)[::-1]
    sampler = CandidateSampler(counts, 40, 3, seed=0)
    ids, corrections = sampler.attach(batch_of([[0, 5, 299, 5]] * 5000), np.arange(5000)).candidates
    weights = np.bincount(ids.ravel(), np.exp(corrections).ravel()) / 5000
    assert weights == pytest.approx(np.ones(300), abs=0.03)
    drawn = np.bincount(ids[np.isfinite(corrections)]) / 5000
    assert drawn[298] == 1 and drawn[1] < 0.05


def test_a_draw_depends_on_the_seed_and_the_position_and_not_on_the_rest_of_the_batch():
    def drawn(seed, rows, positions):
        sampler = CandidateSampler(np.ones(500, int), 20, 3, seed)
        return sampler.attach(batch_of(rows), np.array(positions)).candidates.ids[-1].tolist()

    alone = drawn(0, [[1, 2, 3, 4]], [7])
    assert alone == drawn(0, [[9, 8, 7, 6], [1, 2, 3, 4]], [6, 7])
    assert drawn(0, [[1, 2, 3, 4]], [8]) != alone != drawn(1, [[1, 2, 3, 4]], [7])

"""The ids that a sampled softmax scores for each sequence (after Jean et al., 2015, arXiv 1412.2007).

A sequence keeps its own tokens, which a model rightly finds likely, and draws a number of others by their frequency.
An id that is drawn with probability p gets -ln p added to its logit, so the softmax's denominator is unbiased.

The draw depends on the seed and the sequence's position alone, so ranks and micro batches never change it, and its
cost does not grow with the batch.
"""

import zlib
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kilnlm.data.sampling.batch import CANDIDATE_MULTIPLE, Batch, Candidates
from kilnlm.runtime.arithmetic import round_up

_FREQUENCY_POWER = 0.75  # as in word2vec's negative sampling
_UNSEEN_COUNT = 0.3
_GOLDEN_FRACTION = 0x9E3779B9  # of 2^32. Its multiples are evenly spread, so a batch's draws differ the most.


def candidate_count(samples: int, seq_len: int) -> int:
    """Room for the drawn ids, and for a sequence in which no token repeats."""
    return round_up(samples + seq_len + 1, CANDIDATE_MULTIPLE)


def scored_ids(vocab_size: int, seq_len: int, samples: int) -> int:
    """The logits of a token in training. About a quarter of a sequence's tokens are distinct and not drawn."""
    return min(vocab_size, samples + seq_len // 4) if samples else vocab_size


def inclusion_probabilities(weights: NDArray[np.float64], samples: int) -> NDArray[np.float64]:
    """In proportion to `weights`, which descend, but at most 1. They add up to `samples`."""
    remaining_weight = np.cumsum(weights[::-1])[::-1][:samples]
    scales = (samples - np.arange(samples)) / remaining_weight  # if all the ids before this one were certain
    first_uncertain = np.argmax(weights[:samples] * scales <= 1)
    return np.minimum(1, weights * scales[first_uncertain])


class CandidateSampler:
    def __init__(self, token_counts: NDArray[np.int64], samples: int, seq_len: int, seed: int) -> None:
        self._vocab_size = len(token_counts)
        self._samples = samples
        self._width = candidate_count(samples, seq_len)
        self._offset = zlib.crc32(f"{seed} candidates".encode())
        self._by_frequency = np.argsort(-token_counts, kind="stable")
        weights = (token_counts[self._by_frequency] + _UNSEEN_COUNT) ** _FREQUENCY_POWER
        probabilities = inclusion_probabilities(weights, samples)
        self._boundaries = np.cumsum(probabilities)[:-1]
        self._corrections = np.empty(self._vocab_size, np.float32)
        self._corrections[self._by_frequency] = -np.log(probabilities)

    def attach(self, batch: Batch, positions: NDArray[np.int64]) -> Batch:
        """`positions` has one for each sequence."""
        following = np.where(batch.targets >= 0, batch.targets, np.roll(batch.inputs, -1, axis=1))
        tokens = np.concatenate([batch.inputs[:, :1], following], axis=1)
        is_text = np.arange(-1, following.shape[1]).clip(0) < batch.lengths[:, None]

        # The key of an own token is 2 id, and that of a drawn one 2 id + 1. Of two alike, the own one is kept.
        unused = 2 * self._vocab_size
        keys = np.full((len(positions), self._width), unused)
        keys[:, : self._samples] = 2 * self._draw(positions) + 1
        keys[:, -tokens.shape[1] :] = np.where(is_text, 2 * tokens, unused)
        keys.sort()
        keys[:, 1:][np.diff(keys >> 1) == 0] = unused
        keys.sort()

        ids = np.minimum(keys >> 1, self._vocab_size - 1)
        corrections = self._corrections[ids] * (keys & 1).astype(np.float32)
        corrections[keys == unused] = -np.inf
        return replace(batch, candidates=Candidates(ids, corrections))

    def _draw(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Systematic sampling (Madow, 1949): evenly spaced points on the probabilities, laid end to end."""
        starts = (positions.astype(np.uint32) * np.uint32(_GOLDEN_FRACTION) + np.uint32(self._offset)) / 2**32
        points = starts[:, None] + np.arange(self._samples)
        return self._by_frequency[np.searchsorted(self._boundaries, points, side="right")]

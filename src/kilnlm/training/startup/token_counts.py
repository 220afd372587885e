"""Counts over the first tokens of a run, which are a pure function of its data and its seed."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kilnlm.config.resolved import ResolvedConfig
from kilnlm.data.sampling.batch import Batch, Sampler, split_range
from kilnlm.data.sampling.candidates import CandidateSampler
from kilnlm.runtime.arithmetic import ceil_div

_SEQUENCES_PER_READ = 256
UNIGRAM_TOKENS = 250_000  # rough counts will do, as the estimate is corrected for whatever they give


def first_batches(config: ResolvedConfig, sampler: Sampler, tokens: int) -> Iterator[Batch]:
    """At most an epoch, or of a stream its first shuffle window."""
    seq_len = config.train.seq_len
    available = sampler.sequences_per_epoch or max(1, config.data.shuffle_window // seq_len)
    positions = range(min(available, ceil_div(tokens, seq_len)))
    return map(sampler.batch, split_range(positions, _SEQUENCES_PER_READ))


def count_bigrams(batches: Iterator[Batch], vocab_size: int) -> tuple[NDArray[np.int64], ...]:
    """The left id, the right id and the count of each distinct bigram."""
    codes = [(batch.inputs * vocab_size + batch.targets)[batch.targets >= 0] for batch in batches]
    distinct, counts = np.unique(np.concatenate(codes), return_counts=True)
    return distinct // vocab_size, distinct % vocab_size, counts


def candidate_sampler(config: ResolvedConfig, vocab_size: int, sampler: Sampler) -> CandidateSampler | None:
    """None for the full softmax."""
    train = config.train
    if not train.sampled_softmax:
        return None
    counts = np.zeros(vocab_size, np.int64)
    for batch in first_batches(config, sampler, UNIGRAM_TOKENS):
        counts += np.bincount(batch.targets[batch.targets >= 0], minlength=vocab_size)
    return CandidateSampler(counts, train.sampled_softmax, train.seq_len, config.seed)

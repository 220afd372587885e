"""Initialising the embedding from bigram counts, so that tokens with like neighbours start close together.

A factorised PMI matrix gives much the same word vectors as word2vec does (Levy and Goldberg, 2014, "Neural word
embedding as implicit matrix factorization"). A short run would spend a tenth of its tokens on learning them. This
takes a fraction of a second.
"""

import math
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm.data.sampling.batch import Sampler, split_range
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.training.engine import Engine

_SEQUENCES_PER_READ = 256
# Tuned on short runs.
_VECTOR_NORM = 2.2
_RANDOM_INIT_KEPT = 0.3  # keeps rare tokens apart
_CONTEXT_WEIGHT_POWER = 0.25  # frequent neighbours are better evidence
_SELF_LOGIT_FRACTION = 0.7


def init_embedding_from_bigrams(engine: Engine, sampler: Sampler) -> None:
    """For Llama and Qwen3. Rank 0 computes, on one thread, so that every layout starts from the same values."""
    config, weights = engine.config, engine.tensors["weights"]
    embedding = weights["model.embed_tokens.weight"]
    vocab_size, width = embedding.shape
    # At most an epoch, or of a stream its first shuffle window.
    available = sampler.sequences_per_epoch or max(1, config.data.shuffle_window // config.train.seq_len)
    positions = range(min(available, ceil_div(config.train.counted_tokens, config.train.seq_len)))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        vectors = engine.world.on_rank_zero(
            lambda: _word_vectors(sampler, positions, vocab_size, width, config.seed)
        )
    finally:
        torch.set_num_threads(threads)

    rows, shard = engine.layout.local_shard(embedding)
    if rows is not None:
        vectors = vectors[rows.start : rows.stop]
    shard.mul_(_RANDOM_INIT_KEPT).add_(vectors.to(shard.device), alpha=_VECTOR_NORM)
    if "lm_head.weight" not in weights:
        # Under a tied head, a token's own logit starts at about norm weight x vector norm x sqrt(width). Holding
        # that below ln(vocab_size) keeps the model from starting out sure that each token repeats.
        _, norm_weight = engine.layout.local_shard(weights["model.norm.weight"])
        norm_weight.fill_(_SELF_LOGIT_FRACTION * math.log(vocab_size) / (_VECTOR_NORM * math.sqrt(width)))


def _count_bigrams(sampler: Sampler, positions: range, vocab_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The left id, the right id and the count of each distinct bigram."""
    codes = []
    for chunk in split_range(positions, _SEQUENCES_PER_READ):
        batch = sampler.batch(chunk)
        codes.append((batch.inputs * vocab_size + batch.targets)[batch.targets >= 0])
    distinct, counts = map(torch.from_numpy, np.unique(np.concatenate(codes), return_counts=True))
    return distinct // vocab_size, distinct % vocab_size, counts.float()


def _word_vectors(sampler: Sampler, positions: range, vocab_size: int, width: int, seed: int) -> Tensor:
    """[vocab_size, width], with unit rows. A token that never occurs gets zeros."""
    left, right, counts = _count_bigrams(sampler, positions, vocab_size)
    totals = torch.ones(vocab_size).index_add_(0, left, counts)  # add-one smoothing
    # log(1 + p(a, b) / p(a) p(b)): a PMI that is zero for bigrams never seen, and so sparse.
    pmi = (counts * totals.sum() / totals[left] / totals[right]).log1p()

    # A token's row holds its right neighbours, and then its left ones.
    indices = torch.stack([torch.cat([left, right]), torch.cat([right, left + vocab_size])])
    values = torch.cat(
        [pmi * totals[right] ** _CONTEXT_WEIGHT_POWER, pmi * totals[left] ** _CONTEXT_WEIGHT_POWER]
    )
    with warnings.catch_warnings(action="ignore"):  # torch calls its sparse layouts beta
        coo = torch.sparse_coo_tensor(indices, values, (vocab_size, 2 * vocab_size))
        matrix, transposed = coo.to_sparse_csr(), coo.T.to_sparse_csr()

    # Randomised SVD with one power iteration (Halko et al., 2009, arXiv 0909.4061).
    generator = torch.Generator().manual_seed(seed % 2**63)
    basis = _centered_basis(matrix @ torch.randn(2 * vocab_size, width, generator=generator))
    basis = _centered_basis(matrix @ (transposed @ basis))
    projected = (transposed @ basis).double()
    eigenvalues, eigenvectors = torch.linalg.eigh(projected.T @ projected)
    # Scale by the root of the singular values. The symmetric form does not depend on the eigenvectors' signs.
    vectors = basis @ (eigenvectors * eigenvalues.clamp(min=0) ** 0.25 @ eigenvectors.T).float()

    # A random rotation spreads the vectors over all the channels, also where the vocabulary is below the width.
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q[: vectors.shape[1]]
    occurs = totals > 1
    return F.normalize(vectors @ rotation, dim=1) * occurs[:, None]


def _centered_basis(vectors: Tensor) -> Tensor:
    return torch.linalg.qr(vectors - vectors.mean(0)).Q

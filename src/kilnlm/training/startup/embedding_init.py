"""Initialising the embedding from bigram counts, so that tokens with like neighbours start close together.

A factorised PMI matrix gives much the same word vectors as word2vec does (Levy and Goldberg, 2014, "Neural word
embedding as implicit matrix factorization"). A short run would spend a tenth of its tokens on learning them. This
takes a fraction of a second.
"""

import math
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm.data.sampling.batch import Sampler
from kilnlm.models.llama import Llama
from kilnlm.training.engine import Engine
from kilnlm.training.startup.induction_init import RESERVED_CHANNELS, Change, write_induction_head
from kilnlm.training.startup.token_counts import count_bigrams, first_batches

# Tuned on short runs.
_VECTOR_NORM = 2.2
_RANDOM_INIT_KEPT = 0.3  # keeps rare tokens apart
_CONTEXT_WEIGHT_POWER = 0.25  # frequent neighbours are better evidence
_SELF_LOGIT_FRACTION = 0.7


def init_from_counts(engine: Engine, sampler: Sampler) -> None:
    """For Llama and Qwen3. Rank 0 computes, on one thread, so that every layout starts from the same values."""
    config, weights = engine.config, engine.tensors["weights"]
    vocab_size, width = weights["model.embed_tokens.weight"].shape
    vector_size = width - RESERVED_CHANNELS if config.train.induction_init else width

    def count() -> tuple[Tensor, Tensor]:
        if not config.train.counted_tokens:
            generator = torch.Generator().manual_seed(config.seed % 2**63)
            random_vectors = F.normalize(torch.randn(vocab_size, vector_size, generator=generator))
            return random_vectors, torch.zeros(vocab_size)
        batches = first_batches(config, sampler, config.train.counted_tokens)
        left, right, counts = map(torch.from_numpy, count_bigrams(batches, vocab_size))
        token_counts = torch.zeros(vocab_size).index_add_(0, right, counts.float())
        return _word_vectors(left, right, counts.float(), vocab_size, vector_size, config.seed), token_counts

    def apply(name: str, change: Change) -> None:
        rows, shard = engine.layout.local_shard(weights[name])
        kept, added = (values.expand(weights[name].shape) for values in change)
        if rows is not None:
            kept, added = kept[rows.start : rows.stop], added[rows.start : rows.stop]
        shard.mul_(kept.to(shard.device)).add_(added.to(shard.device))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        vectors, token_counts = engine.world.on_rank_zero(count)
        if config.train.induction_init:
            assert isinstance(engine.model, Llama)
            write_induction_head(engine.model, vectors, token_counts, config.seed, apply)
        else:
            _write_word_vectors(vectors, "lm_head.weight" not in weights, apply)
    finally:
        torch.set_num_threads(threads)


def _write_word_vectors(vectors: Tensor, is_tied: bool, apply: Callable[[str, Change], None]) -> None:
    vocab_size, width = vectors.shape
    apply("model.embed_tokens.weight", Change(torch.tensor(_RANDOM_INIT_KEPT), _VECTOR_NORM * vectors))
    if is_tied:
        # Under a tied head, a token's own logit starts at about norm weight x vector norm x sqrt(width). Holding
        # that below ln(vocab_size) keeps the model from starting out sure that each token repeats.
        norm_weight = _SELF_LOGIT_FRACTION * math.log(vocab_size) / (_VECTOR_NORM * math.sqrt(width))
        apply("model.norm.weight", Change(torch.zeros(()), torch.tensor(norm_weight)))


def _word_vectors(
    left: Tensor, right: Tensor, counts: Tensor, vocab_size: int, width: int, seed: int
) -> Tensor:
    """[vocab_size, width], with unit rows, from the counts of bigrams. A token that never occurs gets zeros."""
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

"""A first embedding in which tokens with like neighbours lie close together, from counts of the training text.

A short run would spend a tenth of its tokens on finding that out. This takes a fraction of a second.
"""

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from kilnlm.data.sampling.batch import Sampler, split_range
from kilnlm.training.engine import Engine

_NORM = 2.2
_OWN_SHARE = 0.3  # of the random start, which keeps rare tokens apart


def _count_pairs(sampler: Sampler, rows: range, vocab_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each distinct pair of neighbours, and how often it occurs."""
    batches = map(sampler.batch, split_range(rows, 256))
    pairs = np.concatenate(
        [(batch.inputs * vocab_size + batch.targets)[batch.targets >= 0] for batch in batches]
    )
    distinct, counts = map(torch.from_numpy, np.unique(pairs, return_counts=True))
    return distinct // vocab_size, distinct % vocab_size, counts.float()


def word_vectors(sampler: Sampler, rows: range, vocab_size: int, width: int, seed: int) -> Tensor:
    """The main components of each token's affinity to its left and right neighbours, as unit rows."""
    left, right, counts = _count_pairs(sampler, rows, vocab_size)
    totals = torch.ones(vocab_size).index_add_(0, left, counts)
    affinity = (counts * totals.sum() / totals[left] / totals[right]).log1p()
    places = torch.stack([torch.cat([left, right]), torch.cat([right, left + vocab_size])])
    values = torch.cat([affinity * totals[right] ** 0.25, affinity * totals[left] ** 0.25])
    with warnings.catch_warnings(action="ignore"):  # torch calls its sparse layouts beta
        table = torch.sparse_coo_tensor(places, values, (vocab_size, 2 * vocab_size))
        table, turned = table.to_sparse_csr(), table.T.to_sparse_csr()

    def centred_basis(vectors: Tensor) -> Tensor:
        return torch.linalg.qr(vectors - vectors.mean(0))[0]

    generator = torch.Generator().manual_seed(seed % 2**63)
    basis = centred_basis(table @ torch.randn(2 * vocab_size, width, generator=generator))
    basis = centred_basis(table @ (turned @ basis))
    squares, directions = torch.linalg.eigh((seen := (turned @ basis).double()).T @ seen)
    # The symmetric root, so that the result does not hang on the signs of the eigenvectors.
    vectors = basis @ (directions * squares.clamp(min=0) ** 0.25 @ directions.T).float()
    spin = torch.linalg.qr(torch.randn(width, width, generator=generator))[0][: vectors.shape[1]]
    return torch.nn.functional.normalize(vectors @ spin, dim=1) * (totals > 1)[:, None]


def start_from_word_vectors(engine: Engine, sampler: Sampler, most_rows: int) -> None:
    """For our Llama. Rank 0 computes, on one thread, so that every layout starts from the same values."""
    config, weights, threads = engine.config, engine.tensors["weights"], torch.get_num_threads()
    vocab_size, width = weights["model.embed_tokens.weight"].shape
    rows = range(min(most_rows, -(-(config.train.counted_tokens or 0) // (config.train.seq_len or 1))))
    torch.set_num_threads(1)
    try:
        vectors = engine.world.on_rank_zero(
            lambda: word_vectors(sampler, rows, vocab_size, width, config.seed)
        )
    finally:
        torch.set_num_threads(threads)
    mine, embedding = engine.layout.share(weights["model.embed_tokens.weight"])
    vectors = vectors if mine is None else vectors[mine.start : mine.stop]
    embedding.mul_(_OWN_SHARE).add_(vectors.to(embedding.device), alpha=_NORM)
    if "lm_head.weight" not in weights:  # a tied head must not start out sure that each token repeats
        gain = 0.7 * math.log(vocab_size) / (_NORM * math.sqrt(width))
        engine.layout.share(weights["model.norm.weight"])[1].fill_(gain)

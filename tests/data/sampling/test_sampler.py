from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from data.kit import documents, epoch, opened, packed, sequences_of, with_eos, write_ids, write_jsonl

from kilnlm.runtime.errors import UserError


def test_ranks_threads_and_resumes_see_the_same_sequences(counting_files):
    with opened(counting_files, None) as corpus:
        sampler = corpus.sampler(16, 7)
        unbroken = sequences_of(sampler.batch(range(3 * 312)))
        assert sampler.batch(range(0)).inputs.shape == (0, 16)
    with opened(counting_files, None) as corpus, ThreadPoolExecutor(4) as pool:
        sampler = corpus.sampler(16, 7)
        assert sequences_of(sampler.batch(range(281, 3 * 312))) == unbroken[281:]
        ranks = pool.map(lambda rank: sequences_of(sampler.batch(range(rank, 3 * 312, 4))), range(4))
        assert list(ranks) == [unbroken[rank::4] for rank in range(4)]


def test_sources_without_weights_are_one_store(tmp_path):
    texts = documents(9)
    paths = [write_jsonl(tmp_path / str(n) / "same.jsonl", [text]) for n, text in enumerate(texts)]
    with opened(paths) as corpus:
        assert sorted(epoch(corpus, 64)) == sorted(packed(with_eos(texts), 64))
        assert len(corpus.sampler(64, 0).source_epochs_at(1)) == 9


def test_a_mix_is_true_by_tokens_and_reports_each_source(tmp_path):
    small = write_ids(tmp_path / "small.bin", np.arange(1, 802))
    large = write_ids(tmp_path / "large.bin", np.arange(10_000, 18_001))
    with opened([small, large], None, weights=[3, 1]) as corpus:
        sampler = corpus.sampler(8, 0)
        starts = sampler.batch(range(400)).inputs[:, 0]
        assert sampler.source_epochs_at(400) == {"small.bin": 3.0, "large.bin": 0.1}
    assert ((starts < 10_000).reshape(-1, 4).sum(axis=1) == 3).all()
    assert Counter(Counter(starts.tolist()).values()) == {3: 100, 1: 100}
    with opened([small, large], None, weights=[3, 1], val_fraction=0.1) as corpus:
        assert list(corpus.validation_sets(8, None)) == ["small.bin", "large.bin"]


def test_a_mix_of_rows_is_true_by_tokens_too(tmp_path):
    short = {"path": str(write_jsonl(tmp_path / "short.jsonl", ["a" * 5] * 10)), "weight": 1}
    long = {"path": str(write_jsonl(tmp_path / "long.jsonl", ["b" * 500] * 10)), "weight": 1}
    with opened([short, long], layout="rows") as corpus:
        inputs = corpus.sampler(50, 0).batch(range(220)).inputs
    assert (inputs == ord("a")).sum() == pytest.approx((inputs == ord("b")).sum(), rel=0.06)
    with pytest.raises(UserError, match="each one, or none"), opened([short, long["path"]]):
        pass


def test_each_source_of_a_mix_has_its_own_order_which_never_changes(tmp_path):
    paths = [write_ids(tmp_path / f"{first}.bin", first + np.arange(801)) for first in (1000, 2000)]
    with opened(paths, None, weights=[1, 1], token_dtype="uint16") as corpus:
        first_tokens = corpus.sampler(8, seed=5).batch(range(200)).inputs[:, 0]
    one, other = first_tokens[0::2] % 1000, first_tokens[1::2] % 1000
    assert sorted(one) == sorted(other) and (one != other).mean() > 0.9
    assert first_tokens[:4].tolist() == [2512, 1336, 2760, 1664]  # stored runs resume into this order

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from data.kit import (
    BYTES,
    EOS,
    documents,
    epoch,
    marked,
    opened,
    packed,
    rows_of,
    shrink,
    write_ids,
    write_jsonl,
)
from hypothesis import given
from hypothesis import strategies as st

from kilnlm.data.sampling.batch import IGNORE_INDEX
from kilnlm.data.sampling.order import Interleave, Permutation
from kilnlm.data.store.file_arrays import Column, OpenFiles
from kilnlm.runtime.errors import UserError


@pytest.fixture
def counting(tmp_path):
    """Five uneven files that count from 1 to 5,000."""
    (tmp_path / "ids").mkdir()
    for number, ids in enumerate(np.split(np.arange(1, 5001), [3, 700, 701, 3000])):
        write_ids(tmp_path / f"ids/{number}.bin", ids)
    return tmp_path / "ids"


@given(st.integers(1, 600), st.integers(0, 2**64))
def test_a_permutation_visits_each_index_once(size, key):
    assert sorted(map(Permutation(size, key), range(size))) == list(range(size))


def test_permutations_are_uniform_and_never_change():
    firsts = Counter(Permutation(10, key)(0) for key in range(3000))
    assert min(firsts[index] for index in range(10)) > 240
    order = np.array(list(map(Permutation(5000, 0), range(5000))))
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.05
    assert [Permutation(10**12, "0 0", 0)(index) for index in (0, 10**12 - 1)] == [881890799267, 723561073119]


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5), st.sampled_from([0, 999, 10**15]))
def test_an_interleave_is_seekable_and_true_in_every_stretch(weights, start):
    interleave = Interleave(weights)
    before = interleave.counts(start)
    counts = list(before)
    for position in range(start, start + 200):
        source, index = interleave(position)
        assert index == counts[source]
        counts[source] += 1
    assert counts == interleave.counts(start + 200)
    shares = 200 * np.array(weights) / sum(weights)
    assert np.abs(np.subtract(counts, before) - shares).max() <= len(weights)


@given(st.integers(0, 3000), st.integers(-1, 1001), st.floats(0, 1))
def test_a_sorted_column_is_searched_from_any_guess(tmp_path_factory, count, value, near):
    ends = np.arange(count) // 3
    path = write_ids(tmp_path_factory.getbasetemp() / "sorted", ends, "<u8")
    with closing(OpenFiles()) as files:
        assert Column(files, str(path), 0, np.dtype("<u8"), count).rank(value, near) == (ends <= value).sum()


def test_targets_are_shifted_once_and_each_row_comes_once_an_epoch(counting, capsys):
    with opened(counting, None) as corpus:
        sampler = corpus.sampler(16, seed=0)
        size = sampler.sequences_per_epoch
        first, second = (sampler.batch(range(at * size, (at + 1) * size)) for at in (0, 1))
        assert epoch(corpus, 16, seed=1) != rows_of(first)
    assert (first.targets == first.inputs + 1).all() and (first.lengths == 16).all()
    assert sorted(rows_of(first)) == sorted(rows_of(second)) == packed(list(range(1, 5001)), 16)
    assert rows_of(first) not in (rows_of(second), sorted(rows_of(first)))
    assert "The last 7 tokens" in capsys.readouterr().err
    assert sampler.epochs_at(size * 5 // 2) == 2.5 == sampler.source_epochs_at(size * 5 // 2)["ids"]


def test_ranks_threads_and_resumes_see_the_same_rows(counting):
    with opened(counting, None) as corpus:
        sampler = corpus.sampler(16, 7)
        unbroken = rows_of(sampler.batch(range(3 * 312)))
        assert sampler.batch(range(0)).inputs.shape == (0, 16)
    with opened(counting, None) as corpus, ThreadPoolExecutor(4) as pool:
        sampler = corpus.sampler(16, 7)
        assert rows_of(sampler.batch(range(281, 3 * 312))) == unbroken[281:]
        ranks = pool.map(lambda rank: rows_of(sampler.batch(range(rank, 3 * 312, 4))), range(4))
        assert list(ranks) == [unbroken[rank::4] for rank in range(4)]


def test_less_than_one_sequence_is_refused(tmp_path):
    with opened(write_jsonl(tmp_path / "a.jsonl", ["sixteen bytes ok"])) as corpus:
        assert corpus.sampler(16, 0).sequences_per_epoch == 1
        with pytest.raises(UserError, match=r"17 training tokens.*takes 18.*--train.seq_len"):
            corpus.sampler(17, 0)


def test_sources_without_weights_are_one_store(tmp_path):
    texts = documents(9)
    paths = [write_jsonl(tmp_path / str(n) / "same.jsonl", [text]) for n, text in enumerate(texts)]
    with opened(paths) as corpus:
        assert sorted(epoch(corpus, 64)) == sorted(packed(marked(texts), 64))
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


@pytest.mark.parametrize("form", ["text", "raw", "llm.c"])
def test_a_masked_row_counts_what_its_documents_would_alone(form, tmp_path, monkeypatch):
    shrink(monkeypatch.setattr)
    texts = documents(150, words=6)
    alone = [marked([text]) if form != "llm.c" else [EOS, *text.encode()] for text in texts]
    ids = np.concatenate(alone)
    if form == "text":
        path = write_jsonl(tmp_path / "a.jsonl", texts)
    else:
        header = np.array([20240520, 1, len(ids)] + [0] * 253, "<i4").view("<u2")
        path = write_ids(tmp_path / "a.bin", ids if form == "raw" else np.concatenate([header, ids]))
    with opened(val=[path], mask_documents=True) as corpus:
        (held,) = corpus.validation_sets(48, None).values()
        batch = held.batch(range(len(held)))
    real = np.arange(48) < batch.lengths[:, None]
    assert batch.targets[real].tolist() == [index for one in alone for index in (*one[1:], IGNORE_INDEX)][:-1]
    numbers = np.repeat(np.arange(len(alone)), [len(one) for one in alone])[:-1]
    assert (batch.documents[real] == numbers - np.repeat(numbers[::48], 48)[: len(numbers)]).all()


def test_masking_stops_at_a_source_whose_tail_is_held_out(tmp_path):
    paths = [write_jsonl(tmp_path / f"{letter}.jsonl", [letter * 99]) for letter in "ab"]
    with opened(paths, val_fraction=0.1, mask_documents=True) as corpus:
        batch = corpus.sampler(160, 0).batch(range(1))
    assert (batch.documents == (batch.inputs == ord("b"))).all()
    assert (batch.targets == IGNORE_INDEX).sum() == 1


def test_rows_are_cut_or_padded_and_masked_by_position(tmp_path, capsys):
    rows = [{"input_ids": ids} for ids in ([0, 0, 5], [1, 2, 3, 4, 5, 6, 7], [9])]
    with opened(write_jsonl(tmp_path / "a.jsonl", rows), None, layout="rows") as corpus:
        batch = corpus.sampler(4, 0).batch(range(3))
        assert corpus.longest_sequence == 7
    order = np.argsort(batch.lengths)
    assert batch.lengths[order].tolist() == [0, 2, 4]
    assert batch.inputs[order].tolist() == [[0, 0, 0, 0], [0, 0, 0, 0], [1, 2, 3, 4]]
    assert batch.targets[order].tolist() == [
        [IGNORE_INDEX] * 4,
        [0, 5, IGNORE_INDEX, IGNORE_INDEX],
        [2, 3, 4, 5],
    ]
    assert "1 of the 3 rows of a.jsonl are cut to 4 tokens, which leaves out 2" in capsys.readouterr().err


def test_labels_choose_the_rows_layout_and_are_shifted_once(tmp_path):
    rows = [
        {"input_ids": [n, n + 1, n + 2, n + 3], "labels": [IGNORE_INDEX, IGNORE_INDEX, n + 2, n + 3]}
        for n in range(200)
    ]
    with opened(write_jsonl(tmp_path / "a.jsonl", rows), None, val_fraction=0.1) as corpus:
        sampler, (held,) = corpus.sampler(3, 0), corpus.validation_sets(3, None).values()
        batches = sampler.batch(range(sampler.sequences_per_epoch)), held.batch(range(len(held)))
        assert corpus.layout == "rows" and held.text_bytes() is None
    assert sorted(n for batch in batches for n in batch.inputs[:, 0]) == list(range(200))
    for batch in batches:
        assert (batch.targets[:, 0] == IGNORE_INDEX).all() and (
            batch.targets[:, 1:] == batch.inputs[:, 1:] + 1
        ).all()


def test_held_out_windows_count_each_target_once(tmp_path):
    texts = documents(40)
    with opened(val=[write_jsonl(tmp_path / "val.jsonl", texts)]) as corpus:
        (held,), (some,) = corpus.validation_sets(50, None).values(), corpus.validation_sets(50, 500).values()
        rows, targets = rows_of(held.batch(range(len(held)))), held.batch(range(len(held))).targets
        assert (
            targets[targets != IGNORE_INDEX].tolist() == marked(texts)[1:] and targets[-1, -1] == IGNORE_INDEX
        )
        assert held.text_bytes() == len("".join(texts).encode()) - 1
        places = [rows.index(row) for row in rows_of(some.batch(range(len(some))))]
        assert len(places) == 10 and np.ptp(np.diff(places)) <= 1 and places[-1] > 0.8 * len(rows)
        assert some.text_bytes() == BYTES.byte_lengths()[targets[places]].sum()

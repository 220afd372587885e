import gzip
import time

import numpy as np
import pytest
from data.kit import (
    TEXTS,
    documents,
    opened,
    packed,
    prose,
    sequences_of,
    validation_ids,
    with_eos,
    write_ids,
    write_jsonl,
)

from kilnlm.data import source_opener
from kilnlm.runtime.errors import UserError

IDS = with_eos(TEXTS)
SEQUENCES = packed(IDS, 32)


@pytest.fixture
def stream(small_shards, four_files, tmp_path, monkeypatch):
    monkeypatch.setattr(source_opener, "stream_head_bytes", lambda data: 20_000)

    def open_stream(cache="cache", train=four_files, **options):
        return opened(
            train, **{"stream": True, "shuffle_window": 3200, **options}, cache_dir=str(tmp_path / cache)
        )

    return open_stream


def test_a_stream_shuffles_within_windows_and_then_by_epoch(stream):
    with stream() as corpus:
        sampler = corpus.sampler(32, 0)
        rows = sequences_of(sampler.batch(range(2 * len(SEQUENCES))))
        assert sampler.sequences_per_epoch is None and corpus.train_tokens is None
    for start in range(0, len(SEQUENCES), 100):
        window = rows[: len(SEQUENCES)][start : start + 100]
        assert window != SEQUENCES[start : start + 100] and sorted(window) == sorted(
            SEQUENCES[start : start + 100]
        )
    assert (
        sorted(rows[len(SEQUENCES) :]) == sorted(SEQUENCES)
        and rows[len(SEQUENCES) :] != rows[: len(SEQUENCES)]
    )


def test_reading_stops_near_what_is_asked_for_and_the_disk_is_stated_first(stream, capsys):
    with stream(needed_tokens=10_000) as corpus:
        assert capsys.readouterr().err.startswith(
            "Streaming data, shuffled in windows of 3.2k tokens. Its tokens"
        )
        corpus.sampler(32, 0).batch(range(310))
        time.sleep(0.3)
        summary = corpus.summary()
    assert 10_000 < summary["tokens"] < 25_000 < len(IDS) / 4 and not summary["complete"]


def test_the_next_window_is_read_before_it_is_asked_for(stream):
    with stream(shuffle_window=32_000) as corpus:
        corpus.sampler(32, 0).batch(range(1))
        deadline = time.monotonic() + 20
        while corpus.summary()["tokens"] < 64_000:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_resume_is_exact_with_the_cache_half_full_or_gone(stream):
    def run(cache, start, stop):
        with stream(cache, val_fraction=0.1) as corpus:
            sampler = corpus.sampler(32, 3)
            before = validation_ids(corpus)
            rows = sequences_of(sampler.batch(range(start, stop)))
            assert validation_ids(corpus) == before
            return rows, before, sampler.epochs_at(777), corpus.identity()

    unbroken = run("whole", 0, 5000)
    first, second, elsewhere = run("broken", 0, 1234), run("broken", 1234, 5000), run("new", 1234, 2000)
    assert first[0] + second[0] == unbroken[0] and elsewhere[0] == unbroken[0][1234:2000]
    assert first[1:] == second[1:] == elsewhere[1:] == unbroken[1:]


def test_progress_rises_steadily_and_is_whole_at_the_end(stream):
    with stream() as corpus:
        sampler = corpus.sampler(32, 0)
        epochs = np.array([sampler.epochs_at(position) for position in range(len(SEQUENCES) + 1)])
        assert sampler.epochs_at(3 * len(SEQUENCES)) == 3
    assert epochs[0] == 0 and epochs[-1] == 1 and (np.diff(epochs) > 0).all()
    assert np.abs(epochs - np.linspace(0, 1, len(epochs))).max() < 0.02
    with stream(max_rows=500) as corpus:
        rows = len(packed(with_eos(TEXTS[:500]), 32))
        sampler = corpus.sampler(32, 0)
        assert sampler.epochs_at(rows // 2) == pytest.approx(0.5, abs=0.03) and sampler.epochs_at(rows) == 1


def test_a_stream_of_rows_gives_each_document_once(stream):
    with stream(layout="rows") as corpus:
        rows = sequences_of(corpus.sampler(400, 0).batch(range(1200)))
    assert sorted(rows) == sorted(tuple(with_eos([text])) for text in TEXTS)


def test_streams_mix_with_token_files(stream, tmp_path):
    sources = [tmp_path / "data", write_ids(tmp_path / "a.bin", [1, 2] * 16_000)]
    with stream(train=sources, weights=[1, 3]) as corpus:
        sampler = corpus.sampler(32, 0)
        assert (sampler.batch(range(400)).inputs.max(axis=1) == 2).sum() == 300
        assert sampler.source_epochs_at(400) == pytest.approx(
            {"data": 100 / len(SEQUENCES), "a.bin": 300 / 999}, 0.1
        )
    with stream(train=sources) as corpus:
        share = (corpus.sampler(32, 0).batch(range(400)).inputs.max(axis=1) == 2).mean()
        assert share == pytest.approx(32_000 / (32_000 + len(IDS)), abs=0.02)


def test_a_stream_that_idles_still_serves_another_that_needs_more(stream):
    with stream() as idle, stream() as eager:
        rows = sequences_of(eager.sampler(32, 0).batch(range(len(SEQUENCES))))
        assert (
            sorted(rows) == sorted(SEQUENCES)
            and sequences_of(idle.sampler(32, 0).batch(range(50))) == rows[:50]
        )
    with stream("second") as idle, stream("second", stream=False) as whole:
        assert whole.train_tokens == len(IDS)


def test_a_fault_further_on_reaches_the_run_when_it_gets_there(stream, tmp_path):
    path = write_jsonl(tmp_path / "long.jsonl.gz", documents(9000))
    path.write_bytes(gzip.compress(path.read_bytes(), 1)[:-9000])
    with stream(train=path) as corpus:
        sampler = corpus.sampler(32, 0)
        assert sampler.batch(range(100)).inputs.shape == (100, 32)
        with pytest.raises(UserError, match="truncated"):
            sampler.batch(range(10**6, 10**6 + 1))


def test_the_check_reads_a_stream_to_its_end_or_to_the_need(stream):
    with stream(needed_tokens=30_000) as corpus:
        assert 30_000 <= corpus.check(32)["tokens"] < 45_000
    with stream() as corpus, stream("other", stream=False) as whole:
        assert corpus.check(32) == whole.check(32)


def test_each_window_has_its_own_order_which_never_changes(stream):
    with stream() as corpus:
        sequences = sequences_of(corpus.sampler(32, 0).batch(range(200)))
    order = np.array([SEQUENCES.index(sequence) for sequence in sequences])
    assert (order[:100] != order[100:] - 100).mean() > 0.9
    assert order[98:102].tolist() == [57, 84, 176, 108]  # stored runs resume into this order


def test_a_stream_reads_no_window_ahead_beyond_the_end_of_the_run(stream):
    with stream(shuffle_window=32_000, needed_tokens=20_000) as corpus:
        corpus.sampler(32, 0).batch(range(1))
        time.sleep(0.3)
        assert 32_000 < corpus.summary()["tokens"] < 45_000


def test_a_later_copy_of_a_validation_document_is_not_trained_on(stream, tmp_path):
    path = write_jsonl(tmp_path / "twice.jsonl", TEXTS[:400] * 2)
    with stream(train=path, val_fraction=0.2, layout="rows") as corpus:
        (val,) = corpus.validation_sets(400, None).values()
        validated = set(sequences_of(val.batch(range(len(val)))))
        trained = set(sequences_of(corpus.sampler(400, 0).batch(range(800))))
    assert len(validated) > 20 and len(trained) > 280 and validated.isdisjoint(trained)


def test_a_stream_whose_head_is_split_at_its_tail_loses_no_later_document(stream, tmp_path):
    texts = [prose(6000), *TEXTS[:400]]  # the head is one document, which the hash cannot split
    with stream(train=write_jsonl(tmp_path / "a.jsonl", texts), val_fraction=0.2) as corpus:
        check = corpus.check(32)
    assert check["sources"][0]["held_out_by"] == "tail"
    assert check["train_tokens"] + check["validation_tokens"] == len(with_eos(texts))

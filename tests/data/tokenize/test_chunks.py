import numpy as np
import pytest
from data.kit import EOS, digest_of, documents, epoch, opened, prose, with_eos, write_jsonl

from kilnlm.data.readers.records import PIECE_CHARS
from kilnlm.runtime import notices

pytestmark = pytest.mark.usefixtures("small_shards")


def test_long_documents_span_shards_and_are_dropped_as_duplicates(tmp_path):
    long = (prose(2000) * 300)[: 2 * PIECE_CHARS + 5000]
    texts = ["before", long, "between", long, "after"]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    with opened(path, drop_duplicates=True, layout="rows") as corpus:
        check = corpus.check(8)
        assert corpus.longest_sequence == len(long.encode()) + 1
        assert sorted(epoch(corpus, 8)) == sorted(tuple(with_eos([text[:9]])[:9]) for text in set(texts))
    del texts[3]
    assert check["digest"] == digest_of(np.concatenate([[*text.encode(), EOS] for text in texts]))
    assert (check["documents"], check["skipped"], check["cut_rows"]) == (4, {"duplicate": 1}, 1)


def test_skips_are_counted_and_shown_on_a_cache_hit_too(tmp_path, capsys):
    texts = documents(100)
    path = write_jsonl(tmp_path / "a.jsonl", [*texts[:50], "", {"text": None}, "x", *texts[50:]])
    for _ in range(2):
        with opened(path, min_chars=2, max_rows=70) as corpus:
            check = corpus.check(32)
        assert sum(check["skipped"].values()) == 3 and check["digest"] == digest_of(with_eos(texts[:70]))
        said = capsys.readouterr().err
        assert "1 (too short)" in said and "line 53" in said
    assert "Tokenizing" not in said


def test_max_rows_counts_across_files(tmp_path):
    texts = documents(900)
    for number in range(3):
        write_jsonl(tmp_path / f"{number}.jsonl", texts[number * 300 :][:300])
    for most in (300, 450):
        with opened(tmp_path, max_rows=most) as corpus:
            assert corpus.check(32)["digest"] == digest_of(with_eos(texts[:most]))


@pytest.mark.parametrize("stream", [False, True])
def test_warnings_from_reading_are_given_on_a_cache_hit_too(tmp_path, stream):
    write_jsonl(tmp_path / "a.jsonl", documents(1000))
    for number in range(5):
        (tmp_path / f"b{number}.txt").write_bytes("déjà vu ".encode() + b"\xff")
    told = []
    for _ in range(2):
        notices.start()
        with opened(tmp_path, stream=stream) as corpus:
            corpus.check(32)
        told.append([notice.text for notice in notices.collected() if notice.level == "warning"])
    assert told[0] == told[1]
    (warning,) = told[0]
    assert "U+FFFD" in warning and "b0.txt" in warning and "b4.txt" not in warning


@pytest.mark.parametrize(("min_chars", "is_warned"), [(30, False), (200, True)])
def test_skipping_most_of_the_text_is_warned_of(tmp_path, min_chars, is_warned):
    path = write_jsonl(tmp_path / "a.jsonl", ["short"] * 50 + ["middling " * 10] * 50 + ["long " * 99])
    for _ in range(2):
        notices.start()
        with opened(path, min_chars=min_chars):
            assert any("Most of the text" in notice.text for notice in notices.collected()) == is_warned

import shutil

import pytest
from data.kit import BYTES, TEXTS, documents, opened, validation_ids, write_ids, write_jsonl

from kilnlm.config.data import DataConfig
from kilnlm.data.corpus import resolve_tokenizer
from kilnlm.data.source_files import find_source_files
from kilnlm.data.tokenize import bpe_training
from kilnlm.data.tokenize.bpe_training import sample_training_text
from kilnlm.runtime.errors import UserError

pytestmark = pytest.mark.usefixtures("small_shards")


def test_a_bpe_is_trained_once_and_the_same_anywhere(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", documents(200))
    first = resolve_tokenizer("bpe:400", DataConfig(train=path))
    assert first.vocab_size == 400 and "Training a BPE" in capsys.readouterr().err
    assert resolve_tokenizer("bpe:400", DataConfig(train=path)).fingerprint == first.fingerprint
    assert not capsys.readouterr().err
    copy = shutil.copy(path, tmp_path / "copy.jsonl")
    assert resolve_tokenizer("bpe:400", DataConfig(train=copy)).fingerprint == first.fingerprint
    few = resolve_tokenizer("bpe:1B", DataConfig(train=path))
    assert f"the vocabulary size is {few.vocab_size:,}." in capsys.readouterr().err
    for spec in ("bpe:256", "bpe", "bpe:many"):
        with pytest.raises(UserError, match="at least 257"):
            resolve_tokenizer(spec, DataConfig(train=path))
    with pytest.raises(UserError, match="holds token ids"):
        resolve_tokenizer("bpe:400", DataConfig(train=write_ids(tmp_path / "a.bin", range(99))))


@pytest.mark.parametrize("layout", ["packed", "rows"])
@pytest.mark.parametrize(
    ("count", "fraction"), [(1, 0.5), (2, 0.1), (3, 0.3), (7, 0.1), (12, 0.05), (300, 0.1)]
)
def test_a_bpe_never_learns_from_validation_data(count, fraction, layout, tmp_path):
    words = iter(range(10**6))  # each occurs once
    texts = [" ".join(f"{next(words):05}" for _ in range(30 + n % 7 * 9)) + " " for n in range(count)]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    data = DataConfig(train=path, val_fraction=fraction, layout=layout)
    learned = set(
        " ".join(sample_training_text(find_source_files(data, validation=False)[0], data, 10**6)).split()
    )
    with opened(path, val_fraction=fraction, layout=layout) as corpus:
        sets = corpus.validation_sets(1024, None).values()
        val = {
            word
            for one in sets
            for row in one.batch(range(len(one))).inputs
            for word in BYTES.decode(row).split()
        }
    everything = set(" ".join(texts).split())
    assert not learned & val
    assert len(learned) > 0.9 * len(everything - val) or (count, layout) == (1, "rows")


def test_the_sample_for_a_bpe_is_bounded_and_spread(tmp_path):
    data = DataConfig(train=write_jsonl(tmp_path / "a.jsonl", documents(2000)), val_fraction=0)
    sample = sample_training_text(find_source_files(data, validation=False)[0], data, 20_000)
    assert 10_000 < sum(map(len, sample)) < 27_000 and int(sample[-1].split()[0][1:]) > 1900


def test_a_sample_that_stops_early_has_no_validation_document_either(tmp_path, monkeypatch):
    monkeypatch.setattr(bpe_training, "_MIN_SAMPLE_BYTES", 30_000)
    monkeypatch.setattr(bpe_training, "_BYTES_READ_PER_BYTE_SAMPLED", 1)
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    data = DataConfig(train=path, val_fraction=0.2)
    sample = sample_training_text(find_source_files(data, validation=False)[0], data, 30_000)
    with opened(path, val_fraction=0.2) as corpus:
        validation_texts = BYTES.decode(validation_ids(corpus), special=True).split("<|endoftext|>")[:-1]
    assert 100 < len(sample) < 400
    assert len(validation_texts) > 200 and set(sample).isdisjoint(validation_texts)


def test_the_sample_follows_the_weights_of_the_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(bpe_training, "_MAX_SAMPLE_BYTES", 4000)
    words = ("abcdefgh", "stuvwxyz")
    paths = [write_jsonl(tmp_path / f"{word}.jsonl", [word] * 2000) for word in words]
    for weights, expected in (([9, 1], [1, 8]), ([1, 9], [8, 1])):
        tokenizer = resolve_tokenizer(
            "bpe:264", DataConfig(train=paths, weights=weights)
        )  # 7 merges: one word
        assert [len(tokenizer.encode(word)) for word in words] == expected


def test_another_validation_split_gets_another_tokenizer(tmp_path):
    (tmp_path / "a.txt").write_text("ab " * 200 + "xyz " * 100)
    with_tail, without_tail = (
        resolve_tokenizer("bpe:300", DataConfig(train=tmp_path / "a.txt", val_fraction=fraction))
        for fraction in (0, 0.5)
    )
    assert (len(with_tail.encode(" xyz")), len(without_tail.encode(" xyz"))) == (1, 4)

import gzip
import json

import numpy as np
import pytest
from data.kit import (
    documents,
    opened,
    validation_ids,
    with_eos,
    write_ids,
    write_jsonl,
)

from kilnlm.config.data import DataConfig
from kilnlm.data.corpus import open_corpus
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import load_tokenizer

pytestmark = pytest.mark.usefixtures("small_shards")


def identity(path, **options):
    with opened(path, **{"val_fraction": 0.1, **options}) as corpus:
        return corpus.identity()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "empty"),
        (["short"], {"min_chars": 10}, "gives no tokens.*too short"),
        (["text"], {"text_field": "body"}, "no field 'body'.*text"),
        (["text"], {"tokenizer": None}, "--tokenizer"),
        ([{"input_ids": [1, 300]}], {}, "id 300, outside the vocabulary of 257"),
        ([{"input_ids": [1, 2**40]}], {}, "as a token id"),
        (["text"], {"cache_dir": "a.jsonl/cache"}, "--data.cache_dir"),
    ],
)
def test_data_that_cannot_be_used_is_refused_on_opening(rows, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message), opened(write_jsonl(tmp_path / "a.jsonl", rows), **options):
        pass


def test_identity_follows_the_content_alone(tmp_path):
    texts = documents(4000)
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    first = identity(path)
    assert first["training source 1"].startswith("af362a66e4a3")  # stored runs hold this
    for number in range(4):
        write_jsonl(tmp_path / f"moved/{number}.jsonl", texts[number * 1000 :][:1000])
    assert identity(tmp_path / "moved", workers=1, cache_dir=str(tmp_path / "other")) == first
    texts[2222] = texts[2222].replace("d", "D", 1)
    assert identity(write_jsonl(path, texts)) != first


@pytest.mark.parametrize("stream", [False, True])
def test_the_identity_of_files_that_are_only_sampled(stream, tmp_path):
    def write(name, last):
        if stream:
            return write_jsonl(tmp_path / f"{name}.jsonl", [*documents(50), str(last)])
        return write_ids(tmp_path / f"{name}.bin", [*range(2000), last])

    first, moved, changed = (
        identity(write(*one), stream=stream, vocab_size=2000) for one in zip("abc", (1, 1, 2), strict=True)
    )
    assert first == moved != changed


def test_identity_names_what_changed(tmp_path):
    a, b, c = (write_jsonl(tmp_path / f"{tag}.jsonl", documents(20, tag=tag)) for tag in "abc")
    first = identity([a, b], val=[c], weights=[1, 1])
    for options, label in [
        ({"val": [a], "weights": [2, 2]}, "validation source 1"),
        ({"val": [c], "weights": [1, 2]}, "weights of the sources"),
    ]:
        assert [key for key, value in identity([a, b], **options).items() if value != first[key]] == [label]


def test_copy_paste_rows():
    task = "copy-paste:symbols=5,min_len=2,max_len=6,rows=50"
    with open_corpus(DataConfig(train=task, val=task), None, vocab_size=8) as data:
        batch, (val,) = data.sampler(16, 0).batch(range(50)), data.validation_sets(16, None).values()
        assert {*map(bytes, batch.inputs[batch.lengths > 8])}.isdisjoint(
            map(bytes, val.batch(range(50)).inputs)
        )
    assert set(batch.lengths) == {4, 6, 8, 10, 12}
    for inputs, targets, n in zip(batch.inputs, batch.targets, batch.lengths // 2, strict=True):
        assert inputs[n] == 2 and set(inputs[:n]) <= {3, 4, 5, 6, 7}
        assert np.flatnonzero(targets >= 0).tolist() == list(range(n, 2 * n))
        assert targets[n : 2 * n].tolist() == inputs[:n].tolist()


def test_real_text_gives_the_published_counts(real_data, monkeypatch):
    monkeypatch.undo()
    folder = real_data / "pydocs"
    tokenizer = load_tokenizer(str(folder / "tokenizer.json"))
    with opened(folder / "train.jsonl.gz", tokenizer, val=[folder / "val.jsonl.gz"]) as corpus:
        summary, ids = corpus.summary(), validation_ids(corpus, 1024)
    assert (summary["train_tokens"], summary["validation_tokens"]) == (2_869_008, 232_371)
    assert (summary["documents"], summary["bytes"]) == (497, 10_228_433 + 819_842)
    with gzip.open(folder / "val.jsonl.gz") as file:
        assert ids == with_eos([json.loads(line)["text"] for line in file], tokenizer)


def test_the_identity_of_a_stream_covers_how_it_is_read(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", documents(50))
    first = identity(path, stream=True)
    assert first["training source 1"].startswith("73645fda7c34")  # stored runs hold this
    assert identity(path, stream=True, max_bad_fraction=0.5) == first
    assert identity(path, stream=True, min_chars=20) != first
    assert identity(path, stream=True, tokenizer=load_tokenizer("byt5")) != first

import functools
import itertools
import json
import random

import datasets
import pytest
import torch
from running import losses, same_weights

import kilnlm
from kilnlm import UserError
from kilnlm.data import iterables


@pytest.fixture
def texts(corpus):
    return [json.loads(line)["text"] for line in corpus.read_text().splitlines()]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def as_function(texts):
    def generate():
        yield from texts

    return generate


@pytest.mark.parametrize(
    "make",
    [
        iter,
        as_function,
        lambda texts: Stream([{"text": text, "id": 1} for text in texts]),
        lambda texts: torch.utils.data.Subset(texts, range(len(texts))),
        lambda texts: datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset(),
    ],
    ids=["iterator", "function", "torch's IterableDataset", "torch's Dataset", "datasets' IterableDataset"],
)
def test_it_trains_as_the_file_does_and_resumes_exactly(tiny, texts, tmp_path, make):
    from_file = kilnlm.train(tiny | {"out": str(tmp_path / "file")})
    with pytest.raises(kilnlm.Stopped):
        kilnlm.train(tiny | {"train.stop_at_step": 5}, data=make(texts))
    resumed = kilnlm.train(tiny, data=make(texts))
    assert losses(resumed.out) == losses(from_file.out) and same_weights(resumed.out, from_file.out)


def test_a_random_generator_is_refused_and_its_cached_copy_resumes(tiny, texts):
    with pytest.raises(kilnlm.Stopped):
        kilnlm.train(tiny | {"train.stop_at_step": 5}, data=iter(texts))
    with pytest.raises(UserError, match="training source 1 has changed"):
        kilnlm.train(tiny, data=iter(random.Random(0).sample(texts, 150)))
    assert kilnlm.resume(tiny["out"]).metrics["step"] == 12


def test_an_endless_one_is_read_as_far_as_the_run_needs_or_refused(monkeypatch, capsys):
    def endless():
        yield from (f"{number:087}" for number in itertools.count())  # 100 bytes as a line of JSON

    monkeypatch.setattr(iterables, "_MIN_BYTES", 1000)
    monkeypatch.setattr(iterables, "MAX_RECORDS", 900)
    keys = {"data": endless, "tokenizer": "bytes"}
    assert kilnlm.prepare(keys | {"data.max_rows": 1200})["documents"] == 1200
    assert kilnlm.prepare(keys | {"train.tokens": 5000})["documents"] == 400
    assert "The first 400 records" in capsys.readouterr().err
    with pytest.raises(UserError, match="may have no end"):
        kilnlm.prepare(keys)


def test_any_function_or_iterable_of_unknown_length_gives_documents(texts):
    class Lines:
        def __iter__(self):
            return iter(texts)

    for data in (Lines(), lambda: iter(texts), functools.partial(Stream, texts)):
        assert kilnlm.prepare(data=data, tokenizer="bytes")["documents"] == 200
    with pytest.raises(UserError, match="should yield the documents"):
        kilnlm.prepare(data=lambda: "a text")


def test_token_ids_and_conversations():
    ids = kilnlm.prepare(data=(torch.arange(number, number + 9) for number in range(50)), tokenizer="bytes")
    assert (ids["documents"], ids["tokens"]) == (50, 450)
    turns = (
        [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}."}] for n in range(50)
    )
    assert kilnlm.prepare(data=turns, tokenizer="bytes")["sources"][0]["conversations"]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "can be read only once"),
        (["a", None], "Item 2 of data.train"),
        ([__file__], "yields paths"),
        ([["a", "b"]], "one document at a time"),
    ],
)
def test_mistakes(items, message):
    with pytest.raises(UserError, match=message):
        kilnlm.prepare(data=iter(items))

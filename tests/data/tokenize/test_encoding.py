import os

import pytest
from data.kit import (
    checked,
    digest_of,
    documents,
    from_hub,
    llama_style,
    loaded,
    opened,
    prose,
    validation_ids,
    write_jsonl,
)

from kilnlm.data.readers.records import PIECE_CHARS

pytestmark = pytest.mark.usefixtures("small_shards")


@pytest.mark.parametrize(
    ("marks", "before", "after"), [("eos", [], [2]), ("bos_eos", [1], [2]), ("none", [], [])]
)
def test_each_document_gets_bos_and_eos_once(marks, before, after, tmp_path):
    tokenizer, texts = loaded(tmp_path / "llama", llama_style()), ["a </s> inside <s>", *documents(50)]
    with opened(val=[write_jsonl(tmp_path / "a.jsonl", texts)], tokenizer=tokenizer, marks=marks) as corpus:
        ids = validation_ids(corpus)
    assert ids == [index for text in texts for index in (*before, *tokenizer.encode(text), *after)]
    assert (ids.count(1), ids.count(2)) == (51 * len(before), 51 * len(after))


def test_bos_and_eos_that_are_both_id_0_are_added_once(tmp_path):
    tokenizer, texts = from_hub("HuggingFaceTB/SmolLM2-135M"), ["one <|endoftext|>", "two"]
    with opened(
        val=[write_jsonl(tmp_path / "a.jsonl", texts)], tokenizer=tokenizer, marks="bos_eos"
    ) as corpus:
        assert validation_ids(corpus) == [*tokenizer.encode(texts[0]), 0, *tokenizer.encode(texts[1]), 0]


def test_a_long_document_gets_the_ids_of_the_whole_between_one_bos_and_one_eos(tmp_path):
    # This tokenizer puts a space before any text, so each fragment must be encoded after its context.
    tokenizer, text = loaded(tmp_path / "llama", llama_style()), (prose(2000) * 200)[: PIECE_CHARS + 5000]
    check = checked(write_jsonl(tmp_path / "a.jsonl", [text]), tokenizer, marks="bos_eos")
    assert check["digest"] == digest_of([tokenizer.bos_id, *tokenizer.encode(text), tokenizer.eos_id])


def test_workers_limits_the_threads_of_the_tokenizer_libraries(tmp_path, monkeypatch):
    variables = ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS")
    for variable in variables:
        monkeypatch.setenv(variable, "99")
    checked(write_jsonl(tmp_path / "a.jsonl", ["text"]), workers=1)
    assert [os.environ[variable] for variable in variables] == ["1", "1"]

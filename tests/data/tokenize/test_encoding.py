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


@pytest.mark.parametrize("marks", ["eos", "bos_eos"])
def test_a_document_that_brings_its_own_bos_or_eos_gets_no_second(marks, tmp_path):
    tokenizer = loaded(tmp_path / "llama", llama_style())
    texts = ["a</s>", "<s>b", "<s>c</s>", "d", "e</s>\n", "f</s>g", "</s>"]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    with opened(val=[path], tokenizer=tokenizer, marks=marks, parse_special_tokens=True) as corpus:
        decoded = tokenizer.decode(validation_ids(corpus), special=True).replace(" ", "")
    assert (
        decoded
        == {
            "eos": "a</s><s>b</s><s>c</s>d</s>e</s>f</s>g</s></s>",
            "bos_eos": "<s>a</s><s>b</s><s>c</s><s>d</s><s>e</s><s>f</s>g</s><s></s>",
        }[marks]
    )


def test_a_stored_run_keeps_its_second_eos_and_a_new_run_does_not_inherit_it(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a<|endoftext|>"])
    assert checked(path, parse_special_tokens=True, pipeline_version=1)["digest"] == digest_of([97, 256, 256])
    assert checked(path, parse_special_tokens=True)["digest"] == digest_of([97, 256])


def test_token_rows_get_no_bos_or_eos(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [7, 256]}, {"input_ids": [8]}])
    assert checked(path, parse_special_tokens=True, marks="bos_eos")["digest"] == digest_of([7, 256, 8])


def test_a_long_document_is_not_cut_inside_a_special_token(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["<|endoftext|>" * 100_000])
    assert checked(path, parse_special_tokens=True)["digest"] == digest_of([256] * 100_000)

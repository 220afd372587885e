import pytest
from data.kit import documents, from_hub, llama_style, loaded, opened, validation_ids, write_jsonl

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

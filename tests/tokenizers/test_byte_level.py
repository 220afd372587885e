import json

import transformers
from data.kit import BYTES, in_bulk, trained_bpe
from hypothesis import given
from hypothesis import strategies as st

from kilnlm.tokenizers import load_tokenizer


@given(st.text())
def test_bytes_are_the_ids(text):
    assert BYTES.encode(text) == in_bulk(BYTES.bulk_encoder(), [text])[0] == list(text.encode())


@given(st.text())
def test_own_tokenizers_lose_nothing_and_count_bytes(text):
    for tokenizer in (BYTES, trained_bpe()):
        ids = [*tokenizer.encode(text), tokenizer.eos_id]
        assert tokenizer.decode(ids) == text
        assert tokenizer.byte_lengths()[ids].sum() == len(text.encode())


def test_byt5_has_the_ids_of_transformers():
    ours, theirs, text = load_tokenizer("byt5"), transformers.ByT5Tokenizer(), "naïve 中文\n"
    assert [*ours.encode(text), ours.eos_id] == theirs.encode(text)
    assert (ours.vocab_size, ours.pad_id, ours.bos_id) == (len(theirs), theirs.pad_token_id, None)


def test_a_trained_bpe_has_the_rules_that_llama_cpp_knows(tmp_path):
    tokenizer = trained_bpe()
    tokenizer.save(tmp_path)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    assert tokenizer.vocab_size == 400
    assert tokenizer.decode([tokenizer.eos_id], special=True) == "<|endoftext|>"
    assert spec["normalizer"] is None and not spec["model"]["ignore_merges"]
    assert (
        spec["pre_tokenizer"].items()
        >= {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}.items()
    )

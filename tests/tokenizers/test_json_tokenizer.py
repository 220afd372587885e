import pytest
import tokenizers
from data.kit import BYTES, documents, in_bulk, llama_style, loaded, prose, trained_bpe

from kilnlm.tokenizers import fast_encoder, has_tokenizer, load_tokenizer
from kilnlm.tokenizers.byte_level import ByteTokenizer, train_bpe


def test_decoding_never_fails():
    assert BYTES.decode([104, -1, 10**12, 0xFF, 256, 300]) == "h\ufffd"
    assert BYTES.decode([104, 256], special=True) == "h<|endoftext|>"
    assert BYTES.encode("\udcff") == [ord("?")]


def test_saving_keeps_the_fingerprint_the_special_tokens_and_the_ids(tokenizer, tmp_path):
    tokenizer.save(tmp_path, add_bos=True)
    again, text = load_tokenizer(str(tmp_path)), prose(50)
    assert has_tokenizer(tmp_path) and not has_tokenizer(tmp_path / "nothing")
    for key in ("fingerprint", "vocab_size", "bos_id", "eos_id", "pad_id"):
        assert getattr(again, key) == getattr(tokenizer, key)
    assert again.encode(text) == tokenizer.encode(text)
    assert isinstance(again, ByteTokenizer) == (tokenizer is BYTES)
    bos = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    stock = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert stock.encode(text).ids == bos + tokenizer.encode(text)


def test_special_strings_stay_text_on_every_path(tokenizer, monkeypatch):
    monkeypatch.setattr(fast_encoder, "_MIN_CHARS_TO_LOAD", 0)
    eos_string = tokenizer.decode([tokenizer.eos_id], special=True)
    texts = [f"one{eos_string}two {eos_string} three", "", eos_string, *documents(20)]
    expected = [tokenizer.encode(text) for text in texts]
    assert not any(tokenizer.eos_id in ids for ids in expected)
    assert in_bulk(tokenizer.bulk_encoder(), texts) == expected


@pytest.mark.parametrize("fast_from", [0, 10**9])
def test_special_strings_become_ids_when_asked(fast_from, monkeypatch):
    monkeypatch.setattr(fast_encoder, "_MIN_CHARS_TO_LOAD", fast_from)
    for tokenizer in (BYTES, trained_bpe()):
        (ids,) = in_bulk(tokenizer.bulk_encoder(parse_special=True), ["a<|endoftext|>b"])
        assert ids == [*tokenizer.encode("a"), tokenizer.eos_id, *tokenizer.encode("b")]


def test_a_llama_style_tokenizer_adds_nothing_and_counts_bytes(tmp_path):
    tokenizer, text = loaded(tmp_path, llama_style()), "the é中 one"
    ids = tokenizer.encode(text)
    assert (tokenizer.bos_id, tokenizer.eos_id) == (1, 2) and 1 not in ids
    assert tokenizer.decode(ids) == text
    assert tokenizer.byte_lengths()[ids].sum() == len(f" {text}".encode())
    tokenizer.save(tmp_path / "plain")
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "plain/tokenizer.json")).encode(text).ids == ids


def test_truncation_padding_and_dropout_in_the_file_have_no_effect(tmp_path):
    trained_bpe().save(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.enable_truncation(8)
    backend.enable_padding(length=5000)
    backend.model.dropout = 0.5
    tokenizer, texts = loaded(tmp_path, backend.to_str()), [prose(200), "a"]
    assert in_bulk(tokenizer.bulk_encoder(), texts) == [trained_bpe().encode(text) for text in texts]
    assert tokenizer.fingerprint == trained_bpe().fingerprint


def test_fingerprints_tell_tokenizers_apart_and_are_stable():
    assert train_bpe([prose(3000)], 400).fingerprint == trained_bpe().fingerprint
    assert train_bpe([prose(3000, seed=1)], 400).fingerprint != trained_bpe().fingerprint
    assert BYTES.fingerprint.startswith("36234fa37010")  # stored runs hold this

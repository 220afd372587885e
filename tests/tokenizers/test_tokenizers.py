import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import tokenizers
from data.kit import BYTES, documents, from_hub, llama_style, loaded, prose, word_level
from hypothesis import given
from hypothesis import strategies as st

from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import bulk, has_tokenizer, load_tokenizer
from kilnlm.tokenizers.byte_level import ByteTokenizer, train_bpe

GPT2, SMOL, T5 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small"
TRAINED = train_bpe([prose(3000)], 400)
WORDS = {f"w{index}": index for index in range(100)}


@pytest.fixture(params=["bytes", "bpe", "llama", "metaspace", GPT2, SMOL, T5])
def tokenizer(request, tmp_path):
    if request.param in ("llama", "metaspace"):
        return loaded(tmp_path / "source", llama_style(request.param == "metaspace"))
    return {"bytes": BYTES, "bpe": TRAINED}.get(request.param) or from_hub(request.param)


def in_bulk(encode, texts):
    ids, offsets = encode(texts)
    return [part.tolist() for part in np.split(ids, offsets[1:-1])]


@given(st.text())
def test_bytes_are_the_ids(text):
    assert BYTES.encode(text) == in_bulk(BYTES.bulk_encoder(), [text])[0] == list(text.encode())


@given(st.text())
def test_own_tokenizers_lose_nothing_and_count_bytes(text):
    for tokenizer in (BYTES, TRAINED):
        ids = [*tokenizer.encode(text), tokenizer.eos_id]
        assert tokenizer.decode(ids) == text
        assert tokenizer.byte_lengths()[ids].sum() == len(text.encode())


def test_decoding_never_fails():
    assert BYTES.decode([104, -1, 10**12, 0xFF, 256, 300]) == "h\ufffd"
    assert BYTES.decode([104, 256], special=True) == "h<|endoftext|>"
    assert BYTES.encode("\udcff") == [ord("?")]


def test_saving_keeps_the_fingerprint_the_marks_and_the_ids(tokenizer, tmp_path):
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
    monkeypatch.setattr(bulk, "_WORTH_LOADING_CHARS", 0)
    mark = tokenizer.decode([tokenizer.eos_id], special=True)
    texts = [f"one{mark}two {mark} three", "", mark, *documents(20)]
    expected = [tokenizer.encode(text) for text in texts]
    assert not any(tokenizer.eos_id in ids for ids in expected)
    assert in_bulk(tokenizer.bulk_encoder(), texts) == expected


@pytest.mark.parametrize("fast_from", [0, 10**9])
def test_special_strings_become_ids_when_asked(fast_from, monkeypatch):
    monkeypatch.setattr(bulk, "_WORTH_LOADING_CHARS", fast_from)
    for tokenizer in (BYTES, TRAINED):
        (ids,) = in_bulk(tokenizer.bulk_encoder(parse_special=True), ["a<|endoftext|>b"])
        assert ids == [*tokenizer.encode("a"), tokenizer.eos_id, *tokenizer.encode("b")]


@pytest.mark.parametrize(
    ("name", "expected"),
    [(GPT2, (50257, 50256, 50256, None)), (SMOL, (49152, 0, 0, None)), (T5, (32100, None, 1, 0))],
)
def test_hub_tokenizers_have_their_marks(name, expected):
    tokenizer = from_hub(name)
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id) == expected


def test_a_llama_style_tokenizer_adds_nothing_and_counts_bytes(tmp_path):
    tokenizer, text = loaded(tmp_path, llama_style()), "the é中 one"
    ids = tokenizer.encode(text)
    assert (tokenizer.bos_id, tokenizer.eos_id) == (1, 2) and 1 not in ids
    assert tokenizer.decode(ids) == text
    assert tokenizer.byte_lengths()[ids].sum() == len(f" {text}".encode())
    tokenizer.save(tmp_path / "plain")
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "plain/tokenizer.json")).encode(text).ids == ids


@pytest.mark.parametrize(
    ("special", "files", "eos", "notice"),
    [
        (["<a>", "</s>"], {"tokenizer_config": {"eos_token": {"content": "<a>"}}}, 100, ""),
        (["<a>", "<b>"], {"config": {"eos_token_id": [101, 100]}}, 101, ""),
        ([], {"config": {"eos_token_id": 0}}, 0, ""),
        (["<only>"], {}, 100, ""),
        (["<a>", "</s>", "<b>"], {}, 101, ""),
        ([], {}, 100, "added as id 100"),
        (["<unk>"], {}, 101, "added as id 101"),
        (["</s>"], {"config": {"eos_token_id": 5000}}, 100, "not in the vocabulary"),
        (
            ["</s>"],
            {"tokenizer_config": {"eos_token": "</s>"}, "config": {"eos_token_id": 0}},
            100,
            "disagree on EOS: tokenizer_config.json gives id 100 and config.json gives 0",
        ),
    ],
)
def test_the_rule_for_eos(special, files, eos, notice, tmp_path, capsys):
    tokenizer = loaded(tmp_path, word_level(WORDS, special), **files)
    assert tokenizer.eos_id == eos < tokenizer.vocab_size == len(tokenizer.byte_lengths())
    said = capsys.readouterr().err
    assert notice in said and bool(said) == bool(notice)


def test_truncation_padding_and_dropout_in_the_file_have_no_effect(tmp_path):
    TRAINED.save(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.enable_truncation(8)
    backend.enable_padding(length=5000)
    backend.model.dropout = 0.5
    tokenizer, texts = loaded(tmp_path, backend.to_str()), [prose(200), "a"]
    assert in_bulk(tokenizer.bulk_encoder(), texts) == [TRAINED.encode(text) for text in texts]
    assert tokenizer.fingerprint == TRAINED.fingerprint


def test_fingerprints_tell_tokenizers_apart_and_are_stable():
    assert train_bpe([prose(3000)], 400).fingerprint == TRAINED.fingerprint
    assert train_bpe([prose(3000, seed=1)], 400).fingerprint != TRAINED.fingerprint
    assert BYTES.fingerprint.startswith("36234fa37010")  # stored runs hold this


def test_a_trained_bpe_has_the_rules_that_llama_cpp_knows(tmp_path):
    TRAINED.save(tmp_path)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    assert TRAINED.vocab_size == 400 and TRAINED.decode([TRAINED.eos_id], special=True) == "<|endoftext|>"
    assert spec["normalizer"] is None and not spec["model"]["ignore_merges"]
    assert (
        spec["pre_tokenizer"].items()
        >= {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}.items()
    )


@pytest.mark.parametrize("tokenizer", ["bpe", "llama", GPT2, SMOL], indirect=True)
def test_the_usual_tokenizers_stay_on_the_fast_encoder(tokenizer, monkeypatch, capsys):
    monkeypatch.setattr(bulk, "_WORTH_LOADING_CHARS", 0)
    tokenizer.bulk_encoder()(["a </s> <unk> <|endoftext|> b", *documents(20)])
    assert not capsys.readouterr().err


def test_a_fast_encoder_that_goes_wrong_is_dropped(monkeypatch, capsys):
    import fastokens

    real, calls = fastokens.Tokenizer, []

    class WrongOnEmoji:
        from_json_str = classmethod(lambda cls, text: cls(real.from_json_str(text)))

        def __init__(self, inner):
            self.inner = inner

        def encode_batch_flat(self, texts, *options):
            calls.append(len(texts))
            return self.inner.encode_batch_flat([text.replace("🙂", "?") for text in texts], *options)

    monkeypatch.setattr(fastokens, "Tokenizer", WrongOnEmoji)
    monkeypatch.setattr(bulk, "_WORTH_LOADING_CHARS", 0)
    encode, plain = TRAINED.bulk_encoder(), ["plain text"] * 50
    assert in_bulk(encode, plain) == [TRAINED.encode(text) for text in plain]
    assert calls and not capsys.readouterr().err
    odd = [*plain, "x " * 900 + "🙂", *plain]
    assert in_bulk(encode, odd) == [TRAINED.encode(text) for text in odd]
    assert "other ids than the reference" in capsys.readouterr().err


@pytest.mark.parametrize("content", [None, "", "{}", "version https://git-lfs.github.com/spec/v1\n"])
def test_a_missing_or_broken_file_is_explained(content, tmp_path):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    for spec in (tmp_path, tmp_path / "tokenizer.json", ""):
        with pytest.raises(UserError, match="--tokenizer"):
            load_tokenizer(str(spec))


def test_an_unreachable_hub_is_reported_promptly(tmp_path):
    code = (
        "import sys; from kilnlm.tokenizers import load_tokenizer; from kilnlm.runtime.errors import UserError\n"
        "try: load_tokenizer('some/tokenizer')\n"
        "except UserError as error: print(error, {'torch', 'transformers'} & set(sys.modules))"
    )
    with socket.socket() as deaf:  # bound, and never listening
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        began = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-c", code],
            env={**os.environ, **hub, "no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
    assert "--tokenizer" in done.stdout and done.stdout.endswith("set()\n") and not done.stderr
    assert time.monotonic() - began < 15

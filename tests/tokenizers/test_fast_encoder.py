from unittest.mock import Mock

import pytest
import tokenizers
from data.kit import GPT2, SMOL, documents, in_bulk, trained_bpe

from kilnlm.tokenizers import fast_encoder


@pytest.mark.parametrize("tokenizer", ["bpe", "llama", GPT2, SMOL], indirect=True)
def test_the_usual_tokenizers_stay_on_the_fast_encoder(tokenizer, monkeypatch, capsys):
    monkeypatch.setattr(fast_encoder, "_MIN_CHARS_TO_LOAD", 0)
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
    monkeypatch.setattr(fast_encoder, "_MIN_CHARS_TO_LOAD", 0)
    encode, plain = trained_bpe().bulk_encoder(), ["plain text"] * 50
    assert in_bulk(encode, plain) == [trained_bpe().encode(text) for text in plain]
    assert calls and not capsys.readouterr().err
    odd = [*plain, "x " * 900 + "🙂", *plain]
    assert in_bulk(encode, odd) == [trained_bpe().encode(text) for text in odd]
    assert "other ids than the reference" in capsys.readouterr().err


def test_the_reference_encodes_only_samples_and_the_fast_encoder_is_reloaded(monkeypatch, tmp_path):
    monkeypatch.setattr(fast_encoder, "_MIN_CHARS_TO_LOAD", 0)
    texts = documents(300)
    monkeypatch.setattr(fast_encoder, "_CHARS_BETWEEN_RELOADS", 2.5 * sum(map(len, texts)))
    trained_bpe().save(tmp_path)
    tokenizer_json = (tmp_path / "tokenizer.json").read_text()
    reference = Mock(wraps=tokenizers.Tokenizer.from_str(tokenizer_json))
    make_fast_json = Mock(return_value=tokenizer_json)
    encode = fast_encoder.VerifiedFastEncoder(reference, make_fast_json)
    expected = [trained_bpe().encode(text) for text in texts]
    for _ in range(4):
        assert in_bulk(encode, texts) == expected
    assert len(reference.encode_batch_fast.call_args.args[0]) < 10
    assert make_fast_json.call_count == 2

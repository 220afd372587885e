import pytest
import transformers
from data.kit import GPT2, SMOL, T5, from_hub, loaded, word_level

from kilnlm.tokenizers import load_tokenizer

WORDS = {f"w{index}": index for index in range(100)}


@pytest.mark.parametrize(
    ("name", "expected"),
    [(GPT2, (50257, 50256, 50256, None)), (SMOL, (49152, 0, 0, None)), (T5, (32100, None, 1, 0))],
)
def test_hub_tokenizers_have_their_special_token_ids(name, expected):
    tokenizer = from_hub(name)
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id) == expected


@pytest.mark.parametrize(
    ("special", "files", "eos", "notice"),
    [
        (["<a>", "</s>"], {"tokenizer_config": {"eos_token": {"content": "<a>"}}}, 100, ""),
        (["<a>", "<b>"], {"config": {"eos_token_id": [101, 100]}}, 101, ""),
        ([], {"tokenizer_config": {"eos_token": "w0"}}, 0, ""),
        (["</s>"], {"config": {"eos_token_id": 0}}, 100, ""),
        ([], {"config": {"eos_token_id": 0}}, 0, "the ordinary token 'w0'"),
        (["<|eod|>"], {"config": {"eos_token_id": 2}}, 100, ""),
        (["<|eod|>"], {"tokenizer_config": {"eos_token_id": 2}}, 2, ""),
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


def test_a_bos_that_is_declared_null_is_not_guessed_from_its_name(tmp_path):
    tokenizer_json = word_level(WORDS, ["<s>", "</s>"])
    assert loaded(tmp_path, tokenizer_json).bos_id == 100
    assert loaded(tmp_path, tokenizer_json, tokenizer_config={"bos_token": None}).bos_id is None


def test_an_eos_that_only_the_model_names_is_still_text(tmp_path):
    tokenizer = loaded(tmp_path, word_level(WORDS), config={"eos_token_id": 7})
    tokenizer.save(tmp_path / "saved")
    again = load_tokenizer(str(tmp_path / "saved"))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (again.eos_id, again.vocab_size, again.fingerprint) == (7, 100, tokenizer.fingerprint)
    assert tokenizer.encode("w7 w70") == again.encode("w7 w70") == theirs.encode("w7 w70") == [7, 70]

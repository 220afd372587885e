"""What `prepare` says of the text, and of how the tokenizer suits it."""

import pytest
from piles import page, prose, write_jsonl
from tokenizers import Tokenizer

import kilnlm
from kilnlm.cli.data_summary import describe

CHINESE = "".join(map(chr, range(0x4E00, 0x6000)))


def prepared(tmp_path, texts, tokenizer="bytes"):
    return kilnlm.prepare(data=write_jsonl(tmp_path / "a.jsonl", texts), tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("texts", "warning"),
    [
        ([prose(seed) + " <unk> <unk>" for seed in range(40)], None),
        ([page(prose(seed)[:100]) for seed in range(40)], "looks like markup"),
        ([f"{prose(seed % 25)} Copy {seed}." for seed in range(40)], "many near duplicates: 38%"),
        ([f"{CHINESE[seed % 20 * 120 :][:120]}{seed}" for seed in range(40)], "many near duplicates: 50%"),
    ],
)
def test_text_that_needs_cleaning_gets_a_warning(tmp_path, capsys, texts, warning):
    prepared(tmp_path, texts)
    said = capsys.readouterr().err
    assert said.count("kilnlm clean") == bool(warning) and (warning or "") in said


def test_the_fit_of_a_tokenizer_that_has_seen_only_english(tmp_path, trained):
    english, russian = "the cat sees the dog\n" * 3, "кошка видит собаку\n" * 3
    check = prepared(tmp_path, [english, russian + english, russian], str(trained / "tokenizer"))
    encode = Tokenizer.from_file(str(trained / "tokenizer/tokenizer.json")).encode
    sample = check["sources"][0]["text_sample"]
    assert sample["scripts"]["Cyrillic"]["bytes_per_token"] == 1
    assert sample["scripts"]["Latin"]["bytes_per_token"] == len(english) / len(encode(english).ids) > 1.5
    assert check["vocabulary"] == {"size": 300, "used": len({*encode(russian + english).ids}) + 1}  # and EOS
    assert "of 300 ids are in use" in describe(check) and "Cyrillic 1.00 in 6" in describe(check)


def test_a_sample_marks_the_token_boundaries(tmp_path):
    assert "  | a·\\n·é(2)·中(3)·b\n" in describe(prepared(tmp_path, ["a\né中b"])) + "\n"

import pytest
from data.kit import loaded, opened, validation_ids, word_level, write_jsonl

pytestmark = pytest.mark.usefixtures("small_shards")


def test_ids_beyond_16_bits_come_back_unchanged(tmp_path):
    names = {f"w{index}": index for index in range(70_001)}
    tokenizer = loaded(tmp_path / "wide", word_level(names), config={"eos_token_id": 1})
    texts = ["w7 " * 400, "w65535 w65536 w70000", "w8 " * 4000]
    with opened(val=[write_jsonl(tmp_path / "a.jsonl", texts)], tokenizer=tokenizer) as corpus:
        assert validation_ids(corpus) == [7] * 400 + [1, 65_535, 65_536, 70_000, 1] + [8] * 4000 + [1]

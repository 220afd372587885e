import pytest
from data.kit import documents, write_jsonl

from kilnlm.config.data import DataConfig
from kilnlm.data.corpus import survey
from kilnlm.runtime.errors import UserError


def test_the_survey_sizes_the_data_and_finds_what_is_missing(tmp_path):
    text, ids = (
        write_jsonl(tmp_path / "a.jsonl", documents(50)),
        write_jsonl(tmp_path / "b.jsonl", [{"input_ids": [1]}]),
    )
    found = survey(DataConfig(train=text))
    assert found.needs_tokenizer and found.text_bytes == text.stat().st_size
    assert not survey(DataConfig(train=ids)).needs_tokenizer
    with pytest.raises(UserError, match="no file or folder"):
        survey(DataConfig(train=text, val=tmp_path / "missing.txt"))

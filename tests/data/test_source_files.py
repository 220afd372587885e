import pytest
from data.kit import documents, opened, write_jsonl

import kilnlm
from kilnlm.config.data import DataConfig
from kilnlm.data.corpus import survey
from kilnlm.data.readers import file_input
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


def test_a_command_opens_each_cached_file_once(tmp_path, monkeypatch):
    for number, text in enumerate(documents(40)):
        (tmp_path / f"{number}.txt").write_text(text)
    kilnlm.prepare(data=tmp_path, tokenizer="bpe:300")
    detected = []
    detect_format = file_input.detect_format
    monkeypatch.setattr(
        file_input, "detect_format", lambda *args: detected.append(args[1]) or detect_format(*args)
    )
    kilnlm.prepare(data=tmp_path, tokenizer="bpe:300")
    assert len(detected) == len(set(detected)) == 40


STRAY_QUOTES = 'id\ttext\n1\t"One\n2\tTwo\n3\tThree"\n'


@pytest.mark.parametrize(
    ("name", "content", "options", "is_shared"),
    [
        ("a.jsonl", b'{"text": "One"}\n', {}, True),
        ("a.csv", b'id,text\n1,"One, two"\n', {}, True),
        ("a.tsv", b"id\ttext\n1\tOne\n", {}, True),
        ("a.txt", b"caf\xe9", {"encoding": "cp1252"}, True),
        ("a.tsv", STRAY_QUOTES.encode(), {}, False),
        ("a.csv", STRAY_QUOTES.replace("\t", ",").encode(), {}, False),
        ("a.txt", "café".encode(), {"encoding": "cp1252"}, False),
        ("a.txt", b"a" * 300_000 + "café".encode(), {"encoding": "cp1252"}, False),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_versions_share_tokens_only_if_they_read_alike(
    tmp_path, cache_dir, name, content, options, is_shared
):
    (tmp_path / name).write_bytes(content)
    for version in (1, 2):
        with opened(tmp_path / name, pipeline_version=version, **options):
            pass
    assert len(list(cache_dir.glob("tokens-*"))) == (1 if is_shared else 2)

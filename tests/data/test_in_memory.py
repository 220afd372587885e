from pathlib import Path

import pytest
from data.kit import checked, digest_of, with_eos

from kilnlm import UserError
from kilnlm.data.in_memory import with_data_stored


def stored(value):
    return with_data_stored({"data.train": value})["data.train"]


def test_a_list_of_texts_is_stored_under_a_name_that_follows_its_content():
    texts, other_texts = ["one text", "and/or é\nanother"], ["one text", "a changed one"]
    path, other_path = stored(texts), stored(other_texts)
    assert stored(tuple(texts)) == path
    assert checked(path)["digest"] == digest_of(with_eos(texts))
    assert checked(other_path)["digest"] == digest_of(with_eos(other_texts))


@pytest.mark.parametrize("paths", [["missing.txt", "web/"], ["corpos"], ["hf:org/name", "*.jsonl"], "a b"])
def test_what_looks_like_paths_is_not_taken_for_documents(paths):
    assert stored(paths) == paths


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("my notes", "old notes"):
        Path(name).mkdir()
        Path(name, "a.txt").write_text("a note")


def test_globs_with_spaces_are_paths_where_they_match(folder):
    assert stored(["my notes/*.txt", "old notes/*"]) == ["my notes/*.txt", "old notes/*"]


@pytest.mark.parametrize(
    ("strings", "missing"),
    [
        (["wiki", "books"], "wiki"),
        (["my notes/*.md", "old notes/*.md"], "my notes/*.md"),
        (["my notes", "my nots", "other things"], "my nots"),
        ([f"{number}*2={2 * number}" for number in range(200)], "0*2=0"),
    ],
)
def test_a_list_of_either_paths_or_texts_is_refused_with_the_way_out(folder, strings, missing):
    with pytest.raises(UserError, match="may be paths or texts") as refusal:
        stored(strings)
    assert repr(missing) in str(refusal.value) and '{"text": ...}' in str(refusal.value)
    assert checked(stored([{"text": text} for text in strings]))["digest"] == digest_of(with_eos(strings))


@pytest.mark.parametrize(
    "texts",
    [
        [f"name{number}" for number in range(200)],
        [f"// comment {number}" for number in range(200)],
        [f"see {number} at https://example.org/" for number in range(200)],
        ["It is so.", "Is it so?", "."],
        ["ACGT" * 20, "TTGA" * 20],
        ["今天天气很好。", "我们去公园吧。"],
        ["3 * 4 = 12", "1.5 / 3 = 0.5"],
        ["Yes", "See the notes.", "It was and/or is so."],
    ],
)
def test_texts_without_spaces_or_with_slashes_are_documents(texts):
    assert checked(stored(texts))["digest"] == digest_of(with_eos(texts))


def test_a_missing_text_is_named():
    with pytest.raises(UserError, match=r"Item 1 of data\.train is nan"):
        stored(["one text", float("nan"), "another text"])


def test_a_damaged_file_in_the_cache_is_written_again():
    texts = ["the first text", "the second text"]
    Path(stored(texts)).write_text('{"text": "something else"}\n')
    assert checked(stored(texts))["digest"] == digest_of(with_eos(texts))

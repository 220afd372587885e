import pytest
from data.kit import checked, digest_of, with_eos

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

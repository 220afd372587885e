import json

import pytest
from data.kit import digest_of, documents, opened, with_eos, write_jsonl

from kilnlm.cli.data_summary import describe
from kilnlm.data.tokenize import duplicates

pytestmark = pytest.mark.usefixtures("small_shards")


def test_duplicates_and_leaks_are_counted_or_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, "_HASHES_PER_BUCKET", 50)
    texts = documents(300)
    write_jsonl(tmp_path / "train/a.jsonl", texts)
    write_jsonl(tmp_path / "train/b.jsonl", texts[:20] + texts[:5])
    val = write_jsonl(tmp_path / "val.jsonl", [*texts[10:13], "fresh"])
    with opened(tmp_path / "train", val=[val]) as corpus:
        check = corpus.check(32)
    assert (check["duplicates"], check["validation_in_training"], check["documents"]) == (25, 3, 329)
    assert "25 (drop them" in describe(json.loads(json.dumps(check)))
    with opened(tmp_path / "train", drop_duplicates=True) as corpus:
        check = corpus.check(32)
    assert (check["duplicates"], check["skipped"], check["digest"]) == (
        0,
        {"duplicate": 25},
        digest_of(with_eos(texts)),
    )

import os

import pytest
from data.kit import BYTES, TEXTS, checked, kill, prose, start_paused, with_eos, write_jsonl

from kilnlm.data.tokenize import cache
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import load_tokenizer
from kilnlm.tokenizers.byte_level import train_bpe

pytestmark = pytest.mark.usefixtures("small_shards", "cache_dir")


def test_a_changed_file_tokenizer_or_option_never_reuses_a_store(tmp_path, cache_dir):
    path = write_jsonl(tmp_path / "a.jsonl", ["first <|endoftext|>", "b", "b"])
    changes = [{}, {"marks": "none"}, {"min_chars": 2}, {"max_rows": 2}, {"parse_special_tokens": True}]
    digests = [checked(path, **options)["digest"] for options in changes]
    digests.append(checked(path, train_bpe([prose(99)], 270))["digest"])
    stat = path.stat()
    os.utime(write_jsonl(path, ["FIRST <|endoftext|>", "b", "b"]), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    digests.append(checked(path)["digest"])
    assert len(set(digests)) == len(cache.list_entries(cache_dir)) == 7
    checked(path, BYTES, workers=1, mask_documents=True, layout="rows", stream=True)
    assert len(cache.list_entries(cache_dir)) == 7


def test_clearing_spares_what_is_in_use_and_what_is_not_ours(four_files, cache_dir, capsys):
    checked(four_files / "0.jsonl")
    (unused,) = cache.list_entries(cache_dir)
    assert (
        "0.jsonl" in unused.description
        and unused.bytes > 2 * len(with_eos(TEXTS[:300]))
        and not unused.in_use
    )
    theirs = [
        write_jsonl(cache_dir / name / "entry.jsonl", ["keep"]) for name in ("notes", "tokens-" + "0" * 20)
    ]
    process = start_paused(four_files / "1.jsonl", 2)
    with pytest.raises(UserError, match=r"no entry \.\./data"):
        cache.clear(cache_dir, [unused.name, "../data"])
    assert cache.clear(cache_dir) == [unused] and "a running job uses it" in capsys.readouterr().err
    kill(process)
    (left,) = cache.list_entries(cache_dir)
    assert cache.clear(cache_dir, [left.name]) == [left] and cache.list_entries(cache_dir) == []
    assert all(path.exists() for path in theirs)


def test_the_option_beats_the_environment(cache_dir, tmp_path):
    assert cache.cache_folder(None) == cache_dir and cache.cache_folder(str(tmp_path)) == tmp_path
    assert cache.list_entries(cache_dir) == [] and not cache_dir.exists()


def test_a_change_of_the_split_or_of_deduplication_never_reuses_a_store(four_files):
    path = write_jsonl(four_files / "0.jsonl", TEXTS[:300] * 2)
    small, large = (checked(path, val_fraction=fraction) for fraction in (0.1, 0.2))
    assert large["validation_tokens"] > 1.5 * small["validation_tokens"]
    assert checked(path, val_fraction=0.1, drop_duplicates=True)["documents"] == 300


def test_entries_have_the_names_that_the_release_gave_them(cache_dir):
    checked("copy-paste:rows=50", load_tokenizer("byt5"), val_fraction=0.1, max_rows=40)
    assert [entry.name for entry in cache.list_entries(cache_dir)] == ["tokens-d0db47936121a7bec637"]

import os
import shutil

import pytest
from data.kit import BYTES, DAMAGES, TEXTS, checked, kill, prose, start_paused, with_eos, write_jsonl

import kilnlm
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


def prepared(path):
    return kilnlm.prepare(data=path, tokenizer="bpe:270", **{"data.drop_duplicates": True})


@pytest.mark.parametrize("damage", DAMAGES)
def test_any_damaged_file_is_made_again_and_blocks_nothing(damage, tmp_path, cache_dir):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS[:50] * 2)
    whole = prepared(path)
    names = [
        file.relative_to(cache_dir) for file in cache_dir.rglob("*") if file.is_file() and file.stat().st_size
    ]
    assert {name.suffix for name in names} == {".json", ".shard", ".kilnlm"}
    pristine = shutil.copytree(cache_dir, tmp_path / "pristine")
    for name in names:
        DAMAGES[damage](cache_dir / name)
        assert prepared(path) == whole, name
        shutil.copytree(pristine, cache_dir, dirs_exist_ok=True)
    for name in names:
        if name.suffix != ".shard" or damage != "missing":
            DAMAGES[damage](cache_dir / name)
    assert len(cache.clear(cache_dir)) >= 1 and not list(cache_dir.glob("token*/*.json"))
    assert not list(cache_dir.rglob("*.shard"))


@pytest.mark.parametrize(
    "name", ["tokens-*/part-000000/000000.shard", "tokens-*/entry.json", "*/tokenizer/tokenizer.json"]
)
def test_a_folder_in_place_of_a_file_is_named(name, tmp_path, cache_dir):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS[:50])
    prepared(path)
    (file,) = cache_dir.glob(name)
    file.unlink()
    file.mkdir()
    with pytest.raises(UserError, match=f"{file}.*(Delete it|Move it away)"):
        prepared(path)


def test_clearing_leaves_a_foreign_file_inside_an_entry(four_files, cache_dir):
    checked(four_files)
    (partition,) = cache_dir.glob("*/part-000001")
    notes = write_jsonl(partition / "notes.jsonl", ["keep"])
    assert len(cache.clear(cache_dir)) == 1 and cache.list_entries(cache_dir) == []
    assert [file for file in partition.parent.rglob("*") if file.is_file()] == [notes]


@pytest.mark.parametrize("damage", ["missing", "empty", "zeroed"])
def test_damaged_data_from_python_is_refused_by_name(damage, cache_dir):
    kilnlm.prepare(data=TEXTS[:50], tokenizer="bytes")
    (path,) = cache_dir.glob("given-*/texts.jsonl")
    assert kilnlm.prepare(data=path, tokenizer="bytes")["documents"] == 50
    DAMAGES[damage](path)
    with pytest.raises(UserError, match=f"{path}.*Give the same data again"):
        kilnlm.prepare(data=path, tokenizer="bytes")

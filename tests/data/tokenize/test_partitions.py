import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from data.kit import (
    TEXTS,
    checked,
    digest_of,
    kill,
    prose,
    start_paused,
    with_eos,
    write_jsonl,
    zero_the_middle,
)

from kilnlm.data.readers.file_input import FileInput
from kilnlm.data.readers.records import PIECE_CHARS
from kilnlm.data.tokenize import partitions
from kilnlm.runtime.files import UNFINISHED

pytestmark = pytest.mark.usefixtures("small_shards", "cache_dir")


def test_after_a_kill_only_the_current_file_is_read_again(four_files, cache_dir, monkeypatch):
    write_jsonl(four_files / "4.jsonl", [*TEXTS[:7], "last"])
    kill(start_paused(four_files, 14, '{"drop_duplicates": true}'))
    written = {path: path.stat().st_ino for path in cache_dir.rglob("*.shard")}
    read, records = [], FileInput.records
    monkeypatch.setattr(FileInput, "records", lambda self: read.append(self.name[-7:]) or records(self))
    check = checked(four_files, drop_duplicates=True)
    assert check["digest"] == digest_of(with_eos([*TEXTS, "last"])) and check["skipped"] == {"duplicate": 7}
    assert len(written) == 13 and all(path.stat().st_ino == inode for path, inode in written.items())
    assert read == ["2.jsonl", "3.jsonl", "4.jsonl"]


def test_a_kill_inside_a_long_document_loses_nothing(tmp_path):
    texts = ["before", (prose(2000) * 400)[: 3 * PIECE_CHARS], "after"]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    kill(start_paused(path, 3))
    check = checked(path)
    assert check == checked(path, cache_dir=str(tmp_path / "unbroken"))
    assert check["documents"] == 3 and check["lengths"]["max"] == len(texts[1].encode()) + 1


@pytest.mark.parametrize("dies", [False, True])
def test_processes_split_the_files_and_take_over_from_a_dead_one(dies, four_files, cache_dir):
    other, expected = start_paused(four_files, 2), digest_of(with_eos(TEXTS))
    with ThreadPoolExecutor(1) as pool:
        ours = pool.submit(checked, four_files)
        while not (list(cache_dir.glob("*/part-000003/000003.shard")) or ours.done()):
            pass
        assert not ours.done() and len(list(cache_dir.glob("*/part-000000/*.shard"))) == 1
        if dies:
            kill(other)
        else:
            digest, written = other.communicate("\n")[0].split()
            assert digest == expected and int(written) < len(list(cache_dir.rglob("*.shard"))) / 2
        assert ours.result()["digest"] == expected


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 3000), lambda path: path.write_bytes(b"")])
def test_a_damaged_shard_is_made_again(damage, four_files, cache_dir, capsys):
    first = checked(four_files)
    damage(next(cache_dir.glob("*/part-000001/000001.shard")))
    assert checked(four_files) == first and capsys.readouterr().err.count("is damaged") == 1


def test_the_next_writer_removes_the_half_written_shard_of_a_dead_one(four_files, cache_dir):
    kill(start_paused(four_files, 2))
    (partition,) = cache_dir.glob("*/part-000000")
    draft = partition / f".000001.shard.0123abcd{UNFINISHED}"
    draft.write_bytes(b"half")
    checked(four_files)
    assert not draft.exists()


@pytest.mark.parametrize("has_checksums", [True, False])  # release 0.1.0 wrote none
@pytest.mark.parametrize("always_verified", [0, 10**9])
@pytest.mark.parametrize("stream", [False, True])
def test_a_partly_zeroed_shard_is_made_again(
    has_checksums, always_verified, stream, four_files, cache_dir, monkeypatch
):
    monkeypatch.setattr(partitions, "ALWAYS_VERIFIED_BYTES", always_verified)
    first = checked(four_files)
    if not has_checksums:
        for path in cache_dir.rglob("*.kilnlm"):
            path.unlink()
    zero_the_middle(next(cache_dir.glob("*/part-000000/000001.shard")))
    assert checked(four_files, stream=stream) == first


def test_a_start_reads_no_untouched_shard_of_a_large_cache(four_files, cache_dir, monkeypatch):
    monkeypatch.setattr(partitions, "ALWAYS_VERIFIED_BYTES", 1)
    checked(four_files)
    for path in cache_dir.rglob("*.kilnlm"):
        path.unlink()
    checked(four_files)  # gives the shards of release 0.1.0 their checksums
    read, verify = [], partitions.read_shard
    monkeypatch.setattr(
        partitions, "read_shard", lambda *args, **keys: read.append(keys["verify"]) or verify(*args, **keys)
    )
    checked(four_files)
    assert len(read) > 10 and read.count(True) == 1

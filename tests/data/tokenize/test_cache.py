import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from data.kit import BYTES, digest_of, documents, marked, opened, prose, shrink, start_python, write_jsonl

from kilnlm.data.readers import PIECE_CHARS
from kilnlm.data.readers.inputs import FileInput
from kilnlm.data.tokenize import cache
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers.byte_level import train_bpe

TEXTS = documents(1200)
# Prepares its first argument, and stops for a line of input before it writes its n-th shard.
PAUSING = """
from kilnlm.data.store.shards import ShardWriter
write, written = ShardWriter.write, []
def pausing(self, path):
    written.append(path)
    if len(written) == int(sys.argv[2]):
        print("paused", flush=True)
        input()
    write(self, path)
ShardWriter.write = pausing
with opened(sys.argv[1], **json.loads(sys.argv[3])) as corpus:
    print(corpus.check(32)["digest"], len(written))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shrink(monkeypatch.setattr)
    monkeypatch.setenv("KILNLM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def files(tmp_path):
    for number in range(4):
        write_jsonl(tmp_path / f"data/{number}.jsonl", TEXTS[number * 300 :][:300])
    return tmp_path / "data"


def checked(path, *args, **options):
    with opened(path, *args, **options) as corpus:
        return corpus.check(32)


def paused(path, shard, options="{}"):
    process = start_python(PAUSING, path, shard, options)
    assert process.stdout.readline() == "paused\n"
    return process


def kill(process):
    process.send_signal(signal.SIGKILL)
    process.communicate()


def test_a_changed_file_tokenizer_or_option_never_reuses_a_store(tmp_path, folder):
    path = write_jsonl(tmp_path / "a.jsonl", ["first <|endoftext|>", "b", "b"])
    changes = [{}, {"marks": "none"}, {"min_chars": 2}, {"max_rows": 2}, {"parse_special_tokens": True}]
    digests = [checked(path, **options)["digest"] for options in changes]
    digests.append(checked(path, train_bpe([prose(99)], 270))["digest"])
    stat = path.stat()
    os.utime(write_jsonl(path, ["FIRST <|endoftext|>", "b", "b"]), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    digests.append(checked(path)["digest"])
    assert len(set(digests)) == len(cache.list_entries(folder)) == 7
    checked(path, BYTES, workers=1, mask_documents=True, layout="rows", stream=True)
    assert len(cache.list_entries(folder)) == 7


def test_after_a_kill_only_the_current_file_is_read_again(files, folder, monkeypatch):
    write_jsonl(files / "4.jsonl", [*TEXTS[:7], "last"])
    kill(paused(files, 14, '{"drop_duplicates": true}'))
    written = {path: path.stat().st_ino for path in folder.rglob("*.shard")}
    read, records = [], FileInput.records
    monkeypatch.setattr(FileInput, "records", lambda self: read.append(self.name[-7:]) or records(self))
    check = checked(files, drop_duplicates=True)
    assert check["digest"] == digest_of(marked([*TEXTS, "last"])) and check["skipped"] == {"duplicate": 7}
    assert len(written) == 13 and all(path.stat().st_ino == inode for path, inode in written.items())
    assert read == ["2.jsonl", "3.jsonl", "4.jsonl"]


def test_a_kill_inside_a_long_document_loses_nothing(tmp_path):
    texts = ["before", (prose(2000) * 400)[: 3 * PIECE_CHARS], "after"]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    kill(paused(path, 3))
    check = checked(path)
    assert check == checked(path, cache_dir=str(tmp_path / "unbroken"))
    assert check["documents"] == 3 and check["lengths"]["max"] == len(texts[1].encode()) + 1


@pytest.mark.parametrize("dies", [False, True])
def test_processes_split_the_files_and_take_over_from_a_dead_one(dies, files, folder):
    other, expected = paused(files, 2), digest_of(marked(TEXTS))
    with ThreadPoolExecutor(1) as pool:
        ours = pool.submit(checked, files)
        while not (list(folder.glob("*/part-000003/000003.shard")) or ours.done()):
            pass
        assert not ours.done() and len(list(folder.glob("*/part-000000/*.shard"))) == 1
        if dies:
            kill(other)
        else:
            digest, written = other.communicate("\n")[0].split()
            assert digest == expected and int(written) < len(list(folder.rglob("*.shard"))) / 2
        assert ours.result()["digest"] == expected


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 3000), lambda path: path.write_bytes(b"")])
def test_a_damaged_shard_is_made_again(damage, files, folder, capsys):
    first = checked(files)
    damage(next(folder.glob("*/part-000001/000001.shard")))
    assert checked(files) == first and capsys.readouterr().err.count("is damaged") == 1


def test_clearing_spares_what_is_in_use_and_what_is_not_ours(files, folder, capsys):
    checked(files / "0.jsonl")
    (unused,) = cache.list_entries(folder)
    assert (
        "0.jsonl" in unused.description and unused.bytes > 2 * len(marked(TEXTS[:300])) and not unused.in_use
    )
    theirs = [
        write_jsonl(folder / name / "entry.jsonl", ["keep"]) for name in ("notes", "tokens-" + "0" * 20)
    ]
    process = paused(files / "1.jsonl", 2)
    with pytest.raises(UserError, match=r"no entry \.\./data"):
        cache.clear(folder, [unused.name, "../data"])
    assert cache.clear(folder) == [unused] and "a running job uses it" in capsys.readouterr().err
    kill(process)
    (left,) = cache.list_entries(folder)
    assert cache.clear(folder, [left.name]) == [left] and cache.list_entries(folder) == []
    assert all(path.exists() for path in theirs)


def test_the_option_beats_the_environment(folder, tmp_path):
    assert cache.cache_folder(None) == folder and cache.cache_folder(str(tmp_path)) == tmp_path
    assert cache.list_entries(folder) == [] and not folder.exists()

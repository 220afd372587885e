import os

import pytest

from kilnlm import UserError
from kilnlm.runtime import files


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "a.txt"
    files.write_text(path, "old")
    with pytest.raises(ZeroDivisionError), files.atomic_file(path) as file:
        file.write(b"new")
        raise ZeroDivisionError
    assert (path.read_text(), names_in(tmp_path)) == ("old", ["a.txt"])


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "model"
    with files.atomic_folder(path) as folder:
        (folder / "old").touch()
    with pytest.raises(ZeroDivisionError), files.atomic_folder(path) as folder:
        (folder / "failed").touch()
        raise ZeroDivisionError
    assert (names_in(path), names_in(tmp_path)) == (["old"], ["model"])
    with files.atomic_folder(path) as folder:
        (folder / "new").touch()
    assert (names_in(path), names_in(tmp_path)) == (["new"], ["model"])


def test_content_reaches_the_disk_before_its_name_and_the_name_after(tmp_path, monkeypatch):
    """What a power cut would show, and killing a process cannot."""
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists()))
    )

    path = tmp_path / "a.txt"
    files.write_text(path, "text")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]

    synced.clear()
    path = tmp_path / "model"
    with files.atomic_folder(path) as folder:
        (folder / "weights").touch()
    weights, model, parent = (one.stat().st_ino for one in (path / "weights", path, tmp_path))
    assert synced == [(weights, False), (model, False), (parent, True)]


def test_a_sweep_takes_only_what_killed_writers_left(tmp_path):
    (tmp_path / ".model.1234.unfinished").mkdir()
    for name in (".model.1234.unfinished/weights", ".a.txt.1234.unfinished", "notes.unfinished", ".lock"):
        (tmp_path / name).touch()
    files.remove_unfinished(tmp_path)
    assert names_in(tmp_path) == [".lock", "notes.unfinished"]


def test_a_checksum_covers_every_block_of_a_file(tmp_path):
    content = bytes(5 * 2**20) + b"end"
    (tmp_path / "a").write_bytes(content)
    assert files.checksum(tmp_path / "a") == files.checksum(content) != files.checksum(content[:-1] + b"D")


@pytest.mark.parametrize(("text", "message"), [('{"a": ', "not valid JSON"), ("[1]", "one JSON object")])
def test_a_bad_json_file_is_named(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=rf"a\.json.*{message}"):
        files.read_json(tmp_path / "a.json")

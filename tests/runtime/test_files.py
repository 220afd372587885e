import os

import pytest

from kilnlm import UserError
from kilnlm.runtime import files


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "a.txt"
    files.write_text(path, "old")
    with pytest.raises(ZeroDivisionError), files.atomic_file(path, named_by_user=True) as file:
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
    with files.atomic_folder(path, replaces=["old"]) as folder:
        (folder / "new").touch()
    assert (names_in(path), names_in(tmp_path)) == (["new"], ["model"])


def test_a_file_that_is_not_ours_is_replaced_only_when_the_user_names_it(tmp_path):
    path = tmp_path / "results.json"
    path.write_text('{"accuracy": 1}')
    with pytest.raises(UserError, match=r"results\.json was not written by kilnlm"):
        files.write_json(path, {})
    files.remove_file(path)
    assert path.read_text() == '{"accuracy": 1}'
    with files.atomic_file(path, named_by_user=True) as file:
        file.write(b"new")
    assert path.read_text() == "new"


def test_publishing_into_a_folder_keeps_its_other_files_and_those_in_the_way(tmp_path):
    path = tmp_path / "model"
    path.mkdir()
    (path / "notes.txt").write_text("notes")
    (path / "README.md").write_text("my card")
    with files.atomic_folder(path) as folder:
        (folder / "README.md").write_text("a new card")
    (aside,) = tmp_path.glob("replaced-model-*")
    assert (aside / "README.md").read_text() == "my card"
    assert {file.name: file.read_text() for file in path.iterdir()} == {
        "notes.txt": "notes",
        "README.md": "a new card",
    }


def test_removing_a_checkpoint_leaves_what_the_user_put_in_it(tmp_path):
    folder = tmp_path / "step-00000001"
    (folder / "eval").mkdir(parents=True)
    for name in ("weights-00000.safetensors", "state.json", "notes.txt", "eval/state.json"):
        (folder / name).touch()
    files.remove_folder(folder)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [
        "eval",
        "notes.txt",
        "state.json",
        "step-00000001",
    ]
    assert (folder / "eval/state.json").exists()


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
    (tmp_path / ".model.1234abcd.unfinished").mkdir()
    for name in (
        ".model.1234abcd.unfinished/weights",
        ".a.txt.1234abcd.unfinished",
        ".notes.unfinished",
        ".lock",
    ):
        (tmp_path / name).touch()
    files.remove_unfinished(tmp_path)
    assert names_in(tmp_path) == [".lock", ".notes.unfinished"]


def test_a_checksum_covers_every_block_of_a_file(tmp_path):
    content = bytes(5 * 2**20) + b"end"
    (tmp_path / "a").write_bytes(content)
    assert files.checksum(tmp_path / "a") == files.checksum(content) != files.checksum(content[:-1] + b"D")


@pytest.mark.parametrize(("text", "message"), [('{"a": ', "not valid JSON"), ("[1]", "one JSON object")])
def test_a_bad_json_file_is_named(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=rf"a\.json.*{message}"):
        files.read_json(tmp_path / "a.json")

import json
import shutil

import pytest

from kilnlm.runs.checkpoints import Checkpoint, list_checkpoints, prune_checkpoints


@pytest.mark.parametrize(
    ("keep", "protected", "extra", "left"),
    [
        (2, [], [], [5, 6]),
        (2, [1, None], [], [1, 5, 6]),
        (2, [], [4, 6], [3, 5, 6]),
        (None, [2], [2, 4], [1, 2, 3, 5, 6]),
    ],
)
def test_pruning_keeps_the_last_regular_the_protected_and_the_newest(tmp_path, keep, protected, extra, left):
    for step in range(1, 7):
        Checkpoint.at(tmp_path, step).path.mkdir()
        (Checkpoint.at(tmp_path, step).path / "weights-00000.safetensors").touch()
    prune_checkpoints(tmp_path, keep, protected, extra)
    assert [checkpoint.step for checkpoint in list_checkpoints(tmp_path)] == left


@pytest.fixture
def checkpoint(trained, tmp_path):
    return Checkpoint(shutil.copytree(trained / "checkpoints/step-00000080", tmp_path / "step-00000080"))


def test_a_flipped_bit_in_any_file_is_found(checkpoint):
    assert checkpoint.find_damage() is None
    for file in checkpoint.path.iterdir():
        intact = file.read_bytes()
        middle = len(intact) // 2
        file.write_bytes(intact[:middle] + bytes([intact[middle] ^ 1]) + intact[middle + 1 :])
        assert file.name in checkpoint.find_damage()
        found_by_rank = [checkpoint.find_damage(slice(rank, None, 2)) for rank in range(2)]
        assert any(found_by_rank)
        file.write_bytes(intact)


def test_a_changed_version_is_damage_and_not_a_newer_release(checkpoint):
    manifest = checkpoint.path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    assert checkpoint.find_damage() == "manifest.json does not match its checksum"

"""A checkpoint holds the values at the time of `save`, however late the writer gets to them."""

import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch
from running import stopped
from safetensors.torch import load_file

import kilnlm
from kilnlm.runs import checkpoint_saver
from kilnlm.runs.checkpoint_saver import AsyncCheckpointSaver, CheckpointContents
from kilnlm.runs.checkpoints import Checkpoint, list_checkpoints
from kilnlm.runtime.distributed import World

PATIENCE_SECONDS = 60  # reached only when a test fails


class SlowWriter:
    """Holds the writer's thread at its first tensor until the training thread waits for it."""

    def __init__(self, monkeypatch, *, has_taken_a_tensor):
        self.is_held = threading.Event()
        may_go_on = threading.Event()
        write_tensors = checkpoint_saver.write_tensors
        wait = AsyncCheckpointSaver.wait

        def hold():
            self.is_held.set()
            assert may_go_on.wait(PATIENCE_SECONDS)

        def write_slowly(path, specs, fetch, metadata):
            def fetch_slowly(name):
                if not has_taken_a_tensor:
                    hold()
                tensor = fetch(name)
                hold()
                return tensor

            return write_tensors(path, specs, fetch_slowly, metadata)

        def let_go_and_wait(saver):
            may_go_on.set()
            wait(saver)
            may_go_on.clear()

        monkeypatch.setattr(checkpoint_saver, "write_tensors", write_slowly)
        monkeypatch.setattr(AsyncCheckpointSaver, "wait", let_go_and_wait)


@pytest.fixture
def saver(tmp_path):
    with closing(
        AsyncCheckpointSaver(tmp_path / "checkpoints", World(torch.device("cpu")), PATIENCE_SECONDS)
    ) as saver:
        yield saver


def make_tensors():
    return {
        "weights": {"first": torch.arange(6.0).view(2, 3), "second": torch.ones(4)},
        "optimizer": {"momentum": torch.full((2, 3), 0.5)},
    }


def as_contents(tensors, describe=lambda folder: None):
    shards = {kind: {name: (0, tensor) for name, tensor in named.items()} for kind, named in tensors.items()}
    return CheckpointContents(shards, describe, lambda: None)


def take_optimizer_step(tensors):
    for named in tensors.values():
        for tensor in named.values():
            tensor.add_(100)


def read_tensors(checkpoint):
    assert checkpoint.find_damage() is None
    return {
        kind: load_file(checkpoint.path / f"{kind}-00000.safetensors") for kind in ("weights", "optimizer")
    }


@pytest.mark.parametrize(
    ("has_taken_a_tensor", "has_memory"),
    [(False, True), (True, True), (False, False)],
    ids=["copied at release", "taken while live", "too little memory to copy"],
)
def test_a_change_after_release_does_not_reach_the_disk(saver, monkeypatch, has_taken_a_tensor, has_memory):
    writer = SlowWriter(monkeypatch, has_taken_a_tensor=has_taken_a_tensor)
    if not has_memory:
        monkeypatch.setattr(checkpoint_saver, "free_memory", lambda *_: 100)  # the tensors have 64 bytes
    checkpoint = Checkpoint.at(saver.folder, 7)
    tensors = make_tensors()

    saver.save(7, as_contents(tensors))
    assert writer.is_held.wait(PATIENCE_SECONDS)
    saver.release()
    has_waited_for_the_writer = checkpoint.path.exists()
    take_optimizer_step(tensors)
    saver.wait()

    torch.testing.assert_close(read_tensors(checkpoint), make_tensors(), rtol=0, atol=0)
    assert has_waited_for_the_writer == (not has_memory)


def test_the_trainer_releases_the_tensors_before_it_updates_them(tiny, tmp_path, monkeypatch):
    keys = tiny | {"checkpoint.every": 4, "checkpoint.keep": "all"}
    stopped(keys | {"out": str(tmp_path / "stopped")}, 4)  # no update follows this save
    SlowWriter(monkeypatch, has_taken_a_tensor=False)
    kilnlm.train(keys)
    written_late, written_at_once = (
        read_tensors(Checkpoint.at(Path(run, "checkpoints"), 4))
        for run in (keys["out"], tmp_path / "stopped")
    )
    torch.testing.assert_close(written_late, written_at_once, rtol=0, atol=0)


def test_tensors_that_are_not_finite_are_never_published(saver, capsys):
    tensors = make_tensors()
    tensors["optimizer"]["momentum"][1, 2] = torch.inf
    saver.save(1, as_contents(tensors))
    saver.wait()
    assert "momentum is not finite" in capsys.readouterr().err
    assert list(saver.folder.iterdir()) == []


def test_a_failed_save_is_raised_by_a_later_release(saver):
    def fill_the_disk(folder):
        raise OSError(28, "No space left on device")

    saver.save(1, as_contents(make_tensors(), describe=fill_the_disk))
    saver._pending_save.exception(PATIENCE_SECONDS)
    with pytest.raises(kilnlm.KilnError, match="No space left on device"):
        saver.release()
    assert list(saver.folder.iterdir()) == []


def test_rank_zero_publishes_nothing_without_every_ranks_shard(tmp_path):
    class FirstOfTwo:
        rank = 0
        size = 2
        is_rank_zero = True
        device = torch.device("cpu")

    with closing(AsyncCheckpointSaver(tmp_path, FirstOfTwo(), timeout=0)) as saver:
        saver.save(1, as_contents(make_tensors()))
        with pytest.raises(kilnlm.KilnError, match="Rank 1 did not write its part"):
            saver.wait()
    assert list_checkpoints(tmp_path) == []

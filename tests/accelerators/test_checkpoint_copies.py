"""A device's checkpoint holds the values at the time of `save`, and only the training thread fetches them."""

import gc
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import stand_in
import torch
from safetensors.torch import load_file
from stand_in import shim

from kilnlm.runs import checkpoint_saver
from kilnlm.runs.checkpoint_saver import AsyncCheckpointSaver, CheckpointContents
from kilnlm.runs.checkpoints import Checkpoint
from kilnlm.runtime import notices
from kilnlm.runtime.distributed import World

PATIENCE_SECONDS = 60  # reached only when a test fails


def make_tensors(added=0):
    """None of them is near a power of two in size, nor are all together."""
    tensors = {f"matrix{index}": torch.arange(2100.0).view(30, 70) + index for index in range(32)}
    tensors |= {"transposed": tensors["matrix0"].T, "count": torch.tensor(3), "half": torch.ones(3).half()}
    return {name: tensor + added for name, tensor in tensors.items()}


def on_device():
    device = torch.accelerator.current_accelerator()
    return torch.device(device.type, 0), {name: tensor.to(device) for name, tensor in make_tensors().items()}


def as_contents(tensors):
    shards = {"weights": {name: (0, tensor) for name, tensor in tensors.items()}}
    return CheckpointContents(shards, lambda folder: None, lambda: None)


def assert_saved(folder, step, added):
    checkpoint = Checkpoint.at(folder, step)
    assert checkpoint.find_damage() is None
    saved = load_file(checkpoint.path / "weights-00000.safetensors")
    torch.testing.assert_close(saved, make_tensors(added), rtol=0, atol=0)


def take_step(saver, tensors):
    tensors["matrix0"].sum()  # the forward pass reads the weights beside the copy
    saver.release()
    for tensor in tensors.values():
        tensor.add_(1)


def save_twice(folder, can_pin=True, free_bytes=2**40):
    """Returns the record of each save with the step after it, the pinned bytes by then, and the notices."""
    device, tensors = on_device()
    records, pinned = [], []
    gc.collect()
    pinned_before = shim.pinned_bytes()
    notices.start()
    with ExitStack() as stack:
        saver = stack.enter_context(closing(AsyncCheckpointSaver(folder, World(device), PATIENCE_SECONDS)))
        stack.enter_context(patch.object(checkpoint_saver, "free_memory", lambda *_: free_bytes))
        if not can_pin:
            stack.enter_context(shim.refusing_to_pin())
        for step in range(2):
            with stand_in.recording() as record:
                saver.save(step, as_contents(tensors))
                take_step(saver, tensors)
            records.append(record)
            pinned.append(shim.pinned_bytes() - pinned_before)
            saver.wait()
    return records, pinned, [notice.text for notice in notices.collected()]


def test_on_cuda_a_side_stream_copies_to_pinned_memory_and_the_host_waits_for_nothing(h100, tmp_path):
    (records, pinned, told), whole = h100.run(save_twice, tmp_path)
    for step, record in enumerate(records):
        assert_saved(tmp_path, step, added=step)
        assert record.syncs == []
        (side_stream,) = {transfer.stream for transfer in record.transfers}
        assert side_stream != 0
        assert all(transfer.pinned for transfer in record.transfers)
        assert record.stream_waits == [(side_stream, 0), (0, side_stream)]
    needed = sum(tensor.nbytes for tensor in make_tensors().values())
    assert needed <= pinned[0] == pinned[1] < 1.25 * needed
    assert (whole.threads, told) == ({"MainThread"}, [])


@pytest.mark.parametrize(
    ("card", "shortage", "reason"),
    [
        ("h100", {"can_pin": False}, "the driver refused"),
        ("h100", {"free_bytes": 1000}, "too little free memory"),
        ("mac", {}, None),
        ("mac", {"free_bytes": 1000}, None),
    ],
)
def test_without_pinned_memory_the_training_thread_copies(request, tmp_path, card, shortage, reason):
    (_, pinned, told), whole = request.getfixturevalue(card).run(save_twice, tmp_path, **shortage)
    assert_saved(tmp_path, 0, added=0)
    assert_saved(tmp_path, 1, added=1)
    assert (whole.threads, pinned) == ({"MainThread"}, [0, 0])
    assert [reason in text for text in told] == ([True] if reason else [])


def train_on_after_a_save(folder):
    device, tensors = on_device()
    with closing(AsyncCheckpointSaver(folder, World(device), PATIENCE_SECONDS)) as saver:
        saver.save(0, as_contents(tensors))
        for _ in range(2):
            take_step(saver, tensors)
        saver._writer.shutdown()  # lets the writer finish, which `wait` would also start


def test_on_cuda_the_writer_starts_within_two_steps(h100, tmp_path):
    h100.run(train_on_after_a_save, tmp_path)
    assert_saved(tmp_path, 0, added=0)


def drop_the_model_during_a_save(folder):
    device, tensors = on_device()
    with closing(AsyncCheckpointSaver(folder, World(device), PATIENCE_SECONDS)) as saver:
        saver.save(0, as_contents(tensors))
        tensors.clear()


def test_tensors_may_be_freed_while_they_are_being_copied(h100, tmp_path):
    """The stand-in raises if their memory could be given out again under the copy."""
    h100.run(drop_the_model_during_a_save, tmp_path)
    assert list(tmp_path.iterdir()) == []


def save_as_first_of_two_ranks(folder):
    device, tensors = on_device()
    world = SimpleNamespace(device=device, rank=0, size=2, local_size=2, is_rank_zero=True)
    with (
        patch.object(checkpoint_saver, "free_memory", lambda *_: 1000),
        closing(AsyncCheckpointSaver(folder, world, PATIENCE_SECONDS)) as saver,
    ):
        saver.save(0, as_contents(tensors))
        written = [file.name for file in Path(folder).rglob("*.safetensors")]
        take_step(saver, tensors)
    return written


def test_a_rank_that_is_short_of_memory_writes_at_once_but_does_not_wait_for_the_others(h100, tmp_path):
    """They may start writing only after the next step, whose collectives need this rank."""
    assert h100.run(save_as_first_of_two_ranks, tmp_path)[0] == ["weights-00000.safetensors"]

"""What real ranks send each other and work on, and how long they wait."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from running import TINY, losses, rows

BLOCKS = 3
SAMPLE_TOKENS = 5
STEPS = 2
BLOCK_SHAPES = [[32, 32]] * 2 + [[16, 32]] * 2 + [[32, 48]] * 3
BLOCK_BYTES = 4 * sum(short * long for short, long in BLOCK_SHAPES)


@pytest.fixture(scope="module")
def folder(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("collectives")
    keys = TINY | {
        "data": str(corpus),
        "model.num_hidden_layers": BLOCKS,
        "model.intermediate_size": 48,
        "train.stop_at_step": STEPS,
        "train.shard_size": 2,
        "train.micro_batch_size": 2,
        "eval.every": 1,
        "eval.max_tokens": 32,
        "log.prompts": ["the"],
        "log.sample_tokens": SAMPLE_TOKENS,
    }
    script = Path(__file__).with_name("observed_ranks.py")
    room_for_two_blocks = str(5 * BLOCK_BYTES)
    with subprocess.Popen(
        [sys.executable, script, folder, json.dumps(keys), room_for_two_blocks], stdin=subprocess.PIPE
    ) as ranks:
        ranks.wait(300)
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "hsdp"])
def test_each_matrix_is_orthogonalised_once_and_the_ranks_share_the_flops(seen, layout):
    def flops(short, long):
        return 4 * short**2 * long + 2 * short**3

    matrices = [rank[layout]["matrices"] for rank in seen]
    assert sorted(shape for shapes in matrices for shape in shapes) == sorted(BLOCK_SHAPES * BLOCKS * STEPS)
    work = [sum(flops(*shape) for shape in shapes) / STEPS for shapes in matrices]
    assert max(work) - min(work) <= flops(32, 48)


def test_updates_too_small_for_fp16_are_exchanged_and_orthogonalised_in_half_precision(seen):
    assert all(error < 0.08 for rank in seen for error in rank["half_precision_errors"])


@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
def test_an_evaluation_with_a_sample_gathers_the_model_once(seen, layout):
    for rank in seen:
        assert rank[layout]["all_gathers"] == [BLOCKS + 1] * STEPS
        assert rank[layout]["is_sharded_again"]


def test_blocks_for_which_one_rank_has_no_room_are_gathered_for_each_pass(seen, folder):
    passes = SAMPLE_TOKENS + 2  # and one each for the model's metrics and for validation
    for rank in seen:
        assert rank["cramped"]["all_gathers"] == [BLOCKS + passes] * STEPS
    assert any("log.sample_tokens" in notice for notice in seen[0]["cramped"]["notices"])
    assert rows(folder / "cramped/samples.jsonl") == rows(folder / "fsdp/samples.jsonl")
    assert losses(folder / "cramped") == losses(folder / "fsdp")


def test_hsdps_groups_give_up_on_a_stuck_rank_after_the_timeout(seen):
    assert seen[-1]["error"] == "The others gave up."
    for rank in seen[:-1]:
        assert "lost contact" in rank["error"] and "train.timeout" in rank["error"]

import pytest
from running import chosen

import kilnlm


@pytest.mark.parametrize(
    ("width", "devices", "parallel", "shard_size"),
    [(1024, 16, "ddp", None), (4096, 8, "fsdp", None), (4096, 16, "hsdp", 8), (8192, 64, "fsdp", None)],
)
def test_the_least_sharding_that_fits(width, devices, parallel, shard_size):
    values = chosen(gpu="H100", devices=devices, model={"hidden_size": width}, train={"tokens": 1e11})
    assert (values["train.parallel"], values.get("train.shard_size")) == (parallel, shard_size)


def test_a_shard_size_must_divide_the_ranks():
    with pytest.raises(kilnlm.UserError, match="does not divide the 8 ranks"):
        kilnlm.plan("apex-350m", gpu="H100", devices=8, train={"parallel": "hsdp", "shard_size": 3})


def test_precision_compilation_and_the_micro_batch_follow_the_gpu_and_the_length():
    large, small = chosen("apex-350m", gpu="H100"), chosen("apex-350m", gpu="T4", train={"steps": 2})
    assert (large["train.precision"], large["train.compile"]) == ("bf16", True)
    assert (small["train.precision"], small["train.compile"]) == ("fp16", False)
    assert 1 < small["train.micro_batch_size"] < large["train.micro_batch_size"] / 4


@pytest.mark.parametrize(("budget", "compiles"), [("1m", False), ("2m", True), ("10m", True)])
def test_a_budget_of_two_minutes_repays_compilation(budget, compiles):
    assert chosen(gpu="H100", budget=budget)["train.compile"] is compiles


def test_a_plan_allows_for_the_time_that_compilation_takes():
    def plans(**keys):
        keys |= {"gpu": "H100", "model": {"hidden_size": 512}}
        return [kilnlm.plan(**keys | {"train.compile": compiles}) for compiles in (True, False)]

    compiled, eager = plans(budget="2m")
    assert compiled["tokens"] / eager["tokens"] > 0.7
    compiled, eager = plans(budget="40s")
    assert compiled["tokens"] / eager["tokens"] < 0.5
    compiled, eager = plans(**{"train.steps": 2})
    assert compiled["seconds"] > eager["seconds"] + 20


SMALL = {"gpu": "H100", "model.hidden_size": 256, "train.steps": 100, "train.batch_size": 16}


@pytest.mark.parametrize(
    ("keys", "replays"),
    [
        ({}, True),
        ({"model.hidden_size": 1024, "train.batch_size": 64, "train.seq_len": 1024}, False),
        ({"model.arch": "pmnet"}, False),
        ({"train.cuda_graphs": True, "devices": 2}, False),
        ({"train.cuda_graphs": True, "train.recompute": True}, False),
        ({"train.cuda_graphs": True, "data.mask_documents": True}, False),
    ],
    ids=str,
)
def test_cuda_graphs_are_for_small_passes_that_are_safe_to_capture(keys, replays):
    assert chosen(**SMALL | keys)["train.cuda_graphs"] is replays


def test_a_model_that_nearly_fills_a_card_still_gets_a_micro_batch_of_several_sequences():
    plan = kilnlm.plan("bit-1b", gpu="RTX 4090")
    assert plan["fits"] and plan["chosen"]["train.micro_batch_size"]["value"] >= 4

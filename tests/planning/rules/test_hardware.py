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

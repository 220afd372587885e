"""A CUDA rank's device and process group. The stand-in has no NCCL, so the calls to it are noted."""

import os
from unittest.mock import DEFAULT, patch

import pytest
import torch
import torch.distributed as dist

from kilnlm import UserError
from kilnlm.runtime import console
from kilnlm.runtime.distributed import join
from kilnlm.runtime.launch import Placement

SLURM_TASK = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}


def join_as_second_rank(environment, has_nccl=True):
    """On a machine that shows one GPU."""
    store = dist.HashStore()
    store.set("kilnlm/0/here/0", "")
    reduced_on = []

    def all_reduce(tensor):
        reduced_on.append(tensor.device.type)
        tensor.mul_(2)

    with (
        patch.dict(os.environ, environment),
        patch.object(console, "mute"),
        patch.multiple(
            dist,
            is_nccl_available=lambda: has_nccl,
            rendezvous=lambda *args, **options: iter([(store, 1, 2)]),
            all_reduce=all_reduce,
            init_process_group=DEFAULT,
            destroy_process_group=DEFAULT,
        ) as calls,
        join("cuda", Placement(1, 2, 1, 2), timeout=60) as world,
    ):
        total = world.all_reduce(torch.tensor([3.0], dtype=torch.float64))
    return (
        world.device.index,
        calls["init_process_group"].call_args.args,
        reduced_on,
        total.is_cpu,
        total.item(),
    )


def test_a_task_takes_the_gpu_that_slurm_shows_it_and_needs_no_gloo(h100):
    found, _ = h100.run(join_as_second_rank, SLURM_TASK)
    assert found == (0, ("nccl",), ["cuda"], True, 6.0)


def test_torchruns_ranks_under_srun_do_not_share_one_gpu(h100):
    with pytest.raises(UserError, match="2 ranks were started here for 1 GPUs"):
        h100.run(join_as_second_rank, SLURM_TASK | {"RANK": "1", "WORLD_SIZE": "4"})


def test_a_build_without_nccl_is_told_to_use_one_gpu(h100):
    with pytest.raises(UserError, match="no collectives for cuda"):
        h100.run(join_as_second_rank, SLURM_TASK, has_nccl=False)

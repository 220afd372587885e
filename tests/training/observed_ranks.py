"""Four gloo ranks, forked after one import of torch. Each writes what it saw in some short runs to RANK.json."""

import json
import multiprocessing
import os
import sys
import time
from contextlib import suppress
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch.distributed.fsdp
from torch.utils._python_dispatch import TorchDispatchMode

import kilnlm
import kilnlm.training.job
from kilnlm.runtime import notices
from kilnlm.runtime.distributed import join
from kilnlm.runtime.launch import Placement
from kilnlm.training import parallel
from kilnlm.training.optim import muon
from kilnlm.training.trainer import Trainer

RANKS = 4
PATIENCE_SECONDS = 60
folder, keys = Path(sys.argv[1]), json.loads(sys.argv[2])


class AllGathers(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += "_allgather_base_" in str(operator)
        return operator(*args, **kwargs or {})


def observe(name, layout):
    """Two steps, with an evaluation after the first."""
    seen = {"matrices": [], "all_gathers": []}
    newton_schulz, evaluate = muon.newton_schulz, Trainer.evaluate

    def noting_shapes(matrices, *arguments):
        seen["matrices"] += [sorted(matrix.shape) for matrix in matrices]
        return newton_schulz(matrices, *arguments)

    def counting_all_gathers(trainer, metrics):
        with AllGathers() as all_gathers:
            scores = evaluate(trainer, metrics)
        seen["all_gathers"].append(all_gathers.count)
        seen["is_sharded_again"] = all(
            hasattr(weight, "to_local") for weight in trainer.engine.model.parameters()
        )
        return scores

    (mailbox := folder / f"mailbox of {name}").mkdir(exist_ok=True)
    os.environ["KILNLM_LAUNCH"] = str(mailbox)
    with (
        patch.object(muon, "newton_schulz", noting_shapes),
        patch.object(Trainer, "evaluate", counting_all_gathers),
        suppress(kilnlm.Stopped),
    ):
        kilnlm.train(keys | {"out": str(folder / name), "train.parallel": layout})
    return seen | {"notices": [notice.text for notice in notices.collected()]}


def half_precision_errors(rank):
    """As on a GPU. One matrix leaves a shard empty, and one rank owns none."""
    errors = []
    with join("cpu", Placement(rank, RANKS, rank, RANKS, f"file://{folder}/half"), timeout=60) as world:
        for shards, dtype in product((1, 2, 4), (torch.bfloat16, torch.float16)):
            layout = parallel.ParallelLayout(world, shards)
            torch.manual_seed(0)
            matrices = [1e-8 * torch.randn(shape) for shape in ((3, 16), (24, 16), (16, 40))]
            mine = [matrix[list(layout.shard_rows(len(matrix), rank))] for matrix in matrices]
            muon.orthogonalize_updates(mine, [matrix.shape for matrix in matrices], layout, dtype, 5)
            for matrix, rows in zip(matrices, mine, strict=True):
                (exact,) = muon.newton_schulz(matrix[None], torch.float32, 5)
                errors.append(
                    ((rows - exact[list(layout.shard_rows(len(matrix), rank))]).norm() / exact.norm()).item()
                )
    return errors


def meet_a_stuck_rank(rank):
    """The last rank joins no forward or backward pass, until the others have given up on it."""
    placement = Placement(rank, RANKS, rank, RANKS, f"file://{folder}/stuck")
    with join("cpu", placement, timeout=2) as world:
        layer = parallel.ParallelLayout(world, shards=2).shard_or_move_fn("fp32")(torch.nn.Linear(4, 4))
        if rank < RANKS - 1:
            layer(torch.ones(4)).sum().backward()
        raise kilnlm.KilnError("The others gave up." if wait_for_reports(RANKS - 1) else "They still wait.")


def wait_for_reports(count):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while len(list(folder.glob("?.json"))) < count:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def run_rank(rank):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS)
    )
    seen = {layout: observe(layout, layout) for layout in ("ddp", "fsdp", "hsdp")}
    with patch.object(parallel, "free_memory", lambda *_: int(sys.argv[3]) if rank == 1 else 10**9):
        seen["cramped"] = observe("cramped", "fsdp")
    seen["half_precision_errors"] = half_precision_errors(rank)
    try:
        meet_a_stuck_rank(rank)
    except kilnlm.KilnError as error:
        seen["error"] = str(error)
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    wait_for_reports(RANKS)  # an exit would end the others' wait too


processes = [
    multiprocessing.get_context("fork").Process(target=run_rank, args=(rank,), daemon=True)
    for rank in range(RANKS)
]
for process in processes:
    process.start()
while any(process.is_alive() for process in processes) and not any(process.exitcode for process in processes):
    time.sleep(0.05)

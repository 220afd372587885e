"""One rank of `running.in_ranks`."""

import gc
import json
import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

import kilnlm
import kilnlm.reporting.page

wrappers = weakref.WeakSet()
destroy_process_group = dist.destroy_process_group


class WatchedDDP(torch.nn.parallel.DistributedDataParallel):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        wrappers.add(self)


def destroy_after_ddp():
    """A wrapper that outlives the group deadlocks now and then. Here it fails every time."""
    assert not wrappers
    destroy_process_group()


torch.nn.parallel.DistributedDataParallel = WatchedDDP
dist.destroy_process_group = destroy_after_ddp
kilnlm.reporting.page.draw_curves = lambda histories: b""
folder = Path(sys.argv[1])
for number, keys in enumerate(json.loads((folder / "jobs.json").read_text())):
    (mailbox := folder / str(number)).mkdir(exist_ok=True)
    os.environ["KILNLM_LAUNCH"] = str(mailbox)
    with suppress(kilnlm.Stopped):
        kilnlm.train(keys)
    gc.freeze()  # so that the next job's collection need not go through all of torch

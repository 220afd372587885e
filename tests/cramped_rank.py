"""One rank of `running.in_ranks`, with 40 MB of free memory. Rank 1 has less than it reports.

The name of a run's folder says in which pass rank 1 then fails, in the last block, with over 2 sequences.
"""

import os
import runpy
from pathlib import Path

import torch

import kilnlm
from kilnlm.models.llama import LlamaDecoder
from kilnlm.runtime import devices

failing_pass = None


def run_out_of_memory(*_):
    torch.empty(2**50)


def fail_if_large(mlp, inputs):
    (hidden,) = inputs
    if os.environ["RANK"] == "1" and hidden.requires_grad and len(hidden) > 2:
        if failing_pass == "forward":
            run_out_of_memory()
        if failing_pass == "backward":
            hidden.register_hook(run_out_of_memory)


def build(decoder, *arguments, plain=LlamaDecoder.__init__):
    plain(decoder, *arguments)
    decoder.layers[-1].mlp.register_forward_pre_hook(fail_if_large)


def train(keys, plain=kilnlm.train):
    global failing_pass
    failing_pass = Path(keys["out"]).name
    plain(keys)


devices.free_memory = lambda *_: 40_000_000
LlamaDecoder.__init__ = build
kilnlm.train = train
runpy.run_path(str(Path(__file__).with_name("rank.py")))

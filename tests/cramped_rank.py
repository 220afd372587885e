"""One rank of `running.in_ranks`, which writes what the trial measures for a sequence to RUN.bytes.

In a run named `forward` or `backward`, rank 1 alone runs out of memory in that pass, with over 2 sequences.
"""

import os
import runpy
from pathlib import Path

import torch

import kilnlm
from kilnlm.models.llama import LlamaDecoder
from kilnlm.training.startup import micro_batch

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


def measure(engine, plain=micro_batch._saved_bytes_per_sequence):
    saved_bytes = plain(engine)
    if engine.world.is_rank_zero:
        Path(f"{engine.config.out}.bytes").write_text(str(saved_bytes))
    return saved_bytes


def train(keys, plain=kilnlm.train):
    global failing_pass
    failing_pass = Path(keys["out"]).name
    plain(keys)


micro_batch._saved_bytes_per_sequence = measure
LlamaDecoder.__init__ = build
kilnlm.train = train
runpy.run_path(str(Path(__file__).with_name("rank.py")))

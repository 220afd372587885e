"""The cases of gpu.py, each for a process of its own.

A case is a generator. Up to its first `yield` it compiles a model of few layers, which needs little of the GPU; the
blocks of the full model then reuse those graphs. After that it has the GPU to itself, and yields its figures.
"""

import gc
import json
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from common import random_ids, run_figures, timed

import kilnlm
from kilnlm.api.arguments import parse_config
from kilnlm.planning.estimates import duration
from kilnlm.runtime import devices
from kilnlm.training.trainer import Trainer

Keys = dict[str, Any]
Figures = Iterator[dict[str, Any] | None]

STEPS = 6
UNTIMED_STEPS = 2
STEPS_BEFORE_RESUME = 2
PEER_STEPS = 3  # after one that is not timed
WARM_UP_MEMORY_FRACTION = 0.3  # another case is running meanwhile
PEER_MICRO_BATCH_TOKENS = 32768  # enough to fill an H100, and about the most that fits beside float32 logits

VOCAB_SIZES = {"apex-350m": 50304, "arc-100m": 32000}
KEYS_OF_GRAPHS = {"train.micro_batch_size", "train.compile", "train.cuda_graphs"}
# With every kind of block that the whole model has.
FEW_LAYERS = {
    "pmnet-copy": {"model.num_hidden_layers": 3, "model.memory_write_period": 2},
    "bit-1b": {"model.num_layers": 1},
}


class _EnoughSteps(Exception):
    pass


def offline_keys(recipe: str, changes: Keys, folder: Path) -> Keys:
    """The recipe's model, batch and optimizer, on data that is at hand."""
    keys: Keys = {"devices": 1, "log.every": 1, "log.trackers": []}
    if recipe in VOCAB_SIZES:
        vocab_size = int(changes.get("model.vocab_size", VOCAB_SIZES[recipe]))
        keys |= random_ids(folder / "ids.bin", vocab_size, 200 * vocab_size) | {
            "tokenizer": None,
            "data.val": [],
        }
    if recipe == "arc-100m":  # its stream has about this many steps
        keys |= {"data.stream": False, "data.max_rows": None, "train.epochs": None, "train.steps": 25_000}
    if recipe == "bit-1b":
        lines = (
            json.dumps({"text": f"Line {number} of a text whose every line is longer than 512 bits."})
            for number in range(2000)
        )
        (folder / "lines.jsonl").write_text("\n".join(lines))
        keys |= {"data": str(folder / "lines.jsonl"), "data.min_chars": 0}
    return keys | changes


@contextmanager
def ending_after(step: int) -> Iterator[None]:
    """With no checkpoint and no export, which would take longer than the steps."""
    train_step = Trainer.train_step

    def step_or_end(trainer: Trainer) -> Any:
        if trainer.state.step >= step:
            raise _EnoughSteps
        return train_step(trainer)

    with mock.patch.object(Trainer, "train_step", step_or_end), suppress(_EnoughSteps):
        yield


@contextmanager
def warming_up() -> Iterator[None]:
    """If this fails, the case compiles later, at the cost of time alone."""
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(WARM_UP_MEMORY_FRACTION)
    try:
        yield
    except Exception:
        traceback.print_exc()
    release_memory()
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.reset_peak_memory_stats()


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def plan_and_warm_up(recipe: str, keys: Keys, folder: Path) -> dict[str, Any]:
    """Returns what `plan` says. That must time no step, as another case has the GPU."""
    with mock.patch.object(duration, "_fits_beside_this_process", return_value=False):
        plan = kilnlm.plan(recipe, **keys)
    chosen = {key: choice["value"] for key, choice in plan["chosen"].items()}
    same_graphs = {key: chosen[key] for key in chosen.keys() & KEYS_OF_GRAPHS}
    few_layers = FEW_LAYERS.get(recipe, {"model.num_hidden_layers": 1})
    with warming_up(), ending_after(0):
        kilnlm.train(recipe, **keys | same_graphs | few_layers, out=str(folder / "warm-up"))
    return {
        "planned_fit": plan["fits"],
        "planned_memory_bytes": plan["peak_memory_bytes"],
        "planned_micro_batch_size": int((keys | chosen)["train.micro_batch_size"]),
    }


def throughput(recipe: str, keys: Keys, folder: Path) -> Figures:
    """The first steps of a real run."""
    planned = plan_and_warm_up(recipe, keys, folder)
    yield None
    with ending_after(STEPS):
        kilnlm.train(recipe, **keys, out=str(folder / "run"))
    yield planned | run_figures(folder / "run", UNTIMED_STEPS)


def train_and_resume(recipe: str, keys: Keys, folder: Path) -> Figures:
    planned = plan_and_warm_up(recipe, keys, folder)
    yield None
    with suppress(kilnlm.Stopped):
        kilnlm.train(recipe, **keys | {"train.stop_at_step": STEPS_BEFORE_RESUME}, out=str(folder / "run"))
    yield planned | run_figures(folder / "run", 1) | {"resumed": False}
    release_memory()
    with ending_after(STEPS_BEFORE_RESUME + 1):
        kilnlm.resume(folder / "run")
    figures = run_figures(folder / "run", 1)
    yield figures | {
        "resumed": figures["resumed_at"] == [STEPS_BEFORE_RESUME] and figures["loss"] is not None
    }


def peer(recipe: str, keys: Keys, folder: Path) -> Figures:
    """transformers' Llama in the same shape and batch: bf16 autocast, SDPA, fused AdamW, TF32."""
    config = parse_config(recipe, keys)
    batch_size, seq_len = config.train.batch_size, config.train.seq_len
    micro_batch_size = math.gcd(batch_size, max(1, PEER_MICRO_BATCH_TOKENS // seq_len))
    with warming_up():
        shallow = config.updated({"model.num_hidden_layers": 1, "train.batch_size": micro_batch_size})
        peer_step(shallow, micro_batch_size, compiled=True)()
    yield None
    for name in ("compiled", "eager"):
        size = micro_batch_size
        while True:
            try:
                seconds = seconds_of(peer_step(config, size, compiled=name == "compiled"))
                break
            except torch.OutOfMemoryError:
                if size % 2:
                    raise
                size //= 2
            release_memory()
        release_memory()
        yield {f"{name}_tokens_per_second": batch_size * seq_len / seconds, f"{name}_micro_batch_size": size}


def peer_step(config: Any, micro_batch_size: int, compiled: bool) -> Callable[[], float]:
    from transformers import LlamaConfig, LlamaForCausalLM

    train = config.train
    device = torch.device(devices.device_type(train.device))
    torch.set_float32_matmul_precision("high")
    sizes = config.model.own | {"max_position_embeddings": train.seq_len, "use_cache": False}
    with device:
        model = LlamaForCausalLM(LlamaConfig(**sizes, attn_implementation="sdpa")).train()
    if train.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    ids = torch.randint(sizes["vocab_size"], (train.batch_size, train.seq_len + 1)).to(device)

    loss_of = head_loss
    if compiled:  # a block at a time, as torchtitan does, and the head together with its loss
        backend = "inductor" if device.type == "cuda" else "eager"  # the CPU serves only to try this script
        loss_of = torch.compile(head_loss, dynamic=False, backend=backend)
        for module in (*model.model.layers, model.model.norm):
            module.forward = torch.compile(module.forward, dynamic=False, backend=backend)

    def step() -> float:
        for part in ids.split(micro_batch_size):
            with torch.autocast(device.type, torch.bfloat16):
                hidden = model.model(part[:, :-1].contiguous()).last_hidden_state
                loss = loss_of(hidden, model.lm_head.weight, part[:, 1:].flatten())
            (loss * len(part) / len(ids)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm.item()

    return step


def head_loss(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """As transformers computes it."""
    return F.cross_entropy(F.linear(hidden, weight).flatten(0, 1).float(), targets)


def seconds_of(step: Callable[[], float]) -> float:
    return median(timed(step, PEER_STEPS))


CASES = {"kilnlm": throughput, "transformers": peer, "resume": train_and_resume}


def serve(case: str, recipe: str, folder: Path, changes: Keys) -> None:
    """Says that it is ready by making a file, and goes on when a line comes. Figures go to that file."""
    steps = CASES[case](recipe, offline_keys(recipe, changes, folder), folder)
    next(steps)
    with (folder / "figures.jsonl").open("w") as file:
        if sys.stdin.readline():
            for figures in steps:
                print(json.dumps(figures), file=file, flush=True)


if __name__ == "__main__":
    case, recipe, folder, changes = json.loads(sys.argv[1])
    serve(case, recipe, Path(folder), changes)
    os._exit(0)  # at once, as the next case waits for the GPU's memory

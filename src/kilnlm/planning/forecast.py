"""What a resolved config will take in time, memory and disk, and what is worth a warning."""

import math
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kilnlm.config.schema import Config
from kilnlm.config.values import seconds
from kilnlm.data.sampling.batch import Batch
from kilnlm.models.build import count_parameters
from kilnlm.models.protocol import LanguageModel
from kilnlm.planning import memory
from kilnlm.planning.hardware import Machine
from kilnlm.planning.speed import Speed
from kilnlm.runtime import console, devices
from kilnlm.runtime.distributed import World
from kilnlm.training.engine import Engine
from kilnlm.training.pace import context_at
from kilnlm.training.state import State
from kilnlm.training.timing import closing_seconds

_LONGEST_PROBE_SECONDS = 10
_PROBE_SECONDS = 1.0
_COMPILE_SECONDS = 60
_MANY_EPOCHS = 4
_FEW_TOKENS_A_PARAMETER = 2


def _probe(config: Config, rows: int, length: int) -> tuple[float, float]:
    """The seconds of a real micro batch, and of an update."""
    keys = {"model.init_from": None, "train.compile": False, "train.parallel": "ddp"}
    engine = Engine(config.updated(keys), World(torch.device(config.train.device)))
    ids = np.random.RandomState(0).randint(engine.model.vocab_size, size=(rows, length))
    pieces, state = [(range(rows), Batch(ids, ids, np.full(rows, length)))], State()
    times: list[tuple[float, float]] = []
    while len(times) < 2 or (sum(map(sum, times[1:])) < _PROBE_SECONDS and len(times) < 200):
        began = time.perf_counter()
        outcome = engine.measure(pieces, state, 0.0, stop=False)
        measured = time.perf_counter()
        engine.update(state, outcome, 0.01, 0.0)
        next(engine.model.parameters()).flatten()[0].item()  # waits for the device
        times.append((measured - began, time.perf_counter() - measured))
    passes, updates = np.median(times[1:], axis=0)
    return float(passes), float(updates)


def training_seconds(
    model: LanguageModel, config: Config, machine: Machine, speed: Speed, steps: int, *, here: bool
) -> tuple[float, float, bool]:
    """Of all the steps; of a forward and backward pass for each token; and whether real steps were timed."""
    train, length, rows = config.train, config.train.seq_len or 1, config.train.micro_batch_size or 1
    a_token, update = model.flops_per_token(length) / speed.flops(model.width), 0.0
    room = devices.free_memory(torch.device(machine.type)) if here else 0
    quick = a_token * rows * length * machine.ranks < _LONGEST_PROBE_SECONDS
    if probed := quick and memory.peak_bytes(model, config, machine, rows) * machine.local_ranks < room / 2:
        passes, update = _probe(config, rows, length)
        a_token = passes / (rows * length * machine.ranks)
    elif train.recompute or model.recomputes:
        a_token *= 4 / 3
    # Shorter pieces during the context's warm-up spare some of the attention.
    cost = np.mean([model.flops_per_token(context_at(train, at)) for at in np.linspace(0, 1, 50)])
    tokens = -(-(train.batch_size or 1) // machine.ranks) * machine.ranks * length
    share = float(cost) / model.flops_per_token(length)
    return steps * (tokens * a_token * share + update), a_token, probed


def _count_due(interval: int | str | None, steps: int, duration: float) -> float:
    if isinstance(interval, str):
        return duration // seconds(interval) + 1
    return math.ceil(steps / interval) if interval else 1


def command_seconds(
    model: LanguageModel, config: Config, steps: int, training: float, a_token: float, held_out: int
) -> float:
    """Less the start-up, which the plan has just been through itself."""
    evaluations = _count_due(config.eval.every, steps, training)
    sampling = len(config.log.prompts) * config.log.sample_tokens * (3e-4 * len(model.blocks()) + 4 * a_token)
    trials = 2 * (config.train.micro_batch_size or 1) * (config.train.seq_len or 1) * a_token
    compiling = _COMPILE_SECONDS if config.train.compile is True else 0
    closing = closing_seconds(memory.checkpoint_bytes(model, config))
    return training + evaluations * (held_out * a_token / 3 + sampling) + trials + compiling + closing


def disk_bytes(model: LanguageModel, config: Config, steps: int | None, duration: float | None) -> int:
    """The run's folder at its fullest."""
    saved = config.checkpoint
    regular = _count_due(saved.every, steps, duration or math.inf) if steps else math.inf
    if math.isnan(regular) or (saved.keep == "all" and math.isinf(regular)):
        regular = 10 if saved.keep == "all" else saved.keep
    kept = regular if saved.keep == "all" else min(regular, saved.keep)
    before_decay = config.optim.schedule == "wsd" and 0 < config.optim.decay_fraction < 1
    count = kept + before_decay + 1  # one more is being written, or is the best
    return int(count * memory.checkpoint_bytes(model, config) + 4 * count_parameters(model))


def _free_disk(path: Path) -> int:
    return shutil.disk_usage(
        next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
    ).free


def _how_to_fit(model: LanguageModel, config: Config, machine: Machine, room: float) -> str:
    def fits(changed: Config, on: Machine = machine) -> bool:
        return memory.peak_bytes(model, changed, on, 1) <= room

    if fits(config):
        return "Lower train.micro_batch_size, or leave it out."
    lean = config.updated({"train.recompute": True})
    if fits(lean):
        return "Set --train.recompute."
    sharded = lean.updated({"train.parallel": "fsdp"})
    for ranks in (count for count in (2, 4, 8, 16, 32, 64, 128, 256, 512) if count >= machine.ranks):
        if fits(sharded, replace(machine, ranks=ranks)):
            return (
                f"Shard it over {ranks} devices of this size (--train.parallel fsdp --train.recompute), "
                "or choose fewer layers."
            )
    return "Choose a shorter train.seq_len or a smaller model."


def warnings(
    model: LanguageModel, config: Config, machine: Machine, plan: dict[str, Any], room: float
) -> list[str]:
    found = []
    if not plan["fits"]:
        found.append(
            f"The run does not fit: each rank needs {console.size(plan['peak_memory_bytes'])} and has "
            f"{console.size(room)}. {_how_to_fit(model, config, machine, room)}"
        )
    if (plan["epochs"] or 0) > _MANY_EPOCHS:
        found.append(
            f"The data is repeated for {plan['epochs']:.3g} epochs. Past about {_MANY_EPOCHS}, repeats teach less "
            "and the model memorises. Give more data, or watch the validation loss."
        )
    hidden = sum(map(count_parameters, model.blocks()))
    if plan["tokens"] and not config.model.init_from and plan["tokens"] < _FEW_TOKENS_A_PARAMETER * hidden:
        found.append(
            f"{console.count(plan['tokens'])} tokens are too few for {console.count(plan['parameters'])} "
            "parameters. A smaller model would be better in the same time; or train for longer."
        )
    if plan["disk_bytes"] > (free := _free_disk(Path(config.out or ".").expanduser())):
        found.append(
            f"The run needs {console.size(plan['disk_bytes'])} of disk, and {console.size(free)} is free. "
            "Choose another --out, or lower checkpoint.keep."
        )
    return found

"""How long a run takes: from a few real steps where those are quick, else from its FLOPs."""

import math
import time
from dataclasses import dataclass
from functools import partial

import numpy as np

from kilnlm.config.resolved import Resolution, ResolvedConfig
from kilnlm.config.schema import CUSTOM
from kilnlm.config.values import parse_duration
from kilnlm.data.sampling.batch import Batch
from kilnlm.data.sampling.prefetch import MicroBatch
from kilnlm.models.built_in import full_softmax_cost, training_flops_per_token
from kilnlm.models.protocol import LanguageModel
from kilnlm.planning.estimates import memory
from kilnlm.planning.estimates.speed import EAGER_SLOWDOWN, measure_speed
from kilnlm.planning.machine import Machine
from kilnlm.runtime import devices
from kilnlm.runtime.arithmetic import round_up
from kilnlm.runtime.distributed import World
from kilnlm.training.engine import Engine
from kilnlm.training.optim.schedules import warmup_seq_len
from kilnlm.training.state import State
from kilnlm.training.timing import shutdown_seconds

_MAX_TIMED_STEP_SECONDS = 10
_TIMING_SECONDS = 1.0
_MAX_TIMED_STEPS = 200
COMPILE_SECONDS = 30  # a block and the loss, with a cold cache; an estimate, which no GPU has checked yet
_FORWARD_FRACTION = 1 / 3  # of a forward and a backward pass
_STARTUP_MICRO_BATCHES = 2  # the preflight and the memory trial
# Decoding one token is bound by Python and by reading the weights, not by FLOPs.
_DECODE_SECONDS_PER_BLOCK = 3e-4
_DECODE_COST_IN_TRAINED_TOKENS = 4


@dataclass(frozen=True)
class DurationEstimate:
    seconds: float
    """From the end of the start-up to the exit."""
    was_timed: bool


def estimate_duration(
    model: LanguageModel, resolution: Resolution, machine: Machine, *, may_time: bool
) -> DurationEstimate:
    config, steps = resolution.config, resolution.expected_steps
    train = config.train
    micro_batch_tokens = train.micro_batch_size * train.seq_len
    speed = measure_speed(machine, config, train.threads)
    flops_at = partial(training_flops_per_token, model, samples=train.sampled_softmax)
    seconds_per_token = flops_at(train.seq_len) / speed.training_flops(model.width)
    optimizer_seconds = 0.0

    is_quick = seconds_per_token * micro_batch_tokens * machine.ranks < _MAX_TIMED_STEP_SECONDS
    may_time = may_time and config.optim.name != CUSTOM
    was_timed = may_time and is_quick and _fits_beside_this_process(model, config, machine)
    if was_timed:
        forward_backward_seconds, optimizer_seconds = _time_steps(config)
        seconds_per_token = forward_backward_seconds / (micro_batch_tokens * machine.ranks)
        if train.compile and train.device == "cuda":  # the timed steps were eager
            seconds_per_token /= EAGER_SLOWDOWN
    elif train.recompute or model.recomputes:
        seconds_per_token *= 1 + _FORWARD_FRACTION

    # The sequence-length warm-up spares some of the attention.
    flops = [flops_at(warmup_seq_len(train, progress)) for progress in np.linspace(0, 1, 50)]
    relative_cost = float(np.mean(flops)) / flops_at(train.seq_len)
    batch_tokens = round_up(train.batch_size, machine.ranks) * train.seq_len
    training = steps * (batch_tokens * seconds_per_token * relative_cost + optimizer_seconds)

    decoding = (
        _DECODE_SECONDS_PER_BLOCK * len(model.blocks()) + _DECODE_COST_IN_TRAINED_TOKENS * seconds_per_token
    )
    sampling = len(config.log.prompts) * config.log.sample_tokens * decoding
    scoring_cost = _FORWARD_FRACTION * full_softmax_cost(model, train.seq_len, train.sampled_softmax)
    evaluation = resolution.validation_tokens * seconds_per_token * scoring_cost + sampling

    total = training + times_due(config.eval.every, steps, training) * evaluation
    total += _STARTUP_MICRO_BATCHES * micro_batch_tokens * seconds_per_token
    total += COMPILE_SECONDS if train.compile else 0
    total += shutdown_seconds(memory.checkpoint_bytes(model, config.optim))
    return DurationEstimate(total, was_timed)


def times_due(interval: int | str, steps: int, run_seconds: float) -> int:
    """How often something that happens at this interval, and at the end, happens in a run."""
    if isinstance(interval, str):
        return int(run_seconds // parse_duration(interval)) + 1
    return math.ceil(steps / interval)


def _fits_beside_this_process(model: LanguageModel, config: ResolvedConfig, machine: Machine) -> bool:
    if machine.device is None:
        return False
    needed = machine.local_ranks * memory.peak_bytes(model, config, machine, config.train.micro_batch_size)
    return needed < devices.free_memory(machine.device) / 2


def _time_steps(config: ResolvedConfig) -> tuple[float, float]:
    """The median seconds of one micro batch's forward and backward pass, and of an optimizer step."""
    train = config.train
    alone = ResolvedConfig.of(
        config, {"model.init_from": None, "train.compile": False, "train.parallel": "ddp"}
    )
    engine = Engine(alone, World(devices.first_device(train.device)))
    engine.prepare_for_training(State())  # a CUDA graph is quick to capture, unlike a compiled one
    size = train.micro_batch_size
    ids = np.random.RandomState(0).randint(
        engine.model.vocab_size, size=(size, train.seq_len), dtype=np.int64
    )
    micro_batches = [MicroBatch(range(size), Batch(ids, ids, np.full(size, train.seq_len)))]
    state = State()

    def time_step() -> tuple[float, float]:
        started = time.perf_counter()
        result = engine.forward_backward(micro_batches, state.loss_scale)
        between = time.perf_counter()
        engine.optimizer_step(state, result, lr_factor=0.01, next_progress=0.0)
        next(engine.model.parameters()).flatten()[0].item()  # waits for the device
        return between - started, time.perf_counter() - between

    time_step()  # warms up
    times = [time_step()]
    while np.sum(times) < _TIMING_SECONDS and len(times) < _MAX_TIMED_STEPS:
        times.append(time_step())
    forward_backward, optimizer = np.median(times, axis=0)
    return float(forward_backward), float(optimizer)

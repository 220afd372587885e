"""Trust, but check: the fast path's loss and gradients against those of the plain float32 path, on a small batch.

Honest half precision errs by 1% in a shallow Llama, and by 100% in a model that routes its tokens, so no fixed
tolerance serves all. An error counts as a fault only if it is also well above what the plain path shows when its
activations are given a little noise and its dropout other masks, and if it recurs on other batches.
"""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from kilnlm.data.sampling.batch import Batch
from kilnlm.runtime import devices
from kilnlm.runtime.errors import KilnError, first_line
from kilnlm.training.engine import Engine
from kilnlm.training.startup.gradient_sketch import PassSketch, relative_errors
from kilnlm.training.startup.preflight import perturbing_constant_weights
from kilnlm.training.startup.trial_passes import fast_pass, plain_pass, random_batch

_SEQ_LEN = 256  # several tiles of a FlashAttention kernel
_MIN_SEQ_LEN = 16
_BATCHES = 8  # at most: the first on which the paths agree ends the check

# Of relative errors. docs/reliability.md has the measurements behind them.
_LOSS_TOLERANCE = 0.01
_GRADIENT_TOLERANCE = 0.15
_NOISE_MARGIN = 1.5

# On the summed loss. As in training, fp16 takes the largest that does not overflow.
_FP16_LOSS_SCALES = (2.0**8, 2.0**4, 1.0, 2.0**-4, 2.0**-8)


@dataclass(frozen=True)
class Verdict:
    """The same on every rank."""

    fault: str | None = None
    """What is wrong with the fast path."""
    obstacle: str | None = None
    """Why there was nothing to compare it with."""
    gradient_error: float | None = None
    """Of the median parameter, where there is neither."""


class _PassFailed(Exception):
    """On some rank. All ranks raise it."""


def check_preparation(engine: Engine, prepare: Callable[[], None]) -> Verdict:
    """On every rank. Compiling and capturing run the fast path too, so an error of theirs is a fault of it."""
    fault = None
    try:
        prepare()
    except Exception as error:  # a kernel or a compiler may raise anything
        if isinstance(error, KilnError) or devices.is_out_of_memory(error):
            raise
        fault = f"it fails ({_describe(error)})"
    faults = [one for one in engine.world.all_gather(fault) if one]
    return Verdict(fault=faults[0]) if faults else check_fast_path(engine, training=True)


def check_fast_path(engine: Engine, *, training: bool) -> Verdict:
    """On every rank. Leaves the weights, the buffers and the random state as they were.

    Without `training` there is no dropout and nothing compiled, which makes the sharper test of the kernels.
    """
    device, seq_len = engine.world.device, min(_SEQ_LEN, engine.config.train.seq_len)
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        perturbing_constant_weights(engine),
    ):
        engine.model.train(training)
        try:
            while True:
                try:
                    return _compare(engine, seq_len)
                except _PassFailed as error:
                    return Verdict(obstacle=f"the plain path failed ({error})")
                except MemoryError:
                    if engine.layout.shards > 1:  # FSDP cannot try again
                        raise
                    seq_len //= 2
                if seq_len < _MIN_SEQ_LEN:
                    return Verdict(obstacle="the comparison does not fit in memory")
        finally:
            engine.model.train()


def _compare(engine: Engine, seq_len: int) -> Verdict:
    parameters = engine.optimizer.parameters
    sizes = torch.tensor([max(1, parameter.numel()) for parameter in parameters.values()])
    errors_of = partial(relative_errors, sizes=sizes, layout=engine.layout)
    tolerances = torch.tensor([_LOSS_TOLERANCE] + [_GRADIENT_TOLERANCE] * len(sizes), dtype=torch.float64)
    is_suspect = torch.ones(len(tolerances), dtype=torch.bool)
    noise = torch.zeros_like(tolerances)
    for seed in range(_BATCHES):
        batch = random_batch(engine, seq_len, seed)
        exact = _on_all_ranks(engine, partial(plain_pass, engine, batch))
        if not all(engine.world.all_gather(exact.is_finite())):
            return Verdict(obstacle="the plain path's results are not finite")
        try:
            errors = errors_of(_fast_pass_without_overflow(engine, batch), exact)
        except _PassFailed as error:
            return Verdict(fault=f"it fails ({error})")
        is_suspect &= errors > tolerances
        if is_suspect.any():
            noisy = _on_all_ranks(engine, partial(plain_pass, engine, batch, noisy=True))
            noise = noise.maximum(errors_of(noisy, exact))  # for a small tensor, one draw says little
            is_suspect &= errors > tolerances.hypot(_NOISE_MARGIN * noise)
        if not is_suspect.any():
            return Verdict(gradient_error=errors[1:].median().item())

    worst = 0 if is_suspect[0] else int(errors.where(is_suspect, 0).argmax())
    subject = "its loss" if worst == 0 else f"its gradient of {list(parameters)[worst - 1]}"
    if math.isinf(errors[worst]):
        return Verdict(fault=f"{subject} is not finite")
    return Verdict(fault=f"{subject} is {errors[worst]:.0%} off the plain float32 path's")


def _fast_pass_without_overflow(engine: Engine, batch: Batch) -> PassSketch:
    for scale in _FP16_LOSS_SCALES if engine.precision == "fp16" else (1.0,):
        found = _on_all_ranks(engine, partial(fast_pass, engine, batch, scale))
        if all(engine.world.all_gather(found.is_finite())):
            break
    return found


def _on_all_ranks(engine: Engine, run_pass: Callable[[], PassSketch]) -> PassSketch:
    failure = None
    try:
        with engine.restoring_gradients_and_buffers():
            result = run_pass()
    except Exception as error:
        kind = MemoryError if devices.is_out_of_memory(error) else _PassFailed
        failure = kind(_describe(error))
    if failure:
        gc.collect()  # outside the handler, whose traceback holds the activations
    for failure_of_rank in engine.world.all_gather(failure):
        if failure_of_rank:
            raise failure_of_rank
    return result


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"

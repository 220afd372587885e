"""The keys that depend on the machine, and never change what a step sees."""

import importlib.util
import os
import shutil

import torch

from kilnlm.config.resolved import ResolvedConfig
from kilnlm.data.sampling.prefetch import even_micro_batch_size
from kilnlm.models.protocol import LanguageModel
from kilnlm.planning.draft import Draft
from kilnlm.planning.estimates import memory
from kilnlm.planning.estimates.speed import ASSUMED_GPU_MFU
from kilnlm.planning.machine import Machine
from kilnlm.planning.rules.run_length import RunLength
from kilnlm.planning.stored_run import StoredRun
from kilnlm.runtime import console, devices
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.errors import UserError
from kilnlm.training.startup.micro_batch import USABLE_MEMORY_FRACTION

_MIN_CPU_BF16_WIDTH = 1024  # only large matmuls gain more from bf16 than from the float32 CPU kernels
_COMPILE_REPAID_SECONDS = 600
_UNKNOWN_GPU_FLOPS = 1e14
_MAX_STATE_FRACTION = 0.5  # of a device's memory; the rest is for activations
# Past these, a larger micro batch costs memory and gains no speed.
_MAX_MICRO_BATCH_TOKENS = {"cpu": 4096, "mps": 16_384, "cuda": 131_072}


def choose_threads(draft: Draft, machine: Machine) -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdigit() and int(limit):
        return draft.choose("train.threads", int(limit), "OMP_NUM_THREADS")
    return draft.choose(
        "train.threads", max(1, machine.cores // machine.local_ranks), "the cores of each rank"
    )


def choose_hardware(draft: Draft, machine: Machine, model: LanguageModel, length: RunLength) -> None:
    draft.choose("train.device", machine.device_type, machine.device_name)
    draft.choose("devices", machine.local_ranks, "the ranks on this machine")
    _choose_precision(draft, machine, model.width)
    _choose_compile(draft, machine, model.flops_per_token(length.seq_len) * length.tokens)
    _choose_parallelism(draft, machine, memory.training_state_bytes(model, draft.config.optim))


def _choose_precision(draft: Draft, machine: Machine, width: int) -> None:
    is_narrow_on_cpu = machine.device_type == "cpu" and width < _MIN_CPU_BF16_WIDTH
    fastest = "fp32" if is_narrow_on_cpu else machine.fast_precision
    precision = draft.choose("train.precision", fastest, "the fastest here")
    if precision != "fp32" and machine.fast_precision == "fp32":
        console.warn(f"{machine.device_name} is slow at {precision}. train.precision fp32 would be faster.")


def _choose_compile(draft: Draft, machine: Machine, run_flops: float) -> None:
    # A GPU that a plan only names is assumed to come with the compiler's tools.
    has_tools = not torch.cuda.is_available() or (importlib.util.find_spec("triton") and shutil.which("cc"))
    peak_flops = devices.peak_flops(machine.device_name) or _UNKNOWN_GPU_FLOPS
    run_seconds = run_flops / (ASSUMED_GPU_MFU * peak_flops * machine.ranks)
    if machine.device_type != "cuda":
        draft.choose("train.compile", False, "it gains nothing here")
    elif not has_tools:
        draft.choose("train.compile", False, "torch.compile needs Triton and a C compiler")
    elif run_seconds > _COMPILE_REPAID_SECONDS:
        draft.choose("train.compile", True, "the run is long enough to repay it")
    else:
        draft.choose("train.compile", False, "the run is too short to repay it")


def _choose_parallelism(draft: Draft, machine: Machine, state_bytes: int) -> None:
    """The least sharding that fits, as it needs the least communication."""
    room = _MAX_STATE_FRACTION * machine.memory_bytes
    state = f"{console.format_bytes(state_bytes)} of training state"
    if machine.ranks == 1:
        parallel, reason = "ddp", "one rank"
    elif state_bytes <= room:
        parallel, reason = "ddp", f"{state} fit on each rank"
    elif machine.ranks > machine.local_ranks and state_bytes / machine.local_ranks <= room:
        parallel, reason = "hsdp", f"{state} fit on each node"
    else:
        parallel, reason = "fsdp", f"{state} need every rank"
    if draft.choose("train.parallel", parallel, reason) == "hsdp":
        _choose_shard_size(draft, machine)


def _choose_shard_size(draft: Draft, machine: Machine) -> None:
    ranks = machine.ranks
    if ranks > machine.local_ranks > 1:
        size = draft.choose("train.shard_size", machine.local_ranks, "the ranks of a node")
    else:
        half_or_all = ranks // 2 if ranks > 2 and ranks % 2 == 0 else ranks
        size = draft.choose("train.shard_size", half_or_all, "two replicas where the ranks allow")
    if size > ranks:
        draft.override("train.shard_size", ranks, "there are no more ranks")
    elif ranks % size:
        raise UserError(f"train.shard_size ({size}) does not divide the {ranks} ranks. Choose one that does.")


def choose_micro_batch(
    draft: Draft, machine: Machine, model: LanguageModel, stored: StoredRun | None
) -> None:
    """The last key to be chosen, as the memory of a step depends on all the others."""
    size = draft.config.train.micro_batch_size
    if size is None:
        size = _largest_micro_batch(
            model, ResolvedConfig.of(draft.config, {"train.micro_batch_size": 1}), machine
        )
        draft.choose("train.micro_batch_size", size, "the most that fits and gains speed")

    events = stored.out_of_memory_events if stored else []
    failed_here = [event["micro_batch_size"] for event in events if event["hardware"] == machine.describe()]
    if failed_here and 1 < min(failed_here) <= size:
        draft.override(
            "train.micro_batch_size", min(failed_here) // 2, f"{min(failed_here)} ran out of memory"
        )


def _largest_micro_batch(model: LanguageModel, config: ResolvedConfig, machine: Machine) -> int:
    size = max(1, _MAX_MICRO_BATCH_TOKENS[machine.device_type] // config.train.seq_len)
    room = USABLE_MEMORY_FRACTION * machine.memory_bytes
    while size > 1 and memory.peak_bytes(model, config, machine, size) > room:
        size = size * 3 // 4
    return even_micro_batch_size(ceil_div(config.train.batch_size, machine.ranks), size)

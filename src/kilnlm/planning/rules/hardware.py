"""The keys that depend on the machine, and never change what a step sees."""

import os

import torch

from kilnlm.config.resolved import ResolvedConfig
from kilnlm.config.values import parse_duration
from kilnlm.data.sampling.prefetch import even_micro_batch_size
from kilnlm.kernels import (
    custom_gemm_is_faster,
    has_fused_loss,
    has_gemm_kernel,
    missing_compile_tool,
    select_gemm,
)
from kilnlm.models.built_in import training_flops_per_token
from kilnlm.models.protocol import LanguageModel
from kilnlm.models.registry import architecture
from kilnlm.planning.draft import Draft
from kilnlm.planning.estimates import memory
from kilnlm.planning.estimates.duration import COMPILE_SECONDS
from kilnlm.planning.estimates.speed import ASSUMED_GPU_MFU, EAGER_SLOWDOWN
from kilnlm.planning.machine import Machine
from kilnlm.planning.rules.run_length import RunLength
from kilnlm.planning.stored_run import StoredRun
from kilnlm.runtime import console, notices
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.errors import UserError
from kilnlm.training.startup.micro_batch import USABLE_MEMORY_FRACTION

# Twice what the host needs to launch a block's forward and backward kernels; an estimate, unchecked on a GPU.
_LAUNCH_SECONDS_PER_BLOCK = 2e-3
_MPS_WRONG_SUM_TERMS = 32_767  # pytorch issue 195163
_MAX_STATE_FRACTION = 0.5  # of a device's memory; the rest is for activations
# Past these, a larger micro batch costs memory and gains no speed.
_MAX_MICRO_BATCH_TOKENS = {"cpu": 4096, "mps": 16_384, "cuda": 131_072}


def openmp_threads() -> int:
    """0 where the environment sets none."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdigit() else 0


def choose_threads(draft: Draft, machine: Machine) -> int:
    if limit := openmp_threads():
        return draft.choose("train.threads", limit, "OMP_NUM_THREADS")
    return draft.choose(
        "train.threads", max(1, machine.cores // machine.local_ranks), "the cores of each rank"
    )


def choose_gemm(draft: Draft, machine: Machine) -> None:
    """Before anything is timed, as it changes the machine's speed."""
    key = "train.custom_gemm"
    if machine.device_type != "cpu":
        return
    if not draft.is_set(key) and has_gemm_kernel():
        draft.choose(key, custom_gemm_is_faster(), "the faster matmul in a timed trial")
    select_gemm(draft.config.train.custom_gemm is True)


def choose_hardware(draft: Draft, machine: Machine, model: LanguageModel, length: RunLength) -> None:
    draft.choose("train.device", machine.device_type, machine.device_name)
    draft.choose("devices", machine.local_ranks, "the ranks on this machine")
    _choose_compile(draft, machine, model, length)
    _choose_parallelism(draft, machine, memory.training_state_bytes(model, draft.config.optim))
    _warn_of_wrong_matmuls(machine, model)


def _warn_of_wrong_matmuls(machine: Machine, model: LanguageModel) -> None:
    """The plain path shares this fault, so the check before step 1 cannot see it. The fused loss avoids it."""
    is_affected = machine.device_type == "mps" and machine.device_name.startswith(("Apple M1", "Apple M2"))
    has_long_sums = model.vocab_size >= _MPS_WRONG_SUM_TERMS and not has_fused_loss(model)
    if is_affected and has_long_sums and torch.__version__ < "2.14":  # which compares as versions do
        notices.warn(
            f"On the {machine.device_name}, torch {torch.__version__} can compute wrong gradients for a vocabulary "
            f"of {model.vocab_size:,}. Install torch 2.14 or newer, or give --train.device cpu."
        )


def budget_compile_seconds(draft: Draft, machine: Machine) -> float:
    """What compiling will take of the budget. This is known before the model, whose size depends on it."""
    assert draft.config.budget is not None
    compiles = draft.config.train.compile
    if compiles == "auto":
        compiles, _ = _should_compile(machine, parse_duration(draft.config.budget))
    return COMPILE_SECONDS if compiles else 0


def _choose_compile(draft: Draft, machine: Machine, model: LanguageModel, length: RunLength) -> None:
    if draft.config.budget:
        eager_seconds = parse_duration(draft.config.budget)
    else:
        eager_seconds = EAGER_SLOWDOWN * _gpu_seconds(draft, machine, model, length.seq_len, length.tokens)
        eager_seconds /= machine.ranks
    draft.choose("train.compile", *_should_compile(machine, eager_seconds))


def _should_compile(machine: Machine, eager_seconds: float) -> tuple[bool, str]:
    if machine.device_type != "cuda":
        return False, "it gains nothing here"
    if eager_seconds / EAGER_SLOWDOWN + COMPILE_SECONDS > eager_seconds:
        return False, "the run is too short to repay it"
    # A GPU that a plan only names is assumed to come with the compiler's tools.
    missing = missing_compile_tool(machine.device) if machine.device else None
    if missing:
        notices.note(f"The run is not compiled, and so is slower: {missing}")
        return False, missing
    return True, "the run is long enough to repay it"


def _gpu_seconds(draft: Draft, machine: Machine, model: LanguageModel, seq_len: int, tokens: int) -> float:
    """For one rank's forward and backward passes over these tokens, once compiled. 0 off CUDA."""
    if machine.device_type != "cuda" or machine.rating is None:
        return 0
    flops_per_token = training_flops_per_token(model, seq_len, draft.config.train.sampled_softmax or 0)
    return tokens * flops_per_token / (ASSUMED_GPU_MFU * machine.rating.peak_flops)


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
    """The last keys to be chosen, as the memory of a step depends on all the others."""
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
    _choose_cuda_graphs(draft, machine, model)


def _choose_cuda_graphs(draft: Draft, machine: Machine, model: LanguageModel) -> None:
    key, config = "train.cuda_graphs", ResolvedConfig.of(draft.config)
    train = config.train
    obstacles = {
        "they need CUDA": machine.device_type != "cuda",
        "collectives are not captured": machine.ranks > 1,
        "document masks change shape from batch to batch": config.data.mask_documents,
        "recomputing activations restores the random state": train.recompute or model.recomputes,
    }
    obstacle = next((reason for reason, is_present in obstacles.items() if is_present), None)
    if obstacle:
        if train.cuda_graphs:
            draft.override(key, False, obstacle)
        return

    sequences = even_micro_batch_size(train.batch_size, train.micro_batch_size)
    seconds = _gpu_seconds(draft, machine, model, train.seq_len, sequences * train.seq_len)
    if seconds > _LAUNCH_SECONDS_PER_BLOCK * len(model.blocks()):
        draft.choose(key, False, "a micro batch keeps the GPU busy without them")
    elif not architecture(config.model.arch).is_llama:  # a replay skips whatever a model does in Python
        draft.choose(key, False, "on by default for llama and qwen3 alone")
    elif 2 * memory.peak_bytes(model, config, machine, sequences) > machine.memory_bytes:
        draft.choose(key, False, "a graph keeps its memory, and evaluation would need more")
    else:
        draft.choose(key, True, "so small a micro batch is bound by kernel launches")


def _largest_micro_batch(model: LanguageModel, config: ResolvedConfig, machine: Machine) -> int:
    size = max(1, _MAX_MICRO_BATCH_TOKENS[machine.device_type] // config.train.seq_len)
    room = USABLE_MEMORY_FRACTION * machine.memory_bytes
    if machine.device_type == "cuda":
        # Where the training state nearly fills the card, half of what it leaves.
        room = max(room, (memory.peak_bytes(model, config, machine, 1) + machine.memory_bytes) / 2)
    while size > 1 and memory.peak_bytes(model, config, machine, size) > room:
        size = size * 3 // 4
    return even_micro_batch_size(ceil_div(config.train.batch_size, machine.ranks), size)

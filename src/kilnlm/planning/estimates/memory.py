"""The peak memory of a rank, from the shapes of a model on the meta device.

`benchmarks/recipes.py` and `benchmarks/budget.py` check the estimate on a CPU. The CUDA factors are untested.
"""

import psutil
import torch

from kilnlm.config.resolved import Resolution, ResolvedConfig
from kilnlm.config.schema import OptimConfig
from kilnlm.kernels import has_cpu_kernels, has_fused_loss, loss_chunk_size
from kilnlm.models.protocol import LanguageModel, count_parameters
from kilnlm.planning.machine import Machine
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError

_MIXED_PRECISION_BYTES = 2.5  # per activation: norms and the residual stream stay float32
_UNFUSED_BYTES_PER_LOGIT = 10  # 16-bit logits, and their log-softmax and gradient in float32
_REVERSIBLE_STREAMS = 6  # two streams, their gradients, and those being rebuilt
_GRADIENT_OVERLAP = 0.8  # how far gradients can reuse the memory that activations free
_MIN_STATE_BYTES_PER_PARAMETER = 12  # its value, its gradient and one moment

_PROCESS_BYTES = 350e6  # Python, torch, the tokenizer and the report
_TRANSFORMERS_BYTES = 170e6
_HEAP_SLACK = 1.25  # freed buffers that malloc keeps
_CUDA_CONTEXT_BYTES = 1e9
_CUDA_ALLOCATOR_SLACK = 1.1


def training_state_bytes(model: LanguageModel, optim: OptimConfig) -> int:
    """Weights, gradients and optimizer state, all float32."""
    roles = model.roles()
    values = 0
    for name, parameter in model.named_parameters():
        moments = 1 if optim.name == "muon" and roles[name] == "matrix" else 2
        ema = 1 if optim.average else 0
        values += (2 + moments + ema) * parameter.numel()
    return torch.float32.itemsize * values


def refuse_oversized_model(resolution: Resolution, machine: Machine) -> None:
    """Where its state alone cannot fit. A host would grant the memory, and kill the process as it is filled."""
    shards = resolution.config.train.shard_count(machine.ranks)
    needed = _MIN_STATE_BYTES_PER_PARAMETER * resolution.parameters / shards
    swap_bytes = 0 if machine.device_type == "cuda" else psutil.swap_memory().total
    if needed > machine.memory_bytes + swap_bytes:
        raise UserError(
            f"A model of {console.format_count(resolution.parameters)} parameters needs over "
            f"{console.format_bytes(needed)} on each rank, and there is {console.format_bytes(machine.memory_bytes)}. "
            "Choose a smaller model, or shard it over more devices; `kilnlm plan` says how many."
        )


def checkpoint_bytes(model: LanguageModel, optim: OptimConfig) -> int:
    gradients = torch.float32.itemsize * count_parameters(model)
    return training_state_bytes(model, optim) - gradients


def peak_bytes(model: LanguageModel, config: ResolvedConfig, machine: Machine, micro_batch_size: int) -> int:
    train = config.train
    shards = train.shard_count(machine.ranks)
    parameters = count_parameters(model)
    activations = _activation_bytes(model, config, machine, micro_batch_size)
    peak = training_state_bytes(model, config.optim) / shards + activations

    if micro_batch_size * machine.ranks >= train.batch_size:
        # Without gradient accumulation, the gradients arrive as the activations leave.
        gradients = torch.float32.itemsize * parameters / shards
        peak -= _GRADIENT_OVERLAP * min(gradients, activations)
    largest = max(parameter.numel() for parameter in model.parameters())
    peak += 2 * torch.float32.itemsize * largest  # working copies

    if shards > 1:
        # FSDP holds the root's weights and two blocks unsharded at a time, with their gradients.
        blocks = model.blocks()
        in_blocks = sum(count_parameters(block) for block in blocks)
        unsharded = parameters - in_blocks + 2 * in_blocks / max(len(blocks), 1)
        peak += 2 * torch.float32.itemsize * unsharded
    elif train.precision != "fp32":
        peak += torch.bfloat16.itemsize * parameters  # autocast's copies of the weights

    if machine.device_type != "cpu":
        return int(_CUDA_ALLOCATOR_SLACK * peak + _CUDA_CONTEXT_BYTES)
    return int(peak + _PROCESS_BYTES + (_TRANSFORMERS_BYTES if config.model.arch == "hf" else 0))


def _activation_bytes(
    model: LanguageModel, config: ResolvedConfig, machine: Machine, micro_batch_size: int
) -> float:
    train = config.train
    on_cpu = machine.device_type == "cpu"
    is_fused = train.compile or (on_cpu and train.precision == "fp32" and has_cpu_kernels())
    value_bytes = torch.float32.itemsize if train.precision == "fp32" else _MIXED_PRECISION_BYTES
    per_block, in_head = model.activations_per_token(train.seq_len, is_fused)
    depth = len(model.blocks())
    if model.recomputes:
        saved = per_block + _REVERSIBLE_STREAMS * model.width
    elif train.recompute:  # activation checkpointing keeps each block's input, in float32
        saved = per_block + depth * model.width * torch.float32.itemsize / value_bytes
    else:
        saved = depth * per_block

    tokens = micro_batch_size * train.seq_len
    # The backward pass works on one more block's worth.
    total = tokens * value_bytes * (saved + per_block + in_head)
    if on_cpu:
        total *= _HEAP_SLACK
    if has_fused_loss(model):
        logits = min(tokens, loss_chunk_size(model.vocab_size, machine.device_type)) * model.vocab_size
        total += logits * (torch.float32.itemsize if is_fused else _UNFUSED_BYTES_PER_LOGIT)
    return total

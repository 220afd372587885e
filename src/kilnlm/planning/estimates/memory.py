"""The peak memory of a rank, from the shapes of a model on the meta device.

`benchmarks/recipes.py` and `benchmarks/budget.py` check the estimate on a CPU. For GPUs the tests compare
`tensor_bytes` with full-size steps on fake tensors; the allowances for their allocators and drivers are guesses.
"""

import torch

from kilnlm.config.resolved import Resolution, ResolvedConfig
from kilnlm.config.schema import OptimConfig
from kilnlm.data.sampling.candidates import candidate_count
from kilnlm.kernels import has_cpu_kernels, has_fused_loss, loss_chunk_size
from kilnlm.models.protocol import LanguageModel, count_parameters
from kilnlm.planning.machine import Machine
from kilnlm.runtime import console
from kilnlm.runtime.devices import DTYPES
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.system import host
from kilnlm.training.startup.attention_memory import attention_memory

_PLAIN_MIXED_PRECISION_BYTES = 3.0  # per activation: plain norms, RoPE and attention work in float32
_PLAIN_BYTES_PER_LOGIT = 12  # the logits, their log-softmax and their gradient, at worst in float32
_GPU_BACKWARD_BLOCKS = 0.3  # the gradients in flight, as a fraction of a block's activations
_REVERSIBLE_STREAMS = 6  # two streams, their gradients, and those being rebuilt
_GRADIENT_OVERLAP = 0.8  # how far gradients can reuse the memory that activations free
_MIN_STATE_BYTES_PER_PARAMETER = 12  # its value, its gradient and one moment

_PROCESS_BYTES = 350e6  # Python, torch, the tokenizer and the report
_TRANSFORMERS_BYTES = 170e6
_HEAP_SLACK = 1.25  # freed buffers that malloc keeps
_GPU_CONTEXT_BYTES = 1e9
_GPU_ALLOCATOR_SLACK = 1.1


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
    swap_bytes = 0 if machine.device_type == "cuda" else host.swap_memory()
    if needed > machine.memory_bytes + swap_bytes:
        raise UserError(
            f"A model of {console.format_count(resolution.parameters)} parameters needs over "
            f"{console.format_bytes(needed)} on each rank, and there is {console.format_bytes(machine.memory_bytes)}. "
            "Choose a smaller model, or shard it over more devices; `kilnlm plan` says how many."
        )


def checkpoint_bytes(model: LanguageModel, optim: OptimConfig) -> int:
    gradients = torch.float32.itemsize * count_parameters(model)
    return training_state_bytes(model, optim) - gradients


def tensor_bytes(
    model: LanguageModel, config: ResolvedConfig, machine: Machine, micro_batch_size: int
) -> float:
    """The most that a step's tensors hold at once."""
    train = config.train
    shards = train.shard_count(machine.ranks)
    parameters = count_parameters(model)
    activations = _activation_bytes(model, config, machine, micro_batch_size)
    peak = training_state_bytes(model, config.optim) / shards + activations

    gradients = torch.float32.itemsize * parameters / shards
    accumulates = micro_batch_size * machine.ranks < train.batch_size
    if shards == 1 and machine.ranks > 1:
        peak += gradients if accumulates else 0  # until the last micro batch they lie beside DDP's buckets
    elif not (accumulates or train.recompute or model.recomputes):
        peak -= _GRADIENT_OVERLAP * min(gradients, activations)  # they arrive as the activations leave
    largest = max(parameter.numel() for parameter in model.parameters())
    peak += 2 * torch.float32.itemsize * largest  # working copies

    if shards > 1:
        # FSDP holds the root's weights and two blocks unsharded at a time, with their gradients.
        blocks = model.blocks()
        in_blocks = sum(count_parameters(block) for block in blocks)
        unsharded = parameters - in_blocks + 2 * in_blocks / max(len(blocks), 1)
        peak += 2 * torch.float32.itemsize * unsharded
    elif train.precision != "fp32" and not model.recomputes:
        peak += torch.bfloat16.itemsize * parameters  # autocast's copies of the weights

    return peak


def peak_bytes(model: LanguageModel, config: ResolvedConfig, machine: Machine, micro_batch_size: int) -> int:
    """With what the allocator wastes, and what the process holds beside its tensors."""
    peak = tensor_bytes(model, config, machine, micro_batch_size)
    if machine.device_type != "cpu":
        return int(_GPU_ALLOCATOR_SLACK * peak + _GPU_CONTEXT_BYTES)
    return int(peak + _PROCESS_BYTES + (_TRANSFORMERS_BYTES if config.model.arch == "hf" else 0))


def _activation_bytes(
    model: LanguageModel, config: ResolvedConfig, machine: Machine, micro_batch_size: int
) -> float:
    train = config.train
    on_cpu = machine.device_type == "cpu"
    # On a GPU the trial before step 1 runs eagerly, so what compiling saves is of no use.
    is_lean = (
        on_cpu and train.kernels and (train.compile or (train.precision == "fp32" and has_cpu_kernels()))
    )
    value_bytes = _bytes_per_activation(model, config)
    block_values, head_values = model.activations_per_token(train.seq_len, is_lean)
    block = value_bytes * block_values
    attention = attention_memory(model, config, machine.fast_precision)

    depth = len(model.blocks())
    stored_block = block + attention.saved
    if model.recomputes:
        # A reversible block recomputes one of its two branches at a time. On a CPU the estimate allows for both.
        streams = _REVERSIBLE_STREAMS * torch.float32.itemsize * model.width
        saved = streams + (stored_block if on_cpu else stored_block / 2)
    elif train.recompute:  # activation checkpointing keeps each block's input
        saved = stored_block + depth * value_bytes * model.width
    else:
        saved = depth * stored_block
    working = (1 if on_cpu else _GPU_BACKWARD_BLOCKS) * block + attention.working

    tokens = micro_batch_size * train.seq_len
    total = tokens * (saved + working + value_bytes * head_values)
    if on_cpu:
        total *= _HEAP_SLACK
    if train.sampled_softmax:  # each sequence's rows of the head, and their gradient
        rows = micro_batch_size * candidate_count(train.sampled_softmax, train.seq_len)
        total += 2 * torch.float32.itemsize * rows * model.width
    return total + _logits_bytes(model, config, tokens, is_lean)  # evaluation needs them all


def _bytes_per_activation(model: LanguageModel, config: ResolvedConfig) -> float:
    if config.train.precision == "fp32":
        return torch.float32.itemsize
    if config.train.kernels:
        return model.mixed_precision_bytes
    return max(model.mixed_precision_bytes, _PLAIN_MIXED_PRECISION_BYTES)


def _logits_bytes(model: LanguageModel, config: ResolvedConfig, tokens: int, is_lean: bool) -> int:
    train = config.train
    if not has_fused_loss(model):
        return 0  # they are among the head's activations
    if not train.kernels:
        return _PLAIN_BYTES_PER_LOGIT * tokens * model.vocab_size
    copies = 1 if is_lean else 2  # the logits, and their gradient unless it overwrites them
    chunk_size = min(tokens, loss_chunk_size(model.vocab_size, train.device))
    return copies * DTYPES[train.precision].itemsize * chunk_size * model.vocab_size

"""The memory and the disk that a run takes, from the model's outline alone."""

from kilnlm.config.schema import Config, OptimConfig
from kilnlm.kernels.interface import has_cpu_kernels, has_fused_loss, loss_chunk_size
from kilnlm.models.build import count_parameters
from kilnlm.models.protocol import LanguageModel
from kilnlm.planning.hardware import Machine
from kilnlm.training.parallel import shards_of
from kilnlm.training.startup.micro_batch import ENOUGH_TOKENS

_PROCESS_BYTES = 350e6  # Python, torch, the tokenizer and the report
_TRANSFORMERS_BYTES = 170e6
_CUDA_CONTEXT_BYTES = 1e9
_HEAP_SLACK = 1.25  # freed buffers that the allocator keeps


def state_bytes(model: LanguageModel, optim: OptimConfig) -> int:
    """Weights, gradients and the optimiser's state, all float32."""
    copies = {
        name: 3 if optim.name == "muon" and role == "matrix" else 4 for name, role in model.roles().items()
    }
    return sum(
        4 * (copies[name] + bool(optim.average)) * one.numel() for name, one in model.named_parameters()
    )


def peak_bytes(model: LanguageModel, config: Config, machine: Machine, rows: int) -> int:
    """Of one rank's device, with a micro batch of `rows`."""
    train, on_cpu, shards = config.train, machine.type == "cpu", shards_of(config.train, machine.ranks)
    length, blocks, parameters = train.seq_len or 1, model.blocks(), count_parameters(model)
    lean = train.compile is True or (on_cpu and train.precision == "fp32" and has_cpu_kernels())
    each, head = model.activations_per_token(length, lean)
    depth, itemsize = (
        len(blocks),
        4 if train.precision == "fp32" else 2.5,
    )  # norms and the stream stay float32
    if model.recomputes:
        kept = each + 6 * model.width
    else:
        kept = each + depth * model.width * 4 / itemsize if train.recompute else depth * each
    activations = rows * length * itemsize * (kept + each + head) * (_HEAP_SLACK if on_cpu else 1)
    if has_fused_loss(model):
        logits = min(rows * length, loss_chunk_size(model.vocab_size, machine.type)) * model.vocab_size
        activations += logits * (4 if lean else 10)

    state, gradients = state_bytes(model, config.optim) / shards, 4 * parameters / shards
    largest = max(one.numel() for one in model.parameters())
    # In a step of one micro batch, the gradients arrive as the activations leave.
    overlap = 0.8 * min(gradients, activations) if rows * machine.ranks >= (train.batch_size or 1) else 0
    peak = state + activations - overlap + 8 * largest
    if shards > 1:  # the root's weights and two blocks are whole at a time, with their gradients
        in_blocks = sum(map(count_parameters, blocks))
        peak += 8 * (parameters - in_blocks + 2 * in_blocks / max(depth, 1))
    elif train.precision != "fp32":
        peak += 2 * parameters
    if not on_cpu:
        return int(1.1 * peak + _CUDA_CONTEXT_BYTES)
    return int(peak + _PROCESS_BYTES + (_TRANSFORMERS_BYTES if config.model.arch == "hf" else 0))


def fitting_micro_batch(model: LanguageModel, config: Config, machine: Machine) -> int:
    """What the trial before a run would find."""
    train = config.train
    share = -(-(train.batch_size or 1) // machine.ranks)
    rows = train.micro_batch_size or max(1, ENOUGH_TOKENS[machine.type] // (train.seq_len or 1))
    while (
        rows > 1
        and not train.micro_batch_size
        and peak_bytes(model, config, machine, rows) > 0.85 * machine.memory
    ):
        rows = rows * 3 // 4
    return -(-share // -(-share // min(rows, share)))


def checkpoint_bytes(model: LanguageModel, config: Config) -> int:
    return state_bytes(model, config.optim) - 4 * count_parameters(model)

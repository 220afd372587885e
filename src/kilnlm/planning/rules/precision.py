"""The precision to compute in: the one that the hardware is known to be fast at, or that a timed trial finds."""

from functools import partial

import torch
from torch import Tensor

from kilnlm.config.model import ModelConfig
from kilnlm.kernels import apply_kernels
from kilnlm.models.build import build_model
from kilnlm.models.registry import architecture
from kilnlm.planning.draft import Draft
from kilnlm.planning.machine import Machine
from kilnlm.planning.rules.run_length import RunLength
from kilnlm.runtime import console, devices
from kilnlm.runtime.accelerators.precision_trial import speedups
from kilnlm.runtime.accelerators.rating import seconds_per_call
from kilnlm.runtime.arithmetic import round_up

# The trial on a CPU. A narrower model spends too little of its time in matmuls to be worth one.
_MIN_CPU_BF16_WIDTH = 256
_MAX_TRIAL_WIDTH = 1024
_TRIAL_TOKENS = 1024
_TRIAL_HEAD_DIM = 64
_CLEAR_GAIN = 1.15  # above the noise of a short trial, and worth a narrower format


def choose_precision(draft: Draft, machine: Machine, width: int, length: RunLength) -> None:
    on_cpu = machine.device_type == "cpu"
    may_gain_on_cpu = on_cpu and machine.fast_precision == "bf16" and width >= _MIN_CPU_BF16_WIDTH
    if machine.device_type == "mps" or may_gain_on_cpu:
        if not draft.is_set("train.precision"):
            draft.choose("train.precision", *_fastest_in_a_trial(draft, machine, width, length))
        return
    fastest = "fp32" if on_cpu else machine.fast_precision
    precision = draft.choose("train.precision", fastest, "the fastest here")
    is_native = precision in ("fp32", machine.fast_precision) or machine.fast_precision == "bf16"
    if not is_native:
        console.warn(
            f"{machine.device_name} is slow at {precision}. train.precision {machine.fast_precision} would be faster."
        )


def _fastest_in_a_trial(draft: Draft, machine: Machine, width: int, length: RunLength) -> tuple[str, str]:
    """The precision and the reason for it. Each format must clearly beat the wider ones."""
    assert machine.device is not None
    if machine.device_type == "cpu":
        gains = {"bf16": _bf16_speedup_on_cpu(draft, width, length.seq_len)}
    else:
        gains = speedups(machine.device, width, length.seq_len, length.batch_size)
    if draft.config.model.init_from:
        # A model that was trained in bf16 may have activations beyond fp16's range.
        gains.pop("fp16", None)
    best, best_gain = "fp32", 1.0
    for precision in ("bf16", "fp16"):
        if gains.get(precision, 0) >= _CLEAR_GAIN * best_gain:
            best, best_gain = precision, gains[precision]
    if best == "fp32":
        return best, "16 bits were not clearly faster in a timed trial"
    return best, f"{best_gain:.1f} times as fast as fp32 in a timed trial"


def _bf16_speedup_on_cpu(draft: Draft, width: int, seq_len: int) -> float:
    """Of one Llama layer as it is trained. bf16 must make up for losing the C kernels, which are for float32."""
    train, device = draft.config.train, torch.device("cpu")
    assert train.threads is not None
    devices.configure_torch(device, train.threads)
    width = min(round_up(width, _TRIAL_HEAD_DIM), _MAX_TRIAL_WIDTH)
    heads = width // _TRIAL_HEAD_DIM
    shape = {
        "vocab_size": width,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": 1,
    }
    shape |= {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": _TRIAL_HEAD_DIM}
    model = build_model(ModelConfig.model_validate(shape | {"initializer_range": 0.02}), seed=0)
    if train.kernels and architecture(draft.config.model.arch).built_in:
        apply_kernels(model)
    seq_len = min(seq_len, _TRIAL_TOKENS)
    ids = torch.arange(_TRIAL_TOKENS // seq_len * seq_len).view(-1, seq_len) % width

    def step(precision: str) -> Tensor:
        with devices.autocast(device, precision):
            loss = model(ids, targets=ids).loss
        loss.backward()
        return loss

    return seconds_per_call(partial(step, "fp32")) / seconds_per_call(partial(step, "bf16"))

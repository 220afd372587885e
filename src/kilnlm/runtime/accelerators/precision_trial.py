"""A timed trial of mixed precision, for a device that does not say whether it gains: a Mac's GPU."""

from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm.runtime import devices
from kilnlm.runtime.accelerators.rating import seconds_per_call
from kilnlm.runtime.arithmetic import round_up

# These keep the trial to about a second on the first Apple GPUs, and to a few hundred MB.
_MAX_WIDTH = 2048
_MAX_SEQ_LEN = 1024
_MAX_ACTIVATIONS = 2**21  # tokens x width
_HEAD_DIM = 64
_MAX_GRADIENT_ERROR = 0.1  # relative to fp32's; bf16's rounding gives about a tenth of this


def speedups(
    device: torch.device, width: int, seq_len: int, batch_size: int | None = None
) -> dict[str, float]:
    """How many times as fast as fp32 a transformer block trains in bf16 and in fp16.

    A precision is left out where the OS or torch lacks it, or gets the gradient wrong in it.
    """
    width = min(round_up(width, _HEAD_DIM), _MAX_WIDTH)
    seq_len = min(seq_len, _MAX_SEQ_LEN)
    sequences = _MAX_ACTIVATIONS // (width * seq_len)
    sequences = min(sequences, batch_size or sequences)

    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(sequences, seq_len, width, generator=generator)
    shapes = [(3 * width, width), (width, width), (6 * width, width), (width, 3 * width)]
    weights = [torch.randn(shape, generator=generator) / shape[1] ** 0.5 for shape in shapes]
    train = partial(_forward_backward, [tensor.to(device).requires_grad_() for tensor in (inputs, *weights)])

    exact = train("fp32")
    fp32_seconds = seconds_per_call(partial(train, "fp32"))
    gains = {}
    for precision in ("bf16", "fp16"):
        with suppress(RuntimeError, TypeError):  # MPS refuses a dtype with either
            if (train(precision) - exact).norm() < _MAX_GRADIENT_ERROR * exact.norm():
                gains[precision] = fp32_seconds / seconds_per_call(partial(train, precision))
    return gains


def _forward_backward(tensors: list[Tensor], precision: str) -> Tensor:
    """Returns the gradient of `qkv`, which depends on every operation."""
    inputs, qkv, out, gate_up, down = tensors
    sequences, seq_len, width = inputs.shape
    with devices.autocast(inputs.device, precision):
        heads = F.linear(F.rms_norm(inputs, [width]), qkv).view(sequences, seq_len, -1, _HEAD_DIM)
        if heads.dtype != devices.DTYPES[precision]:
            raise TypeError(f"autocast has turned {precision} off")
        q, k, v = heads.transpose(1, 2).chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        hidden = inputs + F.linear(attended.transpose(1, 2).flatten(2), out)
        gate, up = F.linear(F.rms_norm(hidden, [width]), gate_up).chunk(2, dim=-1)
        hidden = hidden + F.linear(F.silu(gate) * up, down)
    _, qkv_gradient, *_ = torch.autograd.grad(hidden, tensors, inputs.detach())
    return qkv_gradient

"""An ESTIMATE of an eager step on an H100, with no GPU: python benchmarks/traffic.py

One micro batch's forward and backward pass runs at full size, in bf16, on tensors without values, which take the
kernels that CUDA would choose. Every kernel but the matmuls and attention is charged the bytes of its inputs and
outputs. The time is a roofline: it knows nothing of caches, launches or the optimizer.
"""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from common import shape
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from kilnlm.config.model import ModelConfig
from kilnlm.kernels import apply_kernels
from kilnlm.models.build import build_on_meta

# The model, the sequences of a micro batch, and their length.
CASES = {
    "apex-350m": (shape(50304, 1024, 2816, 24, 16, 16), 64, 512),
    "a 10-minute shape": (shape(32768, 512, 1536, 11, 8, 8), 96, 1024),
}
# What an H100 is assumed to sustain, and its data sheet's peak.
MATMUL_FLOPS = 650e12
ATTENTION_FLOPS = 250e12
BYTES_PER_SECOND = 2.6e12
PEAK_FLOPS = 989e12


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kernels = 0
        self.bytes: Counter[str] = Counter()
        self.compute_seconds = 0.0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        if operator.is_view or operator.namespace != "aten" or "empty" in name or name == "_unsafe_view":
            return result
        self.kernels += 1
        count_flops = flop_registry.get(operator.overloadpacket)
        if count_flops is None:
            self.bytes[name] += sum(map(_stored_bytes, _tensors_moved(name, args, result)))
        elif "attention" in name:  # the causal mask spares half
            self.compute_seconds += count_flops(*args, **kwargs, out_val=result) / 2 / ATTENTION_FLOPS
        else:
            self.compute_seconds += count_flops(*args, **kwargs, out_val=result) / MATMUL_FLOPS
            if name == "addmm":  # the addend is read on top of what a matmul moves
                self.bytes[name] += _stored_bytes(args[0])
        return result


def _tensors_moved(name: str, args: Any, result: Any) -> list[Tensor]:
    if name in ("gather", "embedding"):  # only the chosen values are read
        moved = [args[1:], result, result]
    elif name in ("scatter_", "scatter_add_"):
        moved = args[1:]
    elif name in ("copy_", "fill_", "zero_") or name.endswith("_like") or name.startswith("new_"):
        moved = [args[1:], result]
    elif name == "_fused_rms_norm_backward":  # a second kernel reads both again, for the weight's gradient
        moved = [args, args[:2], result]
    else:
        moved = [args, result]
    return [leaf for leaf in tree_leaves(moved) if isinstance(leaf, Tensor)]


def _stored_bytes(tensor: Tensor) -> int:
    """A broadcast value is read once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def count(sizes: dict[str, Any], batch_size: int, seq_len: int, fast: bool) -> tuple[Counting, float]:
    """The counts and the model's FLOPs. The process must have the stand-in's H100."""
    head_dim = sizes["hidden_size"] // sizes["num_attention_heads"]
    model = build_on_meta(ModelConfig(arch="llama", head_dim=head_dim, **sizes))
    if fast:
        apply_kernels(model)
    with FakeTensorMode():
        weights = {
            name: torch.empty(weight.shape, device="cuda", requires_grad=True)
            for name, weight in model.named_parameters()
        }
        ids = torch.zeros(batch_size, seq_len, dtype=torch.long, device="cuda")
        for _ in range(2):  # the second accumulates gradients, as most micro batches do
            with Counting() as counting:
                with torch.autocast("cuda", torch.bfloat16):
                    loss = torch.func.functional_call(model, weights, ids, {"targets": ids}).loss
                loss.backward()
    return counting, model.flops_per_token(seq_len) * batch_size * seq_len


def report() -> None:
    print("Estimate, not a measurement: one eager micro batch on an H100, in bf16")
    for label, (sizes, batch_size, seq_len) in CASES.items():
        print(f"{label}, {batch_size} x {seq_len}")
        for path, fast in (("plain model", False), ("fast path", True)):
            counting, model_flops = count(sizes, batch_size, seq_len, fast)
            seconds = counting.compute_seconds + counting.bytes.total() / BYTES_PER_SECOND
            largest = ", ".join(f"{name} {size / 1e9:.0f}" for name, size in counting.bytes.most_common(4))
            print(
                f"  {path}: {counting.kernels:,} kernels, {counting.bytes.total() / 1e9:.0f} GB outside matmuls "
                f"({largest}), {model_flops / seconds / PEAK_FLOPS:.0%} MFU"
            )


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import stand_in

    stand_in.install(stand_in.H100)
    report()

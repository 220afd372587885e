"""The launches and the dtypes of an optimizer step."""

import pytest
import stand_in
import torch
from models.tiny_models import tiny_model
from torch.utils._python_dispatch import TorchDispatchMode

from kilnlm.config.resolved import ResolvedMuon
from kilnlm.runtime.distributed import World
from kilnlm.training.optim.optimizer import Optimizer
from kilnlm.training.parallel import ParallelLayout

GRADIENT_SIZE = 1e-8  # below fp16's smallest number
MUON = {
    "lr": 0.02,
    "betas": (0.9, 0.95),
    "weight_decay": 0.1,
    "final_lr_fraction": 0,
    "momentum": 0.95,
    "ns_steps": 5,
    "adam_lr": 1e-3,
    "adam_weight_decay": 0.1,
}


class RefusingTheSlowPath(TorchDispatchMode):
    """CUDA runs a foreach operator a tensor at a time, unless its lists agree (ATen's ForeachUtils.h)."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "_foreach_" in str(operator) and args[0][0].is_cuda:
            lists = [tensors for tensors in args if isinstance(tensors, list | tuple)]
            for alike in zip(*lists, strict=True):
                assert len({(x.shape, x.stride()) for x in alike}) == 1 and alike[0].is_contiguous()
                assert len({x.dtype for x in alike}) == 1 or "copy" in str(operator)
        return operator(*args, **kwargs or {})


def step(device, precision, depth=2):
    """The change of the hidden matrices, and the record of the step."""
    model = tiny_model(num_hidden_layers=depth).to(device)
    layout = ParallelLayout(World(torch.device(device)))
    optimizer = Optimizer(model, ResolvedMuon(name="muon", **MUON), layout, precision)
    rng = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.grad = (GRADIENT_SIZE * torch.randn(weight.shape, generator=rng)).to(device)

    def matrices():
        return torch.cat(
            [weight.detach().flatten() for name, weight in model.named_parameters() if "_proj" in name]
        )

    before = matrices()
    with stand_in.recording() as record, RefusingTheSlowPath():
        optimizer.step(optimizer.local_gradients(), 1.0, 1)
    return (matrices() - before).cpu(), record


@pytest.mark.parametrize(("card", "precision"), [("h100", "bf16"), ("t4", "fp16")])
def test_launches_do_not_grow_with_depth(request, card, precision):
    process = request.getfixturevalue(card)
    shallow, deep = (process.run(step, "cuda", precision, depth)[0][1] for depth in (1, 6))
    assert deep.operators == shallow.operators
    assert not deep.syncs


@pytest.mark.parametrize(
    ("card", "device", "precision", "dtype"),
    [
        ("h100", "cuda", "bf16", "bfloat16"),
        ("h100", "cuda", "fp32", "float32"),
        ("t4", "cuda", "fp16", "float16"),
        ("mac", "mps", "bf16", "bfloat16"),
        ("mac", "mps", "fp16", "float16"),
    ],
)
def test_newton_schulz_runs_in_the_runs_precision_and_agrees_with_float32(
    request, card, device, precision, dtype
):
    (change, record), _ = request.getfixturevalue(card).run(step, device, precision)
    assert record.dtypes_of("bmm", "baddbmm") == {dtype}
    exact, _ = step("cpu", "fp32")
    assert (change - exact).norm() < 0.05 * exact.norm()


def test_bf16_needs_no_float32_copy_of_a_matrix(h100):
    (_, record), _ = h100.run(step, "cuda", "bf16")
    assert (
        max(torch.Size(shape).numel() for _, dtype, shape in record.allocations if "float32" in str(dtype))
        < 16
    )

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from models.tiny_models import allocations

from kilnlm.kernels import fused_loss
from kilnlm.kernels.fast_layers import FastLinear
from kilnlm.models.protocol import SampledIds


@pytest.fixture(params=["C kernels", "torch alone"])
def backend(request, monkeypatch):
    if request.param == "C kernels":
        request.getfixturevalue("c_kernels")
        request.getfixturevalue("gemm_at_any_size")
    else:
        monkeypatch.setattr("kilnlm.kernels.cpu.library.load_library", lambda: None)


@pytest.mark.parametrize("chunk_size", [16, 64])
@pytest.mark.parametrize("logit_scale", [1, 100])  # the second overflows a naive exponential
def test_it_equals_cross_entropy_and_never_holds_all_logits(backend, chunk_size, logit_scale, monkeypatch):
    monkeypatch.setattr(fused_loss, "loss_chunk_size", lambda *_: chunk_size)
    torch.manual_seed(0)
    head = FastLinear(8, 301, bias=False)
    hidden = (logit_scale * torch.randn(200, 8)).requires_grad_()
    targets = torch.randint(301, (200,)).masked_fill(torch.arange(200) % 5 == 0, -100)
    plain = F.cross_entropy(hidden @ head.weight.T, targets, reduction="sum")
    expected = torch.autograd.grad(3 * plain, (hidden, head.weight))
    with torch.profiler.profile(profile_memory=True) as profile:
        fused = fused_loss.FusedHeadLoss()(head, hidden, targets)
        found = torch.autograd.grad(3 * fused, (hidden, head.weight))
    torch.testing.assert_close((fused, *found), (plain, *expected), rtol=1e-4, atol=1e-4 * logit_scale)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= chunk_size * 301 * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("path", ["eager", "compiled", "hooked"])
def test_half_precision_makes_no_float32_logits(dtype, path, monkeypatch):
    monkeypatch.setattr(fused_loss, "loss_chunk_size", lambda *_: 16)
    torch.manual_seed(0)
    head, loss = FastLinear(8, 31, bias=False), fused_loss.FusedHeadLoss()
    hidden = torch.randn(1, 80, 8).requires_grad_()
    targets = torch.randint(31, (1, 80)).masked_fill(torch.arange(80) % 5 == 0, -100)
    plain = F.cross_entropy(head(hidden)[0], targets[0], reduction="sum")
    expected = torch.autograd.grad(3 * plain, (hidden, head.weight))
    if path == "compiled":
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    if path == "hooked":
        head.register_forward_hook(lambda *_: None)
    with allocations() as made, torch.autocast("cpu", dtype):
        fused = loss(head, hidden.to(dtype), targets)
        found = torch.autograd.grad(3 * fused, (hidden, head.weight))
    torch.testing.assert_close((fused, *found), (plain, *expected), rtol=0.02, atol=0.15)
    assert not found[0][:, ::5].any()
    width = 31 if path == "hooked" else 64  # the vocabulary is padded for the matmuls
    assert any(shape[-1:] == (width,) for name, _, shape in made if name.startswith("mm"))
    writers = {name for name, dtype, shape in made if shape[-1:] == (width,) and dtype == torch.float32}
    if path == "compiled":  # Inductor keeps these in registers, unless one is a scatter's target
        assert not any("scatter" in name for name in writers)
    else:
        assert not writers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_sampled_softmax_is_a_full_one_without_the_other_ids(backend, dtype, is_sparse, monkeypatch):
    monkeypatch.setattr(fused_loss, "loss_chunk_size", lambda *_: 80)  # two sequences, and then the third
    torch.manual_seed(0)
    head, loss = FastLinear(8, 301, bias=False), fused_loss.FusedHeadLoss()
    loss.has_sparse_gradient = is_sparse
    hidden = torch.randn(3, 40, 8).requires_grad_()
    ids = torch.stack([torch.randperm(300)[:48].sort().values for _ in range(3)])
    targets = ids.gather(1, torch.randint(44, (3, 40))).masked_fill(torch.arange(40) % 5 == 0, -100)
    corrections = 2 * torch.rand(3, 48)
    ids[0, 44:], corrections[0, 44:] = 300, -torch.inf
    bias = torch.full((3, 301), -torch.inf).scatter(1, ids, corrections)
    plain = F.cross_entropy((hidden @ head.weight.T + bias[:, None]).mT, targets, reduction="sum")
    expected = torch.autograd.grad(3 * plain, (hidden, head.weight))
    with torch.autocast("cpu", dtype) if dtype != torch.float32 else nullcontext():
        fused = loss(head, hidden, targets, SampledIds(ids, corrections))
        grad_hidden, grad_head = torch.autograd.grad(3 * fused, (hidden, head.weight))
    assert grad_head.is_sparse == is_sparse
    tolerance = {"rtol": 1e-4, "atol": 1e-4} if dtype == torch.float32 else {"rtol": 0.02, "atol": 0.15}
    torch.testing.assert_close((fused, grad_hidden, grad_head.to_dense()), (plain, *expected), **tolerance)


def test_the_head_s_gradient_does_not_overflow_in_fp16():
    """One frequent target, and a hidden state that all tokens share, as early in training."""
    head, hidden = FastLinear(4, 16, bias=False), torch.full((8192, 4), 30.0)
    torch.nn.init.zeros_(head.weight)
    with torch.autocast("cpu", torch.float16):
        loss = fused_loss.FusedHeadLoss()(head, hidden.half(), torch.zeros(8192, dtype=torch.long))
    (loss / 8192).backward()
    torch.testing.assert_close(
        head.weight.grad[:2, 0], torch.tensor([-30 * 15 / 16, 30 / 16]), rtol=2e-3, atol=0
    )


def test_a_mac_takes_smaller_chunks_than_a_cuda_gpu():
    assert [fused_loss.loss_chunk_size(32768, device) for device in ("mps", "cuda")] == [2048, 8192]

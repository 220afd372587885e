import pytest
import torch
import torch.nn.functional as F
from models.tiny_models import allocations

from kilnlm.kernels import fused_loss
from kilnlm.kernels.fast_layers import FastLinear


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

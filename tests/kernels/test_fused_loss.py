import pytest
import torch
import torch.nn.functional as F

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


def test_chunks_add_up_in_low_precision(monkeypatch):
    monkeypatch.setattr(fused_loss, "loss_chunk_size", lambda *_: 16)
    torch.manual_seed(0)
    head, hidden, targets = FastLinear(8, 31, bias=False), torch.randn(70, 8), torch.randint(31, (70,))
    plain = F.cross_entropy(head(hidden), targets, reduction="sum")
    with torch.autocast("cpu", torch.bfloat16):
        fused = fused_loss.FusedHeadLoss()(head, hidden, targets)
    found, expected = (torch.autograd.grad(loss, head.weight) for loss in (fused, plain))
    torch.testing.assert_close((fused, found), (plain, expected), rtol=0.02, atol=0.05)

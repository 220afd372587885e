"""The fused loss keeps clear of the matmuls that Metal gets wrong, which the stand-in refuses."""

from unittest.mock import patch

import pytest
import torch

from kilnlm.kernels.fast_layers import FastLinear
from kilnlm.kernels.fused_loss import FusedHeadLoss


def gradients(device, vocab_size):
    torch.manual_seed(0)
    head = FastLinear(4, vocab_size, bias=False).to(device)
    hidden = torch.randn(6, 4).to(device).requires_grad_()
    with patch("kilnlm.kernels.fused_loss.loss_chunk_size", return_value=4):
        FusedHeadLoss()(head, hidden, torch.randint(vocab_size, (6,)).to(device)).backward()
    return hidden.grad.cpu(), head.weight.grad.cpu()


@pytest.mark.parametrize("vocab_size", [50, 50_257])
def test_several_chunks_and_a_large_vocabulary_give_a_cpu_s_gradients(mac, vocab_size):
    found, _ = mac.run(gradients, "mps", vocab_size)
    torch.testing.assert_close(found, gradients("cpu", vocab_size))

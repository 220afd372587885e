import torch

from kilnlm.runtime.accelerators.tf32 import without_tf32


def test_a_setting_made_through_the_newer_interface_comes_back():
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        with without_tf32():
            assert not matmul.allow_tf32
            assert (
                torch.backends.cudnn.conv.fp32_precision == torch.backends.cudnn.rnn.fp32_precision == "ieee"
            )
        assert matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before

"""The bit transformer's logged figures K, C and S. None of them enters the loss."""

import math

import torch
from torch import Tensor

from kilnlm.config.shapes import BitShape


def _certainty(p: Tensor) -> Tensor:
    """1 minus the binary entropy in bits, which is the KL divergence from a fair coin."""
    return 1 + (torch.xlogy(p, p) + torch.xlogy(1 - p, 1 - p)) / math.log(2)


def _masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return values.where(mask, 0).sum(-1) / mask.sum(-1).clamp(min=1)


@torch.no_grad()
def compute_telemetry(p_one: Tensor, lengths: Tensor, shape: BitShape) -> dict[str, Tensor]:
    """From the predicted probabilities of a 1, [batch, seq_len]. Means over the sequences that are not empty."""
    is_token = torch.arange(p_one.shape[1], device=p_one.device) < lengths[:, None]
    negentropy = _certainty(_masked_mean(p_one, is_token))
    complexity = _masked_mean(p_one.diff().abs(), is_token[:, 1:])
    divergence = _masked_mean(_certainty(p_one), is_token)
    symbiosis = torch.sigmoid(
        shape.lambda_K * negentropy + shape.lambda_C * complexity - shape.lambda_S * divergence
    )
    figures = {"negentropy": negentropy, "lz_complexity": complexity, "symbiosis": symbiosis}
    return {name: _masked_mean(values, lengths > 0) for name, values in figures.items()}

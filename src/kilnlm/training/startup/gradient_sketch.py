"""The loss and the gradients of one pass, reduced to a few kB a parameter, and how far two passes are apart."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm.training.parallel import ParallelLayout, to_local

_SKETCH_SIZE = 4093  # a prime, so that the rows of a matrix do not fall on each other
# A gradient may be zero but for rounding, as that of a key's bias is. Its error is then measured against this
# fraction of the median parameter's gradient.
_NEGLIGIBLE_FRACTION = 0.01


def sketch(gradient: Tensor) -> Tensor:
    """This rank's shard, cut into pieces that are summed. Every element counts, and distances stay about the same."""
    flat = to_local(gradient).flatten()
    pieces, rest = divmod(len(flat), _SKETCH_SIZE)
    whole, tail = flat.split([len(flat) - rest, rest])
    return whole.view(pieces, _SKETCH_SIZE).sum(0) + F.pad(tail, (0, _SKETCH_SIZE - rest))


@dataclass(frozen=True)
class PassSketch:
    loss: float
    gradients: Tensor
    """[parameters, sketch size], on the CPU."""

    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and bool(self.gradients.isfinite().all())


def relative_errors(found: PassSketch, exact: PassSketch, sizes: Tensor, layout: ParallelLayout) -> Tensor:
    """The error of the loss, and then of each parameter's gradient, on the replica where it is largest.

    `sizes` has the number of elements in each parameter. All ranks call this, and get the same result.
    """
    found_rows = [torch.tensor([found.loss]), *found.gradients]
    exact_rows = [torch.tensor([exact.loss]), *exact.gradients]
    squares = [
        [(one.double() - other).square().sum().item(), other.double().square().sum().item()]
        for one, other in zip(found_rows, exact_rows, strict=True)
    ]
    of_all_ranks = torch.tensor(layout.world.all_gather(squares), dtype=torch.float64)
    errors, norms = of_all_ranks.unflatten(0, (layout.replicas, layout.shards)).sum(1).sqrt().unbind(-1)
    median_rms = (norms[:, 1:] / sizes.sqrt()).median()
    norms[:, 1:].clamp_(min=_NEGLIGIBLE_FRACTION * median_rms * sizes.sqrt())
    return (errors / norms).where(errors != 0, 0).nan_to_num(math.inf, math.inf).amax(0)

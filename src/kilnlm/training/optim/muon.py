"""The orthogonalisation in Muon (Jordan et al., 2024, "Muon: An optimizer for hidden layers in neural networks").

A few directions dominate the gradient of a hidden matrix. Muon replaces the update U S V^T by U V^T, so that the
rare directions are learnt as fast as the common ones. Newton-Schulz iteration gets there by matmuls alone.

Matrices of one shape are batched, and each matrix is orthogonalised once, however many ranks there are. Copies go
through `_foreach_copy_`, which on CUDA casts and copies a whole list in a launch or two.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from kilnlm.kernels import matmul
from kilnlm.training.parallel import ParallelLayout

# Each iteration maps a singular value s to a s + b s^3 + c s^5. These are Jordan's coefficients, which raise small
# values fastest, at the price of landing between about 0.7 and 1.3 and not on 1.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# Values that are worked on or sent at once, which bounds the working memory.
_CPU_BATCH_VALUES = 2**22
_GPU_BATCH_VALUES = 2**27
_EXCHANGED_VALUES_PER_SHARD = 2**27


def newton_schulz(matrices: Tensor, dtype: torch.dtype, iterations: int) -> Tensor:
    """Bring every singular value of each of [count, rows, columns] near 1. It overwrites `matrices`."""
    # The iteration needs singular values of at most 1, and the Frobenius norm bounds them.
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float32)
    x = matrices.div_((norms + 1e-20).to(matrices.dtype)).to(dtype)
    is_tall = x.shape[1] > x.shape[2]
    a, b, c = _COEFFICIENTS
    for _ in range(iterations):
        gram = matmul(x.mT, x) if is_tall else matmul(x, x.mT)  # the smaller of the two
        polynomial = matmul(gram, gram, gram, alpha=c, beta=b)  # c G^2 + b G
        factors = (x, polynomial) if is_tall else (polynomial, x)
        x = matmul(*factors, x, beta=a)  # (c G^2 + b G) X + a X, or its transpose
    return x


def _iteration_flops(shape: torch.Size) -> int:
    short, long = sorted(shape)
    return 2 * short**2 * (2 * long + short)


def _storage_dtype(dtype: torch.dtype) -> torch.dtype:
    """For an update that is not normalised yet, which would underflow in fp16."""
    return torch.float32 if dtype == torch.float16 else dtype


def orthogonalize_updates(
    shards: Sequence[Tensor],
    shapes: Sequence[torch.Size],
    layout: ParallelLayout,
    dtype: torch.dtype,
    iterations: int,
) -> None:
    """In place. `shards` are this rank's rows of matrices whose full shapes are `shapes`.

    Each matrix has an owner, which collects it from its own replica's shards and sends every rank its rows of the
    result: two all-to-alls for each group of matrices, or one under DDP.

    A stack of matrices, as an MoE's experts are, is sharded between its matrices. Each rank takes those that it holds.
    """
    world = layout.world
    matrices: list[tuple[Tensor, torch.Size]]
    matrices = [(shard, shape) for shard, shape in zip(shards, shapes, strict=True) if len(shape) == 2]
    stacked = [matrix for shard in shards if shard.ndim == 3 for matrix in shard.unbind()]
    if layout.shards > 1:
        _orthogonalize_in_place(stacked, dtype, iterations)
    else:
        matrices += [(matrix, matrix.shape) for matrix in stacked]
    shards, shapes = [shard for shard, _ in matrices], [shape for _, shape in matrices]
    if world.size == 1 or not shards:
        _orthogonalize_in_place(shards, dtype, iterations)
        return
    ranks = range(world.size)
    like = shards[0].new_empty(0, dtype=_storage_dtype(dtype))
    for group in _group_by_size(
        [shape.numel() for shape in shapes], _EXCHANGED_VALUES_PER_SHARD * layout.shards
    ):
        # Dealt out largest first, so that no two ranks' work differs by more than one matrix.
        largest_first = sorted(group, key=lambda index: -_iteration_flops(shapes[index]))
        owned_by = [largest_first[rank :: world.size] for rank in ranks]
        my_shards_for = [[shards[index] for index in owned_by[rank]] for rank in ranks]

        if layout.shards == 1:
            my_matrices = my_shards_for[world.rank]
        else:
            my_matrices = [like.new_empty(shapes[index]) for index in owned_by[world.rank]]
        rows_for = [[_rows_of(matrix, layout, rank) for matrix in my_matrices] for rank in ranks]
        if layout.shards > 1:
            _all_to_all(_within_replica(my_shards_for, layout), _within_replica(rows_for, layout), like)

        _orthogonalize_in_place(my_matrices, dtype, iterations)
        _all_to_all(rows_for, my_shards_for, like.to(dtype))


def _orthogonalize_in_place(matrices: Sequence[Tensor], dtype: torch.dtype, iterations: int) -> None:
    by_shape = defaultdict(list)
    for matrix in matrices:
        # On a CPU a matrix and its transpose share a batch. A GPU would copy each such view in a launch of its own.
        is_transposed = matrix.device.type == "cpu" and matrix.shape[0] > matrix.shape[1]
        view = matrix.T if is_transposed else matrix
        by_shape[view.shape].append(view)
    for alike in by_shape.values():
        limit = _CPU_BATCH_VALUES if alike[0].device.type == "cpu" else _GPU_BATCH_VALUES
        for group in _group_by_size([matrix.numel() for matrix in alike], limit):
            batch = alike[group.start : group.stop]
            stacked = batch[0].new_empty(len(batch), *batch[0].shape, dtype=_storage_dtype(dtype))
            torch._foreach_copy_(stacked.unbind(), batch)
            torch._foreach_copy_(batch, newton_schulz(stacked, dtype, iterations).unbind())


def _group_by_size(sizes: Sequence[int], limit: int) -> Iterator[range]:
    """Consecutive indices whose sizes sum to at most `limit`. A larger one gets a group to itself."""
    start = total = 0
    for index, size in enumerate(sizes):
        if total and total + size > limit:
            yield range(start, index)
            start, total = index, 0
        total += size
    if total:
        yield range(start, len(sizes))


def _rows_of(matrix: Tensor, layout: ParallelLayout, rank: int) -> Tensor:
    rows = layout.shard_rows(len(matrix), rank)
    return matrix[rows.start : rows.stop]


def _within_replica(per_rank: list[list[Tensor]], layout: ParallelLayout) -> list[list[Tensor]]:
    mine = layout.replica_of(layout.world.rank)
    return [tensors if layout.replica_of(rank) == mine else [] for rank, tensors in enumerate(per_rank)]


def _all_to_all(outgoing: list[list[Tensor]], incoming: list[list[Tensor]], like: Tensor) -> None:
    """Send `outgoing[r]` to each rank r in the dtype of `like`, and fill `incoming[r]` with what r sends here."""
    sent = _FlatBuffer(outgoing, like)
    received = _FlatBuffer(incoming, like)
    if sent.tensors:  # a rank may own no matrix
        torch._foreach_copy_(sent.views, sent.tensors)
    dist.all_to_all_single(received.values, sent.values, received.sizes, sent.sizes)
    if received.tensors:
        torch._foreach_copy_(received.tensors, received.views)


class _FlatBuffer:
    """Room for each rank's tensors, end to end, with a view for each tensor."""

    def __init__(self, per_rank: list[list[Tensor]], like: Tensor) -> None:
        self.sizes = [sum(tensor.numel() for tensor in tensors) for tensors in per_rank]
        self.tensors = [tensor for tensors in per_rank for tensor in tensors if tensor.numel()]
        self.values = like.new_empty(sum(self.sizes))
        pieces = self.values.split_with_sizes([tensor.numel() for tensor in self.tensors])
        self.views = [piece.view(tensor.shape) for piece, tensor in zip(pieces, self.tensors, strict=True)]

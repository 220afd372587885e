"""The orthogonalisation in Muon (Jordan et al., 2024, "Muon: An optimizer for hidden layers in neural networks").

A few directions dominate the gradient of a hidden matrix. Muon replaces the update U S V^T by U V^T, so that the
rare directions are learnt as fast as the common ones. Newton-Schulz iteration gets there by matmuls alone.

Matrices of one shape are batched, and each matrix is orthogonalised once, however many ranks there are.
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
    """Bring every singular value of each of [count, rows, columns] near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices  # so that the Gram matrix is the smaller one
    # The iteration needs singular values of at most 1, and the Frobenius norm bounds them.
    x = (x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-20)).to(dtype)
    a, b, c = _COEFFICIENTS
    for _ in range(iterations):
        gram = matmul(x, x.mT)
        polynomial = matmul(gram, gram, gram, alpha=c, beta=b)  # c G^2 + b G
        x = matmul(polynomial, x, x, beta=a)  # (c G^2 + b G) X + a X
    return x.mT if is_tall else x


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
    """
    world = layout.world
    if world.size == 1:
        _orthogonalize_in_place(shards, dtype, iterations)
        return
    ranks = range(world.size)
    like = shards[0]
    for group in _group_by_size(
        [shape.numel() for shape in shapes], _EXCHANGED_VALUES_PER_SHARD * layout.shards
    ):
        # Dealing them out largest first evens the work.
        largest_first = sorted(group, key=lambda index: -shapes[index].numel())
        owned_by = [largest_first[rank :: world.size] for rank in ranks]
        my_shards_for = [[shards[index] for index in owned_by[rank]] for rank in ranks]

        if layout.shards == 1:
            my_matrices = my_shards_for[world.rank]
        else:
            my_matrices = [like.new_empty(shapes[index]) for index in owned_by[world.rank]]
        rows_for = [[_rows_of(matrix, layout, rank) for matrix in my_matrices] for rank in ranks]
        if layout.shards > 1:
            _all_to_all(
                _within_replica(my_shards_for, layout), _within_replica(rows_for, layout), like, dtype
            )

        _orthogonalize_in_place(my_matrices, dtype, iterations)
        _all_to_all(rows_for, my_shards_for, like, dtype)


def _orthogonalize_in_place(matrices: Sequence[Tensor], dtype: torch.dtype, iterations: int) -> None:
    by_shape = defaultdict(list)
    for matrix in matrices:
        # A view, so that a matrix and its transpose share a batch.
        wide = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
        by_shape[wide.shape].append(wide)
    for alike in by_shape.values():
        limit = _CPU_BATCH_VALUES if alike[0].is_cpu else _GPU_BATCH_VALUES
        for group in _group_by_size([matrix.numel() for matrix in alike], limit):
            batch = alike[group.start : group.stop]
            torch._foreach_copy_(batch, newton_schulz(torch.stack(batch), dtype, iterations).unbind())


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


def _all_to_all(
    outgoing: list[list[Tensor]], incoming: list[list[Tensor]], like: Tensor, dtype: torch.dtype
) -> None:
    """Send `outgoing[r]` to each rank r, and fill `incoming[r]` with what r sends here."""
    send_sizes = [sum(tensor.numel() for tensor in tensors) for tensors in outgoing]
    receive_sizes = [sum(tensor.numel() for tensor in tensors) for tensors in incoming]
    flattened = [tensor.flatten() for tensors in outgoing for tensor in tensors]
    sent = torch.cat([like.new_empty(0), *flattened]).to(dtype)  # a rank may have nothing to send
    received = sent.new_empty(sum(receive_sizes))
    dist.all_to_all_single(received, sent, receive_sizes, send_sizes)

    targets = [tensor for tensors in incoming for tensor in tensors]
    for target, values in zip(targets, received.split([target.numel() for target in targets]), strict=True):
        target.copy_(values.view(target.shape))

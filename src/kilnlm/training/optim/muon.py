"""Muon's orthogonalisation: batched by shape, and done once for each matrix however many ranks there are."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from kilnlm.kernels.interface import matmul
from kilnlm.training.parallel import Layout

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024


def orthogonalise(matrices: Tensor, dtype: torch.dtype, iterations: int) -> Tensor:
    """Bring every singular value of each of [count, rows, columns] near 1, by Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-20)).to(dtype)
    a, b, c = _QUINTIC
    for _ in range(iterations):
        gram = matmul(x, x.mT)
        x = matmul(matmul(gram, gram, gram, beta=b, alpha=c), x, x, beta=a)
    return x.mT if tall else x


def _groups(sizes: Sequence[int], limit: int) -> Iterator[range]:
    start = held = 0
    for index, size in enumerate(sizes):
        if held and held + size > limit:
            yield range(start, index)
            start, held = index, 0
        held += size
    if held:
        yield range(start, len(sizes))


def _in_place(matrices: Sequence[Tensor], dtype: torch.dtype, iterations: int) -> None:
    by_shape = defaultdict(list)
    for matrix in matrices:
        wide = matrix.T if len(matrix) > matrix.shape[1] else matrix
        by_shape[wide.shape].append(wide)
    for alike in by_shape.values():
        limit = 2**22 if alike[0].is_cpu else 2**27  # bounds the working memory
        for group in _groups([matrix.numel() for matrix in alike], limit):
            batch = alike[group.start : group.stop]
            torch._foreach_copy_(batch, orthogonalise(torch.stack(batch), dtype, iterations).unbind())


def _exchange(
    outgoing: list[list[Tensor]], incoming: list[list[Tensor]], like: Tensor, dtype: torch.dtype
) -> None:
    """Send `outgoing[r]` to each rank r, and fill `incoming[r]` with what r sends here."""
    sent, received = ([sum(map(torch.numel, pieces)) for pieces in side] for side in (outgoing, incoming))
    flat = torch.cat([like.new_empty(0), *(piece.flatten() for pieces in outgoing for piece in pieces)]).to(
        dtype
    )
    arrived = flat.new_empty(sum(received))
    dist.all_to_all_single(arrived, flat, received, sent)
    targets = [piece for pieces in incoming for piece in pieces]
    for target, values in zip(targets, arrived.split([target.numel() for target in targets]), strict=True):
        target.copy_(values.view(target.shape))


def _rows_of(matrix: Tensor, layout: Layout, rank: int) -> Tensor:
    rows = layout.rows(len(matrix), rank)
    return matrix[rows.start : rows.stop]


def orthogonalise_all(
    pieces: Sequence[Tensor],
    shapes: Sequence[torch.Size],
    layout: Layout,
    dtype: torch.dtype,
    iterations: int,
) -> None:
    """In place. `pieces` are this rank's rows of matrices of these `shapes`.

    Each matrix has an owner, which collects it from its own replica's shards and sends every rank its rows of the
    result: two collectives for each group of matrices, or one where nothing is sharded.
    """
    world = layout.world
    if world.size == 1:
        _in_place(pieces, dtype, iterations)
        return
    ranks = range(world.size)
    for group in _groups([shape.numel() for shape in shapes], 2**27 * layout.shards):
        by_size = sorted(group, key=lambda index: -shapes[index].numel())
        owned = [by_size[rank :: world.size] for rank in ranks]
        held = [[pieces[index] for index in owned[rank]] for rank in ranks]
        whole = (
            held[world.rank]
            if layout.shards == 1
            else [pieces[0].new_empty(shapes[i]) for i in owned[world.rank]]
        )
        cut = [[_rows_of(matrix, layout, rank) for matrix in whole] for rank in ranks]
        if layout.shards > 1:
            near = [rank // layout.shards == world.rank // layout.shards for rank in ranks]
            outgoing, incoming = (
                [side[rank] if near[rank] else [] for rank in ranks] for side in (held, cut)
            )
            _exchange(outgoing, incoming, pieces[0], dtype)
        _in_place(whole, dtype, iterations)
        _exchange(cut, held, pieces[0], dtype)

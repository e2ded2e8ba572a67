"""Muon's orthogonalisation. Each matrix is made whole on one rank, so the world size cannot change it."""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from olmo_train.base.pieces import split_range

# The quintic iteration of Jordan et al. (2024), which brings every singular value near 1 in five steps.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_STEPS = 5
_STACK_ELEMENTS = 1 << 24


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """matrices: (n, rows, columns)."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-20)).to(dtype)
    a, b, c = _COEFFICIENTS
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).to(matrices.dtype)


def _splits(parameter: Tensor, rows: int) -> list[tuple[dist.ProcessGroup, int, int]]:
    """Return each group that cuts through a matrix, outermost first, with the dimension and its size before the cut.

    A parameter may stack matrices of `rows` each, and a cut between two of them needs no traffic.
    """
    splits: list[tuple[dist.ProcessGroup, int, int]] = []
    if parameter.ndim > 2:  # (experts, out, in) is only ever cut between experts.
        return splits
    sizes = list(parameter.shape)
    for axis, placement in reversed(list(enumerate(getattr(parameter, "placements", ())))):
        group = cast(DTensor, parameter).device_mesh.get_group(axis)
        if not placement.is_replicate() and group.size() > 1:
            if placement.dim or splits or sizes[0] % (rows * group.size()):
                splits.append((group, placement.dim, sizes[placement.dim]))
            sizes[placement.dim] = len(split_range(range(sizes[placement.dim]), group.size(), group.rank()))
    return splits[::-1]


def parameters_at_once(parameter: Tensor, rows: int) -> int:
    """Return how many like `parameter` to orthogonalise together: one a rank, or several if they are small."""
    ranks = math.prod(group.size() for group, _, _ in _splits(parameter, rows))
    return ranks * max(1, _STACK_ELEMENTS // parameter.numel())


def orthogonalise_pieces(pieces: Tensor, like: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """pieces: this rank's pieces of n parameters that are split as `like` is, each a stack of matrices of `rows`."""

    def on_whole(stacks: Tensor) -> Tensor:
        columns = stacks.shape[-1]
        matrices = stacks.reshape(stacks.numel() // (rows * columns), rows, columns)
        return orthogonalise(matrices, dtype).reshape(stacks.shape)

    for split in reversed(_splits(like, rows)):
        on_whole = partial(_deal_out, on_whole, *split)  # type: ignore[assignment]
    return on_whole(pieces)


def _deal_out(
    action: Callable[[Tensor], Tensor], group: dist.ProcessGroup, dim: int, size: int, pieces: Tensor
) -> Tensor:
    """Join each matrix's pieces on one rank of the group, apply `action` there, and send the pieces back."""
    shards = pieces.mT if dim else pieces
    ranks, (n, my_rows, columns) = range(group.size()), shards.shape
    rows = [len(split_range(range(size), len(ranks), rank)) for rank in ranks]
    owned = [len(split_range(range(n), len(ranks), rank)) for rank in ranks]
    mine = owned[group.rank()]
    sent = [count * my_rows * columns for count in owned]
    received = [mine * count * columns for count in rows]
    buffer = shards.new_empty(sum(received))
    dist.all_to_all_single(buffer, shards.flatten(), received, sent, group)
    if mine:
        whole = torch.cat([p.view(mine, r, columns) for p, r in zip(buffer.split(received), rows, strict=True)], 1)
        done = action(whole.mT).mT if dim else action(whole)
        buffer = torch.cat([part.flatten() for part in done.split(rows, dim=1)])
    result = shards.new_empty(shards.shape)
    dist.all_to_all_single(result.view(-1), buffer, sent, received, group)
    return result.mT if dim else result

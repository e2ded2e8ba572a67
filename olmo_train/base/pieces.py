"""The part of a tensor that this rank holds."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


class Piece(NamedTuple):
    """The part of a tensor that this rank holds.

    `local` is the box that begins at `offsets` in a tensor of `shape`. `copies` ranks hold that
    box.
    """

    local: Tensor
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    copies: int = 1
    copy_index: int = 0  # which of those ranks this is

    @classmethod
    def whole(cls, tensor: Tensor) -> "Piece":
        return cls(tensor, (0,) * tensor.ndim, tuple(tensor.shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        """Where `local` lies in the whole tensor."""
        sides = zip(self.offsets, self.local.shape, strict=True)
        return tuple(slice(start, start + size) for start, size in sides)

    def within_rows(self, first: int, count: int) -> "Piece":
        """Return the part within `count` rows from `first` on, as a piece of those rows alone."""
        start = self.offsets[0] - first
        local = self.local[max(0, -start) : max(0, count - start)]
        return Piece(local, (max(0, start), *self.offsets[1:]), (count, *self.shape[1:]))

    def own_rows(self) -> "Piece":
        """Return this rank's share of the rows, when the copies divide them among themselves."""
        rows = split_range(range(len(self.local)), self.copies, self.copy_index)
        offsets = (self.offsets[0] + rows.start, *self.offsets[1:])
        return Piece(self.local[rows.start : rows.stop], offsets, self.shape)


def split_range(whole: range, parts: int, index: int) -> range:
    """Return part `index`, cut as `torch.chunk` cuts: the last parts may be short or empty."""
    size = (len(whole) + parts - 1) // parts
    start = whole.start + index * size
    return range(min(start, whole.stop), min(start + size, whole.stop))


@torch.no_grad()
def local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def piece_of(tensor: Tensor) -> Piece:
    if not isinstance(tensor, DTensor):
        return Piece.whole(tensor.detach())

    mesh = tensor.device_mesh
    extents = [range(size) for size in tensor.shape]
    copies = 1
    copy_index = 0
    # From the innermost mesh dimension outwards: FSDP shards what tensor parallelism has left.
    for axis, placement in reversed(list(enumerate(tensor.placements))):
        if placement.is_replicate():
            copy_index += copies * mesh.get_local_rank(axis)
            copies *= mesh.size(axis)
        else:
            dim = placement.dim  # type: ignore[attr-defined]
            extents[dim] = split_range(extents[dim], mesh.size(axis), mesh.get_local_rank(axis))

    offsets = tuple(extent.start for extent in extents)
    return Piece(local(tensor), offsets, tuple(tensor.shape), copies, copy_index)


def replicated_piece(tensor: Tensor, beside: Tensor) -> Piece:
    """Return the piece of a plain tensor that all the ranks holding `beside` have alike."""
    piece = Piece.whole(torch.atleast_1d(tensor.detach()))
    if not isinstance(beside, DTensor):
        return piece

    mesh = beside.device_mesh
    index = 0
    for axis in range(mesh.ndim):
        index = index * mesh.size(axis) + mesh.get_local_rank(axis)
    return piece._replace(copies=mesh.size(), copy_index=index)

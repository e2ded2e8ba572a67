"""Reads boxes of tensors from a `torch.distributed.checkpoint` folder, and runs no code from it."""

import io
import re
import zipfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from olmo_train.base.errors import require
from olmo_train.base.pieces import Piece
from olmo_train.interop.pickles import Inert, reading, unpickle
from olmo_train.storage import Location

METADATA = ".metadata"
_THREADS = 4


class _Chunk(NamedTuple):
    """A box of a tensor, which `torch.save` wrote as `length` bytes of `file` from `start`."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    file: str
    start: int
    length: int


def _size(size: Inert) -> tuple[int, ...]:
    return tuple(map(int, size.arguments[0]))


def _within(box: list[range], offsets: tuple[int, ...]) -> tuple[slice, ...]:
    """Return the slices that select `box` from a tensor that begins at `offsets`."""
    sides = zip(box, offsets, strict=True)
    return tuple(slice(side.start - offset, side.stop - offset) for side, offset in sides)


def _overlap(chunk: _Chunk, target: Piece) -> list[range]:
    """Return the indices that a chunk and a piece share, in each dimension."""
    sides = zip(chunk.offsets, chunk.shape, target.slices, strict=True)
    return [range(max(at, own.start), min(at + size, own.stop)) for at, size, own in sides]


class DistributedCheckpoint:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._chunks: dict[str, list[_Chunk]] = defaultdict(list)
        data = (folder / METADATA).read()
        with reading(str(folder / METADATA)):
            metadata = unpickle(data).state
            places = {
                (index.state["fqn"], _size(index.state["offset"])): place.state
                for index, place in metadata["storage_data"].items()
                if index.state.get("offset") is not None
            }
            for name, stored in metadata["state_dict_metadata"].items():
                if not stored.state:  # It is a pickled setting, and no tensor.
                    continue
                self.shapes[name] = _size(stored.state["size"])
                for chunk in stored.state["chunks"]:
                    offsets = _size(chunk.state["offsets"])
                    shape = _size(chunk.state["sizes"])
                    if all(shape):
                        place = places[name, offsets]
                        span = (place["relative_path"], place["offset"], place["length"])
                        self._chunks[name].append(_Chunk(offsets, shape, *span))

    def _read(self, name: str, chunk: _Chunk) -> Tensor:
        require(
            re.fullmatch(r"\w[\w.-]*", chunk.file),
            f"{self.folder / METADATA} lists a path, not a name",
        )
        data = (self.folder / chunk.file).read(chunk.start, chunk.length)
        with reading(f"{name} from {self.folder / chunk.file}"):
            require(len(data) == chunk.length, "the file is cut short")
            # torch.load does not verify the checksums.
            require(not zipfile.ZipFile(io.BytesIO(data)).testzip(), "its checksum does not match")
            tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            require(tuple(tensor.shape) == chunk.shape, f"it is not of shape {chunk.shape}")
            return tensor

    def _copy(self, name: str, chunk: _Chunk, box: list[range], target: Piece) -> int:
        values = self._read(name, chunk).detach()[_within(box, chunk.offsets)]
        return target.local[_within(box, target.offsets)].copy_(values).numel()

    def fill(self, name: str, target: Piece) -> None:
        """Read only the chunks that overlap `target`."""
        require(
            self.shapes.get(name) == target.shape,
            f"{self.folder} has no {name} of shape {target.shape}",
        )
        with ThreadPoolExecutor(_THREADS) as pool:
            copies = []
            for chunk in self._chunks[name]:
                box = _overlap(chunk, target)
                if all(box):
                    copies.append(pool.submit(self._copy, name, chunk, box, target))
            n_filled = sum(copy.result() for copy in copies)
        require(n_filled == target.local.numel(), f"{self.folder} holds only a part of {name}")

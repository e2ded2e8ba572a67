"""All that one forward pass needs."""

from typing import NamedTuple

from torch import Tensor

IGNORED = -100


class MicroBatch(NamedTuple):
    """Each is (rows, seq). A target may be IGNORED, and in a row of padding all are."""

    tokens: Tensor
    targets: Tensor
    positions: Tensor | None = None  # By default they count from 0.
    documents: Tensor | None = None  # Attention stays within equal ids.
    counted: Tensor | None = None  # False where a position is padding. Only the steps that need it have it.

    def split(self, rows: int) -> list["MicroBatch"]:
        return [self._rows(slice(start, start + rows)) for start in range(0, len(self.tokens), rows)]

    def _rows(self, rows: slice) -> "MicroBatch":
        fields = {name: tensor[rows] for name, tensor in self._asdict().items() if tensor is not None}
        return MicroBatch(**fields)

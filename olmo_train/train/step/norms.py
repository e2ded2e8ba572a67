"""The squared norm of each trained parameter, or of its gradient, from the pieces that the ranks hold."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from olmo_train.base.pieces import piece_of
from olmo_train.base.torch_private import norms
from olmo_train.parallel.build import SplitModel
from olmo_train.train.step.exact_sums import N_DIGITS, squared_norm_digits


class SquaredNorms:
    """A call gives this rank's part. `complete` takes the sum of all ranks' parts, which counts each value once."""

    def __init__(
        self,
        split: SplitModel,
        parameters: dict[str, Tensor],
        compiled: bool,
        to_device: Callable[[np.ndarray], Tensor],
    ) -> None:
        self._is_exact = bool(split.exact)
        self._compiled = compiled
        places = {name: place for place, name in enumerate(split.trained_names)}
        self._size = len(places)
        self._places = to_device(np.array([places[name] for name in parameters], np.int64))
        self._shares = to_device(np.array([self._share(split, name, p) for name, p in parameters.items()], float))

    def _share(self, split: SplitModel, name: str, parameter: Tensor) -> float:
        """Return how much of its piece this rank counts. A third would round, so under `same_bits` one copy counts."""
        piece = piece_of(parameter)
        is_in_two_stages = name == "embedding.weight" and split.pipeline is not None and split.pipeline.is_tied
        if self._is_exact:
            return piece.copy_index == 0 and not (is_in_two_stages and split.mesh.pipeline_rank)
        return 1 / (piece.copies * (2 if is_in_two_stages else 1))

    def __call__(self, pieces: list[Tensor]) -> Tensor:
        """`pieces` are this rank's, of the parameters or of their gradients. Other stages' entries are zero."""
        if self._is_exact:
            squares = squared_norm_digits(pieces, self._compiled) * self._shares[:, None]
        elif self._shares.is_cpu:  # By rows: over a whole large tensor, an fp32 sum drifts.
            by_rows = [torch.linalg.vector_norm(piece, dim=-1) for piece in pieces]
            squares = torch.stack([row_norms.double().square().sum() for row_norms in by_rows]) * self._shares
        else:
            squares = torch.stack(norms(pieces)).double().square() * self._shares
        return squares.new_zeros(self._size, *squares.shape[1:]).index_put_((self._places,), squares)

    def complete(self, summed: Tensor) -> Tensor:
        return summed.view(self._size, N_DIGITS).sum(dim=1) if self._is_exact else summed

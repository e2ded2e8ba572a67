"""Losses that arise inside the model, where a pipeline stage has no loss of its own to add them to."""

from typing import Any

import torch
from torch import Tensor

from olmo_train.base.errors import require
from olmo_train.parallel.mesh import Mesh


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return upstream, upstream.new_ones((), dtype=torch.float32)


def with_loss(x: Tensor, loss: Tensor) -> Tensor:
    """Return `x`, such that a backward pass through it also minimises the fp32 scalar `loss`."""
    return _WithLoss.apply(x, loss)


class BlockLosses:
    """Adds the losses that blocks return. Each is a mean over the global batch's tokens, summed over the layers."""

    def __init__(self, names: list[str], mesh: Mesh) -> None:
        self._names = names
        self._fsdp_ranks = mesh.layout.data * mesh.layout.context

    def begin_step(self, n_tokens: Tensor) -> None:
        """`n_tokens` counts those of the global batch that are not padding."""
        self._per_token = n_tokens.reciprocal()
        self._totals = {name: n_tokens.new_zeros(()) for name in self._names}

    def attach(self, x: Tensor, losses: dict[str, Tensor], counted: Tensor) -> Tensor:
        """Return a block's output `x` with its losses attached. `counted` is false at this rank's padding."""
        for name, per_token in losses.items():
            require(name in self._totals, f"a block returned the loss {name!r}, which none did at start-up")
            total = per_token.float().where(counted, 0).sum()
            self._totals[name] += total.detach()
            # FSDP averages the gradients over its ranks, and what is wanted is their sum.
            x = with_loss(x, total * (self._per_token * self._fsdp_ranks).float())
        return x

    def sums(self) -> dict[str, Tensor]:
        """Return this rank's part of each loss, under the name of its metric."""
        return {f"train/{name}": total * self._per_token for name, total in self._totals.items()}

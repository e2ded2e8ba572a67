"""Losses that arise inside the model, where a pipeline stage has no loss of its own to add them to."""

from typing import Any

import torch
from torch import Tensor

from olmo_train.base.errors import require
from olmo_train.parallel.build import SplitModel
from olmo_train.train.step.exact_sums import TokenMean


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

    def __init__(self, split: SplitModel) -> None:
        self._split = split

    def begin_step(self, n_tokens: Tensor) -> None:
        """`n_tokens` counts those of the global batch that are not padding."""
        self._per_token = n_tokens.reciprocal()
        is_exact = bool(self._split.exact)
        self._totals = {name: TokenMean((), self._per_token, is_exact) for name in self._split.block_losses}

    def attach(self, x: Tensor, losses: dict[str, Tensor], counted: Tensor) -> Tensor:
        """Return a block's output `x` with its losses attached. `counted` is false at this rank's padding."""
        for name, per_token in losses.items():
            require(name in self._totals, f"a block returned the loss {name!r}, which none did at start-up")
            total = per_token.float().where(counted, 0).sum()
            self._totals[name].add(total)
            x = with_loss(x, total * (self._per_token * self._split.averaged_over).float())
        return x

    def sums(self) -> dict[str, Tensor]:
        """Return this rank's part of each loss, under the name of its metric."""
        return {f"train/{name}": mean.result() for name, mean in self._totals.items()}

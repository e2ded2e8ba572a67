"""Keeps the experts evenly loaded, by sums over whole sequences and the whole batch, which no layout changes."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from olmo_train.model.moe import Routing
from olmo_train.parallel.build import SplitModel


class _WithLoss(torch.autograd.Function):
    """Passes `x` on, and adds `loss` to what the backward pass minimises. That works in any pipeline stage."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return upstream, upstream.new_ones((), dtype=torch.float32)


class Balancing:
    def __init__(self, split: SplitModel) -> None:
        config, mesh = split.model.config, split.mesh
        assert config.moe
        self._moe, self._mesh, self._n_layers = config.moe, mesh, config.n_layers - config.moe.dense_layers
        self._sequence_groups = [group for group in (mesh.context, mesh.tensor and mesh.tensor.get_group()) if group]
        blocks = {int(layer): block for layer, block in split.model.blocks.named_children()}
        self._blocks = {n: b for n, b in blocks.items() if f"blocks.{n}.mlp.balance_bias" not in split.frozen_buffers}

    def begin_step(self, n_tokens: Tensor) -> None:
        """`n_tokens` counts those of the global batch that are not padding."""
        self._per_token = n_tokens.reciprocal()
        self._counts = n_tokens.new_zeros(self._n_layers, self._moe.n_experts)
        self._totals = n_tokens.new_zeros(self._n_layers, 3)

    def __call__(self, counted: Tensor, layer: int, x: Tensor, routing: Routing) -> Tensor:
        """Return a block's output `x`, with its router's losses attached. counted: (batch, seq), false for padding."""
        moe, layout, (logits, chosen) = self._moe, self._mesh.layout, routing
        counted = F.pad(counted, (0, -counted.shape[1] % layout.tensor)).chunk(layout.tensor, 1)[self._mesh.tensor_rank]
        counts = (torch.zeros_like(logits).scatter_(-1, chosen, 1.0) * counted[..., None]).sum(dim=1)
        self._counts[layer - moe.dense_layers] += counts.sum(dim=0)
        for group in self._sequence_groups:
            dist.all_reduce(counts, group=group)
        loads = moe.n_experts * counts / counts.sum(dim=1, keepdim=True).clamp(min=1)  # 1 where they are even
        chances = (F.logsigmoid(logits) if moe.score == "sigmoid" else logits).softmax(dim=-1)
        balance, z = (chances * loads[:, None]).sum(dim=-1), logits.logsumexp(dim=-1).square()
        totals = (torch.stack([balance, z, torch.special.entr(chances.detach()).sum(dim=-1)]) * counted).sum(dim=(1, 2))
        self._totals[layer - moe.dense_layers] += totals.detach()
        if not (moe.balance_loss or moe.router_z_loss):
            return x
        # FSDP averages the gradients over its ranks, and what is wanted is their sum.
        scale = (self._per_token * layout.data * layout.context / self._n_layers).float()
        return _WithLoss.apply(x, (moe.balance_loss * totals[0] + moe.router_z_loss * totals[1]) * scale)

    def sums(self) -> dict[str, Tensor]:
        """Return this rank's part of each layer's counts, and of its mean balance loss, z-loss and entropy."""
        return {"expert_counts": self._counts, "router_means": self._totals * self._per_token}

    def update_biases(self, counts: Tensor, skip: Tensor) -> None:
        """Raise the bias of each expert that got less than its share of the global batch, and lower the others'."""
        if not (rate := self._moe.bias_rate):
            return
        counts = counts.view_as(self._counts)
        changes = (rate * (counts.mean(dim=1, keepdim=True) - counts).sign() * ~skip).float()
        for layer, block in self._blocks.items():
            if block.is_sparse:
                block.mlp.balance_bias.add_(changes[layer - self._moe.dense_layers])  # type: ignore[operator, union-attr]

"""Expert parallelism: each rank of a group keeps some experts, and tokens travel to them and back.

Tensor ranks route their own positions, so to the experts they are more data ranks. Either way the experts are sharded
over other ranks than the rest of their block, and are an FSDP unit of their own.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

from olmo_train.base.blocks import BlockInputs
from olmo_train.base.torch_private import mark_rows_dynamic
from olmo_train.model.kernels.grouped import has_grouped_kernel
from olmo_train.model.moe import Experts, Routes, mixture_in, run_experts
from olmo_train.parallel.collectives import AllToAll, mix_in


@cache
def _compiled_experts() -> Callable[..., Tensor]:
    return torch.compile(run_experts, fullgraph=True, dynamic=False)


def _read_counts(counts: Tensor) -> list[list[list[int]]]:
    """Copy the counts to the host, where an all-to-all needs them. This is the layer's one wait for the device."""
    return counts.tolist()


class _SpreadOverRanks(Experts):
    group: dist.ProcessGroup
    compiled: bool

    @torch.compiler.disable
    def mix(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        group = self.group
        top_k = chosen.shape[1]
        routes = Routes.to(chosen, self.n_experts)

        # (2, ranks, a rank's experts): the routes that leave here, and those that arrive.
        counts = routes.ends.diff(prepend=routes.ends.new_zeros(1)).view(1, group.size(), -1).repeat(2, 1, 1)
        dist.all_to_all_single(counts[1], counts[0], group=group)
        leaving, arriving = _read_counts(counts)
        sent = [sum(of_rank) for of_rank in leaving]
        received = [sum(of_rank) for of_rank in arriving]

        rows = AllToAll.apply(routes.spread(x, top_k), sent, received, group)
        shares = AllToAll.apply(routes.spread(shares.reshape(-1, 1), 1), sent, received, group)
        results = self._run_own_experts(rows, shares, counts[1], arriving)
        return routes.combine(AllToAll.apply(results, received, sent, group), top_k)

    def _run_own_experts(self, rows: Tensor, shares: Tensor, counts: Tensor, host_counts: list[list[int]]) -> Tensor:
        """`rows` are in the order of their ranks, and then of their experts. counts: (ranks, experts)."""
        n_ranks, n_experts = counts.shape
        experts = torch.arange(n_experts, device=rows.device).repeat(n_ranks)
        routes = Routes.to(experts.repeat_interleave(counts.flatten(), output_size=len(rows)), n_experts)
        weights = self.unstacked(*(weight.to_local() for weight in self.parameters()))  # type: ignore[attr-defined]
        if not has_grouped_kernel(weights[0]):
            routes = routes._replace(ends=torch.tensor(host_counts, device="cpu").sum(dim=0).cumsum(dim=0))

        if not self.compiled or len(rows) <= 1:  # The compiler would make another graph for 0 rows, and for 1.
            return run_experts(rows, shares, routes, *weights)
        for tensor in (rows, shares, routes.order, routes.inverse):
            mark_rows_dynamic(tensor)
        return _compiled_experts()(rows, shares, routes, *weights)


class _KeepExpertsGathered(nn.Module):
    """FSDP keeps a module's weights whole during its `forward`. With the block inside, no hook breaks its graph."""

    def forward(self, x: Tensor, run_block: Callable[[Tensor], Any]) -> Any:
        return run_block(x)


class _InsideItsExperts(nn.Module):
    own_experts: nn.Module
    own_forward: Callable[[Tensor, BlockInputs], Any]
    recomputes: bool

    def forward(self, x: Tensor, inputs: BlockInputs) -> Any:
        return self.own_experts(x, partial(self._run, inputs=inputs))

    def _run(self, x: Tensor, inputs: BlockInputs) -> Any:
        if self.recomputes and self.training:  # Outside the compiled code, which the all-to-all cuts in two.
            return checkpoint(self.own_forward, x, inputs, use_reentrant=False)
        return self.own_forward(x, inputs)


def experts_set_apart(block: nn.Module) -> nn.Module | None:
    """Return the block's experts, if they are an FSDP unit of their own."""
    return block.own_experts if isinstance(block, _InsideItsExperts) else None


def split_experts(
    block: nn.Module, mesh: DeviceMesh | None, *, recomputes: bool, compiled: bool, fullgraph: bool
) -> None:
    """Set the experts of a block on `meta` apart for FSDP, and spread them over `mesh` if there is one.

    It also sees to recomputing and compiling the block, since those must happen inside.
    """
    mixture = mixture_in(block)
    assert mixture
    experts = mixture.experts
    own_forward = block.forward
    if compiled:
        own_forward = torch.compile(own_forward, fullgraph=fullgraph and mesh is None, dynamic=False)
    mix_in(block, _InsideItsExperts, own_experts=experts, own_forward=own_forward, recomputes=recomputes)
    mix_in(experts, _KeepExpertsGathered)
    if mesh is None:
        return

    mix_in(experts, _SpreadOverRanks, group=mesh.get_group(), compiled=compiled)
    for name, whole in list(experts.named_parameters()):
        part = DTensor.from_local(whole.detach().chunk(mesh.size())[0].clone(), mesh, [Shard(0)])
        setattr(experts, name, nn.Parameter(part, whole.requires_grad))

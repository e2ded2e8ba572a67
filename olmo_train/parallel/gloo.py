"""All-gather and reduce-scatter for CPU ranks. torch's own, over gloo, are slow, and one of them corrupts the heap."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

_TAG = 1  # Keeps these apart from other sends in the same group.


def _exchange(outgoing: Sequence[Tensor], incoming: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """Send `outgoing[r]` to each other rank r, and receive `incoming[r]` from it."""
    others = [rank for rank in range(group.size()) if rank != group.rank()]
    transfers = [group.recv([incoming[rank]], rank, _TAG) for rank in others]
    transfers += [group.send([outgoing[rank]], rank, _TAG) for rank in others]
    backend: Any = group._get_backend(torch.device("cpu"))
    for transfer in transfers:
        transfer.wait(backend.options._timeout)  # By itself, it keeps to the timeout that the group was made with.


class DirectAllGather(DefaultAllGather):
    """Receives straight into the result, where gloo gathers into a buffer of its own and copies."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        parts = output_tensor.view(group.size(), input_tensor.numel()).unbind()
        parts[group.rank()].copy_(input_tensor.view(-1))  # Free under FSDP, whose input already lies there.
        _exchange([input_tensor] * group.size(), parts, group)


class DirectReduceScatter(DefaultReduceScatter):
    """Two ranks swap halves, where gloo all-reduces a copy of the whole. More keep gloo's order of summing."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> Any:
        if group.size() != 2 or op != dist.ReduceOp.AVG:
            return super().__call__(output_tensor, input_tensor, group, op, async_op)
        halves = input_tensor.chunk(2)
        _exchange(halves, [output_tensor] * 2, group)
        output_tensor.add_(halves[group.rank()]).div_(2)
        return None


def use_direct_collectives(root: nn.Module) -> None:
    """Give each of FSDP's groups in `root` the two above."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.set_custom_all_gather(DirectAllGather())
            module.set_custom_reduce_scatter(DirectReduceScatter())


@cache
def replace_functional_all_gather() -> torch.library.Library:
    """Keep DTensor, compiled code and collectives.py from gloo's coalesced all-gather, for as long as the result lives.

    A group's two worker threads write the name of their last collective to one string, with no lock. That one's name is
    long enough to be on the heap, so now and then it is freed twice. Seen in torch 2.13.
    """

    def all_gather(x: Tensor, size: int, group: Any) -> Tensor:
        gathered = x.new_empty(size * len(x), *x.shape[1:])
        ranks = group if isinstance(group, dist.ProcessGroup) else _resolve_process_group(group)
        DirectAllGather()(gathered, x.contiguous(), ranks)
        return gathered

    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", all_gather, "CPU")
    return library

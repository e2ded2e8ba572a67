"""Data parallelism, by FSDP2: sharded, replicated or both."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from olmo_train.parallel.mesh import Mesh


def shard_weights(root: Any, mesh: Mesh, dtype: torch.dtype, reshard: bool) -> None:
    """`root` is a whole model or a pipeline stage."""
    # Inputs keep their dtype, or the RoPE table would reach the blocks as bf16.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in root.blocks:
        is_last = block is root.blocks[-1]  # Its backward pass comes next, so freeing its weights gains nothing.
        options: dict[str, Any] = {"mp_policy": policy, "reshard_after_forward": reshard and not is_last}
        if block.is_sparse and mesh.expert_weights:
            fully_shard(block.mlp.experts, mesh=mesh.expert_weights, **options)
        fully_shard(block, mesh=mesh.weights, **options)
    for before, block in pairwise(root.blocks if mesh.expert_weights else ()):
        if before.is_sparse:  # By itself, FSDP would ask for a block's experts only when it needs them.
            block.mlp.experts.set_modules_to_backward_prefetch([before, before.mlp.experts])
    if root.head is not None:  # On its own, its gradient is reduced while the blocks' are computed.
        fully_shard(root.head, mesh=mesh.weights, mp_policy=policy, reshard_after_forward=False)
    fully_shard(root, mesh=mesh.weights, mp_policy=policy, reshard_after_forward=False)
    if mesh.world.device.type == "cpu":
        # Imported only here, as it uses torch's private names, and a rename must not stop a GPU job.
        from olmo_train.parallel.gloo import use_direct_collectives

        use_direct_collectives(root)


def set_gradient_sync(model: nn.Module, is_last_micro_batch: bool, reshard: bool) -> None:
    """Replicas add up their gradients once a step. Without `reshard`, shards do too."""
    root = cast(FSDPModule, model)
    root.set_is_last_backward(is_last_micro_batch)
    root.set_reshard_after_backward(reshard or is_last_micro_batch)
    root.set_requires_gradient_sync(reshard or is_last_micro_batch)
    root.set_requires_all_reduce(is_last_micro_batch)


def free_whole_weights(model: nn.Module) -> None:
    """Free the gathered weights after a forward pass with no backward, which is what would have freed them."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def restoring(buffers: list[Tensor]) -> Iterator[None]:
    """Undo what the block does to these buffers."""
    before = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, old in zip(buffers, before, strict=True):
            buffer.copy_(old)


@torch.no_grad()
def settle_buffers(buffers: list[Tensor], before_step: list[Tensor], skip: Tensor, mesh: Mesh) -> None:
    """Make saved buffers equal on all ranks, so that one copy resumes them, and undo a skipped step's changes.

    Floats become their mean over the ranks, and integers take rank 0's values.
    """
    groups = [*mesh.weights.get_all_groups(), *(mesh.tensor.get_all_groups() if mesh.tensor else [])] if buffers else []
    for buffer, old in zip(buffers, before_step, strict=True):
        settled = buffer.to(torch.float64 if buffer.is_floating_point() else torch.int64, copy=True)
        for group in groups:
            if buffer.is_floating_point():
                dist.all_reduce(settled, group=group)
                settled /= group.size()
            else:
                dist.broadcast(settled, group=group, group_src=0)
        buffer.copy_(torch.where(skip, old, settled.to(buffer.dtype)))

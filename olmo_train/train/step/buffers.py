"""Keeps the saved buffers that a plug-in's `forward` may change the same on every rank, so one copy resumes them."""

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_train.model.building import saved_buffers
from olmo_train.parallel.build import SplitModel


class ChangingBuffers:
    def __init__(self, split: SplitModel) -> None:
        self._model = split.model
        self._frozen = split.frozen_buffers
        # By name, since a module may replace a buffer instead of writing to it.
        self._names = [
            f"{built.name}.{name}"
            for built in split.model.each_part()
            if not built.part.is_native
            for name in saved_buffers(built.module)
        ]
        meshes = [mesh for mesh in (split.mesh.weights, split.mesh.tensor) if mesh]
        self._groups = [group for mesh in meshes for group in mesh.get_all_groups()]

    def snapshot(self) -> dict[str, Tensor]:
        return {name: self._model.get_buffer(name).clone() for name in self._names}

    @torch.no_grad()
    def settle(self, before_step: dict[str, Tensor], skip: Tensor) -> None:
        """Agree on each buffer after a step. A frozen one, and any after a skipped step, goes back to what it was."""
        for name, before in before_step.items():
            buffer = self._model.get_buffer(name)
            buffer.copy_(before if name in self._frozen else torch.where(skip, before, self._agreed(buffer)))

    def _agreed(self, buffer: Tensor) -> Tensor:
        """Return the mean over the ranks for floats, and rank 0's values for integers."""
        agreed = buffer.to(torch.float64 if buffer.is_floating_point() else torch.int64, copy=True)
        for group in self._groups:
            if buffer.is_floating_point():
                dist.all_reduce(agreed, group=group)
                agreed /= group.size()
            else:
                dist.broadcast(agreed, group=group, group_src=0)
        return agreed.to(buffer.dtype)

"""Sums the micro-batches' gradients exactly, in place of FSDP's reductions, for `train.same_bits`.

Each gradient is rounded to a whole number of one small quantum. fp64 adds whole numbers without error, so their sum is
the same in any order, on any number of ranks. Ranks send each other their gradients as the backward pass made them,
by an all-to-all, and each adds up its own shard. Replicas add their sums once a step.

A unit is FSDP's: a module whose parameters are gathered together, such as a block.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from olmo_train.base.errors import require
from olmo_train.base.pieces import local, split_range

_EXACT_BITS = 53  # fp64 holds every whole number up to 2⁵³.
# At a gradient norm of 1, an entry is about 1/√parameters. This many bits lie below that, and the rest above.
_FRACTION_BITS = 27
_EAGER_CHUNK = {"cpu": 1 << 16, "cuda": 1 << 24}  # values at a time, so that the fp64 copies stay small


def gradient_quantum(n_parameters: int) -> float:
    """Return the power of two to which each micro-batch's gradient is rounded."""
    return 2.0 ** -(_FRACTION_BITS + math.ceil(math.log2(n_parameters) / 2))


def largest_exact_norm(n_parameters: int) -> float:
    """Return a gradient norm below which no sum rounds. It leaves a factor of two for terms that cancel."""
    return gradient_quantum(n_parameters) * 2 ** (_EXACT_BITS - 1)


def _add_rounded(total: Tensor, parts: Tensor, quanta_in_one: float) -> None:
    """Round each rank's part to whole quanta, and add them all. total: (n,), in quanta. parts: (ranks, n)."""
    total.add_((parts.float() * quanta_in_one).round().double().sum(dim=0))


def _add_rounded_in_chunks(total: Tensor, parts: Tensor, quanta_in_one: float) -> None:
    size = max(1, _EAGER_CHUNK[total.device.type] // len(parts))
    for of_total, of_parts in zip(total.split(size), parts.split(size, dim=1), strict=True):
        _add_rounded(of_total, of_parts, quanta_in_one)


@cache
def _compiled_add_rounded() -> Callable[[Tensor, Tensor, float], None]:
    return torch.compile(_add_rounded, fullgraph=True, dynamic=True)


def bit_sum(tensor: Tensor) -> Tensor:
    """Return the sum of a tensor's 16-bit or 32-bit words, which any flipped bit changes."""
    words = tensor.contiguous().view(torch.int16 if tensor.itemsize == 2 else torch.int32)
    return words.sum(dtype=torch.int32)  # It wraps round. A wider sum would first make a wider copy.


@dataclass(eq=False)
class _Slot:
    """One trained parameter. FSDP puts a gathered copy in its place while its unit computes."""

    module: nn.Module
    name: str
    sharded: Any  # the parameter that the optimizer updates
    rows: int  # in one rank's shard, with its padding
    size: int  # the values in that shard


class _Unit:
    """The parameters of one FSDP unit, whose gradients travel together."""

    def __init__(self, module: nn.Module, mesh: DeviceMesh) -> None:
        self.shard_group = mesh.get_group("shard")
        self.replica_group = mesh.get_group("replicate") if "replicate" in (mesh.mesh_dim_names or ()) else None
        self.slots = list(_slots(module, self.shard_group.size()))
        self.arrived: dict[_Slot, Tensor] = {}  # this pass's gradients
        self.total: Tensor | None = None  # this rank's shard of the sum, in quanta
        self.n_passes = 0  # the backward passes that `total` includes

    def is_complete(self) -> bool:
        return len(self.arrived) == len(self.slots)

    def outgoing(self, dtype: torch.dtype) -> Tensor:
        """Return this pass's gradients as (ranks, values), each rank's shard in its row, and forget them."""
        ranks = self.shard_group.size()
        by_slot = []
        for slot in self.slots:
            gradient = self.arrived.pop(slot, None)
            if gradient is None:  # A plug-in may leave a parameter unused.
                gradient = local(slot.sharded).new_zeros(ranks, slot.size, dtype=dtype)
            elif missing_rows := ranks * slot.rows - len(gradient):
                other_dimensions = (0, 0) * (gradient.ndim - 1)  # `pad` lists the last dimension first.
                gradient = F.pad(gradient, (*other_dimensions, 0, missing_rows))
            by_slot.append(gradient.reshape(ranks, slot.size))
        return torch.cat(by_slot, dim=1) if len(by_slot) > 1 else by_slot[0].contiguous()

    def give_gradients(self, quantum: float) -> None:
        """Turn the finished sum into each parameter's `grad`, and start over."""
        assert self.total is not None
        starts = accumulate((slot.size for slot in self.slots), initial=0)
        for slot, start in zip(self.slots, starts, strict=False):
            slot.sharded.grad = torch.empty_like(slot.sharded)
            gradient = local(slot.sharded.grad)
            gradient.copy_(self.total[start : start + gradient.numel()].view_as(gradient)).mul_(quantum)
        self.total = None
        self.n_passes = 0


def _own_modules(unit: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules of an FSDP unit, without those of the units inside it."""
    yield unit
    for child in unit.children():
        if not isinstance(child, FSDPModule):
            yield from _own_modules(child)


def _slots(unit: nn.Module, ranks: int) -> Iterator[_Slot]:
    seen: set[Tensor] = set()  # A plug-in may use one parameter in two places.
    for module in _own_modules(unit):
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad and parameter not in seen:
                seen.add(parameter)
                rows, *others = _gathered_shape(parameter)
                shard_rows = math.ceil(rows / ranks)
                yield _Slot(module, name, parameter, shard_rows, shard_rows * math.prod(others))


def _gathered_shape(parameter: Any) -> list[int]:
    """Return the shape that this rank computes with: FSDP's cut is undone, and a tensor or expert split is not."""
    mesh = parameter.device_mesh
    shape = list(parameter.shape)
    for axis, placement in enumerate(parameter.placements):
        if mesh.mesh_dim_names[axis] != "shard" and not placement.is_replicate():
            own = split_range(range(shape[placement.dim]), mesh.size(axis), mesh.get_local_rank(axis))
            shape[placement.dim] = len(own)
    return shape


class _Root:
    """The units of a whole model or a pipeline stage. All ranks exchange them in one order, once a backward pass."""

    def __init__(self, units: list[_Unit], send: Callable[[_Unit], None]) -> None:
        self.units = units
        self._send = send
        self._n_sent = 0  # of the units, in this pass
        self._seen: set[_Slot] = set()  # the parameters that have a gradient in this pass; empty between passes
        self.n_passes = 0  # the backward passes whose units have all been sent

    def take(self, unit: _Unit, slot: _Slot, gradient: Tensor) -> None:
        """Keep one gradient, and send each unit whose turn has come and whose gradients have all arrived."""
        if slot in self._seen:  # A new pass has begun, and the last left a parameter unused.
            self.end_pass()
        self._seen.add(slot)
        unit.arrived[slot] = gradient
        while self._seen and self.units[self._n_sent].is_complete():
            self._send_next()

    def end_pass(self) -> None:
        """Send the units that are left, with zeros for the gradients that never came."""
        while self._seen:
            self._send_next()

    def _send_next(self) -> None:
        self._send(self.units[self._n_sent])
        self._n_sent += 1
        if self._n_sent == len(self.units):
            self._n_sent = 0
            self._seen.clear()
            self.n_passes += 1


class ExactGradients:
    """Takes each gradient from autograd before FSDP sees it. A step's passes go between `begin` and `finish`."""

    def __init__(
        self, roots: list[list[tuple[nn.Module, DeviceMesh]]], n_parameters: int, dtype: torch.dtype, compiled: bool
    ) -> None:
        """Each root is a list of its FSDP units with their meshes, in the order of the backward pass."""
        self._quantum = gradient_quantum(n_parameters)
        self._dtype = dtype
        self._add = _compiled_add_rounded() if compiled else _add_rounded_in_chunks
        self._roots = [self._watch(units) for units in roots]
        self._exchange: tuple[_Unit, Tensor, Any] | None = None  # the all-to-all in flight
        self._all_reduces: list[Any] = []
        self._n_passes = 0
        self._only_checksum = False
        self._checksums: list[Tensor] | None = None

    def _watch(self, modules: list[tuple[nn.Module, DeviceMesh]]) -> _Root:
        """Arrange to take the gradients of these units. The gathered parameters exist only once a unit has run."""
        units = {module: _Unit(module, mesh) for module, mesh in modules}
        root = _Root([unit for unit in units.values() if unit.slots], self._send)
        for module, unit in units.items():
            _at_first_forward(module, partial(self._hook_gathered, root, unit))
        return root

    def _hook_gathered(self, root: _Root, unit: _Unit) -> None:
        for slot in unit.slots:
            gathered = getattr(slot.module, slot.name)  # FSDP reuses this object in every pass.
            gathered.register_post_accumulate_grad_hook(partial(self._take, root, unit, slot))

    @torch.compiler.disable
    def _take(self, root: _Root, unit: _Unit, slot: _Slot, gathered: Any) -> None:
        gradient = gathered.grad
        gathered.grad = None
        if isinstance(gradient, DTensor):  # A replicated parameter has a partial sum on each tensor rank.
            gradient = gradient.redistribute(placements=gathered.placements).to_local()
        root.take(unit, slot, gradient)

    def begin(self, n_passes: int, *, checksum: bool = False, only_checksum: bool = False) -> None:
        """Begin a step of this many backward passes.

        With `checksum`, take a checksum of each unit's gradients in the first pass. `only_checksum` then drops them.
        """
        self._n_passes = n_passes
        self._only_checksum = only_checksum
        self._checksums = [] if checksum or only_checksum else None
        for root in self._roots:
            root.n_passes = 0

    def _send(self, unit: _Unit) -> None:
        """Start the all-to-all that gives each rank of the shard group its part of this unit's gradients."""
        outgoing = unit.outgoing(self._dtype)
        is_first_pass = all(root.n_passes == 0 for root in self._roots if unit in root.units)
        if self._checksums is not None and is_first_pass:
            self._checksums.append(bit_sum(outgoing))
        if self._only_checksum:
            return
        if len(outgoing) == 1:  # The unit is not sharded.
            self._accumulate(unit, outgoing)
            return

        # The previous unit's exchange has run beside this unit's backward pass, so it is rarely waited for.
        self._complete_exchange()
        incoming = torch.empty_like(outgoing)
        transfer = dist.all_to_all_single(incoming, outgoing, group=unit.shard_group, async_op=True)
        self._exchange = (unit, incoming, transfer)

    def _complete_exchange(self) -> None:
        if self._exchange:
            unit, incoming, transfer = self._exchange
            self._exchange = None
            transfer.wait()
            self._accumulate(unit, incoming)

    def _accumulate(self, unit: _Unit, parts: Tensor) -> None:
        if unit.total is None:
            unit.total = parts.new_zeros(parts.shape[1], dtype=torch.float64)
        self._add(unit.total, parts, 1 / self._quantum)
        unit.n_passes += 1
        if unit.replica_group and unit.n_passes == self._n_passes:  # This overlaps the rest of the last pass.
            self._all_reduces.append(dist.all_reduce(unit.total, group=unit.replica_group, async_op=True))

    @torch.no_grad()
    def finish(self) -> None:
        """Give each trained parameter the sum as its gradient."""
        for root in self._roots:
            root.end_pass()
            # Replicas add their sums after the last pass, so with a wrong count they would train apart.
            require(
                root.n_passes in (0, self._n_passes),
                "train.same_bits needs each backward pass to give a parameter its gradient once, and a plug-in does "
                "otherwise. If it calls torch.utils.checkpoint, pass use_reentrant=False; or set train.same_bits: "
                "false and guard.audit_every: null",
            )
        self._complete_exchange()
        while self._all_reduces:
            self._all_reduces.pop(0).wait()

        for root in self._roots:
            for unit in root.units:
                if unit.total is not None:
                    unit.give_gradients(self._quantum)

    def checksums(self) -> tuple[int, ...]:
        """Return the checksums that `begin` asked for, one for each unit. This waits for the device."""
        return tuple(sorted(torch.stack(self._checksums).tolist())) if self._checksums else ()


def _at_first_forward(module: nn.Module, action: Callable[[], None]) -> None:
    """Run `action` once, after FSDP has gathered the module's parameters."""

    @torch.compiler.disable
    def hook(*_: object) -> None:
        action()
        handle.remove()

    handle = module.register_forward_pre_hook(hook)

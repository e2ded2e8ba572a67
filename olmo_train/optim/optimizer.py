"""AdamW and Muon on each rank's own pieces. Clipping and skipping happen on the device, with no host sync."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from olmo_train.base.params import ParamSpec
from olmo_train.base.pieces import Piece, local, piece_of
from olmo_train.base.registry import register
from olmo_train.config.optim import OptimConfig
from olmo_train.optim.groups import Rates, rates_of, uses_muon
from olmo_train.optim.muon import orthogonalise_pieces, parameters_at_once

_VECTOR = 64  # a multiple of every CPU's vector length, in fp32 values


class Optimizer(ABC):
    """What the trainer needs of an optimizer. It has no state for a frozen parameter, and never touches one."""

    state: dict[str, dict[str, Any]]  # by parameter
    same_bits = False  # Whether a value's update must not depend on where its piece begins and ends.

    def __init__(self, config: OptimConfig, parameters: dict[str, Tensor], specs: dict[str, ParamSpec]) -> None:
        self.config = config
        self.parameters = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self.rates = {name: rates_of(config, name, specs[name]) for name in self.parameters}
        device = local(next(iter(parameters.values()))).device
        self.n_updates = torch.zeros((), device=device)  # Adam's step count: skipped steps are not in it

    def gradients(self, names: Iterable[str] | None = None) -> list[Tensor]:
        return [local(self.parameters[name].grad) for name in names or self.parameters]  # type: ignore[arg-type]

    @torch.no_grad()
    def step(self, lr: float, clip_divisor: Tensor, skip: Tensor) -> None:
        """Apply the gradients divided by `clip_divisor`, or nothing if `skip` is true, and drop them."""
        self._update(lr, clip_divisor, skip)
        self.n_updates += ~skip
        for parameter in self.parameters.values():
            parameter.grad = None

    @abstractmethod
    def _update(self, lr: float, clip_divisor: Tensor, skip: Tensor) -> None: ...

    @abstractmethod
    def pieces(self) -> dict[str, Piece]:
        """Return the tensors of the state, each under its parameter's name and its own."""

    def describe(self) -> dict[str, Any]:
        """Return, as JSON, what `reset` needs to make room for this state."""
        return {}

    def reset(self, description: dict[str, Any] | None = None) -> None:
        """Return to the state before the first step, or to zeros in the form of a saved state."""
        self.n_updates.zero_()
        for piece in self.pieces().values():
            piece.local.zero_()


class _Form(NamedTuple):
    """Muon can stack the parameters that have one form."""

    rows: int  # of one matrix
    shape: torch.Size
    placements: object
    mesh: object

    @classmethod
    def of(cls, parameter: Tensor, spec: ParamSpec) -> "_Form":
        placements = getattr(parameter, "placements", None)
        mesh = getattr(parameter, "device_mesh", None)
        return cls(parameter.shape[-2] // spec.matrices, parameter.shape, placements, mesh)


@register("optimizer", "adamw")
@register("optimizer", "muon")
class AdamWAndMuon(Optimizer):
    def __init__(
        self, config: OptimConfig, parameters: dict[str, Tensor], specs: dict[str, ParamSpec], dtype: torch.dtype
    ) -> None:
        """`dtype` is the precision of Muon's iteration. All state is fp32."""
        super().__init__(config, parameters, specs)
        self.dtype = dtype
        self.state = {}
        # Parameters that can be updated together.
        self._adamw_names: dict[Rates, list[str]] = defaultdict(list)
        self._muon_names: dict[_Form, list[str]] = defaultdict(list)

        for name, parameter in self.parameters.items():
            if uses_muon(config, specs[name]):
                moments = ["momentum"]
                self._muon_names[_Form.of(parameter, specs[name])].append(name)
            else:
                moments = ["exp_avg", "exp_avg_sq"]
                self._adamw_names[self.rates[name]].append(name)
            self.state[name] = {moment: torch.zeros_like(local(parameter)) for moment in moments}

    def pieces(self) -> dict[str, Piece]:
        return {
            f"{name}.{moment}": piece_of(self.parameters[name])._replace(local=tensor)
            for name, moments in self.state.items()
            for moment, tensor in moments.items()
        }

    def _update(self, lr: float, clip_divisor: Tensor, skip: Tensor) -> None:
        for rates, names in self._adamw_names.items():
            self._adamw(names, lr * rates.lr_scale, rates.weight_decay, clip_divisor, skip.float())
        for form, names in self._muon_names.items():
            count = parameters_at_once(self.parameters[names[0]], form.rows)
            for start in range(0, len(names), count):
                self._muon(names[start : start + count], form.rows, lr, clip_divisor, skip)

    def _adamw(self, names: list[str], lr: float, weight_decay: float, clip_divisor: Tensor, skip: Tensor) -> None:
        names = [name for name in names if self.state[name]["exp_avg"].numel()]  # A rank may hold no rows.
        if not names:
            return
        # For each parameter: the weights, the gradient and the two moments.
        tensors: list[tuple[Tensor, ...]] = [
            (local(self.parameters[name]), gradient, self.state[name]["exp_avg"], self.state[name]["exp_avg_sq"])
            for name, gradient in zip(names, self.gradients(names), strict=True)
        ]
        with _in_whole_vectors(tensors) if self.same_bits and skip.is_cpu else nullcontext(tensors) as parts:
            self._fused_adamw(parts, lr, weight_decay, clip_divisor, skip)

    def _fused_adamw(
        self, tensors: list[tuple[Tensor, ...]], lr: float, weight_decay: float, clip_divisor: Tensor, skip: Tensor
    ) -> None:
        weights, gradients, averages, squares = map(list, zip(*tensors, strict=True))
        adamw(
            weights,
            gradients,
            averages,
            squares,
            [],
            list(self.n_updates.repeat(len(tensors)).unbind()),
            fused=True,
            grad_scale=clip_divisor,
            found_inf=skip,
            amsgrad=False,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=self.config.eps,
            maximize=False,
        )

    def _muon(self, names: list[str], rows: int, lr: float, clip_divisor: Tensor, skip: Tensor) -> None:
        first = self.parameters[names[0]]
        beta = self.config.muon_momentum
        lerp = _lerp_in_steps if self.same_bits else Tensor.lerp_

        # Nesterov momentum. A skipped step moves it by nothing.
        directions = torch.stack(self.gradients(names)).div_(clip_divisor).masked_fill_(skip, 0)
        for name, direction in zip(names, directions, strict=True):
            momentum = lerp(self.state[name]["momentum"], direction, (1 - beta) * ~skip)
            lerp(direction, momentum, beta)

        updates = orthogonalise_pieces(directions, first, rows, self.dtype, one_by_one=self.same_bits)
        size = 0.2 * math.sqrt(max(rows, first.shape[-1]))  # gives the update the RMS that AdamW's typically has
        for name, update in zip(names, updates, strict=True):
            lr_scale, weight_decay = self.rates[name]
            rate = lr * lr_scale * ~skip
            weights = local(self.parameters[name]).mul_(1 - rate * weight_decay)
            if self.same_bits:
                weights.sub_(update * (rate * size))
            else:
                weights.addcmul_(update, rate, value=-size)


# A CPU kernel that multiplies and adds rounds once in a tensor's vectorised body, and twice in its tail. Where a shard
# ends would then show in the bits. These two avoid that.


def _lerp_in_steps(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    return start.add_((end - start).mul_(weight))


@contextmanager
def _in_whole_vectors(tensors: list[tuple[Tensor, ...]]) -> Iterator[list[tuple[Tensor, ...]]]:
    """Yield each group of tensors as views of their bodies, and padded copies of their tails, which are copied back."""
    bodies = []
    tails = []
    for group in tensors:
        flat = [tensor.view(-1) for tensor in group]
        cut = len(flat[0]) - len(flat[0]) % _VECTOR
        if cut:
            bodies.append(tuple(tensor[:cut] for tensor in flat))
        if cut < len(flat[0]):
            tails.append([tensor[cut:] for tensor in flat])

    padded = [tuple(F.pad(tail, (0, _VECTOR - len(tail))) for tail in group) for group in tails]
    yield [*bodies, *padded]
    for tail, copy in zip(chain(*tails), chain(*padded), strict=True):
        tail.copy_(copy[: len(tail)])

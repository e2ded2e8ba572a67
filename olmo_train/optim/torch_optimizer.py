"""Runs a plug-in's `torch.optim.Optimizer`. It is given DTensors, so a norm is the whole tensor's on any layout."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from olmo_train.base.errors import require
from olmo_train.base.params import ParamSpec
from olmo_train.base.pieces import Piece, local, piece_of, replicated_piece
from olmo_train.base.registry import lookup, named_by, require_signature
from olmo_train.config.optim import OptimConfig
from olmo_train.optim.optimizer import Optimizer


def build_optimizer(
    config: OptimConfig, parameters: dict[str, Tensor], specs: dict[str, ParamSpec], dtype: torch.dtype, extra: dict
) -> Optimizer:
    chosen = lookup("optimizer", config.name)
    if isinstance(chosen, type) and issubclass(chosen, Optimizer):
        return chosen(config, parameters, specs, dtype)  # type: ignore[call-arg]
    return TorchOptimizer(config, parameters, specs, extra)


class TorchOptimizer(Optimizer):
    def __init__(
        self, config: OptimConfig, parameters: dict[str, Tensor], specs: dict[str, ParamSpec], extra: dict[str, Any]
    ) -> None:
        super().__init__(config, parameters, specs)
        self._extra = extra
        # DTensor cannot update in place a tensor of one row, such as a scalar, so the plug-in gets a whole copy.
        self._given = dict(self.parameters)
        self._copied = [name for name, parameter in self.parameters.items() if len(parameter) == 1]
        for name in self._copied:
            self._given[name] = _replicated(self.parameters[name]).requires_grad_()
        self.reset()

    def reset(self, description: dict[str, Any] | None = None) -> None:
        config = self.config
        # One group may not span two meshes.
        alike = defaultdict[Any, list[Tensor]](list)
        for name, parameter in self._given.items():
            alike[self.rates[name], parameter.device_mesh].append(parameter)  # type: ignore[attr-defined]
        groups = [{"params": parameters} | rates._asdict() for (rates, _), parameters in alike.items()]

        make = lookup("optimizer", config.name)
        offered = {
            "lr": config.lr,
            "betas": tuple(config.betas),
            "eps": config.eps,
            "weight_decay": config.weight_decay,
            "extra": self._extra,
        }
        options = named_by(make, offered)
        require_signature(f"the optimizer {config.name!r}", make, groups, **options)
        self.inner = make(groups, **options)

        self.n_updates.zero_()
        for name, entries in (description or {}).items():
            if name in self.parameters:
                parameter = self._given[name]
                self.inner.state[parameter] = {key: _allocate(entry, parameter) for key, entry in entries.items()}

    @property
    def state(self) -> dict[str, dict[str, Any]]:  # type: ignore[override]
        return {name: self.inner.state.get(parameter, {}) for name, parameter in self._given.items()}

    def _update(self, lr: float, clip_divisor: Tensor, skip: Tensor) -> None:
        if skip:  # The host waits here: plain torch code cannot be skipped on the device.
            return
        for gradient in self.gradients():
            gradient.div_(clip_divisor)
        for group in self.inner.param_groups:
            group["lr"] = lr * group["lr_scale"]

        for name in self._copied:
            self._given[name].copy_(_replicated(self.parameters[name]))
            self._given[name].grad = _replicated(self.parameters[name].grad)
        self.inner.step()
        for name in self._copied:
            piece = piece_of(self.parameters[name])
            piece.local.copy_(local(self._given[name])[piece.slices])

        # A state that came from a reduction is a partial sum on each rank, which no other layout could load.
        for name, state in self.state.items():
            for key, value in state.items():
                if isinstance(value, DTensor):
                    state[key] = value.redistribute(placements=_placements(value.shape, self._given[name]))

    def pieces(self) -> dict[str, Piece]:
        pieces = {}
        for name, state in self.state.items():
            for key, value in state.items():
                if isinstance(value, DTensor) and value.ndim:
                    pieces[f"{name}.{key}"] = piece_of(value)
                elif isinstance(value, Tensor):
                    pieces[f"{name}.{key}"] = replicated_piece(piece_of(value).local, beside=self.parameters[name])
        return pieces

    def describe(self) -> dict[str, Any]:
        return {
            name: {key: _describe(key, value) for key, value in state.items()} for name, state in self.state.items()
        }


def _replicated(tensor: Any) -> Tensor:
    return tensor.detach().redistribute(placements=[Replicate()] * tensor.device_mesh.ndim).clone()


def _placements(shape: torch.Size, parameter: Any) -> list[Any]:
    return list(parameter.placements) if shape == parameter.shape else [Replicate()] * parameter.device_mesh.ndim


def _describe(key: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Tensor):
        is_plain = isinstance(value, int | float | str | None)
        require(
            is_plain, f"the optimizer's state {key!r} is a {type(value).__name__}; only tensors and numbers are saved"
        )
        return {"value": value}

    place = "device"
    if isinstance(value, DTensor):
        place = "mesh"
    elif value.is_cpu and value.ndim == 0:
        place = "host"
    return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch."), "place": place}


def _allocate(entry: dict[str, Any], parameter: Any) -> Any:
    if "value" in entry:
        return entry["value"]
    shape = torch.Size(entry["shape"])
    dtype = getattr(torch, entry["dtype"])
    if entry["place"] == "mesh" and shape == parameter.shape:
        return torch.zeros_like(parameter, dtype=dtype)
    zeros = torch.zeros(shape, dtype=dtype, device="cpu" if entry["place"] == "host" else parameter.device)
    if entry["place"] == "mesh":
        return DTensor.from_local(zeros, parameter.device_mesh, _placements(shape, parameter))
    return zeros

"""Measures a part that does not state its cost, on a module that is built without storage."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from olmo_train.base.blocks import BRANCH_INPUTS, BlockInputs
from olmo_train.base.errors import require
from olmo_train.base.registry import named_by
from olmo_train.base.tensor_split import Cut, cuts_of

if TYPE_CHECKING:
    from olmo_train.config.model import ModelConfig
    from olmo_train.config.part import Part

_POSITIONS = 16  # So few that attention's scores, which a real kernel does not keep, hardly count.


class Measures(NamedTuple):
    parameters: int
    replicated: int
    cuts: list[tuple[str, Cut, int]]  # each split parameter's name and cut, and the size of the dimension that is cut
    kept_values: int  # for each token, for the backward pass


_measured: dict[tuple["Part", str, int], Measures] = {}


def measure(part: "Part", model: "ModelConfig", layer: int) -> Measures:
    key = (part, model.cache_key(), layer)
    if key not in _measured:
        with torch.device("meta"):
            _measured[key] = _measure(part, part.build(model, layer), model)
    return _measured[key]


def _measure(part: "Part", module: nn.Module, model: "ModelConfig") -> Measures:
    styles = part.said_by(module, "tensor_split") or {}
    require(
        not styles or part.kind != "block",
        f"{part.label} has a `tensor_split`, which is for an attention or an MLP; a block runs whole on each rank",
    )
    parameters = dict(module.named_parameters())
    cuts = [
        (name, cut, parameters[name].shape[cut.dim])
        for name, cut in cuts_of(module, styles).items()
        if cut.dim is not None
    ]
    total = sum(parameter.numel() for parameter in parameters.values())
    split = sum(parameters[name].numel() for name, _, _ in cuts)

    try:
        kept_values = _values_kept_by_autograd(part, module, model)
    except Exception:
        # `meta` has no values to branch on, and a later block needs a carry. A real mistake shows in the trial.
        layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        kept_values = sum(layer.in_features + layer.out_features for layer in layers)
    return Measures(total, total - split, cuts, kept_values)


def _values_kept_by_autograd(part: "Part", module: nn.Module, model: "ModelConfig") -> int:
    x = torch.empty(1, _POSITIONS, model.d_model, requires_grad=True)
    rope = torch.empty(1, _POSITIONS, 2, model.head_size // 2)
    inputs = BlockInputs(rope, None, None, None, torch.zeros(1, _POSITIONS, dtype=torch.long), carry={})
    kept = []

    def keep(tensor: Tensor) -> Tensor:
        kept.append(tensor.untyped_storage())
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        if part.kind == "block":
            module(x, inputs)
        else:
            module(x, **named_by(module.forward, {name: getattr(inputs, name) for name in BRANCH_INPUTS[part.kind]}))

    # Views of one tensor share a storage.
    constants = {tensor.untyped_storage() for tensor in (rope, *module.parameters(), *module.buffers())}
    return sum(storage.nbytes() for storage in set(kept) - constants) // (x.element_size() * _POSITIONS)

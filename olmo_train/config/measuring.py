"""Measures a part that does not state its cost, on a module that is built without storage."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from olmo_train.base.blocks import BRANCH_INPUTS, BlockInputs
from olmo_train.base.registry import named_by
from olmo_train.base.tensor_split import Cut, cuts_of

_POSITIONS = 16  # So few that attention's scores, which a real kernel does not keep, hardly count.


class Measures(NamedTuple):
    parameters: int
    replicated: int
    cuts: list[tuple[str, Cut, int]]  # each split parameter's name and cut, and the size of the dimension that is cut
    kept_values: int  # for each token, for the backward pass


def measure(module: nn.Module, kind: str, styles: dict[str, Any], d_model: int, head_size: int) -> Measures:
    """Measure a block, an attention or an MLP whose `tensor_split` is `styles`. The default device must be `meta`."""
    parameters = dict(module.named_parameters())
    cuts = [
        (name, cut, parameters[name].shape[cut.dim])
        for name, cut in cuts_of(module, styles).items()
        if cut.dim is not None
    ]
    total = sum(parameter.numel() for parameter in parameters.values())
    split = sum(parameters[name].numel() for name, _, _ in cuts)

    try:
        kept_values = _values_kept_by_autograd(module, kind, d_model, head_size)
    except Exception:
        # `meta` has no values to branch on, and a later block needs a carry. A real mistake shows in the trial.
        layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        kept_values = sum(layer.in_features + layer.out_features for layer in layers)
    return Measures(total, total - split, cuts, kept_values)


def _values_kept_by_autograd(module: nn.Module, kind: str, d_model: int, head_size: int) -> int:
    x = torch.empty(1, _POSITIONS, d_model, requires_grad=True)
    rope = torch.empty(1, _POSITIONS, 2, head_size // 2)
    inputs = BlockInputs(rope, None, None, None, torch.zeros(1, _POSITIONS, dtype=torch.long), carry={})
    kept = []

    def keep(tensor: Tensor) -> Tensor:
        kept.append(tensor.untyped_storage())
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        if kind == "block":
            module(x, inputs)
        else:
            module(x, **named_by(module.forward, {name: getattr(inputs, name) for name in BRANCH_INPUTS[kind]}))

    # Views of one tensor share a storage.
    constants = {tensor.untyped_storage() for tensor in (rope, *module.parameters(), *module.buffers())}
    return sum(storage.nbytes() for storage in set(kept) - constants) // (x.element_size() * _POSITIONS)

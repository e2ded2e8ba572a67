"""Builds a block's attention and MLP by name, and gives a plug-in's module the initial values that its code sets."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import numpy as np
import torch
import torch.utils.deterministic
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from olmo_train.base.errors import require
from olmo_train.base.registry import lookup
from olmo_train.config.model import ModelConfig
from olmo_train.model.layers import Linear
from olmo_train.model.moe import MixtureOfExperts

_FILL = "fill_uninitialized_memory"


def build_part(kind: str, config: ModelConfig, layer: int) -> nn.Module:
    if kind == "mlp" and layer in config.sparse_layers:
        return MixtureOfExperts(config, layer)
    return _with_shardable_parameters(lookup(kind, config.part_name(kind, layer))(config, layer))


def _with_shardable_parameters(part: nn.Module) -> nn.Module:
    for module in part.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.ndim == 0:  # FSDP needs a dimension to split.
                parameter.data = parameter.data[None]
        loose = [name for name, value in vars(module).items() if isinstance(value, Tensor)]
        require(not loose, f"{type(module).__name__} keeps the tensor {', '.join(loose)}: use register_buffer")
    return part


@contextmanager
def repeatable(key: str, device: torch.device | None = None) -> Iterator[None]:
    """Seed the host's generators and the device's from `key`, and put their states back afterwards."""
    seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:4])
    gpus = [device] if device and device.type == "cuda" else []
    with ExitStack() as undo, torch.random.fork_rng(devices=gpus):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def _empty_tensors_hold_nan() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        undo.callback(setattr, torch.utils.deterministic, _FILL, getattr(torch.utils.deterministic, _FILL))
        setattr(torch.utils.deterministic, _FILL, True)
        torch.use_deterministic_algorithms(True)
        yield


def build_on_host(kind: str, config: ModelConfig, layer: int, seed: int) -> tuple[nn.Module, dict[nn.Linear, Tensor]]:
    """Return a whole copy of a plug-in's module, which every rank builds alike.

    Beside it is the state of torch's generator from which each of its linear layers drew its default values.
    """
    drawn_from: dict[nn.Linear, Tensor] = {}

    def note_generator(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if isinstance(module, nn.Linear):
            drawn_from.setdefault(module, torch.get_rng_state())

    with repeatable(f"{seed}/{kind}/{layer}"), _empty_tensors_hold_nan(), torch.device("cpu"):
        with register_module_parameter_registration_hook(note_generator):
            part = lookup(kind, config.part_name(kind, layer))(config, layer)
        with torch.no_grad():
            for module in reversed(list(part.modules())):
                unset = [parameter for parameter in module.parameters(recurse=False) if parameter.isnan().any()]
                if unset and isinstance(module, Linear):  # Ours draws nothing by itself.
                    drawn_from[module] = torch.get_rng_state()
                    nn.Linear.reset_parameters(module)
                elif (unset or module is part) and hasattr(module, "reset_parameters"):
                    module.reset_parameters()  # type: ignore[operator]

    for name, tensor in chain(_with_shardable_parameters(part).named_parameters(), part.named_buffers()):
        require(not tensor.isnan().any(), f"{type(part).__name__} leaves {name} unset: set it in reset_parameters()")
    return part, drawn_from


def _left_at_default(linear: nn.Linear, generator_state: Tensor) -> list[Tensor]:
    """Return the parameters of a linear layer that still hold what torch drew for them, by drawing that again."""
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator_state)
        default = nn.Linear(linear.in_features, linear.out_features, device="cpu")
    own = dict(linear.named_parameters(recurse=False))
    return [own[name] for name, value in default.named_parameters() if name in own and torch.equal(own[name], value)]


def initial_values(kind: str, config: ModelConfig, layer: int, seed: int) -> dict[str, Tensor]:
    """Return the values that a plug-in's code gives its parameters and buffers.

    A linear layer's parameter that it left as torch made it is not among them: `model.init` applies there.
    """
    part, drawn_from = build_on_host(kind, config, layer, seed)
    untouched = {parameter for linear, state in drawn_from.items() for parameter in _left_at_default(linear, state)}
    tensors = chain(part.named_parameters(), part.named_buffers())
    return {name: tensor.detach() for name, tensor in tensors if tensor not in untouched}

"""Builds a part's module, and finds the initial values that its own code gives it."""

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
from olmo_train.base.torch_private import is_persistent
from olmo_train.config.model import ModelConfig
from olmo_train.config.part import Part
from olmo_train.model.layers import Linear

_FILL = "fill_uninitialized_memory"


def build_module(part: Part, config: ModelConfig, layer: int) -> nn.Module:
    return _with_shardable_parameters(part.build(config, layer))


def _with_shardable_parameters(built: nn.Module) -> nn.Module:
    for module in built.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.ndim == 0:  # FSDP needs a dimension to split.
                parameter.data = parameter.data[None]
        loose = [name for name, value in vars(module).items() if isinstance(value, Tensor)]
        require(not loose, f"{type(module).__name__} keeps the tensor {', '.join(loose)}: use register_buffer")
    return built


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
def keeping_buffers(module: nn.Module) -> Iterator[None]:
    """Undo what happens meanwhile to the module's saved buffers, whether they are written to or replaced."""
    before = {name: buffer.clone() for name, buffer in saved_buffers(module).items()}
    try:
        yield
    finally:
        for name, values in before.items():
            module.get_buffer(name).detach().copy_(values)


def saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, owner in module.named_modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if is_persistent(owner, name)
    }


@contextmanager
def _empty_tensors_hold_nan() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        undo.callback(setattr, torch.utils.deterministic, _FILL, getattr(torch.utils.deterministic, _FILL))
        setattr(torch.utils.deterministic, _FILL, True)
        torch.use_deterministic_algorithms(True)
        yield


def build_on_host(part: Part, config: ModelConfig, layer: int, seed: int) -> tuple[nn.Module, dict[nn.Linear, Tensor]]:
    """Return a whole copy of a part's module, initialised by its own code. Every rank builds the same one.

    Beside it is the state of torch's generator from which each of its linear layers drew its default values.
    """
    drawn_from: dict[nn.Linear, Tensor] = {}

    def note_generator(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if isinstance(module, nn.Linear):
            drawn_from.setdefault(module, torch.get_rng_state())

    with repeatable(f"{seed}/{part.kind}/{layer}"), _empty_tensors_hold_nan(), torch.device("cpu"):
        with register_module_parameter_registration_hook(note_generator):
            built = part.build(config, layer)
        with torch.no_grad():
            for module in reversed(list(built.modules())):
                is_unset = any(parameter.isnan().any() for parameter in module.parameters(recurse=False))
                if is_unset and isinstance(module, Linear):  # Ours draws nothing by itself.
                    drawn_from[module] = torch.get_rng_state()
                    nn.Linear.reset_parameters(module)
                elif (is_unset or module is built) and hasattr(module, "reset_parameters"):
                    module.reset_parameters()  # type: ignore[operator]

    for name, tensor in chain(_with_shardable_parameters(built).named_parameters(), built.named_buffers()):
        require(not tensor.isnan().any(), f"{type(built).__name__} leaves {name} unset: set it in reset_parameters()")
    return built, drawn_from


def _left_at_default(linear: nn.Linear, generator_state: Tensor) -> list[Tensor]:
    """Return the parameters of a linear layer that still hold what torch drew for them, by drawing that again."""
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator_state)
        default = nn.Linear(linear.in_features, linear.out_features, device="cpu")
    own = dict(linear.named_parameters(recurse=False))
    return [own[name] for name, value in default.named_parameters() if name in own and torch.equal(own[name], value)]


def given_values(part: Part, module: nn.Module, config: ModelConfig, layer: int, seed: int) -> dict[str, Tensor]:
    """Return the whole initial values that a part gives its parameters and buffers. `model.init` draws the others.

    A native module lists them in `fixed_values()`. Any other gives all but what it left as `nn.Linear` made it.
    """
    if part.is_native:
        return module.fixed_values() if hasattr(module, "fixed_values") else {}  # type: ignore[operator]

    built, drawn_from = build_on_host(part, config, layer, seed)
    untouched = {parameter for linear, state in drawn_from.items() for parameter in _left_at_default(linear, state)}
    tensors = chain(built.named_parameters(), built.named_buffers())
    return {name: tensor.detach() for name, tensor in tensors if tensor not in untouched}

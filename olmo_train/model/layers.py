"""The layers that own parameters. None initialises itself: the root module does that, once."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from olmo_train.config.model import ModelConfig
from olmo_train.model.kernels.cpu import linear


def recomputed(function: Callable[..., Any], *inputs: Tensor) -> Any:
    """Call an elementwise function. Compiled, its result is not kept: redoing it fuses into the backward kernel."""
    if torch.compiler.is_compiling() and torch.is_grad_enabled():
        return checkpoint(function, *inputs, use_reentrant=False)
    return function(*inputs)


class Linear(nn.Linear):
    def __init__(self, n_in: int, n_out: int, bias: bool = False) -> None:
        super().__init__(n_in, n_out, bias=bias)

    def reset_parameters(self) -> None:
        pass

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return x @ weight.T. Tensor parallelism passes a part of the weight, and float8 replaces this method."""
        return linear(x, weight)

    def forward(self, x: Tensor) -> Tensor:
        out = self.product(x, self.weight)
        return out if self.bias is None else out + self.bias


class PreciseLinear(Linear):
    """A linear layer that `train.float8` leaves alone."""


class Head(Linear):
    roles: ClassVar = {"weight": "output"}

    def forward(self, x: Tensor, apply: Callable[[Tensor, Tensor], Any] = linear) -> Any:
        """Return `apply(x, weight)`. It is called in here, because this is where FSDP has gathered the weight."""
        return apply(x, self.weight)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        pass


class Norm(nn.Module):
    def __init__(self, config: ModelConfig, size: int, affine: bool) -> None:
        super().__init__()
        self.size = size
        self.is_rms = config.norm == "rms"
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.ones(size)) if affine else None

    def forward(self, x: Tensor) -> Tensor:
        norm = F.rms_norm if self.is_rms else F.layer_norm
        return norm(x, x.shape[-1:], self.weight, eps=self.eps)


class SwiGLU(nn.Module):
    tensor_split: ClassVar = {"gate": "colwise", "up": "colwise", "down": "rowwise"}

    def __init__(self, config: ModelConfig, layer: int, width: int | None = None) -> None:
        super().__init__()
        width = width or config.ff_width
        self.gate = Linear(config.d_model, width)
        self.up = Linear(config.d_model, width)
        self.down = Linear(width, config.d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(recomputed(lambda gate, up: F.silu(gate) * up, self.gate(x), self.up(x)))

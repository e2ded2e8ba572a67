"""A linear layer's product, by the library that is fastest at it on this CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from olmo_train.base.torch_private import onednn_linear

# torch gives fp32 products to MKL, which leaves the AVX-512 of AMD's CPUs unused. oneDNN is up to twice as fast there,
# and slower on any other CPU. Only AMD has SSE4a.
_IS_AMD_WITH_AVX512 = all(torch.cpu.get_capabilities().get(feature) for feature in ("sse4a", "avx512_f"))
_PREFER_ONEDNN = _IS_AMD_WITH_AVX512 and torch.backends.mkldnn.is_available()


def uses_onednn(x: Tensor, weight: Tensor) -> bool:
    is_cpu_fp32 = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return _PREFER_ONEDNN and is_cpu_fp32 and not torch.compiler.is_exporting()


def torch_uses_onednn(x: Tensor) -> bool:
    """Return whether torch's own products of `x` go to oneDNN, which takes milliseconds to prepare each new shape."""
    return x.is_cpu and x.dtype == torch.bfloat16


def prepares_each_shape(x: Tensor) -> bool:
    """Return whether `linear` gives `x` to oneDNN, by our choice or by torch's."""
    return uses_onednn(x, x) or torch_uses_onednn(x)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`, without a bias."""
    if not uses_onednn(x, weight):
        return F.linear(x, weight)
    # Inductor cannot lower the bare oneDNN call on a weight that is not a constant.
    product = _differentiable_product if torch.is_grad_enabled() or torch.compiler.is_compiling() else _product
    return product(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T. oneDNN takes `b` in either layout and copies a transposed `a`, so that must be the smaller."""
    if not a.is_contiguous() and len(a) > len(b):
        return _product(b, a).T
    return onednn_linear(a, b)


@torch.library.custom_op("olmo_train::product", mutates_args=())
def _differentiable_product(a: Tensor, b: Tensor) -> Tensor:
    return _product(a, b).contiguous()


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """Each is needed only for the other's gradient, which a frozen weight does not have."""
    a, b = inputs
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def _product_gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
    a, b = ctx.saved_tensors
    grad_a = None if b is None else _differentiable_product(upstream, b.T)
    grad_b = None if a is None else _differentiable_product(upstream.T, a.T)
    return grad_a, grad_b


# `len` would fix a size that the compiler was to leave open.
_differentiable_product.register_fake(lambda a, b: a.new_empty(a.shape[0], b.shape[0]))
_differentiable_product.register_autograd(_product_gradients, setup_context=_save_inputs)

"""Matrix products in which each run of rows has a weight of its own. No shape depends on the runs' lengths."""

import os
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from olmo_train.model.kernels.choice import uses_kernel
from olmo_train.model.kernels.cpu import linear, prepares_each_shape, uses_onednn


def has_grouped_kernel(weights: Tensor) -> bool:
    """Return whether one launch multiplies by all these weights. If not, a loop does, and waits for the device."""
    return has_torchs_kernel(weights) or _has_our_kernel(weights)


def _has_our_kernel(weights: Tensor) -> bool:
    return weights.is_cuda and weights.dtype == torch.bfloat16 and uses_kernel("triton_experts")


def has_torchs_kernel(weights: Tensor) -> bool:
    """Return whether torch's `grouped_mm` takes one launch here. Elsewhere it loops, and waits in each call."""
    if not weights.is_cuda or weights.dtype != torch.bfloat16 or weights.shape[1] % 8 or weights.shape[2] % 8:
        return False
    return _card_has_grouped_kernel(weights.device)


@torch.compiler.assume_constant_result
def _card_has_grouped_kernel(device: torch.device) -> bool:
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip:
        return (major, minor) >= (9, 4) and os.environ.get("ROCM_ALLOW_GROUP_GEMM_CK") == "1"
    return major in (9, 10)


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """rows: (n, in); weights: (groups, out, in); ends: (groups,), the row at which each group ends. Return (n, out).

    `ends` is on the device if that has a grouped kernel, and else on the host.
    """
    if has_torchs_kernel(weights) and not _has_our_kernel(weights):
        return F.grouped_mm(rows, weights.mT, offs=ends)
    return own_grouped_linear(rows, weights, ends)


def _groups(rows: Tensor, ends: Tensor) -> Iterator[tuple[int, int, int]]:
    """Yield each group's start, its stop, and a stop at or after that which makes a fast product."""
    # oneDNN takes milliseconds to build a kernel for a shape that it has not seen, so it gets few shapes.
    by_onednn = prepares_each_shape(rows)
    for start, stop in pairwise([0, *ends.tolist()]):
        count = stop - start
        multiple = max(16, 2 ** count.bit_length() // 32) if by_onednn and count > 4 else 1
        yield start, stop, stop + -count % multiple


def _rows(tensor: Tensor, start: int, stop: int, count: int) -> Tensor:
    """Return the rows from `start` to `stop`, and zeros after them up to `count` rows."""
    rows = tensor[start:stop]
    return rows if len(rows) == count else F.pad(rows, (0, 0, 0, count - len(rows)))


def _multiply_into(out: Tensor, a: Tensor, b: Tensor) -> None:
    if not a.numel():
        out.zero_()
    elif uses_onednn(a, b) or len(out) < len(a):
        out.copy_(linear(a, b.T)[: len(out)])
    else:
        torch.mm(a, b, out=out)


@torch.library.custom_op("olmo_train::grouped_linear", mutates_args=())
def own_grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Return `grouped_linear`: by our Triton kernel if `ends` is on the GPU, and else by a loop."""
    if ends.is_cuda:
        from olmo_train.model.kernels import grouped_triton

        return grouped_triton.linear(rows, weights, ends)

    out = rows.new_empty(len(rows), weights.shape[1])
    for (start, _, stop), weight in zip(_groups(rows, ends), weights, strict=True):
        # Padding overwrites the next group's rows, whose own product then replaces them.
        _multiply_into(out[start:stop], _rows(rows, start, stop, stop - start), weight.T)
    return out


@torch.library.custom_op("olmo_train::grouped_weight_gradient", mutates_args=())
def _weight_gradient(upstream: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    if ends.is_cuda:
        from olmo_train.model.kernels import grouped_triton

        return grouped_triton.weight_gradient(upstream, rows, ends)

    gradients = rows.new_empty(len(ends), upstream.shape[1], rows.shape[1])
    for (start, stop, padded), gradient in zip(_groups(rows, ends), gradients, strict=True):
        count = padded - start
        _multiply_into(gradient, _rows(upstream, start, stop, count).T, _rows(rows, start, padded, count))
    return gradients


def _gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
    rows, weights, ends = ctx.saved_tensors
    of_weights = _weight_gradient(upstream, rows, ends) if ctx.needs_input_grad[1] else None
    return own_grouped_linear(upstream, weights.mT, ends), of_weights, None


own_grouped_linear.register_fake(lambda rows, weights, _: rows.new_empty(rows.shape[0], weights.shape[1]))
_weight_gradient.register_fake(lambda up, rows, ends: rows.new_empty(len(ends), up.shape[1], rows.shape[1]))
own_grouped_linear.register_autograd(
    _gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)

"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), a chunk of positions at a time.

A head's state S is (key, value). At each position, S ← αS, then S ← S + βk(v − Sᵀk)ᵀ, and the output is Sᵀq. Over a
chunk, that is one affine map of S, so all the work is batched but for one small product a chunk.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from olmo_train.model.kernels.choice import uses_kernel
from olmo_train.model.kernels.delta_rule_fla import fla_delta_rule
from olmo_train.model.parts.deltanet_shape import CHUNK


@torch.library.custom_op("olmo_train::affine_scan", mutates_args=())
def _affine_scan(maps: Tensor, shifts: Tensor, first: Tensor) -> Tensor:
    """Return `first` and each next state, `map @ state + shift`. As one op, the compiler does not unroll it."""
    states = first.new_empty(len(maps) + 1, *first.shape)
    states[0] = first
    for n in range(len(maps)):
        torch.baddbmm(shifts[n], maps[n], states[n], out=states[n + 1])
    return states


def _scan_gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    maps, states = ctx.saved_tensors
    of_states = _affine_scan(maps.mT.flip(0), upstream[:-1].flip(0), upstream[-1]).flip(0)
    return of_states[1:] @ states[:-1].mT, of_states[1:], of_states[0]


_affine_scan.register_fake(lambda maps, _, first: first.new_empty(len(maps) + 1, *first.shape))
_affine_scan.register_autograd(
    _scan_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0], output)
)


def delta_rule_outputs(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, restarts: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return the outputs of `gated_delta_rule` from an empty state, by the fastest kernel. `dtype` is the model's."""
    if q.is_cuda and dtype == torch.bfloat16 and uses_kernel("fla"):
        return fla_delta_rule(q, k, v, log_decay, beta, restarts, dtype)

    batch, _, heads, key_dim = q.shape
    empty = q.new_zeros(batch, heads, key_dim, v.shape[-1])
    return gated_delta_rule(q, k, v, log_decay, beta, restarts, empty, dtype)[0]


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    restarts: Tensor,
    state: Tensor,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Return the outputs, shaped as `v`, and the last state.

    q, k: (batch, seq, heads, key); v: (batch, seq, heads, value); log_decay, beta: (batch, seq, heads);
    restarts: (batch, seq), true where the state is emptied first; state: (batch, heads, key, value).
    All are fp32, as the decays and the state stay. A chunk's products are in `dtype`: bf16 uses tensor cores.
    """
    batch, seq, heads, key_dim = q.shape
    size = min(CHUNK, seq)

    def chunked(x: Tensor) -> Tensor:
        """To (chunks, batch × heads, size, width). The zeros that fill the last chunk leave the state as it is."""
        return F.pad(x, (0, 0, 0, 0, 0, -seq % size)).unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).flatten(1, 2)

    def product(a: Tensor, b: Tensor) -> Tensor:
        return (a.to(dtype) @ b.to(dtype)).to(a.dtype)

    q, k, v, beta = map(chunked, (q, k, v, beta[..., None]))
    decayed = chunked(log_decay[..., None]).cumsum(dim=2)
    document = chunked(restarts[..., None, None].expand(-1, -1, heads, 1).int()).cumsum(dim=2)
    # How much is left at position i of what position j wrote, and of the state that the chunk began with.
    reaches = (document == document.mT).tril()
    of_writes = (decayed - decayed.mT).masked_fill(~reaches, -torch.inf).exp()
    of_state = decayed.exp() * (document == 0)

    # Position i writes `written − erasing @ state`, which depends on the chunk's earlier writes.
    earlier = (product(k, k.mT) * of_writes * beta).tril(-1)
    solving = _UnitInverse.apply(earlier) * beta.mT
    written = product(solving, v)
    erasing = product(solving * of_state.mT, k)

    keys_at_end = k.mT * of_writes[..., -1:, :]
    maps = of_state[..., -1:, :] * torch.eye(key_dim, device=q.device) - product(keys_at_end, erasing)
    states = _affine_scan(maps, product(keys_at_end, written), state.flatten(0, 1))

    from_state = product(q * of_state, states[:-1])
    from_chunk = product(product(q, k.mT) * of_writes, written - product(erasing, states[:-1]))
    out = (from_state + from_chunk).unflatten(1, (batch, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)
    return out[:, :seq], states[-1].view_as(state)


class _UnitInverse(torch.autograd.Function):
    """The inverse of I + a strictly lower matrix. A solver is far slower than a product, so it does no more."""

    @staticmethod
    def forward(ctx: Any, strictly_lower: Tensor) -> Tensor:
        identity = torch.eye(strictly_lower.shape[-1], device=strictly_lower.device).expand_as(strictly_lower)
        # Transposed, it is in the order in which the solver reads and writes.
        inverse = torch.linalg.solve_triangular(strictly_lower.mT, identity, upper=True, unitriangular=True).mT
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:  # type: ignore[override]
        [inverse] = ctx.saved_tensors
        return -(inverse.mT @ upstream @ inverse.mT).tril(-1)

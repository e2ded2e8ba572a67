"""Attention on a CPU, a band of queries at a time. Unlike torch's kernel, it skips most of what is masked.

MKL multiplies fp32, in any shape and where it lies. oneDNN multiplies bf16: it needs contiguous operands, and takes
milliseconds to build a kernel for each new shape, so it gets fewer and more regular bands.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from olmo_train.base.torch_private import softmax_gradient
from olmo_train.model.kernels.cpu import torch_uses_onednn

_BAND = 128  # queries
_SCORES_AT_ONCE = 1 << 19  # in fp32
_KEYS_MULTIPLE = 32  # in bf16


class _Band(NamedTuple):
    samples: slice  # A few at a time, so that their scores stay in the cache.
    queries: slice
    keys: slice
    bias: Tensor  # -inf where a query may not see a key, for the last of those keys


def _operand(x: Tensor) -> Tensor:
    """Copied here, an operand is copied once, and not while it is transposed."""
    can_stay = len(x) == 1 and not torch_uses_onednn(x)
    return x if can_stay else x.contiguous()


def _future(q: Tensor, size: int) -> Tensor:
    return q.new_full((size, size), -torch.inf).triu(1)


def _causal_bands(q: Tensor) -> Iterator[_Band]:
    batch, heads, seq, _ = q.shape
    size = min(seq, _BAND)
    at_once = _SCORES_AT_ONCE
    if torch_uses_onednn(q):
        size = max(size, seq // 8)
        at_once *= 4
    n_samples = max(1, at_once // (heads * seq * size))
    future = _future(q, size)
    for sample, start in product(range(0, batch, n_samples), range(0, seq, size)):
        stop = min(start + size, seq)
        bias = future[: stop - start, : stop - start]
        yield _Band(slice(sample, sample + n_samples), slice(start, stop), slice(stop), bias)


def _cuts(spans: list[int], first_keys: np.ndarray, at_documents: bool) -> Iterator[tuple[int, int]]:
    """Yield each band's first position and its stop. `first_keys` holds the first key that each position may see."""
    for start, span_stop in zip(spans[::2], spans[1::2], strict=True):
        while start < span_stop:
            stop = min(start + _BAND, span_stop)
            if at_documents and start - first_keys[start] >= _BAND:
                # End with this long document, or the next one's queries would be given all of its keys.
                in_a_later_one = np.flatnonzero(first_keys[start:stop] > start)
                stop = start + int(in_a_later_one[0]) if len(in_a_later_one) else stop
            yield start, stop
            start = stop


def _masked_bands(q: Tensor, spans: list[int], documents: Tensor | None, window: int | None) -> Iterator[_Band]:
    """Yield bands that each have only the keys from the first that one of its queries may see."""
    future = _future(q, _BAND)
    for sample in range(len(q)):
        ids = np.zeros(max(spans), int) if documents is None else documents[sample].numpy()
        positions = np.arange(len(ids))
        _, document_starts, numbers = np.unique(ids, return_index=True, return_inverse=True)
        first_keys = np.maximum(document_starts[numbers], positions + 1 - (window or len(ids)))

        row = 0  # of q, which holds only the spans' positions
        for start, stop in _cuts(spans, first_keys, at_documents=not torch_uses_onednn(q)):
            first = int(first_keys[start:stop].min())
            if torch_uses_onednn(q):
                first -= first % _KEYS_MULTIPLE

            hides_only_the_future = (first_keys[start:stop] == first).all() and (ids[first:stop] == ids[first]).all()
            if hides_only_the_future:
                bias = future[: stop - start, : stop - start]
            else:
                queries = slice(start, stop), None
                keys = slice(first, stop)
                hidden = (positions[keys] > positions[queries]) | (positions[keys] < first_keys[queries])
                hidden |= ids[keys] != ids[queries]
                bias = q.new_zeros(hidden.shape).masked_fill_(torch.from_numpy(hidden), -torch.inf)

            yield _Band(slice(sample, sample + 1), slice(row, row + stop - start), slice(first, stop), bias)
            row += stop - start


def _weighted_bands(
    q: Tensor, k: Tensor, spans: list[int] | None, documents: Tensor | None, window: int | None, scale: float
) -> Iterator[tuple[Any, ...]]:
    """Yield the index of a band's queries and that of its keys, then its scaled queries, its keys and its weights."""
    for band in _masked_bands(q, spans, documents, window) if spans else _causal_bands(q):
        asking = (band.samples, slice(None), band.queries)
        seen = (band.samples, slice(None), band.keys)
        keys = _operand(k[seen])
        queries = torch.mul(q[asking], scale, out=q.new_empty(q[asking].shape))

        scores = queries @ keys.mT
        scores[..., -band.bias.shape[1] :].add_(band.bias)
        yield asking, seen, queries, keys, scores.softmax(dim=-1)


def _empty_output(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    """Return it with the queries' strides if it has their shape, which saves the caller a copy."""
    return torch.empty_like(q) if v.shape[3] == q.shape[3] else q.new_empty(*q.shape[:3], v.shape[3])


@torch.library.custom_op("olmo_train::banded_attention", mutates_args=())
def banded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: list[int] | None,
    documents: Tensor | None,
    window: int | None,
    scale: float | None,
) -> Tensor:
    """Return the attention of q, k and v, (batch, heads, seq, size). It is one opaque op to the compiler.

    `spans` holds the start and the stop of each run of positions that has queries. With none, it is plain causal.
    """
    scale = q.shape[3] ** -0.5 if scale is None else scale
    out = _empty_output(q, k, v)
    for asking, seen, _, _, weights in _weighted_bands(q, k, spans, documents, window, scale):
        out[asking] = weights @ _operand(v[seen])
    return out


@torch.library.custom_op("olmo_train::banded_attention_gradients", mutates_args=())
def _attention_gradients(
    upstream: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: list[int] | None,
    documents: Tensor | None,
    window: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    scale = q.shape[3] ** -0.5 if scale is None else scale
    grad_q = torch.empty_like(q)
    grad_k = torch.zeros_like(k)
    grad_v = torch.zeros_like(v)
    for asking, seen, queries, keys, weights in _weighted_bands(q, k, spans, documents, window, scale):
        grad_out = _operand(upstream[asking])
        grad_scores = softmax_gradient(grad_out @ _operand(v[seen]).mT, weights)
        torch.mul(grad_scores @ keys, scale, out=grad_q[asking])
        grad_k[seen].add_(grad_scores.mT @ queries)
        grad_v[seen].add_(weights.mT @ grad_out)
    return grad_q, grad_k, grad_v


def _save_attention_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, k, v, ctx.spans, documents, ctx.window, ctx.scale = inputs
    ctx.save_for_backward(q, k, v, documents)


def _attention_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, documents = ctx.saved_tensors
    gradients = _attention_gradients(upstream, q, k, v, ctx.spans, documents, ctx.window, ctx.scale)
    return *gradients, None, None, None, None


banded_attention.register_fake(_empty_output)
_attention_gradients.register_fake(lambda _, *inputs: tuple(map(torch.empty_like, inputs[:3])))
banded_attention.register_autograd(_attention_backward, setup_context=_save_attention_inputs)

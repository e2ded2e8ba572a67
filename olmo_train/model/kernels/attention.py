"""Attention under any of our masks, by the fastest kernel that takes it on this device."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from olmo_train.model.kernels.cpu_attention import banded_attention
from olmo_train.model.masks import BAND_POSITIONS, Bands, CustomMask, Mask, Scoring, dense_mask

_OUR_KERNEL_FROM = 256  # positions. Below this, torch's CPU kernel is as fast in fp32.


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    dropout: float = 0.0,
    *,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """Return softmax(scale × q kᵀ) v under the mask, (batch, heads, seq, value size).

    q: (batch, heads, seq, size); k: (batch, kv_heads, keys, size); v: (batch, kv_heads, keys, value size).
    `scale` is 1 / √size by default. With `soft_cap`, a score s becomes soft_cap × tanh(s / soft_cap).
    """
    scoring = Scoring(dropout, scale, soft_cap)
    if isinstance(mask, CustomMask):
        return mask.attend(q, k, v, scoring)
    if isinstance(mask, BlockMask):
        return _by_flex(q, k, v, mask, scoring)
    if mask is None and soft_cap is not None:  # No fused kernel has a cap, so the scores exist a band at a time.
        mask = Bands(((0, q.shape[2]),), None, None)
    if isinstance(mask, Bands):
        return _in_bands(q, k, v, mask, scoring)
    return _with_dense_mask(q, k, v, mask, scoring)


def _for_each_query_head(keys_or_values: Tensor, q: Tensor) -> Tensor:
    group = q.shape[1] // keys_or_values.shape[1]
    return keys_or_values if group == 1 else keys_or_values.repeat_interleave(group, dim=1)


def _by_flex(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scoring: Scoring) -> Tensor:
    cap = scoring.soft_cap

    def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (score / cap).tanh() * cap  # type: ignore[operator]

    score_mod = None if cap is None else capped
    is_grouped = q.shape[1] > k.shape[1]
    return flex_attention(q, k, v, score_mod, mask, scoring.scale, enable_gqa=is_grouped)  # type: ignore[return-value]


def _with_dense_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    """A mask of None is causal."""
    if scoring.soft_cap is not None and mask is not None:
        return _with_capped_scores(q, k, v, mask, scoring.soft_cap, scoring)

    is_fp32 = q.dtype == torch.float32
    trains_on_cpu = q.is_cpu and q.requires_grad
    if trains_on_cpu and mask is None and not scoring.dropout and (not is_fp32 or q.shape[2] >= _OUR_KERNEL_FROM):
        k = _for_each_query_head(k, q)
        v = _for_each_query_head(v, q)
        return banded_attention(q, k, v, None, None, None, scoring.scale)

    # With grouped heads, the only GPU kernel beside flash is the one that stores every score.
    suits_flash = mask is None and not is_fp32 and v.shape[3] == q.shape[3]
    if q.is_cuda and not suits_flash:
        k = _for_each_query_head(k, q)
        v = _for_each_query_head(v, q)
    return F.scaled_dot_product_attention(
        q, k, v, mask, scoring.dropout, is_causal=mask is None, scale=scoring.scale, enable_gqa=q.shape[1] > k.shape[1]
    )


def _with_capped_scores(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, cap: float, scoring: Scoring) -> Tensor:
    scale = q.shape[3] ** -0.5 if scoring.scale is None else scoring.scale
    scores = (q @ _for_each_query_head(k, q).mT).float() * scale
    scores = ((scores / cap).tanh() * cap).masked_fill(~mask, -torch.inf)
    weights = F.dropout(scores.softmax(dim=-1), scoring.dropout)
    return weights.to(v.dtype) @ _for_each_query_head(v, q)


def _in_bands(q: Tensor, k: Tensor, v: Tensor, bands: Bands, scoring: Scoring) -> Tensor:
    if q.is_cpu and not scoring.dropout and scoring.soft_cap is None:
        k = _for_each_query_head(k, q)
        v = _for_each_query_head(v, q)
        ends = [end for span in bands.spans for end in span]
        return banded_attention(q, k, v, ends, bands.documents, bands.window, scoring.scale)

    starts = []
    sizes = []
    for span_start, span_stop in bands.spans:
        for start in range(span_start, span_stop, BAND_POSITIONS):
            starts.append(start)
            sizes.append(min(BAND_POSITIONS, span_stop - start))

    outputs = []
    for queries, start in zip(q.split(sizes, dim=2), starts, strict=True):
        if len(starts) > 2 and torch.is_grad_enabled():  # Or the backward pass would keep every band's mask.
            outputs.append(checkpoint(_one_band, queries, k, v, start, bands, scoring, use_reentrant=False))
        else:
            outputs.append(_one_band(queries, k, v, start, bands, scoring))
    return torch.cat(outputs, dim=2)


def _one_band(q: Tensor, k: Tensor, v: Tensor, start: int, bands: Bands, scoring: Scoring) -> Tensor:
    """Attend from the queries at the positions from `start` on, to the keys that their window can reach."""
    stop = start + q.shape[2]
    first_key = max(0, start + 1 - bands.window) if bands.window else 0
    positions = torch.arange(start, stop, device=q.device)[None]
    mask = dense_mask(positions, stop, bands.documents, bands.window, first_key)
    return _with_dense_mask(q, k[:, :, first_key:stop], v[:, :, first_key:stop], mask, scoring)

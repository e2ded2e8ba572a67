"""Context parallelism: the ranks divide each sequence, and gather one another's keys and values.

A sequence is cut into 2n chunks, and rank i takes chunks i and 2n − 1 − i. An early chunk sees few keys and a late
one many, so every rank has the same causal work.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from olmo_train.base.micro_batch import IGNORED, MicroBatch
from olmo_train.model.attention import attend
from olmo_train.model.masks import Bands, CustomMask, Mask, sparse_mask
from olmo_train.model.transformer import Transformer
from olmo_train.parallel.collectives import AllGather, mix_in

_KEEP_FLEX_OUTPUT = partial(create_selective_checkpoint_contexts, [torch.ops.higher_order.flex_attention])


class _Zigzag(NamedTuple):
    group: str
    size: int
    rank: int

    def own_part(self, whole: Tensor) -> Tensor:
        chunks = whole.chunk(2 * self.size, dim=1)
        return torch.cat([chunks[self.rank], chunks[-1 - self.rank]], dim=1)

    def gather(self, part: Tensor, dim: int) -> Tensor:
        """Return all positions, in their own order."""
        chunks = AllGather.apply(part, dim, self.size, self.group).chunk(2 * self.size, dim)
        return torch.cat([*chunks[::2], *chunks[::-2]], dim)


@dataclass
class _GatheringMask(CustomMask):
    zigzag: _Zigzag
    inner: Mask  # of this rank's queries over all keys
    is_recomputed: bool

    def _gather_and_attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        return attend(q, self.zigzag.gather(k, 2), self.zigzag.gather(v, 2), self.inner, dropout)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        if self.is_recomputed:
            return self._gather_and_attend(q, k, v, dropout)
        # Gathered again in the backward pass, or every layer would keep the whole sequence's keys.
        kept: dict[str, Any] = {"context_fn": _KEEP_FLEX_OUTPUT} if q.is_cuda else {}
        return checkpoint(self._gather_and_attend, q, k, v, dropout, use_reentrant=False, **kept)


class _OnWholeSequence(nn.Module):
    """A plug-in's MLP may mix positions, as a convolution does, so it is given all of them."""

    context: "ContextSplit"

    def forward(self, x: Tensor, **inputs: Any) -> Tensor:
        if not self.context.is_splitting:
            return super().forward(x, **inputs)
        return self.context.zigzag.own_part(super().forward(self.context.zigzag.gather(x, 1), **inputs))


class ContextSplit:
    """Only training steps are split. In evaluation, the ranks take different samples instead."""

    def __init__(self, model: Transformer, group: dist.ProcessGroup, recompute: bool) -> None:
        self.zigzag = _Zigzag(group.group_name, group.size(), group.rank())
        self.is_splitting, self._recompute, self._last_position = False, recompute, model.config.context - 1
        for block in model.each_block():
            if "mlp" in block.plugin_kinds and not getattr(block.mlp, "splits_by_context", False):
                mix_in(block.mlp, _OnWholeSequence, context=self)

    @contextmanager
    def splitting(self) -> Iterator[None]:
        self.is_splitting = True
        try:
            yield
        finally:
            self.is_splitting = False

    def own_part(self, batch: MicroBatch) -> MicroBatch:
        """Return this rank's positions, with the documents of all. Padding at the end is seen by no real token."""
        padding = (0, -batch.tokens.shape[1] % (2 * self.zigzag.size))
        tokens, targets = F.pad(batch.tokens, padding), F.pad(batch.targets, padding, value=IGNORED)
        places = torch.arange(tokens.shape[1], device=tokens.device).clamp(max=self._last_position)
        positions = places.expand_as(tokens) if batch.positions is None else F.pad(batch.positions, padding)
        documents = None if batch.documents is None else F.pad(batch.documents, padding, value=-1)
        counted = None if batch.counted is None else self.zigzag.own_part(F.pad(batch.counted, padding))
        tokens, targets, positions = map(self.zigzag.own_part, (tokens, targets, positions))
        return MicroBatch(tokens, targets, positions, documents, counted)

    def mask(self, tokens: Tensor, documents: Tensor | None, window: int | None) -> Any:
        (rows, length), size, rank = tokens.shape, self.zigzag.size, self.zigzag.rank
        chunk = length // 2
        early, late = rank * chunk, (2 * size - 1 - rank) * chunk
        inner: Mask = Bands(((early, early + chunk), (late, late + chunk)), documents, window)
        if tokens.is_cuda:
            places = torch.arange(length, device=tokens.device)
            places = places + torch.where(places < chunk, early, late - chunk)
            inner = sparse_mask(rows, places, length * size, documents, window)
        return _GatheringMask(self.zigzag, inner, self._recompute)

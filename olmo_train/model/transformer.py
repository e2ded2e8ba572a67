"""One decoder that is, by config, an OLMo, a Llama or a Qwen, dense, sparse or hybrid."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from olmo_train.base.errors import require
from olmo_train.base.params import ParamSpec
from olmo_train.base.pieces import piece_of
from olmo_train.base.registry import named_by
from olmo_train.config.model import ModelConfig
from olmo_train.model.attention import LayerCache
from olmo_train.model.init import initialise
from olmo_train.model.kernels.cpu import linear
from olmo_train.model.layers import Embedding, Head, Norm
from olmo_train.model.masks import Mask, dense_mask, make_mask
from olmo_train.model.moe import Routing
from olmo_train.model.plugins import build_part, initial_values
from olmo_train.model.rope import RopeTable
from olmo_train.model.specs import check_role_names, specs_of

# What an attention module is given, of these, is what its `forward` has parameters for.
ATTENTION_INPUTS = ("rope", "mask", "cache", "positions", "documents")


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        attention = config.part_name("attention", layer)
        self.norm_first = config.norms_first(layer)
        self.dropout, self.is_sparse = config.dropout, layer in config.sparse_layers
        self.attention = build_part("attention", config, layer)
        self.attention_norm = Norm(config, config.d_model, config.norm_affine)
        self.mlp = build_part("mlp", config, layer)
        self.mlp_norm = Norm(config, config.d_model, config.norm_affine)
        self.attention_inputs = tuple(named_by(self.attention.forward, dict.fromkeys(ATTENTION_INPUTS)))
        self.mlp_inputs = tuple(named_by(self.mlp.forward, {"documents": None}))
        self.plugin_kinds = tuple(kind for kind in ("attention", "mlp") if config.is_plugin(kind, layer))
        self.recompute = False  # activation checkpointing; a flag, so that it cannot rename parameters
        slides_unmasked = config.slides(layer) and "mask" not in self.attention_inputs
        require(not slides_unmasked, f"model.sliding_window needs the attention {attention!r} to take `mask`")

    def forward(
        self,
        x: Tensor,
        rope: Tensor,
        mask: Mask,
        cache: LayerCache | None = None,
        positions: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> Any:
        """x: (batch, seq, d_model). Return the same, and from a block with experts, their `Routing` beside it."""
        if self.recompute and self.training:
            return checkpoint(self.branches, x, rope, mask, cache, positions, documents, use_reentrant=False)
        return self.branches(x, rope, mask, cache, positions, documents)

    def branches(self, x: Tensor, *inputs: Any) -> Any:
        offered = dict(zip(ATTENTION_INPUTS, inputs, strict=True))
        wanted = {name: offered[name] for name in self.attention_inputs}
        x = self._add(x, self._branch("attention", self.attention_norm, x, wanted), self.attention_norm)
        if not self.is_sparse:
            return self._add(
                x, self._branch("mlp", self.mlp_norm, x, {n: offered[n] for n in self.mlp_inputs}), self.mlp_norm
            )
        out, routing = self.mlp(self.mlp_norm(x) if self.norm_first else x)
        return self._add(x, out, self.mlp_norm), routing

    def _branch(self, kind: str, norm: nn.Module, x: Tensor, inputs: dict[str, Any]) -> Tensor:
        branch_input = norm(x) if self.norm_first else x
        # Weights come in the compute dtype, but a plug-in's buffers, and what it computes from them, are fp32.
        mixes_dtypes = kind in self.plugin_kinds and x.dtype != torch.float32
        with torch.autocast(x.device.type, x.dtype) if mixes_dtypes else nullcontext():
            return getattr(self, kind)(branch_input, **inputs).to(x.dtype)

    def _add(self, x: Tensor, out: Tensor, norm: nn.Module) -> Tensor:
        out = out if self.norm_first else norm(out)
        return x + (F.dropout(out, self.dropout) if self.dropout and self.training else out)


class Transformer(nn.Module):
    """Built on a real device, it is ready to use. Built on `meta`, it needs `reset_parameters()` once it
    has storage."""

    def __init__(self, config: ModelConfig, seed: int = 0) -> None:
        super().__init__()
        self.config, self.seed = config, seed
        self.embedding = Embedding(config.n_logits, config.d_model)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layers))
        self.norm = Norm(config, config.d_model, config.norm_affine)
        # With tying there is no second parameter, so there is no tie that sharding could break.
        self.head = None if config.tie_embeddings else Head(config.d_model, config.n_logits)
        table = (config.context, int(config.head_dim), config.rope.theta)
        self.rope = RopeTable(*table, config.rope.scaling)
        # A window never sees far, so sliding layers keep the unscaled frequencies, as in OLMo-3.
        self.window_rope = RopeTable(*table, None) if config.sliding_window and config.rope.scaling else None
        check_role_names(self.modules())
        self.specs: dict[str, ParamSpec] = {}
        for prefix, layer, part in self._parts():
            self.specs |= specs_of(part, prefix, layer, config)
        if not self.embedding.weight.is_meta:
            self.reset_parameters()

    def _parts(self) -> Iterator[tuple[str, int | None, nn.Module]]:
        """Yield the name, the layer and the module of each child, with a block's own children in its place."""
        for name, child in self.named_children():
            if child is not self.blocks:
                yield name, None, child
                continue
            for layer, block in self.blocks.named_children():
                yield from ((f"blocks.{layer}.{kind}", int(layer), part) for kind, part in block.named_children())

    def reset_parameters(self) -> None:
        """Set every parameter and buffer of the whole model, sharded or not."""
        self._initialise(dict(self.named_parameters()) | dict(self.named_buffers()))

    def build_tables(self) -> None:
        """Set the buffers alone, for a model whose parameters will be loaded."""
        self._initialise(dict(self.named_buffers()))

    def _initialise(self, tensors: dict[str, Tensor]) -> None:
        for prefix, layer, part in self._parts():
            kind, values = prefix.rpartition(".")[2], dict.fromkeys(name for name, _ in part.named_parameters())
            if isinstance(part, RopeTable):
                part.build()
            elif layer is not None and self.config.is_plugin(kind, layer):
                values |= initial_values(kind, self.config, layer, self.seed)
            elif hasattr(part, "fixed_values"):
                values |= part.fixed_values()  # type: ignore[operator]
            for own_name, value in values.items():
                if (name := f"{prefix}.{own_name}") in tensors:
                    piece = piece_of(tensors[name])
                    if value is None:
                        initialise(piece, name, self.specs[name], self.config, self.seed)
                    else:
                        piece.local.copy_(value[piece.slices])

    def each_block(self) -> Iterable[Block]:
        """Those of another pipeline stage are left out."""
        return cast(Iterable[Block], self.blocks.children())

    def forward(
        self,
        tokens: Tensor,
        *,
        documents: Tensor | None = None,
        caches: Sequence[LayerCache] | None = None,
        positions: Tensor | None = None,
        head: Callable[[Tensor, Tensor], Any] = linear,
        mask_for: Callable[[Tensor, Tensor | None, int | None], Mask] | None = None,
        hidden: Tensor | None = None,
        layers: range | None = None,
        to_logits: bool = True,
        on_routing: Callable[[int, Tensor, Routing], Tensor] | None = None,
    ) -> Any:
        """tokens, documents, positions: (batch, seq). Return logits, (batch, seq, embedding_size).

        `documents` keeps attention within equal ids. `positions` count from 0 by default; `caches` need them.
        `head` replaces the last product, of the hidden state and the head's weight, and `mask_for` the making of a
        mask from the tokens, the documents and a window. A part of the model starts from `hidden`, runs `layers`,
        and without `to_logits` returns the hidden state. `on_routing` is given the number, the output and the
        routing of each block with experts, and returns that output.
        """
        config, x = self.config, hidden
        if x is None:
            dropout = config.dropout if config.embedding_dropout is None else config.embedding_dropout
            x = F.dropout(self.embedding(tokens), dropout, self.training)
        mask_for = mask_for or partial(make_mask, sparse=tokens.is_cuda and self.training)
        rope_and_mask: dict[bool, tuple[Tensor, Any]] = {}  # for the full layers, and for the sliding ones
        for layer in range(config.n_layers) if layers is None else layers:
            if (slides := config.slides(layer)) not in rope_and_mask:
                table = (self.window_rope or self.rope) if slides else self.rope
                window = config.sliding_window if slides else None
                if caches is not None and positions is not None:
                    mask: Mask = dense_mask(positions, caches[0].capacity, None, window)
                else:
                    mask = mask_for(tokens, documents, window)
                rope_and_mask[slides] = table(tokens.shape[1] if positions is None else positions), mask
            if caches is None:
                x = self.blocks[layer](x, *rope_and_mask[slides], None, positions, documents)
            else:
                # The layers, each with its cache, may be spread over devices.
                x, rope, mask, at = (t.to(caches[layer].device) for t in (x, *rope_and_mask[slides], positions))  # type: ignore[union-attr]
                x = self.blocks[layer](x, rope, mask, caches[layer], at)
            if layer in config.sparse_layers:
                x = on_routing(layer, *x) if on_routing else x[0]
        if not to_logits:
            return x
        weight = (self.head or self.embedding).weight
        x = self.norm(x if self.norm.weight is None else x.to(self.norm.weight.device)).to(weight.device)
        x = x if config.logit_scale == 1 else x * config.logit_scale
        return head(x, weight) if self.head is None else self.head(x, head)

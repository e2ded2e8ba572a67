"""Our tensors under transformers' names, and in its arrangement."""

import re

import torch
from torch import Tensor

from olmo_train.base.pieces import Piece
from olmo_train.checkpoint.state import Weights
from olmo_train.config.model import ModelConfig
from olmo_train.interop.hf.families import FAMILIES, family_of
from olmo_train.model.transformer import Transformer

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_OUTER_NAMES = {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
_BLOCK_NAMES = {
    **{f"attention.{ours}": f"self_attn.{ours[0]}_proj" for ours in ("q", "k", "v", "out")},
    **{f"attention.{norm}": f"self_attn.{norm}" for norm in ("q_norm", "k_norm")},
    **{f"mlp.{ours}": f"mlp.{ours}_proj" for ours in ("gate", "up", "down")},
}
_NORM_NAMES = {
    "pre": {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"},
    "post": {"attention_norm": "post_attention_layernorm", "mlp_norm": "post_feedforward_layernorm"},
}


def parameter_shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        parameters = Transformer(model).named_parameters()
        return {name: tuple(parameter.shape) for name, parameter in parameters}


def hf_name(model: ModelConfig, name: str) -> str:
    """Return their name for our tensor. For stacked experts, `{}` stands for an expert's number."""
    module, _, kind = name.rpartition(".")
    if module in _OUTER_NAMES:
        return f"{_OUTER_NAMES[module]}.{kind}"

    _, layer, inner = module.split(".", 2)
    if inner not in ("mlp.router", "mlp.experts"):
        their_names = _BLOCK_NAMES | _NORM_NAMES[model.norm_position]
        return f"model.layers.{layer}.{their_names[inner]}.{kind}"

    mixture, *matrices = FAMILIES[family_of(model)].experts
    prefix = f"model.layers.{layer}.{mixture}"
    if inner == "mlp.router":
        return f"{prefix}.gate.weight"
    matrix = matrices[("gate", "up", "down").index(kind)]
    return f"{prefix}.experts.{{}}.{matrix}.weight"


def hf_names(model: ModelConfig, name: str) -> list[str]:
    """Return the names of the tensors that, stacked by rows, are ours."""
    theirs = hf_name(model, name)
    if model.moe and "{}" in theirs:
        return [theirs.format(expert) for expert in range(model.moe.n_experts)]
    return [theirs]


def output_biases(model: ModelConfig) -> list[str]:
    """Return the names of the biases that Llama's `attention_bias` has and our `qkv_bias` lacks."""
    return [f"model.layers.{layer}.self_attn.o_proj.bias" for layer in range(model.n_layers)]


def their_tensors(
    weights: Weights,
    name: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """Return our tensor `name` as transformers stores it."""
    tensor = torch.empty(shape)
    weights.fill("model", {name: Piece.whole(tensor)})
    if weights.model.rope.layout == "interleaved" and re.search(r"attention\.[qk](_norm)?\.", name):
        # transformers pairs each element with the one half a head away.
        pairs = tensor.unflatten(0, (-1, weights.model.head_size // 2, 2))
        tensor = pairs.transpose(1, 2).reshape(shape)

    names = hf_names(weights.model, name)
    parts = zip(names, tensor.contiguous().chunk(len(names)), strict=True)
    return {theirs: part.to(dtype, copy=len(names) > 1) for theirs, part in parts}

"""A model's parameters as the optimizer will see them, counted without allocating any."""

from collections import Counter
from typing import NamedTuple

from olmo_train.base.errors import require
from olmo_train.base.params import ParamSpec
from olmo_train.config import RunConfig
from olmo_train.config.model import DELTANET, ModelConfig
from olmo_train.optim.groups import check_groups, check_muon_shape, group_of, uses_muon


class ParameterCounts(NamedTuple):
    trained: int
    moments: int  # AdamW keeps two numbers for a weight, and Muon one. A plug-in's optimizer counts as AdamW.
    frozen_layers: frozenset[int] = frozenset()


def require_masked_attention(model: ModelConfig, needed_by: str) -> None:
    """Refuses an attention plug-in that cannot be told where a document or a conversation ends."""
    if "attention" not in model.plugin_kinds:
        return
    import torch  # Only here, so that `check --offline` need not wait for it.

    from olmo_train.model.transformer import Transformer

    with torch.device("meta"):
        built = Transformer(model)
    for layer, block in enumerate(built.each_block()):
        require(
            {"mask", "documents"} & set(block.attention_inputs),
            f"{needed_by} needs the attention {model.part_name('attention', layer)!r} to take `mask` or `documents`",
        )


def count_parameters(config: RunConfig) -> ParameterCounts:
    """It also refuses groups that match nothing, and an attention plug-in that would ignore document masking."""
    model, trained = config.model, Counter[ParamSpec]()
    if config.data.document_masking:
        require_masked_attention(model, "data.document_masking")
    is_unusual = model.moe or model.qkv_bias or model.qk_norm_per_head or DELTANET in model.attention_pattern
    if model.plugin_kinds or config.optim.groups or (is_unusual and config.optim.name == "muon"):
        import torch  # Only here, so that `check --offline` need not wait for it.

        from olmo_train.model.transformer import Transformer

        with torch.device("meta"):
            built = Transformer(model)
        check_groups(config.optim, list(built.specs), [name for name, _ in built.named_buffers()])
        for name, parameter in built.named_parameters():
            if parameter.requires_grad and not group_of(config.optim, name).frozen:
                check_muon_shape(config.optim, name, built.specs[name], tuple(parameter.shape))
                trained[built.specs[name]] += parameter.numel()
    else:
        matrices = sum(model.layer_parameters()) - model.n_layers * model.block_gains
        trained.update(
            {ParamSpec("matrix", 0, 0): matrices, ParamSpec("other", None, 0): model.n_parameters - matrices}
        )
    moments = sum(count * (1 if uses_muon(config.optim, spec) else 2) for spec, count in trained.items())
    frozen = set(range(model.n_layers)) - {spec.layer for spec in trained} if config.optim.groups else set()
    return ParameterCounts(trained.total(), moments, frozenset(frozen))

"""The one way to build a model for training. A step that does not apply to the layout is skipped."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from olmo_train.base.pieces import local
from olmo_train.config.model import ModelConfig
from olmo_train.model.float8 import convert_to_float8
from olmo_train.model.transformer import Transformer
from olmo_train.parallel.context import ContextSplit
from olmo_train.parallel.data import free_whole_weights, shard_weights
from olmo_train.parallel.expert import split_experts
from olmo_train.parallel.mesh import Mesh
from olmo_train.parallel.pipeline import Pipeline
from olmo_train.parallel.tensor import split_tensors


@dataclass
class SplitModel:
    """This rank's part of a model, and what runs it."""

    model: Transformer
    mesh: Mesh
    trained_names: list[str]  # of the parameters that are not frozen, on all ranks
    context: ContextSplit | None
    pipeline: Pipeline | None
    frozen_buffers: frozenset[str]  # their names

    def infer(self, tokens: Tensor, **inputs: Any) -> Tensor:
        """Call the whole model without gradients. Tensor and pipeline ranks must pass the same inputs."""
        return (self.pipeline or self.model)(tokens, **inputs)

    def finish_gradients(self) -> None:
        """Correct what FSDP's reductions leave out."""
        if self.pipeline:
            self.pipeline.sum_tied_gradients()
        layout = self.mesh.layout
        if layout.has_experts and layout.tensor != layout.expert:  # Experts are averaged over that many more ranks.
            sparse = [block for block in self.model.each_block() if block.is_sparse]
            experts = [p for block in sparse for p in block.mlp.experts.parameters() if p.grad is not None]
            for parameter in experts:
                local(parameter.grad).mul_(layout.tensor / layout.expert)  # type: ignore[arg-type]

    def free_whole_weights(self) -> None:
        for root in self.pipeline.stages if self.pipeline else [self.model]:
            free_whole_weights(root)


def build_model(
    config: ModelConfig,
    seed: int,
    mesh: Mesh,
    *,
    dtype: torch.dtype = torch.float32,
    compiled: bool = False,
    recomputes: Callable[[int], bool] = lambda layer: False,
    reshard: bool = True,
    float8: bool = False,
    is_frozen: Callable[[str], bool] = lambda name: False,
) -> SplitModel:
    with torch.device("meta"):
        model = Transformer(config, seed)
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= not is_frozen(name)
    trained_names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    frozen_buffers = _frozen_buffers(model, is_frozen)
    if float8:
        convert_to_float8(model, mesh.world.device)
    for layer, block in enumerate(model.each_block()):
        block.recompute = recomputes(layer)
    # Context goes inside tensor parallelism, which first gathers this rank's part of the context.
    context = ContextSplit(model, mesh.context, all(b.recompute for b in model.each_block())) if mesh.context else None
    if mesh.tensor:
        split_tensors(model, mesh.tensor)
    pipeline = Pipeline(model, mesh, dtype) if mesh.pipeline else None
    for block in model.each_block():
        if block.is_sparse and mesh.expert_weights:
            split_experts(block, mesh.experts, compiled)
        if compiled:  # A plug-in's code may need more than one graph.
            block.compile(fullgraph=not block.plugin_kinds, dynamic=False)
    roots: list[nn.Module] = [*pipeline.stages] if pipeline else [model]
    for root in roots:
        shard_weights(root, mesh, dtype, reshard)
    nn.ModuleList([*roots, *filter(None, [model.rope, model.window_rope])]).to_empty(device=mesh.world.device)
    materialise(model)
    return SplitModel(model, mesh, trained_names, context, pipeline, frozen_buffers)


def _frozen_buffers(model: Transformer, is_frozen: Callable[[str], bool]) -> frozenset[str]:
    """Return the buffers that are frozen by their own names, or because all parameters of their module are."""

    def has_frozen_module(name: str) -> bool:
        path = name.rpartition(".")[0]
        parameters = [own for own, _ in model.get_submodule(path).named_parameters(path)]
        return all(map(is_frozen, parameters)) if parameters else has_frozen_module(path)

    return frozenset(name for name, _ in model.named_buffers() if is_frozen(name) or has_frozen_module(name))


def materialise(model: Transformer) -> None:
    """Initialise through the root module, and prove that it left nothing out."""
    tensors = {name: local(tensor) for name, tensor in chain(model.named_parameters(), model.named_buffers())}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    for tensor in tensors.values():
        tensor.fill_(math.nan)
    model.reset_parameters()
    if unset := [name for name, tensor in tensors.items() if tensor.isnan().any()]:
        raise RuntimeError(f"the root reset_parameters() left these tensors uninitialised: {', '.join(unset)}")

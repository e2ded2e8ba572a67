"""Runs a model's plug-in modules on a few random positions, to see what each output depends on.

A module that looks ahead trains without an error, to a loss that looks better than it is.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from olmo_train.base.errors import UserError, require
from olmo_train.base.registry import named_by, require_signature
from olmo_train.config.model import ModelConfig
from olmo_train.model.masks import Mask, make_mask
from olmo_train.model.plugins import build_on_host, repeatable
from olmo_train.model.rope import RopeTable

# How far rounding may move an output that does not depend on what was changed, as a share of its norm.
_ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 5e-3}


class Demands(NamedTuple):
    """What a run needs of its modules, beside causality."""

    documents_for: str | None = None  # what needs the documents kept apart, if anything does
    splits_context: bool = False


@dataclass
class _Sample:
    x: Tensor  # (1, seq, d_model)
    documents: Tensor | None = None
    mask: Mask = None


class _Probe(NamedTuple):
    """Two samples that are equal at the `watched` positions, whose outputs there must be equal too."""

    first: _Sample
    second: _Sample
    watched: slice
    complaint: str
    only_if: tuple[str, bool] | None = None  # an attribute of the module, and the value for which the probe applies


def try_modules(config: ModelConfig, demands: Demands, dtype: torch.dtype, device: torch.device) -> None:
    """Refuse a plug-in's module that cannot be called, or whose output depends on what it must not see."""
    short = min(config.context, 128 if config.d_model <= 512 else 16)
    try:
        _try_at_length(config, demands, short, dtype, device)
    except UserError:
        raise
    except Exception:
        if short == config.context:
            raise
        # A module may take only the length that it is trained on.
        _try_at_length(config, demands, config.context, dtype, device)


def _try_at_length(
    config: ModelConfig, demands: Demands, length: int, dtype: torch.dtype, device: torch.device
) -> None:
    probes = list(_probes(config, demands, length, dtype, device))
    table = RopeTable(length, config.head_size, config.rope.theta, config.rope.scaling)
    table.build()
    rope = table(length).to(device)

    for layer in range(config.n_layers):
        for kind in (kind for kind in config.plugin_kinds if config.is_plugin(kind, layer)):
            label = f"the {kind} {config.part_name(kind, layer)!r}"
            module = _ready_to_run(build_on_host(kind, config, layer, seed=0)[0], dtype, device)
            for probe in probes:
                if probe.only_if and bool(getattr(module, probe.only_if[0], False)) != probe.only_if[1]:
                    continue
                first = _run(module, kind, label, probe.first, rope)[:, probe.watched].float()
                second = _run(module, kind, label, probe.second, rope)[:, probe.watched].float()
                if (first - second).norm() > _ROUNDING[dtype] * first.norm():
                    raise UserError(f"{label}, in layer {layer}, {probe.complaint}")


def _probes(
    config: ModelConfig, demands: Demands, length: int, dtype: torch.dtype, device: torch.device
) -> Iterator[_Probe]:
    generator = torch.Generator().manual_seed(0)
    x, other = torch.randn(2, 1, length, config.d_model, generator=generator).to(device, dtype)
    positions = torch.arange(length, device=device)[None]

    def pair(changed: Tensor, documents: Tensor | None = None, mask: Mask = None) -> tuple[_Sample, _Sample]:
        return _Sample(x, documents, mask), _Sample(other.where(changed[..., None], x), documents, mask)

    # An odd cut falls inside a chunk of any even size.
    middle = min(length // 2 | 1, length - 1)
    for cut in sorted({1, middle, length - 1} - {0, length}):
        complaint = f"is not causal: its output before position {cut} depends on its input from there on"
        yield _Probe(*pair(positions >= cut), slice(cut), complaint)

    if demands.documents_for:
        documents = (positions >= middle).long()
        mask = make_mask(positions, documents, None, sparse=False)
        complaint = (
            f"lets a document see the one before it, which {demands.documents_for} must prevent. Let its forward "
            "take `documents` and keep them apart, or set `mixes_documents = True` on its class to allow this"
        )
        yield _Probe(
            *pair(positions < middle, documents, mask), slice(middle, None), complaint, ("mixes_documents", False)
        )

    if demands.splits_context:
        only_itself = make_mask(positions, None, window=1, sparse=False)
        complaint = "says that it `splits_by_context`, but mixes positions other than by `attend` with its `mask`"
        yield _Probe(
            *pair(positions < middle, None, only_itself), slice(middle, None), complaint, ("splits_by_context", True)
        )


@torch.no_grad()
def _ready_to_run(module: nn.Module, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """Return the module as training would run it, and as if it had learned: a gate that starts at 0 hides a leak."""
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        if parameter.requires_grad and parameter.std(correction=0) < 1e-3:
            parameter += torch.rand(parameter.shape, generator=generator) / (2 * parameter[0].numel() ** 0.5)
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    return module.to(device).train()


def _run(module: nn.Module, kind: str, label: str, sample: _Sample, rope: Tensor) -> Tensor:
    x = sample.x.clone().requires_grad_().clone()
    offered = {"documents": sample.documents}
    if kind == "attention":
        offered |= {"rope": rope, "mask": sample.mask, "cache": None, "positions": None}  # type: ignore[dict-item]
    inputs = named_by(module.forward, offered)
    require_signature(f"the forward of {label}", module.forward, x, **inputs)

    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with repeatable("trial", x.device), torch.autocast(x.device.type, x.dtype, enabled=x.dtype != torch.float32):
        out = module(x, **inputs)
    with torch.no_grad():
        for name, before in buffers.items():
            module.get_buffer(name).copy_(before)

    shape = tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__
    require(shape == x.shape, f"{label} must return a tensor of its input's shape, {tuple(x.shape)}, not {shape}")
    return out.detach()

"""The peers' models in a plain training loop, each given every advantage of ours that is not in the model itself."""

from collections.abc import Callable, Iterator
from itertools import cycle, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from olmo_train import RunConfig
from olmo_train.data.inputs import open_stream
from olmo_train.interop.hf.config import to_hf
from olmo_train.job import hardware
from olmo_train.model.kernels import cpu

EOS = 0
_PADDING = -100  # as a label, which both peers ignore
_PADDED_MULTIPLE = 64
_N_BATCHES = 64  # After these, a peer begins again.
Step = Callable[[], object]
Loss = Callable[[Tensor], Tensor]  # the mean over the targets of (batch, seq) tokens


class Peer(NamedTuple):
    library: str
    compiled: bool
    by_document: bool = False  # Each document is a pass of its own, so nothing is masked.
    grouped: bool = False  # transformers' experts, by `grouped_mm`
    fused_loss: bool = False  # OLMo-core's, by Liger's kernel

    def __str__(self) -> str:
        options = [field.replace("_", " ") for field in self._fields[2:] if getattr(self, field)]
        return ", ".join([self.library, "compiled" if self.compiled else "eager", *options])


def share_our_settings() -> None:
    """Give this process our allocator settings and, where we multiply fp32 by oneDNN, the same choice."""
    hardware.tune(deterministic=False)
    plain_linear = F.linear

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is None and cpu.uses_onednn(x, weight):
            return cpu.linear(x, weight)
        return plain_linear(x, weight, bias)

    F.linear = linear


def batches(config: RunConfig) -> Tensor:
    """Return our trainer's first batches, (steps, batch, seq). With documents, some take longer than others."""
    stream = open_stream(config)
    batch_size = config.train.global_batch_size
    samples = stream.samples(range(_N_BATCHES * batch_size))
    rows = np.array([sample.read(stream.read_options).tokens for sample in samples], np.int64)
    return torch.from_numpy(rows).unflatten(0, (_N_BATCHES, batch_size))


def positions(tokens: Tensor) -> Tensor:
    """Return each token's position in its document."""
    places = torch.arange(tokens.shape[1], device=tokens.device)
    return places - torch.where(tokens.roll(1, dims=1) == EOS, places, 0).cummax(dim=1).values


def _documents(tokens: Tensor, multiple: int) -> Iterator[Tensor]:
    """Yield each document that has a target, (1, length), padded to a multiple."""
    for row in tokens:
        ends = ((row == EOS).nonzero()[:, 0] + 1).tolist()
        for start, stop in pairwise([0, *ends, len(row)]):
            if stop - start > 1:
                yield F.pad(row[None, start:stop], (0, (start - stop) % multiple), value=_PADDING)


def _in_bf16(weights: list[nn.Parameter]) -> list[Tensor]:
    """Convert the weights, as FSDP's mixed precision does. Return the fp32 originals, for the optimizer."""
    originals = [weight.detach().requires_grad_() for weight in weights]
    for weight in weights:
        weight.data = weight.data.bfloat16()
    return originals


def plain_loop(config: RunConfig, model: nn.Module, loss_of: Loss, by_document: bool = False) -> Step:
    """Return a step of clipping and fused AdamW. Under bf16, the model computes on a bf16 copy of the weights."""
    weights = list(model.parameters())
    assert sum(weight.numel() for weight in weights) == config.model.n_parameters
    is_bf16 = config.train.precision == "bf16"
    updated = _in_bf16(weights) if is_bf16 else weights

    optim = config.optim
    optimizer = torch.optim.AdamW(updated, optim.lr, tuple(optim.betas), optim.eps, optim.weight_decay, fused=True)
    stream = cycle(batches(config).to(weights[0].device))

    # oneDNN builds its kernels anew for each length, which costs more than a little padding does.
    multiple = _PADDED_MULTIPLE if cpu.prepares_each_shape(weights[0]) else 1

    def step() -> None:
        tokens = next(stream)
        for part in _documents(tokens, multiple) if by_document else [tokens]:
            (loss_of(part) * (part != _PADDING).sum() / tokens.numel()).backward()

        if is_bf16:
            for original, weight in zip(updated, weights, strict=True):
                original.grad = weight.grad.float()
                weight.grad = None
        nn.utils.clip_grad_norm_(updated, optim.max_grad_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if is_bf16:
            with torch.no_grad():
                torch._foreach_copy_(weights, updated)

    return step


def _transformers(config: RunConfig, peer: Peer, device: torch.device) -> tuple[nn.Module, Loss]:
    from transformers import AutoConfig, AutoModelForCausalLM

    theirs = AutoConfig.for_model(**to_hf(config.model, None, "float32"), use_cache=False)
    options = {"attn_implementation": "sdpa"}
    if config.model.moe:
        theirs.output_router_logits = True  # for its balance loss
        options["experts_implementation"] = "grouped_mm" if peer.grouped else "eager"
    with device:
        model = AutoModelForCausalLM.from_config(theirs, **options)
    forward = torch.compile(model, dynamic=None if peer.by_document else False) if peer.compiled else model
    is_packed = config.data.document_masking and not peer.by_document

    def loss_of(tokens: Tensor) -> Tensor:
        packing = {"position_ids": positions(tokens)} if is_packed else {}  # It masks by these.
        return forward(tokens.clamp(min=0), labels=tokens, **packing).loss

    return model, loss_of


def olmo_core_model(config: RunConfig, fused_loss: bool = False) -> nn.Module:
    """Return OLMo-core's form of the model, on `meta`."""
    from olmo_core.nn.feed_forward import FeedForwardConfig
    from olmo_core.nn.lm_head import LMLossImplementation
    from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig

    ours = config.model
    common = {key: getattr(ours, key) for key in ("d_model", "vocab_size", "n_layers", "n_heads")}
    common |= {"qk_norm": True, "layer_norm_eps": ours.norm_eps}
    if moe := ours.moe:
        experts = {"num_experts": moe.n_experts, "top_k": moe.top_k, "expert_hidden_size": ours.expert_width}
        theirs = TransformerConfig.llama_like_moe(**common, **experts, dropless=True, reordered_norm=True)
    else:
        mlp = FeedForwardConfig(hidden_size=ours.ff_width, bias=False)
        block = TransformerBlockType.reordered_norm
        theirs = TransformerConfig.llama_like(**common, block_name=block, feed_forward=mlp)
    if fused_loss:
        theirs.lm_head.loss_implementation = LMLossImplementation.fused_linear
    return theirs.build(init_device="meta")


def _olmo_core(config: RunConfig, peer: Peer, device: torch.device) -> tuple[nn.Module, Loss]:
    model = olmo_core_model(config, peer.fused_loss)
    if peer.compiled:
        model.apply_compile()
    model.init_weights(max_seq_len=config.data.seq_len, device=device)

    def loss_of(tokens: Tensor) -> Tensor:
        labels = F.pad(tokens[:, 1:], (0, 1), value=_PADDING)
        return model(tokens.clamp(min=0), labels=labels, return_logits=False).loss

    return model, loss_of


def step_of(peer: Peer, config: RunConfig, device: torch.device) -> Step:
    share_our_settings()
    build = _transformers if peer.library == "transformers" else _olmo_core
    model, loss_of = build(config, peer, device)
    if config.train.objective["name"] == "distill":
        from benchmarks import distill  # It imports this module.

        loss_of = distill.peer_loss(model, config, peer.compiled, device)
    return plain_loop(config, model.train(), loss_of, peer.by_document)

"""Gated DeltaNet: linear attention with a state of fixed size, as in OLMo's and Qwen's hybrids."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from olmo_train.base.tensor_split import Heads, Style
from olmo_train.config.model import ModelConfig
from olmo_train.model.caches import Cache
from olmo_train.model.kernels.delta_rule import delta_rule_outputs, gated_delta_rule
from olmo_train.model.layers import Linear, PreciseLinear
from olmo_train.model.masks import Mask
from olmo_train.model.parts.deltanet_shape import DeltaNetShape
from olmo_train.model.sequence_split import SplitSequence


class StateCache(Cache):
    """Unlike keys, a state cannot be overwritten later, so padding must be kept out of it."""

    state: Tensor  # (batch, heads, key_dim, value_dim)
    recent: Tensor  # (batch, conv_size - 1, channels): the last inputs of the convolution
    lengths: Tensor  # (batch,): how many of the positions that come next are not padding

    def expect(self, positions: Tensor, last: Tensor | None) -> None:
        if last is None:
            self.lengths.fill_(positions.shape[1])
        else:
            self.lengths.copy_(last + 1)

        # A row that begins at position 0 begins anew.
        goes_on = (positions[:, :1, None] > 0).to(self.device)
        self.state.mul_(goes_on[..., None])
        self.recent.mul_(goes_on)


class _Projections(NamedTuple):
    """What the heads read. Each is (batch, seq, width)."""

    qkv: Tensor
    step: Tensor
    beta: Tensor


class _HeadWeights(NamedTuple):
    """The parameters that each head has beside its projections."""

    conv: Tensor  # (conv_size, the width of qkv)
    log_rate: Tensor  # (heads,)
    step_bias: Tensor


class GatedDeltaNet(nn.Module):
    roles: ClassVar = {"log_rate": "bias", "step_bias": "bias"}

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        shape = DeltaNetShape.of(config)
        self.shape = shape
        self.max_beta = 2.0 if config.deltanet.negative_eigenvalues else 1.0
        self.norm_eps = config.deltanet.norm_eps

        self.q = Linear(config.d_model, shape.key_width)
        self.k = Linear(config.d_model, shape.key_width)
        self.v = Linear(config.d_model, shape.value_width)
        self.gate = Linear(config.d_model, shape.value_width)
        # The decay is too sensitive for float8.
        self.step = PreciseLinear(config.d_model, shape.n_heads)
        self.beta = PreciseLinear(config.d_model, shape.n_heads)
        self.out = Linear(shape.value_width, config.d_model)

        self.q_conv = nn.Parameter(torch.empty(shape.key_width, config.deltanet.conv_size))
        self.k_conv = nn.Parameter(torch.empty(shape.key_width, config.deltanet.conv_size))
        self.v_conv = nn.Parameter(torch.empty(shape.value_width, config.deltanet.conv_size))
        self.log_rate = nn.Parameter(torch.empty(shape.n_heads))
        self.step_bias = nn.Parameter(torch.empty(shape.n_heads))
        self.gain = nn.Parameter(torch.empty(shape.value_dim))

    def forward(
        self, x: Tensor, mask: Mask = None, documents: Tensor | None = None, cache: StateCache | None = None
    ) -> Tensor:
        """x: (batch, seq, d_model); documents: (batch, seq). `mask` only says whether the sequence is split."""
        if isinstance(mask, SplitSequence):
            return self.out(self._mix_by_heads(x, mask, documents))

        qkv = torch.cat([self.q(x), self.k(x), self.v(x)], dim=-1)
        gate = self.gate(x)
        projections = _Projections(qkv, self.step(x), self.beta(x))
        # They are passed along, since under tensor parallelism the attributes are this rank's only during this call.
        conv = torch.cat([self.q_conv.T, self.k_conv.T, self.v_conv.T], dim=1)
        weights = _HeadWeights(conv, self.log_rate, self.step_bias)
        return self.out(_checkpointed(self._mix, projections, weights, gate, self.gain, documents, cache))

    def _mix(
        self,
        projections: _Projections,
        weights: _HeadWeights,
        gate: Tensor,
        gain: Tensor,
        documents: Tensor | None,
        cache: StateCache | None,
    ) -> Tensor:
        """Return the heads' gated output, (batch, seq, heads × value_dim)."""
        return self._gated(self._recall(projections, weights, documents, cache), gate, gain)

    def _mix_by_heads(self, x: Tensor, split: SplitSequence, documents: Tensor | None) -> Tensor:
        """Return the same for some positions of a sequence, by computing some heads at all of its positions.

        A key head travels together with the heads that share it.
        """
        n_key_heads = len(self.k_conv) // self.shape.key_dim
        layers = (self.q, self.k, self.v, self.step, self.beta)
        by_head = [layer(x).unflatten(-1, (n_key_heads, -1)) for layer in layers]
        arrived = split.to_heads(torch.cat(by_head, dim=-1))
        parts = arrived.split([projection.shape[-1] for projection in by_head], dim=-1)
        q, k, v, step, beta = (part.flatten(2) for part in parts)
        # A view would keep all that has arrived alive until the backward pass.
        projections = _Projections(torch.cat([q, k, v], dim=-1), step.clone(), beta.clone())

        def own(weight: Tensor) -> Tensor:
            return split.own_heads(weight.unflatten(0, (n_key_heads, -1))).flatten(0, 1)

        conv = torch.cat([own(self.q_conv).T, own(self.k_conv).T, own(self.v_conv).T], dim=1)
        weights = _HeadWeights(conv, own(self.log_rate), own(self.step_bias))
        recalled = _checkpointed(self._recall, projections, weights, documents, None).to(x.dtype)

        returned = split.to_positions(recalled.reshape(*arrived.shape[:3], -1), n_key_heads)
        heads = returned.flatten(2).unflatten(-1, (-1, self.shape.value_dim))
        return _checkpointed(self._gated, heads, self.gate(x), self.gain)

    def _recall(
        self, projections: _Projections, weights: _HeadWeights, documents: Tensor | None, cache: StateCache | None
    ) -> Tensor:
        """Return what each head reads from its state, (batch, seq, heads, value_dim)."""
        qkv = projections.qkv
        step = projections.step.float()
        beta = projections.beta.float()
        conv, log_rate, step_bias = (tensor.float() for tensor in weights)
        batch, seq, heads = step.shape
        past = len(conv) - 1
        if documents is None:
            documents = qkv.new_zeros(batch, seq, dtype=torch.long)

        log_decay = -log_rate.exp() * F.softplus(step + step_bias)
        beta = self.max_beta * beta.sigmoid()
        if cache is None:
            # Compiled for a CPU, `F.pad` would read bf16 a number at a time.
            qkv = torch.cat([qkv.new_zeros(batch, past, qkv.shape[2]), qkv], dim=1).float()
        else:
            qkv = torch.cat([cache.recent, qkv.float()], dim=1)
            # Padding neither decays the state nor writes to it.
            is_real = torch.arange(seq, device=qkv.device)[:, None] < cache.lengths[:, None, None]
            log_decay = log_decay * is_real
            beta = beta * is_real

        mixed = F.silu(_convolve_within_documents(qkv, conv, documents))
        restarts = F.pad(documents[:, 1:] != documents[:, :-1], (1, 0))
        q, k, v = self._to_heads(mixed, heads)
        if cache is None:
            return delta_rule_outputs(q, k, v, log_decay, beta, restarts, projections.qkv.dtype)

        out, state = gated_delta_rule(q, k, v, log_decay, beta, restarts, cache.state)
        cache.state.copy_(state)
        last_inputs = cache.lengths[:, None] + torch.arange(past, device=qkv.device)
        cache.recent.copy_(qkv.take_along_dim(last_inputs[..., None], dim=1))
        return out

    def _to_heads(self, qkv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return each head's scaled query, its key of length 1 and its value, as (batch, seq, heads, size)."""
        key_dim = self.shape.key_dim
        value_width = heads * self.shape.value_dim
        key_width = (qkv.shape[-1] - value_width) // 2
        q, k, v = qkv.split([key_width, key_width, value_width], dim=-1)

        q = _unit_length(q.unflatten(-1, (-1, key_dim))) * key_dim**-0.5
        k = _unit_length(k.unflatten(-1, (-1, key_dim)))
        group = heads // k.shape[2]
        if group > 1:
            q = q.repeat_interleave(group, dim=2)
            k = k.repeat_interleave(group, dim=2)
        return q, k, v.unflatten(-1, (heads, -1))

    def _gated(self, heads: Tensor, gate: Tensor, gain: Tensor) -> Tensor:
        """Normalise each of the heads, (batch, seq, heads, value_dim), join them, and apply the gate."""
        normalised = F.rms_norm(heads.float(), gain.shape, gain.float(), eps=self.norm_eps)
        return (normalised.flatten(2) * F.silu(gate.float())).to(gate.dtype)

    @property
    def tensor_split(self) -> dict[str, Style]:
        """All that belongs to a head is split. Only the gain, which the heads share, is not."""
        of_key_heads = ["q", "k", "q_conv", "k_conv"]
        of_heads = ["v", "gate", "step", "beta", "v_conv", "log_rate", "step_bias"]
        styles: dict[str, Style] = dict.fromkeys(of_key_heads, Heads(self.shape.key_dim))
        styles |= dict.fromkeys(of_heads, "colwise")
        return styles | {"out": "rowwise"}

    def fixed_values(self) -> dict[str, Tensor]:
        """Spread the heads over Mamba-2's ranges, from long memories to short: rates 1 to 16, steps 0.001 to 0.1."""
        n_heads = self.shape.n_heads
        places = [(head + 0.5) / n_heads for head in range(n_heads)]
        return {
            "log_rate": torch.tensor([math.log(1 + 15 * place) for place in places], device="cpu"),
            "step_bias": torch.tensor([math.log(math.expm1(0.001 * 100**place)) for place in places], device="cpu"),
        }

    def make_cache(self, batch_size: int, capacity: int) -> StateCache:
        shape = self.shape
        device = self.k.weight.device
        # From the parameters, of which a tensor rank has only its own heads'.
        n_heads = len(self.log_rate)
        qkv_width = len(self.q_conv) + len(self.k_conv) + len(self.v_conv)
        cache = StateCache()
        cache.keep(
            state=torch.zeros(batch_size, n_heads, shape.key_dim, shape.value_dim, device=device),
            recent=torch.zeros(batch_size, self.k_conv.shape[1] - 1, qkv_width, device=device),
            lengths=torch.zeros(batch_size, dtype=torch.long, device=device),
        )
        return cache


def _checkpointed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call a function again in the backward pass, since its fp32 intermediates are many times its inputs' size."""
    if torch.is_grad_enabled():
        return checkpoint(function, *arguments, use_reentrant=False)
    return function(*arguments)


def _convolve_within_documents(x: Tensor, kernel: Tensor, documents: Tensor) -> Tensor:
    """x: (batch, past + seq, channels); kernel: (past + 1, channels); documents: (batch, seq)."""
    seq = documents.shape[1]
    past = len(kernel) - 1
    seen = torch.cat([documents[:, :1].expand(-1, past), documents], dim=1)

    out = _scale_channels(x[:, past:], kernel[past])
    for tap in range(past):
        same_document = seen[:, tap : tap + seq] == documents
        out = out + _scale_channels(x[:, tap : tap + seq] * same_document[..., None], kernel[tap])
    return out


def _scale_channels(x: Tensor, scales: Tensor) -> Tensor:
    """Return x × scales, a few rows at a time. A CPU then sums the scales' gradient from its cache."""
    runs = x.unflatten(1, (-1, math.gcd(x.shape[1], 8)))
    return (runs * scales.expand_as(runs[:, :, :1])).flatten(1, 2)


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()

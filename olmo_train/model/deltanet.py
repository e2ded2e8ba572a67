"""Gated DeltaNet: linear attention with a state of fixed size, as in OLMo's hybrid models."""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from olmo_train.config.model import ModelConfig
from olmo_train.model.caches import Cache
from olmo_train.model.kernels.delta_rule import gated_delta_rule
from olmo_train.model.layers import Linear, PreciseLinear
from olmo_train.model.parts.deltanet_shape import DeltaNetShape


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


class GatedDeltaNet(nn.Module):
    roles: ClassVar = {"log_rate": "bias", "step_bias": "bias"}
    # All that belongs to a head is split. Only the gain, which the heads share, is not.
    tensor_split: ClassVar = dict.fromkeys(
        ["q", "k", "v", "gate", "step", "beta", "q_conv", "k_conv", "v_conv", "log_rate", "step_bias"], "colwise"
    ) | {"out": "rowwise"}

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.n_heads, self.key_dim, self.value_dim = DeltaNetShape.of(config)
        self.max_beta = 2.0 if config.deltanet.negative_eigenvalues else 1.0
        key_width = self.n_heads * self.key_dim
        value_width = self.n_heads * self.value_dim

        self.q = Linear(config.d_model, key_width)
        self.k = Linear(config.d_model, key_width)
        self.v = Linear(config.d_model, value_width)
        self.gate = Linear(config.d_model, value_width)
        # The decay is too sensitive for float8.
        self.step = PreciseLinear(config.d_model, self.n_heads)
        self.beta = PreciseLinear(config.d_model, self.n_heads)
        self.out = Linear(value_width, config.d_model)

        self.q_conv = nn.Parameter(torch.empty(key_width, config.deltanet.conv_size))
        self.k_conv = nn.Parameter(torch.empty(key_width, config.deltanet.conv_size))
        self.v_conv = nn.Parameter(torch.empty(value_width, config.deltanet.conv_size))
        self.log_rate = nn.Parameter(torch.empty(self.n_heads))
        self.step_bias = nn.Parameter(torch.empty(self.n_heads))
        self.gain = nn.Parameter(torch.empty(self.value_dim))

    def fixed_values(self) -> dict[str, Tensor]:
        """Spread the heads over Mamba-2's ranges, from long memories to short: rates 1 to 16, steps 0.001 to 0.1."""
        places = [(head + 0.5) / self.n_heads for head in range(self.n_heads)]
        return {
            "log_rate": torch.tensor([math.log(1 + 15 * place) for place in places], device="cpu"),
            "step_bias": torch.tensor([math.log(math.expm1(0.001 * 100**place)) for place in places], device="cpu"),
        }

    def make_cache(self, batch_size: int, capacity: int) -> StateCache:
        device = self.k.weight.device
        channels = self.n_heads * (2 * self.key_dim + self.value_dim)
        cache = StateCache()
        cache.keep(
            state=torch.zeros(batch_size, self.n_heads, self.key_dim, self.value_dim, device=device),
            recent=torch.zeros(batch_size, self.k_conv.shape[1] - 1, channels, device=device),
            lengths=torch.zeros(batch_size, dtype=torch.long, device=device),
        )
        return cache

    def forward(self, x: Tensor, documents: Tensor | None = None, cache: StateCache | None = None) -> Tensor:
        """x: (batch, seq, d_model); documents: (batch, seq)."""
        qkv = torch.cat([self.q(x), self.k(x), self.v(x)], dim=-1)
        projections = (qkv, self.gate(x), self.step(x), self.beta(x))
        # They are passed along, since under tensor parallelism the attributes are this rank's only during this call.
        weights = (torch.cat([self.q_conv, self.k_conv, self.v_conv]), self.log_rate, self.step_bias, self.gain)
        if documents is None:
            documents = x.new_zeros(x.shape[:2], dtype=torch.long)

        if torch.is_grad_enabled():  # Its fp32 intermediates are many times the size of its inputs.
            return self.out(checkpoint(self._mix, projections, weights, documents, cache, use_reentrant=False))
        return self.out(self._mix(projections, weights, documents, cache))

    def _mix(
        self, projections: tuple[Tensor, ...], weights: tuple[Tensor, ...], documents: Tensor, cache: StateCache | None
    ) -> Tensor:
        """Return the heads' gated output, (batch, seq, heads × value_dim). It is computed in fp32."""
        qkv, gate, step, beta = (tensor.float() for tensor in projections)
        conv, log_rate, step_bias, gain = (tensor.float() for tensor in weights)
        batch, seq, heads = step.shape
        past = conv.shape[1] - 1

        log_decay = -log_rate.exp() * F.softplus(step + step_bias)
        beta = self.max_beta * beta.sigmoid()
        if cache is None:
            qkv = F.pad(qkv, (0, 0, past, 0))
            state = qkv.new_zeros(batch, heads, self.key_dim, self.value_dim)
        else:
            qkv = torch.cat([cache.recent, qkv], dim=1)
            state = cache.state
            # Padding neither decays the state nor writes to it.
            is_real = torch.arange(seq, device=qkv.device)[:, None] < cache.lengths[:, None, None]
            log_decay = log_decay * is_real
            beta = beta * is_real

        mixed = F.silu(_convolve_within_documents(qkv, conv, documents))
        restarts = F.pad(documents[:, 1:] != documents[:, :-1], (1, 0))
        widths = [heads * self.key_dim, heads * self.key_dim, heads * self.value_dim]
        q, k, v = (part.unflatten(-1, (heads, -1)) for part in mixed.split(widths, dim=-1))
        q = _unit_length(q)
        k = _unit_length(k)
        out, state = gated_delta_rule(q * self.key_dim**-0.5, k, v, log_decay, beta, restarts, state)

        if cache is not None:
            cache.state.copy_(state)
            last_inputs = cache.lengths[:, None] + torch.arange(past, device=qkv.device)
            cache.recent.copy_(qkv.take_along_dim(last_inputs[..., None], dim=1))
        out = F.rms_norm(out, gain.shape, gain, eps=1e-5).flatten(2) * F.silu(gate)
        return out.to(projections[0].dtype)


def _convolve_within_documents(x: Tensor, kernel: Tensor, documents: Tensor) -> Tensor:
    """x: (batch, past + seq, channels); kernel: (channels, past + 1); documents: (batch, seq)."""
    seq = documents.shape[1]
    past = kernel.shape[1] - 1
    seen = torch.cat([documents[:, :1].expand(-1, past), documents], dim=1)

    out = x[:, past:] * kernel[:, past]
    for tap in range(past):
        same_document = seen[:, tap : tap + seq] == documents
        out = out + x[:, tap : tap + seq] * kernel[:, tap] * same_document[..., None]
    return out


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()

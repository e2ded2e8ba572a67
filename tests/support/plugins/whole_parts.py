"""Blocks and objectives that use all of their contracts, and some that break them."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from olmo_train import BlockOutput, Objective, register
from olmo_train.base.tensor_split import Heads
from olmo_train.model.attention import Attention, attend
from olmo_train.model.caches import KeyValueCache
from olmo_train.model.readout import Readout
from olmo_train.model.rope import rotate


class PlainAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        d, kv, self.head_dim = config.d_model, config.kv_heads * config.head_dim, config.head_dim
        self.q, self.k, self.v, self.out = (nn.Linear(d, width, bias=False) for width in (d, kv, kv, d))

    def forward(self, x, inputs):
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.q, self.k, self.v))
        q, k, v = (t.transpose(1, 2) for t in (rotate(q, inputs.rope), rotate(k, inputs.rope), v))
        if inputs.cache is not None:
            k, v = inputs.cache.update(inputs.positions, k, v)
        return self.out(attend(q, k, v, inputs.mask).transpose(1, 2).flatten(2))


@register("block", "plain")
class Plain(nn.Module):
    """The standard block without QK-norm."""

    splits_by_context = True

    def __init__(self, config, layer):
        super().__init__()
        d, width, self.layer = config.d_model, config.ff_width, layer
        self.attention, self.attention_norm = PlainAttention(config), nn.RMSNorm(d, 1e-6)
        sizes = {"gate": (d, width), "up": (d, width), "down": (width, d)}
        self.mlp = nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
        self.mlp_norm = nn.RMSNorm(d, 1e-6)

    def forward(self, x, inputs):
        x = x + self.attention_norm(self.attention(x, inputs))
        return x + self.mlp_norm(self.mlp.down(F.silu(self.mlp.gate(x)) * self.mlp.up(x)))


@register("block", "carrier")
class Carrier(Plain):
    """Carries floats past the next layer, integers, and what nobody reads. Its layers have different losses."""

    def forward(self, x, inputs):
        out = super().forward(x, inputs)
        losses = {"size": 0.01 * out.square().mean(-1)}
        if self.layer == 0:
            carry = {"first": out.unflatten(-1, (2, -1)).tanh().float(), "hash": inputs.tokens + 2**40}
            return BlockOutput(out, carry, losses)
        if self.layer == 1:
            return BlockOutput(out, carry={"unread": 2 * out})
        first, sign = inputs.carry["first"].flatten(2), inputs.carry["hash"][..., None] % 2 - 0.5
        return BlockOutput(out + sign * first, losses=losses | {"drift": 0.1 * (out - first).abs().mean(-1)})


@register("block", "cached_carrier")
class CachedCarrier(Carrier):
    def make_cache(self, batch_size, capacity):
        keys, size = self.attention.k.weight, self.attention.head_dim
        return KeyValueCache((batch_size, len(keys) // size, capacity, size), like=keys)


def block(name, make_output, **attributes):
    def forward(self, x, inputs):
        return make_output(self, Plain.forward(self, x, inputs), inputs)

    register("block", name)(type(name, (Plain,), {"forward": forward} | attributes))


def next_token(inputs):
    return inputs.tokens.roll(-1, dims=1)


def peek_later(self, x, inputs):
    return BlockOutput(x + inputs.carry.get("next", 0), carry={"next": x.roll(-1, dims=1)})


block("peeks_at_tokens", lambda self, x, inputs: x + next_token(inputs)[..., None] % 2)
block("peeks_by_carry", peek_later)
block("predicts", lambda self, x, inputs: BlockOutput(x, losses={"ahead": (x[..., 0] - next_token(inputs) % 2) ** 2}))
block("unsplit", lambda self, x, inputs: x, splits_by_context=False)
block("scalar_loss", lambda self, x, inputs: BlockOutput(x, losses={"size": x.mean()}))
block("takes_a_name", lambda self, x, inputs: BlockOutput(x, losses={"ZLoss": x.mean(-1)}))
block("heads_first", lambda self, x, inputs: BlockOutput(x, carry={"v": x.mT}))
block("says_a_split", lambda self, x, inputs: x, tensor_split={"mlp": "colwise"})


@register("mlp", "split_relu")
class SplitRelu(nn.Module):
    splits_by_context = True
    tensor_split: ClassVar = {"up": "colwise", "down": "rowwise"}

    def __init__(self, config, layer):
        super().__init__()
        self.up, self.down = nn.Linear(config.d_model, config.ff_width), nn.Linear(config.ff_width, config.d_model)
        nn.init.normal_(self.down.bias, std=0.1)
        self.group = self.context = 1  # Splitting a module must leave such attributes alone.

    def forward(self, x):
        return self.down(F.linear(x, self.up.weight, self.up.bias).relu() * self.group * self.context)


@register("mlp", "whole_relu")
class WholeRelu(SplitRelu):
    tensor_split = None


@register("mlp", "softmax_across_ranks")
class SoftmaxAcrossRanks(SplitRelu):
    def forward(self, x):
        return self.down(self.up(x).softmax(-1))


@register("mlp", "three_heads")
class ThreeHeads(SplitRelu):
    tensor_split: ClassVar = {"up": Heads(15), "down": "rowwise"}


@register("attention", "aggregated_nope")
class Aggregated(Attention):
    pass


@register("objective", "by_sequence")
class BySequence(Objective):
    """As a preference loss, it is not a sum over tokens. It also uses other targets, the hidden state and a teacher."""

    def __init__(self, beta: float = 1.0):
        self.beta = beta
        generator = torch.Generator().manual_seed(0)
        self.table, self.head = torch.randn(257, 8, generator=generator), torch.randn(300, 8, generator=generator)

    def count(self, batch):
        return torch.ones(len(batch.tokens))

    def loss(self, readout, batch):
        n_targets = (batch.targets >= 0).sum(1, keepdim=True)  # 0 in a row of padding
        mean = readout.logprobs(batch.targets).sum(1, keepdim=True) / n_targets
        teacher = Readout(self.table[batch.tokens], self.head, vocab_size=257)
        per_token = readout.kl(teacher, temperature=2.0) - 0.1 * readout.logprobs(batch.tokens.roll(2, dims=1))
        per_token = per_token + 0.1 * readout.hidden.float().square().mean(-1)
        return (per_token + F.softplus(-self.beta * mean).sqrt()) / batch.tokens.shape[1]


@register("objective", "plain_next_token")
class PlainNextToken(Objective):
    def loss(self, readout, batch):
        return readout.cross_entropy(batch.targets)


@register("objective", "summed")
class Summed(Objective):
    def loss(self, readout, batch):
        return -readout.logprobs(batch.targets).sum()


@register("objective", "learned")
class Learned(PlainNextToken):
    def __init__(self):
        self.probe = nn.Linear(4, 4)


@register("objective", "unfinished")
class Unfinished(Objective):
    pass

"""Attention with capped scores, RoPE on half of each head, and wide values. Choose `model.attention: capped`."""

from torch import Tensor, nn

from olmo_train import ModelConfig, register
from olmo_train.base.tensor_split import Heads
from olmo_train.model.attention import attend
from olmo_train.model.caches import KeyValueCache
from olmo_train.model.rope import rotate


@register("attention", "capped")
class Capped(nn.Module):
    splits_by_context = True

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.n_heads = config.n_heads
        self.size = config.head_dim
        width = self.n_heads * self.size
        self.q = nn.Linear(config.d_model, width, bias=False)
        self.k = nn.Linear(config.d_model, width, bias=False)
        self.v = nn.Linear(config.d_model, 2 * width, bias=False)
        self.out = nn.Linear(2 * width, config.d_model, bias=False)
        self.tensor_split = {"q": Heads(self.size), "k": Heads(self.size), "v": Heads(2 * self.size), "out": "rowwise"}

    def forward(self, x: Tensor, rope: Tensor, mask, cache=None, positions=None) -> Tensor:
        # A tensor rank has only some of the heads, so their number is left to -1.
        q = rotate(self.q(x).unflatten(-1, (-1, self.size)), rope, size=self.size // 2).transpose(1, 2)
        k = rotate(self.k(x).unflatten(-1, (-1, self.size)), rope, size=self.size // 2).transpose(1, 2)
        v = self.v(x).unflatten(-1, (-1, 2 * self.size)).transpose(1, 2)
        if cache is not None:
            k, v = cache.update(positions, k, v)
        return self.out(attend(q, k, v, mask, soft_cap=30.0).transpose(1, 2).flatten(2))

    def make_cache(self, batch_size: int, capacity: int) -> KeyValueCache:
        shape = (batch_size, self.n_heads, capacity, self.size)
        return KeyValueCache(shape, like=self.k.weight, value_size=2 * self.size)

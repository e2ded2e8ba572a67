"""The sizes of Gated DeltaNet, which its part, its module and its kernel all need."""

from typing import NamedTuple

from olmo_train.config.model import ModelConfig

CHUNK = 64  # The delta rule is computed for this many positions at a time.


class DeltaNetShape(NamedTuple):
    n_heads: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, model: ModelConfig) -> "DeltaNetShape":
        n_heads = model.deltanet.n_heads or model.n_heads
        key_dim = model.deltanet.key_dim or max(1, 3 * model.d_model // (4 * n_heads))
        return cls(n_heads, key_dim, model.deltanet.value_dim or 2 * key_dim)

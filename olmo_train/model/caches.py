"""What a layer remembers between the steps of generation. It is allocated once, and written in place."""

import torch
from torch import Tensor, nn


class Cache(nn.Module):
    """A module's `make_cache(batch_size, capacity)` returns one, and its `forward` then gets it as `cache`."""

    def keep(self, **tensors: Tensor) -> None:
        """Make each tensor an attribute."""
        for name, tensor in tensors.items():
            if tensor.is_meta:
                raise ValueError("the model is still on `meta`: give it storage and weights before making its cache")
            self.register_buffer(name, tensor, persistent=False)

    def expect(self, positions: Tensor, last: Tensor | None) -> None:
        """Get ready for a pass over `positions` (batch, seq). A row is padding after its column `last`, if given."""

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device


class KeyValueCache(Cache):
    """Padding needs no care here: a row overwrites it before it can attend to it."""

    keys: Tensor  # (batch, kv_heads, capacity, key size)
    values: Tensor

    def __init__(self, shape: tuple[int, int, int, int], like: Tensor, value_size: int | None = None) -> None:
        """`shape` is that of the keys, and `like` gives the dtype and the device."""
        super().__init__()
        self.keep(keys=like.new_zeros(shape), values=like.new_zeros(*shape[:3], value_size or shape[3]))

    def update(self, positions: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store k and v, (batch, kv_heads, seq, size), at `positions`, (batch, seq). Return all that is stored."""
        rows = torch.arange(len(positions), device=positions.device)[:, None]
        self.keys[rows, :, positions] = k.transpose(1, 2).to(self.keys.dtype)
        self.values[rows, :, positions] = v.transpose(1, 2).to(self.values.dtype)
        return self.keys, self.values

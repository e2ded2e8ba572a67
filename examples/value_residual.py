"""Value residuals: each layer mixes the first one's values into its own. Choose `model.block: value_residual`."""

import torch
from torch import Tensor, nn

from olmo_train import BlockOutput, ModelConfig, register
from olmo_train.model.attention import attend
from olmo_train.model.rope import rotate


@register("block", "value_residual")
class ValueResidual(nn.Module):
    splits_by_context = True  # It mixes positions only by `attend`.

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        d = config.d_model
        self.is_first = layer == 0
        self.head_dim = config.head_dim
        self.norm = nn.RMSNorm(d)
        self.qkv = nn.Linear(d, 3 * config.n_heads * config.head_dim, bias=False)
        self.out = nn.Linear(config.n_heads * config.head_dim, d, bias=False)
        self.share = None if self.is_first else nn.Parameter(torch.tensor(0.5))
        self.mlp = nn.Sequential(nn.RMSNorm(d), nn.Linear(d, 4 * d), nn.GELU(), nn.Linear(4 * d, d))

    def forward(self, x: Tensor, inputs) -> BlockOutput:
        # Each is (batch, seq, heads, head_dim).
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, self.head_dim)).unbind(2)
        if self.is_first:
            carry = {"first_v": v}
        else:
            carry = {}
            v = v + self.share * (inputs.carry["first_v"] - v)

        q = rotate(q, inputs.rope)
        k = rotate(k, inputs.rope)
        heads = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), inputs.mask)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        x = x + self.mlp(x)
        return BlockOutput(x, carry=carry)

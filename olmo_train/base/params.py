"""What a parameter is. Its module says so, and initialisation and the optimizer go by it."""

from typing import Literal, NamedTuple

# `output` is the matrix that ends a branch, or with no layer, the head. `other` is, say, a convolution's kernel.
Role = Literal["embedding", "matrix", "output", "expert", "expert_output", "router", "gain", "bias", "other"]
# With more than two dimensions, such a parameter is a stack of matrices: (experts, out, in).
EXPERT_ROLES = ("expert", "expert_output")


class ParamSpec(NamedTuple):
    role: Role
    layer: int | None  # None outside the blocks
    fan_in: int
    matrices: int = 1  # how many are stacked by rows, as the built-in experts' are
    growth: float = 1.0  # Under muP, how many times more inputs it sums over than at the base width.

"""What a block is given, and what it returns."""

from typing import Any, NamedTuple

from torch import Tensor

# An attention or an MLP is given those of these inputs that its `forward` has parameters for.
BRANCH_INPUTS = {"attention": ("rope", "mask", "cache", "positions", "documents"), "mlp": ("documents",)}


class BlockInputs(NamedTuple):
    """All that a block sees beside the residual stream."""

    rope: Tensor  # for `rotate`: (batch or 1, seq, 2, head_dim / 2)
    mask: Any  # for `attend`; None is plain causal attention
    positions: Tensor | None  # (batch, seq); None when they count from 0
    documents: Tensor | None  # (batch, seq) ids; None when attention may cross documents
    tokens: Tensor  # (batch, seq)
    carry: dict[str, Tensor]  # what earlier blocks have put in their outputs' `carry`
    cache: Any = None  # in generation, what the module's `make_cache` made


class Routing(NamedTuple):
    """Where a mixture of experts sent its tokens."""

    logits: Tensor  # (batch, seq, n_experts), in fp32
    chosen: Tensor  # (batch, seq, top_k)


class BlockOutput(NamedTuple):
    """What a block returns, if it has more to return than the residual stream."""

    x: Tensor  # (batch, seq, d_model)
    carry: dict[str, Tensor] = {}  # noqa: RUF012  Each is (batch, seq, ...), and reaches every later block.
    losses: dict[str, Tensor] = {}  # noqa: RUF012  Each is (batch, seq), averaged over the global batch and added.
    routing: Routing | None = None


def as_block_output(returned: Tensor | BlockOutput) -> BlockOutput:
    return returned if isinstance(returned, BlockOutput) else BlockOutput(returned)

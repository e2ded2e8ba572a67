"""The memory and the traffic of a step, from the config alone. `check` prints them, and `auto` relies on them."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from olmo_train.config import RunConfig
from olmo_train.config.model import ModelConfig, chunk_tokens
from olmo_train.config.part import Activations, Computing, Cost
from olmo_train.parallel.layout import Layout
from olmo_train.plan.parameters import ParameterCounts

if TYPE_CHECKING:
    import torch


RECOMPUTED_SHARES = (False, 0.25, 0.5, 0.75, True)  # what `auto` and the planner try


@dataclass(frozen=True)
class Setup:
    """How a run computes on one machine, with every `auto` settled."""

    device_type: str
    bf16: bool
    compiled: bool
    recompute: float  # the share of the blocks
    reshard: bool
    layout: Layout
    counts: ParameterCounts
    micro_batch_size: int = 1
    micro_batch_count: int = 1  # in a step at the full batch size

    @property
    def shards(self) -> int:
        return self.layout.shards

    @property
    def dtype(self) -> "torch.dtype":
        import torch  # `check --offline` answers without it.

        return torch.bfloat16 if self.bf16 else torch.float32

    def recomputes(self, layer: int) -> bool:
        """They are evenly spaced, so that every pipeline stage has its share."""
        return math.ceil((layer + 1) * self.recompute) > math.ceil(layer * self.recompute)

    def __str__(self) -> str:
        return (
            f"{self.layout}, {'bf16' if self.bf16 else 'fp32'}, {'not ' * (not self.compiled)}compiled, "
            f"micro-batches of at most {self.micro_batch_size}{describe_recomputing(self.recompute)}"
        )


def describe_recomputing(share: float) -> str:
    return f", recomputing {f'{share:.0%} of the ' * (share < 1)}blocks" if share else ""


class Holding(NamedTuple):
    """What one pipeline rank has of a model. Sizes are in parameters, after tensor parallelism."""

    chunks: list[int]  # the layers of each of its stages
    is_first: bool
    is_last: bool
    block: int  # the largest, without its experts
    head: int  # the size of the embedding, too
    blocks: int  # all of them, without their experts
    sparse_layers: int
    experts: int  # of one such layer, after expert parallelism

    @property
    def ends(self) -> int:
        return self.head * (self.is_first + self.is_last)

    @property
    def all_experts(self) -> int:
        return self.sparse_layers * self.experts


def holding(model: ModelConfig, layout: Layout, pipeline_rank: int) -> Holding:
    stages = layout.stage_layers(model)[pipeline_rank :: layout.pipeline]
    costs = model.layer_costs()
    own_costs = [costs[layer] for layers in stages for layer in layers]

    def on_a_tensor_rank(cost: Cost) -> int:
        return cost.replicated + (cost.parameters - cost.routed - cost.replicated) // layout.tensor

    return Holding(
        chunks=[len(layers) for layers in stages],
        is_first=pipeline_rank == 0,
        is_last=pipeline_rank == layout.pipeline - 1,
        block=max(map(on_a_tensor_rank, set(costs))),
        head=model.n_logits * model.d_model // layout.tensor,
        blocks=on_a_tensor_rank(Cost.total(own_costs)),
        sparse_layers=sum(1 for cost in own_costs if cost.routed),
        experts=max(cost.routed for cost in costs) // layout.expert,
    )


def _held_ends(model: ModelConfig, held: Holding) -> int:
    """One stage with both ends has a tied embedding once."""
    return held.ends - held.head * (model.tie_embeddings and held.is_first and held.is_last)


def _token_bytes(config: RunConfig, setup: Setup) -> Activations:
    """Return the activations of a block that has the model's largest part of each kind."""
    computing = Computing(
        setup.layout.degrees,
        value_bytes=2 if setup.bf16 else 4,
        compiled=setup.compiled,
        on_cpu=setup.device_type == "cpu",
        seq_len=config.data.seq_len,
    )
    by_kind: dict[str, list[Activations]] = defaultdict(list)
    for part, layer in config.model.parts_in_use().items():
        by_kind[part.kind].append(part.activations(config.model, layer, computing))

    kept = sum(max(one.kept for one in of_kind) for of_kind in by_kind.values())
    [block] = by_kind.pop("block")
    # The branches' backward passes come one after the other.
    branches = [one for of_kind in by_kind.values() for one in of_kind]
    passing = block.passing + max((branch.passing for branch in branches), default=0)
    remade = max(one.remade for one in [block, *branches]) if setup.recompute < 1 else 0
    return Activations(kept, passing, remade)


def _layers_in_flight(setup: Setup, held: Holding, pipeline_rank: int) -> int:
    """Return for how many (layer, micro-batch) pairs a rank keeps activations at once."""
    layout, count = setup.layout, setup.micro_batch_count
    later_ranks = layout.pipeline - 1 - pipeline_rank
    if layout.interleave == 1:
        return held.chunks[0] * (count if count < layout.pipeline else 1 + later_ranks)
    per_round = count // max(1, count // layout.pipeline)
    passes = min(count * layout.interleave, (layout.interleave - 1) * per_round + 2 * later_ranks + 1)
    return sum(held.chunks[number // per_round % layout.interleave] for number in range(passes))


def memory_estimate(config: RunConfig, setup: Setup, pipeline_rank: int | None = None) -> dict[str, int]:
    """Return the bytes of tensors at the peak of a step, by what holds them. By default, on the fullest rank."""
    model, layout = config.model, setup.layout
    if pipeline_rank is None:
        # Activations fall from stage to stage, so only a stage with more layers than the one before can be fuller.
        layers = [sum(map(len, layout.stage_layers(model)[rank :: layout.pipeline])) for rank in range(layout.pipeline)]
        ranks = {0, layout.pipeline - 1, *(r for r in range(1, layout.pipeline) if layers[r] > layers[r - 1])}
        return max((memory_estimate(config, setup, rank) for rank in ranks), key=lambda parts: sum(parts.values()))
    held, size, eager = holding(model, layout, pipeline_rank), 2 if setup.bf16 else 4, not setup.compiled
    ends, block, head = _held_ends(model, held), held.block + held.experts, held.head * held.is_last
    blocks, sharded_blocks = held.blocks + held.all_experts, held.blocks / setup.shards
    sharded_blocks += held.all_experts / layout.expert_shards
    tokens = setup.micro_batch_size * -(-config.data.seq_len // layout.context)
    d, gathered_d = model.d_model // layout.tensor, model.d_model * (layout.tensor > 1)
    kept, passing, remade = _token_bytes(config, setup)
    reduces_early = setup.reshard and setup.micro_batch_count > 1
    in_flight = _layers_in_flight(setup, held, pipeline_rank)
    recomputed = min((math.floor(n * setup.recompute) / n for n in held.chunks if n), default=0)  # at the least
    stored = tokens * (int(in_flight * (size * d * recomputed + kept * (1 - recomputed))) + 4 * size * d)
    if layout.pipeline > 1:  # torch makes a buffer for all that a stage will receive in a step.
        stored += setup.micro_batch_count * (2 * layout.interleave - held.is_first - held.is_last) * tokens * size * d
    elif setup.reshard and not reduces_early:  # Each block's gradient then takes the place of its activations.
        stored = max(0, stored - int(4 * sharded_blocks))

    # The peak is in the loss, in a block's backward pass, or in the last reduction. FSDP holds the latest gather's
    # output and the latest reduction's input until the next one.
    gathers, vocabulary = setup.shards > 1, -(-model.n_logits // layout.tensor)
    logits = min(tokens, chunk_tokens(model.n_logits, setup.device_type)) * vocabulary * held.is_last
    in_loss = logits * (size + setup.bf16 * (4 if eager else 2)) + head * (4 + 2 * setup.bf16)
    in_loss += setup.reshard * (size * block + head * (size * gathers + 4 * reduces_early))
    in_loss += 3 * tokens * size * gathered_d * held.is_last
    # After the MLP's gating come all the keys of a split context.
    all_keys = 6 * size * layout.context * model.kv_width_on(layout.tensor) * (layout.context > 1)
    in_backward = tokens * (kept * (setup.recompute == 1) + passing + max(remade, all_keys))
    in_backward += block * (size * (3 + gathers) + 4 if setup.reshard else size) + size * head * model.tie_embeddings
    last_reduction = ends * (size + 4)

    share = (sharded_blocks + ends / setup.shards) / model.n_parameters
    numbers = model.n_parameters + setup.counts.moments + setup.counts.trained * setup.reshard
    return {
        "weights, gradients and moments": int(4 * numbers * share),
        "gathered weights": size * ends + (0 if setup.reshard else size * blocks + 4 * (blocks + ends)),
        "activations and loss": max(stored + max(in_loss, in_backward), last_reduction),
    }


def traffic_by_kind(
    config: RunConfig, setup: Setup, node_size: int, pipeline_rank: int = 0
) -> dict[str, dict[str, int]]:
    """Return the bytes that a step sends for each kind of parallelism: from one device within its node, and out of
    one node. Collectives count as rings."""
    model, layout, count, size = config.model, setup.layout, setup.micro_batch_count, 2 if setup.bf16 else 4
    held = holding(model, layout, pipeline_rank)
    layers, tokens = sum(held.chunks), setup.micro_batch_size * -(-config.data.seq_len // layout.context)
    dense = held.blocks + _held_ends(model, held)

    def fsdp_bytes(parameters: int, gathered_twice: int) -> int:
        """With resharding, all blocks but the last are gathered again for the backward pass."""
        return count * ((size + 4) * parameters + size * gathered_twice) if setup.reshard else (size + 4) * parameters

    # A branch gathers and scatters once in each direction, and gathers its input again unless it keeps it.
    branches = 2 * layers - (held.sparse_layers if model.moe and not model.moe.shared_d_ff else 0)
    exchanges = 4 + 2 * setup.recompute + setup.compiled * (1 - setup.recompute)
    routed = model.moe.top_k * held.sparse_layers * (4 + 2 * setup.recompute) if model.moe else 0
    hidden = count * tokens * model.d_model * size
    # What is sent, and the group: how many ranks it has, and how far apart they are.
    groups = {
        "tensor": (hidden * (exchanges * branches + 2 * (held.is_first + held.is_last)), layout.tensor, 1),
        "context": (
            6 * count * layers * tokens * layout.context * model.kv_width_on(layout.tensor) * size,
            layout.context,
            layout.tensor,
        ),
        "shard": (fsdp_bytes(dense, held.blocks - held.block), layout.shards, layout.tensor),
        "replicate": (2 * 4 * dense // layout.shards, layout.replicas, layout.tensor * layout.shards),
    }
    if model.moe:
        shards, experts = layout.expert_shards, held.all_experts
        groups["expert shard"] = fsdp_bytes(experts, max(0, experts - held.experts)), shards, layout.expert
        groups["expert replicate"] = 2 * 4 * experts // shards, layout.expert_replicas, layout.expert * shards
    traffic = {}
    for kind, (whole, ranks, stride) in groups.items():
        # The experts' shards include the tensor ranks, which are neighbours.
        on_node = min(ranks, max(layout.tensor if kind == "expert shard" else 1, node_size // stride), node_size)
        sent = int(whole) * (ranks - 1) // ranks
        # A ring leaves each of its nodes once.
        traffic[kind] = {"device": sent * (on_node > 1), "node": sent * (node_size // on_node) * (on_node < ranks)}
    if model.moe:  # An all-to-all is no ring: each device sends each other one its share.
        each, on_node = int(hidden * routed) // (layout.tensor * layout.expert), max(1, node_size // layout.tensor)
        near = min(layout.expert, on_node)
        traffic["expert"] = {"device": each * (near - 1), "node": each * (layout.expert - near) * node_size}
    sends = (2 * layout.interleave - held.is_first - held.is_last) * hidden // layout.tensor
    in_one_node = layout.ranks <= node_size
    traffic["pipeline"] = {"device": sends * in_one_node, "node": sends * node_size * (not in_one_node)}
    return traffic


def traffic_estimate(config: RunConfig, setup: Setup, node_size: int, pipeline_rank: int = 0) -> dict[str, int]:
    by_kind = traffic_by_kind(config, setup, node_size, pipeline_rank).values()
    return {link: sum(traffic[link] for traffic in by_kind) for link in ("device", "node")}

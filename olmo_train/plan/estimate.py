"""A step's set-up and its memory, from the config alone. `check` prints the memory, and `auto` relies on it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from olmo_train.config import RunConfig
from olmo_train.config.model import ModelConfig, chunk_tokens
from olmo_train.config.part import Activations, Computing, Cost
from olmo_train.parallel.frozen_layout import layout_beside
from olmo_train.parallel.layout import Layout
from olmo_train.plan.batches import dealt_share, rank_share
from olmo_train.plan.parameters import ParameterCounts
from olmo_train.plan.workload import NEXT_TOKEN, Workload

if TYPE_CHECKING:
    import torch


Recomputing = float | Literal["selective"]  # a value of `train.activation_checkpointing`
RECOMPUTED_SHARES = (False, 0.25, 0.5, 0.75, True)  # what `auto` and the planner try, beside `selective`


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
    same_bits: bool = False
    workload: Workload = NEXT_TOKEN
    selective: bool = False  # whether the MLPs are recomputed; `recompute` is then 0

    @property
    def recomputing(self) -> Recomputing:
        return "selective" if self.selective else self.recompute

    def with_recomputing(self, recomputing: Recomputing) -> "Setup":
        if recomputing == "selective":
            return replace(self, recompute=False, selective=True)
        return replace(self, recompute=recomputing, selective=False)

    @property
    def shards(self) -> int:
        return self.layout.shards

    @property
    def dtype(self) -> "torch.dtype":
        import torch  # `check --offline` answers without it.

        return torch.bfloat16 if self.bf16 else torch.float32

    @property
    def value_bytes(self) -> int:
        """The size of an activation, and of a gathered weight."""
        return 2 if self.bf16 else 4

    def share(self, samples: Sequence[int], data_rank: int) -> Sequence[int]:
        """Return a data rank's part of a step's samples."""
        if self.same_bits:
            return dealt_share(samples, data_rank, self.layout.data, self.micro_batch_size)
        return rank_share(samples, data_rank, self.layout.data)

    def recomputes(self, layer: int) -> bool:
        """Return whether this block is recomputed. Those are evenly spaced, so every pipeline stage has its share."""
        return math.ceil((layer + 1) * self.recompute) > math.ceil(layer * self.recompute)

    def __str__(self) -> str:
        precision = "bf16" if self.bf16 else "fp32"
        compiling = "compiled" if self.compiled else "not compiled"
        batches = f"micro-batches of {'exactly' if self.same_bits else 'at most'} {self.micro_batch_size}"
        choices = describe_recomputing(self.recomputing) + describe_resharding(self.reshard)
        return f"{self.layout}, {precision}, {compiling}, {batches}{choices}"


def describe_resharding(reshard: bool) -> str:
    return "" if reshard else ", keeping the weights whole through a step"


def describe_recomputing(share: Recomputing) -> str:
    if share == "selective":
        return ", recomputing the MLPs"
    if not share:
        return ""
    return ", recomputing blocks" if share == 1 else f", recomputing {share:.0%} of the blocks"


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
    ends: int  # the embedding and the head, as far as it has them

    @property
    def n_ends(self) -> int:
        return self.is_first + self.is_last

    @property
    def own_head(self) -> int:
        return self.head if self.is_last else 0

    @property
    def largest_block(self) -> int:
        return self.block + self.experts

    @property
    def all_experts(self) -> int:
        return self.sparse_layers * self.experts


def holding(model: ModelConfig, layout: Layout, pipeline_rank: int) -> Holding:
    stages = layout.stage_layers(model)[pipeline_rank :: layout.pipeline]
    costs = model.layer_costs()
    own_costs = [costs[layer] for layers in stages for layer in layers]

    def on_a_tensor_rank(cost: Cost) -> int:
        return cost.replicated + (cost.parameters - cost.routed - cost.replicated) // layout.tensor

    is_first = pipeline_rank == 0
    is_last = pipeline_rank == layout.pipeline - 1
    head = model.n_logits * model.d_model // layout.tensor
    # A rank with both ends has a tied embedding once.
    n_tables = 1 if is_first and is_last and model.tie_embeddings else is_first + is_last
    if model.mtp and is_last and not is_first and not model.tie_embeddings:  # It embeds the later tokens.
        n_tables += 1

    return Holding(
        chunks=[len(layers) for layers in stages],
        is_first=is_first,
        is_last=is_last,
        block=max(map(on_a_tensor_rank, set(costs))),
        head=head,
        blocks=on_a_tensor_rank(Cost.total(own_costs)),
        sparse_layers=sum(1 for cost in own_costs if cost.routed),
        experts=max(cost.routed for cost in costs) // layout.expert,
        ends=n_tables * head,
    )


def micro_batch_tokens(seq_len: int, setup: Setup) -> int:
    """Return the tokens of a micro-batch on one context rank."""
    return setup.micro_batch_size * -(-setup.workload.row_width(seq_len) // setup.layout.context)


def _token_bytes(model: ModelConfig, seq_len: int, setup: Setup) -> Activations:
    """Return the activations of a block that has the model's largest part of each kind."""
    computing = Computing(
        setup.layout.degrees,
        value_bytes=setup.value_bytes,
        compiled=setup.compiled,
        on_cpu=setup.device_type == "cpu",
        seq_len=setup.workload.row_width(seq_len),
    )
    by_kind: dict[str, list[Activations]] = defaultdict(list)
    for part, layer in model.parts_in_use().items():
        one = part.activations(model, layer, computing)
        if setup.selective and part.kind == "mlp":  # All that it would keep lives only in its own backward pass.
            one = Activations(0, one.passing + one.kept, one.remade)
        by_kind[part.kind].append(one)

    kept = sum(max(one.kept for one in of_kind) for of_kind in by_kind.values())
    [block] = by_kind.pop("block")
    # The branches' backward passes come one after the other.
    branches = [one for of_kind in by_kind.values() for one in of_kind]
    passing = block.passing + max((branch.passing for branch in branches), default=0)
    remade = max(one.remade for one in [block, *branches]) if setup.recompute < 1 else 0
    return Activations(kept, passing, remade)


def _layers_in_flight(setup: Setup, held: Holding, pipeline_rank: int) -> int:
    """Return for how many (layer, micro-batch) pairs a rank keeps activations at once."""
    layout = setup.layout
    count = setup.micro_batch_count
    later_ranks = layout.pipeline - 1 - pipeline_rank
    if layout.interleave == 1:
        return held.chunks[0] * (count if count < layout.pipeline else 1 + later_ranks)

    per_round = count // max(1, count // layout.pipeline)
    passes = min(count * layout.interleave, (layout.interleave - 1) * per_round + 2 * later_ranks + 1)
    return sum(held.chunks[number // per_round % layout.interleave] for number in range(passes))


def memory_estimate(config: RunConfig, setup: Setup, pipeline_rank: int | None = None) -> dict[str, int]:
    """Return the bytes of tensors at the peak of a step, by what holds them. By default, on the fullest rank."""
    if pipeline_rank is None:
        estimates = [memory_estimate(config, setup, rank) for rank in _may_be_fullest(config.model, setup.layout)]
        return max(estimates, key=lambda parts: sum(parts.values()))

    held = holding(config.model, setup.layout, pipeline_rank)
    per_token = _token_bytes(config.model, config.data.seq_len, setup)

    # The peak is in the loss, in a block's backward pass, or in the last reduction.
    stored = _stored_activations(config, setup, held, per_token, pipeline_rank)
    passing = max(_in_the_loss(config, setup, held), _in_a_backward_pass(config, setup, held, per_token))
    last_reduction = with_gradients(setup, ends=held.ends) * (
        3 * setup.value_bytes if setup.same_bits else setup.value_bytes + 4
    )
    frozen = {name: _frozen_model(model, config, setup, pipeline_rank) for name, model in setup.workload.frozen.items()}
    frozen_passes = [of_a_pass for _, of_a_pass in frozen.values()]  # These come before the trained model's.
    return {
        "weights, gradients and moments": _sharded_state(config.model, setup, held),
        "gathered weights": _gathered_weights(setup, held),
        "activations and loss": max(stored + passing, last_reduction, *frozen_passes),
        **{f"the {name}": lasting for name, (lasting, _) in frozen.items()},
    }


def _frozen_model(model: ModelConfig, config: RunConfig, beside: Setup, pipeline_rank: int) -> tuple[int, int]:
    """Return the bytes that an objective's frozen model holds throughout, and those that its forward pass adds."""
    setup = replace(beside, layout=layout_beside(beside.layout, model), selective=False)
    layout = setup.layout
    size = setup.value_bytes
    held = holding(model, layout, pipeline_rank)
    tokens = micro_batch_tokens(config.data.seq_len, setup)

    shards = 4 * (_block_shards(setup, held) + held.ends / setup.shards)
    gathered_blocks = held.largest_block if setup.reshard else held.blocks + held.all_experts
    lasting = int(shards) + size * (held.ends + gathered_blocks)
    if held.is_last:  # A pipeline has all of a step's hidden states ready before it begins.
        n_hidden = setup.micro_batch_count if layout.pipeline > 1 else 1
        lasting += size * n_hidden * tokens * model.d_model // layout.tensor
    if held.is_last and layout.tensor > 1:  # the hidden state and the head, gathered for the loss
        lasting += size * (tokens + model.n_logits) * model.d_model

    blocks_in_flight = 3 * size * held.largest_block if setup.reshard else 0
    return lasting, blocks_in_flight + tokens * _token_bytes(model, config.data.seq_len, setup).kept


def _may_be_fullest(model: ModelConfig, layout: Layout) -> set[int]:
    """Return the end ranks, and each with more layers than the one before: activations fall from stage to stage."""
    stages = layout.stage_layers(model)
    n_layers = [sum(map(len, stages[rank :: layout.pipeline])) for rank in range(layout.pipeline)]
    larger = [rank for rank in range(1, layout.pipeline) if n_layers[rank] > n_layers[rank - 1]]
    return {0, layout.pipeline - 1, *larger}


def with_gradients(setup: Setup, blocks: float = 0, ends: int = 0) -> int:
    """Return how many gradients there are for this many of the blocks' and the ends' weights. LoRA has few."""
    return int(blocks * setup.counts.block_gradients + ends * setup.counts.end_gradients)


def _block_shards(setup: Setup, held: Holding) -> float:
    """Return how many of the blocks' parameters are in this rank's shards."""
    return held.blocks / setup.shards + held.all_experts / setup.layout.expert_shards


def _sharded_state(model: ModelConfig, setup: Setup, held: Holding) -> int:
    share = (_block_shards(setup, held) + held.ends / setup.shards) / model.n_parameters
    gradients = setup.counts.trained if setup.reshard else 0  # Or they are whole, among the gathered weights.
    if setup.same_bits:  # Their sums are in fp64, and always sharded.
        gradients = 2 * setup.counts.trained
    return int((setup.counts.weight_bytes(model) + 4 * (setup.counts.moments + gradients)) * share)


def _gathered_weights(setup: Setup, held: Holding) -> int:
    ends = setup.value_bytes * held.ends
    if setup.reshard:
        return ends
    blocks = held.blocks + held.all_experts
    whole_gradients = 0 if setup.same_bits else 4 * with_gradients(setup, blocks, held.ends)
    return ends + setup.value_bytes * blocks + whole_gradients


def _reduces_early(setup: Setup) -> bool:
    """Return whether an earlier micro-batch has left sharded gradients behind."""
    return (setup.reshard or setup.same_bits) and setup.micro_batch_count > 1


def _stored_activations(
    config: RunConfig, setup: Setup, held: Holding, per_token: Activations, pipeline_rank: int
) -> int:
    """Return what the forward passes leave for the backward ones."""
    layout = setup.layout
    tokens = micro_batch_tokens(config.data.seq_len, setup)
    stream = setup.value_bytes * (config.model.d_model // layout.tensor)  # one token's, between two blocks

    recomputed = min((math.floor(n * setup.recompute) / n for n in held.chunks if n), default=0)  # at the least
    of_a_layer = stream * recomputed + per_token.kept * (1 - recomputed)
    of_the_ends = 4 * stream
    if held.is_last:  # what lies around each block of multi-token prediction, which is not compiled
        of_the_ends += 14 * stream * len(config.model.mtp_layers)
    stored = tokens * (int(_layers_in_flight(setup, held, pipeline_rank) * of_a_layer) + of_the_ends)

    if layout.pipeline > 1:  # torch makes a buffer for all that a stage will receive in a step.
        receives = 2 * layout.interleave - held.n_ends
        return stored + setup.micro_batch_count * receives * tokens * stream
    if setup.reshard and not _reduces_early(setup):  # Each block's gradient then takes the place of its activations.
        return max(0, stored - int((8 if setup.same_bits else 4) * with_gradients(setup, _block_shards(setup, held))))
    return stored


def _in_the_loss(config: RunConfig, setup: Setup, held: Holding) -> int:
    model = config.model
    size = setup.value_bytes
    tokens = micro_batch_tokens(config.data.seq_len, setup)
    total = size * held.largest_block if setup.reshard else 0  # The last block stays gathered.
    if not held.is_last:
        return total

    n_logits = min(tokens, chunk_tokens(model.n_logits, setup.device_type)) * -(-model.n_logits // setup.layout.tensor)
    head_gradient = with_gradients(setup, ends=held.head)
    total += n_logits * size + 4 * head_gradient  # a chunk of logits, and the head's gradient
    if not setup.workload.is_next_token:  # another model's logits, and one more copy or, not compiled, four in fp32
        total += n_logits * (2 * size if setup.compiled else size + 16)
    if setup.bf16:  # Each is converted.
        total += n_logits * (2 if setup.compiled else 4) + 2 * head_gradient

    # Each earlier depth of multi-token prediction has left its gradients of the head and of the hidden state.
    total += len(model.mtp_layers) * size * (head_gradient + tokens * model.d_model)

    # FSDP holds the latest gather's output and the latest reduction's input until the next one.
    if setup.reshard and setup.shards > 1:
        total += size * held.head
    if _reduces_early(setup) and not setup.same_bits:
        total += 4 * head_gradient
    if setup.layout.tensor > 1:  # the gathered hidden state, and its gradient
        total += 3 * tokens * size * model.d_model
    return total


def _in_a_backward_pass(config: RunConfig, setup: Setup, held: Holding, per_token: Activations) -> int:
    model = config.model
    layout = setup.layout
    size = setup.value_bytes

    # After the MLP's gating come all the keys of a split context.
    all_keys = 0
    if layout.context > 1:
        gathered = max(part.context_traffic(model, layout.degrees).gathered for part in model.parts_in_use())
        all_keys = 3 * size * layout.context * gathered
    of_a_token = per_token.passing + max(per_token.remade, all_keys)
    if setup.recompute == 1:
        of_a_token += per_token.kept

    of_a_weight = 0
    if setup.reshard:  # itself, the next block, and the latest gather's output
        of_a_weight = size * (3 if setup.shards > 1 else 2)
    of_a_gradient = size
    if setup.same_bits:  # what is sent and what arrives, of this block and the one before
        of_a_gradient += 3 * size
    elif setup.reshard:  # the reduction's input
        of_a_gradient += 4
    of_a_block = held.largest_block * of_a_weight + with_gradients(setup, held.largest_block) * of_a_gradient

    tied_gradient = size * with_gradients(setup, ends=held.own_head) if model.tie_embeddings or model.mtp else 0
    tokens = micro_batch_tokens(config.data.seq_len, setup)
    return tokens * of_a_token + of_a_block + tied_gradient

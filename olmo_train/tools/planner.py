"""Ranks layouts, micro-batch sizes and activation checkpointing by estimated step time.

docs/parallelism.md states the model.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from olmo_train.base.errors import UserError
from olmo_train.config import RunConfig
from olmo_train.job.cards import Card, Machine
from olmo_train.parallel.layout import Layout, divisors, possible_layouts
from olmo_train.plan.batches import micro_batches_on
from olmo_train.plan.estimate import RECOMPUTED_SHARES, Setup, traffic_by_kind
from olmo_train.plan.parameters import count_parameters
from olmo_train.plan.setup import (
    USABLE_FRACTION,
    flex_problem,
    float8_problem,
    frozen_stage_problem,
    peak_bytes,
    uses_bf16,
)

MOST_PLANS = 20
_BEST_EFFICIENCY = 0.65  # of the card's peak, for large products with their elementwise work
# A matrix product with a side this small runs at half of that.
_HALF_SPEED_TOKENS = 256
_HALF_SPEED_WIDTH = 128
_INTERLEAVES = (1, 2, 4)
_LARGEST_MICRO_BATCH_TOKENS = 1 << 16


class RankedPlan(NamedTuple):
    overrides: list[str]
    memory_bytes: int
    step_seconds: float


def _compute_seconds(config: RunConfig, setup: Setup, card: Card) -> float:
    """Return the time of one micro-batch, forward and backward, on the slowest pipeline rank."""
    model = config.model
    layout = setup.layout
    seq_len = config.data.seq_len

    # Under the causal mask, a query sees half the keys on average.
    layer = 6 * model.block_parameters + model.mixing_flops(seq_len // 2) / model.n_layers
    layer *= 1 + setup.recompute / 3
    stages = layout.stage_layers(model)
    by_rank = []
    for rank in range(layout.pipeline):
        n_layers = sum(len(stage) for stage in stages[rank :: layout.pipeline])
        by_rank.append(layer * n_layers)
    by_rank[-1] += 6 * model.n_logits * model.d_model

    tokens = setup.micro_batch_size * seq_len / layout.context
    width = model.d_model / layout.tensor
    rows = tokens  # of a matrix product
    if moe := model.moe:
        # An expert gets its share of the routed tokens of all the ranks that it serves.
        rows = min(tokens, tokens / layout.tensor * layout.expert * moe.top_k / moe.n_experts)
    efficiency = _BEST_EFFICIENCY * rows / (rows + _HALF_SPEED_TOKENS)
    efficiency = efficiency * width / (width + _HALF_SPEED_WIDTH)
    return max(by_rank) * tokens / layout.tensor / (card.peak_flops * efficiency)


def step_seconds(config: RunConfig, setup: Setup, card: Card, node_size: int) -> float:
    """Return a step's estimated time: compute, the pipeline's bubble, and exposed traffic."""
    layout = setup.layout
    count = setup.micro_batch_count

    traffic = traffic_by_kind(config, setup, node_size, pipeline_rank=layout.pipeline // 2)
    seconds = {}
    for kind, sent in traffic.items():
        within_node = sent["device"] / card.node_bandwidth
        between_nodes = sent["node"] / (node_size * card.network_bandwidth)
        seconds[kind] = max(within_node, between_nodes)

    compute = count * _compute_seconds(config, setup, card)
    busy = compute + seconds["tensor"] + seconds["context"] + seconds["pipeline"]
    busy += seconds.get("expert", 0)
    for kind in ("shard", "replicate"):
        seconds[kind] += seconds.get(f"expert {kind}", 0)
    bubble = busy * (layout.pipeline - 1) / (count * layout.interleave)

    # FSDP's traffic hides behind the passes that it overlaps: all of them with resharding, and else
    # one backward pass.
    last_backward = 0 if layout.pipeline > 1 else 2 / 3 * compute / count
    exposed = max(0, seconds["shard"] - (0.8 * compute if setup.reshard or setup.same_bits else last_backward))
    exposed += max(0, seconds["replicate"] - last_backward)

    # Even hidden traffic takes cores and memory bandwidth from the products.
    return busy + bubble + exposed + 0.1 * (seconds["shard"] + seconds["replicate"])


def _layouts(config: RunConfig, machine: Machine, compiled: bool) -> Iterator[Layout]:
    may_split_context = not flex_problem(config, 2, compiled)
    for layout in possible_layouts(config.model, machine.ranks):
        too_fine = config.data.seq_len // layout.context < 1024 or not may_split_context
        if machine.node_size % layout.tensor or (layout.context > 1 and too_fine):
            continue
        if float8_problem(config, machine, layout.tensor):
            continue
        for interleave in _INTERLEAVES:
            interleaved = replace(layout, interleave=interleave)
            if not interleaved.problem(config.model):
                yield interleaved


def _setups(config: RunConfig, base: Setup, machine: Machine) -> Iterator[Setup]:
    """Yield the set-ups of one layout that fit in memory, each sharded no wider than it must be."""
    layout = base.layout
    batch_size = config.train.global_batch_size

    # Try the largest sensible micro-batch, half of it, and so on down to 1.
    per_rank = math.ceil(batch_size / layout.data)
    limit = max(1, _LARGEST_MICRO_BATCH_TOKENS * layout.context // config.data.seq_len)
    largest = min(per_rank, limit)
    sizes = [largest >> halvings for halvings in range(largest.bit_length())]
    splits = {micro_batches_on(layout, batch_size, size) for size in sizes}
    if base.same_bits:
        asked = config.train.micro_batch_size  # It is part of such a run, so one that is given stays.
        exact_sizes = {split.size for split in splits} if asked == "auto" else {min(asked, batch_size)}
        splits = {micro_batches_on(layout, batch_size, size, is_exact=True) for size in exact_sizes}

    widths = [n for n in divisors(layout.shards) if n * layout.tensor >= machine.node_size]
    shardings = [replace(layout, shards=shards) for shards in widths or [layout.shards]]

    def fits(setup: Setup) -> bool:
        return peak_bytes(config, setup) <= USABLE_FRACTION * machine.memory_bytes

    for (count, size), reshard in product(sorted(splits), {False, layout.pipeline == 1}):
        sized = replace(base, reshard=reshard, micro_batch_size=size, micro_batch_count=count)
        most = replace(sized, recompute=True)
        if not fits(most):
            continue
        # The least recomputing that fits; and all of it, which may allow a narrower shard group.
        least = next(filter(fits, (replace(sized, recompute=share) for share in RECOMPUTED_SHARES)))
        for setup in dict.fromkeys([least, most]):
            yield next(filter(fits, (replace(setup, layout=sharded) for sharded in shardings)))


def _overrides(setup: Setup) -> list[str]:
    settings = {
        "parallel.strategy": "hsdp",
        "parallel.shard_size": setup.shards,
        "parallel.reshard": setup.reshard,
        "train.micro_batch_size": setup.micro_batch_size,
        "train.activation_checkpointing": setup.recompute,
    }
    overrides = [f"{key}={str(value).lower()}" for key, value in settings.items()]
    return [*setup.layout.overrides(), *overrides]


def rank_plans(config: RunConfig, machine: Machine, card: Card) -> list[RankedPlan]:
    """Return the best plan for each choice of degrees, the fastest first."""
    bf16 = uses_bf16(config.train.precision, machine.native_bf16)
    compiled = config.train.compile is not False
    problem = flex_problem(config, 1, compiled) or float8_problem(config, machine, 1)
    if problem:
        raise UserError(problem)

    counts = count_parameters(config)
    plans = []
    for layout in _layouts(config, machine, compiled):
        base = Setup(machine.device_type, bf16, compiled, False, True, layout, counts)
        base = replace(base, same_bits=config.train.same_bits)
        if frozen_stage_problem(config.model, base):
            continue
        setups = _setups(config, base, machine)
        timed = [(step_seconds(config, setup, card, machine.node_size), setup) for setup in setups]
        if timed:
            seconds, best = min(timed, key=lambda pair: pair[0])
            plans.append(RankedPlan(_overrides(best), peak_bytes(config, best), seconds))
    return sorted(plans, key=lambda plan: plan.step_seconds)[:MOST_PLANS]

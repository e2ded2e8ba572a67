"""Finds the fastest micro-batch, recomputing and sharding that fit a GPU. `auto` and `check --plan` both come here."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from olmo_train.config import RunConfig
from olmo_train.config.model import ModelConfig
from olmo_train.plan.estimate import RECOMPUTED_SHARES, Recomputing, Setup, memory_estimate
from olmo_train.plan.speed import StepTimer

MUST_SAVE = 0.03  # of a step's time, for a wider shard group or for whole weights to be chosen
_LARGEST_MICRO_BATCH_TOKENS = 1 << 16  # on a rank. The products are no faster beyond it.
_EACH_SIZE_UP_TO = 16  # Above this, each size that is tried is a quarter below the last.


def has_known_mlps(model: ModelConfig) -> bool:
    """Return whether the blocks say where their MLPs are, as `selective` needs. A plug-in's block does not."""
    return any(part.kind == "mlp" for part in model.parts_in_use())


def with_micro_batches(config: RunConfig, setup: Setup, at_most: int) -> Setup:
    """Return `setup` with micro-batches of at most this size; or under `same_bits`, of the size that is asked for."""
    batch_size = config.train.global_batch_size
    count, size = setup.workload.micro_batches(setup.layout, batch_size, at_most)
    if setup.same_bits:
        size = size if config.train.micro_batch_size == "auto" else min(at_most, batch_size)
        count = setup.workload.micro_batches(setup.layout, batch_size, size, is_exact=True).count
    return replace(setup, micro_batch_size=size, micro_batch_count=count)


def _each_micro_batch(config: RunConfig, setup: Setup) -> Iterator[Setup]:
    """Yield `setup` with each micro-batch that the config allows, the largest first."""
    if config.train.micro_batch_size != "auto":
        yield with_micro_batches(config, setup, config.train.micro_batch_size)
        return

    width = setup.workload.row_width(config.data.seq_len)
    at_most = max(1, _LARGEST_MICRO_BATCH_TOKENS * setup.layout.context // width)
    while at_most:
        sized = with_micro_batches(config, setup, at_most)
        yield sized
        size = sized.micro_batch_size
        at_most = size - 1 if size <= _EACH_SIZE_UP_TO else size * 3 // 4


def _each_recomputing(config: RunConfig) -> list[Recomputing]:
    asked = config.train.activation_checkpointing
    if asked != "auto":
        return [asked]
    return [*RECOMPUTED_SHARES, "selective"] if has_known_mlps(config.model) else [*RECOMPUTED_SHARES]


def fastest_setup(
    timer: StepTimer, base: Setup, shard_sizes: Sequence[int], usable_bytes: float, to_beat: float = math.inf
) -> Setup | None:
    """Return `base` with the fastest choice of all that the timer's config leaves to `auto`, and of `shard_sizes`.

    A wider shard group must be clearly faster than a narrower one, since it leans on the network's assumed rate.
    Return None if no choice fits, or takes less than `to_beat` seconds a step.
    """
    config = timer.config
    layouts = [replace(base.layout, shards=shards) for shards in sorted(shard_sizes)]

    def fits(setup: Setup) -> bool:
        return sum(memory_estimate(config, setup).values()) <= usable_bytes

    # Most choices are ruled out for every shard size at once, by two bounds on their time or by the widest's memory.
    sizes = list(_each_micro_batch(config, replace(base, layout=layouts[-1])))
    widest = [sized.with_recomputing(recomputing) for recomputing in _each_recomputing(config) for sized in sizes]
    bounds = [cache(timer.seconds_without_traffic), cache(timer.seconds_without_sharding)]
    may_fit = cache(fits)

    best = None
    for layout in layouts:
        for choice in widest:
            if any(bound(choice) >= to_beat for bound in bounds) or not may_fit(choice):
                continue
            setup = replace(choice, layout=layout)
            seconds = timer.step_seconds(setup)
            if seconds < to_beat and fits(setup):
                best = setup
                to_beat = seconds
        if best and best.layout is layout:
            to_beat *= 1 - MUST_SAVE
    return best

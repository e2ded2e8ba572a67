"""Ranks the layouts of all kinds of parallelism by their estimated step time. docs/planner.md states the model."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from olmo_train.base.errors import UserError
from olmo_train.config import RunConfig
from olmo_train.job.cards import Card, Machine
from olmo_train.parallel.layout import Layout, divisors, possible_layouts
from olmo_train.plan.estimate import Setup
from olmo_train.plan.parameters import count_parameters
from olmo_train.plan.refusals import flex_problem, float8_problem, frozen_stage_problem
from olmo_train.plan.search import fastest_setup, with_micro_batches
from olmo_train.plan.setup import USABLE_FRACTION, peak_bytes, uses_bf16
from olmo_train.plan.speed import StepTimer
from olmo_train.plan.workload import NEXT_TOKEN, Workload

MOST_PLANS = 20
_INTERLEAVES = (1, 2, 3)  # torch keeps three stages of a rank gathered, and would gather a fourth again and again.


class RankedPlan(NamedTuple):
    setup: Setup
    memory_bytes: int
    step_seconds: float

    @property
    def overrides(self) -> list[str]:
        """The command-line overrides that choose this plan."""
        setup = self.setup
        settings = {
            "parallel.strategy": "hsdp",
            "parallel.shard_size": setup.shards,
            "parallel.reshard": setup.reshard,
            "train.micro_batch_size": setup.micro_batch_size,
            "train.activation_checkpointing": setup.recomputing,
        }
        overrides = [f"{key}={str(value).lower()}" for key, value in settings.items()]
        return [*setup.layout.overrides(), *overrides]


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


def _best_plan(timer: StepTimer, base: Setup, machine: Machine, to_beat: float) -> RankedPlan | None:
    """Return the fastest plan with these degrees, if one fits and takes less than `to_beat` seconds a step."""
    layout = base.layout
    whole_nodes = [size for size in divisors(layout.shards) if size * layout.tensor >= machine.node_size]
    shard_sizes = whole_nodes or [layout.shards]
    usable = USABLE_FRACTION * machine.memory_bytes

    best = None
    for reshard in [True, False] if layout.pipeline == 1 else [False]:
        if setup := fastest_setup(timer, replace(base, reshard=reshard), shard_sizes, usable, to_beat):
            to_beat = timer.step_seconds(setup)
            best = RankedPlan(setup, peak_bytes(timer.config, setup), to_beat)
    return best


def _left_to_the_planner(config: RunConfig) -> RunConfig:
    train = replace(config.train, activation_checkpointing="auto")
    if not train.same_bits:  # The micro-batch is part of such a run, so one that is given stays.
        train = replace(train, micro_batch_size="auto")
    return replace(config, train=train)


def rank_plans(config: RunConfig, machine: Machine, card: Card, workload: Workload = NEXT_TOKEN) -> list[RankedPlan]:
    """Return the best plan for each choice of degrees, the fastest first."""
    bf16 = uses_bf16(config.train.precision, machine.native_bf16)
    compiled = config.train.compile is not False
    problem = flex_problem(config, 1, compiled) or float8_problem(config, machine, 1)
    if problem:
        raise UserError(problem)

    timer = StepTimer(_left_to_the_planner(config), card, machine.node_size)
    counts = count_parameters(config)
    bases = []
    for layout in _layouts(config, machine, compiled):
        base = Setup(machine.device_type, bf16, compiled, False, True, layout, counts)
        base = replace(base, same_bits=config.train.same_bits, workload=workload)
        if not (frozen_stage_problem(config.model, base) or workload.layout_problem(layout)):
            bases.append(base)

    # With the likely winners first, most choices of the other layouts are ruled out at little cost.
    bases.sort(key=lambda base: timer.step_seconds(with_micro_batches(timer.config, base, at_most=1)))
    plans: list[RankedPlan] = []
    for base in bases:
        to_beat = plans[-1].step_seconds if len(plans) == MOST_PLANS else math.inf
        if plan := _best_plan(timer, base, machine, to_beat):
            plans = sorted([*plans, plan], key=lambda plan: plan.step_seconds)[:MOST_PLANS]
    return plans

"""Fits a config to a machine. `check` and `train` both come here, so they choose and refuse alike."""

from bisect import bisect_left
from dataclasses import replace

from olmo_train.base.console import warn
from olmo_train.base.errors import UserError, require
from olmo_train.config import RunConfig
from olmo_train.config.model import ModelConfig
from olmo_train.job.cards import CARDS, Card, Machine
from olmo_train.parallel.layout import Layout, allowed_layouts
from olmo_train.plan.estimate import RECOMPUTED_SHARES, Setup, memory_estimate
from olmo_train.plan.kernels import check_kernels
from olmo_train.plan.parameters import ParameterCounts, count_parameters
from olmo_train.plan.refusals import flex_problem, float8_problem, frozen_stage_problem
from olmo_train.plan.search import MUST_SAVE, fastest_setup, has_known_mlps, with_micro_batches
from olmo_train.plan.speed import StepTimer
from olmo_train.plan.workload import NEXT_TOKEN, Workload

USABLE_FRACTION = 0.85  # The rest is left to the runtime, the collectives' buffers and fragmentation.
# Compiling takes a CPU about a minute and saves it a sixth of its time: this much work repays that.
_WORTH_COMPILING_FLOPS = 4e13
_MICRO_BATCHES_A_STAGE = 16


def choose_setup(config: RunConfig, machine: Machine, total_tokens: int, workload: Workload = NEXT_TOKEN) -> Setup:
    """Settle every `auto`, from the config and the hardware alone, so that a resume chooses as its run did."""
    on_gpu = machine.device_type == "cuda"
    if isinstance(config.parallel.shard_size, int) and config.parallel.strategy != "hsdp":
        warn(f"parallel.shard_size is for parallel.strategy: hsdp, and has no effect under {config.parallel.strategy}")
    _warn_of_blind_router(config.model)
    can_audit = config.train.same_bits or not config.guard.audit_every
    require(can_audit, "guard.audit_every needs train.same_bits: true. Without that, set guard.audit_every: null")

    can_select = config.train.activation_checkpointing != "selective" or has_known_mlps(config.model)
    require(
        can_select,
        f"train.activation_checkpointing: selective recomputes a block's MLP, and model.block ({config.model.block}) "
        "has none that is known; use true, or a share such as 0.5",
    )

    compiled = _compiles(config, machine, total_tokens * workload.flops_per_token(config))
    if on_gpu and (problem := flex_problem(config, config.parallel.context, compiled)):
        raise UserError(problem)
    for name, model in workload.frozen.items():
        if on_gpu and (problem := flex_problem(config, config.parallel.context, compiled, frozen=model)):
            raise UserError(f"for the {name} too: {problem}")

    setup = _fit_to_memory(config, machine, compiled, count_parameters(config), workload)
    if on_gpu:
        setup = fastest_choice(config, machine, setup, CARDS[machine.card])
    elif config.parallel.reshard == "auto":
        setup = _kept_whole_on_cpus(config, machine, setup)
    if problem := float8_problem(config, machine, setup.layout.tensor):
        raise UserError(problem)
    if problem := frozen_stage_problem(config.model, setup):
        raise UserError(problem)
    check_kernels(config, setup)
    if not on_gpu:
        _require_host_memory(config, machine, setup)
    return setup


def _compiles(config: RunConfig, machine: Machine, flops: float) -> bool:
    if config.train.compile != "auto":
        is_possible = machine.has_compiler or not config.train.compile
        require(is_possible, "train.compile needs a C++ compiler, and none is on PATH")
        return config.train.compile

    return machine.has_compiler and (machine.device_type == "cuda" or flops > _WORTH_COMPILING_FLOPS)


def _require_host_memory(config: RunConfig, machine: Machine, setup: Setup) -> None:
    """Refuse a step that CPU ranks cannot hold. Unlike a GPU, a host would swap or be killed, with no message."""
    needs = memory_estimate(config, setup)
    needs["the RoPE table"] = 4 * config.model.context * config.model.head_size

    # `memory_bytes` is what a CPU rank plans with: half its share of the host.
    share = 2 * machine.memory_bytes
    if sum(needs.values()) > share:
        largest = max(needs, key=needs.__getitem__)
        raise UserError(
            f"a step needs about {sum(needs.values()) / 1e9:,.0f} GB of memory a rank, and this host has "
            f"{share / 1e9:,.0f} GB for each. Of that, {needs[largest] / 1e9:,.0f} GB is for {largest}; check the "
            f"sizes under `model` ({config.model.n_parameters:,} parameters), data.seq_len and train.micro_batch_size"
        )


def _warn_of_blind_router(model: ModelConfig) -> None:
    """Warn if a token's one score is cancelled, since only the scores carry a gradient to the router."""
    moe = model.moe
    if not moe or moe.top_k > 1 or moe.n_experts == 1:
        return
    remedies = []
    if moe.renormalises:
        remedies.append("model.moe.renormalise: false")
    if not moe.shared_d_ff and any(map(model.norms_last, model.sparse_layers)):
        remedies.append("model.norm_position: pre (or a model.moe.shared_d_ff)")
    if remedies:
        warn(
            "the router cannot learn from the cross-entropy, because its one chosen score is normalised away; "
            f"set model.moe.top_k: 2, or {' and '.join(remedies)}"
        )


def uses_bf16(precision: str, native_bf16: bool) -> bool:
    return native_bf16 if precision == "auto" else precision == "bf16"


def peak_bytes(config: RunConfig, setup: Setup) -> int:
    return sum(memory_estimate(config, setup).values())


def with_largest_micro_batch(config: RunConfig, setup: Setup, memory_bytes: float) -> Setup:
    """Return `setup` with the micro-batches that the config asks for or, under `auto`, that the memory allows."""
    batch_size = config.train.global_batch_size

    def up_to(at_most: int) -> Setup:
        return with_micro_batches(config, setup, at_most)

    def is_too_large(at_most: int) -> bool:
        return peak_bytes(config, up_to(at_most)) > USABLE_FRACTION * memory_bytes

    if config.train.micro_batch_size != "auto":
        return up_to(config.train.micro_batch_size)

    largest = -(-batch_size // setup.layout.data)
    if setup.layout.pipeline > 1:  # Its bubble is about stages / micro-batches of a step.
        largest = max(1, largest // (_MICRO_BATCHES_A_STAGE * setup.layout.pipeline))
    if not is_too_large(largest):
        return up_to(largest)
    largest_that_fits = bisect_left(range(1, largest), True, key=is_too_large)
    return up_to(max(1, largest_that_fits))


def _fit_to_memory(
    config: RunConfig, machine: Machine, compiled: bool, counts: ParameterCounts, workload: Workload
) -> Setup:
    """Return the first set-up that fits, or else the smallest. This is a CPU's choice, since no model gives its times.

    By the estimate and not by trial: a rank that runs out of memory inside a collective hangs the rest.
    """
    bf16 = uses_bf16(config.train.precision, machine.native_bf16)
    asked = config.train.activation_checkpointing
    usable = USABLE_FRACTION * machine.memory_bytes

    for layout in allowed_layouts(config, machine.ranks, machine.node_size):
        if problem := workload.layout_problem(layout):
            raise UserError(problem)
        reshard = may_reshard(config, layout)
        for recompute in [False, True] if asked == "auto" else [asked]:
            setup = Setup(machine.device_type, bf16, compiled, False, reshard, layout, counts)
            setup = replace(setup, same_bits=config.train.same_bits, workload=workload).with_recomputing(recompute)
            setup = with_largest_micro_batch(config, setup, machine.memory_bytes)

            # Fewer blocks than all, if the same micro-batch then fits: a smaller one would cost more traffic.
            shares = RECOMPUTED_SHARES if asked == "auto" and recompute else [recompute]
            for candidate in map(setup.with_recomputing, shares):
                if peak_bytes(config, candidate) <= usable:
                    return candidate
    return setup


def may_reshard(config: RunConfig, layout: Layout) -> bool:
    """A pipeline never does, or it would gather all of its weights for each micro-batch."""
    return config.parallel.reshard is not False and layout.pipeline == 1


def _kept_whole_on_cpus(config: RunConfig, machine: Machine, setup: Setup) -> Setup:
    """Return `setup` without resharding, if several micro-batches would each send the weights, and those fit whole.

    CPU ranks spend their own cores on traffic, so none of it is hidden.
    """
    whole = replace(setup, reshard=False)
    saves_traffic = setup.shards > 1 and setup.micro_batch_count > 1
    fits = peak_bytes(config, whole) <= USABLE_FRACTION * machine.memory_bytes
    return whole if saves_traffic and fits else setup


def fastest_choice(config: RunConfig, machine: Machine, setup: Setup, card: Card) -> Setup:
    """Return `setup` with the sharding, micro-batch and recomputing that are fastest on this card, if any fit."""
    timer = StepTimer(config, card, machine.node_size)
    shard_sizes = [layout.shards for layout in allowed_layouts(config, machine.ranks, machine.node_size)]
    usable = USABLE_FRACTION * machine.memory_bytes

    setup = replace(setup, reshard=may_reshard(config, setup.layout))
    best = fastest_setup(timer, setup, shard_sizes, usable) or setup
    if config.parallel.reshard == "auto" and best.reshard:
        to_beat = (1 - MUST_SAVE) * timer.step_seconds(best)
        return fastest_setup(timer, replace(best, reshard=False), shard_sizes, usable, to_beat) or best
    return best


def memory_problem(config: RunConfig, machine: Machine, setup: Setup) -> str | None:
    """Return a message if a step does not fit a GPU, with changes that make it fit."""
    needed = peak_bytes(config, setup)
    if machine.device_type != "cuda" or needed <= machine.memory_bytes:
        return None
    problem = f"a step needs about {needed / 1e9:.0f} GB on each device, which has {machine.memory_bytes / 1e9:.0f}"
    return f"{problem}; {_memory_advice(config, machine, setup)}"


def _memory_advice(config: RunConfig, machine: Machine, setup: Setup) -> str:
    """Apply one change after another, the mildest first, and name those that it took."""

    def needed(config: RunConfig, ranks: int = machine.ranks) -> int:
        fitted = _fit_to_memory(config, machine._replace(ranks=ranks), setup.compiled, setup.counts, setup.workload)
        return peak_bytes(config, fitted)

    changes: list[tuple[str, dict[str, object]]] = [
        ("train", {"micro_batch_size": "auto"}),
        ("train", {"activation_checkpointing": "auto"}),
        ("parallel", {"reshard": True}),
        ("train", {"precision": "auto"}),
        ("parallel", {"strategy": "hsdp", "shard_size": "auto"}),
    ]
    usable = USABLE_FRACTION * machine.memory_bytes
    overrides = []
    for section, values in changes:
        changed = replace(config, **{section: replace(getattr(config, section), **values)})
        if needed(changed) < needed(config) or "strategy" in values:
            config = changed
            overrides += [f"{section}.{key}={str(value).lower()}" for key, value in values.items()]
            if needed(config) <= usable:
                return f"it fits with {' '.join(overrides)}"

    for ranks in (machine.ranks << doublings for doublings in range(1, 13)):
        if ranks <= config.train.global_batch_size and needed(config, ranks) <= usable:
            return f"it fits on {ranks} devices with {' '.join(overrides)}"
    return "data parallelism cannot hold it on any number of devices: `check --plan` tries the other kinds"

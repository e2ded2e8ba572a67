"""Fits a config to a machine. `check` and `train` both come here, so they choose and refuse alike."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

from olmo_train.base.console import warn
from olmo_train.base.errors import UserError, require
from olmo_train.config import RunConfig
from olmo_train.config.loop import TrainConfig
from olmo_train.config.model import ModelConfig
from olmo_train.job.cards import CARDS, Card, Machine
from olmo_train.parallel.layout import Layout, allowed_layouts, divisors
from olmo_train.plan.batches import micro_batches_on
from olmo_train.plan.estimate import RECOMPUTED_SHARES, Setup, memory_estimate
from olmo_train.plan.kernels import check_kernels
from olmo_train.plan.parameters import ParameterCounts, count_parameters, require_masked_attention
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


def check_packing(config: RunConfig, machine: Machine) -> None:
    """Refuse a run on `prepare --chat` output that could not keep its conversations apart."""
    require_masked_attention(config.model, "training on packed conversations")
    compiled = machine.has_compiler and config.train.compile is not False
    if machine.device_type == "cuda" and (problem := flex_problem(config, 1, compiled, packed=True)):
        raise UserError(problem)


def flex_problem(
    config: RunConfig, context: int, compiled: bool, packed: bool = False, frozen: ModelConfig | None = None
) -> str | None:
    """Return a message if the run needs the flex kernel on a GPU, and that cannot do what the config asks."""
    model = frozen or config.model
    has_dropout = model.attention_dropout and not frozen
    slides = any(map(model.slides, range(model.n_layers))) and (model.sliding_window or 0) < config.data.seq_len
    uses_flex = config.data.document_masking or packed or slides or context > 1
    has_wide_heads = all(min(shape.key_dim, shape.value_dim) >= 16 for shape in model.head_shapes())
    if not uses_flex or (compiled and not has_dropout and has_wide_heads):
        return None
    return (
        "on a GPU, document masking, packed conversations, sliding windows and parallel.context use the flex kernel, "
        "which needs train.compile, no model.attention_dropout, and heads of at least 16"
    )


def float8_problem(config: RunConfig, machine: Machine, tensor: int) -> str | None:
    if not config.train.float8:
        return None
    if not machine.float8:
        return "train.float8 needs a card with float8 units, from NVIDIA's sm89 (H100) or AMD's gfx942 (MI300X) on"
    if not find_spec("torchao"):
        return "train.float8 needs torchao: install olmo_train's `float8` extra"
    model = config.model
    widths: dict[str, float] = {"d_model": model.d_model}
    if machine.device_type == "cuda":  # Its kernels would refuse what tensor parallelism leaves of a layer.
        widths["n_heads × head_dim"] = model.q_width / tensor
        widths["n_kv_heads × head_dim"] = model.kv_width_on(tensor)
        for shape in model.head_shapes():  # Latent attention's are not those above.
            widths[f"n_heads × {shape.key_dim} for the queries"] = model.n_heads * shape.key_dim / tensor
            widths[f"n_heads × {shape.value_dim} for the output"] = model.n_heads * shape.value_dim / tensor
        widths["d_ff"] = model.ff_width / tensor if model.sparse_layers.start else 0
        widths["moe.shared_d_ff"] = model.moe.shared_d_ff / tensor if model.moe else 0
    odd = [key for key, width in widths.items() if width % 16]
    return f"train.float8 needs each rank's part of model.{odd[0]} to be a multiple of 16" if odd else None


def frozen_stage_problem(model: ModelConfig, setup: Setup) -> str | None:
    frozen = setup.counts.frozen_layers
    for stage, layers in enumerate(setup.layout.stage_layers(model) if setup.layout.stages > 1 else []):
        if layers and frozen.issuperset(layers):
            if model.lora:
                return f"model.lora leaves pipeline stage {stage} nothing to train; use a smaller parallel.pipeline"
            return f"optim.groups freezes all the layers of pipeline stage {stage}; use a smaller parallel.pipeline"
    return None


def uses_bf16(precision: str, native_bf16: bool) -> bool:
    return native_bf16 if precision == "auto" else precision == "bf16"


def padding_notes(train: TrainConfig, setup: Setup) -> Iterator[str]:
    """Yield a line for each batch size that does not fill its micro-batches on every rank."""
    if pairs := setup.workload.pairs:
        share = setup.workload.pair_padding(setup.layout, setup.micro_batch_size)
        yield (
            f"A batch of {train.global_batch_size} pairs is packed into about {pairs.mean_rows:.3g} rows of "
            f"{pairs.width:,} tokens, and about {share:.1%} of the work is padding"
        )
        return

    for size in dict.fromkeys([*(stage.size for stage in train.batch_ramp), train.global_batch_size]):
        rows = setup.layout.data * micro_batches_on(setup.layout, size, setup.micro_batch_size, setup.same_bits).rows
        if rows > size:
            note = f"A batch of {size} runs as {rows} rows, so {1 - size / rows:.1%} of the work is padding"
            yield note + _sizes_that_divide(setup, size) if setup.same_bits else note


def _sizes_that_divide(setup: Setup, batch_size: int) -> str:
    """Return how much of the cluster idles under `same_bits`, and the nearest numbers of ranks at which none would."""
    layout = setup.layout
    n_micro_batches = -(-batch_size // setup.micro_batch_size)
    idle = 1 - n_micro_batches / (-(-n_micro_batches // layout.data) * layout.data)
    if not idle:
        return ""

    fitting = [data for data in divisors(n_micro_batches) if data * layout.context % layout.expert == 0]
    fewer = [data for data in fitting if data < layout.data][-1:]
    more = [data for data in fitting if data > layout.data][:1]
    nearest = " or ".join(str(data * layout.ranks // layout.data) for data in fewer + more)
    advice = f", and would not on {nearest} ranks" if nearest else ""
    return (
        f". With {n_micro_batches} micro-batches of {setup.micro_batch_size}, {idle:.1%} of the cluster idles{advice}"
    )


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

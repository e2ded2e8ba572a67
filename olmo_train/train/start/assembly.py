"""Builds what a run computes with, from its config: the job, the data, the set-up, the model and the optimizer."""

from dataclasses import dataclass

from torch import Tensor

from olmo_train.base import torch_private
from olmo_train.base.console import warn
from olmo_train.checkpoint.conditions import Conditions
from olmo_train.config import RunConfig
from olmo_train.data.inputs import find_tokenizer
from olmo_train.data.stream import Stream
from olmo_train.data.tokenizer import Tokenizer
from olmo_train.job import hardware, watchdog
from olmo_train.job.cards import Machine
from olmo_train.job.world import World, join_world
from olmo_train.optim.groups import group_of
from olmo_train.optim.optimizer import Optimizer
from olmo_train.optim.torch_optimizer import build_optimizer
from olmo_train.parallel.build import SplitModel, build_model
from olmo_train.parallel.mesh import Mesh, mesh_for
from olmo_train.plan.estimate import Setup
from olmo_train.plan.recorded import choose_recorded_setup, recorded_conditions
from olmo_train.plan.refusals import check_packing
from olmo_train.plan.setup import memory_problem
from olmo_train.plan.steps import Plan
from olmo_train.plan.workload import Workload, workload_of
from olmo_train.train.start.attention_check import check_attention
from olmo_train.train.start.compile_cache import CompileCache
from olmo_train.train.start.conditions import keep_threads
from olmo_train.train.start.kept_stream import opened_stream
from olmo_train.train.start.kernel_choice import choose_kernels
from olmo_train.train.start.plugin_check import check_plugins


@dataclass
class Assembly:
    """The model has its initial weights: nothing has been loaded from the run folder."""

    world: World
    stream: Stream
    tokenizer: Tokenizer | None  # the data's
    setup: Setup
    compile_cache: CompileCache | None
    split: SplitModel
    optimizer: Optimizer


def assemble(config: RunConfig, opened: Stream | None = None) -> Assembly:
    """Join the job, and build this rank's part of the run. Every rank must call it.

    `opened` is the config's data, if the caller has opened it already.
    """
    watchdog.progress("connecting")
    hardware.tune(config.train.deterministic, config.train.device)
    # A float8 scale is a power of two. Worked out from a rounded maximum in one kernel and from the
    # unrounded one in another, it now and then makes a product twice as large.
    torch_private.round_as_eager_code_does(config.train.float8)
    world = join_world(config.train.device, config.parallel.timeout)
    machine = hardware.survey(world)
    watchdog.progress("starting")

    stream = opened or opened_stream(config, world.hosts)
    tokenizer = world.hosts.on_first(lambda: find_tokenizer(config.data, stream.files))

    recorded = world.hosts.on_first(lambda: recorded_conditions(config))
    keep_threads(recorded, world)
    workload = world.hosts.on_first(lambda: workload_of(config, stream))
    setup = _fit_to_machine(config, machine, stream, recorded, workload)
    mesh = mesh_for(setup.layout, world, config.parallel.timeout)
    keeps_kernels = setup.compiled and config.train.compile_cache
    compile_cache = CompileCache(config, setup, mesh) if keeps_kernels else None

    choose_kernels(config, setup, world)
    split = _checked_model(config, setup, mesh, packed=stream.read_options.has_chats)
    parameters: dict[str, Tensor] = dict(split.model.named_parameters())
    optimizer = build_optimizer(config.optim, parameters, split.model.specs, setup.dtype, config.extra)
    optimizer.same_bits = setup.same_bits
    return Assembly(world, stream, tokenizer, setup, compile_cache, split, optimizer)


def _fit_to_machine(
    config: RunConfig, machine: Machine, stream: Stream, recorded: Conditions | None, workload: Workload
) -> Setup:
    plan = Plan(config, stream.epoch_size)
    if stream.read_options.has_chats:
        check_packing(config, machine)
    setup = choose_recorded_setup(config, machine, plan.tokens_after(plan.steps), recorded, workload)
    if problem := memory_problem(config, machine, setup):
        warn(problem)  # The estimate errs on the high side, so the run may still fit.
    return setup


def _checked_model(config: RunConfig, setup: Setup, mesh: Mesh, packed: bool) -> SplitModel:
    """Build the model, once the attention kernels and the plug-ins have passed their trials on every rank."""
    hosts = mesh.world.hosts
    device = mesh.world.device
    hosts.on_each(lambda: check_attention(config, setup.dtype, device, packed))
    extras = hosts.on_each(lambda: check_plugins(config, setup.dtype, device, packed))[0]

    return build_model(
        config.model,
        config.seed,
        mesh,
        dtype=setup.dtype,
        compiled=setup.compiled,
        recomputes=setup.recomputes,
        selective=setup.selective,
        reshard=setup.reshard,
        float8=config.train.float8,
        is_frozen=lambda name: group_of(config.optim, name).frozen,
        extras=extras,
        same_bits=setup.same_bits,
    )

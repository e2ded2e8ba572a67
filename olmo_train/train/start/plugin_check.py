"""Tries a run's plug-ins before it starts, so that a mistake in one costs seconds and not a place in a queue."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from olmo_train.base.errors import UserError, require
from olmo_train.base.params import ParamSpec
from olmo_train.base.registry import is_built_in, require_signature
from olmo_train.config import RunConfig
from olmo_train.model.loss import chosen_token_loss
from olmo_train.model.plugins import repeatable
from olmo_train.model.trial import Demands, try_modules
from olmo_train.optim.schedule import Schedule
from olmo_train.optim.torch_optimizer import build_optimizer
from olmo_train.train.callbacks import Callbacks

_CALLBACK_ARGUMENTS = {"on_start": 1, "before_update": 1, "on_log": 2, "on_end": 1}


def check_plugins(config: RunConfig, dtype: torch.dtype, device: torch.device, packed: bool) -> None:
    """Refuse a plug-in that would train wrongly, or fail late. An error in its own code keeps its traceback.

    `packed` says that the data holds conversations.
    """
    _try_modules(config, dtype, device, packed)
    _try_loss(config, device)
    _try_callbacks(config)


def plugin_problems(config: RunConfig, packed: bool) -> list[str]:
    """Call each plug-in once, outside a job, and return a message for each kind that fails."""
    if not config.uses_plugins:
        return []
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.float32 if config.train.precision == "fp32" else torch.bfloat16
    trials: dict[str, Callable[[], None]] = {
        "a plug-in's module": partial(_try_modules, config, dtype, device, packed),
        f"the loss {config.train.loss!r}": partial(_try_loss, config, device),
        f"the optimizer {config.optim.name!r}": partial(_try_optimizer, config, device),
        f"the schedule {config.optim.schedule.name!r}": partial(_try_schedule, config),
        "a callback": partial(_try_callbacks, config),
    }

    problems = []
    with _process_group_of_one():
        for label, trial in trials.items():
            try:
                trial()
            except UserError as error:
                problems.append(str(error))
            except Exception as error:
                problems.append(f"{label} failed in a trial call{_place_in_plugin(error)}: {error!r}")
    return problems


def _place_in_plugin(error: Exception) -> str:
    """Return the last line of the traceback that is neither ours nor torch's."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("olmo_train", "torch"):
            place = f", at {frame.f_code.co_filename}:{line}"
    return place


@contextmanager
def _process_group_of_one() -> Iterator[None]:
    """A plug-in may use collectives and DTensors. This group is no part of any job that the environment describes."""
    if dist.is_initialized():
        yield
        return
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _try_modules(config: RunConfig, dtype: torch.dtype, device: torch.device, packed: bool) -> None:
    if not config.model.plugin_parts:
        return
    documents_for = "data.document_masking" if config.data.document_masking else None
    if packed:
        documents_for = "training on packed conversations"
    demands = Demands(documents_for, splits_context=config.parallel.context > 1)
    # fp32 shows smaller leaks, but a GPU kernel may take only bf16.
    try_modules(config.model, demands, dtype if device.type == "cuda" else torch.float32, device)


def _try_loss(config: RunConfig, device: torch.device) -> None:
    if is_built_in("loss", config.train.loss):
        return
    label = f"the loss {config.train.loss!r}"
    token_loss = chosen_token_loss(config.train.loss, config.extra)
    with repeatable("trial", device):
        logits = torch.randn(3, config.model.n_logits, device=device, requires_grad=True)
        targets = torch.randint(config.model.vocab_size, (3,), device=device)
        require_signature(label, token_loss, logits, targets)
        losses = token_loss(logits, targets)

    shape = tuple(losses.shape) if isinstance(losses, torch.Tensor) else type(losses).__name__
    require(shape == (3,), f"{label} must return one number a token, but for 3 tokens it gave {shape}")
    require(losses.requires_grad, f"{label} has no gradient with respect to the logits")


def _try_optimizer(config: RunConfig, device: torch.device) -> None:
    """Take one step on a matrix and a gain, and describe the state as a save would."""
    if is_built_in("optimizer", config.optim.name):
        return
    mesh = DeviceMesh(device.type, list(range(dist.get_world_size())), mesh_dim_names=("trial",))
    specs = {"matrix": ParamSpec("matrix", 0, fan_in=8), "gain": ParamSpec("gain", 0, fan_in=1)}
    with repeatable("trial", device):
        values = {"matrix": torch.randn(8, 8, device=device), "gain": torch.ones(8, device=device)}
        parameters: dict[str, torch.Tensor] = {}
        for name, value in values.items():
            parameters[name] = nn.Parameter(DTensor.from_local(value, mesh, [Shard(0)]))
            parameters[name].grad = DTensor.from_local(torch.randn_like(value), mesh, [Shard(0)])

        optimizer = build_optimizer(replace(config.optim, groups=[]), parameters, specs, torch.float32, config.extra)
        optimizer.step(config.optim.lr, torch.ones((), device=device), torch.tensor(False, device=device))
        optimizer.describe()


def _try_schedule(config: RunConfig) -> None:
    """Ask for a rate in the middle of a made-up run: the real one's length may depend on data that is not open."""
    if not is_built_in("schedule", config.optim.schedule.name):
        schedule = replace(config.optim.schedule, warmup=10, length=100)
        optim = replace(config.optim, schedule=schedule, clip_warmup=0)
        Schedule(optim, duration=100, origin=0, measure=int).learning_rate(50)


def _try_callbacks(config: RunConfig) -> None:
    """Their methods need a running trainer, so only their signatures can be tried."""
    for name, callback in Callbacks(config).items():
        for method, count in _CALLBACK_ARGUMENTS.items():
            require_signature(f"{method} of the callback {name!r}", getattr(callback, method), *[None] * count)

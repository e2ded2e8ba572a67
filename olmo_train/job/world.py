"""The ranks of a job: their devices, and how their hosts agree on things."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from olmo_train.base.errors import UserError, require
from olmo_train.job.agreement import agree_on_device
from olmo_train.job.launch import rendezvous
from olmo_train.job.network import choose_gloo_interface, keep_gloo_from_spinning, new_host_group
from olmo_train.job.pace import LONGEST_SECONDS

T = TypeVar("T")


@dataclass(frozen=True)
class Hosts:
    """Exchanges small Python values between the ranks, off the devices. One thread may use it at a time."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.group is not None:
            dist.all_gather_object(values, value, self.group)
        return values

    def on_each(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank, and return all results. A UserError is raised on all, so that none waits."""
        outcomes = self.gather(_attempt(action))
        return [_unwrap(outcome) for outcome in outcomes]

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone. Every rank gets its result or its UserError."""
        return self.on_rank(0, action)

    def on_rank(self, rank: int, action: Callable[[], T]) -> T:
        box = [_attempt(action) if self.rank == rank else None]
        if self.group is not None:
            dist.broadcast_object_list(box, rank, self.group)
        return _unwrap(box[0])


def _attempt(action: Callable[[], Any]) -> Any:
    """Return the action's result or its UserError, either of which can be sent to the other ranks."""
    try:
        return action()
    except UserError as error:
        return error


def _unwrap(outcome: Any) -> Any:
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


@dataclass(frozen=True, eq=False)
class World:
    """This process's place in its job."""

    rank: int
    size: int
    node_size: int  # the ranks on this node
    device: torch.device
    hosts: Hosts
    background: Hosts  # for the thread that saves, whose collectives must not mix with the loop's


def collective_timeout(timeout: float | str) -> timedelta:
    """Return torch's own limit on a collective. It is above the watchdog's, whose message names the cause."""
    seconds = LONGEST_SECONDS if isinstance(timeout, str) else timeout
    return timedelta(seconds=seconds + 60)


_world: World | None = None
_attempts = itertools.count()  # Each start of the groups needs keys of its own in the store.


def join_world(device: str = "auto", timeout: float | str = "auto") -> World:
    """Start the process groups, once a process. The arguments are `train.device` and `parallel.timeout`."""
    global _world
    if _world is None or not dist.is_initialized():
        _world = _start_groups(device, timeout)
    in_use = "gpu" if _world.device.type == "cuda" else "cpu"
    require(device in ("auto", in_use), f"train.device is {device}, but this process already computes on a {in_use}")
    return _world


def _start_groups(wanted_device: str, timeout: float | str) -> World:
    job = rendezvous()
    device = agree_on_device(job, wanted_device, topic=f"devices/{next(_attempts)}")
    limit = collective_timeout(timeout)
    choose_gloo_interface()
    if device.type == "cpu" and job.size > 1:
        keep_gloo_from_spinning()
    if not dist.is_initialized():
        # Given a `device_id`, NCCL would put all of a pipeline's sends and receives on one stream.
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=limit, world_size=job.size, rank=job.rank, store=job.store)

    def new_hosts() -> Hosts:
        return Hosts(job.rank, job.size, new_host_group(limit) if job.size > 1 else None)

    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", job.size))
    return World(job.rank, job.size, node_size, device, hosts=new_hosts(), background=new_hosts())


def leave_world() -> None:
    """Wait for all ranks, and end the process groups."""
    if _world is not None and _world.size > 1 and dist.is_initialized():
        _world.hosts.gather(None)  # Rank 0 may host the store, which the others need to the end.
        dist.destroy_process_group()

"""Prepares a process for the sockets of a large job."""

import os
import resource
import sys
from contextlib import suppress
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist


def raise_open_file_limit() -> None:
    """Raise the soft limit to the hard one: the usual 1,024 is too few for a few hundred ranks."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a hard limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def choose_gloo_interface() -> None:
    """Give gloo the first interface that NCCL is told to use.

    Left alone, gloo binds to what the host's name resolves to, which other nodes may not reach.
    """
    wanted = os.environ.get("NCCL_SOCKET_IFNAME", "")
    is_exclusion = wanted.startswith("^")
    if "GLOO_SOCKET_IFNAME" in os.environ or not wanted or is_exclusion:
        return

    are_prefixes = not wanted.startswith("=")
    up = sorted(name for name, stats in psutil.net_if_stats().items() if stats.isup)
    for entry in wanted.removeprefix("=").split(","):
        for name in up:
            if name == entry or (are_prefixes and name.startswith(entry)):
                os.environ["GLOO_SOCKET_IFNAME"] = name
                return


def keep_gloo_from_spinning() -> None:
    """Stop the threads that this one starts from preempting others when they wake. Call it before any group starts.

    gloo's socket thread spins while a connection is locked. Where the ranks fill the cores, it would take the core of
    the very thread that holds the lock, for a whole time slice.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # Some sandboxes have only the one policy.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def new_host_group(timeout: timedelta) -> dist.ProcessGroup:
    """Return a gloo group of all ranks that connects only the pairs that it uses: about log(ranks) a rank."""
    given = os.environ.get("TORCH_GLOO_LAZY_INIT")
    os.environ["TORCH_GLOO_LAZY_INIT"] = given or "1"
    group = dist.new_group(backend="gloo", timeout=timeout)
    if given is None:
        del os.environ["TORCH_GLOO_LAZY_INIT"]

    # Connect those pairs now. Later, the death of a peer that was never reached would go unnoticed.
    mine = torch.zeros(1, device="cpu")
    dist.all_gather([torch.zeros_like(mine) for _ in range(group.size())], mine, group)
    dist.broadcast(mine, 0, group)
    return group

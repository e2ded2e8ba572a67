import os
import resource
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from olmo_train import Trainer
from olmo_train.job import network
from olmo_train.job.world import Hosts, join_world
from tests.support.ranks import on_ranks


def timeouts(config):
    trainer = Trainer(config)
    groups = [*trainer.model.norm.weight.device_mesh.get_all_groups(), trainer.world.hosts.group]
    return [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups]


def test_the_timeout_reaches_every_group(lab):
    config = lab.config("parallel={strategy: hsdp, shard_size: 2, timeout: 7000}")
    assert on_ranks(4, timeouts, config) == [[7060] * 3] * 4


def sockets_of_a_host_group():
    world, process = join_world(), psutil.Process()
    world.hosts.gather(None)
    before = len(process.net_connections())
    world.hosts.gather(None)
    hosts = Hosts(world.rank, world.size, network.new_host_group(timedelta(seconds=60)))
    assert hosts.gather(world.rank) == list(range(world.size)) and hosts.on_first(lambda: "word") == "word"
    opened = len(process.net_connections()) - before
    world.hosts.gather(None)
    return opened - 1  # One listens.


@pytest.mark.ci_only
def test_a_host_group_does_not_connect_every_pair():
    assert max(on_ranks(8, sockets_of_a_host_group)) <= 4


def policies_of_gloos_socket_threads(config):
    Trainer(config)
    threads = Path("/proc/self/task").iterdir()
    socket_threads = [thread for thread in threads if (thread / "comm").read_text().strip() == "gloo_tcp_loop"]
    return {os.sched_getscheduler(int(thread.name)) for thread in socket_threads}


@pytest.mark.skipif(sys.platform != "linux", reason="the policy is Linux's")
def test_no_socket_thread_of_a_cpu_rank_preempts_another(lab):
    config = lab.config("parallel.tensor=2")
    assert on_ranks(2, policies_of_gloos_socket_threads, config) == [{os.SCHED_BATCH}] * 2


def test_the_limit_on_open_files_is_raised():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard), hard))
    network.raise_open_file_limit()
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)


@pytest.mark.parametrize(
    ("nccl", "gloo"),
    [("hsn0,hsn1", "hsn1"), ("ib", "ib0"), ("=ib,eth0", "eth0"), ("^docker", None), ("absent", None), ("", None)],
)
def test_gloo_takes_the_first_of_nccls_interfaces_that_is_up(monkeypatch, nccl, gloo):
    interfaces = {name: SimpleNamespace(isup=name != "hsn0") for name in ("lo", "eth0", "ib0", "hsn0", "hsn1")}
    monkeypatch.setattr(psutil, "net_if_stats", lambda: interfaces)
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": nccl})
    network.choose_gloo_interface()
    assert os.environ.get("GLOO_SOCKET_IFNAME") == gloo

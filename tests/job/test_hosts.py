"""Three hosts that share nothing but an S3 store."""

import json
import re
from collections import Counter
from functools import partial
from itertools import chain
from pathlib import Path

import pytest

from olmo_train.job.links import pairings
from tests.support.hosts import MINIO, Cluster, why_there_are_no_hosts
from tests.support.jobs import TRAIN, error_lines
from tests.support.lab import LOSS, Run, assert_identical
from tests.support.layouts import slow
from tests.support.ranks import ROOT

CONFIG = """
save_folder: s3://bucket/runs/${run_name}
model: {d_model: 32, n_layers: 2, n_heads: 2, d_ff: 64, vocab_size: 257}
data: {paths: [s3://bucket/tokens/*.npy], seq_len: 32}
train: {duration: 80, global_batch_size: 12, precision: bf16, compile: true, compile_cache: s3://bucket/kernels}
parallel: {strategy: hsdp}
optim: {lr: 1e-2, schedule: {warmup: 2}}
checkpoint: {every: 10}
log: {every: 1}
"""
ENDLESS = ("train={duration: 1e6, compile: false, precision: fp32}", "parallel.timeout=15", "checkpoint.every=null")
COPY_OF_A_RUN = """
import boto3, pathlib, sys
s3 = boto3.client("s3")
for entry in s3.list_objects_v2(Bucket="bucket", Prefix=f"runs/{sys.argv[1]}/")["Contents"]:
    pathlib.Path(entry["Key"]).parent.mkdir(parents=True, exist_ok=True)
    s3.download_file("bucket", entry["Key"], entry["Key"])
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := why_there_are_no_hosts():
        pytest.skip(reason)
    if not Path(MINIO).exists():
        pytest.skip("there is no minio program, which .ci/run installs")
    with Cluster(tmp_path_factory.mktemp("hosts"), 3) as cluster:
        cluster.start_minio()
        cluster.hub.run("python", "-c", "import boto3; boto3.client('s3').create_bucket(Bucket='bucket')")
        prepare = ["prepare", f"{ROOT}/LICENSE", f"{ROOT}/README.md", "--tokenizer=bytes", "--out=s3://bucket/tokens"]
        cluster.hub.run("python", "-m", "olmo_train", *prepare)
        for host in cluster.hosts:
            (host.disk / "run.yaml").write_text(CONFIG)
        yield cluster


def train(cluster, name, *overrides, **options):
    return cluster.torchrun(TRAIN, cluster.disk / "run.yaml", f"run_name={name}", *overrides, **options)


def stored_run(cluster, name):
    cluster.hub.run("python", "-c", COPY_OF_A_RUN, name, cwd=cluster.disk)
    return Run(cluster.hub.disk / "runs" / name)


def restart_all(cluster):
    for host in cluster.hosts:
        host.kill()
    for host in cluster.hosts:
        host.boot()


@slow
def test_the_hosts_have_their_own_names_and_disks_and_no_way_out(cluster):
    first, second, _ = cluster.hosts
    first.run("touch", cluster.disk / "mine")
    assert "mine" in first.run("ls", cluster.disk) and "mine" not in second.run("ls", cluster.disk)
    assert second.run("hostname") == "node1"
    assert [route["dst"] for route in json.loads(second.run("ip", "-json", "route"))] == ["192.0.2.0/24"]


@slow
def test_a_compiled_run_on_s3_is_killed_and_resumes_to_the_undisturbed_bits(cluster):
    on_two_hosts = partial(train, cluster, ranks_a_host=2, hosts=cluster.hosts[:2])  # Each rank compiles for itself.
    agents = on_two_hosts("whole")
    assert [agent.wait(900) for agent in agents] == [0, 0], agents[0].log
    assert "4 × CPU, hsdp, sharded over 2, bf16, compiled" in agents[0].log, agents[0].log
    assert re.search(r"All-reduce: .* within a node.* between nodes", agents[0].log)

    agents = on_two_hosts("parts")
    agents[0].wait_for_text("Saved s3://bucket/runs/parts/step10")
    restart_all(cluster)
    agents = on_two_hosts("parts")
    assert [agent.wait(900) for agent in agents] == [0, 0], agents[0].log
    assert re.search(r"Resuming from s3://bucket/runs/parts/step[1-7]0", agents[0].log)

    whole = stored_run(cluster, "whole")
    assert_identical(stored_run(cluster, "parts"), whole)
    assert whole.column(LOSS)[-1] < 0.7 * whole.column(LOSS)[0]


@slow
def test_a_slow_link_is_named_at_start_up_and_so_is_its_host_once_it_is_cut(cluster):
    cluster.hosts[2].limit_link("8mbit")
    agents = train(cluster, "cut", *ENDLESS)
    agents[0].wait_for_text("loss")
    cluster.hosts[2].cut_link()
    assert [agent.wait() for agent in agents] == [1, 1, 1]
    restart_all(cluster)

    assert re.search(r"warning: an all-reduce between nodes runs at .* MB/s on node2, far below", agents[0].log)
    assert re.search(r"warning: .* on node2, below the .* that this layout needs", agents[0].log)
    for agent in agents:
        [line] = error_lines(agent.log)
        assert line.startswith("error: rank 2 on node2 went silent at step"), agent.log
    [folder] = (Path(str(stored_run(cluster, "cut"))) / "failures").iterdir()
    assert sorted(file.name for file in folder.glob("stacks*")) == ["stacks_0.txt", "stacks_1.txt"]


@slow
def test_the_death_of_the_host_that_holds_the_store_is_named_on_the_others(cluster):
    agents = train(cluster, "dead", *ENDLESS)
    agents[0].wait_for_text("loss")
    cluster.hosts[0].kill()
    for agent in agents[1:]:
        agent.wait_for_text("error: rank 0 on node0 went silent at step")
    restart_all(cluster)


@slow
def test_a_save_folder_that_the_hosts_do_not_share_is_refused_in_every_log(cluster):
    agents = train(cluster, "apart", *ENDLESS, f"save_folder={cluster.disk}/run", "train.duration=2")
    assert [agent.wait() for agent in agents] == [1, 1, 1]
    lines = {line for agent in agents for line in error_lines(agent.log)}
    assert [len(error_lines(agent.log)) for agent in agents] == [1, 1, 1] and len(lines) == 1
    assert "share" in lines.pop()


@pytest.mark.parametrize("n_nodes", range(1, 10))
def test_each_node_is_timed_with_both_its_neighbours_and_one_at_a_time(n_nodes):
    rounds = pairings(n_nodes)
    assert all(len(set(chain(*pairs))) == 2 * len(pairs) for pairs in rounds)
    meetings = Counter(chain(*chain(*rounds)))
    assert [meetings[node] for node in range(n_nodes)] == [min(2, n_nodes - 1)] * n_nodes

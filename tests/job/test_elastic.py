"""A job goes on with the nodes that it has, and gives up on a fault that comes back."""

import random
import signal
import sys
from pathlib import Path

import psutil
import pytest

from olmo_train.config.parallel import ParallelConfig
from olmo_train.job import attempts
from olmo_train.job.elastic.verdict import MOST_FRUITLESS_ATTEMPTS, Record
from olmo_train.job.events import read_events
from olmo_train.job.failure import Failure, failure_from
from olmo_train.job.launch import Job, Member
from olmo_train.job.torchrun import SHARED_STORE_VARIABLE
from olmo_train.parallel.layout import Layout, allowed_layouts, nodes_multiple
from olmo_train.storage import DeniedError, StorageError
from tests.support import faults
from tests.support.hosts import MINIO, Cluster, wait_for, why_there_are_no_hosts
from tests.support.jobs import TRAIN, error_lines, finish, logs_of
from tests.support.lab import assert_identical
from tests.support.layouts import slow
from tests.support.ranks import LOADED_TORCHRUN, free_port, torchrun
from tests.support.soak import job as soak

LAUNCH = [sys.executable, "-m", "olmo_train", "launch"]
SAME_BITS = "train={same_bits: true, micro_batch_size: 2, compile: false}"
ENDLESS = (SAME_BITS, "train.duration=1e5", "checkpoint={every: null, recovery_seconds: null}")


def starts_of(run):
    return [(event.step, event.ranks) for event in read_events(run.folder) if event.kind == "start"]


def wait_for_starts(run, count):
    wait_for(lambda: len(starts_of(run)) >= count, lambda: starts_of(run))


def assert_no_step_was_lost(lab, run):
    events = read_events(run.folder)
    stops = [event.step for event in events if event.kind == "stop"]
    assert [step for step, _ in starts_of(run)] == [0, *stops[:-1]]
    assert_identical(run, lab.train("calm", *ENDLESS, f"train.stop_at={stops[-1]}"))


@slow
def test_a_killed_rank_is_started_again_without_opening_the_data_again(lab):
    """The restart would find a third file, and refuse to resume on other data."""
    plugin = lab.folder / "kill_once.py"
    plugin.write_text(
        "import os, pathlib, olmo_train\n"
        "@olmo_train.register('callback', 'kill_once')\n"
        "class KillOnce(olmo_train.Callback):\n"
        "    def on_log(self, trainer, row):\n"
        "        if row['step'] == 9 and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n"
        f"            pathlib.Path('{lab.folder}/tokens/c.npy').write_bytes(bytes(640))\n"
        "            os.kill(os.getpid(), 9)\n"
    )
    calm = lab.train("calm")
    arguments = lab.arguments("run $$", f"plugins=[{plugin}]", "callbacks=[{name: kill_once}]")
    codes, output = finish([*LAUNCH, *arguments])
    assert codes == [0] and "Resuming from" in output, output
    assert_identical(lab.run("run $$"), calm)


@slow
def test_plain_torchrun_gives_up_on_a_fault_that_comes_back(lab):
    options = torchrun(1, "--max-restarts=50", "--start-method=fork", "--run-path", TRAIN)[3:]
    arguments = lab.arguments("run", *faults.overrides("SIGKILL", rank=0))
    codes, output = finish([sys.executable, "-c", LOADED_TORCHRUN, *options, *arguments])
    [line] = error_lines(output)
    assert codes == [1] and "the last 3 attempts all failed at step 6" in line, output
    assert len(starts_of(lab.run("run"))) == 3 and read_events(lab.run("run").folder)[-1].kind == "gave_up"


@slow
def test_a_node_that_the_layout_cannot_use_waits_and_replaces_one_that_is_signalled(lab):
    run = lab.run("run")
    port = free_port()
    flags = ("--nnodes=1:3", f"--rdzv-endpoint=127.0.0.1:{port}")
    command = [*LAUNCH, *lab.arguments("run", *ENDLESS, "parallel.pipeline=2"), *flags]

    def meanwhile(launchers):
        wait_for_starts(run, 1)
        # The one that listens on the port hosts the rendezvous. It is the one to leave, unless it is the spare.
        working = [process for process in (psutil.Process(one.pid) for one in launchers) if process.children()]
        max(working, key=lambda process: port in [link.laddr.port for link in process.net_connections()]).terminate()
        wait_for_starts(run, 2)
        (run.folder / "STOP").write(b"")

    codes, logs = logs_of(command, command, command, meanwhile=meanwhile)
    assert codes == [0, 0, 0] and [ranks for _, ranks in starts_of(run)] == [2, 2]
    stop, _ = (event.step for event in read_events(run.folder) if event.kind == "stop")
    assert starts_of(run)[1][0] == stop and sum("left the job on a signal" in log for log in logs) == 1


@slow
def test_under_plain_torchrun_the_other_node_goes_on_after_one_is_signalled(lab):
    run = lab.run("run")
    flags = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    timing = "last_call_timeout=3,keep_alive_interval=1,keep_alive_max_attempt=5"
    launcher = [sys.executable, "-m", "torch.distributed.run", *flags, "--local-addr=127.0.0.1"]
    script = [TRAIN, *lab.arguments("run", *ENDLESS)]
    commands = [[*launcher, f"--rdzv-conf={timing},is_host={is_host}", *script] for is_host in (1, 0)]
    agents = [(command, {SHARED_STORE_VARIABLE: "1"}) for command in commands]

    def meanwhile(processes):
        wait_for(lambda: 2 in [ranks for _, ranks in starts_of(run)], str)
        count = len(starts_of(run))
        processes[1].send_signal(signal.SIGTERM)
        wait_for_starts(run, count + 1)
        (run.folder / "STOP").write(b"")

    codes, _ = logs_of(*agents, meanwhile=meanwhile)
    assert codes[0] == 0 and [ranks for _, ranks in starts_of(run)][-2:] == [2, 1]
    assert_no_step_was_lost(lab, run)


@slow
def test_a_short_soak_ends_with_the_bits_of_one_undisturbed_process(tmp_path):
    if reason := why_there_are_no_hosts():
        pytest.skip(reason)
    if not Path(MINIO).exists():
        pytest.skip("there is no minio program, which .ci/run installs")

    with Cluster(tmp_path, 3) as cluster:
        first, _, third = cluster.hosts
        job = soak.Job(cluster)
        job.spoil_the_store(first)
        job.kill_a_host(first)
        assert job.bring_back(first).lost_steps == 0
        job.freeze(third)
        job.wake(third)
        disturbed, calm = job.finish()

    assert_identical(disturbed, calm)
    failures = [event for event in read_events(disturbed.folder) if event.kind == "failure"]
    assert [event.host for event in failures] == ["node0", "node2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tiny", "--nnodes=2:3"], "need --rdzv-endpoint"),
        (["tiny", "--nnodes=3:2"], "MIN:MAX"),
        (["tiny", "--max-restarts", "5"], "no flag --max-restarts"),
        (["tiny", "--rdzv-endpoint=host:port"], "HOST:PORT"),
        (["tiny", "--wait-seconds=nan"], "above 0"),
        (["tiny", "--rdzv-only", "--rdzv-endpoint=localhost"], "takes no CONFIG"),
        ([], "needs a CONFIG"),
    ],
)
def test_a_mistaken_command_is_refused(cli, arguments, message):
    assert message in cli("launch", *arguments, code=2).err


def test_any_shard_size_fits_any_number_of_ranks(lab):
    for asked in (1, 2, 4, 8):
        config = lab.config(f"parallel={{strategy: hsdp, shard_size: {asked}}}")
        for ranks in range(1, 25):
            [layout] = allowed_layouts(config, ranks, node_size=4)
            assert ranks % layout.shards == 0 and layout.shards >= min(asked, ranks)
            assert all(ranks % size for size in range(asked, layout.shards))


def test_the_launcher_takes_exactly_the_numbers_of_nodes_that_the_degrees_fit(lab):
    model = lab.config("model={n_layers: 4, d_ff: 64, vocab_size: 256, moe: {n_experts: 12, top_k: 2}}").model
    chance = random.Random(0)
    for _ in range(50):
        degrees = {"pipeline": chance.choice([1, 3]), "tensor": chance.choice([1, 2])}
        degrees |= {"context": chance.choice([1, 2]), "expert": chance.choice([1, 2, 4, 6])}
        node_size = chance.choice([1, 2, 4, 8])
        multiple = nodes_multiple(ParallelConfig(**degrees), node_size)
        for nodes in range(1, 2 * multiple + 2):
            problem = Layout(nodes * node_size, 1, **degrees, has_experts=True).problem(model)
            assert (problem is None) == (nodes % multiple == 0), problem


@pytest.mark.parametrize(
    ("steps", "repeated"),
    [([7, 7, 7], 7), ([2, 8, 7, 8], 7), ([7, 7], None), ([7, 7, 9], None), ([7, None, 7], None), ([None] * 3, None)],
)
def test_three_attempts_at_one_step_are_a_repeated_fault(tmp_path, steps, repeated):
    for last in steps:
        note = attempts.StepNote(tmp_path)
        for step in range(1, (last or 0) + 1):
            note.write(step)
    assert attempts.last_steps(tmp_path) == steps and attempts.repeated_step(steps) == repeated


def record_of(*attempts_so_far):
    record = Record("here")
    steps = []
    for cause, host, step in attempts_so_far:
        steps.append(step)
        record.add(Failure(cause, "", host=host) if cause else None, steps)
    return record


@pytest.mark.parametrize(
    ("failures", "leaves", "advice"),
    [
        ([("device", "here", 5)], True, None),
        ([("device", "there", 5)], False, None),
        ([("hang", "here", 5)], False, None),
        ([("hang", "here", 5), ("hang", "here", 50)], False, None),
        ([("hang", "here", 5), (None, None, 5)], True, None),
        ([("bug", "here", 5), ("bug", "here", 5)], False, None),
        ([("mistake", "here", None)], False, "stop"),
        ([("bug", "here", 5), ("repeated", None, None)], False, "stop"),
        ([("hang", "there", 5), ("repeated", None, None)], False, "retry"),
        ([("store", None, None)] * MOST_FRUITLESS_ATTEMPTS, False, "retry"),
        ([("silence", "there", 10 * n) for n in range(50)], False, None),
    ],
)
def test_what_a_node_does_after_a_failure(failures, leaves, advice):
    record = record_of(*failures)
    outcome = record.ending()
    assert (record.blames_this_host(), outcome and outcome.advice) == (leaves, advice)


def test_a_store_that_fails_is_worth_another_try_unless_it_denies_or_never_worked():
    job = Job(None, 0, [Member("here", "", "", 0, 0)])
    assert failure_from(StorageError("503"), job, 3).is_worth_retrying
    assert not failure_from(StorageError("no such bucket"), job, None).is_worth_retrying
    assert not failure_from(DeniedError("403"), job, 3).is_worth_retrying

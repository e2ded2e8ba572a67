"""A job that fails says once which rank failed, where and when."""

import pickle
import re
import signal
import socket
import sys
import time

import psutil
import pytest

from olmo_train import Trainer
from olmo_train.job import watchdog
from olmo_train.job.failure import Report, diagnose, failure_from
from olmo_train.job.launch import Job, Member
from olmo_train.job.pace import LEAST_SECONDS, LONGEST_SECONDS, Pace
from olmo_train.job.stacks import CodeLocation
from tests.support import faults
from tests.support.hosts import wait_for
from tests.support.jobs import PATIENT, TRAIN, error_lines, finish, logs_of, srun
from tests.support.layouts import slow
from tests.support.ranks import torchrun

HOST = socket.gethostname()
TIMEOUT = "parallel.timeout=10"


@slow
@pytest.mark.parametrize(
    ("fault", "rank", "said"),
    [
        ("plug-in", 1, r"is stuck at step 6, training, in wait_for_ever \(faults.py:"),
        ("loader", 0, r"is stuck at step \d+, training, in __next__ \(olmo_train/data/loader.py:"),
        ("collective", 0, r"is stuck at step 6, training, in torch's barrier, .*faults.py:"),
        ("disk", 1, r"is stuck at step 12, saving, in wait_for_ever"),
        ("SIGSTOP", 1, "went silent at step 6"),
        ("GIL", 0, "went silent at step 6"),
    ],
)
def test_a_hang_is_one_line_that_names_the_rank(lab, fault, rank, said):
    arguments = lab.arguments("run", TIMEOUT, "data.prefetch=2", *faults.overrides(fault, rank=rank))
    codes, output = finish(torchrun(2, *PATIENT, TRAIN, *arguments))
    [line] = error_lines(output)
    assert codes == [1] and re.match(f"error: rank {rank} on {HOST} {said}", line), output
    assert re.search(rf"Root Cause.*\n(.*\n){{1,3}} +rank +: {rank} ", output), "torchrun must name the same rank"
    has_python_stacks = "(most recent call first):\n  File" in output
    assert has_python_stacks == (fault == "GIL")  # No other thread of it can write a file.

    [folder] = (lab.folder / "run/failures").iterdir()
    assert str(folder) in line
    for live_rank in [1 - rank] if "silent" in said else [0, 1]:
        assert "MainThread (most recent call last)" in (folder / f"stacks_{live_rank}.txt").read_text()
        assert pickle.loads((folder / f"flight_recorder_{live_rank}").read_bytes())["entries"]


@slow
def test_a_frozen_rank_is_named_although_it_hosts_the_store(lab):
    note = {"OLMO_TRAIN_FAILURE_FILE": str(lab.folder / "failure")}
    tasks = srun([sys.executable, TRAIN, *lab.arguments("run", TIMEOUT, *faults.overrides("SIGSTOP", rank=0))], 3)
    codes, output = finish(*((command, environment | note) for command, environment in tasks))
    [line] = error_lines(output)
    assert line.startswith(f"error: rank 0 on {HOST} went silent at step 6")
    assert codes == [-signal.SIGKILL, 1, 1]
    assert (lab.folder / "failure").read_text() == f"retry {HOST}\n"


STALLED_START = """
import os, sys, pathlib
import torch.distributed as dist
from olmo_train.cli import main

start = dist.init_process_group

def stalled(*arguments, **options):
    pathlib.Path(__file__).with_suffix("." + os.environ["RANK"]).touch()
    if os.environ["RANK"] == "1":
        options["store"].wait(["a key that nobody sets"])
    start(*arguments, **options)

dist.init_process_group = stalled
main(["train", *sys.argv[1:]])
"""


@slow
def test_a_stalled_start_ends_at_the_timeout(lab):
    (lab.folder / "stalled.py").write_text(STALLED_START)
    codes, output = finish(*srun([sys.executable, lab.folder / "stalled.py", *lab.arguments("run", TIMEOUT)]))
    [line] = error_lines(output)
    assert codes == [1, 1] and f"rank 1 on {HOST} is stuck during start-up, connecting, in stalled" in line


@slow
def test_a_stalled_start_ends_at_a_signal(lab):
    def terminate(processes):
        wait_for(lambda: len(list(lab.folder.glob("stalled.[01]"))) == 2, str)
        time.sleep(1)  # Both are then inside torch's C++, where Python runs no handler.
        processes[0].terminate()

    (lab.folder / "stalled.py").write_text(STALLED_START)
    codes, output = finish(
        *srun([sys.executable, lab.folder / "stalled.py", *lab.arguments("run")]), meanwhile=terminate
    )
    assert codes == [0, 0] and output == "Stopped during start-up by a signal\n"


@slow
def test_a_rank_that_never_starts_is_named(lab):
    codes, output = finish(srun([sys.executable, TRAIN, *lab.arguments("run", TIMEOUT)], tasks=3)[0])
    assert codes == [1] and output == "error: ranks 1-2 did not start within 15 s\n"


def two_agents(lab, *overrides_by_node):
    launcher = torchrun(1, "--nnodes=2")
    return [[*launcher, f"--node-rank={n}", TRAIN, *lab.arguments("run", o)] for n, o in enumerate(overrides_by_node)]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lr=0.02", f"but optim.lr differs. rank 0 on {HOST}: 0.01; rank 1 on {HOST}: 0.02"),
        pytest.param("optim.lrr=1", "did you mean optim.lr?", marks=slow),
    ],
)
def test_one_nodes_mistake_shows_in_every_log_and_writes_nothing(lab, override, message):
    codes, logs = logs_of(*two_agents(lab, "optim.lr=0.01", override))
    assert codes == [1, 1] and not (lab.folder / "run").exists()
    for log in logs:
        [line] = error_lines(log)
        assert message in line


@slow
def test_a_job_that_is_suspended_as_a_whole_goes_on(lab):
    def suspend(processes):
        wait_for((lab.folder / "run/step4").exists, str)
        for action in ("suspend", "resume"):
            for process in processes:
                getattr(psutil.Process(process.pid), action)()
            time.sleep(20 if action == "suspend" else 0)

    options = (TIMEOUT, *faults.overrides("slow", rank=0, seconds=4))
    codes, output = finish(*srun([sys.executable, TRAIN, *lab.arguments("run", *options)]), meanwhile=suspend)
    assert codes == [0, 0], output


@pytest.fixture
def pace(monkeypatch):
    """A rank under `auto` on an idle machine. `pace.take(seconds, activity)` is a piece of its work."""
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr("os.getloadavg", lambda: (0, 0, 0))
    pace = Pace()
    pace.timeout = "auto"

    def take(seconds, activity="training"):
        pace.progress(activity)
        clock[0] += seconds

    pace.take = take
    return pace


def seconds_to_trip(pace, activity="training", position=lambda second: "one place", **options):
    pace.progress(activity)
    for second in range(1, 10_000):
        pace.tick(1, position(second))
        if pace.is_overdue(**options):
            return second
    return None


def test_the_limit_follows_the_runs_own_steps(pace):
    pace.take(60, "warming up")
    pace.take(2)
    assert seconds_to_trip(pace) == pytest.approx(LEAST_SECONDS["training"], abs=2)
    pace.take(30)
    assert seconds_to_trip(pace) == pytest.approx(300, abs=2)


def test_a_slow_first_step_gives_the_second_room(pace):
    pace.take(90, "warming up")
    assert seconds_to_trip(pace) == pytest.approx(900, abs=2)


def test_saving_evaluating_a_store_a_busy_machine_and_code_that_moves_get_room(pace, monkeypatch):
    for _ in range(3):
        pace.take(1)
    assert min(seconds_to_trip(pace, activity) for activity in ("saving", "evaluating", "warming up")) > 500
    assert seconds_to_trip(pace, uses_a_remote_store=True) > 500
    assert seconds_to_trip(pace, position=lambda second: second) == LONGEST_SECONDS + 1
    assert seconds_to_trip(pace, position=lambda second: second % 5) < 110  # a loop
    monkeypatch.setattr("os.getloadavg", lambda: (4 * psutil.cpu_count(), 0, 0))
    assert seconds_to_trip(pace) > 390


def test_the_users_timeout_holds_for_all_but_a_start_that_moves_on(pace):
    pace.timeout = 20.0
    assert seconds_to_trip(pace, "saving", position=lambda second: second) == 21
    assert seconds_to_trip(pace, "starting", position=lambda second: min(second, 50)) == 71


@pytest.mark.parametrize("timeout", ["auto", 300])
def test_a_step_of_many_micro_batches_may_outlast_any_limit(lab, timeout):
    """As when one card replays a step of hundreds. Here each of 12 micro-batches counts as 200 s."""
    trainer = Trainer(lab.config(f"parallel.timeout={timeout}", "train={duration: 1, micro_batch_size: 1}"))
    overdue = []

    def take_long(module, inputs):
        for _ in range(200):
            watcher.pace.tick(1, "one place")
        overdue.append(watcher.pace.is_overdue())

    trainer.model.register_forward_pre_hook(take_long)
    with watchdog.watching() as watcher:
        watcher.stop()  # Its thread would end this process.
        trainer.fit()
    assert overdue == [False] * 12


JOB = Job(None, 0, [Member(f"node{rank // 2}", "", "", 0, 0) for rank in range(6)])


def report(rank, place="all_gather", is_waiting=True, issued=9):
    return Report(rank, "training", 7, 100, CodeLocation(place, is_waiting, False), {"0": issued})


def test_among_gpu_ranks_that_are_held_up_anywhere_the_one_that_is_behind_is_named():
    reports = [report(rank, f"launch {rank}", is_waiting=False) for rank in range(5)]
    failure = diagnose(JOB, [*reports, report(5, "launch 0", is_waiting=False, issued=8)])
    assert (failure.rank, failure.host, failure.step) == (5, "node2", 7)


def test_no_host_is_blamed_for_what_all_share():
    failure = diagnose(JOB, [report(rank) for rank in range(6)])
    assert failure.host is None and failure.is_worth_retrying
    assert failure.message.startswith("ranks 0-5 on node0, node1, node2 are all stuck at step 7")


def test_a_host_that_hears_from_no_other_blames_itself():
    assert diagnose(JOB, [report(rank) for rank in range(4)]).message.startswith("ranks 4-5 on node2 went silent")
    assert diagnose(JOB, [report(0), report(1)]).host == "node0"


@pytest.mark.parametrize(
    ("error", "retries"),
    [
        (RuntimeError("HIP error: unspecified launch failure"), True),
        (RuntimeError("CUDA error: out of memory"), False),
        (ZeroDivisionError(), False),
    ],
)
def test_only_a_devices_fault_is_worth_another_try(error, retries):
    assert failure_from(error, JOB, 3).is_worth_retrying == retries

"""Whole jobs, launched as users launch them."""

import signal
import socket
import subprocess
import sys
from functools import partial

import pytest

from olmo_train.job import signals
from olmo_train.job.launch import first_host
from tests.support.hosts import wait_for
from tests.support.jobs import PATIENT, TRAIN, finish, srun
from tests.support.lab import Lab, assert_identical
from tests.support.meddling import after_step
from tests.support.ranks import ROOT, torchrun

FAULTY = ROOT / "tests/support/faulty_train.py"
SIGNALLED_AT_START = """
import os, signal, sys
from olmo_train.cli import main, ranks

load_torch = ranks.load_torch
ranks.load_torch = lambda: (os.environ["SLURM_PROCID"] == "1" and signal.raise_signal(signal.SIGTERM), load_torch())
main(["train", *sys.argv[1:]])
"""


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("undisturbed")).train("run", ranks=2)


@pytest.mark.ci_only
def test_two_agents_consume_exactly_the_global_batch(lab, undisturbed):
    command = torchrun(1, "--nnodes=2", "-m", "olmo_train", "train", *lab.arguments("run"))
    codes, output = finish(*([*command[:3], f"--node-rank={node}", *command[3:]] for node in range(2)))
    assert codes == [0, 0], output
    assert_identical(lab.run("run"), undisturbed)


def test_srun(lab, undisturbed):
    codes, output = finish(*srun([sys.executable, TRAIN, *lab.arguments("run")]))
    assert codes == [0, 0], output
    assert_identical(lab.run("run"), undisturbed)


@pytest.mark.parametrize(("nodes", "first"), [("a", "a"), ("nid[001-004,009],x", "nid001"), ("r[1-2]n[03,5]", "r1n03")])
def test_slurm_node_lists(nodes, first):
    assert first_host(nodes) == first


def test_a_mistake_is_printed_once_and_every_rank_exits_2(lab):
    codes, output = finish(*srun([sys.executable, TRAIN, *lab.arguments("run", "train.global_batch_size=0")]))
    assert codes == [2, 2] and output == "error: train.global_batch_size must be above 0, not 0\n"


@pytest.mark.parametrize(
    "fault",
    [
        "SIGUSR1 to the launcher",
        pytest.param("SIGINT to the launcher", marks=pytest.mark.ci_only),
        pytest.param("SIGHUP", marks=pytest.mark.ci_only),
    ],
)
def test_a_signal_saves_and_the_resume_is_exact(lab, undisturbed, fault):
    codes, output = finish(torchrun(2, *PATIENT, FAULTY, fault, *lab.arguments("run")))
    stopped_at = lab.run("run").steps[-1]
    assert f"Stopped at step {stopped_at} by a signal" in output and 6 <= stopped_at <= 8, output
    assert codes == [0] or "launcher" in fault
    assert_identical(lab.train("run", ranks=2), undisturbed)


def test_a_signal_to_one_rank_during_start_up_ends_the_job_cleanly_and_asks_for_a_requeue(lab):
    (lab.folder / "slow.py").write_text(SIGNALLED_AT_START)
    note = {"OLMO_TRAIN_REQUEUE_FILE": str(lab.folder / "requeue")}
    jobs = srun([sys.executable, lab.folder / "slow.py", *lab.arguments("run")])
    codes, output = finish(*((command, environment | note) for command, environment in jobs))
    assert codes == [0, 0] and output == "Stopped at step 0 by a signal\n" and (lab.folder / "requeue").exists()


def test_a_compilers_process_outlives_the_signal_that_slurm_sends_to_a_whole_step():
    child = "import os, signal; os.kill(os.getpid(), signal.SIGUSR1); os.kill(os.getppid(), signal.SIGUSR1)"
    with signals.noting(*signals.SCHEDULER_SIGNALS), signals.hidden_from_children():
        subprocess.run([sys.executable, "-c", child], check=True)
        wait_for(signals.received, str, seconds=10)
    assert not signals.received()


def test_a_run_under_nohup_goes_on_ignoring_a_hangup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with signals.noting(*signals.SCHEDULER_SIGNALS):
        signal.raise_signal(signal.SIGHUP)
        assert not signals.received()
    signal.signal(signal.SIGHUP, previous)


@pytest.mark.ci_only
def test_one_ranks_exception_ends_the_job_and_is_shown(lab):
    codes, output = finish(torchrun(2, *PATIENT, FAULTY, "raise", *lab.arguments("run")))
    assert codes == [1] and output.count("ZeroDivisionError: the fault on rank 1") == 1, output
    assert f"error: rank 1 on {socket.gethostname()} failed at step" in output and "rank 0 on" not in output


@pytest.mark.ci_only
def test_torchrun_restarts_a_killed_rank_and_the_run_goes_on(lab, undisturbed):
    codes, output = finish(torchrun(2, "--max-restarts=1", FAULTY, "SIGKILL", *lab.arguments("run")))
    assert codes == [0] and "Resuming from" in output, output
    assert_identical(lab.run("run"), undisturbed)


def test_the_time_limit_stops_all_ranks_on_one_step(lab, undisturbed):
    assert lab.train("run", "train.time_limit_minutes=1e-9", ranks=2).steps == [2]
    assert_identical(lab.train("run", ranks=2), undisturbed)


def test_a_stop_file_stops_the_run_and_keeps_it_stopped(lab, capfd):
    write_the_file = partial(after_step, 2, lambda _: (lab.folder / "run/STOP").touch())
    run = lab.train("run", "train.duration=1e6", "checkpoint.every=null", meddle=write_the_file)
    assert run.steps == run.column("step")[-1:] and "by the STOP file" in capfd.readouterr().err
    assert lab.train("run", "train.duration=1e6").steps == run.column("step")[-1:]
    assert "delete it to go on" in capfd.readouterr().err

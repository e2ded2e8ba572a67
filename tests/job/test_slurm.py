"""The shipped job scripts, under a real Slurm. A job takes two of its three nodes, or all with a spare."""

import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from olmo_train.data.prepare import PrepareOptions, prepare
from olmo_train.job.events import read_events
from tests.support import faults
from tests.support.hosts import Cluster, wait_for
from tests.support.lab import Lab, assert_identical
from tests.support.ranks import ROOT
from tests.support.slurm import Slurm, why_slurm_cannot_start

pytestmark = pytest.mark.ci_only
RESOURCES = ("--ntasks-per-node=1", "--gpus-per-node=0", "--cpus-per-task=2")
STEPS = 60


@pytest.fixture(scope="module")
def slurm():
    if reason := why_slurm_cannot_start():
        pytest.skip(reason)
    # pytest's own paths are too long for a socket.
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), 3) as cluster:
        yield Slurm(cluster)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("slurm"))
    prepare([f"{ROOT}/LICENSE", f"{ROOT}/README.md"], f"{lab.folder}/text", PrepareOptions("bytes"))
    lab.file.write_text(
        lab.file.read_text().replace("/tokens/", "/text/").replace("duration: 12", f"duration: {STEPS}")
    )
    return lab


OPTIONS = ("model.dropout=0.1", "checkpoint.every=null", "train={compile: false, same_bits: true, micro_batch_size: 2}")


@pytest.fixture(scope="module")
def undisturbed(lab):
    return lab.train("undisturbed", *OPTIONS)


class Job:
    def __init__(self, slurm, lab, script, name, *overrides, nodes=2, **environment):
        self.slurm, self.run, self._log = slurm, lab.run(name), lab.folder / f"{name}.log"
        command = ["sbatch", "--parsable", "--comment=ours", f"--nodes={nodes}", *RESOURCES, f"--output={self._log}"]
        command.append(f"scripts/slurm/{script}.sbatch")
        self.id = slurm.run(*command, *lab.arguments(name, *OPTIONS, *overrides), **environment)

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def wait_for_a_step(self):
        wait_for(lambda: self.state() == "FAILED" or "loss" in self.log(), self.log)

    def state(self):
        facts = self.slurm.facts(self.id)
        if facts["JobState"] == "PENDING" and facts["Reason"] == "BeginTime":  # Slurm holds a requeued job a while.
            time.sleep(2)
            self.slurm.run("scontrol", "update", f"JobId={self.id}", "StartTime=now", check=False)
        return facts["JobState"]

    def signal(self, *options):
        self.slurm.run("scancel", *options, self.id)

    def end(self):
        ended = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
        wait_for(lambda: self.state() in ended, self.log)
        facts = self.slurm.facts(self.id)
        return facts["JobState"], int(facts["Restarts"])


@pytest.mark.parametrize(("script", "signal"), [("nvidia", "USR1"), ("mi250x", "TERM")])
def test_a_signalled_job_saves_requeues_and_ends_with_the_undisturbed_bits(slurm, lab, undisturbed, script, signal):
    pause = faults.overrides("slow", step=3, rank=0, seconds=4)  # Or a fast machine may finish before the signal.
    job = Job(slurm, lab, script, f"{script} $(id)", *pause)
    job.wait_for_a_step()
    assert {task.environ()["SLURM_CPUS_PER_TASK"] for task in slurm.tasks()} == {"2"}
    job.signal(f"--signal={signal}")
    assert job.end() == ("COMPLETED", 1), job.log()
    stopped_at, last = job.run.steps
    assert f"Stopped at step {stopped_at} by a signal" in job.log() and last == STEPS
    assert_identical(job.run, undisturbed)


def test_a_signal_during_start_up_requeues_and_a_cancelled_job_saves_and_stays_cancelled(slurm, lab):
    job = Job(slurm, lab, "nvidia", "early", "train.duration=1e6")
    wait_for(lambda: sum(task.num_threads() > 1 for task in slurm.tasks()) >= 2, job.log)
    job.signal("--signal=USR1")
    job.wait_for_a_step()
    assert job.log().count("left the job on a signal") == 2
    job.signal()
    assert job.end() == ("CANCELLED", 1)
    assert f"Stopped at step {job.run.steps[-1]} by a signal" in job.log()


def test_a_mistake_is_shown_once_and_never_retried(slurm, lab):
    job = Job(slurm, lab, "nvidia", "mistaken", "optim.lrr=1")
    assert job.end() == ("FAILED", 0)
    assert job.log().count("did you mean optim.lr?") == 1


def ranks_of_each_start(job):
    return [event.ranks for event in read_events(job.run.folder) if event.kind == "start"]


def test_a_job_that_cannot_do_without_a_faulty_host_is_queued_again_without_it(slurm, lab, undisturbed):
    options = ("checkpoint.every=20", *faults.overrides("device", step=50, host="node1"))
    job = Job(slurm, lab, "nvidia", "too few", *options, OLMO_TRAIN_MIN_NODES="2")
    assert job.end() == ("COMPLETED", 1), job.log()
    assert "the last 3 attempts all failed at step 50" in job.log()
    assert slurm.facts(job.id)["ExcNodeList"] == "node1"
    assert slurm.run("squeue", "--noheader", "--states=all", f"--jobs={job.id}", "--format=%k") == "ours [retries: 1]"
    assert_identical(job.run, undisturbed)


def test_the_retries_are_counted(slurm, lab):
    options = faults.overrides("SIGKILL", step=2, rank=0)
    job = Job(slurm, lab, "nvidia", "hopeless", *options, nodes=1, OLMO_TRAIN_MAX_RETRIES="0")
    assert job.end() == ("FAILED", 0) and "Not retrying" in job.log(), job.log()


def test_a_job_goes_on_with_its_spare_and_then_with_fewer_nodes(slurm, lab):
    """The batch host's device fails, and it goes on hosting the rendezvous. This test leaves a node dead."""
    options = ("train.duration=1e5", "checkpoint.recovery_seconds=1")
    fault = faults.overrides("device", step=5, host="node0")
    job = Job(slurm, lab, "nvidia", "shrinking", *options, *fault, nodes=3, OLMO_TRAIN_SPARE_NODES="1")
    # Only the job with the spare gets to step 10. Without a checkpoint, the next one would have nothing to resume.
    wait_for(lambda: "for recovery" in job.log().partition("step 10/")[2], job.log)
    assert ranks_of_each_start(job)[-1] == 2

    slurm.cluster.hosts[2].kill()
    wait_for(lambda: "Resuming" in job.log().partition("went silent")[2], job.log)
    wait_for(lambda: "down" in slurm.run("sinfo", "--noheader", "--nodes=node2", "--format=%T"), job.log)
    (job.run.folder / "STOP").write(b"")
    assert job.end() == ("COMPLETED", 0), job.log()
    assert "by the STOP file" in job.log() and ranks_of_each_start(job)[-1] == 1
    assert_identical(job.run, lab.train("alone", *OPTIONS, *options, f"train.stop_at={job.run.steps[-1]}"))


def test_the_mi250x_script_names_the_network_and_binds_each_task_beside_its_die(tmp_path):
    for program, text in {"srun": 'env; echo "ARGUMENTS=$*"; exit 138', "squeue": "echo COMPLETING"}.items():
        (tmp_path / program).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / program).chmod(0o755)
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "2", "SLURM_NTASKS_PER_NODE": "8"}
    environment = job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    lines = subprocess.check_output(["bash", "scripts/slurm/mi250x.sbatch"], cwd=ROOT, env=environment, text=True)
    settings = dict(line.split("=", 1) for line in lines.splitlines())

    assert settings["NCCL_NET"] == "OFI"
    masks = [int(mask, 16) for mask in re.search(r"--cpu-masks=(\S+)", settings["ARGUMENTS"])[1].split(",")]
    first_cores = [49, 57, 17, 25, 1, 9, 33, 41]  # from LUMI's guide
    assert masks == [0b1111111 << core for core in first_cores]

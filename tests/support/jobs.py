"""Whole jobs on this host, launched as users launch them."""

import os
import subprocess
import tempfile

from torch.distributed.run import get_args_parser

from tests.support.ranks import ROOT, free_port, kill_tree

TRAIN = ROOT / "scripts/train.py"
PATIENT = ["--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGUSR1"]
if "--shutdown-timeout" in get_args_parser().format_help():
    PATIENT.append("--shutdown-timeout=600")


def logs_of(*jobs, meanwhile=lambda processes: None):
    """Each job is a command, or a command and its environment. Returns their exit codes and their logs."""
    jobs = [job if isinstance(job, tuple) else (job, {}) for job in jobs]
    files = [tempfile.TemporaryFile("w+") for _ in jobs]  # noqa: SIM115
    processes = [
        subprocess.Popen(command, env=os.environ | environment, stdout=file, stderr=file)
        for (command, environment), file in zip(jobs, files, strict=True)
    ]
    try:
        meanwhile(processes)
        for process in processes:
            process.wait(timeout=240)
    finally:
        logs = []
        for process, file in zip(processes, files, strict=True):
            kill_tree(process)
            with file:
                file.seek(0)
                logs.append(file.read())
        print(*logs)  # pytest shows it if the test fails.
    return [process.returncode for process in processes], logs


def finish(*jobs, **options):
    """Returns the exit codes, and all output as one text."""
    codes, logs = logs_of(*jobs, **options)
    return codes, "".join(logs)


def srun(command, tasks=2):
    """Returns the jobs that are the tasks of a step on one node."""
    step = {"SLURM_STEP_NUM_TASKS": str(tasks), "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": str(free_port())}
    return [(command, step | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}) for rank in range(tasks)]


def error_lines(log):
    return [line for line in log.splitlines() if line.startswith("error: ")]

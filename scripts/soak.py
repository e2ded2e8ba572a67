"""Kills a 2-rank run on S3 again and again, restarts it on an empty disk, and compares it with an undisturbed run.

The store is the one that boto3's standard settings name. Everything goes to a new folder under URL.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from olmo_train.checkpoint.manifest import read_manifest, saved_steps, step_folder, step_folders
from olmo_train.storage import Location, locate

SAVE_EVERY = 4
COMPARED = ("step", "train/CrossEntropyLoss", "optim/total_grad_norm", "optim/learning_rate_group0")


def launch(run: Location, steps: int, disk: str) -> subprocess.Popen:
    """`disk` is the working folder, the cache and the temporary folder."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    train = ["--nproc-per-node=2", Path(__file__).with_name("train.py").resolve(), "tiny", f"save_folder={run.url}"]
    data = [f"data.paths={run.parent.url}/tokens.npy", "data.dtype=uint16", f"train.duration={steps}"]
    settings = ["model.dropout=0.1", "log.every=1", f"checkpoint={{every: {SAVE_EVERY}, keep: 2}}"]
    environment = os.environ | {"TMPDIR": disk, "XDG_CACHE_HOME": disk, "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([*torchrun, *train, *data, *settings], cwd=disk, env=environment, stdout=subprocess.PIPE)


def finish(run: Location, steps: int) -> None:
    with TemporaryDirectory() as disk:
        (job := launch(run, steps, disk)).communicate()
        if job.returncode:
            raise SystemExit(f"{run} failed")


def kill_once(run: Location, steps: int, chance: random.Random) -> bool:
    """Returns whether the kill left a save half done."""
    newest = max(saved_steps(run), default=0)
    # A kill follows the first file of one of the next two saves: at once, or some steps later.
    target, delay = newest + SAVE_EVERY * chance.randint(1, 2), chance.choice([0, 0, chance.uniform(0, 0.2)])
    files = step_folder(run, target).children
    with TemporaryDirectory() as disk:
        before, job = files(), launch(run, steps, disk)
        try:
            job.stdout.readline()  # Its first step. Polling the store before that would only slow start-up.
            while files() in ({}, before) and max(saved_steps(run), default=0) < target:
                if job.poll() is not None:
                    raise SystemExit(f"{run} ended before its kill")
                time.sleep(0.01)
            time.sleep(delay)
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [job, *psutil.Process(job.pid).children(recursive=True)]:
                    process.kill()
            job.wait()
    return step_folders(run) != saved_steps(run)


def outcome(run: Location, steps: int) -> tuple[list[list[float]], dict[str, str]]:
    rows = map(json.loads, (run / "metrics.jsonl").read().splitlines())
    files = read_manifest(step_folder(run, steps)).files
    digests = {name: record.sha256 for name, record in files.items() if name.endswith(".safetensors")}
    return [[row[key] for key in COMPARED] for row in rows], digests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", metavar="URL", help="s3://bucket/prefix")
    parser.add_argument("--kills", type=int, default=20, help="default 20")
    parser.add_argument("--steps", type=int, default=400, help="enough to outlast the kills (default 400)")
    parser.add_argument("--seed", type=int, default=0, help="decides the moments (default 0)")
    args = parser.parse_args()
    folder, steps = locate(args.url) / f"soak-{uuid.uuid4().hex[:8]}", args.steps
    (folder / "tokens.npy").write(
        (np.random.default_rng(0).integers(1, 5, 20_000).cumsum() % 257).astype("<u2").tobytes()
    )
    chance = random.Random(args.seed)
    mid_save = sum(kill_once(folder / "killed", steps, chance) for _ in range(args.kills))
    for name in ("killed", "undisturbed"):
        finish(folder / name, steps)
    if outcome(folder / "killed", steps) != outcome(folder / "undisturbed", steps):
        raise SystemExit(f"The two runs in {folder} differ")
    print(
        f"After {args.kills} kills, {mid_save} of them mid-save, all {steps} steps and the final state are identical."
    )


if __name__ == "__main__":
    main()

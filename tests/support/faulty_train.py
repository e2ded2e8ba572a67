"""scripts/train.py, with rank 1 made to misbehave at step 6 in the way that the first argument names."""

import os
import signal
import sys
import time

from olmo_train.cli import main
from olmo_train.cli.ranks import load_torch

load_torch()
from olmo_train import Trainer  # noqa: E402

fault, train_step = sys.argv[1], Trainer.train_step


def misbehave(trainer, votes):
    if trainer.world.rank == 1 and trainer.progress.step == 5 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        if fault == "raise":
            raise ZeroDivisionError("the fault on rank 1")
        trainer._checkpoints.writer.wait_briefly(60)  # Or a kill may come before step 4 is saved.
        os.kill(os.getppid() if "launcher" in fault else os.getpid(), getattr(signal, fault.split()[0]))
        time.sleep(1)  # for the launcher to pass it on
    return train_step(trainer, votes)


Trainer.train_step = misbehave
main(["train", *sys.argv[2:]])

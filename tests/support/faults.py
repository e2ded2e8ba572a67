"""A plug-in that makes one rank misbehave at one step, as `extra` says: {fault, rank, step, host}."""

import ctypes
import os
import signal
import socket
import time

import torch
import torch.distributed as dist

from olmo_train import Callback, register
from olmo_train.data import loader
from olmo_train.storage import LocalLocation


def wait_for_ever(*arguments):
    time.sleep(600)


def stall_the_disk(trainer):
    LocalLocation.write_new = wait_for_ever


def stall_the_loader(trainer):
    loader.read_batch = wait_for_ever


def lose_the_device(trainer):
    raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")


FAULTS = {
    "plug-in": wait_for_ever,
    "loader": stall_the_loader,
    "disk": stall_the_disk,
    "collective": lambda trainer: dist.barrier(trainer.world.background.group),
    "GIL": lambda trainer: ctypes.PyDLL(None).sleep(600),
    "SIGSTOP": lambda trainer: os.kill(os.getpid(), signal.SIGSTOP),
    "SIGKILL": lambda trainer: os.kill(os.getpid(), signal.SIGKILL),
    "device": lose_the_device,
    "slow": lambda trainer: time.sleep(trainer.config.extra["seconds"]),
}


@register("callback", "fault")
class Fault(Callback):
    def before_update(self, trainer):
        extra = trainer.config.extra
        is_here = extra["host"] == socket.gethostname() if "host" in extra else extra["rank"] == trainer.world.rank
        if is_here and trainer.progress.step == extra["step"]:
            FAULTS[extra["fault"]](trainer)


def overrides(fault, step=6, **where):
    settings = ", ".join(f"{key}: {value}" for key, value in where.items())
    return f"plugins=[{__file__}]", "callbacks=[{name: fault}]", f"extra={{fault: {fault}, step: {step}, {settings}}}"

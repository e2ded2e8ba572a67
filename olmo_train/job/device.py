"""Picks this rank's device, and never a CPU where a GPU was meant."""

import os
import shutil
import subprocess
from pathlib import Path

import torch
import torch.distributed as dist

from olmo_train.base.console import warn
from olmo_train.base.errors import UserError, require

# Slurm sets these for a job with GPUs: the first kind is a count, and the second a list of devices.
_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS")
_LISTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
# Other schedulers, and Kubernetes' device plug-in, name the job's devices in these.
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_CONTAINER_LIST = "NVIDIA_VISIBLE_DEVICES"
# NVIDIA's images say `all` on any host, with or without a card.
_NO_DEVICES = ("", "-1", "none", "void", "nodevfiles", "all")


def granted_gpus() -> str | None:
    """Return the variable that shows that this job was given GPUs, if it was."""
    for name in _COUNTS:
        count = os.environ.get(name, "").rpartition(":")[2]  # It may be `mi250:8`.
        if count.isdecimal() and int(count) > 0:
            return f"{name}={os.environ[name]}"
    for name in (*_LISTS, *_MASKS, _CONTAINER_LIST):
        if os.environ.get(name, "").strip().lower() not in _NO_DEVICES:
            return f"{name}={os.environ[name]}"
    return None


def installed_gpus() -> str | None:
    """Return the maker of this host's GPUs, if it has any."""
    if any(Path("/dev").glob("nvidia[0-9]*")) or _lists_a_gpu("nvidia-smi", "--list-gpus"):
        return "NVIDIA"
    if Path("/dev/kfd").exists() or _lists_a_gpu("rocm-smi", "--showid"):
        return "AMD"
    return None


def _lists_a_gpu(*command: str) -> bool:
    if not shutil.which(command[0]):
        return False
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10)
    except subprocess.TimeoutExpired:
        return True  # A driver is there, and hangs.
    return listing.returncode == 0 and "GPU" in listing.stdout


def torch_build() -> str:
    if torch.version.hip:
        return f"torch {torch.__version__}, built for ROCm {torch.version.hip}"
    if torch.version.cuda:
        return f"torch {torch.__version__}, built for CUDA {torch.version.cuda}"
    return f"torch {torch.__version__}, built for CPUs only"


def _why_unseen() -> str:
    hidden = [name for name in _MASKS if os.environ.get(name, "0").strip() in ("", "-1")]
    masks = f" {hidden[0]} is set to hide them all." if hidden else ""
    return (
        f"{torch_build()}, sees none.{masks} AMD cards need a ROCm build of torch, and NVIDIA cards a CUDA build no "
        "newer than their driver: pip install the one that pytorch.org lists for them (see docs/cluster.md). "
        "To train on the CPU, set train.device=cpu"
    )


def pick_device(wanted: str) -> torch.device:
    """Return this rank's device, and make it torch's current one. `wanted` is `train.device`."""
    if wanted == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return _own_gpu()

    require(wanted != "gpu", f"train.device asks for a GPU, but {_why_unseen()}")
    if granted := granted_gpus():
        raise UserError(f"this job was given GPUs ({granted}), but {_why_unseen()}")
    if maker := installed_gpus():
        warn(f"computing on the CPU: this host has {maker} GPUs, but {_why_unseen()}")
    return torch.device("cpu")


def _own_gpu() -> torch.device:
    index = int(os.environ.get("LOCAL_RANK", 0))
    count = torch.cuda.device_count()
    if count == 1 and not dist.is_torchelastic_launched():
        index = 0  # Under `srun --gpus-per-task=1`, each task sees only its own GPU.
    require(index < count, f"there are more ranks on this node than its {count} GPUs; lower --nproc-per-node")
    try:
        torch.cuda.set_device(index)
        torch.cuda.get_device_name(index)
    except RuntimeError as error:
        raise UserError(f"GPU {index} does not work under {torch_build()}: {str(error).splitlines()[0]}") from None
    return torch.device("cuda", index)

"""Asks the machine at hand what it can do, and sets it up for training."""

import ctypes
import gc
import math
import os
import platform
import re
import resource
import shutil
import subprocess
import sys
import time
from itertools import combinations

import psutil
import torch
import torch._functorch.config
import torch.distributed as dist
import torch.utils.deterministic

from olmo_train.base.console import say, warn
from olmo_train.job.cards import Machine, find_card
from olmo_train.job.world import World


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # oneDNN also claims bf16 where it only emulates it, many times slower than fp32.
    features = torch.cpu.get_capabilities()
    has_instructions = features.get("avx512_bf16") or features.get("amx_bf16")
    return bool(has_instructions) and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def has_float8(device: torch.device) -> bool:
    """Return whether the device is a CPU, or has float8 units: sm89 and gfx942 do, and all later ones."""
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= ((9, 4) if torch.version.hip else (8, 9))


def has_compiler(device: torch.device) -> bool:
    name, default = (
        ("CC", "gcc") if device.type == "cuda" else ("CXX", "clang++" if sys.platform == "darwin" else "g++")
    )
    return shutil.which(os.environ.get(name, default)) is not None


def memory_bytes(device: torch.device, node_size: int) -> float:
    """Return what one rank may use. It does not vary with the load, so that a resume chooses as its run did."""
    if device.type != "cuda":
        return psutil.virtual_memory().total // (2 * node_size)
    # Drivers differ by a little. The table's figure makes `train` choose as `check` did, unless this is a slice.
    seen, card = torch.cuda.get_device_properties(device).total_memory, find_card(device_name(device))
    return card.memory_bytes if card and abs(seen / card.memory_bytes - 1) < 0.03 else seen


def survey(world: World) -> Machine:
    """Return what the weakest rank can do. Every rank must call it."""
    device = world.device
    abilities = has_native_bf16(device), has_compiler(device), has_float8(device)
    mine = (world.node_size, memory_bytes(device, world.node_size), *abilities)
    node_size, *weakest = map(min, zip(*world.hosts.gather(mine), strict=True))
    return Machine(world.size, math.gcd(node_size, world.size), device.type, *weakest)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _tune_gpu(deterministic: bool) -> None:
    if torch.version.hip is None and not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # Gathers of many sizes fragment fixed ones.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if deterministic and os.environ.get("NCCL_NVLS_ENABLE") != "0":
        # A sum that is made in an NVSwitch does not repeat to the bit.
        if "NCCL_NVLS_ENABLE" in os.environ or (dist.is_initialized() and dist.get_world_size() > 1):
            warn("on H100 and later, an exact resume needs NCCL_NVLS_ENABLE=0 before the process group starts")
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        os.environ.setdefault("NCCL_ALGO", "^NVLS")


def tune(deterministic: bool, device: str = "auto") -> None:
    """Set up this process. Call it before the first use of a GPU: NCCL, cuBLAS and the allocator read settings once."""
    # Each micro-batch size of a ramp, and each Trainer in a process, is one more entry.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    # Or recomputed attention dropout draws from a generator of its own, which a step's seed does not reset.
    torch._functorch.config.graphsafe_rng_functionalization = False
    if device != "cpu" and torch.cuda.is_available():
        _tune_gpu(deterministic)
    elif platform.libc_ver()[0] == "glibc":
        # glibc hands large blocks back to the kernel, and every step would fault them in again. Its fast
        # bins keep freed crumbs from merging with those blocks, which makes the heap grow.
        mmap_max, trim_threshold, max_fast = -4, -1, 1
        for option, value in {mmap_max: 0, trim_threshold: -1, max_fast: 0}.items():
            ctypes.CDLL(None).mallopt(option, value)


def release_garbage() -> None:
    """Compiling leaves about 100 MB of holes in the heap, which are too small for tensors to reuse."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Mark:
    """A moment on the device's own timeline. Making one never waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._time - earlier._time


def parse_links(table: str) -> dict[tuple[int, int], str]:
    """The link between each pair of GPUs, from `nvidia-smi topo -m` or `rocm-smi --showtopotype`."""
    lines = (line.split() for line in re.sub(r"\x1b\[[\d;]*m", "", table).splitlines())
    # The header also starts with GPU0, but no row has a GPU's name as a cell.
    rows = [cells[1:] for cells in lines if cells[1:] and re.fullmatch(r"GPU\d+", cells[0]) and cells[1][:3] != "GPU"]
    rows = [row for index, row in enumerate(rows) if row[index : index + 1] in (["X"], ["0"])]
    return {(a, b): rows[a][b] for a, b in combinations(range(len(rows)), 2)}


def report_interconnect(rocm: bool) -> None:
    command = ["rocm-smi", "--showtopotype"] if rocm else ["nvidia-smi", "topo", "-m"]
    try:
        links = parse_links(subprocess.run(command, capture_output=True, text=True, timeout=20).stdout)
    except (OSError, subprocess.TimeoutExpired):
        return
    if links:
        say(f"Interconnect: {', '.join(sorted(set(links.values())))}")
    if slow := [(pair, link) for pair, link in links.items() if not re.fullmatch(r"NV\d+|XGMI", link)]:
        (a, b), link = slow[0]
        warn(
            f"{len(slow)} of this node's {len(links)} GPU pairs are not linked by NVLink or XGMI (GPU{a} and "
            f"GPU{b} use {link}), which slows sharding; parallel.reshard: false needs less traffic"
        )

"""The sizes and settings that the checks share, and the processes that they run in."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks import measure, step
from benchmarks.step import DEVICE, Shape
from olmo_train.cli.ranks import as_one_job
from olmo_train.config.yaml_text import merge

ON_GPU = DEVICE.type == "cuda"
# On a GPU, heads of 64 and several blocks of 128 positions, as the kernels see them in a real run.
SMALL = Shape(256, 2, 4, 512, 2048, 4, 384) if ON_GPU else Shape(64, 1, 4, 64, 256, 2, 32)
LARGE = step.SHAPES["1b"] if ON_GPU else Shape(128, 4, 4, 384, 512, 8, 128)

PLAIN = {"train": {"precision": "fp32", "compile": False}}
TUNED = {"train": {"precision": "bf16", "compile": True}} if ON_GPU else PLAIN
_DROPOUT = {"model": {"dropout": 0.1, "attention_dropout": 0.1}, "train": {"activation_checkpointing": True}}
_NARROWED = {"model": {"sliding_window": 20, "n_kv_heads": 2}, "data": {"document_masking": True, "eos_token_id": 0}}
# The settings that lead a GPU to each attention kernel.
KERNELS = {"flash": merge(TUNED, _DROPOUT), "flex": merge(TUNED, _NARROWED), "efficient": PLAIN}


def config_tree(shape: Shape, folder: str, *settings: dict[str, Any]) -> dict[str, Any]:
    tree = merge(step.config_tree(shape, folder), {"train": {"device": "gpu" if ON_GPU else "cpu"}})
    for more in settings:
        tree = merge(tree, more)
    return tree


def all_ranks() -> int:
    """Return the number of cards. CPU ranks stand in for two."""
    return torch.cuda.device_count() if ON_GPU else 2


def _as_rank(environment: dict[str, str], function: Callable[..., Any], *arguments: Any) -> Any:
    os.environ.update(environment)
    with as_one_job():  # A rank that fails ends the others.
        return function(*arguments)


def on_ranks(size: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return rank 0's result from a new job. Its compile cache is empty, as on a node that a resume is given."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    with TemporaryDirectory() as cache, ExitStack() as processes:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
        job |= {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": f"{cache}/triton"}
        results = []
        for rank in map(str, range(size)):
            process = processes.enter_context(measure.new_process())
            results.append(process.submit(_as_rank, job | {"RANK": rank, "LOCAL_RANK": rank}, function, *arguments))
        first, *_ = (result.result() for result in results)
        return first

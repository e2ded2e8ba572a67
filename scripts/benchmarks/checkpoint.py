"""How long a save pauses training and what memory it takes, against a blocking torch.distributed.checkpoint.save."""

import io
import time
import uuid
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from benchmarks import measure
from benchmarks.step import Shape, config_tree
from olmo_train import RunConfig, Trainer
from olmo_train.storage import locate

SHAPE = Shape(1024, 8, 8, 4096, 16384, 1, 32)  # 168M parameters: 2 GB with AdamW's moments


class _OnStore(FileSystem):
    """torch has no S3 writer of its own. This gives its files the uploader that ours have."""

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[io.IOBase]:
        buffer = io.BytesIO()
        buffer.close = lambda: None  # The writer closes its stream before this can read it.
        yield buffer
        locate(path).write(buffer.getbuffer())

    def concat_path(self, path: Any, suffix: str) -> str:
        return f"{path}/{suffix}"

    def exists(self, path: Any) -> bool:
        return False

    def mkdir(self, path: Any) -> None:
        pass

    def rename(self, path: Any, new_path: Any) -> None:
        locate(new_path).write(locate(path).read())


def _blocking_save(trainer: Trainer, url: str) -> float:
    writer = dcp.FileSystemWriter(url, sync_files="://" not in url)
    if "://" in url:
        writer.fs, writer.path = _OnStore(), url
    began = time.perf_counter()
    dcp.save({"model": trainer.model.state_dict(), "optim": trainer.optimizer.state}, storage_writer=writer)
    return time.perf_counter() - began


def _compare(store: str, rounds: int) -> measure.Row:
    with TemporaryDirectory() as folder:
        tree = config_tree(SHAPE, folder) | {"save_folder": f"{store}/ours", "checkpoint": {"keep": 1}}
        tree["train"]["compile"] = False
        trainer = Trainer(RunConfig.from_dict(tree))
        state_bytes, pauses, blocking, extra = 12 * trainer.config.model.n_parameters, [], [], 0
        before = measure.resident_bytes("VmRSS")
        measure.forget_peak()
        with trainer._running(time.time()) as agenda:
            for number in range(rounds):
                began = time.perf_counter()
                trainer._save(agenda)
                pauses.append(time.perf_counter() - began)
                trainer._checkpoints.finish()
                extra = extra or measure.resident_bytes() - before
                blocking.append(_blocking_save(trainer, f"{store}/theirs{number}"))
                theirs = locate(f"{store}/theirs{number}")
                theirs.delete(list(theirs.children()))
    row = {"state_gb": state_bytes / 1e9, "pause_ratio": measure.median_ratio(pauses, blocking)}
    row |= measure.spread("pause_seconds", pauses) | measure.spread("blocking_seconds", blocking)
    return row | {"extra_memory_ratio": extra / state_bytes}


def run(args: Namespace) -> list[measure.Row]:
    with TemporaryDirectory() as folder:
        stores = {"local": folder} | ({"s3": f"{args.s3}/checkpoint-{uuid.uuid4().hex[:8]}"} if args.s3 else {})
        return [{"store": name} | measure.in_new_process(_compare, url, args.rounds) for name, url in stores.items()]

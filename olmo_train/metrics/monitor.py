"""Turns the numbers of each step into metrics, and hands them to the history, the display and the sinks."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from olmo_train.base.console import say, warn
from olmo_train.base.errors import UserError
from olmo_train.checkpoint.lease import Lease
from olmo_train.checkpoint.manifest import Manifest
from olmo_train.config import RunConfig
from olmo_train.job import hardware
from olmo_train.job.cards import peak_flops
from olmo_train.job.world import World
from olmo_train.metrics.display import Display
from olmo_train.metrics.history import PEAK_GRAD_NORM, PEAK_LOSS, History, Row, with_nulls
from olmo_train.metrics.ledger import Ledger, lagging_rank
from olmo_train.metrics.outcome import Outcome
from olmo_train.metrics.routing import routing_metrics
from olmo_train.metrics.sinks import Isolated, TensorBoard, Wandb
from olmo_train.storage import locate


@dataclass
class _Window:
    """What has happened since the last logged step."""

    own_seconds: np.ndarray
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    masked: int = 0


@dataclass(frozen=True)
class UnloggedRow:
    """A step's row, before its evaluation or its callbacks are done. A checkpoint that is saved meanwhile holds it."""

    row: Row
    needs_evaluation: bool

    def stored(self) -> dict[str, Any]:
        return {"row": with_nulls(self.row), "needs_evaluation": self.needs_evaluation}

    @classmethod
    def stored_in(cls, manifest: Manifest | None) -> "UnloggedRow | None":
        if not (manifest and manifest.unlogged):
            return None
        row = {key: math.nan if value is None else value for key, value in manifest.unlogged["row"].items()}
        return cls(row, manifest.unlogged["needs_evaluation"])


def as_numbers(row: Row) -> Row:
    """Return the row with plain numbers, as a callback may have added a tensor."""
    return {key: value if isinstance(value, int) else float(value) for key, value in row.items()}


class Monitor:
    """Every rank has one. Only rank 0's writes anything, and only between `open` and `close`."""

    def __init__(self, config: RunConfig, world: World, parameter_names: list[str], started_at: float) -> None:
        self.config, self.world, self._parameter_names = config, world, parameter_names
        self.run, self.ledger = locate(config.save_folder), Ledger(started_at)
        self.last_row: Row = {}
        self.peaks: dict[str, float] = {}  # the largest finite values since the last logged step
        self._peak_flops = peak_flops(hardware.device_name(world.device))
        self._window, self._steps_here, self._restarts = _Window(np.zeros(world.size)), 0, 0
        self._own_seconds = self._data_seconds = 0.0
        self._named_ranks: set[int] = set()
        self._lease: Lease | None = None
        self._history: History | None = None
        self._display: Display | None = None
        self._sinks: list[Isolated] = []

    def open(self, lease: Lease, step: int, last_step: int, unwritten: bytes) -> None:
        if self.world.rank:
            return
        if self._lease:  # A second `fit()` counts as a restart, and gets the time so far from the history too.
            self.ledger, self._steps_here = Ledger(time.time()), 0
        self._lease = lease
        self._history = history = History(lease, step, unwritten)
        if last_row := history.previous_row:
            self.ledger.carry_over(last_row)
            self._restarts = last_row.get("run/restarts", 0) + 1
        if self.config.log.wandb:
            rows = history.rows()
            self._sinks.append(Isolated("W&B", lambda: Wandb(self.config, self.run, rows)))
        if self.config.log.tensorboard:
            self._sinks.append(Isolated("TensorBoard", lambda: TensorBoard(self.config, step + 1)))
        self._display = Display(step, last_step)

    def close(self, failed: bool) -> None:
        if self._display:
            self._display.close()
        while self._sinks:
            self._sinks.pop().close(failed)
        if self._history:
            self._history.close()
        self._display = self._history = None

    def restart_clock(self, tokens: int) -> None:
        """After a pause, which is no part of the throughput."""
        self._since, self._tokens = hardware.Mark(self.world.device), tokens

    def own_seconds(self) -> list[float]:
        """Returns one entry a rank, zero except ours: the last step's data wait and loss time, to find stragglers."""
        return [self._own_seconds * (rank == self.world.rank) for rank in range(self.world.size)]

    def observe(self, outcome: Outcome, numbers: dict[str, list[float]]) -> None:
        self._steps_here += 1
        if self._steps_here == 2:  # The first step compiled and warmed up.
            self._window = _Window(np.zeros(self.world.size), masked=self._window.masked)
        window = self._window
        window.steps += 1
        window.tokens += outcome.progress.tokens - self._tokens
        window.seconds += outcome.done.seconds_since(self._since)
        window.masked += int(numbers["masked"][0])
        window.own_seconds += numbers["own_seconds"]
        for key, value in ((PEAK_LOSS, numbers["loss"][0]), (PEAK_GRAD_NORM, numbers["grad_norm"][0])):
            if math.isfinite(value):
                self.peaks[key] = max(value, self.peaks.get(key, value))
        self._since, self._tokens = outcome.done, outcome.progress.tokens
        waited, self._data_seconds = (self.ledger.seconds["data"] - self._data_seconds, self.ledger.seconds["data"])
        in_loss = sum(end.seconds_since(start) for start, end in outcome.loss_times)
        self._own_seconds = waited + in_loss if self._steps_here > 1 else 0.0
        self.ledger.furthest_step = max(self.ledger.furthest_step, outcome.progress.step)
        if self._display:
            self._display.step(outcome.progress.step)

    def row(self, outcome: Outcome, numbers: dict[str, list[float]], more: Row) -> Row:
        """Return the metrics of a step that is to be logged, and begin the next interval."""
        progress, window = outcome.progress, self._window
        self._window, peaks, self.peaks = _Window(np.zeros(self.world.size)), self.peaks, {}
        row: Row = {
            "step": progress.step,
            "train/CrossEntropyLoss": numbers["loss"][0],
            PEAK_LOSS: peaks.get(PEAK_LOSS, math.nan),
            "train/ZLoss": numbers["loss"][1],
            "optim/total_grad_norm": numbers["grad_norm"][0],
            PEAK_GRAD_NORM: peaks.get(PEAK_GRAD_NORM, math.nan),
            "optim/learning_rate_group0": outcome.learning_rate,
            "optim/rollbacks": len(progress.rollbacks),
            "throughput/total_tokens": progress.tokens,
            "run/restarts": self._restarts,
            "run/furthest_step": self.ledger.furthest_step,
        }
        sources = zip(self.config.data.named_sources, numbers["source_loss"], numbers["source_targets"], strict=True)
        if self.config.data.sources:
            row |= {f"train/{name}/CrossEntropyLoss": loss / count for name, loss, count in sources if count}
        if self.config.data.repetition_filter:
            row["train/masked_samples"] = window.masked
        if "targets" in numbers:
            row["train/targets"] = int(numbers["targets"][0])
        for kind in ("grad", "weight") if self.config.log.layer_norms else ():
            squares = zip(self._parameter_names, numbers[f"{kind}_squares"], strict=True)
            row |= {f"{kind}_norm/{name}": math.sqrt(square) for name, square in squares}
        if moe := self.config.model.moe:
            row |= routing_metrics(moe, numbers)
        if len(numbers["loss"]) > 2:  # A plug-in's.
            row["train/Loss"] = numbers["loss"][2]
        row |= {name: values[0] for name, values in numbers.items() if name.startswith("train/")}  # blocks' own losses
        return row | more | self._speed(window)

    def log(self, row: Row) -> None:
        self.last_row = row = as_numbers(row)
        if self._history and self._display:
            self._history.append(row)
            self._display.log(row)
        for sink in self._sinks:
            sink.log(row)

    def _speed(self, window: _Window) -> Row:
        rate = window.tokens / window.seconds
        row = {
            "throughput/tokens_per_second": rate,
            "throughput/device/tokens_per_second": rate / self.world.size,
            "throughput/seconds_per_step": window.seconds / window.steps,
            "system/peak_memory_gb": hardware.peak_memory_bytes(self.world.device) / 1e9,
        }
        if self._peak_flops:
            flops = self.config.model.flops_per_token(self.config.data.seq_len)
            row["throughput/device/mfu"] = flops * rate / self.world.size / self._peak_flops
        if (
            rank := lagging_rank(window.own_seconds.tolist(), window.seconds, self.config.parallel.pipeline)
        ) is not None:
            row["throughput/slowest_rank"] = rank
            if rank not in self._named_ranks:
                warn(f"rank {rank} lags: it waits longer for its data, or computes slower, than the others")
            self._named_ranks.add(rank)
        return row

    def alert(self, title: str, text: str) -> None:
        for sink in self._sinks:
            sink.alert(title, text)

    def rewind(self, step: int) -> None:
        self._window = _Window(np.zeros(self.world.size))
        if self._history:
            self._history.rewind(step)

    def persist(self) -> bytes:
        """Write the history durably. Return the lines that could not be written."""
        return self._history.persist() if self._history else b""

    @contextmanager
    def profiling(self, step: int) -> Iterator[None]:
        if self.world.rank or step not in self.config.log.profile_steps:
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        trace = self.run / "profile" / f"step{step}.trace.json"
        with TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/trace.json")
            try:
                if self._lease:
                    self._lease.check()
                trace.write(Path(folder, "trace.json").read_bytes())
                say(f"Wrote {trace}")
            except UserError as error:
                warn(str(error))

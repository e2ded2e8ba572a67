"""Reads what a report shows from a run folder."""

import hashlib
import io
import json
import math
import re
from array import array
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from olmo_train.base.errors import UserError, require
from olmo_train.checkpoint.manifest import CONFIG_FILE, Manifest, newest_manifest, step_folder
from olmo_train.checkpoint.progress import Change, Progress
from olmo_train.checkpoint.run_folder import check_version
from olmo_train.config import RunConfig
from olmo_train.config.files import parse_saved_config
from olmo_train.config.schema import convert, flatten
from olmo_train.config.yaml_text import MAX_BYTES
from olmo_train.data.files.tokens import TOKENIZER_FILE
from olmo_train.metrics.history import METRICS_FILE, PEAK_GRAD_NORM, PEAK_LOSS, parse_rows
from olmo_train.plan.steps import Plan
from olmo_train.storage import Location, MissingError, locate
from olmo_train.train.start.changes import read_changes

TOKENS = "throughput/total_tokens"
LOSS = "train/CrossEntropyLoss"
GRAD_NORM = "optim/total_grad_norm"
CHARTS = {
    LOSS: "Loss",
    GRAD_NORM: "Gradient norm",
    "optim/learning_rate_group0": "Learning rate",
    "throughput/device/tokens_per_second": "Throughput (tokens/s a device)",
}
# For a chart, the largest value of each logged interval, which is drawn faintly behind it.
PEAKS = {LOSS: PEAK_LOSS, GRAD_NORM: PEAK_GRAD_NORM}
# Counters in the metrics, each with its name and its mark.
EVENTS = {
    "run/restarts": ("restart", "o"),
    "optim/skipped_steps": ("skip", "x"),
    "optim/rollbacks": ("rollback", "v"),
}
NORMS = {"grad_norm": "Gradient norm", "weight_norm": "Weight norm"}
_NORM_PREFIXES = tuple(f"{kind}/" for kind in NORMS)


@dataclass
class Run:
    name: str
    config: dict[str, Any]
    curves: dict[str, np.ndarray]  # (points, tokens or value)
    events: dict[str, list[float]]  # the token counts at which each happened
    last: dict[str, Any]  # the latest value of every metric
    changes: list[Change]
    # These are unknown without a config, or without the plug-ins that it names.
    parameters: int | None = None
    active_parameters: int | None = None
    flops: float | None = None
    is_unfinished: bool = False
    uncounted_start: str | None = None  # a `load_path` whose tokens are not among the run's
    tokenizer: str | None = None  # a hash of how its tokenizer cuts text, if a checkpoint holds one

    def values_with_peaks(self, key: str) -> np.ndarray:
        names = (key, PEAKS.get(key, ""))
        return np.concatenate([self.curves.get(name, np.empty((0, 2)))[:, 1] for name in names])


@cache
def _norm_groups(key: str) -> list[str]:
    """Return the curves that a parameter's norm counts in: its layer's, and in a block its part's."""
    kind, _, name = key.removesuffix(".weight").partition("/")
    if match := re.fullmatch(r"blocks\.(\d+)\.(.+)", name):
        return [f"{kind}/layer/{match[1]}", f"{kind}/part/{match[2]}"]
    return [f"{kind}/layer/{name}"]


def _read_metrics(
    file: Location,
) -> tuple[dict[str, np.ndarray], dict[str, list[float]], dict[str, Any]]:
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    events: dict[str, list[float]] = defaultdict(list)
    last: dict[str, Any] = {}
    plotted = {*CHARTS, *PEAKS.values()}
    with file.open() if file.exists() else io.BytesIO() as lines:
        for row in parse_rows(lines):
            tokens = row.get(TOKENS) or row["step"]
            norms: dict[str, float] = {}
            for key, value in row.items():
                if key in EVENTS and value != last.get(key, 0):
                    events[key].append(tokens)
                elif not isinstance(value, int | float | None):
                    continue
                elif key in plotted or key.startswith(("eval/", "moe/")):
                    points[key].extend((tokens, math.nan if value is None else value))
                elif key.startswith(_NORM_PREFIXES):
                    norm = math.nan if value is None else value
                    for group in _norm_groups(key):
                        norms[group] = math.hypot(norms.get(group, 0), norm)
            for group, norm in norms.items():
                points[group].extend((tokens, norm))
            last.update(row)

    curves = {key: np.frombuffer(values).reshape(-1, 2) for key, values in points.items()}
    return curves, events, last


def _tokenizer_hash(folder: Location, saved: Manifest) -> str:
    """Return a hash of how the tokenizer cuts ordinary text, which added tokens do not change."""
    content = json.loads((step_folder(folder, saved.progress.step) / TOKENIZER_FILE).read())
    rules = [content.get(key) for key in ("normalizer", "pre_tokenizer", "model")]
    return hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).hexdigest()


def _measure(run: Run, config: RunConfig, saved: Manifest | None) -> None:
    model = config.model
    progress = Progress(run.last.get("step", 0), run.last.get(TOKENS) or 0)
    batch_tokens = config.train.global_batch_size * config.data.seq_len
    if LOSS in run.curves and run.curves[LOSS][0, 0] <= batch_tokens:
        run.uncounted_start = config.load_path
    with suppress(UserError):
        run.parameters = model.n_parameters
        run.active_parameters = model.active_parameters
        run.flops = float(progress.tokens * model.flops_per_token(config.data.seq_len))
    epoch_size = saved.epoch_size if saved else 1
    run.is_unfinished = progress.step < Plan(config, epoch_size, progress).steps


def read_run(path: str) -> Run:
    folder = locate(path)
    file = folder / METRICS_FILE
    config_file = folder / CONFIG_FILE
    require(
        file.exists() or config_file.exists(),
        f"{folder} is not a run folder: it has no {METRICS_FILE}",
    )
    check_version(folder)

    tree = {}
    if config_file.exists():
        tree = parse_saved_config(config_file.read_text(MAX_BYTES), str(config_file))
    name = str(tree.get("run_name") or folder.name)
    curves, events, last = _read_metrics(file)
    run = Run(name, flatten(tree), curves, events, last, read_changes(folder))

    saved = newest_manifest(folder)
    if saved and TOKENIZER_FILE in saved.files:
        # A running job may have deleted that checkpoint by now.
        with suppress(MissingError, ValueError):
            run.tokenizer = _tokenizer_hash(folder, saved)
    with suppress(UserError):  # A saved config never imports its plug-ins.
        _measure(run, convert(RunConfig, tree), saved)
    return run

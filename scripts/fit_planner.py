"""Fits the planner's efficiencies to the published runs in published_runs.csv, and tests them on the other rows.

It prints the lines for olmo_train/job/cards.py, and the table for docs/planner.md, which credits each source.
"""

import argparse
import csv
from collections import Counter
from collections.abc import Callable
from functools import cache
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from olmo_train.config import RunConfig
from olmo_train.config.schema import convert
from olmo_train.config.yaml_text import apply_override
from olmo_train.job import cards
from olmo_train.job.cards import CARDS, Card, Efficiency
from olmo_train.parallel.layout import allowed_layouts
from olmo_train.plan.estimate import Setup
from olmo_train.plan.parameters import count_parameters
from olmo_train.plan.search import with_micro_batches
from olmo_train.plan.setup import may_reshard
from olmo_train.plan.speed import StepTimer

BAR = 0.25
NODE_SIZE = 8
_START = Efficiency(products=0.8, half_speed_width=300, attention=0.4)
_ITERATIONS = 8


def _gpt(d_model: int, n_layers: int, n_heads: int) -> dict[str, Any]:
    """Return a model with the products of a GPT, whose MLP has two matrices of 4 × d_model."""
    return _llama(d_model, n_layers, n_heads, n_heads, round(8 * d_model / 3), 50368) | {"tie_embeddings": True}


def _llama(d_model: int, n_layers: int, n_heads: int, n_kv_heads: int, d_ff: int, vocab_size: int) -> dict[str, Any]:
    sizes = {"d_model": d_model, "n_layers": n_layers, "n_heads": n_heads, "n_kv_heads": n_kv_heads, "d_ff": d_ff}
    return sizes | {"vocab_size": vocab_size, "norm_position": "pre", "qk_norm": False}


MODELS = {
    "mpt-125m": _gpt(768, 12, 12),
    "mpt-1b": _gpt(2048, 24, 16),
    "mpt-7b": _gpt(4096, 32, 32),
    "mpt-13b": _gpt(5120, 40, 40),
    "mpt-30b": _gpt(7168, 48, 56),
    "mpt-70b": _gpt(8192, 80, 64),
    "gpt-33b": _gpt(6656, 60, 52),
    "gpt-175b": _gpt(14336, 70, 112),
    "llama2-7b": _llama(4096, 32, 32, 32, 11008, 32000),
    "llama2-13b": _llama(5120, 40, 40, 40, 13824, 32000),
    "llama2-34b": _llama(8192, 48, 64, 8, 22016, 32000),
    "llama2-70b": _llama(8192, 80, 64, 8, 28672, 32000),
    "llama3-8b": _llama(4096, 32, 32, 8, 14336, 128256),
    "llama3-70b": _llama(8192, 80, 64, 8, 28672, 128256),
    "llama3-405b": _llama(16384, 126, 128, 8, 53248, 128256),
    "olmoe-dense": _llama(2048, 16, 16, 16, 8192, 50304),
    "olmoe-1b-7b": _llama(2048, 16, 16, 16, 8192, 50304) | {"moe": {"n_experts": 64, "top_k": 8, "d_ff": 1024}},
}


class Run(NamedTuple):
    row: dict[str, str]
    config: RunConfig
    setup: Setup
    card: Card

    @property
    def is_fitted(self) -> bool:
        return self.row["use"] == "fit"

    def ratio(self, efficiency: Efficiency | None = None) -> float:
        """Return the estimated speed over the published one. By default, with the efficiency that is shipped."""
        card = self.card._replace(efficiency=efficiency or self.card.efficiency)
        speed = StepTimer(self.config, card, NODE_SIZE).speed(self.setup, total_tokens=None)
        return speed.device_tokens_per_second / float(self.row["tokens_per_second"])


def _run(row: dict[str, str]) -> Run:
    tree = {
        "model": MODELS[row["model"]],
        "data": {"paths": ["unread"], "seq_len": row["seq_len"]},
        "train": {
            "duration": 1,
            "global_batch_size": row["batch"],
            "micro_batch_size": row["micro_batch"],
            "activation_checkpointing": row["recomputing"],
        },
    }
    for override in row["overrides"].split():
        tree = apply_override(tree, override)
    config = convert(RunConfig, tree)

    card = CARDS[row["card"]]
    if row["node_gbits"]:
        card = card._replace(network_bandwidth=float(row["node_gbits"]) * 1e9 / 8 / NODE_SIZE)
    return Run(row, config, _setup(config, int(row["devices"])), card)


def _setup(config: RunConfig, devices: int) -> Setup:
    """Return the row's own set-up, whether or not this trainer could fit it in memory."""
    train = config.train
    [layout] = allowed_layouts(config, devices, NODE_SIZE)
    reshard = may_reshard(config, layout)
    setup = Setup("cuda", True, train.compile is not False, False, reshard, layout, count_parameters(config))
    return with_micro_batches(config, setup, train.micro_batch_size).with_recomputing(train.activation_checkpointing)


@cache
def published_runs() -> list[Run]:
    with Path(__file__).with_name("published_runs.csv").open(encoding="utf-8") as file:
        return [_run(row) for row in csv.DictReader(file)]


def _least_squares(family: Efficiency, build: Callable[..., Efficiency], start: list[float]) -> Efficiency:
    """Return the `build(*values)` with the least squared log error on a family's rows, by Gauss-Newton.

    Each source weighs the same, however many rows it has.
    """
    runs = [run for run in published_runs() if run.is_fitted and run.card.efficiency is family]
    n_rows = Counter(run.row["source"] for run in runs)
    weights = np.array([n_rows[run.row["source"]] ** -0.5 for run in runs])

    def errors(logs: np.ndarray) -> np.ndarray:
        efficiency = build(*np.exp(logs))
        return weights * np.log([run.ratio(efficiency) for run in runs])

    logs = np.log(start)
    for _ in range(_ITERATIONS):
        now = errors(logs)
        slopes = [(errors(logs + nudge) - now) / 1e-4 for nudge in 1e-4 * np.eye(len(logs))]
        step = np.linalg.lstsq(np.transpose(slopes), now, rcond=None)[0]
        logs -= step.clip(-1, 1)
    return Efficiency(*(float(f"{value:.3g}") for value in build(*np.exp(logs))))


def fit() -> dict[str, Efficiency]:
    h100 = _least_squares(cards.H100, Efficiency, list(_START))
    a100 = _least_squares(cards.A100, Efficiency, list(_START[:3]))
    a100 = a100._replace(half_speed_expert_width=h100.half_speed_expert_width)  # Only an H100's row has experts.

    def like_a100(products: float) -> Efficiency:
        """The MI250X's rows all have one length and a large width, so they can only scale the A100's figures."""
        return a100._replace(products=products, attention=a100.attention * products / a100.products)

    return {"A100": a100, "H100": h100, "MI250X": _least_squares(cards.MI250X, like_a100, [_START.products])}


def table() -> str:
    """Return how the shipped efficiencies do, for each card and source."""

    def key(run: Run) -> tuple[str, str]:
        return run.row["card"], run.row["source"]

    lines = [
        "| card | source | rows fitted | their range | rows held out | their range | their median error | over 25% |",
        "| --- | --- | --- | --- | --- | --- | --- | --- |",
    ]
    for (card, source), group in groupby(sorted(published_runs(), key=key), key):
        runs = list(group)
        fitted = [run.ratio() for run in runs if run.is_fitted]
        held_out = [run.ratio() for run in runs if not run.is_fitted]
        errors = [abs(ratio - 1) for ratio in held_out]
        cells = [f"`{card}`", source, len(fitted), _span(fitted), len(held_out), _span(held_out)]
        cells += [f"{median(errors):.0%}", sum(error > BAR for error in errors)]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def _span(ratios: list[float]) -> str:
    ends = sorted({f"{ratio:.2f}" for ratio in ratios})
    return " to ".join(dict.fromkeys(ends[:1] + ends[-1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", action="store_true", help="list each row's estimate over its published speed")
    args = parser.parse_args()

    for name, efficiency in fit().items():
        print(f"{name} = {efficiency}")
    print(f"\nWith the efficiencies that are in cards.py:\n\n{table()}\n")
    for run in published_runs():
        if args.rows or abs(run.ratio() - 1) > BAR:
            print(f"{run.ratio():.2f}  {' '.join(filter(None, run.row.values()))}")


if __name__ == "__main__":
    main()

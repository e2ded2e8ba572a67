"""Run evaluators on a checkpoint: by default, those of its own config. Works under torchrun too."""

import argparse
import json

from olmo_train.cli import add_checkpoint, add_overrides
from olmo_train.cli.ranks import as_one_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser)
    add_overrides(parser)
    add = parser.add_argument
    add("--config", help="take the evaluators from this config")
    add(
        "--data",
        metavar="[LABEL=]GLOB",
        action="append",
        default=[],
        help="held-out token files or text, instead",
    )
    add(
        "--task",
        metavar="[LABEL=]FILE",
        action="append",
        default=[],
        help="a multiple-choice JSONL file, instead",
    )
    add(
        "--downstream",
        metavar="LABEL",
        action="append",
        default=[],
        help="a task of ai2-olmo-eval, instead",
    )
    add("--json", action="store_true", help="print one JSON object")


def _labelled(values: list[str], default: str) -> dict[str, str]:
    """Return each `[LABEL=]PATH` by its label. Those without one are called data, data1, ..."""
    paths = {}
    for number, value in enumerate(values):
        label = ""
        path = value
        if "=" in value.partition("/")[0]:  # A later = belongs to the path.
            label, _, path = value.partition("=")
        paths[label or f"{default}{number or ''}"] = path
    return paths


def run(args: argparse.Namespace) -> None:
    with as_one_job():
        from olmo_train.base.console import is_first_rank, show
        from olmo_train.evaluation.offline import evaluate_checkpoint

        sets = {label: {"paths": [path]} for label, path in _labelled(args.data, "data").items()}
        chosen = {
            "sets": sets,
            "tasks": _labelled(args.task, "task"),
            "downstream": args.downstream,
        }
        metrics = evaluate_checkpoint(
            args.checkpoint, args.config, chosen if any(chosen.values()) else None, args.overrides
        )
        if is_first_rank() and args.json:
            print(json.dumps(metrics))
        elif is_first_rank():
            show("\n".join(f"{key} {value:.6f}" for key, value in metrics.items()))

"""Show the samples of a step: their source, file, offset and text and, with a checkpoint, their loss."""

import argparse
import json
from typing import Any

from olmo_train.base.console import is_first_rank, show
from olmo_train.base.errors import escape_controls, require
from olmo_train.cli import add_config_arguments, whole_number
from olmo_train.cli.ranks import as_one_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--step",
        metavar="N",
        type=whole_number,
        required=True,
        help="counted from 1",
    )
    parser.add_argument(
        "--checkpoint",
        help="add each sample's loss under these weights, and show the worst first",
    )
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        help="a file or module that the checkpoint needs",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print a list of {source, path, offset, tokens, targets, text}",
    )


def _facts(sample: dict[str, Any]) -> list[str]:
    """Return the phrases of a sample's heading."""
    facts = []
    if "loss" in sample:
        facts.append("loss not finite" if sample["loss"] is None else f"loss {sample['loss']:.4f}")

    facts.append(f"source {sample['source']}")
    if "plugin" in sample:
        facts += [f"plug-in {sample['plugin']}", f"index {sample['index']}"]
    else:
        facts += [sample["path"], f"offset {sample['offset']}"]

    if "examples" in sample:
        facts.append(f"{len(sample['examples'])} conversations")
    if 0 < len(sample["targets"]) < len(sample["tokens"]) - 1:
        facts.append(f"{len(sample['targets'])} targets")
    if sample["masked"]:
        facts.append("masked from the loss")
    return facts


def _print(samples: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print(json.dumps(samples))
        return
    for number, sample in enumerate(samples):
        show(f"── sample {sample.get('sample', number)}: {', '.join(_facts(sample))}")
        text = " ".join(map(str, sample["tokens"])) if sample["text"] is None else sample["text"]
        print(escape_controls(text))


def run(args: argparse.Namespace) -> None:
    from olmo_train.interop.configs import RunConfig
    from olmo_train.tools.inspection import samples_of_step

    require(args.step >= 1, f"--step counts from 1, not from {args.step}")
    if args.checkpoint is None:
        _print(samples_of_step(RunConfig.load(args.config, args.overrides), args.step), args.json)
        return
    with as_one_job():
        from olmo_train.tools.sample_losses import worst_samples_first

        config = RunConfig.load(args.config, args.overrides)
        samples = worst_samples_first(config, args.step, args.checkpoint)
        if is_first_rank():
            _print(samples, args.json)

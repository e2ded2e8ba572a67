"""Train a range of a run's steps again, and compare the weights' checksums. Works under torchrun too."""

import argparse
import sys
from typing import TYPE_CHECKING

from olmo_train.base.console import is_first_rank, show
from olmo_train.cli import add_overrides, whole_number
from olmo_train.cli.ranks import as_one_job

if TYPE_CHECKING:
    from olmo_train.train.replay.command import Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="RUN", help="a run folder, local or remote; nothing is written to it")
    add_overrides(parser)
    add("--to", metavar="STEP", type=whole_number, required=True, dest="to_step", help="the last step to train")
    add(
        "--from",
        metavar="STEP",
        type=whole_number,
        dest="from_step",
        help="start at this step, or at the nearest checkpoint before it; by default, the last before --to",
    )
    add("--out", metavar="DIR", help="write the checkpoint of --to into this empty folder")
    add("--plugin", action="append", default=[], help="a file or module that the run needs")


def _lines(verdict: "Verdict", args: argparse.Namespace) -> list[str]:
    met = verdict.met_steps
    if verdict.differing_step is None:
        lines = [f"Every recorded checksum is met: {len(met)} from step {met[0]} to step {met[-1]}"]
        if met[-1] > args.to_step:
            lines.append(f"Step {args.to_step} has none, so the replay went on to step {met[-1]}")
        elif met[-1] < args.to_step:
            lines.append("The steps after that have none")
        return [*lines, f"Wrote step {args.to_step} to {args.out}"] if args.out else lines

    lines = [f"Step {verdict.differing_step} is the first whose checksum differs from the run's"]
    if met:
        lines.append(f"The last that is met is that of step {met[-1]}")
    lines += [f"Note that {obstacle}" for obstacle in verdict.obstacles]
    return [*lines, f"Nothing was written to {args.out}"] if args.out else lines


def run(args: argparse.Namespace) -> None:
    with as_one_job():
        from olmo_train.train.replay.command import replay

        verdict = replay(args.folder, args.to_step, args.from_step, args.out, args.overrides)
        if is_first_rank():
            show("\n".join(_lines(verdict, args)))

    if verdict.differing_step is not None:
        sys.exit(1)

"""Write one HTML page of curves and a summary, for one run or several."""

import argparse

from olmo_train.base.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        metavar="RUN",
        nargs="+",
        help="a run folder, local, s3:// or gs://, finished or not",
    )
    parser.add_argument("--out", metavar="FILE.html", required=True)
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        help="a file or module, to count its parameters",
    )


def run(args: argparse.Namespace) -> None:
    from olmo_train.storage import locate
    from olmo_train.tools.report import read_run, render

    locate(args.out).write(render([read_run(path) for path in args.runs]).encode())
    show(f"Wrote {args.out}")

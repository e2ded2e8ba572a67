"""Write the mean of several checkpoints' weights as a checkpoint."""

import argparse

from olmo_train.base.console import show
from olmo_train.cli import whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoints",
        metavar="CHECKPOINT",
        nargs="+",
        help="a step folder, or a run folder for its newest step",
    )
    add("--out", metavar="DIR", required=True, help="a new or empty folder, local, s3:// or gs://")
    add(
        "--weights",
        metavar="W",
        nargs="+",
        help="one for each checkpoint, in any scale (default: equal)",
    )
    add(
        "--last",
        metavar="N",
        type=whole_number,
        help="the N newest steps of one run folder, oldest first",
    )
    add(
        "--template-from",
        metavar="CHECKPOINT",
        help="whose chat template to keep, if the inputs have several",
    )
    add("--allow-unrelated", action="store_true", help="average weights that share no start")
    add(
        "--allow-other-extra",
        action="store_true",
        help="keep the first one's `extra`, although the others' differs",
    )


def run(args: argparse.Namespace) -> None:
    from olmo_train.config.schema import convert
    from olmo_train.storage import locate
    from olmo_train.tools.average import average, chosen_folders

    folders = chosen_folders(args.checkpoints, args.last)
    typed = " ".join(args.weights or ["1"] * len(folders)).replace(",", " ").split()
    template_from = None
    if args.template_from:
        [template_from] = chosen_folders([args.template_from], None)

    shares = average(
        folders,
        convert(list[float], typed, "--weights"),
        locate(args.out),
        template_from=template_from,
        allow_unrelated=args.allow_unrelated,
        allow_other_extra=args.allow_other_extra,
    )
    show(f"Wrote {locate(args.out)}, the mean of:")
    for name, share in shares:
        show(f"  {share:.4g} × {name}")

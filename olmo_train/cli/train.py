"""Train, or go on training. Run it plainly for one process, or under torchrun or srun."""

import argparse

from olmo_train.cli import add_config_arguments
from olmo_train.cli.ranks import as_one_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> None:
    with as_one_job():
        from olmo_train.config import RunConfig

        config = RunConfig.load(args.config, args.overrides)
        from olmo_train.train.trainer import Trainer

        Trainer(config, started_at=args.started_at).fit()

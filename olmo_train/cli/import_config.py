"""Print the native config that means the same as one of OLMo's or OLMo-core's."""

import argparse
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from olmo_train.cli import add_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config",
        metavar="CONFIG",
        help="OLMo's YAML, or the config.json in a checkpoint of OLMo-core's",
    )
    add_overrides(parser)


def _without_defaults(section: Any, plain: dict[str, Any]) -> dict[str, Any]:
    short = {}
    for field in fields(section):
        value = getattr(section, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if value == default:
            continue
        if is_dataclass(value):
            short[field.name] = _without_defaults(value, plain[field.name])
        else:
            short[field.name] = plain[field.name]
    return short


def run(args: argparse.Namespace) -> None:
    from olmo_train.config import dump_yaml
    from olmo_train.interop.configs import RunConfig

    config = RunConfig.load(args.config, args.overrides)
    short: dict[str, Any] = {"run_name": config.run_name}
    short |= _without_defaults(config, config.to_dict())
    if config.model.max_seq_len == config.data.seq_len:
        del short["model"]["max_seq_len"]
    print(dump_yaml(short), end="")

"""Check a config before it waits in a queue, and say what the run will take."""

import argparse
import json
from datetime import timedelta
from typing import Any

from olmo_train.base.console import show
from olmo_train.base.errors import require
from olmo_train.checkpoint.progress import Change
from olmo_train.cli import add_config_arguments, whole_number
from olmo_train.job.cards import CARDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add("--offline", action="store_true", help="judge the config alone: open no path and write nothing")
    add("--json", action="store_true", help="print one JSON object")
    add("--card", choices=CARDS, type=str.lower, help="estimate memory and wall time for this card")
    add("--devices", metavar="N", type=whole_number, default=1, help="how many ranks; an MI250X is two (default 1)")
    add("--devices-per-node", metavar="N", type=whole_number, default=8, help="default 8")
    add("--plan", action="store_true", help="rank the layouts that fit; needs --card")
    add("--mfu", type=float, default=0.45, help="the share of the card's peak to assume (default 0.45)")


def _size(count: float) -> str:
    return next(
        f"{count / 1000**power:.3g} {unit}"
        for power, unit in [(4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")]
        if count >= 1000**power or power == 1
    )


def _lines(facts: dict[str, Any], args: argparse.Namespace) -> list[tuple[str, str]]:
    from olmo_train.plan.estimate import describe_recomputing

    lines = [("run", facts["run_name"])]
    unknown = "depends on " + ("the data" if facts["parameters"] else "load_path or the data")
    lines.append(("parameters", f"{facts['parameters']:,}" if facts["parameters"] else "depends on load_path"))
    lines += [(key, unknown if facts[key] is None else f"{facts[key]:,}") for key in ("steps", "tokens")]
    if facts["active_parameters"] != facts["parameters"]:
        lines.insert(2, ("parameters", f"{facts['active_parameters']:,} active for a token"))
    lines += [("schedule", f"{lr:.3g} at step {step:,}") for step, lr in facts.get("learning_rates", {}).items()]
    lines += [("passes", f"{passes:.3g} over {name}") for name, passes in facts.get("passes", {}).items()]
    if "start" in facts:
        lines.append(("starts from", f"{facts['start']['from']}, at step {facts['start']['step']}"))
    lines += [("padding", note) for note in facts.get("padding", [])]
    lines += [("changes", str(Change(**change))) for change in facts.get("changes", [])]
    lines += [("warnings", line) for warning in facts.get("warnings", []) for line in warning.splitlines()]
    lines += [("engines", fault) for fault in facts.get("engines", [])]
    if "storage_bytes" in facts:
        lines.append(
            ("storage", f"{_size(facts['checkpoint_bytes'])} a checkpoint, up to {_size(facts['storage_bytes'])}")
        )
    if "memory_bytes" in facts:
        how = f"micro-batch {facts['micro_batch_size']}" + describe_recomputing(facts["activation_checkpointing"])
        how += f", {facts['layout']}"
        lines.append(("memory", f"{_size(facts['memory_bytes'])} a device, at {how}:"))
        lines += [("memory", f"  {_size(size)} {part}") for part, size in facts["memory_parts"].items()]
        links = {"device": "on a device's links within its node", "node": "on a node's network links"}
        lines += [("traffic", f"{_size(size)} a step {links[link]}") for link, size in facts["traffic_bytes"].items()]
    if "wall_seconds" in facts:
        assumed = f"on {args.devices} × {args.card} at {args.mfu:.0%} MFU, without start-up, saves or evaluation"
        lines.append(("wall time", f"{timedelta(seconds=round(facts['wall_seconds']))} {assumed}"))
    if facts.get("plans"):
        lines.append(("plans", "best first; the times are estimates from a model, and not measurements"))
    for number, plan in enumerate(facts.get("plans", [])[:5], 1):
        lines.append(
            ("plans", f"{number}. about {plan['step_seconds']:.3g} s a step, {_size(plan['memory_bytes'])} a device:")
        )
        lines.append(("plans", f"   {' '.join(plan['overrides'])}"))
    return lines


def run(args: argparse.Namespace) -> None:
    from olmo_train.interop.configs import read_config
    from olmo_train.tools.preflight import Cluster, Preflight

    require(min(args.devices, args.devices_per_node) > 0 and 0 < args.mfu <= 1, "--devices or --mfu is out of range")
    require(args.card or not args.plan, "--plan needs --card, and --devices")
    cluster = Cluster(args.card, args.devices, args.devices_per_node, args.mfu)
    result = Preflight(read_config(args.config, args.overrides), cluster, args.offline, args.plan)
    if args.json:
        print(json.dumps(result.facts | {"problems": result.problems}))
    else:
        shown = None
        for label, text in _lines(result.facts, args):
            show(f"{label if label != shown else '':12}{text}")
            shown = label
        print(f"{'problems':12}{len(result.problems) or 'none'}", flush=True)
    more = [f"and {len(result.problems) - 50} more"] if result.problems[50:] else []
    require(not result.problems, "\nerror: ".join(result.problems[:50] + more))

"""Check a config before it waits in a queue, and say what the run will take."""

import argparse
import json
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from olmo_train.base.console import show
from olmo_train.base.errors import require
from olmo_train.checkpoint.progress import Change
from olmo_train.cli import add_config_arguments, whole_number
from olmo_train.job.cards import CARDS

_MAX_PLANS = 5
_MAX_PROBLEMS = 50
_LINKS = {"device": "on a device's links within its node", "node": "on a node's network links"}
Lines = Iterator[tuple[str, str]]  # each with its label


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add(
        "--offline",
        action="store_true",
        help="judge the config alone: open no path and write nothing",
    )
    add("--json", action="store_true", help="print one JSON object")
    add("--card", choices=CARDS, type=str.lower, help="estimate memory and wall time for this card")
    add(
        "--devices",
        metavar="N",
        type=whole_number,
        default=1,
        help="how many ranks; an MI250X is two (default 1)",
    )
    add("--devices-per-node", metavar="N", type=whole_number, default=8, help="default 8")
    add("--plan", action="store_true", help="rank the layouts that fit; needs --card")
    add(
        "--mfu",
        type=float,
        default=0.45,
        help="the share of the card's peak to assume (default 0.45)",
    )


def _size(count: float) -> str:
    for power, unit in [(4, "TB"), (3, "GB"), (2, "MB")]:
        if count >= 1000**power:
            return f"{count / 1000**power:.3g} {unit}"
    return f"{count / 1000:.3g} kB"


def _run_lines(facts: dict[str, Any]) -> Lines:
    """Yield what the run is: its model, its length, its schedule and its start."""
    yield "run", facts["run_name"]
    parameters = facts["parameters"]
    yield "parameters", f"{parameters:,}" if parameters else "depends on load_path"
    if facts["active_parameters"] != parameters:
        yield "parameters", f"{facts['active_parameters']:,} active for a token"

    unknown = "depends on the data" if parameters else "depends on load_path or the data"
    for key in ("steps", "tokens"):
        yield key, unknown if facts[key] is None else f"{facts[key]:,}"
    for step, lr in facts.get("learning_rates", {}).items():
        yield "schedule", f"{lr:.3g} at step {step:,}"
    for name, passes in facts.get("passes", {}).items():
        yield "passes", f"{passes:.3g} over {name}"
    if "start" in facts:
        yield "starts from", f"{facts['start']['from']}, at step {facts['start']['step']}"


def _note_lines(facts: dict[str, Any]) -> Lines:
    for note in facts.get("padding", []):
        yield "padding", note
    for change in facts.get("changes", []):
        yield "changes", str(Change(**change))
    for warning in facts.get("warnings", []):
        for line in warning.splitlines():
            yield "warnings", line
    for fault in facts.get("engines", []):
        yield "engines", fault


def _cost_lines(facts: dict[str, Any], args: argparse.Namespace) -> Lines:
    """Yield what the run will take: storage, memory, traffic and time."""
    from olmo_train.plan.estimate import describe_recomputing

    if "storage_bytes" in facts:
        each = _size(facts["checkpoint_bytes"])
        yield "storage", f"{each} a checkpoint, up to {_size(facts['storage_bytes'])}"

    if "memory_bytes" in facts:
        recomputing = describe_recomputing(facts["activation_checkpointing"])
        how = f"micro-batch {facts['micro_batch_size']}{recomputing}, {facts['layout']}"
        yield "memory", f"{_size(facts['memory_bytes'])} a device, at {how}:"
        for part, size in facts["memory_parts"].items():
            yield "memory", f"  {_size(size)} {part}"
        for link, size in facts["traffic_bytes"].items():
            yield "traffic", f"{_size(size)} a step {_LINKS[link]}"

    if "wall_seconds" in facts:
        duration = timedelta(seconds=round(facts["wall_seconds"]))
        assumed = f"on {args.devices} × {args.card} at {args.mfu:.0%} MFU"
        yield "wall time", f"{duration} {assumed}, without start-up, saves or evaluation"


def _plan_lines(plans: list[dict[str, Any]]) -> Lines:
    if plans:
        yield "plans", "best first; the times are estimates from a model, and not measurements"
    for number, plan in enumerate(plans[:_MAX_PLANS], 1):
        memory = _size(plan["memory_bytes"])
        yield "plans", f"{number}. about {plan['step_seconds']:.3g} s a step, {memory} a device:"
        yield "plans", f"   {' '.join(plan['overrides'])}"


def _lines(facts: dict[str, Any], args: argparse.Namespace) -> Lines:
    yield from _run_lines(facts)
    yield from _note_lines(facts)
    yield from _cost_lines(facts, args)
    yield from _plan_lines(facts.get("plans", []))


def run(args: argparse.Namespace) -> None:
    from olmo_train.interop.configs import read_config
    from olmo_train.tools.preflight import Cluster, Preflight

    require(
        min(args.devices, args.devices_per_node) > 0 and 0 < args.mfu <= 1,
        "--devices or --mfu is out of range",
    )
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

    listed = result.problems[:_MAX_PROBLEMS]
    if len(result.problems) > _MAX_PROBLEMS:
        listed.append(f"and {len(result.problems) - _MAX_PROBLEMS} more")
    require(not result.problems, "\nerror: ".join(listed))

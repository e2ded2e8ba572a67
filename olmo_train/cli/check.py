"""Check a config before it waits in a queue, and say what the run will take."""

import argparse
import json
import math
from collections.abc import Iterator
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
    add("--card", choices=CARDS, type=str.lower, help="estimate memory and speed for this card")
    add(
        "--devices",
        metavar="N",
        type=whole_number,
        default=1,
        help="how many ranks; an MI250X is two (default 1)",
    )
    add("--devices-per-node", metavar="N", type=whole_number, default=8, help="default 8")
    add("--plan", action="store_true", help="rank the layouts that fit; needs --card or --rates")
    add(
        "--mfu",
        type=float,
        help="the share of the card's peak to assume, such as 0.45; by default, a model of the step decides",
    )
    add(
        "--rates",
        metavar="FILE|KEY=VALUE",
        action="append",
        default=[],
        help="what `make test-gpu` measured, or your own card's or links' rates; later ones override earlier ones",
    )
    add(
        "--failures-per-day",
        metavar="N",
        type=float,
        help="estimate the share of the time spent training, if the whole job fails this often; needs --card",
    )
    add("--store-gb-per-second", metavar="N", type=float, help="between a node and save_folder, for that (default 1)")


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


def _cost_lines(facts: dict[str, Any]) -> Lines:
    """Yield what the run will take: storage, memory and traffic."""
    from olmo_train.plan.estimate import describe_recomputing, describe_resharding

    if "storage_bytes" in facts:
        each = _size(facts["checkpoint_bytes"])
        yield "storage", f"{each} a checkpoint, up to {_size(facts['storage_bytes'])}"

    if "memory_bytes" in facts:
        choices = describe_recomputing(facts["activation_checkpointing"]) + describe_resharding(facts["reshard"])
        how = f"micro-batch {facts['micro_batch_size']}{choices}, {facts['layout']}"
        yield "memory", f"{_size(facts['memory_bytes'])} a device, at {how}:"
        for part, size in facts["memory_parts"].items():
            yield "memory", f"  {_size(size)} {part}"
        for link, size in facts["traffic_bytes"].items():
            yield "traffic", f"{_size(size)} a step {_LINKS[link]}"


def _duration(days: float) -> str:
    for unit, per_day in [("days", 1), ("hours", 24), ("minutes", 24 * 60)]:
        if days * per_day >= 2:
            return f"{days * per_day:,.1f} {unit}"
    return f"{days * 24 * 60 * 60:.3g} s"


def _speed(speed: dict[str, Any]) -> str:
    tokens = f"{speed['tokens_per_second']:,.0f} tokens/s ({speed['device_tokens_per_second']:,.0f} a device)"
    return f"{speed['step_seconds']:.3g} s a step, {tokens}, {speed['mfu']:.0%} MFU"


def _totals(speed: dict[str, Any]) -> str:
    decimals = 0 if speed["gpu_hours"] >= 100 else 2
    return f"{_duration(speed['days'])}, {speed['gpu_hours']:,.{decimals}f} GPU-hours"


def _time_lines(facts: dict[str, Any], args: argparse.Namespace) -> Lines:
    if "step_seconds" in facts:
        how = "at the MFU that --mfu gives" if args.mfu else "an estimate"
        yield "speed", f"{_speed(facts)}; {how}"
    if "days" in facts:
        cluster = f"{args.devices} × {facts['card']}"
        yield "wall time", f"{_totals(facts)} on {cluster}, without start-up, saves or evaluation"
    if faster := facts.get("faster"):
        overrides = " ".join(faster["overrides"])
        yield "faster", f"by --rates, which `auto` does not know, this saves {faster['time_saved']:.0%}: {overrides}"


def _uptime_lines(facts: dict[str, Any], args: argparse.Namespace) -> Lines:
    if not (uptime := facts.get("uptime")):
        return
    share = f"{uptime['training_share']:.1%} of the time"
    yield "training", f"{share} at {args.failures_per_day:g} failures a day; an estimate, and no measurement"

    failure = uptime["failure_seconds"]
    parts = ", ".join(f"{seconds:,.0f} s {part}" for part, seconds in failure.items())
    yield "training", f"a failure costs {sum(failure.values()):,.0f} s: {parts}"
    yield "training", f"a save every {uptime['save_every_seconds']:,.0f} s pauses for {uptime['pause_seconds']:.2g} s"


def _plan_lines(plans: list[dict[str, Any]], mfu: float | None) -> Lines:
    if plans:
        times = "the times are those of --mfu" if mfu else "the times are not measurements"
        yield "plans", f"best first, by the estimates of a model; {times}"
    for number, plan in enumerate(plans[:_MAX_PLANS], 1):
        totals = f"{_totals(plan)}, " if "days" in plan else ""
        yield "plans", f"{number}. {totals}{_size(plan['memory_bytes'])} a device"
        yield "plans", f"   {_speed(plan)}"
        yield "plans", f"   {' '.join(plan['overrides'])}"


def _lines(facts: dict[str, Any], args: argparse.Namespace) -> Lines:
    yield from _run_lines(facts)
    yield from _note_lines(facts)
    yield from _cost_lines(facts)
    yield from _time_lines(facts, args)
    yield from _uptime_lines(facts, args)
    yield from _plan_lines(facts.get("plans", []), args.mfu)


def _check_uptime_flags(args: argparse.Namespace, has_card: bool) -> None:
    failures = args.failures_per_day
    store_rate = args.store_gb_per_second
    if failures is None:
        require(store_rate is None, "--store-gb-per-second needs --failures-per-day")
        return
    require(has_card and not args.plan, "--failures-per-day needs --card, and is for the config's layout, not --plan")
    require(0 <= failures < math.inf, "--failures-per-day must be 0 or more")
    require(store_rate is None or 0 < store_rate < math.inf, "--store-gb-per-second must be above 0")


def run(args: argparse.Namespace) -> None:
    from olmo_train.interop.configs import read_config
    from olmo_train.tools.preflight import Cluster, Preflight
    from olmo_train.tools.rates import read_card
    from olmo_train.tools.uptime import uptime_of

    require(min(args.devices, args.devices_per_node) > 0, "--devices is out of range")
    require(args.mfu is None or 0 < args.mfu <= 1, "--mfu is out of range: it is a share, such as 0.45")
    card, own_rates = read_card(args.card, args.rates) if args.rates else (args.card, None)
    require(card or not args.plan, "--plan needs --card, and --devices")
    _check_uptime_flags(args, has_card=bool(card))

    cluster = Cluster(card, args.devices, args.devices_per_node, args.mfu, own_rates)
    result = Preflight(read_config(args.config, args.overrides), cluster, args.offline, args.plan)
    if args.failures_per_day is not None and "step_seconds" in result.facts:
        store_rate = 1e9 * (args.store_gb_per_second or 1)
        result.facts["uptime"] = uptime_of(result, args.failures_per_day, store_rate)._asdict()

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

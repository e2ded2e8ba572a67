"""What a job says about itself before its first step."""

import torch

from olmo_train.base.console import say, warn
from olmo_train.checkpoint.progress import Progress
from olmo_train.config import RunConfig
from olmo_train.data.stream import Stream
from olmo_train.job import hardware, links, watchdog
from olmo_train.job.world import World
from olmo_train.plan.estimate import Setup
from olmo_train.plan.padding import padding_notes
from olmo_train.plan.steps import Plan
from olmo_train.plan.traffic import traffic_estimate
from olmo_train.train.start.finder import Start


def announce(
    config: RunConfig, setup: Setup, world: World, stream: Stream, plan: Plan, start: Start, progress: Progress
) -> None:
    """Print the run's size, its layout, the speed of its links, and where it starts."""
    _report_run(config, setup, world, stream, plan)

    if world.device.type == "cuda" and world.rank == 0:
        hardware.report_interconnect(rocm=torch.version.hip is not None)
    if world.size > 1:
        _report_links(config, setup, world)

    _report_start(start, progress)


def _report_run(config: RunConfig, setup: Setup, world: World, stream: Stream, plan: Plan) -> None:
    tokens = plan.tokens_after(plan.steps)
    parameters = f"{config.model.n_parameters:,} parameters"
    if config.model.moe:
        parameters += f" ({config.model.active_parameters:,} active)"
    if config.model.lora:
        parameters += f", with LoRA training {setup.counts.trained:,}"
    say(f"{config.run_name}: {parameters}, {plan.steps:,} steps, {tokens:,} tokens")

    say(f"{world.size} × {hardware.device_name(world.device)}, {config.parallel.strategy}, {setup}")
    for note in padding_notes(config.train, setup):
        say(note)

    n_samples = tokens // config.data.seq_len
    for name, passes in stream.passes(n_samples).items():
        say(f"Source {name}: {passes:.3g} passes")


def _report_start(start: Start, progress: Progress) -> None:
    verb = "Resuming" if start.manifest else "Starting"
    say(f"{verb} from {start.description} at step {progress.step}")

    skips_to_come = [str(skip.step) for skip in progress.skips if skip.stop > progress.next_position]
    if skips_to_come:
        say(f"Passing over the batches that these steps would have had: {', '.join(skips_to_come)}")

    for change in start.changes:
        warn(f"after step {change.step}, {change}")
    for warning in start.warnings:
        warn(warning)


def _report_links(config: RunConfig, setup: Setup, world: World) -> None:
    """Time the links, on every rank, and warn of one that is too slow for this layout."""
    watchdog.progress("connecting")
    rates = links.measure(world)
    watchdog.progress("starting")
    if world.rank != 0:
        return
    say(links.summary(rates))

    step_tokens = config.train.global_batch_size * config.data.seq_len
    step_flops = step_tokens * setup.workload.flops_per_token(config)
    compute_seconds = step_flops / world.size / links.compute_rate(world.device)
    node_size = world.size // len(rates.hosts)
    traffic = traffic_estimate(config, setup, node_size)
    for warning in links.warnings(rates, traffic, compute_seconds):
        warn(warning)

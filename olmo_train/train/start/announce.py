"""What a job says about itself before its first step."""

import torch

from olmo_train.base.console import say, warn
from olmo_train.checkpoint.progress import Progress
from olmo_train.config import RunConfig
from olmo_train.data.stream import Stream
from olmo_train.job import hardware, links, watchdog
from olmo_train.job.world import World
from olmo_train.plan.estimate import Setup, traffic_estimate
from olmo_train.plan.setup import padding_notes
from olmo_train.plan.steps import Plan
from olmo_train.train.start.finder import Start


def announce(
    config: RunConfig, setup: Setup, world: World, stream: Stream, plan: Plan, start: Start, progress: Progress
) -> None:
    tokens = plan.tokens_after(plan.steps)
    active = f" ({config.model.active_parameters:,} active)" if config.model.moe else ""
    say(f"{config.run_name}: {config.model.n_parameters:,} parameters{active}, {plan.steps:,} steps, {tokens:,} tokens")
    say(f"{world.size} × {hardware.device_name(world.device)}, {config.parallel.strategy}, {setup}")
    for note in padding_notes(config, setup):
        say(note)
    for name, passes in stream.passes(tokens // config.data.seq_len).items():
        say(f"Source {name}: {passes:.3g} passes")
    if world.device.type == "cuda" and world.rank == 0:
        hardware.report_interconnect(rocm=torch.version.hip is not None)
    if world.size > 1:
        _report_links(config, setup, world)
    say(f"{'Resuming' if start.manifest else 'Starting'} from {start.description} at step {progress.step}")
    if ahead := [skip.step for skip in progress.skips if skip.stop > progress.next_position]:
        say(f"Passing over the batches that these steps would have had: {', '.join(map(str, ahead))}")
    for change in start.changes:
        warn(f"after step {change.step}, {change}")
    for warning in start.warnings:
        warn(warning)


def _report_links(config: RunConfig, setup: Setup, world: World) -> None:
    watchdog.progress("connecting")
    rates = links.measure(world)
    watchdog.progress("starting")
    if world.rank:
        return
    say(links.summary(rates))

    step_tokens = config.train.global_batch_size * config.data.seq_len
    step_flops = step_tokens * config.model.flops_per_token(config.data.seq_len)
    compute_seconds = step_flops / world.size / links.compute_rate(world.device)
    traffic = traffic_estimate(config, setup, world.size // len(rates.hosts))
    for warning in links.warnings(rates, traffic, compute_seconds):
        warn(warning)

"""Replays a range of a run: finds the route, says what stands in the way, and trains one leg after another."""

import gc
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch

from olmo_train.base.console import say, warn
from olmo_train.base.errors import require
from olmo_train.checkpoint.manifest import DamagedError, step_folder
from olmo_train.checkpoint.reader import Checkpoint
from olmo_train.checkpoint.state import Weights
from olmo_train.job import hardware, watchdog
from olmo_train.job.world import Hosts, World, join_world
from olmo_train.storage import Location, locate
from olmo_train.train.replay.handover import Handover
from olmo_train.train.replay.output import Output
from olmo_train.train.replay.replayer import Replayer
from olmo_train.train.replay.route import Route, find_route, recorded_segments, segment_of
from olmo_train.train.replay.settings import config_of, obstacles, stream_of


@dataclass
class Verdict:
    start_step: int
    met_steps: list[int]  # whose checksums were met
    differing_step: int | None
    obstacles: list[str]  # why the bits could not be expected to be the same


@watchdog.watching()
def replay(
    path: str, to_step: int, from_step: int | None = None, out: str | None = None, overrides: Sequence[str] = ()
) -> Verdict:
    """Train the run's steps after `from_step` again, and compare their checksums. Every rank must call it."""
    require(min(to_step, from_step or 0) >= 0, "--from and --to must be 0 or more")
    require(from_step is None or from_step < to_step, f"--from ({from_step}) must be before --to ({to_step})")
    run = locate(path)
    world = _join_world(run, to_step)
    hosts = world.hosts
    output = Output(locate(out), to_step, run, hosts) if out else None

    damaged: list[int] = []
    while True:
        route = hosts.on_first(lambda: find_route(run, from_step, to_step, bool(output), damaged))
        try:
            with _scratch_folder(hosts) as scratch, _restoring_threads():
                verdict = _follow(route, run, world, scratch, overrides, output)
            break
        except DamagedError as error:  # A live run may also have deleted the checkpoint since.
            if not route.checkpoint:
                raise
            warn(f"{error}; going back further")
            damaged.append(route.start_step)

    if output and verdict.differing_step is None:
        output.commit()
    elif output:
        output.discard()
    return verdict


def _join_world(run: Location, to_step: int) -> World:
    """Join the other ranks, on the kind of device that the run used if this job has one."""
    conditions = segment_of(recorded_segments(run), to_step).conditions
    device = "cpu" if conditions.on_cpu else "auto"
    hardware.tune(conditions.deterministic is not False, device)
    return join_world(device)


def _follow(
    route: Route, run: Location, world: World, scratch: str, overrides: Sequence[str], output: Output | None
) -> Verdict:
    # All that can be refused or doubted is, before the first step.
    configs = [config_of(leg, route, world, scratch, overrides) for leg in route.legs]
    streams = []
    doubts = []
    for leg, config in zip(route.legs, configs, strict=True):
        streams.append(world.hosts.on_first(partial(stream_of, leg, config, route.newest_data)))
        if leg.first_step <= leg.last_step and (reasons := obstacles(leg, route, config, world)):
            doubts.append(f"the bits of {leg} may not be the same: {'; '.join(reasons)}")
    _announce(route, run, doubts)

    weights: Weights | None = None
    if route.checkpoint:
        weights = Checkpoint(step_folder(run, route.start_step), route.checkpoint)

    differing_step = None
    for leg, config, stream in zip(route.legs, configs, streams, strict=True):
        replayer = Replayer(config, stream, route, leg, weights, output)
        weights = None
        if threads := leg.segment.conditions.threads:
            torch.set_num_threads(threads)
        if replayer.differing_step is None:
            replayer.replay()

        differing_step = replayer.differing_step
        if differing_step is not None or leg is route.legs[-1]:
            break
        weights = Handover(replayer.model, replayer.optimizer, world.hosts)
        del replayer
        gc.collect()  # The device may not hold two models.

    met_steps = [step for step in sorted(route.rows) if differing_step is None or step < differing_step]
    return Verdict(route.start_step, met_steps, differing_step, doubts)


def _announce(route: Route, run: Location, doubts: list[str]) -> None:
    origin = route.legs[0].segment.origin
    if route.checkpoint or not origin:
        source = str(step_folder(run, route.start_step))
    else:
        source = origin.load_path or "the seed's weights"
    say(f"Replaying steps {route.start_step + 1} to {route.last_step} of {run}, from {source}")

    for before, after in pairwise(leg.segment for leg in route.legs):
        if changes := before.conditions.differences(after.conditions):
            say(f"The run's bits changed after step {after.step}, where {'; '.join(changes.values())}")
    for doubt in doubts:
        warn(doubt)


@contextmanager
def _scratch_folder(hosts: Hosts) -> Iterator[str]:
    """Yield a folder to be the `save_folder`, since a callback or a failing rank writes there."""
    folder = hosts.on_first(lambda: tempfile.mkdtemp(prefix="olmo-train-replay-"))
    try:
        yield folder
    finally:
        if hosts.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _restoring_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)

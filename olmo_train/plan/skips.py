"""Turns `train.skip_steps` into the samples that a run passes over.

Steps are numbered as they would be without the key, so one entry does not move another. A rollback gives the steps
after it other batches, and their entries follow, so it does not matter whether the key was set before or after it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from olmo_train.checkpoint.progress import Progress, Skip
from olmo_train.config import RunConfig
from olmo_train.plan.steps import Plan


def _without_skips(progress: Progress) -> Progress:
    """Returns where the run would be if it had passed over nothing since its last rollback."""
    since = max((r.position for r in progress.rollbacks if r.to_step <= progress.step), default=0)
    position, passed_over = progress.next_position, 0
    for skip in progress.skips:
        if count := len(range(max(skip.start, since), min(skip.stop, position))):
            passed_over, since = passed_over + count, skip.stop
    pending = [rollback for rollback in progress.rollbacks if rollback.to_step > progress.step]
    return replace(progress, position=position - passed_over, rollbacks=pending, skips=[], stretches=[])


def with_skips(config: RunConfig, epoch_size: int, progress: Progress) -> Progress:
    """Returns `progress` with the config's entries, and with those that it has passed over already."""
    wanted = config.train.skip_steps
    skips = [skip for skip in progress.skips if skip.step in wanted or skip.start < progress.furthest_position]
    unskipped = _without_skips(progress)
    plan = Plan(config, epoch_size, unskipped)
    for step in set(wanted) - {skip.step for skip in skips}:
        samples = plan.samples_of(step, unskipped.rollbacks) if step > progress.step else range(0)
        left = range(max(samples[0], progress.next_position), samples[-1] + 1) if samples else samples
        skips.append(Skip(step, left[0], left[-1] + 1) if left else Skip(step, 0, 0))
    return replace(progress, skips=sorted(skips, key=lambda skip: (skip.start, skip.step)))


def after_rollback(config: RunConfig, epoch_size: int, restored: Progress, tripped_at: Progress) -> Progress:
    """Returns `restored` with the rollbacks of `tripped_at`, and with the entries that lie ahead found anew."""
    to_step, position = tripped_at.rollbacks[-1].to_step, restored.position
    if restored.step < to_step:  # That step's save failed, so the run replays the steps up to it.
        position = Plan(config, epoch_size, tripped_at).samples_of(to_step, [])[-1] + 1
    behind = [skip for skip in tripped_at.skips if (skip.start < position if skip.stop else skip.step <= to_step)]
    return with_skips(config, epoch_size, replace(restored, rollbacks=tripped_at.rollbacks, skips=behind))


def skip_warnings(config: RunConfig, epoch_size: int, before: Progress, after: Progress) -> list[str]:
    """Returns a warning for the entries of `after` that will have no effect."""
    plan, warnings = Plan(config, epoch_size, after), []
    if late := [skip.step for skip in after.skips if not skip.stop and skip not in before.skips]:
        warnings.append(
            f"train.skip_steps: the batches of {late} have been trained on already, as the run is at step "
            f"{after.step}. To undo that, start from an earlier checkpoint as load_path, in another save_folder"
        )
    last_sample = plan.samples_of(max(plan.final_step, after.step + 1), after.rollbacks)[-1]
    if unreached := [skip.step for skip in after.skips if skip.start > last_sample]:
        warnings.append(f"train.skip_steps: the run ends before the batches of {unreached}")
    return warnings


def entries_for(config: RunConfig, before: Progress, samples: Sequence[int], epoch_size: int) -> list[int]:
    """Returns the entries of `train.skip_steps` that would pass over `samples`, the batch that follows `before`."""
    plan, entries = Plan(config, epoch_size, _without_skips(before)), []
    for step in itertools.count(before.step + 1):
        batch = plan.samples_of(step, [])
        if batch[0] > samples[-1]:
            break
        entries += [step] * any(index in batch for index in samples)
    return entries

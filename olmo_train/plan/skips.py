"""Turns `train.skip_steps` into the samples that a run skips.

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
    """Returns where the run would be if it had skipped nothing since its last rollback."""
    reached = [rollback for rollback in progress.rollbacks if rollback.to_step <= progress.step]
    pending = [rollback for rollback in progress.rollbacks if rollback.to_step > progress.step]
    position = progress.next_position

    counted_up_to = max((rollback.position for rollback in reached), default=0)
    n_skipped = 0
    for skip in progress.skips:
        skipped = range(max(skip.start, counted_up_to), min(skip.stop, position))
        if skipped:
            n_skipped += len(skipped)
            counted_up_to = skip.stop
    return replace(progress, position=position - n_skipped, rollbacks=pending, skips=[], stretches=[])


def with_skips(config: RunConfig, epoch_size: int, progress: Progress) -> Progress:
    """Returns `progress` with the config's entries, and with those that it has skipped already."""
    wanted = config.train.skip_steps
    skips = [skip for skip in progress.skips if skip.step in wanted or skip.start < progress.furthest_position]
    unskipped = _without_skips(progress)
    plan = Plan(config, epoch_size, unskipped)

    def new_skip(step: int) -> Skip:
        """Returns the entry for what is left of a step's batch, which is empty if it has been trained on."""
        if step <= progress.step:
            return Skip(step, 0, 0)
        samples = plan.samples_of(step, unskipped.rollbacks)
        start = max(samples[0], progress.next_position)
        stop = samples[-1] + 1
        return Skip(step, start, stop) if start < stop else Skip(step, 0, 0)

    new_steps = set(wanted) - {skip.step for skip in skips}
    skips += [new_skip(step) for step in new_steps]
    return replace(progress, skips=sorted(skips, key=lambda skip: (skip.start, skip.step)))


def after_rollback(config: RunConfig, epoch_size: int, restored: Progress, tripped_at: Progress) -> Progress:
    """Returns `restored` with the rollbacks of `tripped_at`, and with the entries that lie ahead found anew."""
    to_step = tripped_at.rollbacks[-1].to_step
    position = restored.position
    if restored.step < to_step:  # That step's save failed, so the run replays the steps up to it.
        position = Plan(config, epoch_size, tripped_at).samples_of(to_step, [])[-1] + 1

    def is_behind(skip: Skip) -> bool:
        is_empty = skip.stop == 0
        return skip.step <= to_step if is_empty else skip.start < position

    behind = [skip for skip in tripped_at.skips if is_behind(skip)]
    return with_skips(config, epoch_size, replace(restored, rollbacks=tripped_at.rollbacks, skips=behind))


def skip_warnings(config: RunConfig, epoch_size: int, before: Progress, after: Progress) -> list[str]:
    """Returns a warning for the entries of `after` that will have no effect."""
    warnings = []
    if late := [skip.step for skip in after.skips if not skip.stop and skip not in before.skips]:
        warnings.append(
            f"train.skip_steps: the batches of {late} have been trained on already, as the run is at step "
            f"{after.step}. To undo that, start from an earlier checkpoint as load_path, in another save_folder"
        )

    plan = Plan(config, epoch_size, after)
    last_sample = plan.samples_of(max(plan.final_step, after.step + 1), after.rollbacks)[-1]
    if unreached := [skip.step for skip in after.skips if skip.start > last_sample]:
        warnings.append(f"train.skip_steps: the run ends before the batches of {unreached}")
    return warnings


def entries_for(config: RunConfig, before: Progress, samples: Sequence[int], epoch_size: int) -> list[int]:
    """Returns the entries of `train.skip_steps` that would skip `samples`, the batch that follows `before`."""
    plan = Plan(config, epoch_size, _without_skips(before))
    entries = []
    for step in itertools.count(before.step + 1):
        batch = plan.samples_of(step, [])
        if batch[0] > samples[-1]:
            break
        if any(index in batch for index in samples):
            entries.append(step)
    return entries

"""Says what another `train.duration` does to the learning rate of a run under way, and asks which is meant."""

import shlex
from dataclasses import replace

from olmo_train.checkpoint.manifest import has_manifest, step_folder
from olmo_train.checkpoint.progress import Progress
from olmo_train.config import RunConfig, dump_yaml
from olmo_train.config.spans import parse_span
from olmo_train.plan.steps import Plan
from olmo_train.storage import locate


def _command(config: RunConfig, values: dict[str, object]) -> str:
    """Returns the command that trains `config` with these values too, quoted for YAML and for the shell."""
    overrides = [dump_yaml({key: value}).strip().replace(": ", "=", 1) for key, value in values.items()]
    return shlex.join(["olmo-train", "train", *(config.arguments or ["CONFIG"]), *overrides])


class Extension:
    """Compares the schedule of `old`, which trained a checkpoint up to `progress`, with that of `new`."""

    def __init__(
        self, old: RunConfig, old_epoch_size: int, new: RunConfig, epoch_size: int, progress: Progress
    ) -> None:
        self._new = new
        self._epoch_size = epoch_size
        self._progress = progress
        self._old_plan = Plan(old, old_epoch_size, progress)
        self._plan = Plan(new, epoch_size, progress)

        self._length = new.optim.schedule.length or new.train.duration
        self._old_length = old.optim.schedule.length or old.train.duration
        if old_epoch_size != epoch_size and parse_span(self._old_length).unit == "epochs":
            self._old_length = self._old_plan.step_of(self._old_length)  # Other data has other epochs.
        self._moves_the_end = self._length != self._old_length and 0 < progress.step < self._plan.last_step

    def _moves_the_rate(self) -> bool:
        """Returns whether the two lengths give other rates, both for the last step and for the next."""
        optim = self._new.optim
        optim = replace(optim, schedule=replace(optim.schedule, length=self._old_length))
        unmoved = Plan(replace(self._new, optim=optim), self._epoch_size, self._progress)
        steps = (self._progress.step, self._progress.step + 1)
        return all(unmoved.learning_rate(step) != self._plan.learning_rate(step) for step in steps)

    def refusal(self) -> str | None:
        """Returns why the run may not go on, if its rate would jump and the config does not say that it should."""
        if not self._moves_the_end or self._new.optim.schedule.length is not None or not self._moves_the_rate():
            return None

        choices: dict[str, dict[str, object]] = {
            "To keep the schedule, and stay at its last rate after its end": {
                "optim.schedule.length": self._old_length
            },
            "To take the new schedule, with that jump": {"optim.schedule.length": self._length},
        }
        if branch := self._branch_before_the_decay():
            choices[f"To go on from step {self._old_plan.decay_step}, as if the decay had not begun"] = branch

        listed = "".join(f"\n{choice}:\n  {_command(self._new, values)}" for choice, values in choices.items())
        return f"{self._jump()}. Say with optim.schedule.length which schedule is meant.{listed}"

    def resume_warning(self) -> str | None:
        """Returns the warning for going on in the same folder, if one is due."""
        return self._warning_because(self._past_difference()) if self._moves_the_end else None

    def branch_warning(self) -> str | None:
        """Returns the warning for going on from the checkpoint as `load_path`, if one is due."""
        if not self._moves_the_end:
            return None
        reason = self._past_difference()
        step = self._progress.step
        if not reason and self._new.optim.schedule.rewarm and self._plan.warmup_step:
            reason = f"optim.schedule.rewarm warms up again at step {step}"
        if not reason and any(rollback.last_bad_step > step for rollback in self._progress.rollbacks):
            reason = f"it has skipped batches that were bad after step {step}, at the rates of the old schedule"
        return self._warning_because(reason)

    def _jump(self) -> str:
        step = self._progress.step
        return (
            f"the schedule now ends at {self._length} instead of {self._old_length}, which moves the learning rate "
            f"from {self._old_plan.learning_rate(step):.3g} at step {step} to {self._plan.learning_rate(step + 1):.3g}"
        )

    def _warning_because(self, reason: str | None) -> str | None:
        if not reason:
            return None
        return f"the result will differ from a run that was this long from the start: {reason}"

    def _past_difference(self) -> str | None:
        """Returns why the steps so far did not have the rates that the new config gives them, if they did not."""
        old = self._old_plan
        new = self._plan
        step = self._progress.step

        def differs_at(step: int) -> bool:
            return old.learning_rate(step) != new.learning_rate(step)

        if step >= max(old.warmup_step, new.warmup_step) and differs_at(step):
            return self._jump()
        if self._new.optim.schedule.warmup is None and old.warmup_step != new.warmup_step and differs_at(1):
            return (
                f"the default warm-up of 2% was {old.warmup_step} steps, and would now be {new.warmup_step}. "
                f"It equals a run with optim.schedule.warmup={old.warmup_step}"
            )
        return "the warm-up differs" if differs_at(1) or differs_at(step) else None

    def _branch_before_the_decay(self) -> dict[str, object] | None:
        """Returns the overrides that branch a `wsd` run from where its decay began, if that step is saved."""
        new = self._new
        run = locate(new.save_folder)
        step = self._old_plan.decay_step
        if step is None or step > (self._plan.decay_step or 0) or not has_manifest(run, step):
            return None

        values: dict[str, object] = {
            "load_path": str(step_folder(run, step)),
            "save_folder": f"{str(run).rstrip('/')}-longer",
        }
        values |= {key: True for key in ("load_progress", "load_optimizer") if not getattr(new, key)}
        if new.optim.schedule.warmup is None:
            values["optim.schedule.warmup"] = self._old_plan.warmup_step
        if new.optim.schedule.rewarm:
            values["optim.schedule.rewarm"] = False
        return values

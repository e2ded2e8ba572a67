"""Bad steps: each is skipped on the device, and several in a row call for a rollback."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from olmo_train.checkpoint.progress import GuardState, Progress, Rollback
from olmo_train.errors import UserError
from olmo_train.loop_config import GuardConfig


class Guard:
    def __init__(self, config: GuardConfig, save_every: int | None, device: torch.device) -> None:
        self.config, self._save_every, self._device = config, save_every, device
        self.restore(GuardState())

    def restore(self, state: GuardState) -> None:
        self.skipped_steps, self.bad_streak = state.skipped_steps, state.bad_streak
        self.tripped_at: Progress | None = None
        # The NaNs of a window that is not yet full make every comparison false.
        norms = ([math.nan] * self.config.spike_window + state.recent_grad_norms)[-self.config.spike_window :]
        self._window = torch.tensor(norms, dtype=torch.float64, device=self._device)

    def state(self) -> GuardState:
        norms = [norm for norm in self._window.tolist() if not math.isnan(norm)]
        return GuardState(self.skipped_steps, self.bad_streak, norms)

    def is_bad(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """Both are global, so every rank decides alike, and the host need not know yet."""
        bad = ~(loss + grad_norm).isfinite()
        if self.config.spike_factor:
            bad |= grad_norm > self.config.spike_factor * self._window.mean()
            self._window = torch.where(bad, self._window, torch.cat([self._window[1:], grad_norm[None]]))
        return bad

    def count(self, progress: Progress, skipped: bool) -> None:
        """The host hears of a step one step late. What follows a trip is undone, so it is not counted."""
        if self.tripped_at is None:
            self.skipped_steps += skipped
            self.bad_streak = self.bad_streak + 1 if skipped else 0
            if self.bad_streak >= self.config.max_bad_steps:
                self.tripped_at = progress

    def return_step(self, progress: Progress) -> int | None:
        """Where a rollback would go from here: a function of steps alone, so timing cannot change it."""
        if self._save_every is None or len(progress.rollbacks) >= self.config.max_rollbacks:
            return None
        last_good = progress.step - self.bad_streak
        earlier = (rollback.to_step for rollback in progress.rollbacks)
        return max(last_good - last_good % self._save_every, progress.origin, *earlier)

    def rollback(self, tripped_at: Progress) -> Progress:
        """`tripped_at`, with the rollback that it calls for added."""
        first, step = tripped_at.step - self.bad_streak + 1, self.return_step(tripped_at)
        if step is None:
            why = "checkpoint.every is null" if self._save_every is None else "guard.max_rollbacks is used up"
            raise UserError(
                f"the run has diverged: steps {first} to {tripped_at.step} had a non-finite loss or gradient, or "
                f"a spike, after {len(tripped_at.rollbacks)} rollbacks, and {why}. Try a lower optim.lr, and "
                "look at those steps with `olmo-train inspect`"
            )
        record = Rollback(step, first, tripped_at.step, tripped_at.position)
        return replace(tripped_at, rollbacks=[*tripped_at.rollbacks, record])

"""The learning rate and the clip threshold, in closed form: a resume has nothing to restore."""

import math
from collections.abc import Callable

from olmo_train.base.errors import require
from olmo_train.base.registry import lookup, register, require_signature
from olmo_train.config.optim import OptimConfig


class Schedule:
    def __init__(self, config: OptimConfig, duration: int | str, origin: int, measure: Callable[..., int]) -> None:
        """Time is in the warm-up's unit. `measure` converts a span to it, and `origin` is the run's start."""
        self.config = config
        schedule = config.schedule
        self.end = measure(schedule.length or duration)
        self.warmup = min(2000, self.end // 50) if schedule.warmup is None else measure(schedule.warmup)
        self.decay = measure(schedule.decay, at_end=True) if schedule.decay else self.end / 10
        # Where the rate begins to fall from its peak.
        self.decay_start = max(self.warmup, self.end - self.decay) if schedule.name == "wsd" else self.warmup
        self.clip_warmup = measure(config.clip_warmup)
        self.origin = origin
        self.peak = config.lr
        self.last = schedule.final * config.lr
        self._after_warmup = lookup("schedule", schedule.name)
        require_signature(f"the schedule {schedule.name!r}", self._after_warmup, 0, self)

    def learning_rate(self, t: int) -> float:
        """The rate of the update that ends at time `t`: the first one has t = 1, or one batch of tokens."""
        if self.config.schedule.rewarm and t < self.origin + self.warmup:
            return self._without_rewarm(self.origin + self.warmup) * (t - self.origin) / self.warmup
        return self._without_rewarm(t)

    def _without_rewarm(self, t: int) -> float:
        if t < self.warmup:
            start = self.config.schedule.warmup_start * self.peak
            return start + (self.peak - start) * t / self.warmup
        rate = self._after_warmup(t, self)
        is_rate = hasattr(rate, "__float__") and math.isfinite(rate)
        require(is_rate, f"the schedule {self.config.schedule.name!r} must return a finite number, not {rate!r}")
        return float(rate)

    def decayed(self, t: int) -> float:
        """Return how much of the decay is over at time `t`, from 0 to 1."""
        return 1.0 if t >= self.end else max(0, t - self.decay_start) / (self.end - self.decay_start)

    def max_grad_norm(self, t: int) -> float:
        """The threshold of the update that begins at time `t`. OLMo sets it after each update, for the next."""
        factor = self.config.clip_warmup_factor if 0 < t <= self.clip_warmup else 1.0
        return (self.config.max_grad_norm or math.inf) * factor


@register("schedule", "cosine")
def cosine(t: int, schedule: Schedule) -> float:
    return schedule.last + (schedule.peak - schedule.last) * ((1 + math.cos(math.pi * schedule.decayed(t))) / 2)


@register("schedule", "half_cosine")
def half_cosine(t: int, schedule: Schedule) -> float:
    """Return the second half of a cosine, which falls fastest at once. It extends a cosine run from its midpoint."""
    return schedule.last + (schedule.peak - schedule.last) * (1 - math.sin(math.pi / 2 * schedule.decayed(t)))


@register("schedule", "linear")
@register("schedule", "wsd")
def linear(t: int, schedule: Schedule) -> float:
    return schedule.last + (schedule.peak - schedule.last) * (1 - schedule.decayed(t))


@register("schedule", "constant")
def constant(t: int, schedule: Schedule) -> float:
    return schedule.peak


@register("schedule", "inverse_sqrt")
def inverse_sqrt(t: int, schedule: Schedule) -> float:
    return schedule.peak * math.sqrt(schedule.warmup / t)

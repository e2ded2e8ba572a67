"""The arithmetic between steps, tokens and epochs, for a batch size that may ramp up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from olmo_train.checkpoint.progress import Progress, Rollback
from olmo_train.config import RunConfig
from olmo_train.config.spans import Span, parse_span, parse_tokens, tokens_for
from olmo_train.optim.schedule import Schedule


class _Phase(NamedTuple):
    """The steps that have one batch size."""

    steps_before: int
    tokens_before: int
    batch_size: int


class Plan:
    """Counts onward from `start`, so a run that resumes with another batch size still ends on its tokens."""

    def __init__(self, config: RunConfig, epoch_size: int, start: Progress | None = None) -> None:
        self._config = config
        self._epoch_size = epoch_size
        self._start = start or Progress()
        self._seq_len = config.data.seq_len

        # A length that ends before `start` is measured rightly only by the phases that led there.
        self._phases = self._phases_from(0, 0)
        if self.tokens_after(self._start.step) != self._start.tokens:
            self._phases = self._phases_from(self._start.step, self._start.tokens)

        self.steps = self.step_of(config.train.duration)
        self.final_step = self.steps + config.train.extra_steps
        stop_at = config.train.stop_at
        self.last_step = self.final_step if stop_at is None else min(self.step_of(stop_at), self.final_step)

        self._in_tokens = self._parse(config.optim.schedule.warmup or 0).unit == "tokens"
        origin = self._measure(self._start.origin)
        self._schedule = Schedule(config.optim, config.train.duration, origin, self._measure)

    def _phases_from(self, step: int, tokens: int) -> list[_Phase]:
        """Returns the rest of the batch ramp, and then the full batch, for a run that is at `step` and `tokens`."""
        phases = []
        for stage in self._config.train.batch_ramp:
            step_tokens = stage.size * self._seq_len
            n_steps = math.ceil(Fraction(parse_tokens(stage.until) - tokens, step_tokens))
            if n_steps > 0:
                phases.append(_Phase(step, tokens, stage.size))
                step += n_steps
                tokens += n_steps * step_tokens
        return [*phases, _Phase(step, tokens, self._config.train.global_batch_size)]

    def _phase_after_step(self, step: int) -> _Phase:
        begun = [phase for phase in self._phases if phase.steps_before <= step]
        return begun[-1] if begun else self._phases[0]

    def _steps_for(self, tokens: int) -> Fraction:
        """Returns the step, not rounded, after which the run has trained on `tokens`."""
        begun = [phase for phase in self._phases if phase.tokens_before <= tokens]
        phase = begun[-1] if begun else self._phases[0]
        return phase.steps_before + Fraction(tokens - phase.tokens_before, phase.batch_size * self._seq_len)

    def batch_size(self, step: int) -> int:
        return self._phase_after_step(step - 1).batch_size

    def tokens_after(self, step: int) -> int:
        phase = self._phase_after_step(step)
        return phase.tokens_before + (step - phase.steps_before) * phase.batch_size * self._seq_len

    def _parse(self, span: int | str) -> Span:
        """Returns the span in steps, tokens or epochs."""
        parsed = parse_span(span)
        if parsed.unit != "xC":
            return parsed
        tokens = tokens_for(parsed.amount, self._config.model.active_parameters)
        return Span(Fraction(tokens), "tokens")

    def _tokens_of(self, span: int | str) -> int:
        amount, unit = self._parse(span)
        if unit == "steps":
            return self.tokens_after(int(amount))
        if unit == "epochs":
            return int(amount * self._epoch_size) * self._seq_len
        return int(amount)

    def step_of(self, span: int | str) -> int:
        """Returns the step at which a length ends."""
        amount, unit = self._parse(span)
        if unit == "steps":
            return int(amount)
        steps = self._steps_for(self._tokens_of(span))
        return math.ceil(steps) if unit == "tokens" else math.floor(steps)

    def _measure(self, span: int | str, at_end: bool = False) -> int:
        """Returns a span in the schedule's unit. `at_end`, it is the length of a last stretch, at the full batch."""
        if at_end:
            train = replace(self._config.train, batch_ramp=[])
            optim = replace(self._config.optim, schedule=replace(self._config.optim.schedule, decay=None))
            return Plan(replace(self._config, train=train, optim=optim), self._epoch_size)._measure(span)
        if not parse_span(span).amount:
            return 0
        return self._tokens_of(span) if self._in_tokens else self.step_of(span)

    @property
    def warmup_step(self) -> int:
        warmup = self._config.optim.schedule.warmup
        return self._schedule.warmup if warmup is None else self.step_of(warmup)

    @property
    def decay_step(self) -> int | None:
        """The last step that a `wsd` decay does not touch, from which a longer run can go on. None if there is none."""
        schedule = self._schedule
        if self._config.optim.schedule.name != "wsd" or schedule.decay_start >= schedule.end:
            return None
        step = math.floor(schedule.decay_start)
        if self._in_tokens:
            step = math.floor(self._steps_for(tokens=step))
        return step if step > self._start.origin else None

    def _time(self, step: int) -> int:
        return self.tokens_after(step) if self._in_tokens else step

    def learning_rate(self, step: int) -> float:
        return self._schedule.learning_rate(self._time(step))

    def max_grad_norm(self, step: int) -> float:
        return self._schedule.max_grad_norm(self._time(step - 1))

    def advance(self, progress: Progress) -> Progress:
        return progress.after_step(self.batch_size(progress.step + 1), self._seq_len)

    def batches(self, progress: Progress) -> Iterator[Sequence[int]]:
        """Yields the global sample indices of each step after `progress`."""
        while True:
            yield progress.next_samples(self.batch_size(progress.step + 1))
            progress = self.advance(progress)

    def tokens_before(self, step: int) -> int:
        """Returns `tokens_after(step - 1)`, but by the batch sizes that the steps up to `start` really had."""
        start = self._start
        if step > start.step or not start.stretches:
            return self.tokens_after(step - 1)

        ends = [*(stretch.step for stretch in start.stretches[1:]), start.step]
        samples_since = 0
        for stretch, end in zip(start.stretches, ends, strict=True):
            n_steps = max(0, end - max(stretch.step, step - 1))
            samples_since += n_steps * stretch.batch_size
        return start.tokens - samples_since * self._seq_len

    def samples_of(self, step: int, rollbacks: list[Rollback]) -> Sequence[int]:
        """Returns the global sample indices of `step`, allowing for rollbacks and skips."""
        start = self._start
        begun = [stretch for stretch in start.stretches if stretch.step < step]
        if step <= start.step and begun:  # The run has recorded it.
            stretch = begun[-1]
            offset = (step - 1 - stretch.step) * stretch.batch_size
            return start.samples_from(stretch.position, offset, stretch.batch_size)

        # Count on from the last step after which the position is known.
        known = [(rollback.to_step, rollback.position) for rollback in rollbacks if rollback.to_step < step]
        if step > start.step or not known:
            known.append((start.step, start.position))
        since, position = max(known)
        offset = (self.tokens_after(step - 1) - self.tokens_after(since)) // self._seq_len
        return start.samples_from(position, offset, self.batch_size(step))

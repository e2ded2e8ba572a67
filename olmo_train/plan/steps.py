"""The arithmetic between steps, tokens and epochs, for a batch size that may ramp up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from fractions import Fraction

from olmo_train.checkpoint.progress import Progress, Rollback
from olmo_train.config import RunConfig
from olmo_train.config.spans import Span, parse_span, parse_tokens, tokens_for
from olmo_train.optim.schedule import Schedule


class Plan:
    """Counts onward from `start`, so a run that resumes with another batch size still ends on its tokens."""

    def __init__(self, config: RunConfig, epoch_size: int, start: Progress | None = None) -> None:
        self._config, self._epoch_size, self._start = config, epoch_size, start or Progress()
        self._seq_len = config.data.seq_len
        # A length that ends before `start` is measured rightly only by the stages that led there.
        self._stages = self._stages_from(0, 0)
        if self.tokens_after(self._start.step) != self._start.tokens:
            self._stages = self._stages_from(self._start.step, self._start.tokens)
        self.steps = self.step_of(config.train.duration)
        self.final_step = self.steps + config.train.extra_steps
        stop_at = config.train.stop_at
        self.last_step = self.final_step if stop_at is None else min(self.step_of(stop_at), self.final_step)
        self._in_tokens = self._parse(config.optim.schedule.warmup or 0).unit == "tokens"
        origin = self._measure(self._start.origin)
        self._schedule = Schedule(config.optim, config.train.duration, origin, self._measure)

    def _stages_from(self, step: int, tokens: int) -> list[tuple[int, int, int]]:
        """Returns, for each batch size, the step and the tokens before it begins, and the size."""
        stages = []
        for stage in self._config.train.batch_ramp:
            if (steps := -((tokens - parse_tokens(stage.until)) // (stage.size * self._seq_len))) > 0:
                stages.append((step, tokens, stage.size))
                step, tokens = step + steps, tokens + steps * stage.size * self._seq_len
        return [*stages, (step, tokens, self._config.train.global_batch_size)]

    def _stage(self, column: int, value: int) -> tuple[int, int, int]:
        return next((stage for stage in reversed(self._stages) if stage[column] <= value), self._stages[0])

    def batch_size(self, step: int) -> int:
        return self._stage(0, step - 1)[2]

    def tokens_after(self, step: int) -> int:
        first, tokens, size = self._stage(0, step)
        return tokens + (step - first) * size * self._seq_len

    def _parse(self, span: int | str) -> Span:
        """Returns the span in steps, tokens or epochs."""
        amount, unit = parsed = parse_span(span)
        if unit != "xC":
            return parsed
        return Span(Fraction(tokens_for(amount, self._config.model.active_parameters)), "tokens")

    def _tokens_of(self, span: int | str) -> int:
        amount, unit = self._parse(span)
        if unit == "steps":
            return self.tokens_after(int(amount))
        return int(amount) if unit == "tokens" else int(amount * self._epoch_size) * self._seq_len

    def step_of(self, span: int | str) -> int:
        """Returns the step at which a length ends."""
        amount, unit = self._parse(span)
        if unit == "steps":
            return int(amount)
        first, tokens, size = self._stage(1, wanted := self._tokens_of(span))
        rounded = math.ceil if unit == "tokens" else math.floor
        return first + rounded(Fraction(wanted - tokens, size * self._seq_len))

    def _measure(self, span: int | str, at_end: bool = False) -> int:
        """A span in the schedule's unit. `at_end`, it is the length of a last stretch, at the full batch."""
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
            first, tokens, size = self._stage(1, step)
            step = first + (step - tokens) // (size * self._seq_len)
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
        """The global sample indices of each step after `progress`."""
        while True:
            yield progress.next_samples(self.batch_size(progress.step + 1))
            progress = self.advance(progress)

    def tokens_before(self, step: int) -> int:
        """Like `tokens_after(step - 1)`, but by the batch sizes that the steps up to `start` really had."""
        start = self._start
        if step > start.step or not start.stretches:
            return self.tokens_after(step - 1)
        ends = [*(stretch.step for stretch in start.stretches[1:]), start.step]
        later = zip(start.stretches, ends, strict=True)
        samples = sum(stretch.batch_size * len(range(max(stretch.step, step - 1), end)) for stretch, end in later)
        return start.tokens - samples * self._seq_len

    def samples_of(self, step: int, rollbacks: list[Rollback]) -> Sequence[int]:
        """Returns the global sample indices of `step`, allowing for rollbacks and skips."""
        start = self._start
        if step <= start.step and (stretches := [stretch for stretch in start.stretches if stretch.step < step]):
            since, position, size = astuple(stretches[-1])
            return start.samples_from(position, (step - 1 - since) * size, size)
        jumps = [(r.to_step, r.position) for r in rollbacks if r.to_step < step]
        jumps += [(start.step, start.position)] if step > start.step or not jumps else []
        since, position = max(jumps)
        offset = (self.tokens_after(step - 1) - self.tokens_after(since)) // self._seq_len
        return start.samples_from(position, offset, self.batch_size(step))

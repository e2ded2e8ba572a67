"""How far a run has come. With the tensors, this is all that a resume needs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from olmo_train.base.errors import on_one_line


@dataclass(frozen=True)
class Rollback:
    to_step: int
    first_bad_step: int
    last_bad_step: int
    position: int  # where the data goes on after `to_step`: just past the bad batches


@dataclass(frozen=True)
class Skip:
    """An entry of `train.skip_steps`, as global sample indices. It is empty if they had been trained on already."""

    step: int
    start: int
    stop: int


@dataclass(frozen=True)
class Stretch:
    """The steps after `step` read on from `position`, in batches of one size."""

    step: int
    position: int
    batch_size: int


@dataclass(frozen=True)
class Progress:
    step: int = 0
    tokens: int = 0  # trained on
    position: int = 0  # the next global sample index; rollbacks and skips move it ahead of the tokens
    origin: int = 0  # the step at which this run began, which `load_path` may have brought
    rollbacks: list[Rollback] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)  # by `start`
    stretches: list[Stretch] = field(default_factory=list)  # of the steps so far, to find their samples again

    @property
    def next_position(self) -> int:
        """`position`, or further on if a rollback has just returned to this step."""
        reached = [rollback.position for rollback in self.rollbacks if rollback.to_step <= self.step]
        return max([self.position, *reached])

    @property
    def furthest_position(self) -> int:
        """The first global sample index that no step has had, not even one that a rollback has undone."""
        return max([self.position, *(rollback.position for rollback in self.rollbacks)])

    def samples_from(self, position: int, offset: int, count: int) -> Sequence[int]:
        """Returns `count` global sample indices, the first `offset` past `position`. Skipped ones do not count."""
        first = self._past_skips(position, offset)
        last = self._past_skips(position, offset + count - 1)
        if last - first < count:
            return range(first, last + 1)

        skipped = [range(skip.start, skip.stop) for skip in self.skips if first < skip.start < last]
        return [index for index in range(first, last + 1) if not any(index in skip for skip in skipped)]

    def _past_skips(self, position: int, offset: int) -> int:
        """Returns the index that lies `offset` unskipped samples after `position`."""
        index = position + offset
        for skip in self.skips:
            start = max(skip.start, position)
            if start <= index and start < skip.stop:
                index += skip.stop - start
                position = skip.stop
        return index

    def next_samples(self, batch_size: int) -> Sequence[int]:
        return self.samples_from(self.next_position, 0, batch_size)

    def after_step(self, batch_size: int, seq_len: int) -> "Progress":
        stretches = self.stretches
        has_same_size = bool(stretches) and stretches[-1].batch_size == batch_size
        if not has_same_size or self.next_position != self.position:
            stretches = [*stretches, Stretch(self.step, self.next_position, batch_size)]

        return replace(
            self,
            step=self.step + 1,
            tokens=self.tokens + batch_size * seq_len,
            position=self.next_samples(batch_size)[-1] + 1,
            stretches=stretches,
        )


@dataclass
class GuardState:
    skipped_steps: int = 0
    bad_streak: int = 0
    recent_grad_norms: list[float] = field(default_factory=list)
    spike_streak: int = 0  # the last steps of `bad_streak` that were finite
    audited_step: int | None = None  # the last that passed an audit, in a run that has them
    skipped_at: list[int] = field(default_factory=list)  # the steps, but for those that a rollback has undone


@dataclass(frozen=True)
class Change:
    """A config key that affects learning, and whose new value holds for the steps after `step`."""

    step: int
    tokens: int
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        if self.key == "data":  # The files themselves, where `new` says how they differ.
            return on_one_line(f"the data has changed: {self.new}")
        if self.key == "bits":  # What they depend on, likewise.
            return on_one_line(f"the bits differ from an unbroken run's, from step {self.step + 1} on: {self.new}")
        return on_one_line(f"{self.key} was {_as_text(self.old)} and is now {_as_text(self.new)}")


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)

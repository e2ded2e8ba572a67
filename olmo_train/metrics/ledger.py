"""Where the wall time went, summed over restarts, and which rank is slow."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

from olmo_train.metrics.history import Row

ACTIVITIES = ("startup", "compile", "steps", "data", "save", "eval", "redo")


class Ledger:
    """Every second of the process belongs to exactly one activity."""

    def __init__(self, started_at: float) -> None:
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self.furthest_step = 0  # Steps up to this one were done before, and then lost.
        self._activity = "startup"
        self._since = started_at

    def carry_over(self, last_row: Row) -> None:
        for activity in ACTIVITIES:
            self.seconds[activity] += last_row.get(f"time/{activity}") or 0
        self.furthest_step = last_row.get("run/furthest_step", 0)

    def switch(self, activity: str) -> str:
        """Begins another activity, and returns the one that it ends."""
        now = time.time()
        previous = self._activity
        self.seconds[previous] += max(0.0, now - self._since)
        self._activity = activity
        self._since = now
        return previous

    @contextmanager
    def spending_on(self, activity: str) -> Iterator[None]:
        previous = self.switch(activity)
        try:
            yield
        finally:
            self.switch(previous)

    def metrics(self) -> Row:
        self.switch(self._activity)
        return {f"time/{name}": seconds for name, seconds in self.seconds.items()}


def lagging_rank(own_seconds: list[float], wall_seconds: float, stages: int = 1) -> int | None:
    """Returns the straggler, if there is one. `own_seconds` is each rank's time on work that waits for no other rank.

    Pipeline stages do different work, so a rank is compared with those of its own.
    """
    stage_size = len(own_seconds) // stages
    firsts = range(0, len(own_seconds), stage_size)
    medians = [statistics.median_low(own_seconds[first : first + stage_size]) for first in firsts]

    def excess(rank: int) -> float:
        return own_seconds[rank] - medians[rank // stage_size]

    slowest = max(range(len(own_seconds)), key=excess)
    is_much_slower = own_seconds[slowest] > 1.5 * medians[slowest // stage_size]
    is_costly = excess(slowest) > max(0.02 * wall_seconds, 0.25)
    return slowest if is_much_slower and is_costly else None

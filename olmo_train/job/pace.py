"""Judges how long this rank may go without progress."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Hashable

LONGEST_SECONDS = 1800.0
# Under `parallel.timeout: auto`, the least time that each activity is given.
LEAST_SECONDS = {
    "connecting": 300.0,
    "starting": LONGEST_SECONDS,
    "warming up": 600.0,
    "training": 100.0,
    "evaluating": 600.0,
    "saving": LONGEST_SECONDS,
    "loading": LONGEST_SECONDS,
    "ending": LONGEST_SECONDS,
}
REMOTE_STORE_SECONDS = 600.0  # A store's client retries for minutes, and then fails with a better message.
TIMES_THE_SLOWEST = 10
_REMEMBERED = 100
# These take long and report nothing on the way, so under any timeout it is enough that their code moves on.
_BEFORE_THE_FIRST_STEP = ("connecting", "starting", "warming up")


class Pace:
    """The training thread calls `progress`, and the watchdog's thread calls the rest."""

    def __init__(self) -> None:
        self.timeout: float | str | None = None  # `parallel.timeout`. With none, a rank is never overdue.
        self.activity = "starting"
        self.step: int | None = None
        self.waited = 0.0  # since the last progress
        self.idle = 0.0  # since the last progress, or the last move to code that was not seen since then
        self._seen: set[Hashable] = set()
        self._began = time.monotonic()
        self._durations: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._slowest: dict[str, float] = {}

    def progress(self, activity: str | None = None, step: int | None = None) -> None:
        """Note that a piece of work is done, and what comes next."""
        now = time.monotonic()
        durations = self._durations[self.activity]
        durations.append(now - self._began)
        self._slowest[self.activity] = max(durations)

        self._began = now
        self.partial_progress()
        self.activity = activity or self.activity
        self.step = self.step if step is None else step

    def partial_progress(self) -> None:
        """Note progress within a piece of work. The limit still goes by the time of whole pieces."""
        self.waited = self.idle = 0.0
        self._seen = set()

    def tick(self, seconds: float, position: Hashable) -> None:
        """Count time that the watchdog saw pass. `position` is where the training thread is now."""
        self.waited += seconds
        self.idle = self.idle + seconds if position in self._seen else 0.0
        self._seen.add(position)

    def limit(self, uses_a_remote_store: bool = False) -> float:
        if isinstance(self.timeout, float | int):
            return self.timeout
        # A job's first step is known before any other, and is slower than they are.
        slowest = self._slowest.get(self.activity, self._slowest.get("warming up", 0.0))
        least = max(LEAST_SECONDS[self.activity], REMOTE_STORE_SECONDS if uses_a_remote_store else 0.0)
        crowding = max(1.0, os.getloadavg()[0] / (os.cpu_count() or 1))
        return min(LONGEST_SECONDS, max(least, TIMES_THE_SLOWEST * slowest) * crowding)

    def is_overdue(self, uses_a_remote_store: bool = False) -> bool:
        if self.timeout is None:
            return False
        limit = self.limit(uses_a_remote_store)
        if self.activity in _BEFORE_THE_FIRST_STEP:
            return self.idle > limit
        if self.timeout == "auto":
            return self.idle > limit or self.waited > LONGEST_SECONDS
        return self.waited > limit

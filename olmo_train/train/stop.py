"""What asks a run to save and stop: a signal, the clock, or a file in the run folder."""

import signal
import threading
import time
from contextlib import suppress
from typing import Any, Self

from olmo_train.storage import LocalLocation, Location, StorageError

STOP_FILE = "STOP"
REASONS = ("a signal", "train.time_limit_minutes", f"the {STOP_FILE} file")
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopRequests:
    """Only notes a request. The ranks sum their notes with the step's metrics, and so agree on a step."""

    def __init__(self, run: Location, deadline: float, watch_file: bool) -> None:
        self._file, self._deadline, self._watch_file = run / STOP_FILE, deadline, watch_file
        self._signalled = self._file_found = False
        self._closed = threading.Event()
        self._handlers: dict[signal.Signals, Any] = {}

    def votes(self) -> list[float]:
        return [self._signalled, time.time() >= self._deadline, self._file_found]

    def _on_signal(self, number: int, _: object) -> None:
        self._signalled = True
        if number == signal.SIGINT:  # A second Ctrl-C does not wait.
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _poll(self) -> None:
        while not self._file_found and not self._closed.wait(0.5 if isinstance(self._file, LocalLocation) else 5):
            with suppress(StorageError):
                self._file_found = self._file.exists()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        self._closed.clear()
        if self._watch_file:
            threading.Thread(target=self._poll, name="stop-file", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

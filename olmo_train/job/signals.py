"""Notes the signals that ask a run to save and stop, and tells a job script to queue the run again."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from olmo_train.base.console import is_first_rank

REQUEUE_VARIABLE = "OLMO_TRAIN_REQUEUE_FILE"
SCHEDULER_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_received = threading.Event()


def received() -> bool:
    return _received.is_set()


def set_requeue(wanted: bool) -> None:
    """Create or remove the file by which a job script learns that a signal cut the run short."""
    if (name := os.environ.get(REQUEUE_VARIABLE)) and is_first_rank():
        with suppress(FileNotFoundError):  # The job script has ended, and its folder is gone.
            Path(name).touch() if wanted else Path(name).unlink()


def _note(number: int, _: object) -> None:
    _received.set()
    if number == signal.SIGINT:  # A second Ctrl-C does not wait.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The warning of a time limit counts at once, as the run may not live to stop. SIGTERM does not:
    # a launcher also sends it when another rank has crashed.
    if number == signal.SIGUSR1:
        set_requeue(True)


@contextmanager
def noting(*numbers: signal.Signals) -> Iterator[None]:
    """In this block, these signals only make `received()` true. Blocks may nest."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    handled = [number for number in numbers if in_main_thread and not (number == signal.SIGHUP and under_nohup)]
    previous = {number: signal.signal(number, _note) for number in handled}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if _note not in previous.values():
            _received.clear()


@contextmanager
def overhearing() -> Iterator[Callable[[], bool]]:
    """Yield a function that tells any thread whether a scheduler's signal has come. Call it in the main thread.

    Python runs a handler only when the main thread returns from C, which a stalled one never does.
    """
    reader, writer = os.pipe()
    for end in (reader, writer):
        os.set_blocking(end, False)
    previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    numbers: set[int] = set()

    def has_come() -> bool:
        with suppress(BlockingIOError):
            numbers.update(os.read(reader, 64))
        return not numbers.isdisjoint(SCHEDULER_SIGNALS)

    try:
        yield has_come
    finally:
        signal.set_wakeup_fd(previous)
        os.close(reader)
        os.close(writer)


@contextmanager
def hidden_from_children() -> Iterator[None]:
    """Keep SIGUSR1 and SIGHUP from the compiler's processes: Slurm sends them to every process of a step.

    A child inherits the blocked signals. One thread leaves them unblocked, so that this process gets them.
    """
    finished = threading.Event()
    threading.Thread(target=finished.wait, name="signals", daemon=True).start()
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
        finished.set()

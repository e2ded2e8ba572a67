"""Reads where this process's threads are, from another thread."""

import gc
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# A thread whose last frame is in one of these waits for other ranks, or for a device that does.
_WAITING_IN = (
    f"{_TORCH}distributed/",
    f"{_TORCH}cuda/",
    f"{_PACKAGE}parallel/gloo.py",
    f"{_PACKAGE}parallel/collectives.py",
    f"{_PACKAGE}job/launch.py",
    f"{_PACKAGE}train/peers.py",
)
_SAVING_THREAD = "save"
_PAUSING_THE_COLLECTOR = threading.Lock()


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]  # the innermost call first


class CodeLocation(NamedTuple):
    """Where a rank is, in terms that can be compared with another host's."""

    text: str
    is_waiting: bool  # in a collective
    is_foreign: bool  # in a plug-in or a library, and not in our code


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Python 3.11 may collect while it lists the threads' frames, and deadlocks if the garbage has a thread-local.

    A retried request leaves such garbage. See https://github.com/python/cpython/issues/106883.
    """
    with _PAUSING_THE_COLLECTOR, ExitStack() as afterwards:
        if gc.isenabled():
            gc.disable()
            afterwards.callback(gc.enable)
        yield


def all_stacks() -> dict[int, Stack]:
    """Return each thread's stack, by the thread's id."""
    stacks = {}
    with _no_garbage_collection():
        for ident, top in sys._current_frames().items():
            frames = traceback.walk_stack(top)
            stacks[ident] = tuple(Frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in frames)
    return stacks


def working_stack(ident: int) -> Stack:
    """Return a thread's stack, or that of the background save if the thread is waiting for it."""
    stacks = all_stacks()
    stack = stacks.get(ident, ())
    if _innermost_caller(stack).file.startswith(f"{_PACKAGE}checkpoint/"):
        for thread in threading.enumerate():
            if thread.name == _SAVING_THREAD and thread.ident in stacks:
                return stacks[thread.ident]
    return stack


def is_using_a_remote_store() -> bool:
    remote = tuple(f"{_PACKAGE}storage/{name}" for name in ("s3", "gcs", "http", "hub", "downloads"))
    return any(frame.file.startswith(remote) for stack in all_stacks().values() for frame in stack)


def _is_plumbing(frame: Frame) -> bool:
    is_standard = frame.file.startswith(_STANDARD_LIBRARY) and "-packages" not in frame.file
    return is_standard or frame.file.startswith((_TORCH, "<frozen"))


def _innermost_caller(stack: Stack) -> Frame:
    """Return the innermost frame that is neither Python's nor torch's."""
    return next((frame for frame in stack if not _is_plumbing(frame)), Frame("unknown", 0, "unknown"))


def place_of(stack: Stack) -> CodeLocation:
    caller = _innermost_caller(stack)
    is_ours = caller.file.startswith(_PACKAGE)
    file = f"olmo_train/{caller.file.removeprefix(_PACKAGE)}" if is_ours else Path(caller.file).name
    text = f"{caller.function} ({file}:{caller.line})"
    if stack and stack[0].file.startswith(_TORCH):
        text = f"torch's {stack[0].function}, called by {text}"
    return CodeLocation(text, bool(stack) and stack[0].file.startswith(_WAITING_IN), not is_ours)


def labelled_stacks(first: int) -> str:
    """Return every thread's stack under its name, that of thread `first` first. Equal stacks stand once."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    threads_at: dict[Stack, list[str]] = {}
    for ident, stack in sorted(all_stacks().items(), key=lambda item: item[0] != first):
        threads_at.setdefault(stack, []).append(names.get(ident, f"thread {ident}"))

    sections = []
    for stack, threads in threads_at.items():
        lines = traceback.format_list([(*frame, None) for frame in reversed(stack)])
        sections.append(f"{', '.join(threads)} (most recent call last):\n{''.join(lines)}")
    return "\n".join(sections)

"""Notices for the person at the terminal. They go to stderr, once a job and not once a rank."""

import os
import sys

from olmo_train.errors import redact


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_first_rank():
        print(redact(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")

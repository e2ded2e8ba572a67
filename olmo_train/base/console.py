"""Text for the person at the terminal, without secrets or terminal codes.

Notices go to stderr, once a job and not once a rank.
"""

import errno
import os
import sys
from typing import TextIO

from olmo_train.base.errors import escape_controls, hide_secrets, redact


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def show(text: str) -> None:
    """Print a command's result on stdout."""
    print(escape_controls(redact(text)), flush=True)


def write_or_drop(stream: TextIO, line: str) -> None:
    """Print a line, and ignore a closed pipe or a full disk: neither should stop a run."""
    try:
        print(escape_controls(redact(hide_secrets(line))), file=stream, flush=True)
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.EIO):
            discard_output(stream)


def discard_output(stream: TextIO) -> None:
    """Point a stream that has lost its reader at the null device, so that later writes succeed."""
    with open(os.devnull, "wb") as null:  # noqa: PTH123
        os.dup2(null.fileno(), stream.fileno())


def say(message: str) -> None:
    if is_first_rank():
        write_or_drop(sys.stderr, message)


def warn(message: str) -> None:
    say(f"warning: {message}")

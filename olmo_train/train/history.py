"""metrics.jsonl: one line a logged step, and each step once however often the run resumes."""

import json
import math
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

from olmo_train.console import warn
from olmo_train.storage import LocalLocation, Location, StorageError

METRICS_FILE = "metrics.jsonl"
Row = dict[str, Any]
_UPLOAD_SECONDS = 30


def parse_rows(lines: Iterable[bytes]) -> Iterator[Row]:
    """Leaves out a line that is not a row, such as the last one of a killed run."""
    for line in lines:
        with suppress(ValueError):
            if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
                yield row


class History:
    """A local file is appended to. An object is spooled here, and uploaded whole from time to time."""

    def __init__(self, run: Location) -> None:
        self._location, self._closed, self._lock = run / METRICS_FILE, threading.Event(), threading.Lock()
        self._is_local = isinstance(self._location, LocalLocation)
        self._file: IO[bytes]
        if self._is_local:
            self._file = open(self._location.url, "ab+", buffering=0)  # noqa: PTH123, SIM115
        else:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            if self._location.exists():
                with self._location.open() as stored:
                    shutil.copyfileobj(stored, self._file)
        self._size = self._file.seek(0, os.SEEK_END)
        self._unwritten = b""
        self._uploaded = True
        if not self._is_local:
            threading.Thread(target=self._upload_regularly, name="metrics", daemon=True).start()

    def _lines(self, size: int) -> Iterator[bytes]:
        """The whole lines of the first `size` bytes. Safe while another thread appends."""
        rest = b""
        for start in range(0, size, 1 << 20):
            *lines, rest = (rest + os.pread(self._file.fileno(), min(1 << 20, size - start), start)).split(b"\n")
            yield from lines

    def rows(self) -> Iterator[Row]:
        return parse_rows(self._lines(self._size))

    def rewind(self, step: int) -> Row:
        """Drops the rows after `step`. Returns what was the last row, which knows the time spent so far."""
        last: Row = {}
        kept = read = 0
        with self._lock:
            self._write(b"")
            for line in self._lines(self._size):
                read += len(line) + 1
                for last in parse_rows([line]):
                    kept = read if last["step"] <= step else kept
            self._size, self._unwritten, self._uploaded = self._file.truncate(self._file.seek(kept)), b"", False
        return last

    def append(self, row: Row) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in row.items()}
        self._write(json.dumps(finite).encode() + b"\n")

    def _write(self, line: bytes) -> None:
        """A full disk must not end a healthy run: lines wait in memory until there is room."""
        was_stuck, self._unwritten = bool(self._unwritten), self._unwritten + line
        try:
            while self._unwritten:
                count = self._file.write(self._unwritten)
                self._size, self._unwritten, self._uploaded = (self._size + count, self._unwritten[count:], False)
        except OSError as error:
            if not was_stuck:
                warn(f"cannot write {self._location}: {error.strerror}")

    def persist(self) -> None:
        """Runs before a checkpoint's manifest is written, so that a checkpoint never outruns its history."""
        with self._lock:
            if self._unwritten.count(b"\n") > 1:
                raise StorageError(f"cannot write {self._location}")
            if self._is_local:
                os.fsync(self._file.fileno())
            elif not self._uploaded:
                size = self._size
                with self._location.create() as upload:
                    upload.writelines(line + b"\n" for line in self._lines(size))
                self._uploaded = size == self._size

    def _upload_regularly(self) -> None:
        # A long history waits longer, so that uploading it takes about 1 MB/s at most.
        while not self._closed.wait(max(_UPLOAD_SECONDS, self._size / 1e6)):
            with suppress(StorageError, ValueError):
                self.persist()

    def close(self) -> None:
        self._closed.set()
        self._file.close()

"""What the remote stores share: retries, the meaning of status codes, and a bucket's folders."""

import os
import re
import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import ParamSpec, TypeVar

import tenacity
import urllib3

from olmo_train.base.console import warn
from olmo_train.storage.location import (
    DeniedError,
    Location,
    MissingError,
    RangeIgnoredError,
    StorageError,
)

CONNECTIONS = 64
WRITE_ID = "writeid"  # the key, in an object's metadata, by which a write knows its own object
# Twice the hub's window. A server that asks for more is asked again after this long.
MAX_WAIT_SECONDS = 600
_BACK_OFF = tenacity.wait_random_exponential(multiplier=0.25, max=15)
_WAIT_NOTICE = threading.Lock()
P = ParamSpec("P")
T = TypeVar("T")


class TransientError(StorageError):
    pass


class ThrottledError(TransientError):
    """The server has said how many seconds to wait."""

    seconds = 0.0


def timeout_seconds() -> float:
    """Return how long a connection may stay silent before its request is tried again."""
    return float(os.environ.get("OLMO_TRAIN_TIMEOUT", 30))


def _pause(state: tenacity.RetryCallState) -> float:
    """Return the seconds before the next attempt, with jitter to spread out threads and ranks."""
    error = state.outcome and state.outcome.exception()
    asked = error.seconds if isinstance(error, ThrottledError) else 0.0
    # The lock is never released: one notice serves all threads.
    if asked > 10 and _WAIT_NOTICE.acquire(blocking=False):
        warn(f"waiting {asked:.0f} s, as the server asks, and again whenever it does: {error}")
    return asked + _BACK_OFF(state)


RETRYING = tenacity.Retrying(
    retry=tenacity.retry_if_exception_type(TransientError),
    wait=_pause,
    stop=lambda state: state.attempt_number >= int(os.environ.get("AWS_MAX_ATTEMPTS", 10)),
    reraise=True,
)


def retried(request: Callable[P, T]) -> Callable[P, T]:
    """Wrap a request so that it is retried after a transient error.

    A client's own retries cover the request but not the reading of its body, and this covers both.
    It is not `tenacity.retry`, whose threads share a dict and clear it under each other.
    """
    return lambda *arguments, **options: RETRYING.copy()(request, *arguments, **options)


def _asked_wait(status: int, headers: Mapping[str, str]) -> float:
    """Return the wait in `Retry-After`, or in the hub's `RateLimit: "resolvers";r=0;t=55`."""
    waits = [0.0]
    with suppress(urllib3.exceptions.InvalidHeader):
        waits.append(urllib3.Retry().parse_retry_after(headers.get("Retry-After", "0")))
    # Other replies have this header too, where it only says when the window ends.
    reset = re.search(r";\s*t=(\d{1,9})", headers.get("RateLimit", ""))
    if status == 429 and reset:
        waits.append(int(reset[1]))
    return min(max(waits), MAX_WAIT_SECONDS)


def error_for(status: int, message: str, headers: Mapping[str, str] | None = None) -> StorageError:
    if status in (408, 429) or (status >= 500 and status != 501):
        seconds = _asked_wait(status, headers or {})
        if not seconds:
            return TransientError(message)
        error = ThrottledError(message)
        error.seconds = seconds
        return error
    kinds = {404: MissingError, 401: DeniedError, 403: DeniedError}
    return kinds.get(status, StorageError)(message)


def check_range(url: str, start: int, content_range: str | None) -> None:
    """Refuse a reply that ignores `Range`: the file's start would pass for the bytes asked for."""
    if not (content_range or "bytes 0-").startswith(f"bytes {start}-"):
        raise RangeIgnoredError(f"{url}: the server ignores Range requests; for token files, set data.cache: true")


def all_pages(
    list_page: Callable[[str | None], tuple[dict[str, bool], str | None]],
) -> dict[str, bool]:
    """Return a whole listing. `list_page` takes a marker, and gives a page and the next marker."""
    names, marker = list_page(None)
    while marker:
        page, marker = list_page(marker)
        names |= page
    return names


class BucketLocation(Location):
    """An object at `SCHEME://BUCKET/KEY`, or the folder of those whose keys begin with `KEY/`."""

    @abstractmethod
    def _list_page(self, marker: str | None) -> tuple[dict[str, bool], str | None]:
        """Return a page of keys, each with whether it is a folder, and the next page's marker."""

    @abstractmethod
    def _delete_key(self, key: str) -> None: ...

    @abstractmethod
    def _metadata(self) -> dict[str, str]: ...

    @property
    def _bucket(self) -> str:
        return self.url.partition("://")[2].partition("/")[0]

    @property
    def _key(self) -> str:
        return self.url.partition("://")[2].partition("/")[2]

    @property
    def _prefix(self) -> str:
        return (self / "")._key

    def _require_key(self) -> None:
        if not self._key:
            raise MissingError(f"{self} is a bucket, not a file")

    def _was_written_by(self, write_id: str) -> bool:
        """Return whether a write took effect. Its retry can fail if the first reply was lost."""
        try:
            return write_id in self._metadata().values()  # Stores differ in the case of the keys.
        except MissingError:
            return False

    def children(self) -> dict[str, bool]:
        skip = len(self._prefix)
        keys = all_pages(self._list_page)
        return {key[skip:]: is_folder for key, is_folder in keys.items() if key[skip:]}

    def delete(self, names: Sequence[str]) -> None:
        # One request a key: S3's compatibles disagree on the checksum that the bulk call must
        # carry.
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(self._delete_key, [self._prefix + name for name in names]))

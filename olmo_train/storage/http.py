"""The read-only store on a web server."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import IO, Self

import requests
import urllib3

from olmo_train.storage import remote
from olmo_train.storage.location import DeniedError, Location, Stat, StorageError

_PAST_THE_END = 416


@cache
def _session() -> requests.Session:
    session = requests.Session()
    session.headers["Accept-Encoding"] = "identity"
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=remote.CONNECTIONS))
    return session


def get(address: str, headers: dict[str, str]) -> requests.Response:
    """Return the reply to a GET, after any redirects, with its body not yet read."""
    return _session().get(address, headers=headers, stream=True, timeout=remote.timeout_seconds())


def is_answered(reply: requests.Response) -> bool:
    return reply.ok or reply.status_code == _PAST_THE_END


def _version_in(headers: Mapping[str, str]) -> str:
    return headers.get("ETag") or headers.get("Last-Modified", "")


class WebLocation(Location):
    """A file that is read with GET requests."""

    def _send(self, headers: dict[str, str], address: str | None) -> requests.Response:
        return get(address or self.url, headers)

    def _error_for(self, reply: requests.Response) -> StorageError:
        message = f"{self}: HTTP {reply.status_code} {reply.reason}"
        return remote.error_for(reply.status_code, message, reply.headers)

    @contextmanager
    def _request(
        self,
        headers: dict[str, str],
        address: str | None = None,
    ) -> Iterator[requests.Response]:
        """Yield the reply to a GET, by default of this file, whose body is not yet read."""
        try:
            with self._send(headers, address) as reply:
                if not is_answered(reply):
                    raise self._error_for(reply)
                yield reply
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            # A malformed URL is quoted in pieces, in which no filter can find the password.
            if isinstance(error, requests.exceptions.InvalidURL):
                raise StorageError(f"{self} is not a valid URL; percent-encode a password's / ? and #") from None
            raise remote.TransientError(f"{self}: {error}") from None

    @remote.retried
    def _get(self, start: int, length: int | None) -> tuple[bytes, Mapping[str, str]]:
        headers = {} if length is None else {"Range": f"bytes={start}-{start + length - 1}"}
        with self._request(headers) as reply:
            if reply.status_code == _PAST_THE_END:
                return b"", {"Content-Length": "0"}
            remote.check_range(self.url, start, reply.headers.get("Content-Range"))
            # Only a reply that is the range is read to its end: any other may be the whole of a
            # huge file.
            return reply.raw.read(None if reply.status_code == 206 else length), reply.headers

    @remote.retried
    def copy_to(self, target: IO[bytes]) -> None:
        # A retry goes on where the body was cut, if the server takes ranges.
        done = target.tell()
        with self._request({"Range": f"bytes={done}-"} if done else {}) as reply:
            if reply.status_code == _PAST_THE_END:
                return
            if reply.status_code == 206:
                remote.check_range(self.url, done, reply.headers.get("Content-Range"))
            else:
                target.truncate(target.seek(0))
            target.writelines(reply.iter_content(1 << 20))

    def version(self) -> str:
        return _version_in(self._get(0, 1)[1])

    def stat(self) -> Stat:
        # A GET, because a presigned URL allows no HEAD.
        _, headers = self._get(0, 1)
        size = headers.get("Content-Range", "").rpartition("/")[2]
        size = size or headers.get("Content-Length", "")
        if not size.isdecimal():
            raise StorageError(f"{self}: the server does not give the file's size")
        return Stat(int(size), _version_in(headers))

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        return self._get(start, length)[0]

    def read_with_version(self, start: int, length: int) -> tuple[bytes, str]:
        data, headers = self._get(start, length)
        return data, _version_in(headers)

    def write(self, data: bytes | memoryview) -> None:
        raise self._read_only()

    def write_new(self, data: bytes | memoryview) -> bool:
        raise self._read_only()

    def write_from(self, offset: int, data: bytes) -> None:
        raise self._read_only()

    def delete(self, names: Sequence[str]) -> None:
        raise self._read_only()

    def discard_unfinished(self, wanted: Callable[[str], object]) -> None:
        raise self._read_only()

    def _read_only(self) -> StorageError:
        return StorageError(f"cannot write to {self}; use a local folder, s3:// or gs://")


class HttpLocation(WebLocation):
    """A file at an `http(s)://` URL, which may have a query."""

    @property
    def parent(self) -> Self:
        """The folder, with the password but without the query, which may sign this file's name."""
        return type(self)(self.url.partition("?")[0].rstrip("/").rpartition("/")[0])

    def with_suffix(self, suffix: str, replacing: str = "") -> Self:
        path, mark, query = self.url.partition("?")
        return type(self)(path.removesuffix(replacing) + suffix + mark + query)

    def glob(self) -> list[Location]:
        return [self] if "*" not in self.url else list(self.match(["*"]))

    def children(self) -> dict[str, bool]:
        raise DeniedError(f"{self}: a web server cannot list files; name each one")

"""Reads a dataset on the Hugging Face hub: `hf://datasets/OWNER/NAME[@REVISION]/PATH`."""

import math
import re
import time
from typing import IO, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import requests
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers

from olmo_train.storage import http, remote
from olmo_train.storage.http import WebLocation
from olmo_train.storage.location import (
    Location,
    MissingError,
    RangeIgnoredError,
    Stat,
    StorageError,
)

# As in huggingface_hub, any other revision that has a slash spells it %2F.
_URL = re.compile(
    r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(.*))?",
    re.DOTALL,
)


# The hub counts requests, but not those to the signed address on another host to which it redirects
# a large file.
_signed_addresses: dict[str, str] = {}  # by the file's address on the hub
# A folder's listing answers later look-ups of sidecars. By endpoint and folder: its time and names.
_listings: dict[tuple[str, str], tuple[float, set[str]]] = {}
_LISTING_SECONDS = 300


class _Parts(NamedTuple):
    """The parts of a dataset's URL, each percent-encoded."""

    repo: str
    revision: str
    path: str


class HubDatasetLocation(WebLocation):
    def parts(self) -> _Parts:
        match = _URL.fullmatch(self.url)
        if not match:
            raise StorageError(
                f"{self} is not of the form hf://datasets/OWNER/NAME[@REVISION]/PATH; "
                "name a model or a tokenizer as OWNER/NAME[@REVISION]"
            )
        path = "/".join(name for name in (match[3] or "").split("/") if name)
        return _Parts(match[1], quote(unquote(match[2] or "main"), safe=""), quote(path))

    def _address(self) -> str:
        repo, revision, path = self.parts()
        if not path:
            raise MissingError(f"{self} is a dataset, not a file")
        return f"{constants.ENDPOINT}/datasets/{repo}/resolve/{revision}/{path}"

    def _send(self, headers: dict[str, str], address: str | None) -> requests.Response:
        if constants.HF_HUB_OFFLINE:
            raise StorageError(f"cannot read {self} while HF_HUB_OFFLINE is set")
        if address:
            return http.get(address, headers | build_hf_headers())

        address = self._address()
        if signed := _signed_addresses.get(address):
            reply = http.get(signed, headers)
            if http.is_answered(reply):
                return reply
            reply.close()  # The signature has probably expired.
            _signed_addresses.pop(address, None)
        if self._is_absent_from_listing():
            raise MissingError(f"{self} does not exist")

        # requests drops the token when it is redirected to another host.
        reply = http.get(address, headers | build_hf_headers())
        if reply.ok and urlsplit(reply.url).netloc != urlsplit(address).netloc:
            _signed_addresses[address] = reply.url
        return reply

    def _is_absent_from_listing(self) -> bool:
        listed_at, names = _listings.get((constants.ENDPOINT, self.parent.url), (-math.inf, set()))
        is_recent = time.monotonic() - listed_at < _LISTING_SECONDS
        return is_recent and self.url.rpartition("/")[2] not in names

    def stat(self) -> Stat:
        # A signed address leads to the content that the name had when it was signed.
        _signed_addresses.pop(self._address(), None)
        return super().stat()

    def version(self) -> str:
        return self.stat().version

    def copy_to(self, target: IO[bytes]) -> None:
        """Download by ranges, because the hub serves no file of over 50 GB whole."""
        try:
            Location.copy_to(self, target)
        except RangeIgnoredError:  # by a mirror
            target.truncate(target.seek(0))
            super().copy_to(target)

    def _error_for(self, reply: requests.Response) -> StorageError:
        status = reply.status_code
        code = reply.headers.get("X-Error-Code")
        message = f"{self}: HTTP {status} {reply.headers.get('X-Error-Message', reply.reason)}"
        if code == "RevisionNotFound":
            return StorageError(f"{self}: the dataset has no revision {unquote(self.parts().revision)}")
        if status in (401, 403) or code == "RepoNotFound":
            message += "; check the dataset's name and, if it is private or gated, HF_TOKEN"
        elif status == 429:
            message += "; the hub limits requests, and allows more with an HF_TOKEN"
        if code == "RepoNotFound":  # That is neither a missing file nor an empty folder.
            return StorageError(message)
        return remote.error_for(status, message, reply.headers)

    @remote.retried
    def _list_page(self, marker: str | None) -> tuple[dict[str, bool], str | None]:
        repo, revision, path = self.parts()
        folder = path.replace("/", "%2F")
        address = f"{constants.ENDPOINT}/api/datasets/{repo}/tree/{revision}/{folder}".rstrip("/")
        with self._request({}, f"{address}?{marker}" if marker else address) as reply:
            names = {}
            for entry in reply.json():
                names[entry["path"].rpartition("/")[2]] = entry["type"] == "directory"
            # Only the link's query: a mirror may pass on a link to the hub itself.
            return names, urlsplit(reply.links.get("next", {}).get("url", "")).query

    def children(self) -> dict[str, bool]:
        try:
            names = remote.all_pages(self._list_page)
        except MissingError:
            return {}
        _listings[constants.ENDPOINT, self.url.rstrip("/")] = time.monotonic(), set(names)
        return names

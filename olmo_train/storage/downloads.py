"""Whole remote files, kept on local disk in cached_path's folder and under its names.

cached_path itself fetches only from the stores that have no `Location`. Over HTTP it has no
timeout, begins with a HEAD, which a presigned URL refuses, and records the URL with its secrets.
"""

import os
import time
import uuid
from contextlib import suppress
from pathlib import Path

import cached_path
from filelock import FileLock

from olmo_train.base.console import warn
from olmo_train.storage.location import Location, MissingError, StorageError
from olmo_train.storage.remote import TransientError

_DRAFT = ".unfinished"
_ABANDONED_SECONDS = 2 * 3600  # longer than all the retries of one request


def cached_copy(file: Location) -> Path:
    """Return a copy of the file's current version, or the newest copy if its server is unreachable."""
    folder = cached_path.get_cache_dir().expanduser()
    try:
        version = file.version()
    except TransientError as error:
        name = cached_path.resource_to_filename(file.url)
        copies = [*folder.glob(name), *folder.glob(f"{name}.{'?' * 64}")]
        if not copies:
            raise
        warn(f"using the copy of {file} that was downloaded earlier: {error}")
        return max(copies, key=_modified)

    copy = folder / cached_path.resource_to_filename(file.url, version)
    # With no version, a copy is known to be current only if another rank made it while this one
    # waited.
    outdated = {0} if version else {0, _modified(copy)}
    if _modified(copy) in outdated:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{copy}.lock"):
                if _modified(copy) in outdated:
                    _download(file, version, copy)
        except OSError as error:
            raise StorageError(f"cannot keep {file} in {folder}: {error.strerror or error}") from None
    return copy


def _modified(copy: Path) -> int:
    return copy.stat().st_mtime_ns if copy.exists() else 0


def _download(file: Location, version: str, copy: Path) -> None:
    """Download under a unique name, since on Lustre or BeeGFS the lock may hold only within a node."""
    _delete_abandoned_drafts(copy)
    draft = copy.with_name(f"{copy.name}.{uuid.uuid4().hex}{_DRAFT}")
    try:
        with draft.open("wb") as target:
            file.copy_to(target)
            target.flush()
            os.fsync(target.fileno())
        # Only an ETag, which is quoted, counts here: some servers give the time of the request as
        # Last-Modified.
        if version.startswith('"') and file.version() != version:
            raise StorageError(f"{file} was replaced while it was being downloaded")
        # Another node may have finished first, and be reading its copy.
        if not (version and copy.exists()):
            draft.replace(copy)
    finally:
        draft.unlink(missing_ok=True)


def _delete_abandoned_drafts(copy: Path) -> None:
    """Delete what killed downloads of this file left. A recent draft may be another node's."""
    for draft in copy.parent.glob(f"{copy.name}.*{_DRAFT}"):
        with suppress(FileNotFoundError, PermissionError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()


def from_other_store(url: str) -> Path:
    """Return a copy of a file at `r2://`, `hf://OWNER/MODEL` or another scheme of cached_path."""
    try:
        return cached_path.cached_path(url, quiet=True)
    except FileNotFoundError:
        raise MissingError(f"{url} does not exist") from None
    except Exception as error:  # Each of cached_path's back ends raises errors of its own.
        raise StorageError(f"cannot download {url}: {error}") from None

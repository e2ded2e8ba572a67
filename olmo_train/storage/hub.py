"""Files of a model on the Hugging Face hub."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from olmo_train.storage.location import MissingError, StorageError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w.+=%/-]*)?")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class NotCachedError(StorageError):
    """The hub is out of reach or turned off, and the cache cannot say whether the file exists."""


def is_hub_id(name: str) -> bool:
    """Return whether `name` is `[owner/]model[@revision]`, and not a local path or a file's name."""
    shaped = _HUB_ID.fullmatch(name) and not name.lower().endswith((".json", ".yaml"))
    return bool(shaped) and not Path(name.partition("/")[0]).exists()


def hub_file(repo: str, name: str) -> Path:
    """Return a file of `repo`, which may end in `@` and a branch, a tag or a commit."""
    from olmo_train.storage.remote import retried

    return retried(_download)(repo, name)


def _download(repo: str, name: str) -> Path:
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    from olmo_train.storage.remote import error_for

    repo_id, _, revision = unquote(repo).partition("@")
    try:
        return Path(hf_hub_download(repo_id, name, revision=revision or None))
    except errors.RevisionNotFoundError:
        raise StorageError(f"{repo_id} has no revision {revision or 'main'} on the hub") from None
    except errors.GatedRepoError:
        raise StorageError(f"{repo_id} is gated: ask for access on its page on the hub, and then {_LOG_IN}") from None
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        # Behind a mirror, the reply belongs only to the cause of what is raised.
        reply: Any = getattr(error.__cause__ or error, "response", None)
        status = getattr(reply, "status_code", None)
        reason = str(error).strip().partition("\n")[0]
        if status == 429:
            message = f"{repo}: the hub limits requests; to be allowed more, {_LOG_IN}"
            raise error_for(status, message, reply.headers) from None
        if status == 401:
            message = f"{repo} does not exist on disk, and the hub denies it ({reason})"
            raise StorageError(f"{message}; check the name and, if it is private or gated, {_LOG_IN}") from None

        is_unanswered = status != 404 and isinstance(error, errors.LocalEntryNotFoundError)
        if is_unanswered:
            cached = try_to_load_from_cache(repo_id, name, revision=revision or None)
            if cached is not _CACHED_NO_EXIST:
                message = f"{repo} does not exist on disk, and its {name} is not cached ({reason})"
                raise NotCachedError(message) from None
        kind = MissingError if status == 404 or is_unanswered else StorageError
        raise kind(f"{repo} does not exist on disk, and the hub has no {name} for it ({reason})") from None

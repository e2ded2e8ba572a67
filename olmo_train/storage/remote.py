"""What S3 and HTTP share: the retry policy, and the meaning of a status code."""

import os

import tenacity

from olmo_train.storage.location import DeniedError, MissingError, StorageError

CONNECTIONS = 64


class TransientError(StorageError):
    pass


def timeout_seconds() -> float:
    """How long a connection may stay silent before its request is tried again."""
    return float(os.environ.get("OLMO_TRAIN_TIMEOUT", 30))


# The client's own retries cover the request but not the reading of its body, so this wraps both.
retried = tenacity.retry(
    retry=tenacity.retry_if_exception_type(TransientError),
    wait=tenacity.wait_random_exponential(multiplier=0.25, max=15),
    stop=lambda state: state.attempt_number >= int(os.environ.get("AWS_MAX_ATTEMPTS", 10)),
    reraise=True,
)


def error_for(status: int, message: str) -> StorageError:
    if status in (408, 429) or (status >= 500 and status != 501):
        return TransientError(message)
    return {404: MissingError, 401: DeniedError, 403: DeniedError}.get(status, StorageError)(message)


def check_range(url: str, start: int, content_range: str | None) -> None:
    """A server that ignores `Range` sends the start of the file, which would pass for the tokens asked for."""
    if not (content_range or "bytes 0-").startswith(f"bytes {start}-"):
        raise StorageError(f"{url}: the server ignores Range requests; for token files, set data.cache: true")

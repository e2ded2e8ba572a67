"""Files and folders on disk, S3, GCS, web servers and the Hugging Face hub, behind one interface."""

import os
import re
from pathlib import Path

from olmo_train.base.errors import redact, require
from olmo_train.storage.local import LocalLocation
from olmo_train.storage.location import DeniedError, Location, MissingError, StorageError

__all__ = [
    "DeniedError",
    "LocalLocation",
    "Location",
    "MissingError",
    "StorageError",
    "fetch",
    "locate",
]


def locate(path: str | os.PathLike[str]) -> Location:
    path = os.fspath(path)
    require(path, "a path is empty")
    match = re.fullmatch(r"(\w+)://(.*)", path, re.DOTALL)
    if not match:
        return LocalLocation(os.path.expanduser(path))  # noqa: PTH111 (Path raises on an unknown ~user)
    scheme = match[1].lower()
    rest = match[2]
    if scheme in ("s3", "gs", "hf"):
        has_keys = not rest.startswith(redact(path).partition("://")[2])
        require(
            not has_keys,
            f"{path}: keys come from the environment or a credentials file, not from the URL",
        )
    if scheme == "s3":
        from olmo_train.storage.s3 import S3Location

        return S3Location(f"s3://{rest}")
    if scheme == "gs":
        from olmo_train.storage.gcs import GcsLocation

        return GcsLocation(f"gs://{rest}")
    if scheme == "hf":
        from olmo_train.storage.hub_datasets import HubDatasetLocation

        dataset = HubDatasetLocation(f"hf://{rest}")
        dataset.parts()  # This refuses a URL of another form at once.
        return dataset
    require(
        scheme in ("http", "https"),
        f"{path}: {scheme}:// is not supported; for an S3-compatible store use s3:// and set AWS_ENDPOINT_URL",
    )
    from olmo_train.storage.http import HttpLocation

    return HttpLocation(f"{scheme}://{rest}")


def fetch(path: str | Location) -> Path:
    """Return a whole file on local disk: the file itself, or a cached download."""
    url = path.url if isinstance(path, Location) else path
    if "://" not in url:
        file = locate(url)
        file.stat()
        return Path(file.url)
    from olmo_train.storage import downloads

    is_ours = url.lower().startswith(("s3://", "gs://", "hf://datasets/", "http://", "https://"))
    return downloads.cached_copy(locate(url)) if is_ours else downloads.from_other_store(url)

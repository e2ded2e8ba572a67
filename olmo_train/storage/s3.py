"""The store on S3 and its compatibles. Endpoint, profile and credentials are boto3's standard settings."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import boto3
import urllib3
from botocore import exceptions
from botocore.config import Config

from olmo_train.storage import remote
from olmo_train.storage.location import Location, MissingError, Stat, StorageError

PART_BYTES = 16 << 20
_MAX_PARTS = 10_000
_PARTS_IN_FLIGHT = 4
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
_client_lock = threading.Lock()


@cache
def _client(pid: int) -> Any:
    """One client a process: a client must not cross a fork."""
    config = Config(
        retries={"total_max_attempts": 1},
        connect_timeout=remote.timeout_seconds(),
        read_timeout=remote.timeout_seconds(),
        max_pool_connections=remote.CONNECTIONS,
        # R2 and older stores reject the checksum headers that boto3 sends by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.session.Session().client("s3", config=config)


class S3Location(Location):
    @property
    def _key(self) -> str:
        return self.url.removeprefix("s3://").partition("/")[2]

    @property
    def _prefix(self) -> str:
        return (self / "")._key

    @remote.retried
    def _call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        bucket = self.url.removeprefix("s3://").partition("/")[0]
        try:
            with _client_lock:
                client = _client(os.getpid())
            response = getattr(client, operation)(Bucket=bucket, **arguments)
            return response | {"Body": response["Body"].read()} if "Body" in response else response
        except exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            code = error.response.get("Error", {}).get("Code")
            if status == 416:  # The range starts past the end.
                return {"Body": b"", "ContentRange": arguments["Range"].replace("=", " ")}
            # A missing bucket is no missing file, and S3 reports an idle connection as a 400.
            status = {"NoSuchBucket": 400, "RequestTimeout": 408, "IncompleteBody": 408}.get(code, status)
            raise remote.error_for(status, f"{self}: {error}") from None
        except _NETWORK_ERRORS as error:
            raise remote.TransientError(f"{self}: {error}") from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise StorageError(f"{self}: {error}") from None

    def stat(self) -> Stat:
        if not self._key:
            raise remote.error_for(404, f"{self} is a bucket, not a file")
        response = self._call("head_object", Key=self._key)
        return Stat(response["ContentLength"], response["ETag"])

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        if length is None:
            return self._call("get_object", Key=self._key)["Body"]
        response = self._call("get_object", Key=self._key, Range=f"bytes={start}-{start + length - 1}")
        remote.check_range(self.url, start, response.get("ContentRange"))
        return response["Body"][:length]

    def write(self, data: bytes | memoryview) -> None:
        if len(data) <= PART_BYTES:
            self._call("put_object", Key=self._key, Body=bytes(data))
            return
        size = max(PART_BYTES, -(-len(data) // _MAX_PARTS))
        upload = {"Key": self._key, "UploadId": self._call("create_multipart_upload", Key=self._key)["UploadId"]}

        def send(number: int) -> dict[str, Any]:
            body = bytes(data[(number - 1) * size : number * size])
            response = self._call("upload_part", PartNumber=number, Body=body, **upload)
            return {"PartNumber": number, "ETag": response["ETag"]}

        try:
            with ThreadPoolExecutor(_PARTS_IN_FLIGHT) as pool:
                parts = list(pool.map(send, range(1, -(-len(data) // size) + 1)))
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)
        except StorageError:
            with suppress(StorageError):
                self._call("abort_multipart_upload", **upload)
            raise

    def _pages(self, operation: str, markers: list[str], **arguments: Any) -> Iterator[dict[str, Any]]:
        while True:
            yield (page := self._call(operation, **arguments))
            if not page.get("IsTruncated"):
                return
            arguments |= {marker: page[f"Next{marker}"] for marker in markers}

    def children(self) -> dict[str, bool]:
        names: dict[str, bool] = {}
        for page in self._pages("list_objects_v2", ["ContinuationToken"], Prefix=self._prefix, Delimiter="/"):
            names |= {item["Key"]: False for item in page.get("Contents", [])}
            names |= {item["Prefix"][:-1]: True for item in page.get("CommonPrefixes", [])}
        skip = len(self._prefix)
        return {key[skip:]: is_folder for key, is_folder in names.items() if key[skip:]}

    def delete(self, names: Sequence[str]) -> None:
        # One request a key: stores disagree on the checksum that the bulk call must carry.
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda name: self._call("delete_object", Key=self._prefix + name), names))

    def discard_unfinished(self, wanted: Callable[[str], object]) -> None:
        # MinIO lists uploads by exact key or for the whole bucket, never by prefix.
        for page in self._pages("list_multipart_uploads", ["KeyMarker", "UploadIdMarker"]):
            for upload in page.get("Uploads", []):
                key = upload["Key"]
                if key.startswith(self._prefix) and wanted(key.removeprefix(self._prefix)):
                    with suppress(MissingError):  # A retry finds it gone, and MinIO lists other buckets' too.
                        self._call("abort_multipart_upload", Key=key, UploadId=upload["UploadId"])

import ctypes
import gc
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

# Set before torch loads. One thread everywhere makes runs in different processes comparable to the bit.
_ROOT, _SCRATCH = Path(__file__).parents[1], tempfile.TemporaryDirectory()
_CLOSED_PORT = socket.socket()  # Ours, and not listening.
_CLOSED_PORT.bind(("127.0.0.1", 0))
for _key in [key for key in os.environ if key.startswith(("AWS_", "GOOGLE_", "WANDB_"))]:
    del os.environ[_key]
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(map(str, [_ROOT, _ROOT / "scripts"])),
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_MAX_ATTEMPTS": "10",
    "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{_CLOSED_PORT.getsockname()[1]}",
    "NO_GCE_CHECK": "true",
    "CACHED_PATH_CACHE_ROOT": _SCRATCH.name,
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # Or datasets reports even a local file's loading to its bucket.
}
pytest.register_assert_rewrite("tests.support")


def pytest_configure(config):
    if config.option.markexpr != "gpu":  # Every other test compares with results on a CPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # Or every collection scans all of torch and transformers.


def pytest_sessionfinish():
    from tests.support.ranks import stop_all

    stop_all()


@pytest.fixture(scope="module", autouse=True)
def memory_given_back():
    """Idle ranks of every size, and the 5 GB of heap that a real model leaves, would fill a machine of 24 GB."""
    yield
    from tests.support.ranks import stop_all

    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
    is_tight = psutil.virtual_memory().available < 10 * 2**30
    stop_all(keep=() if is_tight else (2, 3, 4, 8))


@pytest.fixture(autouse=True)
def own_wandb_service():
    """Jobs would share the service that an earlier test's W&B started, in which a killed job's run stays open."""
    os.environ.pop("WANDB_SERVICE", None)


@pytest.fixture(autouse=True)
def own_secrets(monkeypatch):
    """A process hides every value that any of its configs took from the environment, an earlier test's too."""
    monkeypatch.setattr("olmo_train.base.errors._secrets", {})


@pytest.fixture
def lab(tmp_path):
    from tests.support.lab import Lab

    return Lab(tmp_path)


@pytest.fixture(scope="session")
def shared():
    from tests.support.lab import SHARED

    if not SHARED.is_dir():
        pytest.skip(f"the reference material in {SHARED} is absent")
    return SHARED


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capfd):
    """Runs `olmo-train` in this process, and checks its exit code."""
    from olmo_train.cli import main

    def run(*arguments, code=0):
        capfd.readouterr()
        try:
            main([str(argument) for argument in arguments])
            result = Result(0, *capfd.readouterr())
        except SystemExit as stop:
            result = Result(stop.code, *capfd.readouterr())
        assert result.code == code, result.err
        return result

    return run


@pytest.fixture(scope="session")
def s3_server():
    import requests

    from tests.support.ranks import free_port

    server, url = None, os.environ.get("TEST_S3_ENDPOINT")
    if not url:
        url = f"http://127.0.0.1:{(port := free_port())}"
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    for _ in range(600):
        with suppress(requests.ConnectionError):
            if requests.get(url).status_code != 503:
                break
        time.sleep(0.1)
    yield url
    if server:
        server.kill()


class S3(NamedTuple):
    url: str  # of a new bucket
    bucket: str
    client: object  # goes past the proxy
    proxy: object

    def is_uploading(self, key):
        """By key, because MinIO's listing for a whole bucket includes the other buckets' uploads."""
        return bool(self.client.list_multipart_uploads(Bucket=self.bucket, Prefix=key).get("Uploads"))


@pytest.fixture(scope="session")
def _s3_proxy(s3_server):
    from benchmarks.proxy import Proxy

    with Proxy(s3_server) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        yield proxy


@pytest.fixture
def s3(s3_server, _s3_proxy):
    import boto3

    client, bucket = boto3.client("s3", endpoint_url=s3_server), f"test-{uuid.uuid4().hex[:12]}"
    client.create_bucket(Bucket=bucket)
    yield S3(f"s3://{bucket}", bucket, client, _s3_proxy)
    _s3_proxy.rule = lambda method, path: None


@pytest.fixture
def quick_retries(monkeypatch):
    """The same attempts, without the pauses between them."""
    monkeypatch.setattr("olmo_train.storage.remote.RETRYING.sleep", lambda seconds: None)
    monkeypatch.setattr("olmo_train.checkpoint.writer.FIRST_PAUSE_SECONDS", 0.01)


@pytest.fixture
def serve():
    """Serves a function from a werkzeug request to its response, behind a proxy. Returns the proxy."""
    from threading import Thread

    from werkzeug.serving import make_server
    from werkzeug.wrappers import Request

    from benchmarks.proxy import Proxy

    with ExitStack() as stack:

        def serve(respond):
            server = make_server("127.0.0.1", 0, Request.application(respond), threaded=True)
            Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            stack.callback(server.shutdown)
            return stack.enter_context(Proxy(f"http://127.0.0.1:{server.port}"))

        yield serve


@pytest.fixture
def web(tmp_path, serve):
    """The proxy of a web server for `tmp_path` that honours Range."""
    from werkzeug.utils import send_from_directory

    return serve(lambda request: send_from_directory(tmp_path, request.path[1:], request.environ))


@pytest.fixture
def gcs(serve, monkeypatch):
    """An empty bucket, for this process and those that it starts from now on."""
    from olmo_train.storage.gcs import _client
    from tests.support.gcs import FakeGcs

    store = FakeGcs(serve)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", store.proxy.url)
    _client.cache_clear()
    yield store
    _client.cache_clear()


@pytest.fixture
def hub(tmp_path, serve, monkeypatch):
    """An empty Hugging Face hub, with an empty cache and no token, for this process."""
    from huggingface_hub import constants

    from tests.support.hub import FakeHub

    hub = FakeHub(tmp_path / "hub-files", serve)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    for name, value in {
        "ENDPOINT": hub.proxy.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.proxy.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
        "HF_TOKEN_PATH": str(tmp_path / "hub-token"),
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    return hub

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from email.utils import formatdate

import pytest
from werkzeug.wrappers import Response

from olmo_train.storage import MissingError, StorageError, downloads, fetch, locate, remote

CONTENT = random.Random(0).randbytes(3 << 20)


def test_a_copy_is_kept_until_the_file_changes(s3):
    requests = []
    s3.proxy.rule = lambda method, path: requests.append(method)
    for content in (CONTENT * 3, b"new", b""):
        s3.client.put_object(Bucket=s3.bucket, Key="file", Body=content)
        with ThreadPoolExecutor(4) as pool:
            assert {copy.read_bytes() for copy in pool.map(fetch, [f"{s3.url}/file"] * 4)} == {content}
    assert requests.count("GET") == 3  # The first file has two blocks, and the last has none.
    with pytest.raises(MissingError):
        fetch(f"{s3.url}/absent")


@pytest.mark.parametrize("dated", [False, True])
def test_a_server_without_etags_or_sizes_never_gives_a_stale_copy(serve, dated):
    def respond(request):
        return Response(iter([b"%d" % day]), headers={"Last-Modified": f"{day} Jan 2026 00:00 GMT"} if dated else {})

    url = serve(respond).url
    for day in (1, 2):
        assert fetch(f"{url}/file").read_bytes() == b"%d" % day


@pytest.mark.parametrize("last", [None, "ignore range"])
def test_a_download_needs_no_head_and_survives_stalls_and_cuts(tmp_path, web, monkeypatch, quick_retries, last):
    monkeypatch.setenv("OLMO_TRAIN_TIMEOUT", "0.5")
    (tmp_path / "file").write_bytes(CONTENT)
    fates = iter([None, "stall", 503, "cut", "cut", last])
    web.rule = lambda method, path: next(fates, None) if method == "GET" else 403
    assert fetch(f"{web.url}/file?signature").read_bytes() == CONTENT
    assert not list(fates)


def test_a_file_that_is_replaced_during_its_download_is_refused(tmp_path, web, quick_retries):
    (tmp_path / "file").write_bytes(CONTENT)
    fates = iter([None, "cut"])

    def rule(method, path):
        if (fate := next(fates, "replace")) == "replace":
            (tmp_path / "file").write_bytes(CONTENT[::-1] + b"!")
        return fate

    web.rule = rule
    with pytest.raises(StorageError, match="was replaced while"):
        fetch(f"{web.url}/file")


def test_an_earlier_copy_stands_in_for_a_server_that_is_down(tmp_path, web, quick_retries, capfd):
    (tmp_path / "file").write_bytes(b"kept")
    copy = fetch(f"{web.url}/file")
    web.rule = lambda method, path: 503
    assert fetch(f"{web.url}/file") == copy and "downloaded earlier" in capfd.readouterr().err
    with pytest.raises(StorageError, match="503"):
        fetch(f"{web.url}/other")


def test_two_nodes_whose_locks_are_local_share_a_download_folder(tmp_path, web, monkeypatch):
    monkeypatch.setattr(downloads, "FileLock", lambda name: nullcontext())
    (tmp_path / "file").write_bytes(CONTENT)
    copy = fetch(f"{web.url}/file")
    abandoned = copy.rename(f"{copy}.0.unfinished")
    os.utime(abandoned, (0, 0))

    requests = iter(range(100))
    both_downloading = threading.Barrier(2, timeout=30)

    def in_step(method, path):
        if next(requests) < 4:  # Each asks for the version, and then for the content.
            both_downloading.wait()

    web.rule = in_step
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: fetch(f"{web.url}/file").read_bytes(), range(2))) == [CONTENT, CONTENT]
    assert not list(copy.parent.glob("*.unfinished"))


@pytest.mark.parametrize(
    ("status", "name", "value", "least", "most"),
    [
        (429, "Retry-After", "120", 120, 121),
        (503, "Retry-After", "a date", 60, 201),
        (429, "RateLimit", '"api";r=0;t=55', 55, 56),
        (503, "RateLimit", '"api";r=9;t=55', 0, 1),
        (429, "Retry-After", "86400", 600, 601),
        (429, "Retry-After", "soon", 0, 1),
    ],
)
def test_a_retry_waits_as_long_as_the_server_asks(serve, monkeypatch, status, name, value, least, most):
    pauses = []
    monkeypatch.setattr(remote.RETRYING, "sleep", pauses.append)
    headers = {name: formatdate(time.time() + 200, usegmt=True) if value == "a date" else value}
    url = serve(lambda request: Response(b"late") if pauses else Response(status=status, headers=headers)).url
    assert locate(f"{url}/file").read() == b"late"
    assert len(pauses) == 1 and least <= pauses[0] <= most

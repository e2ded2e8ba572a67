import errno
import itertools
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from werkzeug.wrappers import Response

from olmo_train import UserError
from olmo_train.storage import DeniedError, MissingError, StorageError, locate
from olmo_train.storage import s3 as s3_module

CONTENT = random.Random(0).randbytes(100_000)


@pytest.fixture(params=["local", "s3", "gcs"])
def folder(request, tmp_path):
    return (
        locate(tmp_path if request.param == "local" else request.getfixturevalue(request.param).url) / "a run+é 模型%20"
    )


def test_files_round_trip(folder):
    assert folder.children() == {}
    (folder / "x y+z.bin").write(CONTENT)
    with (folder / "sub/streamed").create() as file:
        file.write(CONTENT)
    assert folder.children() == {"x y+z.bin": False, "sub": True}
    assert (folder / "sub/streamed").read() == CONTENT
    for start, length in [(0, 1), (5000, 70_000), (99_990, 100), (200_000, 4)]:
        assert (folder / "x y+z.bin").read(start, length) == CONTENT[start : start + length]
    folder.delete(["x y+z.bin", "never there"])
    with pytest.raises(MissingError):
        (folder / "x y+z.bin").read()


def test_a_write_that_fails_leaves_the_old_file(folder):
    (folder / "file").write(b"old")
    with pytest.raises(KeyError), (folder / "file").create() as file:
        file.write(b"new")
        raise KeyError
    assert (folder / "file").read() == b"old" and list(folder.children()) == ["file"]


def test_a_new_file_never_replaces_one(folder):
    assert (folder / "lease").write_new(b"first")
    assert not (folder / "lease").write_new(b"first") and not (folder / "lease").write_new(b"second")
    assert (folder / "lease").read() == b"first" and list(folder.children()) == ["lease"]


@pytest.mark.parametrize("file_system", ["plain", "resends", "no hard links"])
def test_one_of_many_racing_writers_creates_a_local_file(tmp_path, monkeypatch, file_system):
    def link(*paths, link=os.link):
        if file_system == "no hard links":
            raise OSError(errno.EPERM, "Operation not permitted")
        for _ in range(2 if file_system == "resends" else 1):
            link(*paths)

    monkeypatch.setattr(os, "link", link)
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(locate(tmp_path / "lease").write_new, [bytes([i]) for i in range(8)]))
    assert sum(won) == 1 and [file.read_bytes() for file in tmp_path.iterdir()] == [bytes([won.index(True)])]


@pytest.mark.parametrize(
    "fault", ["lose reply", (409, "ConditionalRequestConflict"), (501, "NotImplemented"), (400, "NotImplemented")]
)
def test_a_conditional_write_knows_whether_it_won(s3, quick_retries, fault):
    file = locate(f"{s3.url}/lease")
    for wins in (True, False):
        s3.proxy.rule = in_turn(fault, None, None)
        assert file.write_new(b"the same bytes") == wins
    s3.proxy.rule = in_turn(None)
    assert file.read() == b"the same bytes"


@pytest.mark.parametrize("fault", [None, "lose reply", (400, "NotImplemented")])
def test_a_new_file_in_parts_never_replaces_one(s3, monkeypatch, quick_retries, fault):
    monkeypatch.setattr(s3_module, "PART_BYTES", 5 << 20)
    file = locate(f"{s3.url}/large")
    for wins, repeats in [(True, 60), (False, 61)]:
        fates = iter([fault])
        s3.proxy.rule = lambda method, path, fates=fates: (
            next(fates, None) if method == "POST" and "uploadId" in path else None
        )
        assert file.write_new(memoryview(CONTENT * repeats)) == wins
    assert file.read() == CONTENT * 60 and not s3.is_uploading("large")


def test_writing_from_an_offset_keeps_the_bytes_before_it(folder):
    file = folder / "log"
    for offset, data, result in [(0, b"abc", b"abc"), (3, b"de", b"abcde"), (1, b"x", b"ax"), (1, b"", b"a")]:
        file.write_from(offset, data)
        assert file.read() == result
    with pytest.raises(StorageError, match="has 1 bytes"):
        file.write_from(2, b"x")


def test_the_store_copies_a_long_prefix_itself(s3, monkeypatch):
    monkeypatch.setattr(s3_module, "_MAX_COPY_BYTES", 10 << 20)
    file, requests = locate(f"{s3.url}/é +%20/log"), []
    file.write(CONTENT * 120)
    s3.proxy.rule = lambda method, path: requests.append(method)
    file.write_from(len(CONTENT) * 110, b"end")
    file.write_from(len(CONTENT) * 110 + 1, b"")
    assert "GET" not in requests and file.read() == CONTENT * 110 + b"e"


def test_globs(folder):
    for name in ("b.npy", "a.npy", "a.npy.json", ".hidden.npy", "x/c.npy", "x/y/d.npy"):
        (folder / name).write(b"")
    assert [file.name for file in (folder / "*.npy").glob()] == ["a.npy", "b.npy"]
    assert [file.name for file in (folder / "**/*.npy").glob()] == ["a.npy", "b.npy", "c.npy", "d.npy"]
    with pytest.raises(UserError, match="no file matches"):
        (folder / "*.bin").glob()


def test_a_listing_passes_a_thousand_keys(s3):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: s3.client.put_object(Bucket=s3.bucket, Key=f"many/{i}"), range(1005)))
    assert sorted(map(int, locate(f"{s3.url}/many").children())) == list(range(1005))


def in_turn(*faults):
    turns = itertools.cycle(faults)
    return lambda method, path: next(turns)


def test_a_large_file_goes_up_in_parts_through_faults(s3, monkeypatch, quick_retries):
    monkeypatch.setattr(s3_module, "PART_BYTES", 5 << 20)
    s3.proxy.rule = in_turn(503, None)
    locate(f"{s3.url}/large").write(memoryview(CONTENT * 120))
    stored = s3.client.get_object(Bucket=s3.bucket, Key="large")
    assert stored["Body"].read() == CONTENT * 120 and stored["ETag"].endswith('-3"')


def test_an_upload_survives_a_lost_reply_to_its_completion(s3, monkeypatch, quick_retries):
    monkeypatch.setattr(s3_module, "PART_BYTES", 5 << 20)
    file, gone = locate(f"{s3.url}/large"), (404, "NoSuchUpload")
    fates = iter(["lose reply", gone, gone])
    s3.proxy.rule = lambda method, path: next(fates) if method == "POST" and "uploadId" in path else None
    file.write(CONTENT * 60)
    with pytest.raises(StorageError, match="NoSuchUpload"):  # The object that exists is not this upload's.
        file.write(CONTENT * 61)
    assert file.read() == CONTENT * 60


def test_only_our_own_abandoned_uploads_are_discarded(s3):
    keys = ("run/ours", "run/theirs", "run2/ours")
    for key in keys:
        s3.client.create_multipart_upload(Bucket=s3.bucket, Key=key)
    locate(f"{s3.url}/run").discard_unfinished(lambda name: name == "ours")
    assert list(filter(s3.is_uploading, keys)) == ["run/theirs", "run2/ours"]


def test_an_upload_that_is_listed_but_gone_is_no_error(s3):
    s3.client.create_multipart_upload(Bucket=s3.bucket, Key="run/ours")
    aborted = []
    s3.proxy.rule = lambda method, path: aborted.append(path) or 404 if method == "DELETE" else None
    locate(f"{s3.url}/run").discard_unfinished(lambda name: name == "ours")
    assert aborted


@pytest.fixture(params=["s3", "gcs", "hub", "http"])
def remote(request, tmp_path, quick_retries):
    """A remote file, and the proxy in front of it."""
    if request.param == "http":
        (tmp_path / "file").write_bytes(CONTENT)
        proxy = request.getfixturevalue("web")
        return locate(f"{proxy.url}/file"), proxy
    store = request.getfixturevalue(request.param)
    if request.param == "hub":
        (store.folder("datasets/owner/name") / "file").write_bytes(CONTENT)
        return locate("hf://datasets/owner/name/file"), store.cdn
    (file := locate(f"{store.url}/file")).write(CONTENT)
    return file, store.proxy


def test_passing_faults_are_retried(remote, monkeypatch):
    file, proxy = remote
    monkeypatch.setenv("OLMO_TRAIN_TIMEOUT", "1")
    monkeypatch.setattr(s3_module, "_client", s3_module._client.__wrapped__)
    proxy.rule = in_turn(503, "cut", 500, "stall", None)
    assert file.read(10, 5000) == CONTENT[10:5010]
    proxy.rule = in_turn("cut", 429, None)
    assert file.read() == CONTENT


@pytest.mark.parametrize("fault", [503, "cut", 403, "ignore range"])
def test_a_lasting_fault_is_an_error_with_the_url(remote, fault):
    file, proxy = remote
    proxy.rule = in_turn(fault)
    with pytest.raises(StorageError, match=file.url) as caught:
        file.read(10, 5000)
    assert not isinstance(caught.value, MissingError)


def test_a_denied_or_missing_bucket_is_not_an_empty_folder(s3):
    with pytest.raises(StorageError, match="NoSuchBucket"):
        locate(f"{s3.url}-absent/run").children()
    s3.proxy.rule = in_turn(403)
    with pytest.raises(DeniedError):
        locate(f"{s3.url}/run").children()


@pytest.mark.parametrize("code", ["ThrottlingException", "SlowDown", "RequestLimitExceeded"])
def test_throttling_with_status_400_is_retried(s3, quick_retries, code):
    file = locate(f"{s3.url}/file")
    s3.proxy.rule = in_turn(*[(400, code)] * 3, None, None)
    file.write(b"abc")
    assert (file.read(), file.stat().size) == (b"abc", 3)
    s3.proxy.rule = in_turn((400, "ExpiredToken"))
    with pytest.raises(StorageError, match="ExpiredToken"):
        file.stat()


@pytest.fixture
def no_credentials(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    s3_module._client.cache_clear()
    yield
    s3_module._client.cache_clear()


@pytest.mark.parametrize("status", [400, 403])
def test_rotated_credentials_are_read_again(serve, tmp_path, monkeypatch, no_credentials, quick_retries, status):
    def store(request):
        is_valid = f"Credential=key{generation}/" in request.headers["Authorization"]
        return (
            Response(b"abc", headers={"ETag": "1"})
            if is_valid
            else Response("<Error><Code>ExpiredToken</Code></Error>", status)
        )

    monkeypatch.setenv("AWS_ENDPOINT_URL", serve(store).url)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys := tmp_path / "credentials"))
    file = locate("s3://bucket/file")
    for generation, ask in enumerate([file.read, file.read, file.stat]):
        keys.write_text(f"[default]\naws_access_key_id = key{generation}\naws_secret_access_key = secret\n")
        os.utime(keys, (generation, generation))
        assert ask() in (b"abc", (3, "1"))


def test_a_public_bucket_needs_no_credentials(s3, no_credentials, capfd):
    s3.client.put_object(Bucket=s3.bucket, Key="public", Body=b"abc", ACL="public-read")
    s3.client.put_object(Bucket=s3.bucket, Key="private", Body=b"abc")
    public = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    policy = {"Version": "2012-10-17", "Statement": [public | {"Resource": f"arn:aws:s3:::{s3.bucket}/public"}]}
    s3.client.put_bucket_policy(Bucket=s3.bucket, Policy=json.dumps(policy))
    assert locate(f"{s3.url}/public").read() == b"abc" and "only public buckets" in capfd.readouterr().err
    with pytest.raises(DeniedError, match="no AWS credentials"):
        locate(f"{s3.url}/private").read()


def test_errors_hold_no_password_or_signature(web):
    url = web.url.replace("//", "//user:hunter2@") + "/absent.npy?X-Amz-Signature=hunter2"
    with pytest.raises(MissingError, match=r"absent\.npy") as caught:
        locate(url).read()
    assert "hunter2" not in str(caught.value)

"""What is particular to GCS. test_stores.py holds it to the contract of every store."""

import random

import google.auth
import pytest

from olmo_train import RunConfig, UserError
from olmo_train.base.errors import redact
from olmo_train.checkpoint.lease import LeaseLostError, take_lease
from olmo_train.storage import DeniedError, MissingError, StorageError, fetch, locate
from olmo_train.storage import gcs as gcs_module
from tests.support.lab import assert_identical
from tests.support.meddling import nan_in

LARGE = random.Random(0).randbytes(1 << 20) * 9


def in_order(*fates):
    """A rule for the requests that write."""
    remaining = iter(fates)
    return lambda method, path: next(remaining, None) if method in ("POST", "PUT") else None


@pytest.mark.ci_only
def test_all_of_a_run_lives_on_a_flaky_gcs(lab, gcs, cli, quick_retries):
    chance, bucket = random.Random(0), locate(gcs.url)
    gcs.proxy.rule = lambda *_: chance.choice([503, 429, "cut", "lose reply"]) if chance.random() < 0.05 else None
    (bucket / "text/a.txt").write(b"One sentence after another. " * 200)
    (bucket / "configs/base.yaml").write(lab.file.read_bytes())
    (bucket / "configs/run.yaml").write(f"extends: base.yaml\ndata: {{paths: {gcs.url}/tokens/*.npy}}".encode())
    cli("prepare", bucket / "text", "--tokenizer=bytes", "--out", bucket / "tokens")
    (lab.folder / "a.txt").write_bytes((bucket / "text/a.txt").read())
    cli("prepare", lab.folder / "a.txt", "--tokenizer=bytes", "--out", lab.folder / "prepared")

    folder, paths = f"{gcs.url}/my runs/é+1", RunConfig.load(f"{gcs.url}/configs/run.yaml").data.paths[0]
    cli("train", bucket / "configs/run.yaml", f"save_folder={folder}", "train.stop_at=5")
    run = lab.train(folder, f"data.paths={paths}", "checkpoint.keep=2", meddle=nan_in(9, 10, 11))
    assert_identical(run, lab.train("local", f"data.paths={lab.folder}/prepared/*.npy", meddle=nan_in(9, 10, 11)))
    assert set(run.folder.children()) == {"config.yaml", "events", "metrics.jsonl", "segments.jsonl", "step12", "step8"}
    cli("verify", folder)
    follower = lab.train("next", f"load_path={folder}/step8", f"data.paths={paths}", "data.cache=true")
    assert follower.column("step") == [9, 10, 11, 12]


def test_a_conditional_write_knows_whether_it_won(gcs, quick_retries):
    for wins in (True, False):
        gcs.proxy.rule = in_order("lose reply")
        assert locate(f"{gcs.url}/lease").write_new(b"the same bytes") == wins


@pytest.mark.parametrize("chunk_bytes", [4 << 20, 32 << 20])
def test_a_large_file_goes_up_through_faults(gcs, monkeypatch, quick_retries, chunk_bytes):
    monkeypatch.setattr(gcs_module, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(gcs_module, "DEFAULT_RETRY", gcs_module.DEFAULT_RETRY.with_delay(0.01, 0.01))
    file = locate(f"{gcs.url}/large")
    file.write(b"old")
    gcs.proxy.rule = in_order(None, 503, None, "lose reply")
    file.write(memoryview(LARGE))
    assert gcs.objects["large"].data == LARGE == fetch(file).read_bytes()


def test_an_evicted_jobs_upload_cannot_replace_the_newer_jobs_file(gcs):
    run = locate(f"{gcs.url}/run")
    file, old = run / "step1/model", take_lease(run)

    def take_over(method, path):
        if method == "PUT":  # The old job's upload is under way.
            take_lease(run).create(file, b"newer")

    gcs.proxy.rule = take_over
    with pytest.raises(LeaseLostError):
        old.create(file, LARGE * 2)
    assert file.read() == b"newer"


@pytest.mark.parametrize("fates", [(), ("lose reply",), (None, "lose reply")])
def test_appending_downloads_nothing_and_happens_once(gcs, quick_retries, fates):
    file, rule = locate(f"{gcs.url}/log"), in_order(*fates)
    file.write(b"abc")
    gcs.proxy.rule = lambda method, path: 403 if "alt=media" in path else rule(method, path)
    file.write_from(3, b"de")
    assert {key: stored.data for key, stored in gcs.objects.items()} == {"log": b"abcde"}


def test_a_denied_or_missing_bucket_is_not_an_empty_folder(gcs):
    absent = locate(f"{gcs.url}-absent/run")
    for ask in (absent.children, absent.stat):
        with pytest.raises(StorageError, match="bucket does not exist") as caught:
            ask()
        assert not isinstance(caught.value, MissingError)
    gcs.proxy.rule = lambda method, path: 403
    with pytest.raises(DeniedError, match="no Google Cloud credentials"):
        locate(f"{gcs.url}/run").children()


def test_without_credentials_requests_are_anonymous_unless_a_key_file_was_named(gcs, monkeypatch, capfd):
    def find_none(*arguments, **options):
        raise google.auth.exceptions.DefaultCredentialsError("keys.json was not found")

    (file := locate(f"{gcs.url}/public")).write(b"abc")
    gcs_module._client.cache_clear()
    monkeypatch.setattr(google.auth, "default", find_none)
    monkeypatch.setattr("google.cloud.storage.client._get_api_endpoint_override", lambda: gcs.proxy.url)
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "keys.json")
    with pytest.raises(StorageError, match=r"keys\.json was not found"):
        file.read()
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    assert gcs_module._client(0).api_endpoint == gcs.proxy.url and "only public buckets" in capfd.readouterr().err
    assert file.read() == b"abc"


def test_a_question_mark_is_a_wildcard_and_keys_are_refused():
    assert redact("gs://bucket/part-?.npy") == "gs://bucket/part-?.npy"
    assert redact("gs://bucket/a?X-Goog-Signature=hunter2") == "gs://bucket/a"
    with pytest.raises(UserError, match=r"^gs://bucket/a: keys come from"):
        locate("gs://key:hunter2@bucket/a")


def test_soft_delete_is_named_before_the_run_with_the_command_that_ends_it(lab, gcs, cli):
    arguments = lab.arguments(f"{gcs.url}/run", "train.duration=1")
    assert "soft delete" not in cli("check", *arguments).out

    gcs.settings = {"softDeletePolicy": {"retentionDurationSeconds": "604800"}}
    for said in (cli("check", *arguments), cli("train", *arguments)):
        text = said.out + said.err
        assert "for 7 days" in text and "gcloud storage buckets update gs://bucket --clear-soft-delete" in text

    gcs.proxy.rule = lambda method, path: 403  # A job may write objects, and not be allowed to see the settings.
    assert locate(f"{gcs.url}/run").deletion_warning() is None

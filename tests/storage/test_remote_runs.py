import os
import random
import subprocess
import sys
import threading

import pytest

from olmo_train import UserError
from tests.support.lab import assert_identical
from tests.support.meddling import nan_in
from tests.support.ranks import ROOT


def flaky(share, *faults):
    chance = random.Random(0)
    return lambda method, path: chance.choice(faults) if chance.random() < share else None


def test_a_run_lives_on_a_flaky_s3(lab, s3, cli):
    folder = f"{s3.url}/my runs/é+1"
    abandoned = "my runs/é+1/step2/optim-00001.safetensors"
    s3.client.create_multipart_upload(Bucket=s3.bucket, Key=abandoned)
    assert s3.is_uploading(abandoned)
    s3.proxy.rule = flaky(0.05, 503, "cut")
    lab.train(folder, "train.stop_at=6", "checkpoint.keep=2", ranks=2)
    run = lab.train(folder, "checkpoint.keep=2", ranks=2)
    assert_identical(run, lab.train("local", ranks=2))
    assert set(run.folder.children()) == {"config.yaml", "events", "metrics.jsonl", "segments.jsonl", "step12", "step8"}
    assert not s3.is_uploading(abandoned)
    cli("verify", folder)
    assert lab.train("next", f"load_path={folder}/step8", ranks=2).column("step") == [9, 10, 11, 12]


@pytest.mark.parametrize("status", [403, 503])
@pytest.mark.parametrize("request_part", ["list-type", "manifest.json", "safetensors"])
def test_a_failing_store_stops_the_run_instead_of_restarting_it(lab, s3, quick_retries, status, request_part):
    run = lab.train(f"{s3.url}/run", "train.stop_at=8")
    s3.proxy.rule = lambda method, path: status if request_part in path and "step4" not in path else None
    with pytest.raises(UserError, match=str(status)):
        lab.train(str(run))
    s3.proxy.rule = lambda method, path: None
    assert run.steps == [4, 8] and len(run.rows) == 8


def test_an_unwritable_folder_is_found_before_the_first_step(lab, s3, cli):
    s3.proxy.rule = lambda method, path: 403 if method == "PUT" else None
    result = cli("train", *lab.arguments(f"{s3.url}/run"), code=2)
    assert "is not writable" in result.err and "step 1" not in result.out


def test_remote_tokens_give_the_same_run_through_faults(lab, s3, web, quick_retries):
    for name in ("a.npy", "b.npy"):
        s3.client.upload_file(str(lab.folder / "tokens" / name), s3.bucket, f"tokens/{name}")
    s3.proxy.rule = web.rule = flaky(0.15, 503, "cut")
    local = lab.train("local")
    assert_identical(lab.train("s3", f"data.paths={s3.url}/tokens/*.npy"), local)
    assert_identical(lab.train("web", f"data.paths=[{web.url}/tokens/a.npy, {web.url}/tokens/b.npy]"), local)


def test_a_server_that_ignores_range_is_refused_or_cached_whole(lab, web):
    web.rule = lambda method, path: "ignore range"
    paths = f"data.paths=[{web.url}/tokens/a.npy, {web.url}/tokens/b.npy]"
    with pytest.raises(UserError, match=rf"{web.url}/tokens/.\.npy: the server ignores Range"):
        lab.train("refused", paths)
    assert_identical(lab.train("cached", paths, "data.cache=true"), lab.train("local"))


def test_sizes_are_fetched_once_and_not_by_every_rank(lab, s3):
    s3.client.upload_file(str(lab.folder / "tokens/a.npy"), s3.bucket, "a.npy")
    requests = []
    s3.proxy.rule = lambda *request: requests.append(request)
    lab.train("run", f"data.paths={s3.url}/a.npy", "train.duration=1", ranks=3)
    assert requests.count(("HEAD", f"/{s3.bucket}/a.npy")) == 1


def test_lost_steps_and_a_rollback_leave_each_step_once_in_the_history(lab, s3):
    run = lab.train(f"{s3.url}/run", "train.stop_at=5")
    s3.client.delete_object(Bucket=s3.bucket, Key="run/step5/manifest.json")
    assert_identical(lab.train(str(run), meddle=nan_in(9, 10, 11)), lab.train("local", meddle=nan_in(9, 10, 11)))


def test_a_store_that_cannot_copy_parts_keeps_a_long_history(lab, s3, capfd):
    run = lab.train(f"{s3.url}/run", "train.stop_at=4")
    file = run.folder / "metrics.jsonl"
    file.write(b'{"step": 0, "x": "%s"}\n' % (b"x" * (6 << 20)) + file.read())

    refused = []
    s3.proxy.rule = lambda method, path: refused.append(path) or (400, "NotImplemented") if "partN" in path else None
    lab.train(str(run))
    assert refused and run.steps == [4, 8, 12] and run.column("step") == list(range(13))
    assert "warning" not in capfd.readouterr().err and not s3.is_uploading("run/metrics.jsonl")


@pytest.mark.ci_only
@pytest.mark.parametrize("trouble", ["denied", "stalled"])
def test_metrics_that_cannot_be_written_block_no_checkpoint_and_are_not_lost(lab, s3, monkeypatch, trouble):
    monkeypatch.setattr("olmo_train.metrics.history._PERSIST_SECONDS", 0.2)
    monkeypatch.setattr("olmo_train.metrics.history._CLOSE_SECONDS", 0.2)
    run = lab.train(f"{s3.url}/run", "train.stop_at=2")
    has_ended = threading.Event()

    def rule(method, path):
        if method == "PUT" and path.endswith("/metrics.jsonl"):
            has_ended.wait(120 if trouble == "stalled" else 0)
            return 403
        return None

    s3.proxy.rule = rule
    for stop in (5, 9):
        lab.train(str(run), f"train.stop_at={stop}")
    has_ended.set()
    assert run.steps == [5, 8, 9] and run.column("step") == [1, 2]

    s3.proxy.rule = lambda method, path: None
    assert_identical(lab.train(str(run)), lab.train("local"))


@pytest.mark.ci_only
def test_a_short_soak(s3, s3_server):
    command = [sys.executable, ROOT / "scripts/soak.py", s3.url, "--steps=48", "--store-faults=6"]
    command += ["--kills=1", "--second-jobs=1", "--rank-changes=1"]
    soak = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | {"AWS_ENDPOINT_URL": s3_server})
    assert soak.returncode == 0 and b"After 9 faults" in soak.stdout and b"are identical" in soak.stdout

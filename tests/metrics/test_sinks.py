import gzip
import json
import os
import subprocess
import sys
import threading
import time
from functools import partial

import pytest
import wandb
from werkzeug.wrappers import Response

from olmo_train.metrics import monitor, sinks, wandb_files
from tests.support.lab import LOSS, assert_identical
from tests.support.meddling import nan_in
from tests.support.ranks import kill_tree


def wandb_records(folder):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, in which each piece has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at, record = file.read_bytes(), 7, b""
        while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) + 7 <= len(data):
            end, kind = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            record, at = record + data[at + 7 : end], end
            if kind in (1, 4) and end <= len(data):
                yield Record.FromString(record)
                record = b""


def wandb_rows(folder):
    histories = (record.history.item for record in wandb_records(folder) if record.HasField("history"))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in histories]


@pytest.mark.ci_only
def test_wandb_holds_every_step_across_a_kill_and_a_resume(lab):
    options = ("log.wandb={project: test}", "train.duration=1e5", "checkpoint.every=50")
    job = subprocess.Popen([sys.executable, "-m", "olmo_train", "train", *lab.arguments("run", *options)])
    while job.poll() is None and not (list(lab.folder.glob("run/wandb/*/*.wandb")) and lab.run("run").steps[1:]):
        time.sleep(0.05)
    kill_tree(job)
    run = lab.train("run", *options, f"train.stop_at={lab.run('run').steps[-1] + 60}")
    assert {row["step"]: row[LOSS] for row in wandb_rows(lab.folder / "run")} == dict(enumerate(run.column(LOSS), 1))
    assert len({file.name for file in lab.folder.glob("run/wandb/offline-run-*/*.wandb")}) == 1
    started = [record.run for record in wandb_records(lab.folder / "run") if record.HasField("run")][-1]
    assert {item.key: json.loads(item.value_json) for item in started.config.update}["model"]["d_model"] == 32


def test_an_offline_restart_logs_only_the_steps_that_the_files_lack(lab, monkeypatch):
    monkeypatch.setattr(wandb_files, "_TAIL_BLOCKS", 1)
    options = ("log={wandb: {}, layer_norms: true}", "train.duration=70", "checkpoint.every=null")
    lab.train("run", *options, "train.stop_at=60")
    [log] = lab.folder.glob("run/wandb/offline-run-*/*.wandb")
    assert log.stat().st_size > 4 * 32768
    os.truncate(log, log.stat().st_size * 3 // 4)  # As a kill does.
    # The folder of an earlier second, with the suffix that W&B adds to the second start within one.
    log.parent.rename(log.parent.with_name(log.parent.name.replace("-run-", "-run-0") + "-1"))
    lab.train("run", *options)
    assert [row["step"] for row in wandb_rows(lab.folder / "run")] == list(range(1, 71))


def test_wandb_gets_system_metrics_and_not_the_command_line(lab, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["olmo-train", "data.paths=https://me:hunter2@host/a.npy"])
    monkeypatch.setattr(wandb, "Settings", partial(wandb.Settings, x_stats_sampling_interval=0.1))
    sink = sinks.Wandb(lab.config("log.wandb={}"), lab.run("run").folder, [])
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline and not any(r.HasField("stats") for r in wandb_records(lab.folder / "run")):
        sink.log({"step": 1, "filler that flushes the file " * 100: 1})
        time.sleep(0.05)
    sink.close(failed=False)
    assert any(record.HasField("stats") for record in wandb_records(lab.folder / "run"))
    assert not any(b"hunter2" in file.read_bytes() for file in (lab.folder / "run").rglob("*") if file.is_file())


def test_a_login_to_a_self_hosted_wandb_is_seen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    # The two files that `wandb login --host` leaves.
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1:8080\n  login user\n  password local-{'0' * 40}\n")
    assert not sinks.wandb_has_key()
    (tmp_path / "settings").write_text("[default]\nbase_url = http://127.0.0.1:8080\n")
    assert sinks.wandb_has_key()
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    assert not sinks.wandb_has_key()


def test_wandb_gets_an_alert_and_the_replayed_steps_of_a_rollback(lab):
    lab.train("run", "log.wandb={}", meddle=nan_in(6, 7, 8))
    assert [row["step"] for row in wandb_rows(lab.folder / "run")] == [*range(1, 9), *range(5, 13)]
    assert [r.alert.title for r in wandb_records(lab.folder / "run") if r.HasField("alert")] == ["Bad steps"]


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
@pytest.mark.parametrize("fault", ["raises", "stalls"])
def test_a_sink_that_raises_or_stalls_leaves_the_run_unharmed(lab, monkeypatch, capfd, method, fault):
    released = threading.Event()

    def misbehave(*_):
        if fault == "raises" or not released.wait(60):
            raise ConnectionError("the outage")

    methods = dict.fromkeys(["__init__", "log", "close"], lambda *_: None) | {method: misbehave}
    monkeypatch.setattr(monitor, "Wandb", type("Sink", (), methods))
    monkeypatch.setattr(sinks, "CLOSE_SECONDS", 0.5)
    run = lab.train("run", "log.wandb={}")
    released.set()
    for thread in (thread for thread in threading.enumerate() if thread.name == sinks.THREAD_NAME):
        thread.join()
    assert capfd.readouterr().err.count("warning: W&B") == 1
    assert_identical(run, lab.train("plain"))


def test_tensorboard_gets_the_same_metrics_and_layer_norms_add_up(lab):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = lab.train("run", "log={tensorboard: true, layer_norms: true}", ranks=2)
    events, last = EventAccumulator(f"{run}/tensorboard").Reload(), run.rows[-1]
    assert {key: events.Scalars(key)[-1].value for key in last if key != "step"} | {"step": 12} == pytest.approx(last)
    squares = [value**2 for key, value in last.items() if key.startswith("grad_norm/")]
    assert sum(squares) ** 0.5 == pytest.approx(last["optim/total_grad_norm"])
    assert last["weight_norm/head.weight"] == pytest.approx(run.tensors(12)["head.weight"].norm().item(), rel=0.02)


@pytest.mark.ci_only
def test_syncing_a_resumed_offline_run_appends_to_its_history(lab, serve):
    history = []  # W&B's server keeps lines, and an upload says from which line on it writes.

    def respond(request):
        body = request.get_data()
        body = gzip.decompress(body) if request.content_encoding == "gzip" else body
        if request.path.endswith("/file_stream"):
            if upload := (json.loads(body).get("files") or {}).get("wandb-history.jsonl"):
                history[upload["offset"] :] = upload["content"]
            return Response("{}")

        project = {"name": "test", "entity": {"name": "team"}}
        run = {"id": "1", "name": "run", "displayName": "run", "project": project, "historyLineCount": len(history)}
        status = {"historyTail": json.dumps(history[-1:]), "eventsTail": "[]", "summaryMetrics": "{}", "config": "{}"}
        status |= {"eventsLineCount": 0, "logLineCount": 0, "wandbConfig": '{"t": 1}'}
        data = {
            "viewer": {"id": "1", "entity": "team"},
            "model": project | {"bucket": run | status if history else None},
            "upsertBucket": {"bucket": run},
            "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
        }
        return Response(json.dumps({"data": data}), mimetype="application/json")

    options = ("log.wandb={project: test, entity: team}",)
    lab.train("run", *options, "train.stop_at=5")
    time.sleep(1)  # The parts' folders are named by the second.
    lab.train("run", *options)

    environment = os.environ | {"WANDB_BASE_URL": serve(respond).url, "WANDB_API_KEY": "0" * 40, "WANDB_MODE": "online"}
    environment |= {name: str(lab.folder) for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR")}
    parts = sorted(lab.folder.glob("run/wandb/offline-run-*"))
    for part in parts:
        command = [sys.executable, "-m", "wandb", "sync", part]
        subprocess.run(command, env=environment, cwd=lab.folder, check=True, timeout=120)
    assert len(parts) == 2 and [json.loads(line)["step"] for line in history] == list(range(1, 13))

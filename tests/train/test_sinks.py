import json
import subprocess
import sys
import threading
import time

import pytest

from olmo_train.train import monitor, sinks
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

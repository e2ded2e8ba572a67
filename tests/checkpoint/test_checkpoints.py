import errno
import itertools
import json
import os
import re
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest

from olmo_train import UserError
from olmo_train.checkpoint import manifest as manifest_module
from olmo_train.checkpoint import reader
from olmo_train.checkpoint.manifest import saved_steps
from olmo_train.storage import LocalLocation
from tests.support.lab import assert_identical


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "flipped": flip_a_bit,
    "truncated": lambda file: os.truncate(file, file.stat().st_size - 4),
    "missing": lambda file: file.unlink(),
}


@pytest.mark.ci_only
@pytest.mark.parametrize(
    ("damage", "name"),
    [
        *((damage, "optim-00001.safetensors") for damage in DAMAGE),
        ("flipped", "model-00000.safetensors"),
        ("flipped", "manifest.json"),
        ("truncated", "config.yaml"),
    ],
)
def test_damage_is_named_and_all_ranks_fall_back_together(lab, cli, damage, name):
    whole, run = lab.train("whole", ranks=2), lab.train("run", "train.stop_at=8", ranks=2)
    assert "step8 is intact" in cli("verify", run).out
    DAMAGE[damage](lab.folder / "run/step8" / name)
    assert f"step8/{name} is damaged" in cli("verify", f"{run}/step8", code=2).err
    assert_identical(lab.train("run", ranks=2), whole)
    assert run.column("run/restarts") == [0] * 4 + [1] * 8
    assert cli("verify", run, "--all").out.count("intact") == 3


def test_with_nothing_intact_the_run_stops_instead_of_starting_anew(lab, capfd):
    lab.train("run", "train.stop_at=8")
    for step in (4, 8):
        flip_a_bit(lab.folder / f"run/step{step}/model-00000.safetensors")
    with pytest.raises(UserError, match="no intact checkpoint"):
        lab.train("run")
    assert "step8/model-00000.safetensors is damaged" in capfd.readouterr().err


def test_a_newer_format_is_refused_and_not_skipped(lab):
    run = lab.train("run", "train.stop_at=8")
    (lab.folder / "run/step8/manifest.json").write_text(json.dumps(run.manifest() | {"version": 99}))
    with pytest.raises(UserError, match=r"version 99, newer .* upgrade"):
        lab.train("run")


def test_tensors_may_span_many_checksum_blocks(lab, monkeypatch):
    monkeypatch.setattr(manifest_module, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(reader, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(reader, "_READ_BYTES", 5000)
    lab.train("parts", "train.stop_at=4")
    assert_identical(lab.train("parts"), lab.train("whole"))


def failing_from(monkeypatch, first_failure):
    """From this change of a step folder on, every one fails, which is all that a kill leaves."""
    changes, state = itertools.count(), {"failed": False}

    def guarded(original):
        def change(self, *arguments):
            if "/step" in self.url and next(changes) >= first_failure:
                state["failed"] = True
                raise SystemExit
            return original(self, *arguments)

        return change

    for method in ("write_new", "delete"):
        monkeypatch.setattr(LocalLocation, method, guarded(getattr(LocalLocation, method)))
    return state


@pytest.mark.ci_only
def test_a_kill_at_each_write_or_delete_loses_nothing(lab, monkeypatch, cli):
    options = ("checkpoint.keep=1", "train.duration=8")
    whole = lab.train("whole", *options)
    for first_failure in itertools.count():
        run = lab.train(name := f"run{first_failure}", *options, "train.stop_at=4")
        with monkeypatch.context() as patch, suppress(SystemExit):
            state = failing_from(patch, first_failure)
            lab.train(name, *options)
        cli("verify", run, "--all")
        assert_identical(lab.train(name, *options), whole)
        if not state["failed"]:
            break
    assert first_failure >= 7


def full_disk(monkeypatch, is_full):
    fsync = os.fsync

    def sync(descriptor):
        if is_full(os.readlink(f"/proc/self/fd/{descriptor}")):  # noqa: PTH115
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", sync)


def test_a_failed_periodic_save_is_reported_and_the_run_goes_on(lab, monkeypatch, quick_retries, capfd):
    whole = lab.train("whole")
    full_disk(monkeypatch, lambda path: "step8/optim" in path)
    run = lab.train("run")
    assert "step8 failed" in (log := capfd.readouterr().err) and "No space left" in log
    assert run.steps == [4, 12]
    assert_identical(run, whole)


def test_a_save_is_tried_again(lab, monkeypatch, quick_retries):
    failures = iter([True, True])
    full_disk(monkeypatch, lambda path: "step8/optim" in path and next(failures, False))
    assert saved_steps(lab.train("run").folder) == [12, 8, 4]


def test_the_last_save_outlasts_half_a_minute_of_trouble(lab, monkeypatch):
    """The clock is the sum of the writer's pauses, of which one that is cut short counts for nothing."""
    pauses = []
    without_sleep = SimpleNamespace(**vars(time) | {"sleep": pauses.append})
    monkeypatch.setattr("olmo_train.checkpoint.writer.time", without_sleep)
    full_disk(monkeypatch, lambda path: "step12/" in path and sum(pauses) < 30)
    assert saved_steps(lab.train("run").folder)[0] == 12 and sum(pauses) >= 30


def test_a_file_that_an_evicted_job_left_in_the_way_costs_one_attempt(lab, monkeypatch, quick_retries, cli):
    write_new = LocalLocation.write_new
    late = iter([b"an older job's"])

    def write_after_the_other(self, data):
        if self.url.endswith("step8/manifest.json") and (theirs := next(late, None)):
            write_new(self, theirs)
        return write_new(self, data)

    monkeypatch.setattr(LocalLocation, "write_new", write_after_the_other)
    assert cli("verify", lab.train("run"), "--all").out.count("intact") == 3


def test_a_failed_final_save_exits_non_zero_and_keeps_the_last_good_one(lab, monkeypatch, quick_retries, cli):
    full_disk(monkeypatch, lambda path: "step12/" in path)
    assert "No space left" in cli("train", *lab.arguments("run", "checkpoint.keep=1"), code=2).err
    assert saved_steps(lab.run("run").folder) == [8]


def test_a_background_save_holds_the_state_of_its_own_step(lab, monkeypatch):
    blocking = lab.train("blocking", "train.stop_at=4")
    released = threading.Event()
    write_new = LocalLocation.write_new

    def slow(self, data):
        assert "step4" not in self.url or released.wait(60)
        return write_new(self, data)

    @contextmanager
    def release_at_step_7(trainer):
        step = trainer.train_step
        trainer.train_step = lambda votes: (step(votes), trainer.progress.step == 7 and released.set())[0]
        yield

    monkeypatch.setattr(LocalLocation, "write_new", slow)
    files = lab.train("run", meddle=release_at_step_7).manifest(4)["files"]
    assert all(files[name] == record for name, record in blocking.manifest()["files"].items() if "0000" in name)


def test_retention_counts_in_numbers_and_keeps_the_permanent_steps(lab):
    options = ("train.duration=100", "checkpoint={every: null, keep: 2}", "train.global_batch_size=1")
    for stop, kept in [(9, [9]), (10, [9, 10]), (100, [10, 100])]:
        assert lab.train("run", *options, f"train.stop_at={stop}").steps == kept
    assert lab.train("other", "checkpoint={every: 2, keep: 1, permanent_every: 5}").steps == [5, 10, 12]


def test_a_damaged_step_is_not_counted_among_the_kept(lab):
    run = lab.train("run", "train.stop_at=7", "checkpoint.keep=2")
    flip_a_bit(lab.folder / "run/step7/model-00000.safetensors")
    assert lab.train("run", "train.stop_at=8", "checkpoint.keep=2").steps == [4, 8] == run.steps


def test_retention_clears_partial_saves_and_touches_nothing_else(lab):
    theirs = ["notes.txt", "step4/notes.txt", "step5/config.yaml", "step04/model-00000.safetensors", "step4-hf/a"]
    partial = ["step6/model-00000.safetensors", "step7/optim-00003.safetensors.unfinished"]
    partial += [f"step9/model-00000.safetensors.{'0a' * 16}.unfinished"]
    for name in theirs + partial:
        (lab.folder / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (lab.folder / "run" / name).write_text("text")
    lab.train("run", "checkpoint.keep=1")
    left = {str(file.relative_to(lab.folder / "run")) for file in (lab.folder / "run").rglob("*") if file.is_file()}
    assert {name for name in left if not name.startswith(("step12/", "events/"))} == {
        *theirs,
        "config.yaml",
        "metrics.jsonl",
        "segments.jsonl",
    }


def test_the_clock_saves_too(lab):
    run = lab.train("run", "checkpoint={every: null, keep: null, every_minutes: 1e-9}", ranks=2)
    assert len(run.steps) > 1
    assert lab.train("slow", "checkpoint={every: null, keep: null, every_minutes: 60}").steps == [12]


def test_what_was_permanent_stays_when_permanent_every_changes(lab):
    for stop, every in [(4, 2), (7, 5), (9, "null"), (12, "null")]:
        run = lab.train("run", f"checkpoint={{every: 1, keep: 1, permanent_every: {every}}}", f"train.stop_at={stop}")
    assert run.steps == [2, 4, 5, 12]


def test_failed_saves_leave_no_folder(lab, monkeypatch, quick_retries):
    full_disk(monkeypatch, lambda path: "/optim-" in path and "step2/" not in path)
    with pytest.raises(UserError, match="No space left"):
        lab.train("run", "checkpoint.every=2")
    assert lab.run("run").steps == [2]


def test_a_newer_run_folder_is_refused(lab, cli):
    run, file = lab.train("run", "train.stop_at=1"), lab.folder / "run/config.yaml"
    file.write_text(re.sub(r"format version \d+", "format version 99", file.read_text()))
    for command in (["train", *lab.arguments("run")], ["report", run, "--out", lab.folder / "report.html"]):
        assert "run folder format version 99, newer" in cli(*command, code=2).err

import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from olmo_train import Trainer, UserError
from olmo_train.checkpoint.lease import Lease, take_lease
from olmo_train.metrics.history import History
from olmo_train.storage import LocalLocation, locate
from tests.support.lab import assert_identical, contents
from tests.support.meddling import after_step, nan_in
from tests.support.ranks import LOADED_TORCHRUN, ROOT, kill_tree, torchrun

LOST = "lost the lease"


@pytest.fixture(params=["local", "s3"])
def folder(request, lab):
    return f"{request.getfixturevalue('s3').url}/run" if request.param == "s3" else f"{lab.folder}/run"


def test_of_jobs_that_start_together_one_holds_the_lease(folder):
    with ThreadPoolExecutor(4) as pool:
        leases = list(pool.map(take_lease, [locate(folder)] * 4))
    assert sum(lease.is_held() for lease in leases) == 1


def test_an_old_holder_is_not_mistaken_for_a_later_one_of_its_number(folder):
    old = take_lease(locate(folder))
    take_lease(old.run).release()
    new = take_lease(old.run)
    old.release()
    assert new.number == old.number and new.is_held() and not old.is_held()


def take_over(trainer):
    if trainer.world.rank == 0:
        take_lease(locate(trainer.config.save_folder))
    trainer.world.hosts.gather(None)


def test_every_rank_stops_with_the_cause_and_writes_no_tensor(lab, folder):
    run = lab.train(folder, "train.stop_at=4", ranks=2)
    # No save is due for a long time, so it is the watch on the lease that ends the run.
    endless = ("checkpoint.every=null", "train={duration: 1e6, compile: false}", "optim.schedule.length=12")
    options = endless if "://" not in folder else ()
    with pytest.raises(UserError, match=rf"a newer job \(process \d+ on .* {LOST}"):
        lab.train(folder, *options, ranks=2, meddle=partial(after_step, 5, take_over))
    assert run.steps == [4] and run.column("step") == [1, 2, 3, 4]


def test_torchrun_does_not_bring_an_evicted_job_back(lab):
    arguments = lab.arguments("run", "checkpoint.every=null", "train={duration: 1e6, compile: false}")
    options = torchrun(1, "--max-restarts=1", "--start-method=fork", "--run-path", ROOT / "scripts/train.py")[3:]
    job = subprocess.Popen(
        [sys.executable, "-c", LOADED_TORCHRUN, *options, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    try:
        assert job.stdout.readline().startswith(b"step 1/")
        lease = take_lease(lab.run("run").folder)
        assert b"does not take it back" in job.communicate(timeout=120)[1]
    finally:
        kill_tree(job)
    assert job.returncode and lease.is_held()


@pytest.mark.ci_only
def test_a_job_that_loses_the_lease_at_any_moment_changes_nothing_more(lab, monkeypatch):
    """The run saves, prunes and rolls back. It loses the lease before each of its checks in turn."""
    options = ("checkpoint={every: 1, keep: 1}", "guard.max_bad_steps=1", "train.duration=2", "model.n_layers=1")
    check, lock = Lease.check, threading.RLock()
    monkeypatch.setattr("olmo_train.metrics.history._LOCAL_SECONDS", 60)
    for moment in itertools.count():
        checks, left = itertools.count(), []

        def lose_it(lease, checks=checks, moment=moment, left=left):
            with lock:
                if next(checks) == moment:
                    take_lease(lease.run)
                    left.append(contents(lease.run))
            check(lease)

        monkeypatch.setattr(Lease, "check", lose_it)
        try:
            lab.train(f"run{moment}", *options, meddle=nan_in(2))
        except UserError as error:
            assert LOST in str(error)
        else:
            assert lab.run(f"run{moment}").steps == [2]  # It had done all its work.
        if not left:
            break
        assert contents(lab.run(f"run{moment}").folder) == left[0]
    assert moment >= 15


@pytest.mark.parametrize("store", ["local", "s3", "s3 in parts", "gcs"])
def test_a_frozen_jobs_late_write_cannot_replace_the_next_jobs_file(lab, store, request, monkeypatch, cli):
    """The older job has checked the lease, and not yet begun to write step 8, when the newer one runs to its end."""
    folder = f"{lab.folder if store == 'local' else request.getfixturevalue(store.split()[0]).url}/run"
    if store == "s3 in parts":  # Only an upload's last part may be small, so it gets one part.
        monkeypatch.setattr("olmo_train.storage.s3.PART_BYTES", 20_000)
        monkeypatch.setattr("olmo_train.storage.s3._MAX_PARTS", 1)
    older = Trainer(lab.config("optim.lr=0.5", name=folder))
    frozen = threading.Event()
    woken = threading.Event()
    kind = type(locate(folder))
    write_new = kind.write_new

    def write_late(self, data):
        if "step8/model" in self.url and not frozen.is_set():
            frozen.set()
            assert woken.wait(120)
        return write_new(self, data)

    monkeypatch.setattr(kind, "write_new", write_late)
    left = []

    def run_the_newer_job(_):
        assert frozen.wait(120)
        left.append(contents(lab.train(folder).folder))
        woken.set()

    with pytest.raises(UserError, match=LOST), after_step(9, run_the_newer_job, older):
        older.fit()
    run = lab.run(folder)
    assert contents(run.folder) == left[0] and run.column("step") == list(range(1, 13))
    assert cli("verify", folder, "--all").out.count("intact") == 3


def test_the_newer_job_goes_on_from_what_was_saved_until_it_took_the_lease(lab, monkeypatch):
    run, newer = lab.train("run", "train.stop_at=2"), Trainer(lab.config())
    lab.train("run", "train.stop_at=5")

    def save_once_more_first(run):
        monkeypatch.undo()
        lab.train("run", "train.stop_at=7")
        return take_lease(run)

    monkeypatch.setattr("olmo_train.checkpoint.lease.take_lease", save_once_more_first)
    newer.fit()
    assert_identical(run, lab.train("whole"))
    assert run.column("run/restarts") == [0] * 2 + [1] * 3 + [2] * 2 + [3] * 5


def test_a_checkpoint_that_is_pruned_while_it_loads_is_no_damage(lab, monkeypatch, capfd):
    lab.train("run", "train.stop_at=2")
    read = LocalLocation.read

    def prune_first(self, *arguments):
        if "optim" in self.name:
            monkeypatch.undo()
            lab.train("run", "train.stop_at=4", "checkpoint.keep=1")
        return read(self, *arguments)

    monkeypatch.setattr(LocalLocation, "read", prune_first)
    assert Trainer(lab.config()).progress.step == 4 and "damaged" not in capfd.readouterr().err


def test_a_job_that_does_not_train_evicts_nobody_and_leaves_no_trace(lab, cli):
    built_too_early = Trainer(lab.config("seed=1"))
    run = lab.train("run", "train.stop_at=4")
    lease = take_lease(run.folder)
    (lab.folder / "run/STOP").touch()
    before = contents(run.folder)
    Trainer(lab.config())
    cli("check", *lab.arguments("run"))
    assert "STOP exists" in cli("train", *lab.arguments("run")).err
    assert "nothing to do" in cli("train", *lab.arguments("run", "train.stop_at=4")).err
    cli("train", *lab.arguments("run", "train.stop_at=4", "optim.lr=1"), code=2)
    with pytest.raises(UserError, match="seed was 6198"):
        built_too_early.fit()
    assert contents(run.folder) == before and lease.is_held()


def test_the_history_is_mended_after_an_evicted_jobs_last_write(folder):
    history = History(take_lease(locate(folder)), 0)
    for step in range(1, 5):
        history.append({"step": step})
        history.persist()
        if step == 3:
            (locate(folder) / "metrics.jsonl").write(b'{"step": 1, "late": 1}\n{"step": 9}\n')
    history.close()
    assert list(history.rows()) == [{"step": step} for step in range(1, 5)]

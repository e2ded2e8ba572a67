"""Draws sequences of what users and machines do to a run, and checks the folder against a model of it after each.

Set OPERATION_SEEDS to draw more sequences.
"""

import math
import os
import random
import signal
import threading
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import pairwise

import pytest
import safetensors.torch
import torch

from olmo_train import Trainer, UserError
from olmo_train.base.pieces import local
from olmo_train.checkpoint.manifest import read_manifest, saved_steps, step_folder
from olmo_train.checkpoint.reader import Checkpoint
from olmo_train.metrics.history import History
from olmo_train.storage import LocalLocation, StorageError
from olmo_train.tools.inspection import samples_of_step
from olmo_train.train.start.changes import read_changes
from tests.support.lab import contents, write_tokens
from tests.support.meddling import after_step

DECAY, EVERY, EVAL_EVERY = 3, 4, 3
FIXED = (
    f"optim.schedule={{name: wsd, decay: {DECAY}}}",
    f"checkpoint.every={EVERY}",
    f"eval.every={EVAL_EVERY}",
    "train.global_batch_size=2",
    "guard={max_bad_steps: 1, max_rollbacks: 99}",
    "data.paths=[]",
    "extra.key=${oc.env:A_SECRET}",
)
SECRET = "hunter2-hunter2"
RECORDED_KEYS = ("model.dropout", "train.duration", "optim.lr", "optim.schedule.length", "data.sources")
OPERATIONS = [
    *("train", "finish", "extend", "change_a_key", "change_the_mix", "change_retention"),
    *("branch", "anneal", "forget_load_path", "export"),
    *("kill", "roll_back", "raise_an_error", "cut_off_an_evaluation"),
    *("fail_a_write", "fail_the_last_save_for_a_while", "fail_the_metrics"),
    *("start_a_second_job", "start_another_run", "train_into_a_step"),
]


@dataclass
class Expected:
    """A run's config, and what its folder must hold."""

    name: str
    keys: dict
    origin: int = 0
    step: int = 0
    promised: set = field(default_factory=set)
    finished_at: int = 0
    saved_keys: dict | None = None  # the config of its newest checkpoint
    changes: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)  # by step, a sum of what it left when it was last trained
    samples: dict = field(default_factory=dict)  # by step, the file, offset and length of each sample that it then had
    inherited: list = field(default_factory=list)  # the samples that led to the weights that the run began with
    keys_at: dict = field(default_factory=dict)  # by step, the config that trained it
    logged: int | None = None  # the last step that must be in metrics.jsonl, if that is not `step`

    def samples_up_to(self, step):
        return self.inherited + [sample for own in range(self.origin + 1, step + 1) for sample in self.samples[own]]


def sum_of_weights(trainer):
    return sum(float(local(parameter).detach().double().sum()) for parameter in trainer.model.parameters())


class Machine:
    def __init__(self, lab, cli, chance):
        self.lab = lab
        self.cli = cli
        self.chance = chance
        write_tokens(lab.folder / "held.npy", 64, seed=7)
        for seed, name in enumerate("abc"):
            write_tokens(lab.folder / f"{name}.npy", 50_000, seed)
        keys = {"train.duration": 9, "optim.lr": 0.01, "model.dropout": 0.0, "model.n_layers": 1}
        keys |= {"checkpoint.keep": 2, "checkpoint.permanent_every": 3, "eval.sets.held.paths": lab.folder / "held.npy"}
        self.runs = [Expected("run", keys)]
        self.change_the_mix()
        self.trained = []  # the steps of the last job, in the order in which it queued them

    @property
    def run(self):
        return self.runs[-1]

    @property
    def folder(self):
        return self.lab.run(self.run.name).folder

    def overrides(self, stop):
        return [*FIXED, *(f"{key}={value}" for key, value in self.run.keys.items()), f"train.stop_at={stop}"]

    def job(self, stop):
        """Returns a trainer which checks that each step begins with the weights that the one before it left."""
        trainer = Trainer(self.lab.config(*self.overrides(stop), name=self.run.name))
        train_step = trainer.train_step
        weights = self.run.weights
        samples = self.run.samples
        self.trained = []

        def checked_step(requests):
            step = trainer.progress.step
            assert weights.setdefault(step, sum_of_weights(trainer)) == sum_of_weights(trainer)
            batch = trainer.stream.samples(trainer.progress.next_samples(2))
            outcome = train_step(requests)
            samples[step + 1] = [(str(s.file.location), s.offset, trainer.config.data.seq_len) for s in batch]
            weights[step + 1] = sum_of_weights(trainer)
            self.trained.append(step + 1)
            return outcome

        trainer.train_step = checked_step
        return trainer

    def next_stop(self, at_least=1):
        if self.run.step + at_least > self.run.keys["train.duration"]:
            self.extend()
        return min(self.run.step + self.chance.randint(at_least, 4), self.run.keys["train.duration"])

    def unsaved_changes(self):
        run = self.run
        saved = run.saved_keys or run.keys
        return [(run.step, key) for key in RECORDED_KEYS if saved.get(key) != run.keys.get(key)]

    def reached(self, step, failed=()):
        """Notes that a job with the current keys has saved `step`, and every step due before it but the `failed`."""
        run = self.run
        if step <= run.step:
            return

        every = run.keys["checkpoint.permanent_every"]
        duration = run.keys["train.duration"]
        new = set(range(run.step + 1, step + 1)) - set(failed)
        run.promised |= {s for s in new if s in (duration - DECAY, duration) or (every != "null" and s % every == 0)}
        run.finished_at = step if step == duration else run.finished_at
        run.changes += self.unsaved_changes()
        run.keys_at |= {each: dict(run.keys) for each in new}
        run.step = step
        run.saved_keys = dict(run.keys)
        run.logged = None

    def train(self):
        self.job(stop := self.next_stop()).fit()
        self.reached(stop)

    def finish(self):
        self.next_stop()
        self.job("null").fit()
        self.reached(self.run.keys["train.duration"])

    def roll_back(self):
        run = self.run
        stop = self.next_stop()
        bad = [self.chance.randint(run.step + 1, stop)]
        job = self.job(stop)
        accumulate = job._step.runner.run

        def spoil_once(*arguments, **options):
            losses = accumulate(*arguments, **options)
            if job.progress.step in bad:
                bad.clear()
                local(next(job.model.parameters()).grad).mul_(math.nan)
            return losses

        job._step.runner.run = spoil_once
        job.fit()
        restored = next(step - 1 for before, step in pairwise(self.trained) if step <= before)
        assert max(run.origin, run.finished_at) <= restored <= job.progress.rollbacks[-1].to_step

        if restored < run.step:
            run.changes = [(min(step, restored), key) for step, key in run.changes + self.unsaved_changes()]
            run.promised = {step for step in run.promised if step <= restored}
            run.step = restored
            run.saved_keys = dict(run.keys)
        self.reached(stop)

    def raise_an_error(self):
        """The loader fails, or something just before a step's update."""
        stop = self.next_stop(at_least=2)
        job = self.job(stop)
        last_whole = self.chance.randint(self.run.step + 1, stop - 1)

        def fail_next_step(_):
            if self.chance.random() < 0.5:
                job._step._before_update = lambda: 1 / 0
            else:
                job._batches = iter(lambda: 1 / 0, None)

        with pytest.raises(ZeroDivisionError), after_step(last_whole, fail_next_step, job):
            job.fit()
        self.reached(last_whole)

    def cut_off_an_evaluation(self):
        stop = self.next_stop()
        step = min(stop, self.run.step + EVAL_EVERY - self.run.step % EVAL_EVERY)
        job = self.job(stop)
        by_signal = self.chance.random() < 0.5
        score = job._scorer.token_losses

        def interrupt(batch):
            if job.progress.step == step:
                os.kill(os.getpid(), signal.SIGTERM) if by_signal else 1 / 0
            return score(batch)

        job._scorer.token_losses = interrupt
        with nullcontext() if by_signal else pytest.raises(ZeroDivisionError):
            job.fit()
        self.reached(step)
        self.run.logged = step - 1

    def kill(self):
        """From one write or delete on, none happens, which is all that SIGKILL leaves."""
        job, left = self.job(self.next_stop()), iter(range(self.chance.randint(2, 30)))
        committed = [self.run.step]

        def change(original, location, *arguments):
            if next(left, None) is None:
                raise SystemExit
            result = original(location, *arguments)
            committed.extend([int(location.parent.name[4:])] if location.name == "manifest.json" else [])
            return result

        with patched(change, "write", "write_new", "delete"), suppress(SystemExit):
            job.fit()
        self.reached(max(committed))
        if self.run.saved_keys and read_manifest(step_folder(self.folder, self.run.step)).unlogged:
            self.run.logged = min(self.run.step - 1, self.run.logged or math.inf)

    def fail_a_write(self):
        stop = self.next_stop()
        step, name = self.chance.randint(self.run.step + 1, stop), self.chance.choice(["model", "optim", "manifest"])

        def write(original, location, data):
            if f"/step{step}/{name}" in location.url:
                raise StorageError("the disk is full")
            return original(location, data)

        with patched(write, "write_new"), pytest.raises(UserError, match="is full") if step == stop else nullcontext():
            self.job(stop).fit()
        assert not (self.folder / f"step{step}").children()
        self.reached(stop if step < stop else max([self.run.step, *saved_steps(self.folder)]), failed=[step])

    def fail_the_last_save_for_a_while(self):
        stop = self.next_stop()
        failures = iter(range(5))

        def write(original, location, data):
            if f"/step{stop}/" in location.url and next(failures, None) is not None:
                raise StorageError("the disk is full")
            return original(location, data)

        with patched(write, "write_new"):
            self.job(stop).fit()
        self.reached(stop)

    def fail_the_metrics(self):
        def refuse(*_):
            raise StorageError("the quota is used up")

        logged = self.run.step if self.run.logged is None else self.run.logged
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(History, "_write", refuse)
            self.train()
        self.run.logged = logged

    def start_another_run(self):
        """It meets a running job, which may not have saved yet."""
        stop = self.next_stop()
        job = self.job(stop)

        def start(_):
            job._checkpoints.writer.wait()
            config = self.lab.config(*self.overrides(stop), "seed=1", name=self.run.name)
            with pytest.raises(UserError, match="seed was"):
                Trainer(config).fit()

        with after_step(self.run.step + 1, start, job):
            job.fit()
        self.reached(stop)

    def train_into_a_step(self):
        if self.run.saved_keys:
            before = contents(self.folder)
            self.cli("train", *self.lab.arguments(f"{self.run.name}/step{self.run.step}"), code=2)
            assert contents(self.folder) == before

    def start_a_second_job(self):
        stop, left = self.next_stop(at_least=2), []
        older, newer = self.job(stop), self.job(stop)

        def run_the_newer_job(_):
            for thread in (thread for thread in threading.enumerate() if thread.name == "save"):
                thread.join()  # The two jobs share this process, and must not run torch at the same time.
            newer.fit()
            left.append(contents(self.folder))

        meddle = after_step(self.chance.randint(self.run.step + 1, stop), run_the_newer_job, older)
        with pytest.raises(UserError, match="lost the lease"), meddle:
            older.fit()
        assert contents(self.folder) == left[0]
        self.reached(stop)

    def change_a_key(self):
        key = self.chance.choice(["optim.lr", "model.dropout"])
        self.run.keys[key] = self.chance.randint(1, 99) / 10_000
        if self.run.saved_keys:  # With no step left to train, a change is refused.
            arguments = self.lab.arguments(self.run.name, *self.overrides(self.run.step))
            error = self.cli("train", *arguments, code=2 if self.unsaved_changes() else 0).err
            assert all(f"{key} was" in error for _, key in self.unsaved_changes() if key != "data.sources")

    def change_the_mix(self):
        """Sources get new weights, and come, go or are renamed."""
        files = self.chance.sample("abc", self.chance.randint(1, 3))
        self.run.keys["data.sources"] = {
            file + self.chance.choice(["", "", "2"]): {
                "paths": f"{self.lab.folder}/{file}.npy",
                "weight": round(self.chance.uniform(1, 4), 4),
            }
            for file in files
        }

    def extend(self):
        keys = self.run.keys
        is_decaying = self.run.step > keys["train.duration"] - DECAY
        keys["train.duration"] += self.chance.randint(2, 6)
        if is_decaying and self.folder.children() and "optim.schedule.length" not in keys:
            before = contents(self.folder)
            error = self.cli("train", *self.lab.arguments(self.run.name, *self.overrides("null")), code=2).err
            assert "optim.schedule.length" in error and contents(self.folder) == before
        keys["optim.schedule.length"] = keys["train.duration"]

    def forget_load_path(self):
        self.run.keys.pop("load_path", None)

    def change_retention(self):
        self.run.keys["checkpoint.keep"] = self.chance.choice([1, 1, 3, "null"])
        self.run.keys["checkpoint.permanent_every"] = self.chance.choice([3, 5, "null"])

    def branch(self):
        if self.run.promised:
            base = self.run
            step = self.chance.choice(sorted(base.promised))
            self.begin_from(step, origin=step, keys={"load_progress": True})
            self.run.saved_keys = base.keys_at[step]
            self.extend()
            self.leave_the_base()

    def anneal(self):
        if self.run.promised:
            keys = {"load_progress": False, "train.duration": 9, "data.seq_len": self.chance.choice([16, 32, 32, 64])}
            self.begin_from(self.chance.choice(sorted(self.run.promised)), origin=0, keys=keys)
            self.run.keys.pop("optim.schedule.length", None)
            self.leave_the_base()

    def begin_from(self, step, origin, keys):
        base = self.run
        keys = base.keys | keys | {"load_path": step_folder(self.folder, step)}
        self.runs.append(Expected(f"run{len(self.runs)}", keys, origin=origin, step=origin))
        self.run.weights[origin] = base.weights[step]
        self.run.inherited = base.samples_up_to(step)

    def leave_the_base(self):
        self.train()
        if self.chance.random() < 0.5:
            self.forget_load_path()
            self.roll_back()

    def export(self):
        if self.run.saved_keys:
            self.cli("export", self.folder, out := self.lab.folder / f"export{self.chance.random()}")
            exported = safetensors.torch.load_file(out / "model.safetensors")["model.norm.weight"]
            newest = self.lab.run(self.run.name).tensors(self.run.step)["norm.weight"]
            assert torch.equal(exported, newest.to(exported.dtype))

    def check(self):
        for run in (run for run in self.runs if run.saved_keys):
            stored = self.lab.run(run.name)
            steps = saved_steps(stored.folder)
            assert steps[0] == run.step and run.promised <= set(steps)
            for folder in (step_folder(stored.folder, step) for step in steps):
                assert not Checkpoint(folder, read_manifest(folder)).damage()
            self.check_metrics(run, stored)
            self.check_changes(run, stored)
            self.check_samples(run)
            assert not any(SECRET.encode() in f.read_bytes() for f in stored.folder.path.rglob("*.*"))
        assert self.job("null").progress.step == self.run.step

    def check_changes(self, run, stored):
        changes = [change for change in read_changes(stored.folder) if change.step < run.step]
        recorded = {(change.step, "data.sources" if change.key[:4] == "data" else change.key) for change in changes}
        assert recorded == set(run.changes)

    def check_samples(self, run):
        """No token is trained on twice, and `inspect` shows what a step really had."""
        for (file, offset, length), (next_file, next_offset, _) in pairwise(sorted(run.samples_up_to(run.step))):
            assert file != next_file or offset + length <= next_offset

        if run is self.run:
            step = self.chance.randint(run.origin + 1, run.step)
            shown = samples_of_step(self.lab.config(*self.overrides("null"), name=run.name), step)
            assert [(sample["path"], sample["offset"], len(sample["tokens"])) for sample in shown] == run.samples[step]

    def check_metrics(self, run, stored):
        """The rows may go beyond the checkpoint, with work that was lost."""
        rows = stored.rows if (stored.folder / "metrics.jsonl").exists() else []
        last = max([run.step if run.logged is None else run.logged, *(row["step"] for row in rows)])
        assert [row["step"] for row in rows] == list(range(run.origin + 1, last + 1))
        assert all("eval/held/CrossEntropyLoss" in row for row in rows if row["step"] % EVAL_EVERY == 0)


@contextmanager
def patched(wrapper, *methods):
    with pytest.MonkeyPatch.context() as patch:
        for method in methods:
            original = getattr(LocalLocation, method)
            patch.setattr(LocalLocation, method, lambda *arguments, original=original: wrapper(original, *arguments))
        yield


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # a kill, in a thread
@pytest.mark.parametrize("seed", range(int(os.environ.get("OPERATION_SEEDS", 2))))
@pytest.mark.ci_only
def test_no_sequence_of_operations_loses_work_or_repeats_data(lab, cli, quick_retries, monkeypatch, seed):
    monkeypatch.setenv("A_SECRET", SECRET)
    chance = random.Random(seed)
    machine = Machine(lab, cli, chance)
    operations = OPERATIONS + chance.choices(OPERATIONS, k=6) + ["kill", "roll_back"] * 2
    chance.shuffle(operations)
    for done, operation in enumerate(operations, 1):
        try:
            getattr(machine, operation)()
            machine.check()
        except Exception as error:
            error.add_note(f"after: {', '.join(operations[:done])}")
            raise

"""Draws sequences of what users and machines do to a run, and checks the folder against a model of it after each."""

import random
import threading
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field

import pytest
import safetensors.torch
import torch

from olmo_train import Trainer, UserError
from olmo_train.checkpoint.manifest import read_manifest, saved_steps, step_folder
from olmo_train.checkpoint.reader import Checkpoint
from olmo_train.storage import LocalLocation, StorageError
from olmo_train.train.start.changes import read_changes
from tests.support.lab import contents
from tests.support.meddling import after_step

DECAY, EVERY = 3, 2
FIXED = (f"optim.schedule={{name: wsd, decay: {DECAY}}}", f"checkpoint.every={EVERY}", "train.global_batch_size=2")
OPERATIONS = "train kill change_a_key extend branch change_retention export start_a_second_job fail_a_write".split()  # noqa: SIM905


@dataclass
class Expected:
    """A run's config, and what its folder must hold."""

    name: str
    keys: dict
    origin: int = 0
    step: int = 0
    promised: set = field(default_factory=set)
    saved_keys: dict | None = None  # the config of its newest checkpoint
    changes: list = field(default_factory=list)


class Machine:
    def __init__(self, lab, cli, chance):
        self.lab, self.cli, self.chance = lab, cli, chance
        keys = {"train.duration": 9, "optim.lr": 0.01, "model.dropout": 0.0, "model.n_layers": 1}
        self.runs = [Expected("run", keys | {"checkpoint.keep": 2, "checkpoint.permanent_every": 3})]

    @property
    def run(self):
        return self.runs[-1]

    @property
    def folder(self):
        return self.lab.run(self.run.name).folder

    def overrides(self, stop):
        return [*FIXED, *(f"{key}={value}" for key, value in self.run.keys.items()), f"train.stop_at={stop}"]

    def job(self, stop):
        return Trainer(self.lab.config(*self.overrides(stop), name=self.run.name))

    def next_stop(self, at_least=1):
        if self.run.step + at_least > self.run.keys["train.duration"]:
            self.extend()
        return min(self.run.step + self.chance.randint(at_least, 4), self.run.keys["train.duration"])

    def unsaved_changes(self):
        run = self.run
        keys = ("model.dropout", "train.duration", "optim.lr")
        return [(run.step, key) for key in keys if run.saved_keys and run.saved_keys[key] != run.keys[key]]

    def reached(self, step, failed=()):
        """Notes that a job with the current keys has saved `step`, and every step due before it but the `failed`."""
        run = self.run
        if step > run.step:
            every, decay_step = run.keys["checkpoint.permanent_every"], run.keys["train.duration"] - DECAY
            due = {s for s in range(run.step + 1, step + 1) if s == decay_step or (every != "null" and s % every == 0)}
            run.promised |= due - set(failed)
            run.changes += self.unsaved_changes()
            run.step, run.saved_keys = step, dict(run.keys)

    def train(self):
        self.job(stop := self.next_stop()).fit()
        self.reached(stop)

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
            assert all(f"{key} was" in error for _, key in self.unsaved_changes())

    def extend(self):
        self.run.keys["train.duration"] += self.chance.randint(2, 6)

    def change_retention(self):
        self.run.keys["checkpoint.keep"] = self.chance.choice([1, 1, 3, "null"])
        self.run.keys["checkpoint.permanent_every"] = self.chance.choice([3, 5, "null"])

    def branch(self):
        if self.run.promised:
            step = self.chance.choice(sorted(self.run.promised))
            keys = self.run.keys | {"load_path": step_folder(self.folder, step)}
            self.runs.append(Expected(f"branch{len(self.runs)}", keys, origin=step, step=step))
            self.extend()
            self.train()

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
            logged = stored.column("step")  # It may go beyond the checkpoint, with work that was lost.
            assert logged == list(range(run.origin + 1, max(run.step, logged[-1]) + 1))
            recorded = [(change.step, change.key) for change in read_changes(stored.folder) if change.step < run.step]
            assert recorded == run.changes
        assert self.job("null").progress.step == self.run.step


@contextmanager
def patched(wrapper, *methods):
    with pytest.MonkeyPatch.context() as patch:
        for method in methods:
            original = getattr(LocalLocation, method)
            patch.setattr(LocalLocation, method, lambda *arguments, original=original: wrapper(original, *arguments))
        yield


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # a kill, in a thread
@pytest.mark.parametrize("seed", range(3))
def test_no_sequence_of_operations_loses_a_promised_checkpoint_or_a_logged_step(lab, cli, quick_retries, seed):
    chance = random.Random(seed)
    machine, operations = Machine(lab, cli, chance), OPERATIONS * 2 + ["train", "kill"] * 3
    chance.shuffle(operations)
    for done, operation in enumerate(operations, 1):
        try:
            getattr(machine, operation)()
            machine.check()
        except Exception as error:
            error.add_note(f"after: {', '.join(operations[:done])}")
            raise

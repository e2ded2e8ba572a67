"""Neither an error nor a signal loses finished steps, and the next job logs what they cut off."""

import json
import math
import os
import signal
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from olmo_train import Callback, Trainer, UserError, register
from olmo_train.checkpoint.manifest import read_manifest, saved_steps
from olmo_train.job.signals import REQUEUE_VARIABLE
from olmo_train.train import peers
from tests.support.lab import assert_same_state, write_tokens
from tests.support.layouts import EACH_KIND
from tests.support.meddling import nan_in
from tests.support.ranks import Ranks, kill_tree, on_ranks

_TIMINGS = ("time/", "throughput/", "system/", "run/")


@register("callback", "tally")
class Tally(Callback):
    """Has a state that every call changes. It fails, after that change, in the call that `fails` names."""

    fails = None

    def count(self, trainer, method):
        self.state[method] = self.state.get(method, 0) + 1
        if self.fails == (method, trainer.progress.step):
            raise ZeroDivisionError("the fault")

    def before_update(self, trainer):
        self.count(trainer, "before_update")

    def on_log(self, trainer, row):
        self.count(trainer, "on_log")
        row.update(self.state)


@register("mlp", "counts_its_calls")
class CountsItsCalls(torch.nn.Linear):
    def __init__(self, config, layer):
        super().__init__(config.d_model, config.d_model)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def options(lab):
    write_tokens(lab.folder / "held.npy", 30 * 32, seed=7)
    held_out = f"eval.sets.held={{paths: {lab.folder}/held.npy, max_samples: 8}}"
    sizes = ("train={duration: 8, micro_batch_size: 2, global_batch_size: 4}", "model.n_layers=1")
    return held_out, *sizes, "eval.every=2", "callbacks=[{name: tally}]"


def assert_same_run(run, whole):
    learnt = [[{k: v for k, v in row.items() if not k.startswith(_TIMINGS)} for row in r.rows] for r in (run, whole)]
    assert learnt[0] == learnt[1]
    assert_same_state(run, whole)
    ours, theirs = (read_manifest(each.folder / "step8") for each in (run, whole))
    assert ours.callbacks == theirs.callbacks and ours.guard == theirs.guard and not ours.unlogged


def fail():
    raise ZeroDivisionError("the fault")


def in_evaluation(step, action, trainer):
    """Calls `action` when this step's evaluation has scored a batch. Returns the list of its batches."""
    score = trainer._scorer.token_losses
    batches = []

    def scoring(batch):
        if trainer.progress.step != step:
            return score(batch)
        if len(batches) == 1:
            action()
        batches.append(score(batch))
        return batches[-1]

    trainer._scorer.token_losses = scoring
    return batches


def break_at(place, step, trainer):
    if place == "evaluator":
        in_evaluation(step, fail, trainer)
    elif place == "loader":
        samples = trainer.stream.samples
        trainer.stream.samples = lambda indices: fail() if indices[0] // 4 == step - 1 else samples(indices)
    elif place == "forward":
        trainer.model.norm.register_forward_hook(lambda *_: fail() if trainer.progress.step == step else None)
    else:
        trainer.callbacks["tally"].fails = (place, step)


def fit_with_a_fault(config, place, step):
    """The last rank fails, or in a forward pass all do. Returns the error that this rank gets."""
    trainer = Trainer(config)
    if trainer.world.rank == trainer.world.size - 1 or place == "forward":
        break_at(place, step, trainer)
    with pytest.raises((ZeroDivisionError, peers.PeerError)) as error:
        trainer.fit()
    return str(error.value)


FAULTS = [("evaluator", 6, 6), ("evaluator", 8, 8), ("on_log", 4, 4), ("on_log", 7, 7)]
FAULTS += [("before_update", 7, 6), ("loader", 4, 3), ("forward", 7, 6)]


@pytest.mark.ci_only
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_error_on_one_rank_saves_the_last_whole_step_and_the_resume_equals_an_undisturbed_run(lab, ranks):
    whole = lab.train("whole", *options(lab), ranks=ranks, meddle=untouched)
    for number, (place, step, saved) in enumerate(FAULTS):
        errors = on_ranks(ranks, fit_with_a_fault, lab.config(*options(lab), name=f"run{number}"), place, step)
        assert all("the fault" in error for error in errors)
        assert saved_steps(lab.run(f"run{number}").folder)[0] == saved, place
        assert_same_run(lab.train(f"run{number}", *options(lab), ranks=ranks), whole)


@pytest.mark.ci_only
@pytest.mark.parametrize(("ranks", "layout"), EACH_KIND)
def test_every_kind_of_parallelism_saves_after_an_error(lab, ranks, layout):
    settings = (*options(lab), *layout, "model.n_layers=2", "optim.groups=[{match: '*.0.mlp.*', frozen: true}]")
    for place, step in [("before_update", 3), ("loader", 6), ("evaluator", 6)]:
        on_ranks(ranks, fit_with_a_fault, lab.config(*settings), place, step)
    assert saved_steps(lab.run("run").folder) == [6, 5, 4]
    assert_same_run(*(lab.train(name, *settings, ranks=ranks) for name in ("run", "whole")))


@contextmanager
def untouched(trainer):
    """Naming it makes the ranks import this file, and with it the callback."""
    yield


def test_an_error_inside_a_pass_saves_the_weights_and_not_their_rounded_copies(lab):
    settings = (*options(lab), "train.precision=bf16", "callbacks=[]", "eval.every=null", "log.every=3")
    trainer = Trainer(lab.config(*settings))
    break_at("forward", 7, trainer)
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    assert lab.run("run").steps == [4, 6] and lab.run("run").column("step") == [1, 3, 6]
    with pytest.raises(UserError, match="build a new Trainer"):
        trainer.fit()
    assert_same_run(lab.train("run", *settings), lab.train("whole", *settings))


def test_an_error_takes_back_what_its_step_did_to_a_plugins_buffer(lab):
    settings = (*options(lab), "model.mlp=counts_its_calls")
    fit_with_a_fault(lab.config(*settings), "before_update", 3)
    assert_same_run(lab.train("run", *settings), lab.train("whole", *settings))


def test_the_same_trainer_goes_on_after_a_callbacks_error(lab):
    trainer = Trainer(lab.config(*options(lab)))
    break_at("before_update", 3, trainer)
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    trainer.callbacks["tally"].fails = None
    trainer.fit()
    assert_same_run(lab.run("run"), lab.train("whole", *options(lab)))


def test_an_error_between_a_streak_of_bad_steps_and_its_rollback_saves_nothing_of_it(lab):
    settings = ("callbacks=[{name: tally}]",)
    trainer = Trainer(lab.config(*settings))
    break_at("on_log", 7, trainer)
    with pytest.raises(ZeroDivisionError), nan_in(5, 6, 7)(trainer):
        trainer.fit()
    assert lab.run("run").steps == [4]


def test_a_bad_id_in_a_held_out_file_does_not_lose_the_run(lab, cli):
    tokens = np.arange(9600, dtype="uint16") % 200
    np.where(np.arange(9600) == 1500, 999, tokens).astype("uint16").tofile(file := lab.folder / "held.npy")
    arguments = lab.arguments("run", f"eval.sets.held.paths={file}", "checkpoint.every=1000")
    assert "999" in cli("train", *arguments, code=2).err
    assert saved_steps(lab.run("run").folder) == [12]

    tokens.tofile(file)
    assert "Saved" not in cli("train", *arguments).err
    assert lab.run("run").column("step") == list(range(1, 13))
    assert "eval/held/CrossEntropyLoss" in lab.run("run").rows[-1]
    assert "nothing to do" in cli("train", *arguments).err


def fit_with_a_signal(config, step):
    trainer = Trainer(config)
    is_last = trainer.world.rank == trainer.world.size - 1
    batches = in_evaluation(step, lambda: is_last and os.kill(os.getpid(), signal.SIGTERM), trainer)
    trainer.fit()
    return len(batches)


@pytest.mark.parametrize(("ranks", "step"), [(1, 6), (1, 8), (2, 6)])
def test_a_signal_does_not_wait_for_an_evaluation(lab, monkeypatch, ranks, step):
    monkeypatch.setenv(REQUEUE_VARIABLE, str(lab.folder / "requeue"))
    assert on_ranks(ranks, fit_with_a_signal, lab.config(*options(lab)), step) == [1] * ranks
    run = lab.run("run")
    assert run.steps[-1] == step and run.column("step")[-1] == step - 1
    assert (lab.folder / "requeue").exists()
    assert_same_run(lab.train("run", *options(lab), ranks=ranks), lab.train("whole", *options(lab), ranks=ranks))


def test_a_run_whose_evaluations_outlast_its_time_limit_still_ends(lab, monkeypatch):
    clock = SimpleNamespace(time=time.time, monotonic=time.monotonic)
    monkeypatch.setattr("olmo_train.train.agenda.time", clock)
    last_rows = []
    for step in (2, 2, 6, 6):
        clock.time = time.time
        trainer = Trainer(lab.config(*options(lab), "train.time_limit_minutes=60"))
        in_evaluation(step, lambda: setattr(clock, "time", lambda: math.inf), trainer)
        last_rows.append(trainer.fit()["step"])

    clock.time = time.time
    assert last_rows == [1, 3, 5, 7]
    assert_same_run(lab.train("run", *options(lab)), lab.train("whole", *options(lab)))


def test_the_checkpoint_is_there_before_its_evaluation_ends_and_a_kill_then_loses_no_row(lab):
    trainer = Trainer(lab.config(*options(lab)))

    def kill_once_saved():
        trainer._checkpoints.writer.wait()
        raise SystemExit

    in_evaluation(4, kill_once_saved, trainer)
    with suppress(SystemExit):
        trainer.fit()
    assert saved_steps(lab.run("run").folder) == [4]
    assert_same_run(lab.train("run", *options(lab)), lab.train("whole", *options(lab)))


@pytest.mark.parametrize("note", ["missing", "damaged"])
def test_without_its_note_a_step_is_logged_again_and_only_once(lab, note):
    run = lab.train("run", *options(lab), "train.stop_at=4")
    file = lab.folder / "run/step4/logged.json"
    if note == "missing":
        file.unlink()
    else:
        file.write_text(json.dumps(json.loads(file.read_text()) | {"callbacks": {"tally": {"on_log": 99}}}))
    assert_same_run(lab.train("run", *options(lab)), lab.train("whole", *options(lab)))
    assert not read_manifest(run.folder / "step4").unlogged


def test_a_branch_and_a_rollback_get_the_callbacks_state_from_after_the_evaluation(lab):
    whole = lab.train("whole", *options(lab))
    assert lab.train("branch", *options(lab), f"load_path={whole}/step4").column("on_log") == [5, 6, 7, 8]
    rolled_back = lab.train(
        "bad", "callbacks=[{name: tally}]", *options(lab)[:1], "eval.every=4", meddle=nan_in(5, 6, 7)
    )
    assert rolled_back.column("on_log") == list(range(1, 13))


def fail_before_a_collective(config):
    """Returns whether this rank got out of `fit()` with its own error. The other one waits in the collective."""
    peers.PATIENCE_SECONDS = 0.5
    trainer = Trainer(config)
    trainer.callbacks["tally"].on_log = lambda *_: fail() if trainer.world.rank == 0 else dist.all_reduce(torch.ones(1))
    with suppress(ZeroDivisionError):
        trainer.fit()
    return True


@pytest.mark.ci_only
def test_a_rank_that_fails_does_not_wait_for_one_that_is_stuck_in_a_collective(lab):
    ranks = Ranks(2)
    try:
        for connection in ranks.connections:
            connection.send((fail_before_a_collective, (lab.config(*options(lab)),), {}))
        assert ranks.connections[0].poll(120) and ranks.connections[0].recv() is True
    finally:
        kill_tree(ranks.launcher)
    assert not lab.run("run").steps

"""A run holds the weights that it began with and those that it ended with, and its folder holds no other's."""

import json
import shutil

import pytest

from olmo_train import Trainer, UserError
from olmo_train.checkpoint.manifest import _checksum
from olmo_train.storage import locate
from tests.support.lab import LOSS, assert_identical, assert_same_state, contents
from tests.support.meddling import after_step, nan_in

STAGE = ("load_progress=false", "load_data_position=false", "checkpoint.every=10", "train.duration=6")
CONSTANT = "optim.schedule={name: constant, warmup: 2}"


def returned_to(run):
    return [rollback["to_step"] for rollback in run.manifest()["progress"]["rollbacks"]]


@pytest.mark.parametrize("fate", ["left out", "trained on", "deleted"])
def test_a_rollback_to_the_origin_does_not_depend_on_what_load_path_means_now(lab, fate):
    base = lab.train("base", "train.stop_at=4")
    whole = lab.train("whole", f"load_path={base}", *STAGE, meddle=nan_in(3, 4, 5))
    lab.train("run", f"load_path={base}", *STAGE, "train.stop_at=2", "checkpoint.keep=1")
    if fate == "trained on":
        lab.train("base")
    if fate == "deleted":
        shutil.rmtree(lab.folder / "base")

    load_path = "null" if fate == "left out" else base
    run = lab.train("run", f"load_path={load_path}", *STAGE, meddle=nan_in(3, 4, 5))
    assert_identical(run, whole)
    assert returned_to(run) == [0] and run.steps == whole.steps == [6]


def test_a_load_path_that_is_deleted_under_a_running_job_is_not_missed(lab):
    base = lab.train("base", "train.stop_at=5", ranks=2)
    whole = lab.train("whole", f"load_path={base}", meddle=nan_in(6, 7, 8))
    trainer = Trainer(lab.config(f"load_path={base}"))
    with nan_in(6, 7, 8)(trainer), after_step(6, lambda _: shutil.rmtree(lab.folder / "base", True), trainer):
        trainer.fit()
    assert_identical(lab.run("run"), whole)
    assert returned_to(whole) == [5] and whole.steps == [8, 12]


def test_a_run_from_the_seed_does_not_roll_back_to_a_load_path_that_was_added_later(lab):
    base = lab.train("base", "train.stop_at=4")
    lab.train("run", "train.stop_at=1")
    run = lab.train("run", f"load_path={base}", "load_progress=false", meddle=nan_in(2, 3, 4))
    assert_identical(run, lab.train("whole", meddle=nan_in(2, 3, 4)))


def as_release_0_2_left_it(lab, step):
    """That release saved no origin, and did not record whether there was one."""
    shutil.rmtree(lab.folder / "run/step0", ignore_errors=True)
    body = lab.run("run").manifest(step)
    for key in ("checksum", "from_seed", "finished_at", "unlogged"):
        del body[key]
    (lab.folder / f"run/step{step}/manifest.json").write_text(json.dumps(body | {"checksum": _checksum(body)}))


def test_a_run_without_its_origin_returns_to_its_oldest_checkpoint(lab):
    base = lab.train("base")
    first = lab.train("run", f"load_path={base}", *STAGE, "train.stop_at=2").column(LOSS)
    as_release_0_2_left_it(lab, 2)
    run = lab.train("run", *STAGE, meddle=nan_in(3, 4, 5))
    assert returned_to(run) == [2] and run.column(LOSS)[:2] == first
    assert_same_state(run, lab.train("skips", f"load_path={base}", *STAGE, "train.skip_steps=[3, 4, 5]"))


def test_a_changed_init_is_never_taken_for_the_origin(lab):
    lab.train("run", "train.stop_at=1")
    run = lab.train("run", "model.init.std=0.5", meddle=nan_in(2, 3, 4))
    assert_same_state(run, lab.train("skips", "train.skip_steps=[2, 3, 4]"))


def test_a_job_that_fails_before_it_has_trained_leaves_the_folder_free(lab):
    bases = [lab.train(f"base{seed}", f"seed={seed}", "train.stop_at=1") for seed in (1, 2)]
    trainer = Trainer(lab.config(f"load_path={bases[0]}", *STAGE))
    trainer.stream.samples = lambda indices: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    assert_identical(*(lab.train(name, f"load_path={bases[1]}", *STAGE) for name in ("run", "whole")))


@pytest.mark.parametrize("by_release_0_2", [False, True])
def test_an_extension_keeps_the_final_model_and_rolls_back_no_further(lab, by_release_0_2):
    options = (CONSTANT, "checkpoint.keep=1")
    run = lab.train("run", *options, "train.duration=6")
    if by_release_0_2:
        as_release_0_2_left_it(lab, 6)
    final = contents(run.folder / "step6")

    lab.train("run", *options, "train.stop_at=7", meddle=nan_in(7, 8, 9))
    lab.train("run", *options, meddle=nan_in(7, 8, 9))
    assert returned_to(run) == [6] and run.steps == [6, 12] and contents(run.folder / "step6") == final
    assert_same_state(run, lab.train("skips", *options, "train.skip_steps=[7, 8, 9]"))


def test_the_folder_of_an_average_a_step_or_an_export_is_refused_untouched(lab, cli):
    run = lab.train("run")
    cli("average", run, "--last=2", "--out", lab.folder / "average")
    cli("export", run, lab.folder / "export")
    (lab.folder / "link").symlink_to(lab.folder / "run/step8")
    before = contents(locate(lab.folder))
    for name in ("average", "export", "run/step8", "run/step16", "link"):
        for more in ([], [f"load_path={lab.folder}/average", "load_progress=false"]):
            assert "Use another" in cli("train", *lab.arguments(name, *more), code=2).err
    assert contents(locate(lab.folder)) == before


@pytest.mark.parametrize("override", ["seed=1", "model.d_ff=48", "optim.name=muon"])
def test_another_run_does_not_evict_a_job_that_has_not_saved(lab, override):
    def start_another(_):
        with pytest.raises(UserError, match=f"has not saved yet: {override.partition('=')[0]} was"):
            lab.train("run", override)

    trainer = Trainer(lab.config())
    with after_step(1, start_another, trainer):
        trainer.fit()
    assert_identical(lab.run("run"), lab.train("whole"))


def test_the_metrics_of_a_run_that_ended_unsaved_are_only_that_runs_to_replace(lab):
    run = lab.train("run", "train.stop_at=2")
    shutil.rmtree(lab.folder / "run/step2")
    with pytest.raises(UserError, match="seed was 6198 and is now 1"):
        lab.train("run", "seed=1")
    assert run.column("step") == [1, 2]
    assert lab.train("run").column("step") == list(range(1, 13))

import math
import shutil
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

from olmo_train import UserError
from olmo_train.tools.inspection import samples_of_step
from tests.support.lab import LOSS, NORM, assert_identical
from tests.support.meddling import nan_in, poison


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_nan_on_one_rank_skips_the_update_on_all(lab, optimizer):
    options = ("checkpoint={every: 1, keep: null}", "train.stop_at=6", f"optim.name={optimizer}")
    run = lab.train("run", *options, ranks=2, meddle=nan_in(4))
    for kind in ("model", "optim"):
        torch.testing.assert_close(run.tensors(4, kind), run.tensors(3, kind), rtol=0, atol=0)
        assert all(tensor.isfinite().all() for tensor in run.tensors(6, kind).values())
    assert run.column("optim/skipped_steps") == [0, 0, 0, 1, 1, 1] and run.column(NORM)[3] is None
    assert run.manifest()["optimizer_updates"] == 5


def test_a_spike_is_skipped_and_its_window_survives_a_resume(lab):
    options, spike = ("guard={spike_factor: 5, spike_window: 4}",), partial(poison, [7], 1e3)
    whole = lab.train("whole", *options, meddle=spike)
    lab.train("parts", *options, "train.stop_at=6", meddle=spike)
    assert_identical(lab.train("parts", *options, meddle=spike), whole)
    assert whole.column("optim/skipped_steps") == [0] * 6 + [1] * 6
    assert lab.train("unguarded", meddle=spike).rows[-1]["optim/skipped_steps"] == 0


@pytest.mark.parametrize(("bad", "back"), [((6, 7, 8), 4), ((7, 8, 9), 4), ((9, 10, 11), 8), ((2, 3, 4), 0)])
@pytest.mark.ci_only
def test_bad_steps_roll_back_the_same_however_the_run_is_saved_or_stopped(lab, bad, back):
    meddle = nan_in(*bad)
    whole = lab.train("whole", meddle=meddle)
    assert whole.manifest()["progress"]["rollbacks"] == [
        {"to_step": back, "first_bad_step": bad[0], "last_bad_step": bad[-1], "position": 12 * bad[-1]}
    ]
    assert whole.column("step") == list(range(1, 13)) and None not in whole.column(NORM)
    assert whole.column(LOSS)[:back] == lab.train("clean").column(LOSS)[:back]
    after, skipped_to = lab.config(name="whole"), lab.config(name="clean")
    assert samples_of_step(after, back + 1) == samples_of_step(skipped_to, bad[-1] + 1)

    assert_identical(lab.train("clock", "checkpoint={keep: 1, every_minutes: 1e-9}", meddle=meddle), whole)
    for stop in (bad[0] - 1, bad[1], bad[2], 12):
        parts = lab.train("parts", "checkpoint.keep=1", f"train.stop_at={stop}", meddle=meddle)
    assert_identical(parts, whole)
    assert parts.rows[-1]["optim/skipped_steps"] == whole.rows[-1]["optim/skipped_steps"] == 3


@pytest.mark.ci_only
def test_a_rollback_on_two_ranks_repeats_after_its_record_is_lost(lab):
    whole = lab.train("whole", ranks=2, meddle=nan_in(6, 7, 8))
    shutil.copytree(lab.folder / "whole", lab.folder / "killed", ignore=shutil.ignore_patterns("step8", "step12"))
    assert_identical(lab.train("killed", ranks=2, meddle=nan_in(6, 7, 8)), whole)


def test_a_run_that_stays_bad_stops_and_keeps_its_healthy_checkpoint(lab):
    with pytest.raises(UserError, match=r"diverged: steps 5 to 7 .* after 2 rollbacks"):
        lab.train("run", "guard.max_rollbacks=2", "checkpoint.keep=1", ranks=2, meddle=nan_in(*range(6, 99)))
    assert lab.run("run").steps == [4]


@contextmanager
def overflow_a_moment(trainer):
    trainer.optimizer.state["norm.weight"]["exp_avg_sq"][0] = math.inf if trainer.world.rank else 0
    yield


def test_non_finite_state_is_never_saved(lab):
    lab.train("run", "train.stop_at=4", ranks=2)
    with pytest.raises(UserError, match=r"non-finite .* norm\.weight\.exp_avg_sq"):
        lab.train("run", "checkpoint.keep=1", ranks=2, meddle=overflow_a_moment)
    assert lab.run("run").steps == [4]


RISING = ("guard={spike_factor: 5, spike_window: 4}", "train.duration=16")
rise_from_batch_7 = partial(poison, range(7, 99), 100)


def test_a_lasting_rise_at_a_data_stage_costs_only_the_steps_that_show_it(lab):
    sources = {name: {"paths": f"{lab.folder}/tokens/{name}.npy"} for name in "ab"}
    options = (*RISING, "data.paths=[]", f"data.sources={sources}", "data.stages=[{at: 2304, weights: {b: 1}}]")
    whole = lab.train("whole", *options, "guard.max_rollbacks=0", meddle=rise_from_batch_7)
    assert whole.column("optim/skipped_steps") == [0] * 6 + [1, 2] + [3] * 8
    for stop in (8, 9, 16):
        parts = lab.train("parts", *options, f"train.stop_at={stop}", meddle=rise_from_batch_7)
    assert_identical(parts, whole)


@pytest.mark.ci_only
def test_any_other_lasting_rise_costs_one_rollback(lab):
    whole = lab.train("whole", *RISING, ranks=2, meddle=rise_from_batch_7)
    assert (whole.rows[-1]["optim/skipped_steps"], whole.rows[-1]["optim/rollbacks"]) == (6, 1)
    for stop in (8, 9, 16):
        parts = lab.train("parts", *RISING, f"train.stop_at={stop}", ranks=2, meddle=rise_from_batch_7)
    assert_identical(parts, whole)


def test_a_burst_of_spikes_is_no_lasting_rise(lab):
    burst = partial(poison, (7, 8, 9), 100)
    assert_identical(lab.train("spikes", *RISING, meddle=burst), lab.train("nans", *RISING, meddle=nan_in(7, 8, 9)))
    with pytest.raises(UserError, match="diverged"):
        lab.train("strict", *RISING, "guard.max_rollbacks=0", meddle=burst)


def test_a_spike_between_logged_steps_is_logged_even_across_a_kill(lab):
    spike = partial(poison, [3], 1e3)
    each, run = lab.train("each", meddle=spike), lab.train("run", "log.every=10", meddle=spike)
    for step in (8, 12):
        shutil.rmtree(lab.folder / f"run/step{step}")
    lab.train("run", "log.every=10")
    for key in (LOSS, NORM):
        assert run.column(f"{key}_max") == [max(each.column(key)[part]) for part in np.s_[:1, 1:10, 10:]]
    assert run.column(f"{NORM}_max")[1] == each.column(NORM)[2] > run.column(NORM)[1]

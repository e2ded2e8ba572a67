import json
import math
import os
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch

from olmo_train import RunConfig, Trainer, Transformer, UserError
from tests.support.lab import LOSS, RATE, Run, assert_close, assert_identical, fit, write_tokens
from tests.support.meddling import after_step, call_the_model


@pytest.mark.parametrize(("ranks", "optimizer"), [(1, "adamw"), (2, "adamw"), (2, "muon")])
def test_twelve_steps_equal_three_times_four(lab, ranks, optimizer):
    options = ("model.dropout=0.1", "model.attention_dropout=0.1", f"optim.name={optimizer}")
    for stop in (4, 8, "null"):
        parts = lab.train("parts", *options, f"train.stop_at={stop}", ranks=ranks)
    assert_identical(parts, lab.train("whole", *options, ranks=ranks))
    assert parts.column("run/restarts") == [0] * 4 + [1] * 4 + [2] * 4


def test_a_resume_on_the_end_of_an_epoch_is_exact(lab):
    lab.train("parts", "train.global_batch_size=10", "train.stop_at=7")
    assert_identical(*(lab.train(name, "train.global_batch_size=10") for name in ("parts", "whole")))


def mixed(lab):
    sources = {"a": {"paths": f"{lab.folder}/tokens/a.npy", "weight": 3}}
    sources["b"] = {"paths": f"{lab.folder}/tokens/b.npy", "weight": 1}
    stages, ramp = "data.stages=[{at: 2000, weights: {b: 1}}]", "train.batch_ramp=[{until: 700, size: 6}]"
    return "data.paths=[]", f"data.sources={json.dumps(sources)}", stages, ramp


def test_a_staged_mix_with_a_batch_ramp_goes_on_at_other_world_sizes(lab, capfd):
    whole = lab.train("whole", *mixed(lab))
    assert "Source a: 1.18 passes\nSource b: 2.43 passes" in capfd.readouterr().err
    for ranks, stop, strategy in [(2, 3, "fsdp"), (1, 6, "fsdp"), (3, 9, "ddp"), (2, 12, "fsdp")]:
        parts = lab.train("parts", *mixed(lab), f"train.stop_at={stop}", f"parallel.strategy={strategy}", ranks=ranks)
    assert_close(parts, whole)
    assert np.diff([0, *whole.column("throughput/total_tokens")]).tolist() == [192] * 4 + [384] * 8
    assert len(whole.column("train/a/CrossEntropyLoss")) == 8
    assert whole.rows[-1]["train/b/CrossEntropyLoss"] == pytest.approx(whole.rows[-1][LOSS])


def test_another_batch_size_goes_on_from_the_same_sample_and_ends_on_the_same_tokens(lab):
    lab.train("run", "train.duration=4608T", "train.stop_at=4")
    run = lab.train("run", "train.duration=4608T", "train.global_batch_size=24")
    assert run.manifest()["progress"] | {"step": 8, "tokens": 4608, "position": 144} == run.manifest()["progress"]


def test_after_a_resume_the_rate_is_the_closed_form_of_the_new_config(lab):
    lab.train("run", "train.stop_at=4")
    expected = [0.5 * (0.1 + 0.45 * (1 + math.cos(math.pi * (step - 2) / 10))) for step in range(5, 13)]
    assert lab.train("run", "optim.lr=0.5").column(RATE)[4:] == pytest.approx(expected)


def test_saving_logging_and_evaluating_change_nothing(lab):
    busy = ("checkpoint.every=1", "log.layer_norms=true", "eval.every=1", "log.profile_steps=[2]")
    write_tokens(lab.folder / "held.npy", 30 * 32, seed=7)
    run = lab.train("busy", "model.dropout=0.1", *busy, f"eval.sets.held.paths={lab.folder}/held.npy")
    assert_identical(run, lab.train("quiet", "model.dropout=0.1", "checkpoint.every=null"))
    assert json.loads((run.folder / "profile/step2.trace.json").read())["traceEvents"]


def test_a_resumed_model_gives_the_logits_of_one_built_without_meta(lab):
    run, config, tokens = lab.train("run"), lab.config(), torch.arange(32)[None]
    direct = Transformer(config.model)
    direct.load_state_dict(run.tensors())
    assert torch.equal(Trainer(config).model(tokens), direct(tokens))


def test_steps_that_were_lost_are_logged_once_and_their_time_is_counted(lab):
    whole, run = lab.train("whole"), lab.train("run", "train.stop_at=7")
    shutil.rmtree(lab.folder / "run/step7")
    with (lab.folder / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "train/Cro')
    before = json.loads((lab.folder / "run/metrics.jsonl").read_text().splitlines()[6])
    assert_identical(lab.train("run"), whole)
    assert [seconds > 0 for seconds in run.column("time/redo")] == [False] * 4 + [True] * 8
    assert run.rows[4]["time/steps"] == before["time/steps"] < run.rows[-1]["time/steps"]
    assert run.rows[4]["time/startup"] > before["time/startup"]


def test_the_first_and_the_last_step_are_always_logged(lab):
    assert lab.train("run", "log.every=5").column("step") == [1, 5, 10, 12]


def test_a_finished_run_is_left_alone(lab):
    before = lab.train("run").rows
    assert lab.train("run").rows == before


def test_the_saved_config_repeats_the_run(lab):
    run = lab.train("run", *mixed(lab), "model.dropout=0.1")
    fit(RunConfig.load(f"{run}/config.yaml", [f"save_folder={lab.folder}/again"]))
    assert_identical(Run(lab.folder / "again"), run)


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("seed=1", "seed was 6198 and is now 1"),
        ("model.d_ff=48", "model.d_ff was 44 and is now 48"),
        ("model.rope.theta=100", "model.rope.theta was 500000.0"),
        ("model.rope.scaling={name: linear, factor: 2}", "model.rope.scaling"),
        ("optim.name=muon", "optim.name was adamw"),
        ("data.seq_len=16", "data.seq_len was 32"),
    ],
)
def test_the_folder_of_another_run_is_refused_and_unharmed(lab, override, difference):
    lab.train("run", "train.stop_at=4")
    files = {file: file.read_bytes() for file in (lab.folder / "run").rglob("*.*")}
    with pytest.raises(UserError, match=difference):
        lab.train("run", override)
    assert {file: file.read_bytes() for file in (lab.folder / "run").rglob("*.*")} == files


@pytest.mark.parametrize(("count", "seed", "change"), [(999, 2, "has 999 tokens, not 960"), (960, 3, "holds other")])
def test_changed_data_is_refused_by_name_unless_the_user_says_so(lab, count, seed, change):
    lab.train("run", "train.stop_at=4")
    write_tokens(lab.folder / "tokens/b.npy", count, seed)
    with pytest.raises(UserError, match=rf"b\.npy {change}"):
        lab.train("run")
    assert lab.train("run", "data.allow_change=true").steps[-1] == 12


def test_data_may_move(lab):
    whole = lab.train("whole")
    lab.train("run", "train.stop_at=4")
    (lab.folder / "tokens").rename(lab.folder / "moved")
    assert_identical(lab.train("run", f"data.paths={lab.folder}/moved/*.npy"), whole)


def test_load_path_brings_everything_and_a_requeued_job_does_not_return_to_it(lab):
    whole = lab.train("whole")
    lab.train("next", f"load_path={whole}/step4", "train.stop_at=8")
    shutil.rmtree(lab.folder / "whole/step4")
    run = lab.train("next", f"load_path={whole}/step4")
    assert run.column(LOSS) == whole.column(LOSS)[4:]


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_load_path_can_start_a_new_stage_on_new_data(lab, with_optimizer):
    first = lab.train("first", ranks=2)
    options = (f"load_path={first}", f"data.paths={lab.folder}/tokens/a.npy", "train.stop_at=0")
    with pytest.raises(UserError, match="load_progress: false"):
        lab.train("next", *options)
    run = lab.train("next", *options, "load_progress=false", f"load_optimizer={with_optimizer}", ranks=3)
    moments = {name: tensor * with_optimizer for name, tensor in first.tensors(kind="optim").items()}
    torch.testing.assert_close(run.tensors(0), first.tensors(), rtol=0, atol=0)
    torch.testing.assert_close(run.tensors(0, "optim"), moments, rtol=0, atol=0)
    assert run.manifest()["optimizer_updates"] == 12 * with_optimizer


@pytest.mark.parametrize(("ranks", "with_gradients"), [(1, True), (1, False), (2, True)])
def test_calling_the_model_before_fit_changes_nothing(lab, ranks, with_gradients):
    options = ("train={precision: bf16, duration: 3}", "model.dropout=0.1")
    run = lab.train("run", *options, ranks=ranks, meddle=partial(call_the_model, with_gradients))
    assert_identical(run, lab.train("plain", *options, ranks=ranks))


def test_a_second_fit_goes_on_after_a_stop(lab):
    trainer = Trainer(lab.config("train.time_limit_minutes=1"), started_at=1.0)
    assert trainer.fit()["step"] == 2
    with after_step(5, lambda _: os.kill(os.getpid(), signal.SIGUSR1), trainer):
        assert trainer.fit()["step"] == 7
    assert trainer.fit()["step"] == 12 and trainer.fit() == {}
    assert_identical(lab.run("run"), lab.train("whole"))
    assert lab.run("run").rows[-1]["time/startup"] < 2 * lab.run("run").rows[0]["time/startup"]

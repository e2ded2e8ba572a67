"""Stages and resumes that go on through the data that was read before them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from olmo_train import RunConfig, Trainer, UserError
from olmo_train.tools.inspection import samples_of_step
from olmo_train.train.start.changes import read_changes
from tests.support.lab import assert_close, assert_identical, write_tokens
from tests.support.meddling import nan_in
from tests.support.samples import in_order, trained_on


def sources(lab, **weights):
    listed = {name: {"paths": f"{lab.folder}/tokens/{name}.npy", "weight": w} for name, w in weights.items()}
    return "data.paths=[]", f"data.sources={listed}"


def after(path, *more):
    return f"load_path={path}", "load_progress=false", *more


def inspected(config, steps):
    return {step: [tuple(sample["tokens"]) for sample in samples_of_step(config, step)] for step in steps}


def test_a_changing_mix_repeats_nothing_and_inspect_follows_it(lab, cli):
    for seed, name in enumerate("abc"):
        write_tokens(lab.folder / f"tokens/{name}.npy", 90 * 32, seed=seed + 10)
    ramp = ("train={duration: 14, global_batch_size: 6, batch_ramp: [{until: 400, size: 4}]}", "model.n_layers=1")
    stage = "data.stages=[{at: 1900, weights: {a: 1, b: 3}}]"
    renamed = ("data.sources.z=null", f"data.sources.z={{paths: {lab.folder}/tokens/c.npy, weight: 1}}")
    jobs = [
        (2, sources(lab, a=1, b=1), None),
        (4, sources(lab, a=5, b=1), None),
        (5, (*sources(lab, a=1, b=1, c=2), "train.skip_steps=[5]"), None),
        (9, sources(lab, c=1), nan_in(6, 7, 8)),  # It returns to step 4, before the last two changes.
        (14, (*sources(lab, a=1, b=1), *renamed, stage), None),
    ]
    steps = {}
    for stop, options, meddle in jobs:
        options = (*ramp, *options, f"train.stop_at={stop}")
        next_step = len(steps) + 1
        foreseen = inspected(lab.config(*options), [next_step])
        steps |= trained_on(lab, "run", *options, meddle=meddle)
        assert meddle or foreseen[next_step] == steps[next_step]
        assert inspected(lab.config(*options), steps) == steps

    assert len(set(in_order(steps))) == len(in_order(steps)) == 4 * 4 + 10 * 6
    described = [change.new for change in read_changes(lab.run("run").folder) if change.key == "data"]
    assert described[:2] == ["source c is added", "source a is dropped; source b is dropped"]
    assert "source c is now named z" in described[2]
    assert {sample["source"] for sample in samples_of_step(lab.config(*options), 7)} == {"c"}

    (lab.folder / "tokens/b.npy").unlink()
    error = cli("inspect", *lab.arguments("run", *ramp, *sources(lab, a=1)), "--step=1", code=2).err
    assert "files which the config no longer names" in error and "b.npy" in error


def test_a_changed_mix_is_the_same_on_any_ranks_and_after_a_kill(lab):
    changed = sources(lab, a=1, b=3)
    for name in ("one", "two"):
        lab.train(name, *sources(lab, a=1), "train.stop_at=2")
    one = lab.train("one", *changed, "train.stop_at=6")
    lab.train("two", *changed, "train.stop_at=3", ranks=2)
    assert_close(lab.train("two", *changed, "train.stop_at=6"), one)


def test_new_files_in_a_source_need_a_flag_and_then_repeat_nothing(lab):
    steps = trained_on(lab, "run", "train.stop_at=3")
    write_tokens(lab.folder / "tokens/c.npy", 26 * 32, seed=3)
    with pytest.raises(UserError, match=r"there were 2 files and are now 3 .* data\.allow_change"):
        lab.train("run")
    steps |= trained_on(lab, "run", "train.stop_at=8", "data.allow_change=true")
    assert len(set(in_order(steps))) == 96


@pytest.mark.parametrize("seq_len", [16, 48, 64])
def test_a_stage_with_another_seq_len_and_some_of_the_files_reads_unseen_tokens(lab, seq_len):
    def tokens_of(config, steps):
        return [
            (sample["path"], sample["offset"] + token)
            for step in steps
            for sample in samples_of_step(config, step)
            for token in range(len(sample["tokens"]))
        ]

    base = lab.train("base", "train.duration=1")
    options = after(base, *sources(lab, a=1), f"data.seq_len={seq_len}", "train={duration: 3, global_batch_size: 4}")
    stage = lab.config(*options, name="stage")
    assert trained_on(lab, "stage", *options) == inspected(stage, [1, 2, 3])
    tokens = tokens_of(lab.config("train.duration=1", name="base"), [1]) + tokens_of(stage, [1, 2, 3])
    assert len(set(tokens)) == len(tokens) == 12 * 32 + 12 * seq_len


@pytest.mark.parametrize("order", ["keyed", "olmo"])
def test_an_anneal_reads_what_the_run_would_have_read_next(lab, order):
    order = f"data.order={order}"
    whole = in_order(trained_on(lab, "whole", order, "train.duration=7", "checkpoint.every=2", "checkpoint.keep=null"))
    start = after(lab.folder / "whole/step2", order)
    assert in_order(trained_on(lab, "same", *start, "train.duration=5")) == whole[24:]
    other = trained_on(lab, "other", *start, "seed=1", "train={duration: 7, global_batch_size: 5}")
    assert in_order(other) == whole[24:59]


@pytest.mark.ci_only
def test_an_anneal_resumes_and_rolls_back_exactly_on_any_ranks(lab):
    base = lab.train("base", *sources(lab, a=1), "train.duration=1")
    options = after(base, *sources(lab, a=1, b=2), "seed=3", "train.duration=6")
    calm = trained_on(lab, "calm", *options)
    assert trained_on(lab, "whole", *options, meddle=nan_in(1, 2, 3))[1] == calm[4]
    assert_close(lab.train("ranks", *options, ranks=2), lab.run("calm"))
    lab.train("parts", *options, "train.stop_at=2")
    branch = trained_on(lab, "branch", *options, f"load_path={lab.run('parts')}", "load_progress=true")
    assert branch == {step: calm[step] for step in range(3, 7)}
    base.folder.path.rename(lab.folder / "gone")
    assert_identical(lab.train("parts", *options), lab.run("calm"))


def test_a_chain_remembers_a_source_that_sat_out_and_all_that_an_average_saw(lab, cli):
    write_tokens(lab.folder / "tokens/c.npy", 30 * 32, seed=3)
    short = "train={duration: 2, global_batch_size: 4}"
    seen = in_order(trained_on(lab, "base", short, *sources(lab, a=1, c=1)))
    seen += in_order(trained_on(lab, "x", short, *after(lab.run("base"), *sources(lab, a=1))))
    seen += in_order(trained_on(lab, "y", short, *after(lab.run("base"), *sources(lab, b=1)), "load_data_position=no"))
    cli("average", lab.run("x"), lab.run("y"), "--out", lab.folder / "soup")
    rest = after(lab.folder / "soup", *sources(lab, a=28, b=22, c=26), "train={duration: 2, global_batch_size: 38}")
    assert not json.loads(cli("check", *lab.arguments("last", *rest), "--json").out)["warnings"]
    seen += in_order(trained_on(lab, "last", *rest))
    assert len(seen) == len(set(seen)) == 100


def test_a_stage_says_when_it_will_repeat_data(lab, cli):
    base = lab.train("base", "train.duration=2")
    write_tokens(lab.folder / "new.npy", 70 * 32, seed=9)

    def check(*overrides, code=0):
        result = cli("check", *lab.arguments("anneal", *after(base, "train.duration=3"), *overrides), code=code)
        return result.out + result.err

    assert "will repeat" not in check() + check(f"data.paths={lab.folder}/new.npy", "load_data_position=false")
    assert "it has 46 unseen samples, and this run takes 48" in check("train.duration=4")
    assert "will repeat" not in check("data.seq_len=16") + check(*sources(lab, a=1), "train.duration=2")
    assert "needs a load_path" in check("load_path=null", "load_data_position=true", code=2)
    replay = lab.arguments("anneal", *after(base, "train.stop_at=1"), "load_data_position=false")
    assert "0.343 passes were made over those files, and with load_data_position: false" in cli("train", *replay).err
    assert "load_data_position" not in check()
    assert "load_data_position is now true, which is not used" in check("load_data_position=true")


def test_conversations_that_would_be_packed_anew_are_refused_until_all_have_been_seen(lab, cli):
    chats = Path(__file__).parents[1] / "stored/v2/chats"
    options = (f"data.paths={chats}/*.npy", "data.seq_len=40", "train.global_batch_size=1", "model.n_layers=1")
    stage = lab.arguments("stage", *options, *after(lab.run("base")), "data.seq_len=48")
    lab.train("base", *options, "train={duration: 2ep, stop_at: 1}")
    assert "packed into other samples" in cli("check", *stage, code=2).err
    assert "this run starts over" in cli("check", *stage, "data.allow_change=true").out
    lab.train("base", *options, "train={duration: 2ep, stop_at: 5}")
    assert "it has 0 unseen samples" in cli("check", *stage).out


def test_an_anneal_goes_on_from_the_position_of_olmos_trainer(monkeypatch, tmp_path):
    monkeypatch.chdir(Path(__file__).parents[1] / "interop/recorded/gqa-linear")
    config = RunConfig.load("olmo.yaml", ["load_path=step5-unsharded", f"save_folder={tmp_path}"])
    branch, anneal = Trainer(config), Trainer(replace(config, load_progress=False, load_data_position="auto", seed=1))
    rest = range(branch.progress.position, branch.stream.epoch_size)
    assert anneal.progress.step == 0 < branch.progress.position
    assert anneal.stream.samples(range(len(rest))) == branch.stream.samples(rest) != []

"""`dpo`, on the pairs of `prepare --chat`."""

import json
import math
import re
import shutil
from functools import partial

import numpy as np
import pytest

from olmo_train import Trainer
from olmo_train.base.errors import UserError
from olmo_train.evaluation.choice import Choice
from olmo_train.evaluation.offline import evaluate_checkpoint
from olmo_train.train.replay.command import replay
from tests.support.chats import examples_in, messages, short_chats
from tests.support.lab import ROUNDING, Lab, assert_close, assert_identical, assert_same_state
from tests.support.layouts import slow
from tests.support.preferences import (
    OBJECTIVE_LAYOUTS,
    assert_gradients_of,
    dpo_by_formula,
    keeping_gradients,
    pair_records,
    prepared,
    their_folder,
)

CONFIG = """
load_path: FOLDER/start
load_progress: false
data: {paths: ["FOLDER/pairs/*.npy"], seq_len: 64}
train: {duration: 3, global_batch_size: 10, precision: fp32, objective: {name: dpo}}
optim: {lr: 3e-3, schedule: {warmup: 0}}
eval: {sets: {held: {paths: ["FOLDER/held/*.npy"]}}}
checkpoint: {every: 2}
log: {every: 1}
"""
NAMES = ("Loss", "reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy")
LORA = "model.lora={rank: 4}"


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    lab.file.write_text(CONFIG.replace("FOLDER", str(tmp_path)))
    lab.start = their_folder(tmp_path / "start")
    prepared(tmp_path / "pairs", pair_records(60))
    prepared(tmp_path / "held", pair_records(15, seed=1))
    return lab


def assert_same_metrics(run, other, **tolerance):
    for key in run.rows[-1]:
        if key.startswith(("train/", "eval/")):
            np.testing.assert_allclose(run.column(key), other.column(key), **tolerance, err_msg=key)


@pytest.mark.parametrize("beta, length_normalised", [(5, True), (0.1, False)])
def test_the_loss_the_metrics_and_the_gradients_are_trls_formulas(lab, beta, length_normalised):
    reference = their_folder(lab.folder / "reference", "qwen3", seed=1, hidden_size=48, head_dim=8, vocab_size=288)
    options = {"beta": beta, "length_normalised": length_normalised, "reference": lab.folder / "reference"}
    overrides = [f"train.objective.{key}={value}" for key, value in options.items()]
    overrides += ["train.duration=1", "train.global_batch_size=60", "train.micro_batch_size=3", "train.z_loss=0"]
    gradients = {}
    [row] = lab.train("run", *overrides, "optim.lr=0", meddle=partial(keeping_gradients, gradients)).rows

    for prefix, folder in {"eval/held": "held", "train": "pairs"}.items():
        examples = examples_in(lab.folder / folder)
        loss, chosen, rejected = dpo_by_formula(lab.start, reference, examples, beta, length_normalised)
        expected = [
            one.double().mean().item() for one in (loss, chosen, rejected, chosen - rejected, chosen > rejected)
        ]
        assert [row[f"{prefix}/{name}"] for name in NAMES] == pytest.approx(expected, rel=1e-5, abs=1e-5)
    loss.backward()
    assert_gradients_of(lab.start, gradients)


def test_a_tiny_run_learns_the_preference_and_spends_little_on_padding(lab, capfd):
    prepared(lab.folder / "pairs", pair_records(320))
    prepared(lab.folder / "held", pair_records(60, seed=1))
    run = lab.train("run", "train.duration=10", "train.global_batch_size=32", "data.seq_len=128", "checkpoint.every=10")
    assert run.rows[0]["train/Loss"] == pytest.approx(math.log(2)) and run.rows[0]["train/reward_margin"] == 0
    assert run.rows[-1]["eval/held/reward_accuracy"] > 0.85

    padding = np.mean(run.column("throughput/padding"))
    [said] = re.findall(r"about ([\d.]+)% of the work is padding", "".join(capfd.readouterr()))
    assert 0 < padding < 0.12 and float(said) / 100 == pytest.approx(padding, abs=0.04)


@pytest.mark.parametrize(
    "ranks, layout", [*OBJECTIVE_LAYOUTS, pytest.param(4, ("parallel.expert=2",), id="expert", marks=slow)]
)
def test_every_layout_learns_what_one_process_does(lab, ranks, layout):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
    their_folder(lab.folder / "start", "qwen3_moe", num_hidden_layers=3, **experts)
    more = prepared(lab.folder / "more", pair_records(20, seed=2))
    sources = f"data.sources={{a: {{paths: [{lab.folder}/pairs/*.npy]}}, b: {{paths: [{more}]}}}}"
    common = ("data.paths=[]", sources, "model.moe.balance_loss=0.1", "optim.lr=3e-4")
    alone = lab.train("alone", *common)
    split = lab.train("split", *common, *layout, "train.micro_batch_size=2", ranks=ranks)
    assert_close(split, alone)
    assert "train/b/CrossEntropyLoss" in alone.rows[-1]
    assert_same_metrics(split, alone, rtol=ROUNDING, atol=1e-4)


@slow
def test_the_bits_are_the_same_after_a_resume_on_other_ranks_and_in_a_replay(lab):
    common = ("train.same_bits=true", "train.micro_batch_size=2", "model.dropout=0.1")
    whole = lab.train("whole", *common)
    lab.train("parts", *common, "train.stop_at=2", "eval.sets=null")
    parts = lab.train("parts", *common, "guard.audit_every=1", ranks=2)
    assert_identical(parts, whole)
    assert_same_metrics(parts, whole, rtol=0, atol=0)
    assert replay(str(parts), to_step=3, from_step=0).met_steps == [1, 2, 3]


def test_the_reference_has_no_dropout(lab):
    still = ("model.dropout=0.5", "model.attention_dropout=0.5", "optim.lr=0", "train.duration=1")
    for name, overrides in {"copy": (), "base": (LORA,)}.items():
        [row] = lab.train(name, *still, *overrides).rows
        assert row["train/reward_chosen"] != 0
        assert row["eval/held/reward_chosen"] == row["eval/held/reward_rejected"] == 0


@slow
def test_the_reference_stays_where_the_run_began(lab):
    chats = prepared(lab.folder / "chats", [{"messages": chat} for chat in short_chats(60)])
    tuning = (f"data.paths=[{chats}]", "train.objective.name=next_token", "eval.sets=null", "checkpoint.keep=null")
    tuned = lab.train("tuned", *tuning, "train.stop_at=1")
    start = f"load_path={tuned}"
    whole = lab.train("whole", start)
    parts = lab.train("parts", start, "train.stop_at=2")

    # The run in load_path goes on. A resume and a branch still have its first step as their reference.
    lab.train("tuned", *tuning)
    assert_same_state(lab.train("branch", f"load_path={parts}", "load_progress=true"), whole)
    moved = shutil.move(lab.folder / "tuned/step1", lab.folder / "moved")
    with pytest.raises(UserError, match=r"cannot load the reference \(.*step1\).* name it under train.objective"):
        lab.train("parts", start)
    assert_identical(lab.train("parts", start, f"train.objective.reference={moved}"), whole)


@pytest.mark.parametrize(
    "key, model",
    [("load_partial", "model.n_layers=3"), pytest.param("load_resize_vocab", "model.vocab_size=264", marks=slow)],
)
def test_a_resume_finds_a_converted_reference_without_the_key_that_converted_it(lab, key, model):
    options = (model, "eval.sets=null", "train.duration=2")
    whole = lab.train("whole", *options, f"{key}=true")
    lab.train("parts", *options, f"{key}=true", "train.stop_at=1")
    assert_identical(lab.train("parts", *options), whole)
    assert whole.rows[0]["train/reward_margin"] == 0


def test_a_run_from_the_seed_has_the_seeds_weights_as_its_reference(lab):
    model = ("load_path=null", "model={d_model: 32, n_layers: 1, n_heads: 2, vocab_size: 259}")
    lab.train("parts", *model, "train.stop_at=2")
    whole = lab.train("whole", *model)
    assert_identical(lab.train("parts", *model), whole)
    assert whole.rows[0]["train/reward_margin"] == 0


@pytest.mark.parametrize("ranks, layout", [(1, ()), OBJECTIVE_LAYOUTS[-1]])
def test_under_lora_the_reference_is_the_same_weights(lab, ranks, layout):
    their_folder(lab.folder / "start", num_hidden_layers=4)
    named = lab.train("named", LORA, f"train.objective.reference={lab.folder / 'start'}")
    lab.train("base", LORA, *layout, "train.stop_at=2", "eval.sets=null", ranks=ranks)
    shutil.rmtree(lab.folder / "start")
    base = lab.train("base", LORA, *layout, ranks=ranks)
    assert_same_metrics(base, named, rtol=ROUNDING, atol=1e-4)
    assert base.manifest()["frozen_models"]["reference"]["checksum"] is None


def test_adapters_that_were_trained_before_are_part_of_the_reference(lab):
    first = lab.train("first", LORA)
    second = lab.train("second", f"load_path={first}", "load_data_position=false", "train.duration=1")
    assert second.rows[0]["train/reward_chosen"] == 0


def test_evaluate_inspect_and_check_know_pairs(lab, cli):
    run = lab.train("run")
    logged = {key: value for key, value in run.rows[-1].items() if key.startswith("eval/")}
    assert evaluate_checkpoint(str(run), Choice()) == pytest.approx(logged, abs=1e-5)
    with pytest.raises(UserError, match=r"has no reference on record; set train\.objective\.reference"):
        evaluate_checkpoint(str(lab.folder / "start"), Choice(config_path=str(lab.file)))

    samples = json.loads(cli("inspect", *lab.arguments("run"), "--step=1", "--json").out)
    assert len(samples) == 10 and all(sample["text"].count("assistant") == 2 for sample in samples)

    start = their_folder(lab.folder / "start", head_dim=16)

    def facts(*overrides):
        return json.loads(cli("check", *lab.arguments("new", *overrides), "--card=h100", "--json").out)

    assert "10 pairs is packed into" in facts()["padding"][0]
    assert facts()["memory_parts"]["the reference"] > 4 * start.num_parameters()
    assert "the reference" not in facts(LORA)["memory_parts"]


def test_data_of_another_kind_is_refused_in_train_and_check(lab, cli):
    def refusal(*overrides):
        with pytest.raises(UserError) as error:
            Trainer(lab.config(*overrides))
        assert str(error.value) in cli("check", *lab.arguments("run", *overrides), code=2).err
        return str(error.value)

    chats = prepared(lab.folder / "chats", [{"messages": chat} for chat in short_chats(60)])
    text = (f"data.paths=[{lab.folder}/tokens/*.npy]", "data.dtype=uint16")
    next_token = "train.objective.name=next_token"
    teacher = ("train.objective.name=distill", f"train.objective.teacher={lab.folder / 'start'}")

    assert "data.paths holds preference pairs, and the objective next_token" in refusal(next_token)
    assert "data.paths holds preference pairs, and the objective distill" in refusal(*teacher)
    assert "needs preference pairs, and data.paths holds plain text" in refusal(*text)
    assert "needs preference pairs, and data.paths holds conversations" in refusal(f"data.paths=[{chats}]")
    assert "name one kind" in refusal(f"data.paths=[{chats}, {lab.folder}/pairs/*.npy]")
    assert "eval.sets.held holds preference pairs" in refusal(next_token, *text)
    assert "data.repetition_filter: null" in refusal("data.repetition_filter={max_count: 8}")
    assert "train.objective.beta must be above 0" in refusal("train.objective.beta=0")


def test_each_side_may_fill_seq_len_and_a_longer_pair_is_counted(lab, capfd):
    def pair(length):  # The template adds 22 tokens.
        return {"chosen": messages("q", "a" * (length - 22)), "rejected": messages("q", "b" * 42)}

    prepared(lab.folder / "pairs", [*pair_records(8), pair(64), pair(65), pair(64)])
    with pytest.raises(UserError, match=r"1 of the 11 pairs of data.paths .* set data.seq_len: 65"):
        lab.train("run")
    run = lab.train("run", "data.drop_overlong=true", "train.duration=1ep")
    assert "left out 1 of the 11 pairs of data.paths as too long" in capfd.readouterr().err
    kept = examples_in(lab.folder / "pairs")
    assert run.column("train/targets") == [sum(mask.sum() for _, mask in kept[:18] + kept[20:])]

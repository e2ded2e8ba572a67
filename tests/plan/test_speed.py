"""`check`, `check --plan` and `auto` go by one model of a step's time."""

import itertools
import json
import random
from dataclasses import replace

import pytest

from olmo_train import RunConfig
from olmo_train.checkpoint.segments import SEGMENTS_FILE
from olmo_train.job.cards import CARDS
from olmo_train.parallel.layout import allowed_layouts
from olmo_train.plan.estimate import RECOMPUTED_SHARES
from olmo_train.plan.recorded import choose_recorded_setup, recorded_conditions
from olmo_train.plan.search import MUST_SAVE, with_micro_batches
from olmo_train.plan.setup import USABLE_FRACTION, choose_setup, peak_bytes
from olmo_train.plan.speed import StepTimer
from olmo_train.plan.workload import Workload
from olmo_train.tools.preflight import Cluster

HSDP = ("parallel.strategy=hsdp", "parallel.shard_size=auto")
CHECK = ("check", "olmo2-7b", "--offline", "--card=a100-80gb", "--devices=16")
UNITS = ("step_seconds", "tokens_per_second", "device_tokens_per_second", "mfu", "wall_seconds", "days", "gpu_hours")


def facts_of(cli, *arguments):
    return json.loads(cli(*arguments, "--json").out)


def config_of(name, *overrides):
    return RunConfig.load(name, overrides)


def seconds(*overrides, name="olmo2-7b", card="h100", workload=Workload()):  # noqa: B008
    no_auto = ("train={micro_batch_size: 1, activation_checkpointing: false}", "parallel.reshard=true")
    config = config_of(name, *no_auto, *overrides)
    setup = choose_setup(config, Cluster(card, 64).machine, 0, workload)
    return StepTimer(config, CARDS[card], 8).step_seconds(setup)


@pytest.mark.parametrize("mfu", [(), ("--mfu=0.3",)])
def test_a_plan_and_a_check_of_its_overrides_give_the_same_times(cli, mfu):
    plans = facts_of(cli, *CHECK, *mfu, "--plan")["plans"]
    for plan in (plans[0], plans[-1]):
        facts = facts_of(cli, *CHECK, *mfu, *plan["overrides"])
        assert {unit: facts[unit] for unit in UNITS} == {unit: plan[unit] for unit in UNITS}
        assert (facts["mfu"] == 0.3) == bool(mfu)


@pytest.mark.parametrize("mfu", [(), ("--mfu=0.3",)])
def test_the_units_agree_with_each_other(cli, mfu):
    facts = facts_of(cli, *CHECK, *mfu)
    assert facts["days"] * 86400 == pytest.approx(facts["steps"] * facts["step_seconds"])
    assert facts["wall_seconds"] == pytest.approx(facts["tokens"] / facts["tokens_per_second"])
    assert facts["gpu_hours"] == pytest.approx(facts["days"] * 24 * 16)

    # As in the PaLM paper. The embedding is looked up, and not multiplied.
    flops = 6 * (facts["parameters"] - 100352 * 4096) + 12 * 32 * 4096 * 4096
    assert facts["mfu"] == pytest.approx(facts["device_tokens_per_second"] * flops / 312e12, rel=1e-3)


@pytest.mark.parametrize("plan", [(), ("--plan",)])
def test_each_unit_is_printed(cli, plan):
    said = cli(*CHECK, *plan).out
    assert all(unit in said for unit in ("days", "GPU-hours", "tokens/s", "MFU"))


def test_a_run_of_unknown_length_has_a_speed_and_no_totals(cli):
    facts = facts_of(cli, *CHECK, "train.duration=2ep")
    assert facts["tokens_per_second"] > 0 and "days" not in facts
    assert "GPU-hours" not in cli(*CHECK, "train.duration=2ep", "--plan").out


@pytest.mark.parametrize("mfu", ["45", "0", "nan"])
def test_an_mfu_that_is_no_share_is_refused(cli, mfu):
    assert "such as 0.45" in cli(*CHECK, f"--mfu={mfu}", code=2).err


def test_each_option_moves_the_time_as_its_work_does():
    plain = seconds()
    selective = seconds("train.activation_checkpointing=selective")
    assert plain < selective < seconds("train.activation_checkpointing=true") < 4 / 3 * plain
    assert 0.6 * plain < seconds("train.float8=true") < 0.8 * plain
    assert seconds("train.precision=fp32") > 10 * plain
    assert seconds("train.compile=false") > 1.1 * plain
    assert seconds("model.sliding_window=256") < 0.9 * plain

    itself_as_teacher = Workload(frozen={"teacher": config_of("olmo2-7b").model})
    assert seconds(workload=itself_as_teacher) == pytest.approx(4 / 3 * plain, rel=0.05)


def test_frozen_weights_save_the_products_of_their_gradients():
    frozen = seconds("optim.groups=[{match: 'blocks.*', frozen: true}]", name="olmo2-1b")
    assert 2 / 3 < frozen / seconds(name="olmo2-1b") < 0.85


@pytest.mark.parametrize("seed", range(12))
def test_auto_is_as_fast_as_any_choice_that_fits(seed):
    chance = random.Random(seed)
    card = chance.choice(["a100-40gb", "a100-80gb", "mi250x"])
    machine = Cluster(card, chance.choice([32, 64])).machine
    options = [f"train.global_batch_size={chance.choice([64, 200, 256])}", f"train.same_bits={chance.random() < 0.5}"]
    options += [f"data.seq_len={chance.choice([4096, 8192])}", chance.choice(["parallel.tensor=2", "seed=1"])]
    config = config_of(chance.choice(["olmo2-7b", "olmo2-13b"]), *HSDP, *options)

    chosen = choose_setup(config, machine, 0)
    timer = StepTimer(config, CARDS[card], 8)
    usable = USABLE_FRACTION * machine.memory_bytes
    choices = itertools.product(
        allowed_layouts(config, machine.ranks, 8), range(1, 9), [*RECOMPUTED_SHARES, "selective"], [True, False]
    )
    setups = [
        with_micro_batches(config, replace(chosen, layout=layout, reshard=reshard), size).with_recomputing(recomputing)
        for layout, size, recomputing, reshard in choices
    ]
    fastest = min(timer.step_seconds(setup) for setup in setups if peak_bytes(config, setup) <= usable)
    assert peak_bytes(config, chosen) <= usable
    assert timer.step_seconds(chosen) * (1 - MUST_SAVE) ** 2 <= fastest  # once for the shards, and once for `reshard`


@pytest.mark.parametrize(("name", "card"), [("olmo2-7b", "a100-40gb"), ("olmo2-13b", "mi250x")])
def test_auto_shards_wider_where_that_beats_recomputing(cli, name, card):
    check = ("check", name, "--offline", f"--card={card}", "--devices=64", *HSDP)
    auto = facts_of(cli, *check)
    in_a_node = facts_of(cli, *check, "parallel.shard_size=8")
    assert (
        auto["shard_size"] > 8 and auto["activation_checkpointing"] is False and in_a_node["activation_checkpointing"]
    )
    assert auto["step_seconds"] < (1 - MUST_SAVE) * in_a_node["step_seconds"]


def test_auto_keeps_the_weights_whole_where_the_network_would_hold_a_step_up(cli):
    check = ("check", "olmo2-1b", "--offline", "--card=a100-80gb", "--devices=64", "train.micro_batch_size=1")
    check += ("data.seq_len=1024",)
    auto = facts_of(cli, *check)
    assert not auto["reshard"] and "keeping the weights whole" in cli(*check).out
    assert auto["step_seconds"] < (1 - MUST_SAVE) * facts_of(cli, *check, "parallel.reshard=true")["step_seconds"]
    assert facts_of(cli, *check, "data.seq_len=4096", "train.micro_batch_size=auto")["reshard"]


def test_auto_keeps_attention_where_a_long_context_makes_that_costly(cli):
    check = ("check", "llama-3.1-8b", "--offline", "--card=a100-80gb", "--devices=64", "data.seq_len=24576")
    assert facts_of(cli, *check)["activation_checkpointing"] == "selective"


def test_a_resume_on_the_same_gpus_chooses_as_before_until_something_changes(lab):
    # A run that an earlier `auto` gave small micro-batches, recomputing, the widest shards and whole weights.
    lab.train("run", *HSDP, "parallel.reshard=auto", "train.stop_at=1")
    file = lab.folder / "run" / SEGMENTS_FILE
    segment = json.loads(file.read_text())
    gpus = {"device": "NVIDIA H100 80GB HBM3", "threads": None, "ranks": 16}
    segment["conditions"][-1] |= gpus | {"shards": 16, "micro_batch_size": 1, "recompute": 0.5, "reshard": False}
    file.write_text(json.dumps(segment) + "\n")

    def is_as_before(card, devices, *overrides):
        config = lab.config(*HSDP, "parallel.reshard=auto", *overrides)
        setup = choose_recorded_setup(config, Cluster(card, devices).machine, 0, recorded_conditions(config))
        return (setup.shards, setup.recompute, setup.reshard) == (16, 0.5, False)

    assert is_as_before("h100", 16)
    assert is_as_before("h100", 16, "train.stop_at=5")
    assert not is_as_before("h100", 32)
    assert not is_as_before("mi250x", 16)
    assert not is_as_before("h100", 16, "train.global_batch_size=64")

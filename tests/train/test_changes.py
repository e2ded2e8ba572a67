"""A resume with another config, and a longer run."""

import base64
import json
import re
import shlex

import pytest

from olmo_train import UserError
from olmo_train.checkpoint.progress import Progress
from olmo_train.plan.steps import Plan
from olmo_train.train.start.changes import changed_keys, read_changes
from tests.support.lab import LOSS, RATE, assert_same_state, contents
from tests.support.meddling import nan_in

WSD = "optim.schedule={name: wsd, decay: 3}"


@pytest.mark.parametrize(
    "override",
    [
        *("optim.betas=[0.9, 0.99]", "model.dropout=0.1", "data.document_masking=true", "data.repetition_filter={}"),
        *("train.precision=bf16", "train.duration=13", "guard.spike_factor=3", "optim.schedule.final=0"),
    ],
)
def test_a_key_that_affects_learning_is_a_change(lab, override):
    changes = changed_keys(lab.config(), lab.config(override), Progress())
    assert changes and all(change.key.startswith(override.partition("=")[0]) for change in changes)


def test_other_keys_and_other_spellings_are_no_change(lab):
    options = ["train={stop_at: 5, time_limit_minutes: 9, micro_batch_size: 2, compile: false}", "log.every=3"]
    options += ["parallel.strategy=ddp", "data={paths: [moved/*.npy], prefetch: 1, seed: 6198}", "checkpoint.keep=1"]
    options += ["run_name=other", "eval.every=2", "model.embedding_size=257", "train.duration=5e10T"]
    options += ["train.precision=auto"]
    assert changed_keys(lab.config("train.duration=50e9T"), lab.config(*options, name="moved"), Progress()) == []


def test_a_change_is_shown_beforehand_printed_recorded_and_reported(lab, cli):
    run = lab.train("run", "train.stop_at=4")
    arguments = lab.arguments("run", "optim.lr=0.02")
    change = {"step": 4, "tokens": 1536, "key": "optim.lr", "old": 0.01, "new": 0.02}
    assert json.loads(cli("check", *arguments, "--json").out)["changes"] == [change]
    assert "optim.lr was 0.01 and is now 0.02" in cli("check", *arguments).out
    assert "after step 4, optim.lr was 0.01 and is now 0.02" in cli("train", *arguments, "train.stop_at=6").err
    assert "optim.lr" not in cli("train", *arguments, "model.dropout=0.1").err
    lines = [json.loads(line) for line in (run.folder / "changes.jsonl").read().splitlines()]
    assert lines == [change, {"step": 6, "tokens": 2304, "key": "model.dropout", "old": 0.0, "new": 0.1}]
    cli("report", run, "--out", lab.folder / "report.html")
    page = (lab.folder / "report.html").read_text()
    assert "after step 6: model.dropout was 0.0 and is now 0.1" in page
    assert b">config change<" in base64.b64decode(re.search(r'base64,([^"]+)', page)[1])


def test_a_rollback_moves_a_change_back_with_it(lab):
    lab.train("run", "train.stop_at=6")
    run = lab.train("run", "optim.lr=0.02", meddle=nan_in(7, 8, 9))
    assert [(change.step, change.key) for change in read_changes(run.folder)] == [(4, "optim.lr")]


def test_a_finished_run_refuses_another_config_and_takes_a_longer_one(lab, cli):
    run = lab.train("run", "train.duration=4")
    before, arguments = contents(run.folder), lab.arguments("run", "train.duration=4")
    assert "nothing to do" in cli("train", *arguments, "log.every=2").err
    for command in ("train", "check"):
        assert "optim.lr was 0.01 and is now 0.02" in cli(command, *arguments, "optim.lr=0.02", code=2).err
    assert "load_path was null and is now other" in cli("train", *arguments, "load_path=other", code=2).err
    assert contents(run.folder) == before
    assert lab.train("run", "train.duration=6", "optim.schedule.length=4").steps[-1] == 6


def commands_in(message):
    return [shlex.split(line)[1:] for line in message.splitlines() if line.startswith("  olmo-train ")]


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
@pytest.mark.parametrize("is_branch", [False, True])
def test_a_longer_schedule_is_refused_with_a_command_for_each_meaning(lab, cli, schedule, is_branch):
    name = f"optim.schedule.name={schedule}"
    run = lab.train("run", name, "train.duration=4")
    before = contents(run.folder)
    arguments = lab.arguments("next", name, f"load_path={run}") if is_branch else lab.arguments("run", name)
    assert "from 0.001 at step 4 to 0.0055" in cli("check", *arguments, "train.duration=8", code=2).err
    keep, jump = commands_in(cli("train", *arguments, "train.duration=8", code=2).err)
    assert contents(run.folder) == before and not lab.run("next").folder.children()

    assert "to 0.0055" in cli("check", *jump[1:]).out
    cli(*keep)
    assert lab.run("next" if is_branch else "run").column(RATE)[-4:] == [0.001] * 4


def test_a_length_in_epochs_that_more_data_stretches_is_refused_too(lab, cli):
    def arguments(*names):
        listed = {name: {"paths": f"{lab.folder}/tokens/{name}.npy"} for name in names}
        return lab.arguments("run", "data.paths=[]", f"data.sources={listed}", "train.duration=2ep")

    cli("train", *arguments("a"), "train.stop_at=4")
    keep, jump = commands_in(cli("train", *arguments("a", "b"), code=2).err)
    assert (keep[-1], jump[-1]) == ("optim.schedule.length=6", "optim.schedule.length=2ep")


def test_a_length_that_moves_no_rate_needs_no_key(lab):
    lab.train("run", "optim.schedule.name=constant", "train.duration=3")
    assert lab.train("run", "optim.schedule.name=constant", "train.duration=4").steps[-1] == 4


def test_a_branch_reports_its_changes_and_does_not_drop_mup_unasked(lab, cli):
    base = lab.train("base", "optim.mup_base_width=8", "train.stop_at=2")
    arguments = lab.arguments("branch", f"load_path={base}", "train.stop_at=3")
    error = cli("train", *arguments, code=2).err
    assert "multiplies the matrices' learning rate by 4" in error and "optim.mup_base_width=8" in error
    assert "optim.mup_base_width was 8 and is now null" in cli("check", *arguments, "optim.mup_base_width=null").out

    printed = cli("train", *arguments, "optim.mup_base_width=8", "optim.lr=0.02").err
    assert "after step 2, optim.lr was 0.01 and is now 0.02" in printed
    assert [(change.step, change.key) for change in read_changes(lab.run("branch").folder)] == [(2, "optim.lr")]


def test_load_path_brings_extra_under_the_configs_own(lab):
    base = lab.train("base", "extra={width: 12, gate: {kind: relu, bias: true}}", "train.duration=1")
    lab.file.write_text("\n".join(line for line in lab.file.read_text().splitlines() if not line.startswith("model")))
    config = lab.config(f"load_path={base}", "extra.gate.bias=false")
    assert config.extra == config.model.extra == {"width": 12, "gate": {"kind": "relu", "bias": False}}


@pytest.mark.parametrize(
    ("options", "short", "long", "step"),
    [
        ((WSD,), 10, 14, 7),
        (("optim.schedule.name=wsd",), 11, 14, 9),
        (
            ("optim.schedule={name: wsd, warmup: 500T, decay: 900T}", "train.batch_ramp=[{until: 700, size: 6}]"),
            "3000T",
            "5000T",
            7,
        ),
    ],
)
def test_going_on_from_where_the_decay_began_equals_a_longer_run(lab, capfd, options, short, long, step):
    options, meddle = (*options, "model.dropout=0.1", "checkpoint.keep=1"), nan_in(2, 3, 4)
    first = lab.train("first", *options, f"train.duration={short}", meddle=meddle)
    assert (
        first.steps[:-1] == [step] and first.column(RATE)[step - 1] == pytest.approx(0.01) != first.column(RATE)[step]
    )
    longer = lab.train("longer", *options, f"train.duration={long}", f"load_path={first}/step{step}", meddle=meddle)
    assert "will differ" not in capfd.readouterr().err
    whole = lab.train("whole", *options, f"train.duration={long}", meddle=meddle)
    assert longer.column(LOSS) == whole.column(LOSS)[step:]
    assert_same_state(longer, whole)


def test_extending_wsd_in_place_names_the_command_and_keeps_its_checkpoint(lab, cli):
    name, options = "it's a: run", ("optim.schedule={name: wsd, decay: 46, warmup: null}", "checkpoint.keep=1")
    folder = f"save_folder={json.dumps(str(lab.run(name)))}"
    command = ["train", lab.file, folder, *options, "train.global_batch_size=1", "model.n_layers=1"]
    cli(*command, "train.duration=50", "train.stop_at=6")
    command += ["train.duration=100", "train.stop_at=8"]
    refusal = cli(*command, code=2).err
    assert "from 0.00961 at step 6 to 0.01" in refusal
    _, jump, branch = commands_in(refusal)
    cli(*jump)
    assert 4 in lab.run(name).steps
    advice = branch[len(command) :]
    assert "optim.schedule.warmup=1" in advice and "will differ" not in cli(*branch).err
    cli(*command, f"save_folder={lab.run('whole')}", "optim.schedule.warmup=1")
    assert_same_state(lab.run(f"{name}-longer"), lab.run("whole"))
    unpinned = cli(*command, advice[0], f"save_folder={lab.run('unpinned')}").err
    assert "the default warm-up of 2% was 1 steps, and would now be 2" in unpinned


def test_a_length_that_ended_within_a_batch_ramp_is_the_same_after_a_resume(lab):
    config = lab.config("train.batch_ramp=[{until: 768, size: 6}]", "optim={clip_warmup: 500T, clip_warmup_factor: 2}")
    whole, resumed = Plan(config, 70), Plan(config, 70, Progress(step=4, tokens=768, position=24))
    assert [resumed.max_grad_norm(5), whole.max_grad_norm(5), whole.max_grad_norm(4)] == [1, 1, 2]


def test_a_folder_that_holds_only_its_start_refuses_another_start(lab):
    base = lab.train("base", "train.stop_at=2")
    stage = (f"load_path={base}", "load_progress=false")
    lab.train("stage", *stage, "train.stop_at=0")
    for other in (f"load_path={base}/step2", "load_data_position=false", "load_optimizer=false"):
        with pytest.raises(UserError, match="holds the start of another run"):
            lab.train("stage", *stage, other)


def test_a_load_path_inside_save_folder_is_never_ignored_or_deleted(lab):
    run = lab.train("run", "train.stop_at=5")
    for options in ([f"load_path={run}/step4/"], [f"load_path={run}", "load_progress=false"]):
        with pytest.raises(UserError, match=r"inside save_folder, whose run would go on from step 5"):
            lab.train("run", *options)
    for stop in (9, 12):  # The second is the same command, requeued.
        lab.train("run", f"load_path={run}/step5", "checkpoint.keep=1", f"train.stop_at={stop}")
    assert run.steps == [5, 12]

"""What a run's bits depend on is recorded, kept by a resume where it can be, and announced where not."""

import json
import shutil

import pytest
import torch

from olmo_train.checkpoint.manifest import newest_manifest
from olmo_train.job.cards import Machine
from olmo_train.metrics.history import CHECKSUM
from olmo_train.plan import setup
from olmo_train.plan.recorded import choose_recorded_setup
from tests.support.lab import assert_identical

SAME = ("train.same_bits=true", "train.duration=4")


def recorded(run, key):
    return [(conditions["step"], conditions[key]) for conditions in run.manifest()["conditions"]]


def test_auto_is_settled_at_the_first_start(lab, cli, monkeypatch):
    whole = lab.train("whole", *SAME, ranks=2)
    [(_, size)] = recorded(whole, "micro_batch_size")
    assert setup.choose_setup(lab.config(*SAME), Machine(1, 1, "cpu", 1e9), 0).micro_batch_size != size

    lab.train("parts", *SAME, "train.stop_at=2", ranks=2)
    facts = json.loads(cli("check", *lab.arguments("parts", *SAME), "--card=h100", "--json").out)
    assert facts["micro_batch_size"] == size
    assert "and is now h100" in facts["changes"][0]["new"]

    # On this machine, each `auto` would now be something else.
    monkeypatch.setattr("olmo_train.plan.setup._WORTH_COMPILING_FLOPS", 0)
    branch = lab.train("branch", *SAME, f"load_path={lab.run('parts')}")
    assert "warning" not in cli("train", *lab.arguments("parts", *SAME)).err
    assert_identical(lab.run("parts"), whole)
    assert branch.column(CHECKSUM) == whole.column(CHECKSUM)[2:]
    assert lab.run("parts").manifest()["conditions"] == whole.manifest()["conditions"]

    for step in whole.steps:  # as if the first job had died before it saved
        shutil.rmtree(lab.folder / f"whole/step{step}")
    assert_identical(lab.train("whole", *SAME), lab.run("parts"))


def test_a_recorded_choice_is_given_up_only_where_it_does_not_fit(lab):
    config = lab.config(*SAME)
    conditions = newest_manifest(lab.train("run", *SAME, "train.stop_at=0").folder).conditions[-1]

    def chosen(memory_bytes):
        return choose_recorded_setup(config, Machine(1, 1, "cpu", memory_bytes), 0, conditions)

    roomy = chosen(1e12)
    assert (roomy.micro_batch_size, roomy.recompute) == (conditions.micro_batch_size, 0)
    tight = chosen(setup.peak_bytes(config, roomy) / setup.USABLE_FRACTION - 1)
    assert tight.micro_batch_size == conditions.micro_batch_size and tight.recompute
    assert chosen(setup.peak_bytes(config, roomy) * 0.9).micro_batch_size <= conditions.micro_batch_size


def test_a_resume_that_changes_the_bits_says_and_records_from_which_step(lab, cli, monkeypatch):
    lab.train("run", *SAME, "train={stop_at: 2, micro_batch_size: 3}")
    arguments = lab.arguments("run", *SAME, "train.micro_batch_size=4")
    assert "from step 3 on: train.micro_batch_size was 3 and is now 4" in cli("check", *arguments).out

    monkeypatch.setattr(torch, "__version__", "9.9")
    said = cli("train", *arguments).err
    assert "from step 3 on: train.micro_batch_size was 3 and is now 4; torch's version was" in said
    assert recorded(lab.run("run"), "micro_batch_size") == [(0, 3), (2, 4)]
    assert json.loads((lab.folder / "run/changes.jsonl").read_text())["step"] == 2


@pytest.mark.parametrize("asked", [None, "1"])
def test_a_resume_keeps_the_threads_unless_others_are_asked_for(lab, cli, monkeypatch, asked):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    try:
        torch.set_num_threads(2)
        lab.train("run", *SAME, "train.stop_at=2")
        torch.set_num_threads(1)
        if not asked:
            monkeypatch.delenv("OMP_NUM_THREADS")
        said = cli("train", *lab.arguments("run", *SAME)).err
    finally:
        torch.set_num_threads(1)
    assert ("threads was 2 and is now 1" in said) == bool(asked)
    assert recorded(lab.run("run"), "threads") == ([(0, 2), (2, 1)] if asked else [(0, 2)])


def test_a_plain_run_records_other_ranks_quietly_and_announces_another_device(lab, cli, monkeypatch):
    lab.train("run", "train.stop_at=1", ranks=2)
    assert "warning" not in cli("train", *lab.arguments("run", "train.stop_at=2")).err
    assert recorded(lab.run("run"), "ranks") == [(0, 2), (1, 1)]
    assert not (lab.folder / "run/changes.jsonl").exists()

    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "OTHER")
    assert "(OTHER)" in cli("train", *lab.arguments("run", "train.stop_at=3")).err

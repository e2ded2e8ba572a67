"""`olmo-train replay`, against the checkpoints and the checksums of the runs themselves."""

import json
import random
import shutil
import subprocess
from functools import partial

import pytest
import torch

from olmo_train.base.pieces import local
from olmo_train.checkpoint.manifest import read_manifest
from olmo_train.metrics.history import CHECKSUM
from olmo_train.storage import locate
from olmo_train.train.replay.command import replay
from tests.support.lab import Run, contents, write_tokens
from tests.support.meddling import after_step, nan_in
from tests.support.ranks import ROOT, on_ranks, torchrun

SAME = "train={same_bits: true, micro_batch_size: 4}"
EVERY_STEP = "checkpoint={every: 4, permanent_every: 1}"


def keep_only(run, *steps):
    """Return a copy of the run, in which the other checkpoints are deleted."""
    copy = shutil.copytree(run.folder.path, f"{run}-thinned")
    for step in set(run.steps) - set(steps):
        shutil.rmtree(f"{copy}/step{step}")
    return Run(copy)


def assert_rebuilds(run, thinned, step, out, from_step=None, ranks=1, exactly=True):
    """`out` must get the checkpoint that `run` saved: the same files, or on other ranks, every value."""
    verdicts = on_ranks(ranks, replay, str(thinned), step, from_step, str(out / f"step{step}"))
    assert all(verdict.differing_step is None and verdict.met_steps[-1] >= step for verdict in verdicts)
    rebuilt = Run(out)
    if exactly:
        # A manifest has each file's SHA-256.
        assert read_manifest(rebuilt.folder / f"step{step}") == read_manifest(run.folder / f"step{step}")
    for kind in ("model", "optim"):
        torch.testing.assert_close(rebuilt.tensors(step, kind), run.tensors(step, kind), rtol=0, atol=0)


def flip_a_bit(trainer):
    local(next(trainer.model.parameters())).view(torch.int32)[0, 0] ^= 1 << 20


def test_it_meets_the_checksums_and_leaves_the_folder_alone(lab, cli):
    run = lab.train("run", "log={every: 5, tensorboard: true}", "model.dropout=0.1")
    (run.folder / "lease/7").write(b"a live job\n")
    (run.folder / "STOP").write(b"")
    before = contents(run.folder)

    result = cli("replay", run, "--to", 12)
    assert f"from {run}/step8" in result.err and "2 from step 10 to step 12" in result.out
    assert "seed" in cli("replay", run, "--to", 5, "--from", 0).err
    assert "Step 9 has none, so the replay went on to step 10" in cli("replay", run, "--to", 9).out

    (run.folder / "step8/model-00000.safetensors").path.unlink()
    assert f"from {run}/step4" in cli("replay", run, "--to", 10).err
    del before["step8"]["model-00000.safetensors"]
    assert contents(run.folder) == before


def test_it_names_the_first_step_that_differs_and_rebuilds_nothing(lab, cli):
    run = lab.train("run", "log.every=2", meddle=partial(after_step, 5, flip_a_bit))
    out = lab.folder / "out"
    said = cli("replay", run, "--from", 0, "--to", 12, code=1).out
    assert "Step 6 is the first" in said and "that of step 4" in said

    assert "Step 6 is the first" in cli("replay", run, "--to", 5, "--out", out, code=1).out
    assert not out.exists()
    cli("replay", run, "--from", 8, "--to", 12)


def test_a_rebuilt_checkpoint_is_the_runs_own_and_every_command_takes_it(lab, cli):
    write_tokens(lab.folder / "held.npy", 4 * 32, seed=3)
    held_out = f"eval={{every: 6, sets: {{held: {{paths: {lab.folder}/held.npy}}}}}}"
    options = ("log.every=5", "guard={spike_factor: 9, spike_window: 3}", "data.tokenizer=bytes", held_out)
    run = lab.train("run", EVERY_STEP, *options)
    thinned = keep_only(run, 4)
    for step in (3, 7, 12):
        assert_rebuilds(run, thinned, step, lab.folder / "out")

    rebuilt = lab.folder / "out/step7"
    cli("verify", rebuilt)
    assert cli("evaluate", rebuilt).out == cli("evaluate", run.folder / "step7").out
    cli("export", rebuilt, lab.folder / "exported")
    assert lab.train("branch", *options, f"load_path={rebuilt}").rows[-1][CHECKSUM] == run.rows[-1][CHECKSUM]


def test_it_follows_changes_of_config_data_and_skips_and_a_rollback(lab):
    write_tokens(lab.folder / "more.npy", 50 * 32, seed=3)
    old = f"old: {{paths: '{lab.folder}/tokens/*.npy', weight: 1}}"
    new = f"new: {{paths: {lab.folder}/more.npy, weight: 3}}"
    options = [EVERY_STEP, "data.paths=[]", f"data.sources={{{old}}}", "guard.spike_factor=50"]
    lab.train("run", *options, "train.stop_at=2")
    write_tokens(lab.folder / "tokens/c.npy", 9 * 32, seed=4)  # The first job's glob now matches other files.
    options += ["optim.lr=3e-3", "data={allow_change: true, seq_len: 16}", "model.max_seq_len=32"]
    lab.train("run", *options, "train.stop_at=5")
    options += [f"data.sources={{{old}, {new}}}", "train.skip_steps=[10]", "optim.weight_decay=0.5"]
    run = lab.train("run", *options, meddle=nan_in(6, 7, 8))
    assert [rollback["to_step"] for rollback in run.manifest()["progress"]["rollbacks"]] == [4]

    thinned = keep_only(run, 4)
    assert_rebuilds(run, thinned, 3, lab.folder / "out")
    assert_rebuilds(run, thinned, 6, lab.folder / "out")
    assert_rebuilds(run, thinned, 11, lab.folder / "out", from_step=0)


def test_a_step_that_was_skipped_for_a_passing_fault_is_skipped_again(lab, cli):
    options = (EVERY_STEP, "train.duration=8", "guard={spike_factor: 50, spike_window: 3}", "log.every=2")
    run = lab.train("run", *options, meddle=nan_in(3, 6))
    assert run.manifest()["guard"]["skipped_at"] == [3, 6]
    assert_rebuilds(run, keep_only(run, 8), 7, lab.folder / "out")

    # Since the newest checkpoint, only a logged step can be known to have been skipped.
    shutil.rmtree(lab.folder / "run-thinned")
    assert "skipped step 6" in cli("replay", keep_only(run, 4), "--to", 8).err


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.ci_only) for seed in range(1, 6))])
def test_any_history_of_stops_changes_and_lost_work_can_be_replayed(lab, seed):
    chance = random.Random(seed)
    first_bad = chance.randint(1, 8)
    meddle = nan_in(first_bad, first_bad + 1, first_bad + 2)
    changes = [
        "optim.lr=2e-3",
        "model.dropout=0.1",
        "train.micro_batch_size=5",
        "train.z_loss=0.01",
        "log.every=3",
        "optim.groups=[{match: 'embedding.*', frozen: true}]",
    ]
    options = [EVERY_STEP, chance.choice(["optim.name=muon", "optim.name=adamw"])]
    for stop in sorted(chance.sample(range(1, 12), 3)):
        run = lab.train("run", *options, f"train.stop_at={stop}", meddle=meddle)
        if stop > 1 and chance.random() < 0.4:
            shutil.rmtree(lab.folder / f"run/step{stop}")
        options.append(chance.choice(changes))
    run = lab.train("run", *options, meddle=meddle)

    assert_rebuilds(run, keep_only(run), 12, lab.folder / "out")


def test_a_same_bits_run_is_replayed_on_other_ranks(lab):
    options = (SAME, EVERY_STEP, "train.duration=6", "model.dropout=0.1")
    lab.train("run", *options, "train.stop_at=3", "parallel={strategy: hsdp, shard_size: 2}", ranks=2)
    run = lab.train("run", *options, "optim.lr=1e-3")
    thinned = keep_only(run)
    assert_rebuilds(run, thinned, 5, lab.folder / "one", exactly=False)
    assert_rebuilds(run, thinned, 5, lab.folder / "two", ranks=2, exactly=False)


@pytest.mark.ci_only
def test_it_follows_a_change_of_layout_or_says_why_it_cannot(lab, cli):
    options = (EVERY_STEP, "train.duration=6", "model={embedding_size: 258, tie_embeddings: true}")
    lab.train("run", *options, "train.stop_at=2", ranks=2)
    lab.train("run", *options, "train.stop_at=4", "parallel.tensor=2", ranks=2)
    run = lab.train("run", *options, "parallel.pipeline=2", ranks=2)
    assert_rebuilds(run, keep_only(run), 6, lab.folder / "out", ranks=2)

    assert "step 3 need the run's own degrees" in cli("replay", run, "--to", 3, code=2).err


def test_a_plain_run_on_other_ranks_is_told_why_it_differs(lab, cli):
    run = lab.train("run", "train={stop_at: 2, micro_batch_size: 1}", ranks=2)
    result = cli("replay", run, "--to", 2, code=1)
    assert "without train.same_bits they depend on the ranks, which were 2 and are 1" in result.err
    assert "without train.same_bits" in result.out


def test_it_reshards_as_the_run_did_where_auto_would_now_choose_otherwise(lab):
    run = lab.train("run", "train={stop_at: 3, micro_batch_size: 2}", ranks=2)
    segments = run.folder / "segments.jsonl"
    assert b"reshard: true" in segments.read()
    segments.write(segments.read().replace(b"reshard: true", b"reshard: auto"))  # as if its memory had been short
    assert all(verdict.differing_step is None for verdict in on_ranks(2, replay, str(run), 3, 0, None))


def test_it_uses_the_recorded_threads_and_says_what_else_differs(lab, cli, monkeypatch):
    plugin = lab.folder / "threads.py"
    plugin.write_text(
        "import torch\nfrom olmo_train import Callback, register\n"
        "@register('callback', 'threads')\nclass Threads(Callback):\n"
        "    def before_update(self, trainer):\n"
        "        next(trainer.model.parameters()).grad.mul_(torch.get_num_threads())\n"
    )
    options = (SAME, f"plugins=[{plugin}]", "callbacks=[{name: threads}]")
    try:
        torch.set_num_threads(2)
        lab.train("run", *options, "train.stop_at=2")
    finally:
        torch.set_num_threads(1)
    run = lab.train("run", *options, "train.stop_at=3")

    monkeypatch.setattr(torch, "__version__", "9.9")
    monkeypatch.setattr("olmo_train.train.replay.settings.code_digest", lambda: "other")
    said = cli("replay", run, "--from", 0, "--to", 3, "--plugin", plugin).err
    before_the_first_step = said.partition("step 1/3")[0]
    assert "bits changed after step 2, where the number of CPU threads was 2 and is now 1" in before_the_first_step
    assert "and is now 9.9; olmo_train's own code has changed" in before_the_first_step


def test_a_run_folder_imports_no_code_and_plug_ins_keep_their_state(lab, cli):
    ideas = ROOT / "tests/support/plugins/ideas.py"
    options = (
        f"plugins=[{ideas}, {ROOT}/examples/gradient_share.py]",
        "model.mlp=kitchen_sink",
        "optim.name=torch_adamw",
    )
    options += ("callbacks=[{name: gradient_share}]", EVERY_STEP, "train.duration=5", "log.every=2")
    lab.train("run", *options, "train.stop_at=2")
    run = lab.train("run", *options, "optim.lr=1e-3")
    thinned = keep_only(run)
    assert_rebuilds(run, thinned, 5, lab.folder / "out")

    trap = lab.folder / "trap.py"
    trap.write_text("raise SystemExit(77)")
    record = lab.folder / "run-thinned/segments.jsonl"
    record.write_text(
        record.read_text().replace(str(ideas), str(trap)).replace("name: gradient_share", "name: unknown")
    )
    assert "pass it with --plugin" in cli("replay", thinned, "--to", 1, code=2).err


def test_it_starts_from_load_path_only_if_that_is_still_the_same(lab, cli):
    base = lab.train("base", "train.stop_at=2")
    run = lab.train("run", f"load_path={base}", "train.stop_at=5", "checkpoint.every=null")
    lab.train("base", "train.stop_at=3")  # The folder's newest checkpoint is now another.
    assert f"from {base}/step2" in cli("replay", run, "--to", 4).err
    assert "only from step 2 on" in cli("replay", run, "--to", 4, "--from", 1, code=2).err

    moved = shutil.move(lab.folder / "base/step2", lab.folder / "moved")
    assert "no checkpoint is early enough" in cli("replay", run, "--to", 4, code=2).err
    cli("replay", run, "--to", 4, f"load_path={moved}")
    shutil.copytree(lab.folder / "base/step3", lab.folder / "base/step2")
    assert "no longer the ones that it loaded" in cli("replay", run, "--to", 4, code=2).err


def test_it_finds_data_that_has_moved_and_refuses_other_data(lab, cli):
    lab.train("run", "train.stop_at=2")
    moved = shutil.move(lab.folder / "tokens", lab.folder / "moved")
    assert "cannot read the data of steps 1 to 2" in cli("replay", lab.run("run"), "--to", 2, code=2).err
    cli("replay", lab.run("run"), "--to", 2, f"data.paths={moved}/*.npy")

    run = lab.train("run", "train.stop_at=3", f"data.paths={moved}/*.npy")
    cli("replay", run, "--from", 0, "--to", 3)
    write_tokens(moved / "b.npy", 30 * 32, seed=9)
    assert "cannot read the data" in cli("replay", run, "--to", 3, code=2).err


def test_what_cannot_be_compared_or_written_is_refused(lab, cli):
    run = lab.train("run", "train.stop_at=2")
    for arguments, message in [
        ([run, "--to", 3], "no checksum at or after step 3"),
        ([run, "--to", 2, "--from", 2], "must be before"),
        ([run, "--to", -1], "0 or more"),
        ([run, "--to", 1, "--out", run.folder / "step1"], "never writes to"),
        ([run, "--to", 1, "--out", lab.folder / "tokens"], "not an empty folder"),
        ([run.folder / "step2", "--to", 1], "give the folder of its run"),
        ([lab.folder / "tokens", "--to", 1], "holds no run"),
    ]:
        assert message in cli("replay", *arguments, code=2).err

    rows = [{key: value for key, value in row.items() if key != CHECKSUM} for row in run.rows]
    (run.folder / "metrics.jsonl").write("".join(f"{json.dumps(row)}\n" for row in rows).encode())
    assert "no checksum" in cli("replay", run, "--to", 2, code=2).err

    (run.folder / "segments.jsonl").write(b'{"version": 3, "con')
    assert "is damaged" in cli("replay", run, "--to", 2, code=2).err
    assert "cannot be replayed" in cli("train", *lab.arguments("run", "train.stop_at=4")).err
    cli("replay", run, "--to", 4)
    assert "only from step 2 on" in cli("replay", run, "--to", 1, code=2).err


def test_a_gradient_too_large_to_sum_exactly_is_announced_once(lab, cli):
    arguments = lab.arguments("run", SAME, "train={stop_at: 3, z_loss: 1e6}")
    assert cli("train", *arguments).err.count("too large to sum exactly") == 1
    assert "up to step 1 was too large" in cli("replay", lab.run("run"), "--to", 3).err.partition("step 1/3")[0]


def test_a_run_in_a_bucket(lab, cli, s3):
    run = lab.train(f"{s3.url}/run", "train.stop_at=3")
    before = contents(run.folder)
    cli("replay", run, "--to", 2, "--out", f"{s3.url}/rebuilt")
    cli("verify", locate(f"{s3.url}/rebuilt"))
    assert contents(run.folder) == before


@pytest.mark.ci_only
def test_under_torchrun_a_difference_is_said_once(lab):
    run = lab.train("run", SAME, "train.stop_at=3", meddle=partial(after_step, 1, flip_a_bit))
    command = torchrun(2, "-m", "olmo_train", "replay", run, "--to", 3)
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 1
    assert result.stdout.count("Step 2 is the first") == 1

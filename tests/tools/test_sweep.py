import json
import random
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from olmo_train import RunConfig, UserError
from olmo_train.job.events import Event, EventLog, read_events
from olmo_train.tools.status import read_status
from olmo_train.tools.sweep.grid import combinations, parse_axis, split_arguments
from olmo_train.tools.sweep.slots import cpu_slots, gpu_slots
from tests.support import faults
from tests.support.hosts import Cluster, wait_for
from tests.support.jobs import finish
from tests.support.lab import LOSS, assert_close, assert_identical, contents
from tests.support.layouts import slow
from tests.support.slurm import Slurm, why_slurm_cannot_start


def names(*grid):
    return [combination.name for combination in combinations(split_arguments(grid, [])[0])]


def test_a_run_is_named_by_its_values_whatever_else_the_grid_holds():
    assert names("seed=[1, 2]", "optim.lr=[1e-3]") == ["optim.lr=1e-3,seed=1", "optim.lr=1e-3,seed=2"]
    assert names("optim.lr=1e-3,0.01") == ["optim.lr=1e-3", "optim.lr=0.01"]
    assert names("optim.betas=[[0.9, 0.95], [0.8,0.9]]") == ["optim.betas=0.9+0.95", "optim.betas=0.8+0.9"]
    assert names("model.moe=[null, {n_experts: 4}]")[1].startswith("model.moe=n_experts-4-")
    assert names("a=[x/1, x/2]")[0] == names("a=[x/1]")[0]
    assert "hunter2" not in names("load_path=['https://me:hunter2@host/model?token=hunter2']")[0]


def test_any_values_give_names_that_are_distinct_and_are_one_folder_each():
    chance = random.Random(0)
    for _ in range(50):
        values = {"".join(chance.choices("ab/.* $,=\n中", k=chance.choice([1, 2, 3, 300]))) for _ in range(6)}
        found = names(*(f"extra.key{number}={json.dumps(list(values))}" for number in range(2)))
        assert len(set(found)) == len(values) ** 2
        assert all(len(name.encode()) < 255 and not set(name) & set("/* $\n") for name in found)


def test_a_value_means_what_it_would_in_an_override(lab):
    axis = parse_axis("extra.x=[1.10, '1.10', [1, 2], {a: null}, null, 'a, b', '${seed}']")
    values = [lab.config(*one.overrides).extra["x"] for one in combinations([axis])]
    assert values == [1.1, "1.10", [1, 2], {"a": None}, None, "a, b", 6198]


def test_a_list_after_the_grid_is_an_axis_only_if_it_cannot_be_a_value():
    values = ["optim.betas=[0.9, 0.95]", "data.paths=[a, b]", "extra.x=[1, 2]", "train.skip_steps=[]"]
    axes = ["seed=[1, 2]", "data.sources.web.weight=[1, 2]", "model.moe.top_k=[1, 2]", "log.wandb.tags=[[a], [b]]"]
    found, shared = split_arguments(["optim.lr=[1]"], [*values, *axes])
    assert shared == values and len(found) == 5


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--grid=seed"], "must have the form"),
        (["--grid=seed=[]"], "has no values"),
        (["--grid=seed=[1, 2"], "--grid seed, line 1"),
        (["--grid=seed=[1, 1]"], "the value 1 twice"),
        (["--grid=seed=[1]", "--grid=seed=[2]"], "in the grid twice"),
        (["--grid=seed=[1]", "seed=3"], "both in the grid and an override"),
        (["--grid=save_folder=[a, b]"], "cannot have save_folder"),
        (["--grid=optim.lr=[1e-3, 0.001]"], "optim.lr=0.001: it has the same config as optim.lr=1e-3"),
        (["--grid=optim.lrr=[1, 2]"], "optim.lrr=1 and 1 more: unknown key optim.lrr"),
        (["--grid=model.n_heads=[4, 6]"], "error: model.n_heads=6: "),
        (["--grid=model.vocab_size=[257, 100]"], "error: model.vocab_size=100: "),
        (["--grid=parallel.tensor=[1, 2]"], "error: parallel.tensor=2: "),
        ([f"--grid={key}={list(range(40))}" for key in ("seed", "data.seed")], "1,600 combinations"),
        (["--grid=seed=[1]", "--slurm", "log.webhook=http://127.0.0.1:9/s3cr3t"], "log.webhook holds a secret"),
    ],
)
def test_one_bad_combination_starts_nothing(lab, cli, arguments, said):
    result = cli("sweep", *lab.arguments("sweep"), *arguments, code=2)
    assert said in result.err and not result.out and not (lab.folder / "sweep").exists()


@pytest.mark.ci_only
def test_it_trains_only_what_is_left_and_ranks_past_a_run_that_diverges(lab, cli):
    options = ["guard.max_rollbacks=0", "train.duration=8"]
    done, cut, wild = (f"sweep/optim.lr={lr}" for lr in ("0.001", "1e-2", "1e30"))
    lab.train(done, *options, "optim.lr=0.001", "run_name=optim.lr=0.001")
    lab.train(cut, *options, "train.stop_at=3", "run_name=optim.lr=1e-2")
    before = contents(lab.run(done).folder)

    sweep = ["sweep", lab.file, "--grid", "optim.lr=[1e30, 1e-3, 1e-2]", *lab.arguments("sweep", *options)[1:]]
    stages = cli(*sweep, "--dry-run").out.split()
    assert stages == ["optim.lr=1e30", "new", "optim.lr=0.001", "finished", "optim.lr=1e-2", "unfinished"]

    result = cli(*sweep, "--json", "--jobs=2")
    assert "[optim.lr=1e-2] Resuming from" in result.err and "optim.lr=1e30 has diverged" in result.err
    ranked = json.loads(result.out)["runs"]
    assert [run["name"] for run in ranked] == ["optim.lr=1e-2", "optim.lr=0.001", "optim.lr=1e30"]
    assert ranked[0] == {"name": "optim.lr=1e-2", "metric": LOSS, "value": lab.run(cut).column(LOSS)[-1]}
    assert "2 finished, 1 failed" in (lab.folder / "sweep/report.html").read_text()
    assert contents(lab.run(done).folder) == before
    assert_identical(lab.run(cut), lab.train("whole", *options))

    assert "1 diverged, 2 finished" in cli(*sweep).err and len(read_events(lab.run(wild).folder)) == 2
    assert "optim.weight_decay was" in cli(*sweep, "optim.weight_decay=0.5", code=2).err
    assert json.loads(cli("report", lab.folder / "sweep", "--json").out)["runs"] == ranked


@slow
def test_a_signal_saves_the_runs_in_training_and_a_crash_stops_no_other(lab, cli):
    options = ["train.duration=3", *faults.overrides("slow", step=2, rank=0, seconds=3)]
    sweep = ["sweep", *lab.arguments("sweep", *options), "--grid=seed=[1, 2]"]
    first = lab.run("sweep/seed=1")

    def interrupt(processes):
        wait_for((first.folder / "events/000001-start.json").exists, str)
        processes[0].send_signal(signal.SIGTERM)

    codes, _ = finish([sys.executable, "-m", "olmo_train", *sweep], meanwhile=interrupt)
    assert codes == [130] and not (lab.folder / "sweep/seed=2").exists()
    assert read_status(first.folder).state in ("stopped", "finished") and first.steps

    crashing = ["sweep", *lab.arguments("crash", "train.duration=3", *faults.overrides("SIGKILL", step=2, rank=0))]
    error = cli(*crashing, "--grid=extra.step=[2, 9]", code=1).err
    assert "extra.step=2 has failed" in error and "extra.step=9 has finished" in error


@slow
def test_each_run_may_have_several_ranks(lab, cli):
    cli("sweep", *lab.arguments("sweep", "train.duration=3"), "--grid=parallel.tensor=[2]", "--ranks=2")
    run = lab.run("sweep/parallel.tensor=2")
    assert read_status(run.folder).ranks == 2
    assert_close(run, lab.train("alone", "train.duration=3"))


def test_runs_at_once_share_no_gpu_and_stay_within_the_hosts_own():
    assert gpu_slots(4, 2, None, {}) == [{"CUDA_VISIBLE_DEVICES": "0,1"}, {"CUDA_VISIBLE_DEVICES": "2,3"}]
    assert gpu_slots(3, 1, 2, {"HIP_VISIBLE_DEVICES": "5, 7,2"}) == [{"HIP_VISIBLE_DEVICES": name} for name in "57"]
    with pytest.raises(UserError, match="needs 6 GPUs"):
        gpu_slots(4, 2, 3, {})
    assert cpu_slots(8, 1, None, {}) == [{}] and cpu_slots(8, 2, 2, {}) == [{"OMP_NUM_THREADS": "2"}] * 2


@slow
def test_the_job_array_runs_under_slurm(lab, cli):
    if reason := why_slurm_cannot_start():
        pytest.skip(reason)
    options = ["train={duration: 3, device: cpu}", 'extra.text="it\'s $(touch ran)"']
    lab.train("sweep/seed=1", *options, "seed=1", "run_name=seed=1")
    script = cli("sweep", *lab.arguments("sweep", *options), "--grid=seed=[1, 2, 3]", "--slurm", "--jobs=1").out
    assert "--array=0-1%1\n" in script
    (lab.folder / "sweep.sbatch").write_text(script)

    # pytest's own paths are too long for a socket.
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), 1) as cluster:
        slurm = Slurm(cluster)
        slurm.run("sbatch", f"--output={lab.folder}/task%a.log", f"{lab.folder}/sweep.sbatch")
        wait_for(lambda: not slurm.run("squeue", "--noheader"), lambda: slurm.run("squeue"))

    assert "3 finished" in (lab.folder / "sweep/report.html").read_text(), (lab.folder / "task1.log").read_text()
    assert RunConfig.load(f"{lab.run('sweep/seed=3')}/config.yaml").extra == {"text": "it's $(touch ran)"}


def test_all_of_its_runs_start_from_the_same_weights(lab, cli):
    base = lab.train("base", "train.duration=8")
    stage = ["load_progress=false", "train.duration=2"]
    lab.train("sweep/seed=1", *stage, f"load_path={base}/step4", "seed=1", "train.stop_at=1")

    def sweep(name, load_path, code):
        arguments = lab.arguments(name, *stage, f"load_path={load_path}")
        return cli("sweep", *arguments, "--grid=seed=[1, 2]", "--dry-run", code=code).err

    assert "1 unfinished, 1 new" in sweep("sweep", f"{base}/step4", 0)
    assert "began with another config (load_path was" in sweep("sweep", f"{base}/step8", 2)

    assert "2 new" in sweep("other", base, 0)
    EventLog(base.folder, 2).record(Event("start", "restarted", 8, last_step=100))
    assert "is a run in training" in sweep("other", f"{base}/", 2)
    assert "2 new" in sweep("other", f"{base}/step8", 0)

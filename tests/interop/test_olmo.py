import base64
import json
import os
import pickle
import shutil
import socket

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml

from olmo_train import RunConfig, UserError
from olmo_train.interop.configs import read_config
from tests.support.lab import LOSS, NORM, RATE, Run, fit
from tests.support.layouts import ALL_KINDS, EACH_KIND, P
from tests.support.ranks import ROOT, on_ranks

RECORDED = ROOT / "tests/interop/recorded"


def fit_in(folder, config):
    before = os.getcwd()  # noqa: PTH109
    os.chdir(folder)
    try:
        fit(config)
    finally:
        os.chdir(before)


def train(folder, out, *overrides, ranks=1):
    config = RunConfig.load(folder / "olmo.yaml", [f"--save_folder={out}", *overrides])
    on_ranks(ranks, fit_in, folder, config)
    return Run(out)


def assert_follows_olmo(run, folder, after=0):
    theirs = [row for row in map(json.loads, (folder / "olmo-metrics.jsonl").open()) if row["step"] > after]
    assert run.column("step") == [row["step"] for row in theirs]
    for key in (LOSS, NORM, RATE):
        np.testing.assert_allclose(run.column(key), [row[key] for row in theirs], rtol=2e-5, err_msg=key)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("start", [0, 20])
def test_an_olmo_run_goes_on_along_its_own_curve(shared, tmp_path, start, ranks):
    run = train(shared / "olmo-run", tmp_path, f"--load_path=step{start}-unsharded", ranks=ranks)
    assert_follows_olmo(run, shared / "olmo-run", after=start)


@pytest.mark.parametrize("name", sorted(folder.name for folder in RECORDED.glob("*/")))
def test_so_do_runs_with_other_settings(tmp_path, name):
    [start] = (RECORDED / name).glob("step*")
    run = train(RECORDED / name, tmp_path, f"--load_path={start}", ranks=2)
    assert_follows_olmo(run, RECORDED / name, after=run.manifest()["progress"]["origin"])


@pytest.mark.parametrize(("ranks", "layout"), [*EACH_KIND, ALL_KINDS])
@pytest.mark.ci_only
def test_so_do_all_layouts(tmp_path, ranks, layout):
    folder = RECORDED / ("olmo1-tied" if P in layout else "gqa-linear")
    [start] = folder.glob("step*")
    tree = read_config(folder / "olmo.yaml", [f"--save_folder={tmp_path}", f"--load_path={start}"])
    (tmp_path / "ours.yaml").write_text(yaml.safe_dump(tree))
    on_ranks(ranks, fit_in, folder, RunConfig.load(tmp_path / "ours.yaml", layout))
    assert_follows_olmo(Run(tmp_path), folder, after=Run(tmp_path).manifest()["progress"]["origin"])


def as_safetensors(source, target):
    """Nested dicts, flattened to keys that are a pickled (path, whether the value is pickled)."""

    def flat(tree, path):
        for key, value in tree.items():
            if isinstance(value, dict):
                yield from flat(value, (*path, key))
                continue
            pickled = not torch.is_tensor(value)
            tensor = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8) if pickled else value.clone()
            yield base64.urlsafe_b64encode(pickle.dumps(((*path, key), pickled))).decode(), tensor

    safetensors.torch.save_file(dict(flat(torch.load(source, weights_only=True), ())), target)
    source.unlink()


def test_safetensors_twins_load_from_a_web_server(shared, tmp_path, web):
    folder = shutil.copytree(
        shared / "olmo-run/step20-unsharded", tmp_path / "step20-unsharded", copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    for stem in ("model", "optim"):
        as_safetensors(folder / f"{stem}.pt", folder / f"{stem}.safetensors")
    run = train(shared / "olmo-run", tmp_path / "run", f"--load_path={web.url}/step20-unsharded/")
    assert_follows_olmo(run, shared / "olmo-run", after=20)


@pytest.mark.parametrize(
    ("flag", "step", "updates"),
    [("restore_dataloader=false", 0, 20), ("reset_trainer_state", 0, 20), ("reset_optimizer_state", 20, 0)],
)
def test_the_reset_flags(shared, tmp_path, flag, step, updates):
    run = train(shared / "olmo-run", tmp_path, "--load_path=step20-unsharded", f"--{flag}", f"--stop_at={step + 1}")
    assert run.column("step") == [step + 1] and run.column("throughput/total_tokens") == [768 * (step + 1)]
    assert run.manifest()["optimizer_updates"] == updates + 1


class RunsCode:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return os.mkdir, (self.file,)


@pytest.mark.parametrize("stem", ["model", "optim", "train"])
def test_no_code_runs_from_a_checkpoint(tmp_path, stem):
    folder = shutil.copytree(RECORDED / "gqa-linear", tmp_path / "copy")
    [start] = folder.glob("step*")
    torch.save({"global_step": RunsCode(str(tmp_path / "ran"))}, start / f"{stem}.pt")
    with pytest.raises(UserError, match=f"cannot load {stem}"):
        train(folder, tmp_path / "run", f"--load_path={start}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("OLMo-20M", 34_148_608),
        ("OLMo-1B", 1_176_764_416),
        ("OLMo-7B-0724", 6_888_095_744),
        ("OLMo2-1B-stage1", 1_484_916_736),
        ("OLMo2-7B-stage2-seed42", 7_298_617_344),
    ],
)
def test_published_configs_check_offline_and_import(shared, cli, tmp_path, monkeypatch, name, parameters):
    def refuse(*arguments):
        pytest.fail(f"it tried to reach {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.chdir(tmp_path)
    file = shared / f"olmo-configs/{name}.yaml"
    result = cli("check", file, "--offline", "--json")
    assert json.loads(result.out)["parameters"] == parameters and not list(tmp_path.iterdir())
    assert result.err.count("Dropped") == 1
    (tmp_path / "native.yaml").write_text(cli("import-config", file).out)
    assert RunConfig.load("native.yaml") == RunConfig.load(file)


@pytest.mark.parametrize(
    "override",
    [
        "model.alibi=true",
        "model.include_bias=true",
        "model.rope=false",
        "model.block_type=llama",
        "model.activation_type=gelu",
        "optimizer.name=lionw",
        "optimizer.learning_rat=1",
        "scheduler.name=max_scheduler",
        "max_grad_norm_ratio=2",
        "data.generate_attention_mask=true",
        "precision=amp_fp16",
        "fast_forward_batches=3",
    ],
)
def test_what_would_change_the_result_is_refused_by_name(override):
    with pytest.raises(UserError, match=override.partition("=")[0]):
        RunConfig.load(RECORDED / "gqa-linear/olmo.yaml", [f"--{override}"])


def test_olmos_defaults_and_resolvers(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    tree = {
        "save_folder": "${path.choose:${oc.env:ABSENT,/absent}/a,s3://bucket/b}/${oc.env:SCRATCH}",
        "model": {"rope": True, "include_bias": False},
        "optimizer": {"name": "adamw"},
        "data": {"paths": "${path.glob:a/*.npy,b/*.npy}"},
    }
    (tmp_path / "olmo.yaml").write_text(yaml.safe_dump(tree))
    config = RunConfig.load(tmp_path / "olmo.yaml", ["--optimizer.learning-rate=2e-4", "--fused_loss"])
    assert (config.save_folder, config.data.paths) == ("s3://bucket/b//scratch", ["a/*.npy", "b/*.npy"])
    assert (config.optim.lr, config.optim.eps, config.optim.schedule.warmup_start) == (2e-4, 1e-5, 0.1)
    assert (config.train.z_loss, config.train.extra_steps, config.data.dtype) == (1e-4, 10, "uint16")
    assert (config.model.dropout, config.model.tie_embeddings, config.model.n_logits) == (0.1, True, 50304)


def test_keys_that_the_trainers_messages_name_can_be_set():
    overrides = ["load_progress=false", "load_optimizer=false", "data.cache=true", "data.allow_change=true"]
    config = RunConfig.load(RECORDED / "gqa-linear/olmo.yaml", ["load_path=a", "load_data_position=true", *overrides])
    assert config.data.cache and config.data.allow_change and config.load_data_position
    assert not config.load_progress and not config.load_optimizer


def test_label_mask_paths_are_our_label_masks():
    config = RunConfig.load(RECORDED / "gqa-linear/olmo.yaml", ["--data.label_mask_paths=[a.npy]"])
    assert (config.data.label_masks, config.train.loss_divisor) == (["a.npy"], "tokens")

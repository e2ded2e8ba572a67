"""A job trains on the device that was meant, or not at all."""

import pytest
import torch

from olmo_train import UserError
from olmo_train.job import agreement
from olmo_train.job.agreement import FaultyHostError
from olmo_train.job.device import pick_device, torch_build
from olmo_train.job.launch import Job, Member


@pytest.mark.parametrize(
    "variable",
    [
        "SLURM_GPUS_ON_NODE=8",
        "SLURM_GPUS_PER_NODE=mi250:8",
        "SLURM_STEP_GPUS=0",
        "ROCR_VISIBLE_DEVICES=0,1",
        "NVIDIA_VISIBLE_DEVICES=GPU-8a2f",
    ],
)
def test_gpus_that_were_granted_and_cannot_be_seen_are_refused(monkeypatch, variable):
    monkeypatch.setenv(*variable.split("="))
    with pytest.raises(UserError, match=f"given GPUs \\({variable}\\)") as refusal:
        pick_device("auto")
    assert torch.__version__ in str(refusal.value) and "ROCm build" in str(refusal.value)
    assert pick_device("cpu").type == "cpu"


@pytest.mark.parametrize("variable", ["SLURM_GPUS_ON_NODE=0", "CUDA_VISIBLE_DEVICES=-1", "NVIDIA_VISIBLE_DEVICES=all"])
def test_a_job_without_gpus_takes_the_cpu(monkeypatch, variable):
    monkeypatch.setenv(*variable.split("="))
    assert pick_device("auto").type == "cpu"


def test_a_host_that_merely_has_gpus_gets_a_warning(tmp_path, monkeypatch, capfd):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA A100-SXM4-80GB'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert pick_device("auto").type == "cpu"
    assert "warning: computing on the CPU: this host has NVIDIA GPUs" in capfd.readouterr().err


@pytest.mark.parametrize("card", ["a100-40gb", "a100-80gb", "h100", "mi250x"])
def test_a_preset_needs_a_card_to_train_and_none_to_check(lab, cli, card):
    (lab.folder / "run.yaml").write_text(f"extends: [config.yaml, hardware/{card}.yaml]\nsave_folder: {lab.folder}/run")
    cli("check", lab.folder / "run.yaml")
    assert "train.device" in cli("train", lab.folder / "run.yaml", code=2).err
    assert not (lab.folder / "run").exists()


def agree(*changes):
    """As rank 0, on a CPU, of a job whose other ranks have said otherwise."""

    class Others(Job):
        def exchange(self, topic, mine):
            return [mine, *(mine | change for change in changes)]

    members = [Member(f"node{rank}", "", "", 0, 0) for rank in range(len(changes) + 1)]
    return agreement.agree_on_device(Others(None, 0, members), "auto", "")


def test_a_node_whose_gpu_is_dead_is_named_before_any_group_starts():
    with pytest.raises(FaultyHostError, match="there is no GPU for rank 0 on node0, though the other ranks have one"):
        agree({"type": "cuda"}, {"type": "cuda"})


def test_ranks_with_other_versions_of_torch_are_named():
    with pytest.raises(UserError) as refusal:
        agree({}, {"torch": "torch 2.0"})
    assert f"ranks 0-1 on node0, node1: {torch_build()}; rank 2 on node2: torch 2.0" in str(refusal.value)

"""The logic of `make test-gpu`, on a CPU."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch

import gpu_check
from gpu_checks import rates, setting, training
from olmo_train import Trainer, UserError
from olmo_train.model import loss, moe
from olmo_train.model.kernels import attention, delta_rule
from tests.support.ranks import ROOT


@pytest.mark.ci_only
def test_the_script_runs_on_two_ranks_from_any_folder_and_writes_its_results(tmp_path):
    command = [sys.executable, ROOT / "scripts/gpu_check.py", "--cpu", "--only=learns", "--only=loss_kernels"]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.run([*command, "--out=out.json"], check=True, cwd=tmp_path, env=environment)
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["passed"] and report["device"] == "CPU"
    assert list(report["checks"]) == ["learns", "loss_kernels"] and report["checks"]["learns"]["ranks"] == 2


def climb_the_loss(patch):
    adamw = torch._fused_adamw_
    patch.setattr(torch, "_fused_adamw_", lambda *tensors, **options: adamw(*tensors, **options | {"maximize": True}))


def learn_at_another_rate_than_the_cpu(patch):
    train = training._train

    def faster(tree):
        train(tree if tree["save_folder"].endswith("cpu") else tree | {"optim": tree["optim"] | {"lr": 3e-3}})

    patch.setattr(training, "_train", faster)


def lose_the_moments_at_a_resume(patch):
    train = training._train
    patch.setattr(training, "_train", lambda tree: train(tree | {"load_optimizer": False}))


def sum_as_fsdp_does_on_one_card(patch):
    train = training._train

    def inexact(tree):
        train(tree if "guard" in tree else tree | {"train": tree["train"] | {"same_bits": False}})

    patch.setattr(training, "_train", inexact)


def never_reseed(patch):
    patch.setattr(torch, "manual_seed", lambda seed: None)


def be_far_below_the_cards_peak(patch):
    patch.setattr(training, "peak_flops", lambda name: 1e15)


def diverge(patch):
    adamw = torch._fused_adamw_
    patch.setattr(torch, "_fused_adamw_", lambda *tensors, **options: adamw(*tensors, **options | {"lr": math.inf}))


def spoil_attention(patch):
    patch.setattr(attention, "banded_attention", lambda q, k, v, *_, **__: q + k + v)


def drop_chunks_of_the_heads_gradient(patch):
    patch.setattr(loss, "_add", lambda total, part: total.copy_(part))


def spoil_experts_in_bf16(patch):
    mix = moe.Experts.mix
    patch.setattr(moe.Experts, "mix", lambda self, x, *rest: mix(self, x, *rest).roll(int(x.itemsize == 2), 0))


def lose_a_tenth_in_bf16(patch):
    def spoilt(*inputs):
        out, state = delta_rule.gated_delta_rule(*inputs)
        return out * (0.9 if inputs[-1] == torch.bfloat16 else 1), state

    patch.setattr("olmo_train.train.start.kernel_trials.gated_delta_rule", spoilt)


def have_a_far_higher_peak(patch):
    patch.setattr(rates, "peak_flops", lambda name: 1e18)


def leak(patch):
    step, held = Trainer.train_step, []
    patch.setattr(Trainer, "train_step", lambda trainer: (held.append(torch.zeros(10**7)), step(trainer))[1])


def ignore_float8(patch):
    first_steps = training._first_steps
    patch.setattr(training, "_first_steps", lambda is_float8: first_steps(False))


def refuse_for_another_reason(patch):
    def refuse(is_float8):
        raise UserError("a mistake that has nothing to do with the card")

    patch.setattr(training.hardware, "has_float8", lambda device: False)
    patch.setattr(training, "_first_steps", refuse)


FAULTS = {
    "learns": [climb_the_loss, learn_at_another_rate_than_the_cpu],
    "resume_flash": [never_reseed],
    "same_bits": [sum_as_fsdp_does_on_one_card],
    "benchmark": [be_far_below_the_cards_peak, diverge],
    "attention_kernels": [spoil_attention],
    "memory": [leak],
    "resume_flex": [lose_the_moments_at_a_resume],
    "loss_kernels": [drop_chunks_of_the_heads_gradient],
    "expert_kernels": [spoil_experts_in_bf16],
    "rates": [have_a_far_higher_peak],
    "delta_rule": [lose_a_tenth_in_bf16],
    "resume_sparse_hybrid": [lose_the_moments_at_a_resume],
    "float8": [ignore_float8, refuse_for_another_reason],
    "resume_efficient": [lose_the_moments_at_a_resume],
}


NEED_TRITON = ("triton_experts", "fla")  # tests/cuda/test_triton_kernels.py has these.


@pytest.mark.parametrize("name", [name for name in gpu_check.CHECKS if name not in NEED_TRITON])
@pytest.mark.ci_only
def test_a_check_passes_and_fails_on_each_planted_fault(monkeypatch, name):
    monkeypatch.setattr(setting, "on_ranks", lambda size, function, *arguments: function(*arguments))
    result = gpu_check.CHECKS[name]()
    assert result["passed"], result
    for plant in FAULTS[name]:
        with monkeypatch.context() as patch:
            plant(patch)
            assert not gpu_check.CHECKS[name]()["passed"], plant.__name__

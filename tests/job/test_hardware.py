import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from olmo_train import Trainer, UserError
from olmo_train.job import hardware
from olmo_train.job.cards import Machine, peak_flops
from olmo_train.metrics import monitor
from olmo_train.metrics.ledger import lagging_rank
from olmo_train.model.kernels import attention
from olmo_train.plan import estimate, setup
from tests.support.lab import assert_close, assert_identical


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H200", 989),
        ("AMD Instinct MI250X/MI250", 191.5),
        ("AMD Instinct MI250X / MI250", 191.5),
        ("AMD Instinct MI300X VF", 1307.4),
        ("NVIDIA A10", None),
        ("NVIDIA RTX A1000 Laptop GPU", None),
        ("CPU", None),
    ],
)
def test_peaks(name, teraflops):
    assert peak_flops(name) == (teraflops and teraflops * 1e12)


def test_mfu_counts_one_die_and_an_unknown_device_has_none(lab, monkeypatch):
    assert not lab.train("cpu").column("throughput/device/mfu")
    monkeypatch.setattr(monitor.hardware, "device_name", lambda device: "AMD Instinct MI250X/MI250")
    row = lab.train("amd").rows[-1]
    flops = row["throughput/device/tokens_per_second"] * lab.config().model.flops_per_token(32)
    assert row["throughput/device/mfu"] == pytest.approx(flops / 191.5e12) and row["system/peak_memory_gb"] > 0


NVIDIA = """\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV12\tNV12\tPXB\t0-31\t0\t\tN/A
GPU1\tNV12\t X \tLINK\tSYS\t0-31\t0\t\tN/A
GPU2\tNV12\tLINK\t X \tSYS\t32-63\t1\t\tN/A
NIC0\tPXB\tSYS\tSYS\t X

Legend:
  X    = Self
"""
ROCM = """===== ROCm System Management Interface =====
===== Link Type between two GPUs =====
       GPU0         GPU1         GPU2
GPU0   0            XGMI         XGMI
GPU1   XGMI         0            LINK
GPU2   XGMI         LINK         0
===== End of ROCm SMI Log =====
"""


@pytest.mark.parametrize(
    ("tool", "link", "warns"),
    [
        ("nvidia-smi", "NV4", False),
        ("nvidia-smi", "SYS", True),
        ("rocm-smi", "XGMI", False),
        ("rocm-smi", "PCIE", True),
    ],
)
def test_the_interconnect_is_reported(tmp_path, monkeypatch, capfd, tool, link, warns):
    monkeypatch.setenv("PATH", str(tmp_path))
    hardware.report_interconnect(rocm=tool == "rocm-smi")
    assert capfd.readouterr().err == ""
    table = (ROCM if tool == "rocm-smi" else NVIDIA).replace("LINK", link)
    (tmp_path / tool).write_text(f"#!/bin/sh\nprintf '%s' '{table}'\n")
    os.chmod(tmp_path / tool, 0o755)  # noqa: PTH101
    hardware.report_interconnect(rocm=tool == "rocm-smi")
    log = capfd.readouterr().err
    assert link in log.splitlines()[0] and (f"GPU1 and GPU2 use {link}" in log) == warns


@pytest.mark.parametrize("fault", [lambda out: out.roll(1, dims=2), lambda out: out + (out - out.detach())])
def test_a_wrong_attention_kernel_or_gradient_stops_the_run(lab, monkeypatch, fault):
    kernel = attention.banded_attention
    monkeypatch.setattr(attention, "banded_attention", lambda *inputs: fault(kernel(*inputs)))
    with pytest.raises(UserError, match="differs from the math one"):
        Trainer(lab.config("train.precision=bf16"))


@pytest.mark.parametrize("native", [True, False])
def test_auto_precision_is_bf16_only_where_that_is_native(lab, monkeypatch, native):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda device: native)
    assert Trainer(lab.config("train.precision=auto")).setup.dtype == (torch.bfloat16 if native else torch.float32)


def test_the_auto_micro_batch_is_the_largest_that_fits_and_changes_no_result(lab, monkeypatch):
    roomy, config = lab.train("roomy"), lab.config()
    needed = sum(
        estimate.memory_estimate(
            config, replace(Trainer(config).setup, micro_batch_size=5, micro_batch_count=3)
        ).values()
    )
    monkeypatch.setattr(hardware, "memory_bytes", lambda *_: needed / setup.USABLE_FRACTION)
    assert Trainer(config).setup.micro_batch_size == 4
    assert_close(lab.train("tight"), roomy, tolerance=1e-5)


def test_cpu_ranks_keep_the_weights_whole_where_that_saves_traffic_and_fits(lab):
    def chosen(*overrides, ranks=2, memory_bytes=1e9):
        config = lab.config("parallel.reshard=auto", "train.activation_checkpointing=false", *overrides)
        return setup.choose_setup(config, Machine(ranks, ranks, "cpu", memory_bytes, False, False, False), 0)

    several = "train.micro_batch_size=2"
    whole = chosen(several)
    assert not whole.reshard
    assert chosen(several, memory_bytes=setup.peak_bytes(lab.config(), whole)).reshard
    assert chosen(several, "parallel.reshard=true").reshard
    assert chosen(several, ranks=1).reshard
    assert chosen().reshard

    by_auto = lab.train("auto", several, "parallel.reshard=auto", ranks=2)
    assert_identical(by_auto, lab.train("whole", several, "parallel.reshard=false", ranks=2))


@pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU's OpenMP only on Linux")
@pytest.mark.parametrize(("asked", "spins"), [("", 10000), ("OMP_WAIT_POLICY=passive", 0), ("GOMP_SPINCOUNT=7", 7)])
def test_a_waiting_thread_soon_gives_up_its_core_unless_the_user_says_otherwise(asked, spins):
    command = ["env", "-u", "GOMP_SPINCOUNT", "OMP_DISPLAY_ENV=verbose", *asked.split(), sys.executable, "-c"]
    shown = subprocess.run([*command, "import olmo_train, torch"], capture_output=True, text=True, check=True).stderr
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown


@contextmanager
def slow_head_on_rank_1(trainer):
    loss = trainer._step.losses.fused
    exponentiate = loss._exponentiate
    loss._exponentiate = lambda *inputs: (time.sleep(0.3 * trainer.world.rank), exponentiate(*inputs))[1]
    yield


def test_a_rank_is_compared_with_those_of_its_own_pipeline_stage():
    assert lagging_rank([0, 0, 5, 5], 10, stages=2) is None
    assert lagging_rank([0, 2, 5, 5], 10, stages=2) == 1


def test_the_slowest_rank_is_named(lab):
    run = lab.train("run", "train.duration=6", "log.every=6", ranks=2, meddle=slow_head_on_rank_1)
    assert run.rows[-1]["throughput/slowest_rank"] == 1

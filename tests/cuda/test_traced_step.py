"""`make test-cuda`: what can be known of the GPU path without a GPU. None of it is a measurement of one."""

import itertools
import os
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from olmo_train import RunConfig, Trainer
from olmo_train.job import world
from olmo_train.job.cards import CARDS
from olmo_train.plan.estimate import memory_estimate
from olmo_train.plan.setup import peak_bytes
from olmo_train.plan.traffic import traffic_estimate
from olmo_train.tools.planner import rank_plans
from olmo_train.tools.preflight import Cluster
from tests.cuda.fake_job import DEVICES, HostSync, config_tree, in_new_process, insert_card, trace

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
MASKING = ("data.document_masking=true", "data.eos_token_id=0")
SHALLOW = ("model.n_layers=4", "train.micro_batch_size=1")
FSDPS_SUMS = ("train.same_bits=false", "guard.audit_every=null")
OUR_RULE = "train.kernels=[]"  # The estimate is for our own delta rule. With fla the peak is lower.
PIPELINES_WITHIN = 1.25  # The estimate errs higher for an early stage.
in_ci = pytest.mark.in_ci
GRID = [*itertools.product(["olmo2-1b", "olmo2-7b", "olmo2-13b"], DEVICES, [8, 64, 512])]
GRID += [("olmo-1b", "mi250x", 64), ("olmo-7b", "a100-40gb", 64), ("llama-3.1-8b", "a100-80gb", 512)]
JOBS = [pytest.param(*job, marks=[in_ci] * (job == ("olmo2-7b", "a100-40gb", 64))) for job in GRID]


def check_step(model, card, ranks, *overrides, within=1.15, bytes_within=0.01, rank=0, **options):
    """A device mismatch or a host sync raises in `trace`. This checks the memory and the traffic."""
    traced = trace(model, card, ranks, *overrides, rank=rank, **options)
    config, setup = traced.config, traced.setup
    stage = rank * setup.layout.pipeline // ranks
    estimate = sum(memory_estimate(config, setup, stage).values())
    print(f"{model} on {ranks} × {card}, {setup}: peak {traced.peak / 1e9:.1f} GB, estimate {estimate / 1e9:.1f} GB")
    assert max(traced.peak, traced.start_up_peak) < CARDS[card].memory_bytes, "the peak is over the card's memory"
    assert traced.peak <= estimate, "the peak is over the estimate"
    assert estimate < within * traced.peak
    chosen = {"shard_size": setup.shards, "micro_batch_size": setup.micro_batch_size}
    assert traced.checked | chosen | {"memory_bytes": peak_bytes(config, setup)} == traced.checked

    sent = {"device": 0, "node": 0}
    for group, size in traced.sent.items():
        on_this_node = sum(other // 8 == rank // 8 for other in group)
        sent["device"] += size * (on_this_node > 1)
        sent["node"] += size * (8 // on_this_node) * (on_this_node < len(group))
    assert sent == pytest.approx(traffic_estimate(config, setup, 8, stage), rel=bytes_within, abs=1e6)
    return traced


@pytest.mark.parametrize(("model", "card", "ranks"), JOBS)
def test_a_shipped_config_on_a_preset(model, card, ranks):
    traced = check_step(model, card, ranks)
    assert traced.operators["aten._scaled_dot_product_flash_attention.default"]
    assert bool(traced.operators["aten.addmm.dtype_out"]) == (card != "mi250x")


@pytest.mark.parametrize(
    "options",
    [
        ("optim.name=muon", "guard.spike_factor=4", "log.layer_norms=true", "parallel.strategy=fsdp"),
        ("model.dropout=0.1", "model.attention_dropout=0.1", "train.activation_checkpointing=true"),
        ("train.compile=false", "train.precision=fp32", "model.n_kv_heads=4", "parallel.strategy=ddp"),
        ("parallel.reshard=false", "train.loss_divisor=tokens", "train.deterministic=false"),
        FSDPS_SUMS,
        (*FSDPS_SUMS, "parallel.reshard=false"),
        (*FSDPS_SUMS, "parallel.pipeline=2", "train.global_batch_size=64"),
    ],
    ids=["muon", "dropout", "eager", "unsharded", "FSDP's sums", "FSDP's sums, unsharded", "FSDP's sums, pipeline"],
)
def test_the_other_options(options):
    check_step("olmo2-1b", "a100-80gb", 16, *SHALLOW, *options, within=1.4)


T, C, P = "parallel.tensor=2", "parallel.context=2", "parallel.pipeline=2"
RECOMPUTE = "train.activation_checkpointing=true"
LAYOUTS = {
    "tensor": (0, "parallel.tensor=8", "train.micro_batch_size=4"),
    "tensor, recomputing": (0, "parallel.tensor=4", RECOMPUTE),
    "recomputing half": (0, "train.activation_checkpointing=0.5", "parallel.tensor=2", "train.micro_batch_size=4"),
    "context": (0, "parallel.context=4", "data.seq_len=32768", *MASKING),
    "context, recomputing": (0, "parallel.context=16", "data.seq_len=65536", RECOMPUTE),
    "first stage": (0, "parallel.pipeline=4"),
    "middle stage": (16, "parallel.pipeline=4"),
    "last stage": (24, "parallel.pipeline=4"),
    "interleaved": (0, P, "parallel.interleave=2", "train.global_batch_size=96"),
    "all": (16, T, C, P, "data.seq_len=16384"),
}


@pytest.mark.parametrize("layout", [pytest.param(name, marks=[in_ci] * (name == "all")) for name in LAYOUTS])
def test_the_estimates_for_each_kind_of_parallelism(layout):
    rank, *options = LAYOUTS[layout]
    shape = ("model.n_layers=12", "train={global_batch_size: 32, micro_batch_size: 1}")
    within = PIPELINES_WITHIN if "stage" in layout else 1.15
    check_step("olmo2-7b", "a100-80gb", 32, *shape, *options, rank=rank, within=within, bytes_within=0.05)


EXPERTS = {
    "looped": ("a100-80gb", "train.kernels=[]"),
    "triton": ("a100-80gb", "optim.name=muon"),
    "grouped": ("h100", "optim.name=muon", "model.moe.bias_rate=0.001"),
    "eager": ("h100", "train.compile=false"),
    "spread": ("mi250x", "parallel.expert=8"),
    "spread, recomputing": ("h100", "parallel.expert=16", RECOMPUTE, "parallel.strategy=fsdp"),
    "tensor": ("h100", T, "model.moe={shared_d_ff: 1024, dense_layers: 1}"),
    "all": ("h100", "parallel.expert=4", T, C, P),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[in_ci] * (name == "spread")) for name in EXPERTS])
def test_experts_wait_for_the_device_only_where_the_docs_say(name):
    card, *options = EXPERTS[name]
    shape = ("model.n_layers=6", "train={global_batch_size: 128, micro_batch_size: 2}")
    traced = check_step("olmoe-1b-7b", card, 32, *shape, *options, within=1.35, bytes_within=0.05)
    setup = traced.setup
    layers = len(setup.layout.stage_layers(traced.config.model)[0])
    passes = layers * setup.micro_batch_count * (1 + setup.recompute)
    assert traced.operators["a wait for the routing"] == passes * (setup.layout.expert > 1 or name == "looped")
    assert bool(traced.operators["aten._grouped_mm.default"]) == (card == "h100")


@pytest.mark.parametrize("options", [(), (T, RECOMPUTE)])
def test_float8(options):
    traced = check_step("olmo2-7b", "h100", 16, *SHALLOW, "train.float8=true", *options, within=1.25)
    assert traced.operators["aten._scaled_mm.default"] >= 2 * 4 * 7 * 3


@pytest.mark.parametrize(
    ("model", "card", "options"),
    [
        ("olmo2-1b", "h100", ("train.float8=true",)),
        ("olmoe-1b-7b", "mi250x", ()),
        ("olmoe-1b-7b", "h100", ("parallel.expert=8",)),
        ("olmo2-1b", "a100-80gb", ("model.attention=gated_deltanet",)),
    ],
)
def test_the_newer_blocks_compile_ahead_of_time(model, card, options):
    traced = trace(model, card, 8, "model.n_layers=1", "train.micro_batch_size=1", *options, with_kernels=True)
    assert all(traced.binaries.values()) and any("silu" in name for name in traced.binaries)


@pytest.mark.parametrize(
    "options",
    [
        MASKING,
        ("train.compile=false",),
        (RECOMPUTE, "data.seq_len=16384"),
        pytest.param((RECOMPUTE, "data.seq_len=16384", "train.compile=false"), marks=in_ci),
    ],
)
def test_a_hybrid(options):
    pattern = "model={n_layers: 4, attention: [gated_deltanet, gated_deltanet, gated_deltanet, softmax_gated_nope]}"
    check_step("olmo2-1b", "a100-80gb", 8, pattern, "train.micro_batch_size=4", *options, OUR_RULE, within=1.35)


@pytest.mark.parametrize(
    "options",
    [
        ("parallel.context=4", *MASKING),
        ("parallel.context=16", RECOMPUTE, "data.seq_len=65536"),
        (T, C, "model.deltanet={n_heads: 60, n_key_heads: 30, value_dim: 96}"),
    ],
    ids=["context", "context, recomputing", "tensor and context, grouped"],
)
def test_a_hybrid_whose_heads_the_context_ranks_do_not_divide(options):
    shape = (*SHALLOW, "data.seq_len=32768", "train.global_batch_size=16")
    traced = check_step("olmo-hybrid-7b", "a100-80gb", 32, *shape, *options, OUR_RULE, within=1.5, bytes_within=0.05)
    assert traced.operators["_c10d_functional.all_to_all_single.default"]


@pytest.mark.parametrize(("model", "within"), [("olmo3-7b", 1.15), ("olmo3-32b", 1.15), ("olmo-hybrid-7b", 1.35)])
@pytest.mark.parametrize("card", ["h100", "mi250x"])
def test_olmo_3_and_the_hybrid_on_a_preset(model, card, within):
    check_step(model, card, 512, OUR_RULE, within=within)


AT_64K = ("data.seq_len=65536", "train.global_batch_size=64")


@pytest.mark.parametrize(
    ("model", "card", "ranks", "options"),
    [
        ("olmo2-32b", "mi250x", 512, AT_64K),
        ("olmo2-32b", "a100-80gb", 512, AT_64K),
        ("llama-3.1-70b", "a100-40gb", 1024, ()),
        ("olmoe-1b-7b", "a100-40gb", 256, ()),
        ("olmo2-7b-64k", "h100", 128, ("load_path=null", "data.eos_token_id=0")),
    ],
)
def test_the_best_plan_for_a_large_model_fits(tmp_path, model, card, ranks, options):
    config = RunConfig.from_dict(config_tree(model, card, options, tmp_path))
    best = rank_plans(config, Cluster(card, ranks).machine, CARDS[card])[0]
    traced = check_step(model, card, ranks, *options, *best.overrides, within=PIPELINES_WITHIN, bytes_within=0.05)
    assert best.memory_bytes == traced.checked["memory_bytes"]


@pytest.mark.parametrize("card", ["a100-80gb", "h100", pytest.param("mi250x", marks=in_ci)])
@pytest.mark.parametrize("kernel", ["flash", "flex"])
def test_a_block_and_the_loss_compile_ahead_of_time(card, kernel):
    options = ("model.n_layers=1", "train.micro_batch_size=1", *(MASKING if kernel == "flex" else ()))
    traced = trace("olmo2-7b", card, 8, *options, with_kernels=True)
    assert all(traced.binaries.values())
    for wanted in ["rms_norm", "silu", "silu_backward|sigmoid", "amax", "round", *(["tem_fused"] * (kernel == "flex"))]:
        assert any(part in name for name in traced.binaries for part in wanted.split("|")), wanted


@in_ci
def test_the_gradient_of_a_norm_before_a_router_is_read_back_after_a_barrier():
    """tests/cuda/compilers.py holds every kernel to that. Without it, an H100 got this one wrong in some rows."""
    model = "model={n_layers: 1, d_model: 256, n_heads: 4, d_ff: 512, norm_position: pre, moe: {n_experts: 8}}"
    traced = trace("olmo2-1b", "h100", 1, model, "data.seq_len=384", "train.global_batch_size=4", *FSDPS_SUMS)
    assert traced.operators["aten._grouped_mm.default"]


def test_start_up_builds_no_mask_of_the_whole_sequence():
    long = ("model.n_layers=1", "data.seq_len=65536", "train.global_batch_size=8", "model.sliding_window=4096")
    traced = trace("olmo2-1b", "a100-80gb", 8, *long, *MASKING)
    assert traced.start_up_peak < 65536**2 and traced.peak <= sum(traced.checked["memory_parts"].values())


def settings_when_nccl_starts(config):
    insert_card("h100")

    def start(backend, *_, **__):
        allocator = torch._C._accelerator_getAllocatorSettings()
        raise SystemExit((backend, torch.are_deterministic_algorithms_enabled(), dict(os.environ), allocator))

    with patch.object(dist, "init_process_group", start), pytest.raises(SystemExit) as stopped:
        world._world = None
        Trainer(config)
    return stopped.value.code


@in_ci
@pytest.mark.parametrize("deterministic", [True, False])
def test_determinism_and_the_allocator_are_set_before_nccl_starts(lab, deterministic):
    config = lab.config(f"train.deterministic={deterministic}")
    backend, is_deterministic, environment, allocator = in_new_process("h100", settings_when_nccl_starts, config)
    assert (backend, is_deterministic, allocator) == ("nccl", deterministic, "expandable_segments:True")
    assert (environment.get("NCCL_NVLS_ENABLE") == "0") == deterministic


@contextmanager
def in_the_forward_pass(fault, trainer):
    held = []
    trainer.model.norm.register_forward_hook(lambda module, inputs, out: held.append(FAULTS[fault][0](out)))
    yield


FAULTS = {
    "a tensor on the host": (lambda x: x + torch.ones(x.shape[-1]), RuntimeError, "two different devices|same device"),
    "a value that is read": (lambda x: x.sum().item(), HostSync, "_local_scalar_dense"),
    "a blocking copy": (lambda x: torch.tensor([1.0, 2.0], device=x.device), HostSync, "_to_copy"),
    "indexing by a mask": (lambda x: x[x > 0], HostSync, "index"),
    "a wait for the device": (lambda x: torch.cuda.synchronize(), HostSync, "stream or an event"),
    "a leak": (lambda x: x.new_empty(10**9), AssertionError, "over the estimate"),
    "a large leak": (lambda x: x.new_empty(3 * 10**10), AssertionError, "over the card's memory"),
}


@in_ci
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(fault):
    _, kind, message = FAULTS[fault]
    options = ("model.n_layers=1", "train.micro_batch_size=1", "train.compile=false")
    with pytest.raises(kind, match=message):
        check_step("olmo2-1b", "a100-80gb", 8, *options, meddle=partial(in_the_forward_pass, fault))


@contextmanager
def with_a_graph_break(trainer):
    trainer.model.blocks[0].mlp.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    yield


def test_a_planted_block_that_does_not_compile_fails():
    with pytest.raises(RuntimeError, match="graph_break"):
        trace("olmo2-1b", "a100-80gb", 8, "model.n_layers=1", meddle=with_a_graph_break, with_kernels=True)

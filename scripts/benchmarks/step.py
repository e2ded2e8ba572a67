"""Our training step against each peer's model: one architecture, batch, optimizer and precision."""

import sys
import time
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks import limit, measure, peers
from benchmarks.peers import EOS, Peer, Step
from olmo_train import RunConfig, Trainer
from olmo_train.job import hardware
from olmo_train.job.cards import peak_flops
from olmo_train.plan.setup import uses_bf16

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARM_UP_STEPS = 2
ROUND_SECONDS = 2.0
OURS = "olmo_train"
DENSE = "olmo_train, dense with the same active FLOPs"
FLOAT8 = "olmo_train, float8"
RECOMPUTED = "olmo_train, with activation checkpointing"
NOT_DETERMINISTIC = "olmo_train, not deterministic"
Timings = list[tuple[float, int]]  # each round's seconds a step, and its peak bytes


class Shape(NamedTuple):
    d_model: int
    n_layers: int
    n_heads: int
    d_ff: int
    vocab_size: int
    batch: int
    seq_len: int
    n_experts: int = 0  # each of width `d_ff`, with two for a token
    document_lengths: tuple[int, int] | None = None  # the least and the most, for document masking
    is_hybrid: bool = False  # with three Gated DeltaNet layers in four


SHAPES = {
    "body": Shape(512, 8, 8, 1408, 8192, 4, 512),
    "head": Shape(256, 4, 4, 1024, 50304, 8, 512),
    "long": Shape(512, 4, 8, 1408, 8192, 1, 8192, document_lengths=(100, 1500)),
    "hybrid": Shape(512, 4, 8, 1408, 8192, 1, 8192, document_lengths=(100, 1500), is_hybrid=True),
    "moe": Shape(512, 4, 8, 512, 8192, 4, 512, n_experts=16),
    "1b": Shape(2048, 16, 16, 8192, 100352, 4, 4096),
}


def config_tree(shape: Shape, folder: str, precision: str = "auto") -> dict[str, Any]:
    """Defaults throughout, for a run that is long enough for `compile: auto`. The peers have no z-loss."""
    rng, masking = np.random.default_rng(0), {}
    tokens = rng.integers(EOS + 1, shape.vocab_size, size=1 << 20, dtype=np.uint32)
    if shape.document_lengths:
        ends = rng.integers(*shape.document_lengths, size=len(tokens), endpoint=True).cumsum()
        tokens[ends[ends < len(tokens)]], masking = EOS, {"document_masking": True, "eos_token_id": EOS}
    np.save(Path(folder, "tokens.npy"), tokens)

    model = {key: getattr(shape, key) for key in Shape._fields[:5]}
    if shape.n_experts:
        model["moe"] = {"n_experts": shape.n_experts, "top_k": 2}
    if shape.is_hybrid:
        model["attention"] = ["gated_deltanet"] * 3 + ["softmax"]
    return {
        "save_folder": f"{folder}/run",
        "model": model,
        "data": {"paths": [f"{folder}/tokens.npy"], "seq_len": shape.seq_len} | masking,
        "train": {"duration": 100_000, "global_batch_size": shape.batch, "precision": precision},
    }


def peers_for(shape: Shape) -> list[Peer]:
    """Return every form in which a peer can run this shape here."""
    forms = [Peer("transformers", compiled) for compiled in (False, True)]
    if shape.n_experts:
        forms += [form._replace(grouped=True) for form in forms]
    if shape.document_lengths:
        by_document = [form._replace(by_document=True) for form in forms]
        if shape.is_hybrid:  # Without fla-core, its state would pass from one document to the next.
            return by_document[:1]  # Compiling unrolls its loop over chunks, anew for each length.
        # OLMo-core masks documents only with the flash-attn package.
        return [*forms, *by_document, *(form._replace(library="olmo-core") for form in by_document)]

    if DEVICE.type == "cuda" or not shape.n_experts:  # OLMo-core's experts are Triton kernels.
        forms += [Peer("olmo-core", compiled) for compiled in (False, True)]
    if DEVICE.type == "cuda" and find_spec("liger_kernel"):
        forms.append(Peer("olmo-core", compiled=True, fused_loss=True))
    return forms


_step: Step


def _start(name: str | Peer, tree: dict[str, Any]) -> None:
    global _step
    config = RunConfig.from_dict(tree)
    config.train.float8 = name == FLOAT8
    config.train.deterministic = name != NOT_DETERMINISTIC
    if name == RECOMPUTED:
        config.train.activation_checkpointing = True
    if name == DENSE:
        config.model = replace(config.model, moe=None, d_ff=config.model.moe.top_k * config.model.expert_width)
    _step = peers.step_of(name, config, DEVICE) if isinstance(name, Peer) else Trainer(config).train_step
    for _ in range(WARM_UP_STEPS):
        _step()
    measure.forget_peak()


def _time_round() -> tuple[float, int]:
    """Seconds a step, and the peak memory since the warm-up."""
    began, steps = hardware.Mark(DEVICE), 0
    deadline = time.perf_counter() + ROUND_SECONDS
    while steps < 2 or time.perf_counter() < deadline:
        _step()
        steps += 1
    (ended := hardware.Mark(DEVICE)).wait()
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else measure.resident_bytes()
    return ended.seconds_since(began) / steps, peak


def _time_rounds(names: list[str | Peer], tree: dict[str, Any], rounds: int) -> dict[str | Peer, Timings]:
    results: dict[str | Peer, Timings] = {name: [] for name in names}
    with ExitStack() as stack:
        processes = {}
        for number in range(rounds):
            for name in list(results):
                print(f"round {number + 1}: {name}", file=sys.stderr)
                try:
                    if name not in processes:
                        processes[name] = stack.enter_context(measure.new_process())
                        processes[name].submit(_start, name, tree).result()
                    results[name].append(processes[name].submit(_time_round).result())
                except torch.OutOfMemoryError:
                    print(f"{name} does not fit in memory", file=sys.stderr)
                    del results[name]
                if DEVICE.type == "cuda":  # The card has room for one at a time.
                    processes.pop(name).shutdown()
    return results


def race(names: list[str | Peer], shape: Shape, tree: dict[str, Any], rounds: int) -> dict[str, measure.Row]:
    """Return a row for each contender that fits in memory."""
    peak = peak_flops(measure.in_new_process(hardware.device_name, DEVICE)) if DEVICE.type == "cuda" else None
    flops, rows = RunConfig.from_dict(tree).model.flops_per_token(shape.seq_len), {}
    for name, results in _time_rounds(names, tree, rounds).items():
        rates = [shape.batch * shape.seq_len / seconds for seconds, _ in results]
        rows[str(name)] = row = {"name": str(name)} | measure.spread("tokens_per_second", rates)
        achieved = row["tokens_per_second"] * flops
        row |= {"tflops": achieved / 1e12, "mfu": peak and achieved / peak}
        row |= {"peak_memory_gb": max(size for _, size in results) / 1e9, "rates": rates}
    return rows


def product_seconds(tree: dict[str, Any]) -> float:
    config = RunConfig.from_dict(tree)
    keys_seen = peers.positions(peers.batches(config).flatten(0, 1)) + 1
    return limit.product_seconds(config, keys_seen.double().mean().item(), DEVICE)


def _compare(name: str, precision: str, rounds: int) -> measure.Row:
    shape = SHAPES[name]
    names: list[str | Peer] = [OURS, *peers_for(shape)]
    names += [DENSE] if shape.n_experts else []
    names += [RECOMPUTED] if shape.document_lengths else []
    names += [NOT_DETERMINISTIC] if DEVICE.type == "cuda" else []
    names += [FLOAT8] if DEVICE.type == "cuda" and measure.in_new_process(hardware.has_float8, DEVICE) else []
    with TemporaryDirectory() as folder:
        rows = race(names, shape, tree := config_tree(shape, folder, precision), rounds)
        least_seconds = measure.in_new_process(product_seconds, tree)
    rates = {contender: row.pop("rates") for contender, row in rows.items()}
    fastest = max((one for one in rows if not one.startswith(OURS)), key=lambda peer: rows[peer]["tokens_per_second"])
    ratios = {
        "float8_speedup": (FLOAT8, fastest),
        "not_deterministic_speedup": (NOT_DETERMINISTIC, fastest),
        "recomputed_speedup": (RECOMPUTED, fastest),
        "time_over_dense": (DENSE, OURS),
        "time_over_not_deterministic": (NOT_DETERMINISTIC, OURS),
    }
    best_seconds = shape.batch * shape.seq_len / max(rates[OURS])
    return {
        "shape": name,
        "precision": precision,
        "speedup": measure.median_ratio(rates[OURS], rates[fastest]),
        "memory_ratio": rows[OURS]["peak_memory_gb"] / rows[fastest]["peak_memory_gb"],
        "fastest_peer": fastest,
        "limit_share": least_seconds / best_seconds,  # Both are the best that was seen.
        **{key: measure.median_ratio(rates[a], rates[b]) for key, (a, b) in ratios.items() if a in rates},
        "contenders": list(rows.values()),
    }


def run(args: Namespace) -> list[measure.Row]:
    precision = "bf16" if uses_bf16(args.precision, hardware.has_native_bf16(DEVICE)) else "fp32"
    from benchmarks import distill, ranks  # They import this module.

    on_a_cpu = ["body", "head", "long", "hybrid", "moe", "distill", "ranks"]
    shapes = args.shape or (["1b"] if DEVICE.type == "cuda" else on_a_cpu)
    own_comparisons = {"distill": distill.compare, "ranks": ranks.compare}
    return [own_comparisons.get(name, partial(_compare, name))(precision, args.rounds) for name in shapes]

"""Our whole trainer against OLMo-core's, on two CPU ranks with FSDP and two micro-batches a rank.

Each contender is a torchrun job of this file. After a round, each of its ranks prints a line and waits for a byte.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks import measure, peers, step
from olmo_train import Callback, RunConfig, Trainer, register
from olmo_train.job.network import keep_gloo_from_spinning

SHAPE = step.SHAPES["body"]
RANKS, MICRO_BATCHES = 2, 2
ROUND_STEPS = 5  # One of them is logged.
SAME_BITS = f"{step.OURS}, same bits"
PEERS = ["olmo-core, eager", "olmo-core, compiled"]
# We keep the weights whole through a step, and DDP is its way to do so. In bf16 it would round the optimizer's too.
PEERS_IN_FP32 = [f"{peer}, ddp" for peer in PEERS]


class Rounds:
    """A rank's side. A trainer calls `tick` once a step, just before the update."""

    def __init__(self) -> None:
        self._replies = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._steps, self._began = 0, time.perf_counter()

    def tick(self) -> None:
        self._steps += 1
        if self._steps % ROUND_STEPS != step.WARM_UP_STEPS:
            return
        self._replies.write(json.dumps([time.perf_counter() - self._began, measure.resident_bytes()]) + "\n")
        self._replies.flush()
        measure.forget_peak()
        if not os.read(0, 1):
            os._exit(0)  # Either trainer would take a signal for a request to save.
        self._began = time.perf_counter()


def _fit_ours(tree: dict[str, Any], rounds: Rounds) -> None:
    @register("callback", "rounds")
    class Tick(Callback):
        def before_update(self, trainer: Trainer) -> None:
            rounds.tick()

    Trainer(RunConfig.from_dict(tree | {"callbacks": [{"name": "rounds"}]})).fit()


def _fit_olmo_core(config: RunConfig, name: str, rounds: Rounds) -> None:
    from olmo_core import data, optim, train
    from olmo_core.config import DType
    from olmo_core.distributed.parallel import DataParallelType
    from olmo_core.train import callbacks, train_module

    class Tick(callbacks.Callback):
        def pre_optim_step(self) -> None:
            rounds.tick()

    peers.share_our_settings()
    keep_gloo_from_spinning()
    train.prepare_training_environment(backend="gloo", shared_filesystem=True)
    ours, adamw, seq_len, folder = config.model, config.optim, config.data.seq_len, config.save_folder
    model = peers.olmo_core_model(config)
    assert model.num_params == ours.n_parameters
    if "compiled" in name:
        model.apply_compile()  # Its own `compile_model` does this only on a GPU.
    dtype = DType.bfloat16 if config.train.precision == "bf16" else DType.float32
    strategy = DataParallelType.ddp if name in PEERS_IN_FP32 else DataParallelType.fsdp
    module = train_module.TransformerTrainModuleConfig(
        rank_microbatch_size=config.train.micro_batch_size * seq_len,
        max_sequence_length=seq_len,
        optim=optim.AdamWConfig(
            lr=adamw.lr, betas=tuple(adamw.betas), eps=adamw.eps, weight_decay=adamw.weight_decay, fused=True
        ),
        max_grad_norm=adamw.max_grad_norm,
        dp_config=train_module.TransformerDataParallelConfig(name=strategy, param_dtype=dtype),
    ).build(model)
    dataset = data.NumpyFSLDatasetConfig(
        paths=[str(Path(config.data.paths[0]).with_suffix(".raw"))],
        dtype=data.NumpyDatasetDType.uint32,
        sequence_length=seq_len,
        tokenizer=data.TokenizerConfig(vocab_size=ours.vocab_size, eos_token_id=step.EOS, pad_token_id=step.EOS),
        work_dir=f"{folder}/work",
    ).build()
    loading = data.NumpyDataLoaderConfig(global_batch_size=config.train.global_batch_size * seq_len, seed=config.seed)
    train.TrainerConfig(
        save_folder=folder,
        max_duration=train.Duration.steps(config.train.duration),
        metrics_collect_interval=config.log.every,
        no_checkpoints=True,
        callbacks={"rounds": Tick()},
    ).build(module, loading.build(dataset, dp_process_group=module.dp_process_group)).fit()


def _fit(name: str, tree: dict[str, Any]) -> None:
    if name.startswith(step.OURS):
        tree["train"]["same_bits"] = name == SAME_BITS
        _fit_ours(tree, Rounds())
    else:
        _fit_olmo_core(RunConfig.from_dict(tree), name, Rounds())


@contextmanager
def _launch(name: str, tree: dict[str, Any]) -> Iterator[subprocess.Popen[bytes]]:
    """Yield a job that has warmed up, and is suspended."""
    torchrun = ["torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}", "--monitor-interval=2"]
    own_folder = {"save_folder": f"{tree['save_folder']}/{name}"}
    command = [sys.executable, "-m", *torchrun, "-m", "benchmarks.ranks", name, json.dumps(tree | own_folder)]
    threads = str(max(1, torch.get_num_threads() // RANKS))
    environment = os.environ | {"OMP_NUM_THREADS": threads, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as job:
        try:
            _finish_round(job)
            yield job
        finally:
            for rank in psutil.Process(job.pid).children():
                rank.resume()  # It finds its input closed, and ends.


def _finish_round(job: subprocess.Popen[bytes]) -> tuple[float, int]:
    """Return the slower rank's seconds and the larger one's peak memory. Suspend both, as an idle gloo group polls."""
    lines = [job.stdout.readline() for _ in range(RANKS)]
    if not all(lines):
        raise SystemExit(f"{job.args[-2]} failed")
    for rank in psutil.Process(job.pid).children():
        rank.suspend()
    seconds, peaks = zip(*map(json.loads, lines), strict=True)
    return max(seconds), max(peaks)


def _time_rounds(names: list[str], tree: dict[str, Any], rounds: int) -> dict[str, list[tuple[float, int]]]:
    results: dict[str, list[tuple[float, int]]] = {name: [] for name in names}
    with ExitStack() as stack:
        jobs = {name: stack.enter_context(_launch(name, tree)) for name in results}
        for number in range(rounds):
            for name, job in jobs.items():
                print(f"round {number + 1}: {name}", file=sys.stderr)
                for rank in psutil.Process(job.pid).children():
                    rank.resume()
                job.stdin.write(bytes(RANKS))
                results[name].append(_finish_round(job))
    return results


def compare(precision: str, rounds: int) -> measure.Row:
    """Return the `ranks` row. Its rates are of both ranks together, and its memory is one rank's."""
    if step.DEVICE.type != "cpu":
        raise SystemExit("the ranks shape runs on CPUs; set CUDA_VISIBLE_DEVICES to nothing")
    with TemporaryDirectory() as folder:
        tree = step.config_tree(SHAPE, folder, precision) | {"log": {"every": ROUND_STEPS}}
        tree["checkpoint"] = {"every": None}
        tree["train"]["micro_batch_size"] = SHAPE.batch // (RANKS * MICRO_BATCHES)
        tokens = Path(tree["data"]["paths"][0])
        np.load(tokens).tofile(tokens.with_suffix(".raw"))  # OLMo-core would read a header as tokens.
        forms = PEERS + PEERS_IN_FP32 if precision == "fp32" else PEERS
        results = _time_rounds([step.OURS, SAME_BITS, *forms], tree, rounds)
        least_seconds = measure.in_new_process(step.product_seconds, tree)
        flops = RunConfig.from_dict(tree).model.flops_per_token(SHAPE.seq_len)
    step_tokens, rates, rows = SHAPE.batch * SHAPE.seq_len, {}, {}
    for name, timed in results.items():
        rates[name] = [ROUND_STEPS * step_tokens / seconds for seconds, _ in timed]
        rows[name] = row = {"name": name} | measure.spread("tokens_per_second", rates[name])
        row |= {"tflops": row["tokens_per_second"] * flops / 1e12, "mfu": None}
        row |= {"peak_memory_gb": max(size for _, size in timed) / 1e9}
    fastest = max(forms, key=lambda peer: rows[peer]["tokens_per_second"])
    return {
        "shape": "ranks",
        "precision": precision,
        "speedup": measure.median_ratio(rates[step.OURS], rates[fastest]),
        "memory_ratio": rows[step.OURS]["peak_memory_gb"] / rows[fastest]["peak_memory_gb"],
        "fastest_peer": fastest,
        "limit_share": least_seconds * max(rates[step.OURS]) / step_tokens,
        "same_bits_time": measure.median_ratio(rates[step.OURS], rates[SAME_BITS]),
        "contenders": list(rows.values()),
    }


if __name__ == "__main__":
    _fit(sys.argv[1], json.loads(sys.argv[2]))

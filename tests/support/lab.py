"""A tiny corpus and config to train on, and readers for what a run leaves."""

import json
from contextlib import nullcontext
from functools import cache

import numpy as np
import safetensors.torch
import torch

from olmo_train import RunConfig, Trainer
from olmo_train.storage import locate
from tests.support.ranks import ROOT, on_ranks

SHARED = ROOT.parent / "shared"
LOSS, NORM, RATE = "train/CrossEntropyLoss", "optim/total_grad_norm", "optim/learning_rate_group0"
# The relative bound between runs that sum in different orders, which also differ from CPU to CPU. Moving each
# initial weight by one fp32 step moves a later gradient norm by up to a tenth of this.
ROUNDING = 5e-5
# 257 rows make the shards uneven. 70 samples put the end of an epoch inside step 6.
# These weights always fit whole, so `reshard: auto` would leave untested what a large model needs.
# With the default init, rounding would grow a thousandfold in 20 steps, in a plain loop too.
CONFIG = """
model: {d_model: 32, n_layers: 2, n_heads: 4, n_kv_heads: 2, d_ff: 44, vocab_size: 257, init: {std: 0.1}}
data: {paths: ["FOLDER/tokens/*.npy"], dtype: uint16, seq_len: 32}
train: {duration: 12, global_batch_size: 12, precision: fp32}
optim: {lr: 1e-2, schedule: {warmup: 2}}
parallel: {reshard: true}
checkpoint: {every: 4}
log: {every: 1}
"""


def write_tokens(file, count, seed=0, dtype="uint16"):
    """A random walk, which a model can learn something about."""
    tokens = (np.random.default_rng(seed).integers(1, 5, count).cumsum() % 257).astype(dtype)
    file.parent.mkdir(parents=True, exist_ok=True)
    tokens.tofile(file)
    return tokens


def fit(config, meddle=None):
    """`meddle(trainer)` is a context manager in which the run happens."""
    trainer = Trainer(config)
    with meddle(trainer) if meddle else nullcontext():
        return trainer.fit()


def first_samples(trainer, count):
    samples = trainer.stream.samples(range(count))
    return torch.tensor(np.array([sample.read(trainer.stream.read_options).tokens for sample in samples], np.int64))


class Run:
    def __init__(self, folder):
        self.folder = locate(folder)

    def __str__(self):
        return self.folder.url

    @property
    def rows(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read().splitlines()]

    def column(self, key):
        return [row[key] for row in self.rows if key in row]

    @property
    def steps(self):
        """Every step folder, complete or not."""
        return sorted(int(name[4:]) for name in self.folder.children() if name.startswith("step"))

    def manifest(self, step=None):
        return json.loads((self.folder / f"step{self.steps[-1] if step is None else step}/manifest.json").read())

    def tensors(self, step=None, kind="model"):
        """Read as docs/checkpoint-format.md says, with the safetensors library and none of our code."""
        manifest = self.manifest(step)
        folder, tensors = self.folder / f"step{manifest['progress']['step']}", {}
        load = cache(lambda rank: safetensors.torch.load((folder / f"{kind}-{rank:05d}.safetensors").read()))
        for name, stored in manifest["tensors"][kind].items():
            for piece in manifest["splits"][stored["split"]]:
                values = load(piece["rank"])[name]
                box = tuple(
                    slice(start, start + size) for start, size in zip(piece["offsets"], piece["shape"], strict=True)
                )
                tensors.setdefault(name, values.new_zeros(stored["shape"]))[box] = values
        return tensors


def contents(folder):
    """Every file and folder under `folder`, with each file's bytes."""
    children = folder.children().items()
    return {name: contents(folder / name) if is_folder else (folder / name).read() for name, is_folder in children}


def assert_identical(run, other):
    for key in ("step", LOSS, NORM, RATE):
        assert run.column(key) == other.column(key), key
    assert_same_state(run, other)


def assert_same_state(run, other):
    for kind in ("model", "optim"):
        torch.testing.assert_close(run.tensors(kind=kind), other.tensors(kind=kind), rtol=0, atol=0)


def assert_close(run, other, tolerance=1e-4):
    """Allows for rounding, and for `tolerance` more: Adam turns rounding in a tiny gradient into a whole update."""
    assert run.column("step") == other.column("step")
    assert run.column(RATE) == other.column(RATE)
    for key in (LOSS, NORM):
        np.testing.assert_allclose(run.column(key), other.column(key), rtol=ROUNDING, atol=tolerance, err_msg=key)


class Lab:
    def __init__(self, folder):
        self.folder, self.file = folder, folder / "config.yaml"
        self.file.write_text(CONFIG.replace("FOLDER", str(folder)))
        write_tokens(folder / "tokens/a.npy", 40 * 32 + 5, seed=1)
        write_tokens(folder / "tokens/b.npy", 30 * 32, seed=2)

    def run(self, name):
        return Run(name if "://" in name else self.folder / name)

    def arguments(self, name, *overrides):
        return [str(self.file), f"save_folder={self.run(name)}", *overrides]

    def config(self, *overrides, name="run"):
        return RunConfig.load(self.file, self.arguments(name, *overrides)[1:])

    def train(self, name, *overrides, ranks=1, meddle=None):
        on_ranks(ranks, fit, self.config(*overrides, name=name), meddle)
        return self.run(name)

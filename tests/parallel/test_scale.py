"""The 7B step as one rank of a large job, on torch's fake process group and with fake tensors."""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from olmo_train import RunConfig
from olmo_train.checkpoint.progress import Progress
from olmo_train.data.loader import Batch
from olmo_train.model import init
from olmo_train.model.config import chunk_tokens
from olmo_train.optim.optimizer import Optimizer
from olmo_train.parallel import shard
from olmo_train.parallel.cards import CARDS
from olmo_train.parallel.world import Hosts, World
from olmo_train.train import estimate
from olmo_train.train.guard import Guard
from olmo_train.train.setup import Setup
from olmo_train.train.step import TrainStep

# At 1,024 ranks both presets give the same layout, so the smaller card speaks for both.
JOBS = [("a100-40gb", 64), ("mi250x", 64), ("a100-40gb", 1024)]


def one_rank(card, size):
    """Returns the peak bytes of a step, their estimate, and the work of starting up.

    Fake tensors cannot run compiled blocks, so this is the uncompiled step, which keeps more.
    """
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from olmo_train.config import read_config
    from olmo_train.yaml_text import merge

    config = RunConfig.from_dict(merge(read_config(f"hardware/{card}"), read_config("olmo2-7b")))
    dist.init_process_group("fake", store=FakeStore(), rank=size - 1, world_size=size)
    world = World(size - 1, size, 8, torch.device("cpu"), Hosts(), Hosts())
    mesh = shard.make_mesh(config.parallel, world)
    share = config.train.global_batch_size // size
    mode = estimate.Mode("cuda", True, False, config.parallel.shards(size, 8))
    micro, mode = estimate.fit_to_memory(config, share, mode, CARDS[card].memory_bytes)
    work = Counter()

    def draw_block(seed, name, block, columns, cutoff):
        work["values drawn"] += init.BLOCK_ROWS * columns
        return np.zeros((init.BLOCK_ROWS, 1), np.float32)

    with FakeTensorMode(allow_non_fake_inputs=True):
        with (
            patch.object(shard, "materialise", lambda m: m.reset_parameters()),
            patch.object(init, "draw_block", draw_block),
        ):
            model = shard.build_model(
                config.model, 0, mesh, world.device, dtype=torch.bfloat16, recompute=mode.recompute
            )
        optimizer = Optimizer(config.optim, model.named_parameters(), torch.bfloat16)
        setup = Setup(torch.bfloat16, False, mode.recompute, mode.shards, micro)
        step = TrainStep(config, setup, world, model, optimizer, Guard(config.guard, None, world.device), None)
        step.loss.chunk = chunk_tokens(config.model.n_logits, "cuda")
        for parameter in model.parameters():  # As an earlier micro-batch would have left them.
            parameter.grad = torch.zeros_like(parameter)
        batch = Batch(np.zeros((micro, config.data.seq_len), int), np.zeros(micro, int), np.zeros(micro, bool))
        tracker = MemTracker()
        tracker.track_external(*model.parameters(), *(p.grad for p in model.parameters()))
        tracker.track_external(*(moment for state in optimizer.state.values() for moment in state.values()))
        tracker._mod_tracker.register_user_hooks = lambda *_: None  # Its figures by module allow one pass only.
        with tracker:
            step(batch, Progress(), 1e-4, 1.0, {})
    dist.destroy_process_group()
    peak = tracker.get_tracker_snapshot("peak")[world.device]["Total"]
    return peak, sum(estimate.memory_estimate(config, micro, mode).values()), work


@pytest.fixture(scope="module")
def measured():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return {job: process.submit(one_rank, *job).result() for job in JOBS}


@pytest.mark.parametrize(("card", "size"), JOBS)
def test_a_rank_fits_its_card_as_the_estimate_says(measured, card, size):
    peak, estimated, _ = measured[card, size]
    assert peak < estimate.USABLE_FRACTION * CARDS[card].memory_bytes
    assert 0.9 < estimated / peak < 1.4


def test_start_up_does_not_grow_with_the_world_size(measured):
    small, large = (measured["a100-40gb", size][2] for size in (64, 1024))
    assert small == large and small["values drawn"] < 1.5 * 7.3e9 / 64

"""Any batch on any number of ranks."""

import random
from unittest.mock import patch

import pytest

from olmo_train import Trainer
from olmo_train.model import init
from olmo_train.plan.batches import micro_batches, rank_share
from olmo_train.storage import LocalLocation
from tests.support.lab import assert_close
from tests.support.meddling import no_compiling_after_the_first_step
from tests.support.ranks import on_ranks


@pytest.mark.ci_only
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (3, ["train.global_batch_size=8"]),
        (4, ["train.global_batch_size=3", "parallel={strategy: hsdp, shard_size: 2}", "optim.name=muon"]),
        (3, ["train.global_batch_size=1", "train.loss_divisor=tokens", "parallel.reshard=false"]),
        (2, ["train={global_batch_size: 13, micro_batch_size: 4}", "data.repetition_filter={max_count: 2}"]),
        (3, ["train={global_batch_size: 7, batch_ramp: [{until: 200, size: 2}]}", "parallel.strategy=ddp"]),
    ],
)
def test_a_batch_that_the_ranks_do_not_divide_follows_one_process(lab, ranks, options):
    one = lab.train("one", *options, "train.micro_batch_size=auto", "parallel.strategy=ddp")
    assert_close(lab.train("many", *options, ranks=ranks), one, tolerance=1e-5)


def test_a_job_that_loses_a_rank_goes_on_and_says_what_is_padding(lab, cli):
    lab.train("run", "train.global_batch_size=8", "train.stop_at=6", ranks=4)
    run = lab.train("run", "train.global_batch_size=8", ranks=3)
    assert_close(run, lab.train("one", "train.global_batch_size=8"), tolerance=1e-5)
    arguments = lab.arguments("padded", "train={global_batch_size: 7, micro_batch_size: 4, duration: 1}")
    for command in ("check", "train"):
        assert "A batch of 7 runs as 8 rows, so 12.5% of the work is padding" in "".join(cli(command, *arguments)[1:])


@pytest.mark.ci_only
def test_a_short_last_micro_batch_is_not_compiled_anew(lab):
    options = ("train={global_batch_size: 7, micro_batch_size: 4, duration: 3}", "model.n_layers=1")
    run = lab.train("compiled", *options, "train.compile=true", meddle=no_compiling_after_the_first_step)
    assert_close(run, lab.train("eager", *options))


def test_every_sample_has_a_row_and_a_prime_share_keeps_large_micro_batches():
    assert micro_batches(73, 1, 8) == (11, 7) and micro_batches(16, 1, 7) == (4, 4)
    chance = random.Random(0)
    for _ in range(500):
        batch, ranks, at_most = chance.randint(1, 300), chance.randint(1, 40), chance.randint(1, 20)
        shares = [rank_share(range(5, 5 + batch), rank, ranks) for rank in range(ranks)]
        split = micro_batches(batch, ranks, at_most)
        assert [index for share in shares for index in share] == list(range(5, 5 + batch))
        assert split.size <= at_most and 0 <= split.rows - max(map(len, shares)) < split.size + split.count
        assert micro_batches(batch, ranks, split.size) == split


def start_up(config):
    """Return the values that this rank drew, the checkpoint's bytes that it read, and the bytes that it holds."""
    drawn, sizes, draw, read = [], [], init.draw_block, LocalLocation.read

    def counted_draw(*arguments):
        drawn.append((values := draw(*arguments)).size)
        return values

    def counted_read(self, *arguments):
        sizes.append(len(data := read(self, *arguments)) * (".safetensors" in self.url))
        return data

    with patch.object(init, "draw_block", counted_draw), patch.object(LocalLocation, "read", counted_read):
        trainer = Trainer(config)
    return sum(drawn), sum(sizes), 3 * sum(parameter.to_local().nbytes for parameter in trainer.model.parameters())


@pytest.mark.parametrize("saved_by", [1, 3])
def test_a_rank_draws_and_reads_little_more_than_its_own_share(lab, saved_by):
    model = "model={d_model: 256, d_ff: 512, n_kv_heads: 4}"
    lab.train("run", model, "train.stop_at=0", ranks=saved_by)
    for drawn, read, held in on_ranks(4, start_up, lab.config(model)):
        assert held / 12 < 1.01 * drawn < 1.2 * held / 12 and held <= read < 1.2 * held

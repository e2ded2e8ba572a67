"""`guard.audit_every` finds the rank whose device computes wrongly."""

import itertools
import socket
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from olmo_train import UserError
from olmo_train.parallel.layout import Layout
from olmo_train.train.step.audit import audit_distance
from tests.support.lab import assert_identical, assert_same_state
from tests.support.layouts import P, T, slow

PLAIN = ("train={same_bits: true, micro_batch_size: 2}", "model.dropout=0.1", "checkpoint={every: 2, keep: 1}")
AUDITED = (*PLAIN, "guard.audit_every=4")
HOST = socket.gethostname()


@contextmanager
def slightly_wrong(rank, trainer):
    """From step 6 on, one rank's device is off by a part in 100,000."""

    def hook(module, inputs, out):
        return out * (1 + 1e-5) if trainer.world.rank == rank and trainer.progress.step >= 6 else out

    trainer.model.norm.register_forward_hook(hook)
    yield


@contextmanager
def one_flipped_bit(rank, nth_pass, trainer):
    """At step 8, in one pass, the lowest bit of one value of a gradient flips."""
    passes = []

    def flip(gradient):
        flipped = gradient.clone()
        flipped.view(torch.int32)[0] ^= 1
        return flipped

    def hook(module, inputs):
        if trainer.world.rank == rank and trainer.progress.step == 8:
            for handle in filter(None, passes):
                handle.remove()
            passes.append(module.weight.register_hook(flip) if len(passes) == nth_pass else None)

    trainer.model.norm.register_forward_pre_hook(hook)
    yield


@pytest.mark.parametrize(
    ("fault", "rank"),
    [
        (partial(slightly_wrong, 1), 1),
        pytest.param(partial(slightly_wrong, 0), 0, marks=slow),
        (partial(one_flipped_bit, 2, 0), 2),  # while it audits another rank
        (partial(one_flipped_bit, 2, 1), 2),  # in its own micro-batch
    ],
)
@pytest.mark.ci_only
def test_a_faulty_rank_is_named_and_the_restart_ends_with_the_healthy_bits(lab, fault, rank):
    with pytest.raises(UserError, match=f"^rank {rank} on {HOST} computes wrongly.* step 8. .* passed one is 4"):
        lab.train("run", *AUDITED, ranks=3, meddle=fault)
    assert lab.run("run").steps == [4]
    assert_identical(lab.train("run", *AUDITED, ranks=2), lab.train("healthy", *PLAIN))


@contextmanager
def unsteady_at(step, trainer):
    """At this step, no pass gives the result of the one before."""
    passes = itertools.count(1)

    def hook(module, inputs, out):
        return out * (1 + 1e-3 * next(passes)) if trainer.progress.step == step else out

    trainer.model.norm.register_forward_hook(hook)
    yield


def fail_an_audit(lab, step, *options):
    with pytest.raises(UserError, match=f"failed the audit at step {step}"):
        lab.train("run", *options, meddle=partial(unsteady_at, step))
    return lab.run("run").steps


@pytest.mark.parametrize("saves", ["checkpoint.every=2", "checkpoint.every=null"])
def test_a_failed_audit_leaves_a_branch_its_origin(lab, saves):
    base = lab.train("base", *AUDITED, "train.stop_at=6")
    assert fail_an_audit(lab, 8, *AUDITED, saves, f"load_path={base}") == [6]
    assert_same_state(lab.train("run", *AUDITED, saves), lab.train("base", *AUDITED))


@pytest.mark.ci_only
def test_a_second_failed_audit_spares_the_checkpoint_that_the_first_left(lab):
    options = (*PLAIN, "train.duration=16", "checkpoint.every=4", "guard.audit_every=5")
    assert fail_an_audit(lab, 15, *options) == [8]
    assert fail_an_audit(lab, 10, *options) == [8]
    assert_identical(lab.train("run", *options), lab.train("healthy", *options))
    assert lab.run("run").steps == [16]


def test_two_ranks_that_disagree_are_both_named(lab):
    with pytest.raises(UserError, match=f"^one of ranks 0-1 on {HOST} computes wrongly"):
        lab.train("run", *AUDITED, ranks=2, meddle=partial(slightly_wrong, 1))


EXPERTS = ("parallel.expert=2", "model.moe={n_experts: 4, top_k: 2, d_ff: 24, bias_rate: 0.01}")


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, ()), (2, EXPERTS), *(pytest.param(4, layout, marks=slow) for layout in [(T,), (P,), EXPERTS])],
)
def test_an_audit_changes_no_bit_of_a_healthy_run(lab, ranks, layout):
    options = (*layout, "train={duration: 3, global_batch_size: 7}")
    audited = lab.train("audited", *PLAIN, "guard.audit_every=2", *options, ranks=ranks)
    assert_identical(audited, lab.train("plain", *PLAIN, *options, ranks=ranks))


@pytest.mark.parametrize(
    ("layout", "distance"),
    [
        (Layout(64, 8), 8),
        (Layout(8, 8), 1),
        (Layout(64, 8, tensor=4), 2),
        (Layout(64, 8, expert=16), 16),
        (Layout(64, 8, context=4, expert=16), 4),
        (Layout(8, 8, expert=8), 0),
    ],
)
def test_the_auditor_is_on_the_next_host_with_experts_of_its_own(layout, distance):
    assert audit_distance(layout, node_size=8) == distance

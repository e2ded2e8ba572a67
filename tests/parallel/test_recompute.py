"""`train.activation_checkpointing: selective` repeats the MLPs' first products and nothing else, and changes no bit."""

from collections import Counter

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from olmo_train import Trainer
from tests.support.lab import assert_close, assert_identical
from tests.support.layouts import EACH_KIND, PAIRS, T, slow

SELECTIVE = "train.activation_checkpointing=selective"
NONE = "train.activation_checkpointing=false"
SHORT = ("train={duration: 2, micro_batch_size: 3}", "model={dropout: 0.1, attention_dropout: 0.1}")
EXPERTS = "model.moe={n_experts: 4, top_k: 2, d_ff: 16, shared_d_ff: 8, dense_layers: 1}"
E = "parallel.expert=2"


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        pytest.param(1, (), id="one rank"),
        pytest.param(1, (EXPERTS, "model.norm_position=pre", "train.precision=bf16"), id="experts"),
        pytest.param(2, (EXPERTS, E), id="spread experts"),
        pytest.param(2, (EXPERTS, T), id="experts, tensor", marks=slow),
        pytest.param(2, ("train.same_bits=true",), id="same_bits"),
        *EACH_KIND,
        *PAIRS,
    ],
)
def test_it_changes_no_bit(lab, ranks, options):
    options = (*SHORT, "model.n_layers=3", *options)
    selective = lab.train("selective", *options, SELECTIVE, ranks=ranks)
    assert_identical(selective, lab.train("none", *options, NONE, ranks=ranks))


@slow
@pytest.mark.parametrize(("ranks", "options"), [(1, ()), (2, (EXPERTS, E))], ids=["dense", "spread experts"])
def test_compiled_it_follows_an_eager_run_that_recomputes_nothing(lab, ranks, options):
    options = ("train.duration=3", *options)
    compiled = lab.train("compiled", *options, SELECTIVE, "train.compile=true", ranks=ranks)
    assert_close(compiled, lab.train("eager", *options, NONE, "parallel.expert=1"))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("norm_position", ["pre", "post"])
def test_it_repeats_two_products_a_block_and_no_attention(lab, norm_position):
    def products_and_attentions(recomputing):
        trainer = Trainer(lab.config(recomputing, f"model.norm_position={norm_position}", "train.precision=bf16"))
        with Operators() as seen:
            trainer.train_step()
        return seen.calls["mm"], seen.calls["banded_attention"]

    products, attentions = products_and_attentions(NONE)
    assert attentions == 2
    assert products_and_attentions(SELECTIVE) == (products + 2 * 2, attentions)


def test_it_is_recorded_kept_by_auto_and_replayed(lab, cli):
    options = ("train={same_bits: true, duration: 4}", "checkpoint.every=2")
    run = lab.train("run", *options, SELECTIVE, "train.stop_at=2")
    assert Trainer(lab.config(*options)).setup.selective
    assert [conditions["recompute"] for conditions in run.manifest()["conditions"]] == ["selective"]

    assert (
        "activation_checkpointing was selective and is now 0" in cli("check", *lab.arguments("run", *options, NONE)).out
    )
    cli("replay", str(run), "--from=0", "--to=2")


def test_a_block_whose_mlp_is_not_known_is_refused(lab, cli):
    options = ("plugins=[examples/value_residual.py]", "model.block=value_residual", SELECTIVE)
    assert "has none that is known" in cli("check", *lab.arguments("run", *options), code=2).err

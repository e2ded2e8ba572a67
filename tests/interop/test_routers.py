"""Routers across the border to transformers: the balance loss's scale, and one expert a token."""

import json

import pytest
from transformers import AutoModelForCausalLM

from olmo_train import Trainer
from olmo_train.interop.hf.config import from_hf
from tests.interop.test_families import TOKENS
from tests.support.lab import LOSS, first_samples

PRE = ("model.norm_position=pre", "model.qk_norm_per_head=true")
BLIND = "the router cannot learn"


@pytest.mark.parametrize("top_k", [1, 3])
def test_the_balance_loss_weighs_the_same_here_and_in_transformers(lab, cli, top_k):
    # With one layer and one sequence, their pooling changes nothing.
    moe = f"model.moe={{n_experts: 4, top_k: {top_k}, balance_loss: 0.07}}"
    options = (*PRE, moe, "model.n_layers=1", "train={global_batch_size: 1, duration: 1}", "optim.lr=0")
    batch = first_samples(Trainer(lab.config(*options, name="unused")), 1)
    run = lab.train("run", *options)
    cli("export", run, out := lab.folder / "hf")

    theirs = AutoModelForCausalLM.from_pretrained(out)
    with_it, without = (theirs(batch, labels=batch, output_router_logits=on).loss.item() for on in (True, False))
    assert run.column("train/BalanceLoss") == pytest.approx([with_it - without], rel=1e-4)
    assert from_hf(json.loads((out / "config.json").read_text()), "there").moe.balance_loss == 0.07


@pytest.mark.parametrize(("score", "ranks"), [("softmax", 1), ("sigmoid", 2)])
def test_upcycling_to_one_expert_a_token_keeps_the_loss_and_the_router_learns(lab, cli, score, ranks):
    dense = lab.train("dense", *PRE, "train.duration=5", "checkpoint={every: 4, keep: 2}")
    moe = f"model.moe={{n_experts: 4, top_k: 1, score: {score}, balance_loss: 0, router_z_loss: 0}}"
    options = (*PRE, moe, "train.duration=5", f"load_path={dense}/step4", f"parallel.expert={ranks}")
    sparse = lab.train("sparse", *options, ranks=ranks)
    assert sparse.column(LOSS) == pytest.approx(dense.column(LOSS)[4:], abs=1e-3)
    assert sparse.column("moe/layer0/idle_experts") == [0]
    assert sparse.tensors(kind="optim")["blocks.0.mlp.router.weight.exp_avg"].abs().max() > 1e-5

    if score == "softmax":
        cli("export", sparse, lab.folder / "hf")
        theirs = AutoModelForCausalLM.from_pretrained(lab.folder / "hf")
        theirs(TOKENS, labels=TOKENS).loss.backward()
        assert theirs.model.layers[0].mlp.gate.weight.grad.norm() > 1e-3


@pytest.mark.parametrize(
    ("options", "learns"),
    [
        (PRE, True),
        ((*PRE, "model.moe.renormalise=true"), False),
        ((), False),
        (("model.moe.shared_d_ff=8",), True),
        (("model.moe.top_k=2",), True),
    ],
)
def test_a_warning_comes_exactly_if_the_router_gets_no_gradient(lab, cli, options, learns):
    moe = "model.moe={n_experts: 4, top_k: 1, balance_loss: 0, router_z_loss: 0}"
    arguments = lab.arguments("run", moe, "model.norm_eps=1e-12", "train.duration=1", *options)
    said = cli("check", *arguments, "--offline")
    assert (BLIND in said.out + said.err) != learns
    assert (BLIND in cli("train", *arguments).err) != learns
    moment = lab.run("run").tensors(kind="optim")["blocks.0.mlp.router.weight.exp_avg"]
    assert (moment.abs().max() > 1e-6) == learns

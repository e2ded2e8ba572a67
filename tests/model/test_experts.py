"""Mixtures of experts: against plain formulas, and the same run under every layout."""

import json
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from olmo_train import Trainer, Transformer, UserError
from olmo_train.model.kernels import grouped
from olmo_train.model.moe import MixtureOfExperts
from olmo_train.optim.muon import orthogonalise
from tests.parallel.test_layouts import assert_same_rows, evaluators
from tests.support.lab import LOSS, ROUNDING, Lab, assert_close, assert_identical, first_samples
from tests.support.layouts import C, P, T, slow
from tests.support.meddling import nan_in, without_generating_code
from tests.support.ranks import on_ranks

E = "parallel.expert=2"
MOE = "model.moe={n_experts: 4, top_k: 2, d_ff: 12, balance_loss: 0.1, router_z_loss: 0.01}"
EVERYTHING = (MOE, "model.n_layers=3", "model.moe={shared_d_ff: 9, dense_layers: 1, score: sigmoid, bias_rate: 0.01}")
# Neither the batch nor the sequence divides, and the ramp begins with ranks that have only padding.
AWKWARD = (*EVERYTHING, "data.seq_len=29", "optim={lr: 3e-3, eps: 1e-4}", "log.layer_norms=true")
AWKWARD += ("train={duration: 20, global_batch_size: 5, batch_ramp: [{until: 58, size: 1}]}",)
LAYOUTS = [
    pytest.param(1, ("train.micro_batch_size=2",), id="micro-batches"),
    pytest.param(3, (), id="fsdp"),
    pytest.param(2, (E, "train.micro_batch_size=2"), id="expert"),
    pytest.param(2, (T,), id="tensor"),
    pytest.param(2, (E, C), id="expert-context"),
    pytest.param(4, (E, "parallel.reshard=false"), id="expert-fsdp", marks=slow),
    pytest.param(4, (E, "parallel.strategy=ddp"), id="expert-ddp", marks=slow),
    pytest.param(4, (E, P, "parallel.interleave=2"), id="expert-pipeline", marks=slow),
    pytest.param(8, (E, T, C, P), id="all", marks=slow),
]


def plain_mixture(layer, moe, x):
    """Every expert on every token, and zero shares for those that were not chosen. Return the logits too."""
    logits = x @ layer.router.weight.T
    scores = logits.sigmoid() if moe.score == "sigmoid" else logits.softmax(-1)
    ranked = scores + (0 if moe.bias_rate is None else layer.balance_bias)
    picked = ranked >= ranked.sort(descending=True).values[..., moe.top_k - 1, None]
    shares = scores * picked / ((scores * picked).sum(-1, keepdim=True) if moe.renormalises else 1)
    matrices = zip(*(weight.chunk(moe.n_experts) for weight in layer.experts.parameters()), strict=True)
    outputs = torch.stack([(F.silu(x @ gate.T) * (x @ up.T)) @ down.T for gate, up, down in matrices], dim=-1)
    return (outputs * shares[..., None, :]).sum(-1) + (layer.shared(x) if moe.shared_d_ff else 0), logits, picked


@pytest.mark.parametrize("by_grouped_kernel", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_a_layer_and_its_gradients_equal_the_plain_formula(lab, monkeypatch, seed, by_grouped_kernel):
    monkeypatch.setattr(grouped, "has_grouped_kernel", lambda weights: by_grouped_kernel)
    rng = np.random.default_rng(seed)
    n_experts = rng.integers(1, 20)  # With few tokens, many get none.
    moe = f"n_experts: {n_experts}, top_k: {rng.integers(min(3, n_experts)) + 1}, d_ff: 12, shared_d_ff: {seed % 2 * 8}"
    moe += f", score: {rng.choice(['softmax', 'sigmoid'])}, renormalise: {seed < 4}, bias_rate: {seed % 3 or None}"
    config = lab.config(f"model.moe={{{moe}}}").model
    torch.manual_seed(seed)
    layer, x = MixtureOfExperts(config), torch.randn(2, rng.choice([1, 3, 5, 40]), 32, requires_grad=True)
    for tensor in layer.state_dict().values():
        tensor.normal_(std=0.2)
    upstream, leaves = torch.randn_like(x), [x, *layer.parameters()]
    outputs = layer(x)[0], plain_mixture(layer, config.moe, x)[0]
    ours, plain = ([out, *torch.autograd.grad(out, leaves, upstream)] for out in outputs)
    torch.testing.assert_close(ours, plain, rtol=1e-5, atol=1e-5)


@contextmanager
def keeping_gradients(kept, trainer):
    def keep():
        kept.update({name: p.grad.full_tensor().clone() for name, p in trainer.model.named_parameters()})

    trainer._step._before_update = keep
    kept["batch"] = first_samples(trainer, 5)
    yield


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_a_step_has_the_losses_gradients_bias_and_muon_update_of_the_plain_formulas(lab, score):
    options = (*EVERYTHING, f"model.moe.score={score}", "optim={name: muon, max_grad_norm: null, weight_decay: 0}")
    options += ("train={stop_at: 1, global_batch_size: 5, micro_batch_size: 3, z_loss: 0}",)  # One row is padding.
    run = lab.train("run", *options, meddle=partial(keeping_gradients, got := {}))
    config, batch = lab.config(*options), got.pop("batch")
    model, moe, balances, zs, loads = Transformer(config.model, config.seed), config.model.moe, [], [], []

    def plain(layer, inputs, output):
        out, logits, picked = plain_mixture(layer, moe, *inputs)
        chances = logits.softmax(-1) if score == "softmax" else F.normalize(logits.sigmoid(), p=1, dim=-1)
        balances.append((4 / 2 * picked.float().mean(1) * chances.mean(1)).sum(-1).mean())
        zs.append(logits.logsumexp(-1).square().mean())
        loads.append((picked.sum((0, 1)), -(chances * chances.log()).sum(-1).mean().item()))
        return out, output[1]

    for block in model.blocks[1:]:
        block.mlp.register_forward_hook(plain)
    loss = F.cross_entropy(model(batch)[:, :-1].flatten(0, 1), batch[:, 1:].flatten())
    parts = {LOSS: loss, "train/BalanceLoss": 0.1 * sum(balances) / 2, "train/RouterZLoss": 0.01 * sum(zs) / 2}
    sum(parts.values()).backward()
    [row], after = run.rows, run.tensors()
    assert {key: row[key] for key in parts} == pytest.approx({key: part.item() for key, part in parts.items()}, 1e-5)
    torch.testing.assert_close(got, {name: p.grad for name, p in model.named_parameters()}, rtol=0, atol=1e-6)
    for layer, (counts, entropy) in enumerate(loads, 1):
        logged = [row[f"moe/layer{layer}/{key}"] for key in ("max_load", "idle_experts", "entropy")]
        assert logged == pytest.approx([counts.max().item() / 80, (counts == 0).sum().item(), entropy], 1e-5)
        torch.testing.assert_close(after[f"blocks.{layer}.mlp.balance_bias"], 0.01 * (80.0 - counts).sign())

    down = model.blocks[1].mlp.experts.down
    each_alone = torch.cat([orthogonalise(gradient[None], torch.float32)[0] for gradient in down.grad.chunk(4)])
    expected = down - 5e-3 * 0.2 * 32**0.5 * each_alone
    torch.testing.assert_close(after["blocks.1.mlp.experts.down"], expected, rtol=0, atol=1e-6)
    assert "blocks.1.mlp.router.weight.exp_avg_sq" in run.tensors(kind="optim")


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("one"))


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_twenty_steps_follow_one_process(lab, one, ranks, layout):
    reference = one.train("awkward", *AWKWARD, *evaluators(one))
    run = lab.train("run", *AWKWARD, *layout, *evaluators(lab), ranks=ranks)
    assert_same_rows(run, reference)
    for key in (key for key in reference.rows[0] if key.startswith("moe/")):
        assert run.column(key) == pytest.approx(reference.column(key), rel=ROUNDING, abs=1e-5)


@slow
@pytest.mark.parametrize(("ranks", "layout"), [LAYOUTS[2], (4, (E, T)), LAYOUTS[-2]])
def test_a_resume_and_a_rollback_are_exact_with_dropout_muon_and_recomputing(lab, ranks, layout):
    options = (*EVERYTHING, *layout, "model.dropout=0.1", "optim.name=muon", "guard.max_bad_steps=1")
    options += ("train={duration: 5, micro_batch_size: 4, activation_checkpointing: true}", "checkpoint.every=2")
    train = partial(lab.train, ranks=ranks, meddle=nan_in(4))
    train("parts", *options, "train.stop_at=3")
    assert_identical(train("parts", *options), whole := train("whole", *options))
    assert whole.rows[-1]["optim/rollbacks"] == 1


@slow
def test_each_layout_goes_on_from_the_checkpoint_of_another(lab):
    options = (*EVERYTHING, "optim={name: muon, lr: 3e-3}", "train.duration=10")
    options += ("train.activation_checkpointing=true", "data.repetition_filter={max_count: 2}")
    layouts = [(4, ("parallel.expert=4",)), (3, ()), (4, (E, T)), (2, (T,)), (8, (E, T))]
    for number, (ranks, layout) in enumerate(layouts, 1):
        run = lab.train("run", *options, *layout, f"train.stop_at={2 * number}", ranks=ranks)
    assert_close(run, lab.train("one", *options, "train.activation_checkpointing=false"), 1e-5)


@contextmanager
def with_tokens_for_the_first_experts_alone(trainer):
    for block in trainer.model.blocks:
        block.mlp.balance_bias[:2] = 9
    yield


def graphs_after_each_step(config):
    trainer, graphs = Trainer(config), []
    for step in range(4):
        if step == 3:
            with_tokens_for_the_first_experts_alone(trainer).__enter__()
        with without_generating_code(trainer):
            loss = trainer.train_step().read()["loss"][0]
        graphs.append((loss, torch._dynamo.utils.counters["stats"]["unique_graphs"]))
    return graphs


def test_a_rank_that_gets_no_token_is_fine(lab):
    train = partial(lab.train, meddle=with_tokens_for_the_first_experts_alone)
    options = (MOE, "model.moe.bias_rate=0", "train.duration=3", "optim.name=muon")
    assert_close(run := train("run", *options, E, ranks=2), train("one", *options), 1e-5)
    assert run.column("moe/layer1/idle_experts") == [2, 2, 2]


@slow
@pytest.mark.parametrize(("ranks", "layout"), [(1, ()), (2, (E, "train.activation_checkpointing=true"))])
def test_compiled_it_learns_the_same_and_never_compiles_again(lab, ranks, layout):
    options = (MOE, "model.moe.bias_rate=0.01", "optim.lr=1e-3")
    eager = [loss for loss, _ in graphs_after_each_step(lab.config(*options))]
    for steps in on_ranks(ranks, graphs_after_each_step, lab.config(*options, *layout, "train.compile=true")):
        losses, graphs = zip(*steps, strict=True)
        assert list(losses) == pytest.approx(eager, rel=ROUNDING) and graphs[0] == graphs[-1] > 0


@pytest.mark.parametrize(("ranks", "options"), [(1, ()), (2, (E, "model.moe={shared_d_ff: 8, dense_layers: 1}"))])
def test_a_dense_checkpoint_starts_experts_with_the_same_loss(lab, ranks, options):
    dense = lab.train("dense", "train.duration=8")
    start = (f"load_path={dense}/step4", "model.moe={n_experts: 4, top_k: 2}", "train.duration=8")
    sparse = lab.train("sparse", *start, *options, ranks=ranks)
    assert sparse.column(LOSS)[0] == pytest.approx(dense.column(LOSS)[4], rel=ROUNDING)
    first, second, *_ = sparse.tensors()["blocks.1.mlp.experts.up"].chunk(4)
    assert not torch.equal(first, second)
    for wrong, named in {"d_ff=8": "must be theirs, 44", "renormalise=false": "renormalise: true"}.items():
        with pytest.raises(UserError, match=named):
            lab.train("refused", *start, f"model.moe.{wrong}")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ((E,), "parallel.expert needs model.moe"),
        ((MOE, "parallel.expert=3"), "must divide model.moe.n_experts (4). The nearest layouts"),
        ((MOE, "parallel.expert=4", T), "must divide the 2 data × context ranks"),
        ((MOE, "model.moe.top_k=5"), "model.moe.top_k (5) is above"),
        ((MOE, "model.moe.dense_layers=2"), "dense_layers must be below"),
    ],
)
def test_what_cannot_work_is_refused_by_name(lab, cli, options, named):
    assert named in cli("check", *lab.arguments("run", *options), "--offline", "--devices=4", code=2).err


def test_check_and_the_planner_know_olmoe(cli):
    facts = json.loads(cli("check", "olmoe-1b-7b", "--offline", "--json", "--card=h100", "--devices=256", "--plan").out)
    # transformers counts 6,919,161,856 for allenai/OLMoE-1B-7B-0924's shape. A token leaves out 56 experts a layer.
    assert (facts["parameters"], facts["exports_as"]) == (6_919_161_856, "olmoe")
    assert facts["active_parameters"] == facts["parameters"] - 16 * 56 * 3 * 2048 * 1024
    assert len({o for plan in facts["plans"] for o in plan["overrides"] if o.startswith("parallel.expert")}) > 1


def test_the_report_has_heat_maps_and_an_export_scores_as_the_run_does(lab, cli):
    run = lab.train("run", MOE, *evaluators(lab)[:1], "train.duration=3")
    cli("report", run, "--out", lab.folder / "report.html")
    assert "Experts that got no token: config" in (lab.folder / "report.html").read_text()
    cli("export", run, lab.folder / "out", "--dtype=fp32")
    held = (f"--data={lab.folder}/tokens/b.npy", "--json", "data.dtype=uint16", "data.seq_len=32")
    held += ("train.precision=fp32",)
    ours, exported = (json.loads(cli("evaluate", folder, *held).out) for folder in (run, lab.folder / "out"))
    assert exported["eval/data/CrossEntropyLoss"] == pytest.approx(ours["eval/data/CrossEntropyLoss"], abs=1e-6)

"""A plug-in's mistake is refused before the run, and what is merely unusual trains rightly."""

from functools import partial

import pytest
import torch

from olmo_train import Transformer, UserError
from olmo_train.optim.muon import orthogonalise
from olmo_train.plan.parameters import require_separate_conversations
from olmo_train.train.start.plugin_check import check_plugins, plugin_problems
from tests.model.test_experts import MOE, E, keeping_gradients
from tests.parallel.test_layouts import assert_same_rows
from tests.support.layouts import C
from tests.support.ranks import ROOT
from tests.train.test_plugins import SINK

MISTAKES = f"plugins={ROOT}/tests/support/plugins/mistakes.py"
MASKING = "data={document_masking: true, eos_token_id: 9}"
LOOK_AHEAD = ["bidirectional", "one_ahead", "detached_mean", "chunk_mean", "second_layer_only", "training_only"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        *(([f"model.attention={name}"], f"attention '{name}'.* is not causal") for name in LOOK_AHEAD),
        (["model.mlp=one_ahead"], "mlp 'one_ahead', in layer 0, is not causal"),
        (["model.attention=[softmax, bidirectional]"], "in layer 1, is not causal"),
        (["model.mlp=shift", MASKING], "lets a document see the one before it, which data.document_masking"),
        (["model.attention=ignores_its_mask", MASKING], "lets a document see the one before it"),
        (["model.mlp=false_promise", C], "says that it `splits_by_context`, but mixes"),
        (["model.attention=wants_more"], "forward of the attention 'wants_more' .*'alibi'"),
        (["model.mlp=narrow"], "must return a tensor of its input's shape"),
        (["train.loss=three_arguments"], "loss 'three_arguments' .*'weights'"),
        (["train.loss=averaged"], "one number a token"),
        (["train.loss=accuracy"], "has no gradient"),
        (["callbacks=[{name: no_row}]"], "on_log of the callback 'no_row'"),
    ],
)
def test_the_trial_finds_the_mistake(lab, overrides, message):
    config = lab.config(MISTAKES, *overrides)
    with pytest.raises(UserError, match=message) as refused:
        check_plugins(config, torch.bfloat16, torch.device("cpu"), packed=False)
    assert plugin_problems(config, packed=False) == [str(refused.value)]


@pytest.mark.parametrize(
    "overrides",
    [
        ["model={attention: fourier, mlp: noisy}"],
        ["model.attention=whole_length_only", "data.seq_len=200"],
        ["model.mlp=shift", C],
        ["model.mlp=shift_anyway", MASKING],
    ],
)
def test_the_trial_passes_what_is_right(lab, overrides):
    assert plugin_problems(lab.config(MISTAKES, *overrides), packed=False) == []


def test_conversations_must_be_kept_apart_too(lab):
    [problem] = plugin_problems(lab.config(MISTAKES, "model.mlp=shift"), packed=True)
    assert "packed conversations" in problem
    with pytest.raises(UserError, match="lets a document see the one before it, which scoring must prevent"):
        require_separate_conversations(lab.config(MISTAKES, "model.mlp=shift").model, "scoring")


def test_every_kind_is_called_and_an_error_is_located(lab):
    options = ("model.mlp=crashes", "optim={name: no_step, schedule: {name: no_return}}")
    module, optimizer, schedule = plugin_problems(lab.config(MISTAKES, *options), packed=False)
    assert "mistakes.py:" in module and "absent" in module
    assert "optimizer 'no_step'" in optimizer and "KeyError('momentum')" in optimizer
    assert "must return a finite number, not None" in schedule


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.mlp=stacked", "extra.roles={down.weight: nonsense}"], "the role 'nonsense'; the roles are"),
        (["model.mlp=misspelt"], "Misspelt.roles names out, but its parameters are out.weight"),
        (["model.mlp=stacked", "extra.roles={down.bias: matrix}", "optim.name=muon"], "Muon needs a matrix"),
        (["model.mlp=stacked", "extra.roles={experts.up: matrix}", "optim.name=muon"], "Give it the role 'expert'"),
        (["optim.schedule.name=one_argument"], "schedule 'one_argument' takes"),
    ],
)
def test_check_and_train_refuse_alike(lab, cli, overrides, message):
    with pytest.raises(UserError, match=message) as refused:
        lab.train("run", MISTAKES, *overrides)
    assert str(refused.value) in cli("check", *lab.arguments("run", MISTAKES, *overrides), code=2).err


def test_an_mlp_can_keep_documents_apart_under_context_parallelism(lab):
    options = (MISTAKES, MASKING, "model.mlp=shift_within_documents", "train.duration=3")
    assert_same_rows(lab.train("run", *options, C, ranks=2), lab.train("one", *options))


@pytest.mark.ci_only
def test_muon_orthogonalises_each_matrix_of_a_stack_on_any_ranks(lab):
    options = (MISTAKES, "model.mlp=stacked", "optim={name: muon, weight_decay: 0}", "train.stop_at=1")
    run = lab.train("run", *options, meddle=partial(keeping_gradients, gradients := {}))
    config, name = lab.config(*options), "blocks.0.mlp.experts.up"
    before = Transformer(config.model, config.seed).state_dict()[name]
    update = torch.stack([orthogonalise(matrix[None], torch.float32)[0] for matrix in gradients[name]])
    expected = before - 5e-3 * 0.2 * 32**0.5 * update
    # The third rank holds none of the four.
    for trained in (run, lab.train("three", *options, ranks=3)):
        torch.testing.assert_close(trained.tensors()[name], expected, rtol=0, atol=1e-6)


def test_a_dense_child_named_experts_has_its_whole_gradient(lab):
    options = (MISTAKES, MOE, "model={mlp: stacked, moe: {dense_layers: 1}}", "log.layer_norms=true")
    options += ("train.duration=1",)
    assert_same_rows(lab.train("run", *options, E, ranks=2), lab.train("one", *options))


@pytest.mark.parametrize("match", ["blocks.0.*", "blocks.0.mlp.balance_bias"])
def test_a_frozen_balancing_bias_stays(lab, match):
    options = (MOE, "model.moe.bias_rate=0.01", f"optim.groups=[{{match: '{match}', frozen: true}}]")
    tensors = lab.train("run", *options, "train.duration=1").tensors()
    assert not tensors["blocks.0.mlp.balance_bias"].any() and tensors["blocks.1.mlp.balance_bias"].any()


def test_the_buffers_of_a_module_whose_parameters_are_all_frozen_stay(lab):
    globs = ("blocks.0.mlp.*.*", "blocks.0.mlp.[guof]*[edt]")  # its parameters, and none of its buffers
    groups = ", ".join(f"{{match: '{glob}', frozen: true}}" for glob in globs)
    tensors = lab.train("run", *SINK, f"optim.groups=[{groups}]", "train.duration=2").tensors()
    assert tensors["blocks.0.mlp.calls"] == 0 and not tensors["blocks.0.mlp.mean"].any()
    assert tensors["blocks.1.mlp.calls"] == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model={attention: gated_deltanet, deltanet: {key_dim: 1e6}}"], "key_dim is 1,000,000, above the limit"),
        (["model.head_dim=262144"], "head_dim is 262,144, above the limit"),
        (["model.moe.n_experts=65536"], "n_experts is 65,536, above the limit"),
        (["model={attention: gated_deltanet, deltanet: {key_dim: 8192, n_heads: 4096}}"], "this host has"),
        (["model={vocab_size: 4e6, d_model: 65536}"], "this host has"),
        (["model={max_seq_len: 67e6, head_dim: 8192}"], "is for the RoPE table"),
    ],
)
def test_what_the_host_cannot_hold_is_refused(lab, cli, overrides, message):
    assert message in cli("train", *lab.arguments("run", *overrides), code=2).err


@pytest.mark.parametrize("key", ["vocab_size", "embedding_size"])
def test_check_refuses_a_vocabulary_past_the_limit_without_a_card(lab, cli, key):
    error = cli("check", *lab.arguments("run", f"model.{key}=67e6"), code=2).err
    assert f"model.{key} is 67,000,000, above the limit of 4,194,304" in error

"""The parts of DeepSeek-V3, Gemma 3 and SmolLM3, in runs from scratch."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from olmo_train import ModelConfig, Trainer, Transformer, UserError
from olmo_train.config.schema import convert
from olmo_train.inference.cache import CachedDecoder
from olmo_train.inference.generator import load_model
from olmo_train.interop.weights import use_weights
from olmo_train.train.start.attention_check import attention_error
from tests.optim.test_mup import BASE, WIDTHS, changes_of_activations
from tests.parallel.test_layouts import assert_same_rows
from tests.support.families import ANY_WIDTH, TOKENS
from tests.support.lab import Lab, assert_close
from tests.support.layouts import C, P, T, slow
from tests.support.meddling import without_generating_code
from tests.train.test_any_number_of_ranks import SAME, assert_same_bits

LATENT = "model={attention: latent, n_kv_heads: null, norm_position: pre}"
GROUPS = "model.moe={n_experts: 8, top_k: 3, d_ff: 7, score: sigmoid, n_groups: 4, top_groups: 2, scale: 2.5}"
DEEPSEEK = (
    LATENT,
    "model={head_dim: 5, latent: {kv_rank: 9, q_rank: 11, value_dim: 7}, rope: {dim: 6}}",
    "model.rope.scaling={name: yarn, factor: 2, original_seq_len: 16, mscale: 1, mscale_all_dim: 1}",
    GROUPS,
    "model.moe={shared_d_ff: 21, dense_layers: 1, bias_rate: 0.01}",
)
GEMMA = (
    "model={mlp: geglu, norm_position: both, norm_offset: true, scale_embeddings: true, tie_embeddings: true}",
    "model={qk_norm_per_head: true, attention_scale: 0.25, head_dim: 6, sliding_window: 7, sliding_layers: [0]}",
    "model.rope.window_theta=30",
)
SMOLLM3 = ("model={attention: [softmax, softmax_nope], norm_position: pre, qk_norm: false}",)
# What no one of those has: a gain of 1 + w over heads that the ranks divide, partial RoPE and a gated shared expert.
MIXED = (
    "model={attention: [softmax_gated, latent, softmax_nope], norm_offset: true, rope: {dim: 4}}",
    "model.moe={n_experts: 4, d_ff: 7, shared_d_ff: 9, shared_gate: true}",
)
MODELS = {"deepseek": DEEPSEEK, "gemma": GEMMA, "smollm3": SMOLLM3, "mixed": MIXED}
AWKWARD = (
    "model={n_layers: 3, d_ff: 45}",
    "data={seq_len: 30, document_masking: true, eos_token_id: 9}",
    "train={duration: 4, global_batch_size: 5, micro_batch_size: 2}",
    "optim={name: muon, lr: 3e-3, eps: 1e-4}",
    "log.layer_norms=true",
)
E = "parallel.expert=2"


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("one"))


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("deepseek", 4, (T, C, E)),
        ("gemma", 4, (T, P)),
        ("mixed", 2, (T,)),
        ("deepseek", 4, (P, E, "train.activation_checkpointing=true")),
        ("gemma", 4, (C,)),
        ("smollm3", 4, (C, P)),
        ("mixed", 4, (C, P, E)),
    ],
)
@pytest.mark.ci_only
def test_a_split_run_follows_one_process(lab, one, name, ranks, layout):
    options = (*AWKWARD, *MODELS[name])
    assert_same_rows(lab.train("run", *options, *layout, ranks=ranks), one.train(name, *options))


@pytest.mark.parametrize("name", ["deepseek", *(pytest.param(name, marks=slow) for name in ("gemma", "mixed"))])
def test_any_number_of_ranks_gives_the_same_bits(lab, name):
    options = (*AWKWARD, *MODELS[name], SAME, "train.precision=bf16")
    assert_same_bits(lab.train("two", *options, ranks=2), lab.train("one", *options))


@slow
@pytest.mark.parametrize("name", ["deepseek", "gemma"])
def test_a_block_compiles_as_one_graph(lab, one, name):
    options = (*AWKWARD, *MODELS[name])
    compiled = lab.train("run", *options, "train.compile=true", meddle=without_generating_code)
    assert_close(compiled, one.train(name, *options))


@pytest.mark.parametrize(
    ("options", "model_type"),
    [
        (DEEPSEEK, "deepseek_v3"),
        ((LATENT, GROUPS, "model.rope.layout=half"), "deepseek_v3"),  # with no bias and no shared expert
        ((*GEMMA, "model.rope.layout=interleaved"), "gemma3_text"),
        (SMOLLM3, "smollm3"),
        ((*DEEPSEEK[3:], "model={norm_position: pre, qk_norm_per_head: true, rope: {dim: 4}}"), "glm4_moe"),
        ((GROUPS, "model={norm_position: pre, qk_norm: false, rope: {dim: 6, layout: interleaved}}"), "glm4_moe"),
    ],
)
def test_our_own_models_export(lab, cli, options, model_type):
    facts = json.loads(cli("check", *lab.arguments("run", *options), "--offline", "--json").out)
    run = lab.train("run", *options, "train.duration=3")
    cli("export", run, lab.folder / "hf")

    theirs = AutoModelForCausalLM.from_pretrained(lab.folder / "hf", **ANY_WIDTH)
    assert theirs.config.model_type == model_type
    assert facts["exports_as"] and facts["parameters"] == theirs.num_parameters()
    for path in (run, lab.folder / "hf"):
        ours = use_weights(str(path), load_model)
        torch.testing.assert_close(ours(TOKENS), theirs(TOKENS).logits, rtol=0, atol=1e-5)


def test_the_cache_of_latent_attention_holds_only_the_latent(lab):
    decoder = CachedDecoder(Transformer(lab.config(*DEEPSEEK).model), batch_size=3, capacity=10)
    assert [tuple(tensor.shape) for tensor in decoder.caches.buffers()] == [(3, 10, 9 + 6)] * 2


def test_the_kernels_are_checked_at_latent_attentions_shapes(lab):
    config = lab.config(*DEEPSEEK, "data={document_masking: true, eos_token_id: 9}")
    assert config.model.head_shapes() == [(4, 11, 7)]
    assert attention_error(config, torch.float32, torch.device("cpu")) < 1e-5


def test_the_routers_bias_is_never_rounded(lab, cli):
    run = lab.train("run", *DEEPSEEK, "train.duration=3")
    cli("export", run, lab.folder / "hf", "--dtype=bf16")
    model = use_weights(str(lab.folder / "hf"), lambda weights: load_model(weights, dtype=torch.bfloat16))
    bias = run.tensors()["blocks.1.mlp.balance_bias"]
    assert not torch.equal(bias.bfloat16().float(), bias)
    assert torch.equal(model.blocks[1].mlp.balance_bias, bias)
    assert model(TOKENS).dtype == torch.bfloat16


@pytest.mark.parametrize("zero_outputs", ["false", "true"])
def test_an_offset_changes_what_is_stored_and_not_what_is_learned(lab, zero_outputs):
    options = ("model={norm_position: both, tie_embeddings: true}", f"model.init.zero_outputs={zero_outputs}")
    options += ("optim.mup_base_width=16", "train.duration=3")
    plain = lab.train("plain", *options)
    offset = lab.train("offset", *options, "model.norm_offset=true")
    assert_close(offset, plain)
    torch.testing.assert_close(offset.tensors()["norm.weight"] + 1, plain.tensors()["norm.weight"])


@pytest.mark.parametrize("optimizer", ["adamw", pytest.param("muon", marks=slow)])
@pytest.mark.parametrize("model", [LATENT, GEMMA[0], "model={scale_embeddings: true}"])
def test_a_coordinate_check_of_mup(lab, optimizer, model):
    changes = np.array([changes_of_activations(lab, w, f"optim.name={optimizer}", model, BASE) for w in WIDTHS])
    if "scale_embeddings" in model:
        changes[:, 0] *= np.sqrt(WIDTHS)
    *inner, logits = np.polyfit(np.log(WIDTHS), np.log(changes), 1)[0]
    assert np.abs(inner).max() < 0.35 and -0.6 < logits < 0.1


def test_upcycling_keeps_the_loss_with_groups_and_a_gated_shared_expert(lab):
    dense = lab.train("dense", "train.duration=2")
    start = (f"load_path={dense}", "load_progress=false", "load_optimizer=false")
    moe = "model.moe={n_experts: 8, score: sigmoid, n_groups: 4, top_groups: 2, shared_d_ff: 9, shared_gate: true}"
    losses = [
        Trainer(lab.config(*start, *more, name=f"r{len(more)}")).train_step().read()["loss"][0] for more in ((), (moe,))
    ]
    assert losses[1] == pytest.approx(losses[0], abs=1e-5)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"latent": {"kv_rank": 4}}, "model.latent has no meaning"),
        ({"attention": "latent", "n_kv_heads": 2}, "model.n_kv_heads has no meaning"),
        ({"attention": "latent", "qkv_bias": True}, "model.qkv_bias has no meaning"),
        ({"rope": {"dim": 10}}, "model.rope.dim"),
        ({"rope": {"dim": 3}}, "even model.rope.dim"),
        ({"rope": {"window_theta": 100}}, "window_theta has no meaning"),
        ({"sliding_window": 4, "sliding_layers": [2]}, "model.sliding_layers"),
        ({"norm_offset": True, "norm_affine": False}, "model.norm_offset"),
        ({"moe": {"shared_gate": True}}, "shared_d_ff"),
        ({"moe": {"n_groups": 3, "top_groups": 1}}, "must divide"),
        ({"moe": {"n_groups": 4}}, "top_groups"),
        ({"moe": {"n_groups": 4, "top_groups": 1, "top_k": 3}}, "the 2 experts of top_groups"),
    ],
)
def test_keys_without_a_meaning_are_refused(keys, named):
    with pytest.raises(UserError, match=named):
        convert(ModelConfig, {"d_model": 32, "n_layers": 2, "n_heads": 4, "vocab_size": 9} | keys)

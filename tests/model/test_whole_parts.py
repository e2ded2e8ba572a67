"""Blocks and objectives as plug-ins, and modules that say how they split and what they cache."""

import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from olmo_train import Generator, Transformer, UserError
from olmo_train.base.blocks import BlockInputs
from olmo_train.base.registry import lookup
from olmo_train.data.tokenizer import load_tokenizer
from olmo_train.inference.cache import CachedDecoder, UncachedDecoder, decoder_for
from olmo_train.parallel.layout import Layout
from olmo_train.plan.estimate import holding
from tests.model.test_experts import keeping_gradients
from tests.parallel.test_layouts import assert_same_rows
from tests.support.lab import LOSS, ROUNDING, Lab, assert_close, assert_identical
from tests.support.layouts import C, P, T, slow
from tests.support.meddling import without_generating_code
from tests.support.ranks import ROOT
from tests.train.test_plugins import held_out

PARTS = f"plugins=[{ROOT}/tests/support/plugins/whole_parts.py, {ROOT}/examples/capped_attention.py]"
MASKING = "data={document_masking: true, eos_token_id: 9}"
RECOMPUTE = "train.activation_checkpointing=true"
# Neither the sequence nor the batch divides, so there is padding of both kinds.
AWKWARD = (PARTS, "data.seq_len=29", "train={duration: 3, global_batch_size: 5, micro_batch_size: 2}")
AWKWARD += ("optim={lr: 3e-3, eps: 1e-4}", "log.layer_norms=true")
BOTH = (*AWKWARD, "model={block: carrier, n_layers: 3}", "train.objective={name: By_Sequence, beta: 2}")


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("one"))


def test_plain_torch_copies_of_the_block_and_the_objective_give_the_built_in_run(lab):
    options = ("model={qk_norm: false, init: {name: full_megatron}}", MASKING, "train={duration: 4, z_loss: 0.01}")
    run = lab.train("plugged", PARTS, *options, "model.block=plain", "train.objective.name=plain_next_token")
    assert_same_rows(run, lab.train("built in", *options))
    assert run.column("train/Loss") == run.column(LOSS)


def test_a_step_has_the_losses_and_gradients_of_the_plain_formulas(lab):
    run = lab.train("run", *BOTH, "train={stop_at: 1, z_loss: 0.01}", meddle=partial(keeping_gradients, got := {}))
    config, tokens = lab.config(*BOTH), got.pop("batch")
    model, objective = Transformer(config.model, config.seed), lookup("objective", "by_sequence")()

    x, carry, expected = model.embedding(tokens), {}, {"train/size": 0, "train/drift": 0}
    for block in model.blocks:
        output = block(x, BlockInputs(model.rope(29), None, None, None, tokens, carry))
        x, carry = output.x, carry | output.carry
        for name, loss in output.losses.items():
            expected[f"train/{name}"] += loss.mean()
    hidden = model.norm(x)
    logits = hidden @ model.head.weight.T
    losses = F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none")
    teacher = (objective.table[tokens] @ objective.head[:257].T / 2).softmax(-1)
    per_token = F.kl_div((logits / 2).log_softmax(-1), teacher, reduction="none").sum(-1)
    per_token += 0.1 * F.cross_entropy(logits.mT, tokens.roll(2, dims=1), reduction="none")
    per_token += 0.1 * hidden.square().mean(-1)
    expected["train/Loss"] = per_token.mean() + F.softplus(2 * losses.mean(1)).sqrt().mean()
    expected["train/ZLoss"] = 0.01 * logits[:, :-1].logsumexp(-1).square().mean()
    sum(expected.values()).backward()

    expected[LOSS] = losses.mean()
    assert {key: run.rows[0][key] for key in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, 1e-5
    )
    torch.testing.assert_close(got, {name: p.grad for name, p in model.named_parameters()}, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, (T, RECOMPUTE)),
        (2, (C,)),
        (2, (P, "parallel.interleave=2")),
        pytest.param(8, (T, C, P, RECOMPUTE), marks=slow),
    ],
)
def test_a_block_and_an_objective_follow_one_process_across_a_resume(lab, one, ranks, layout):
    options = (*BOTH, MASKING)
    lab.train("run", *options, *layout, held_out(lab), "train.stop_at=1", ranks=ranks)
    run = lab.train("run", *options, *layout, held_out(lab), ranks=ranks)
    assert_same_rows(run, one.train("both", *options, held_out(one)))


@slow
def test_a_carry_of_mixed_dtypes_crosses_stages_exactly_in_bf16(lab):
    options = (*BOTH, "train={precision: bf16, duration: 1}")
    staged, alone = lab.train("staged", *options, P, ranks=2), lab.train("alone", *options)
    assert staged.rows[0]["train/drift"] == pytest.approx(alone.rows[0]["train/drift"], rel=1e-9)
    assert_close(staged, alone, 1e-3)


@slow
@pytest.mark.parametrize(
    "options",
    [
        (*BOTH, RECOMPUTE),
        (*AWKWARD, "model={attention: capped, mlp: split_relu}"),
        (*AWKWARD, "model={n_kv_heads: 1, mlp: split_relu, qkv_bias: true}", RECOMPUTE),
    ],
)
def test_they_compile_under_tensor_parallelism(lab, options):
    run = lab.train("compiled", *options, T, "train.compile=true", ranks=2, meddle=without_generating_code)
    assert_same_rows(run, lab.train("eager", *options))


def test_the_commands_work_on_a_block_and_an_objective(lab, cli):
    options = (*BOTH, held_out(lab))
    run = lab.train("run", *options)
    lab.train("parts", *options, "train.stop_at=2")
    assert_identical(lab.train("parts", *options), run)

    facts = json.loads(cli("check", *lab.arguments("run", *options), "--json").out)
    assert facts["parameters"] == sum(tensor.numel() for tensor in run.tensors().values())
    assert "model.block: carrier" in cli("export", run, lab.folder / "out", code=2).err
    evaluated = json.loads(cli("evaluate", run, "--json").out)["eval/held/CrossEntropyLoss"]
    assert evaluated == pytest.approx(run.rows[-1]["eval/held/CrossEntropyLoss"], rel=ROUNDING)
    scored = cli("inspect", *lab.arguments("run", *options), "--step=3", f"--checkpoint={run}", "--json").out
    assert all(sample["loss"] > 0 for sample in json.loads(scored))
    assert cli("generate", run, "--prompt=a", "--tokenizer=bytes", "--max-new-tokens=2").out
    with pytest.raises(UserError, match=r"model\.block"):
        lab.train("run", *options, "model.block=plain")


def test_modules_that_say_how_they_split_are_split_and_follow_one_process(lab):
    options = (*AWKWARD, MASKING, "model={attention: capped, mlp: split_relu, d_ff: 45}", "optim.name=muon")
    run = lab.train("run", *options, T, ranks=2)
    assert_same_rows(run, lab.train("one", *options))
    manifest = run.manifest()
    pieces = manifest["splits"][manifest["tensors"]["model"]["blocks.0.mlp.down.weight"]["split"]]
    assert [piece["shape"] for piece in pieces] == [[32, 23], [32, 22]]


@pytest.mark.parametrize(("mlp", "held"), [("whole_relu", 2 * 32 * 4096 + 4096 + 32), ("split_relu", 65 * 1024 + 32)])
def test_the_estimate_counts_what_a_tensor_rank_holds(lab, mlp, held):
    model = lab.config(PARTS, f"model={{mlp: {mlp}, d_ff: 4096}}").model
    attention_and_norms = (2 * 32 * 32 + 2 * 32 * 16 + 48 + 64) // 4
    assert holding(model, Layout(4, 1, tensor=4), pipeline_rank=0).block == held + attention_and_norms


@pytest.mark.parametrize(
    ("parts", "decoder"),
    [
        ("attention: [capped, softmax], mlp: split_relu", CachedDecoder),
        ("attention: aggregated_nope", UncachedDecoder),
        ("block: carrier, n_layers: 3", UncachedDecoder),
        ("block: cached_carrier, n_layers: 3, sliding_window: 3", CachedDecoder),
    ],
)
def test_generation_uses_a_cache_if_every_layer_has_one(lab, parts, decoder):
    model = Transformer(lab.config(PARTS, f"model={{{parts}}}").model).eval()
    assert decoder_for(model) is decoder
    generator, texts = Generator(model, load_tokenizer("bytes")), [[5], [7, 8, 9]]
    generator.stop_ids = []
    for row, token in generator.stream_tokens([list(text) for text in texts], 5, temperature=0):
        assert token == model(torch.tensor([texts[row]]))[0, -1].argmax()
        texts[row].append(token)


def test_a_name_means_nothing(lab):
    ours, standard = (
        Transformer(lab.config(PARTS, f"model.attention={n}").model) for n in ("aggregated_nope", "softmax")
    )
    tokens = torch.arange(20)[None]
    assert torch.equal(ours(tokens), standard(tokens)) and ours.config.n_parameters == standard.config.n_parameters


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.block=peeks_at_tokens"], "the block 'peeks_at_tokens', in layer 0, is not causal"),
        (["model.block=peeks_by_carry"], "in layer 1, is not causal"),
        (["model.block=predicts", C], "says that it `splits_by_context`, but mixes"),
        (["model.block=unsplit", C], "the block 'unsplit' does not say that it `splits_by_context`"),
        (["model.block=scalar_loss"], "the loss 'size' of the block 'scalar_loss' must be (batch, seq)"),
        (["model.block=takes_a_name"], "train/ZLoss is taken"),
        (["model.block=heads_first", "data.seq_len=20"], "must carry 'v' as (batch, seq, ...)"),
        (["model.block=says_a_split"], "is for an attention or an MLP"),
        (["model={block: plain, moe: {}}"], "model.moe is for the standard block"),
        (["model={block: plain, attention: softmax_nope}"], "model.attention is for the standard block"),
        (["model.block=absent"], "model.block must be standard or"),
        (["model.mlp=softmax_across_ranks", T], "results do not add up"),
        (["model={mlp: three_heads, d_ff: 45}", T], "cannot divide up.weight (45) of the mlp 'three_heads'"),
        (["train.objective.name=summed"], "the objective 'summed' must return (batch, seq)"),
        (["train.objective.name=learned"], "neither trained nor saved"),
        (["train.objective.name=unfinished"], "must define loss"),
        (["train.objective.name=absent"], "train.objective.name must be next_token or"),
        (["train.objective={name: by_sequence, gamma: 2}"], "unexpected keyword argument 'gamma'"),
        (["train.objective={name: next_token, gamma: 2}"], "next_token has no options"),
        (["train.objective.beta=2"], "train.objective needs a name"),
        (["train={objective: {name: summed}, loss: other}"], "train.loss is for the objective next_token"),
    ],
)
def test_what_cannot_work_is_refused_by_name(lab, cli, overrides, message):
    assert message in cli("check", *lab.arguments("run", PARTS, *overrides), "--offline", "--devices=2", code=2).err


def test_a_loss_may_look_at_the_tokens_ahead_but_an_output_may_not(lab):
    assert lab.train("run", PARTS, "model.block=predicts", "train.duration=1").rows[0]["train/ahead"] > 0
    with pytest.raises(UserError, match="is not causal"):
        lab.train("other", PARTS, "model.block=peeks_at_tokens")

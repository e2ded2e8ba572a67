"""The run is the same at any layout, and is what a plain PyTorch loop over transformers' model gives."""

import json

import numpy as np
import pytest
import torch

from olmo_train import Trainer, Transformer
from olmo_train.tools.inspection import samples_of_step
from tests.support.lab import LOSS, NORM, Lab, assert_close, assert_identical, write_tokens
from tests.support.meddling import no_compiling_after_the_first_step
from tests.support.ranks import on_ranks
from tests.support.references import plain_loop, their_model

TWENTY = ("train.duration=20", "train.z_loss=1e-3", "optim.lr=4e-3")
HSDP = ("parallel.strategy=hsdp", "parallel.shard_size=2")


def reference(lab, *overrides):
    config = lab.config(*overrides)
    model = their_model("olmo2", config.model, Transformer(config.model, config.seed).state_dict())
    steps = [samples_of_step(config, step) for step in range(1, 21)]
    batches, masks = ([torch.tensor([s[key] for s in step]) for step in steps] for key in ("tokens", "masked"))
    return plain_loop(model, batches, lr=4e-3, warmup=2, z_weight=1e-3, masks=masks)


def assert_follows(run, expected):
    np.testing.assert_allclose([run.column(LOSS), run.column(NORM)], expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    losses, norms = reference(Lab(tmp_path_factory.mktemp("reference")), *TWENTY)
    assert losses[-1] < losses[0] - 0.5 and min(norms) < 1 < max(norms)  # It learns, clipped and not.
    return losses, norms


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, []),
        (1, ["train.micro_batch_size=1", "train.activation_checkpointing=true"]),
        (2, ["train.micro_batch_size=2"]),
        (2, ["train.micro_batch_size=3", "parallel.strategy=ddp"]),
        (2, ["train.micro_batch_size=2", "parallel.reshard=false"]),
        (3, ["train.micro_batch_size=2"]),
        (3, ["parallel.strategy=ddp"]),
        (4, [*HSDP, "train.micro_batch_size=1"]),
        (4, [*HSDP, "train.micro_batch_size=1", "parallel.reshard=false"]),
    ],
)
def test_twenty_steps_follow_a_plain_loop(lab, expected, ranks, overrides):
    run = lab.train("run", *TWENTY, *overrides, ranks=ranks)
    assert_follows(run, expected)
    if HSDP[0] in overrides:
        assert (run.manifest()["shards"], run.manifest()["replicas"]) == (2, 2)


@pytest.mark.parametrize("ranks", [1, *(pytest.param(ranks, marks=pytest.mark.ci_only) for ranks in (2, 3))])
def test_compiled_steps_follow_it_with_no_break_or_recompile(lab, expected, ranks):
    write_tokens(lab.folder / "held.npy", 30 * 32, seed=7)
    evaluates = ("eval.every=5", f"eval.sets.held.paths={lab.folder}/held.npy")
    compiled = ("train.compile=true", "train.micro_batch_size=2", *evaluates, *TWENTY)
    on_ranks(ranks, torch._dynamo.reset)
    lab.train("run", *compiled, "train.stop_at=16", ranks=ranks, meddle=no_compiling_after_the_first_step)
    # What a compiled model saved loads into one that is not compiled and recomputes its blocks.
    assert_follows(lab.train("run", *TWENTY, "train.activation_checkpointing=true"), expected)


@pytest.mark.ci_only
def test_compiled_masking_with_dropout_and_recomputation_resumes_exactly(lab):
    options = ("train.compile=true", "train.activation_checkpointing=true", "model.dropout=0.1")
    options += ("data.document_masking=true", "data.eos_token_id=256")
    torch._dynamo.reset()
    whole = lab.train("whole", *options, meddle=no_compiling_after_the_first_step)
    lab.train("parts", *options, "train.stop_at=5")
    assert_identical(lab.train("parts", *options), whole)


@pytest.mark.ci_only
def test_masked_samples_weigh_the_same_at_any_layout(lab):
    np.full(40 * 32, 7, np.uint16).tofile(lab.folder / "tokens/degenerate.npy")
    options = (*TWENTY, "data.repetition_filter={max_count: 8}")
    expected = reference(lab, *options)
    for ranks, micro in [(1, 12), (2, 1), (3, 2)]:
        run = lab.train(f"run{ranks}", *options, f"train.micro_batch_size={micro}", ranks=ranks)
        assert_follows(run, expected)
    masked = [sum(s["masked"] for s in samples_of_step(lab.config(*options), step)) for step in range(1, 21)]
    assert run.column("train/masked_samples") == masked and len(set(masked)) > 1


def test_a_batch_that_is_all_masked_stays_finite(lab):
    np.full(12 * 32, 7, np.uint16).tofile(lab.folder / "same.npy")
    run = lab.train("run", f"data.paths={lab.folder}/same.npy", "data.repetition_filter={}", "train.duration=2")
    assert run.column(LOSS) == run.column(NORM) == [0, 0]


def test_initial_weights_are_the_same_bits_at_any_layout(lab):
    config = lab.config("model.init.name=full_megatron")
    expected = Transformer(config.model, config.seed).state_dict()
    for number, (ranks, layout) in enumerate([(1, ()), (2, ()), (3, ()), (2, ["parallel.strategy=ddp"]), (4, HSDP)]):
        run = lab.train(f"run{number}", "model.init.name=full_megatron", "train.stop_at=0", *layout, ranks=ranks)
        torch.testing.assert_close(run.tensors(), expected, rtol=0, atol=0)
    assert not torch.equal(Transformer(config.model, config.seed + 1).head.weight, expected["head.weight"])


def test_tied_weights_stay_tied_and_every_row_trains(lab):
    options = (*TWENTY, "model.tie_embeddings=true", "optim.weight_decay=0.1")
    config, run = lab.config(*options), lab.train("run", *options, ranks=2)
    assert_follows(run, reference(lab, *options))
    start = Transformer(config.model, config.seed).embedding.weight
    assert "head.weight" not in run.tensors()
    assert (run.tensors()["embedding.weight"] != start).any(dim=1).all()


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_rank_may_hold_no_rows_of_a_tensor(lab, optimizer):
    options = ("model={d_model: 4, n_heads: 2, n_kv_heads: 1, d_ff: 4}", f"optim.name={optimizer}", "optim.lr=1e-3")
    lab.train("three", *options, "train.stop_at=6", ranks=3)
    assert_close(lab.train("three", *options, ranks=3), lab.train("one", *options))


@pytest.mark.parametrize(("ranks", "layout"), [(2, ()), (3, ()), (4, HSDP)])
def test_muon_does_not_depend_on_the_world_size(lab, ranks, layout):
    one, many = lab.train("one", "optim.name=muon"), lab.train("many", "optim.name=muon", *layout, ranks=ranks)
    assert_close(many, one)
    torch.testing.assert_close(many.tensors(), one.tensors(), rtol=0, atol=1e-4)


def seen_in_a_bf16_block(config):
    trainer, seen = Trainer(config), []
    block = trainer.model.blocks[0]
    block.attention.register_forward_hook(
        lambda _, x, named, out: seen.extend([out.dtype, named["rope"].dtype]), with_kwargs=True
    )
    block.set_all_reduce_hook(lambda reduced: seen.append(reduced.dtype))
    trainer.train_step()
    return seen


def test_bf16_computes_in_bf16_and_keeps_all_else_in_fp32(lab):
    options = ("train.duration=4", "optim.lr=1e-4")  # An update this small would vanish in a bf16 gain.
    run = lab.train("bf16", *options, "train.precision=bf16", ranks=2)
    seen = on_ranks(2, seen_in_a_bf16_block, lab.config("train.precision=bf16"))
    assert seen == [[torch.bfloat16, torch.float32, torch.float32]] * 2  # the branch, RoPE, the reduction
    for name, tensor in (run.tensors() | run.tensors(kind="optim")).items():
        assert tensor.dtype == torch.float32 and not torch.equal(tensor, tensor.bfloat16().float()), name
    assert_close(run, lab.train("fp32", *options), tolerance=2e-2)


def test_the_run_trains_on_the_samples_that_inspect_shows(lab, cli):
    config = lab.config()
    shown = json.loads(cli("inspect", *lab.arguments("run"), "--step", 1, "--json").out)
    for sample in shown:
        assert np.fromfile(sample["path"], np.uint16)[sample["offset"] :][:32].tolist() == sample["tokens"]
    tokens = torch.tensor([sample["tokens"] for sample in shown])
    logits = Transformer(config.model, config.seed)(tokens)[:, :-1]
    row = lab.train("run", "train.stop_at=1", ranks=2).rows[0]
    assert row[LOSS] == pytest.approx(torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:]).item(), abs=1e-5)
    assert row["train/ZLoss"] == pytest.approx(1e-5 * logits.logsumexp(-1).square().mean().item(), rel=1e-5)

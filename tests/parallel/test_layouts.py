"""Tensor, context and pipeline parallelism change nothing but the speed."""

import json
from functools import partial

import pytest
import torch

from olmo_train import Transformer
from tests.support.lab import Lab, assert_close, assert_identical, write_tokens
from tests.support.layouts import ALL_KINDS, EACH_KIND, INTERLEAVED, KEPT_WHOLE, LAYOUTS, C, P, T, slow
from tests.support.meddling import nan_in, poison, without_generating_code
from tests.train.test_plugins import IDEAS

# Nothing here divides: 3 layers, a vocabulary of 257, an MLP of 45, 30 positions, and a ramp from 1 sample.
AWKWARD = (
    "model={n_layers: 3, d_ff: 45, tie_embeddings: true, sliding_window: 7, full_attention_every: 2}",
    "model.rope.scaling={name: yarn, factor: 2, original_seq_len: 16}",
    "data={seq_len: 30, document_masking: true, eos_token_id: 9}",
    "train={duration: 20, global_batch_size: 5, micro_batch_size: 2, batch_ramp: [{until: 60, size: 1}]}",
    "optim={lr: 3e-3, eps: 1e-4}",  # With less, Adam's first steps turn rounding in tiny gradients into whole updates.
    "log.layer_norms=true",
)


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("one"))


def evaluators(lab):
    (lab.folder / "quiz.jsonl").write_text(
        "".join(
            json.dumps({"context": "ab" * n, "choices": ["c", "dd" * n], "label": n % 2}) + "\n" for n in range(1, 6)
        )
    )
    write_tokens(lab.folder / "held.npy", 30 * 32, seed=7)
    sets = f"eval.sets.held={{paths: {lab.folder}/held.npy, max_samples: 5}}"
    return sets, f"eval.tasks.quiz={lab.folder}/quiz.jsonl", "data.tokenizer=bytes"


def assert_same_rows(run, other):
    assert_close(run, other, tolerance=0)
    compared = [key for key in other.rows[-1] if key.startswith(("eval/", "train/", "grad_norm/", "weight_norm/"))]
    for key in [*compared, "throughput/total_tokens"]:
        assert run.rows[-1][key] == pytest.approx(other.rows[-1][key], rel=1e-4, abs=1e-6), key


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_twenty_steps_and_their_evaluation_follow_one_process(lab, one, ranks, layout):
    reference, config = one.train("awkward", *AWKWARD, *evaluators(one)), lab.config(*AWKWARD)
    options = (*AWKWARD, *layout, *evaluators(lab))
    initial = lab.train("run", *options, "train.stop_at=0", ranks=ranks).tensors()
    torch.testing.assert_close(initial, Transformer(config.model, config.seed).state_dict(), rtol=0, atol=0)
    run = lab.train("run", *options, ranks=ranks)
    assert_same_rows(run, reference)
    row = run.rows[-1]
    assert row["throughput/device/tokens_per_second"] * ranks * row["throughput/seconds_per_step"] == pytest.approx(150)


def test_the_bound_admits_rounding_and_not_a_gradient_that_is_off_by_one_percent_on_one_rank(lab):
    options = ("train.duration=3", "optim={lr: 3e-3, eps: 1e-4}")
    reference = lab.train("one", *options)
    assert_same_rows(lab.train("right", *options, T, ranks=2), reference)
    wrong = lab.train("wrong", *options, T, ranks=2, meddle=partial(poison, [2], 1.01))
    with pytest.raises(AssertionError, match="total_grad_norm"):
        assert_same_rows(wrong, reference)


@slow
@pytest.mark.parametrize(("ranks", "layout"), [*EACH_KIND, INTERLEAVED, ALL_KINDS, KEPT_WHOLE])
def test_a_resume_and_a_rollback_are_exact_with_dropout_and_muon(lab, ranks, layout):
    options = (*layout, "model={n_layers: 3, dropout: 0.1, attention_dropout: 0.1}", "optim.name=muon")
    options += ("train={duration: 5, micro_batch_size: 4, activation_checkpointing: true}", "checkpoint.every=2")
    train = partial(lab.train, ranks=ranks, meddle=nan_in(4))
    whole = train("whole", *options, "guard.max_bad_steps=1")
    train("parts", *options, "guard.max_bad_steps=1", "train.stop_at=3")
    assert_identical(train("parts", *options, "guard.max_bad_steps=1"), whole)
    assert whole.rows[-1]["optim/rollbacks"] == 1


@slow
def test_each_layout_goes_on_from_the_checkpoint_of_another(lab, cli):
    options = ("model={n_layers: 3, d_ff: 45, n_kv_heads: 1}", "optim={name: muon, lr: 3e-3}", "train.duration=14")
    hsdp = ("parallel.strategy=hsdp", "parallel.shard_size=1")
    layouts = [(4, (T,)), (4, (P, *hsdp)), (4, ("parallel.tensor=4",)), (4, (C, "parallel.strategy=ddp")), (3, ())]
    for number, (ranks, layout) in enumerate([*layouts, (4, ("parallel.pipeline=4",)), (8, (T, P))], 1):
        run = lab.train("run", *options, *layout, f"train.stop_at={2 * number}", ranks=ranks)
    reference = lab.train("one", *options)
    assert_close(run, reference, 1e-5)

    held, printed = f"--data={lab.folder}/tokens/b.npy", []
    for folder in (run, reference):
        cli("export", folder, f"{folder}-exported")
        sample = cli("generate", folder, "--prompt=a", "--tokenizer=bytes", "--temperature=0", "--max-new-tokens=5").out
        losses = (
            json.loads(cli("evaluate", f, held, "--json", "data.dtype=uint16", "data.seq_len=32").out)
            for f in (folder, f"{folder}-exported")
        )
        printed.append((sample, *(round(loss["eval/data/CrossEntropyLoss"], 3) for loss in losses)))
    assert printed[0] == printed[1] and printed[0][1] == printed[0][2]


@slow
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, (T, "model={norm: layer, norm_position: pre, clip_qkv: 0.5, logit_scale: 0.5, n_kv_heads: 1}")),
        (3, ("parallel.context=3", "model.rope={layout: interleaved, scaling: {name: linear, factor: 2}}")),
        (4, (T, "parallel.strategy=ddp", "parallel.reshard=false", "data.repetition_filter={max_count: 2}")),
        (4, (P, "parallel.interleave=2", "model.n_layers=5", "train={global_batch_size: 10, micro_batch_size: 1}")),
        (2, (P, "optim.groups=[{match: 'embedding*', frozen: true}]", "model.tie_embeddings=true")),
    ],
)
def test_other_models_and_strategies(lab, ranks, options):
    alone = [option for option in options if not option.startswith("parallel")]
    assert_same_rows(
        lab.train("run", *options, "train.duration=4", ranks=ranks), lab.train("one", *alone, "train.duration=4")
    )


@slow
@pytest.mark.parametrize(("ranks", "layout"), [*EACH_KIND, ALL_KINDS])
def test_plug_ins(lab, ranks, layout):
    options = (
        IDEAS,
        "model={mlp: kitchen_sink, attention: plain_softmax}",
        "train.loss=smoothed",
        "extra.smoothing=0.1",
    )
    options += ("optim.name=normalised", "train={duration: 4, micro_batch_size: 12}", *evaluators(lab)[:1])
    lab.train("run", *options, *layout, "train.stop_at=2", ranks=ranks)
    assert_same_rows(lab.train("run", *options, *layout, ranks=ranks), lab.train("one", *options))


@slow
def test_a_plug_in_with_buffers_and_unused_weights_may_be_kept_whole(lab):
    options = (IDEAS, "model.mlp=kitchen_sink", "train={duration: 4, micro_batch_size: 2}")
    whole = lab.train("whole", *options, "parallel.reshard=false", ranks=2)
    assert_same_rows(whole, lab.train("resharded", *options, ranks=2))


@slow
def test_all_three_compile(lab):
    options = ("model.n_kv_heads=1", "data={document_masking: true, eos_token_id: 9}", "train.duration=3")
    run = lab.train("run", *options, T, C, P, "train.compile=true", ranks=8, meddle=without_generating_code)
    assert_close(run, lab.train("one", *options))

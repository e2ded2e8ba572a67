"""`load_partial`: new parts on a pretrained model."""

import pytest
import torch

from olmo_train import Trainer, Transformer, UserError
from tests.parallel.test_layouts import assert_same_rows
from tests.support.lab import LOSS, assert_identical
from tests.support.layouts import P, T, slow
from tests.support.meddling import nan_in
from tests.support.ranks import ROOT
from tests.train.test_lora import SHORT, first_loss, hub_model_options, starting_from
from tests.train.test_plugins import IDEAS

WHOLE_PARTS = f"plugins=[{ROOT}/tests/support/plugins/whole_parts.py]"
DEEPER = ("load_partial=true", "model.n_layers=4")
EXPERTS = "model.moe={n_experts: 4, shared_d_ff: 10, bias_rate: 0.1}"
STYLES = {
    "post": (),
    "pre": ("model={norm_position: pre, qkv_bias: true}",),
    "both, 1 + w": ("model={norm_position: both, norm_offset: true}",),
    "pre, no gains": ("model={norm_position: pre, norm_affine: false, norm: layer}",),
    "post, no gains": ("model.norm_affine=false",),
    "multi-token prediction": ("model.mtp={}",),
    "hybrid": ("model.attention=[gated_deltanet, softmax_gated]",),
    "experts, pre": (EXPERTS, "model.norm_position=pre"),
    "experts, post": (EXPERTS,),
    "a plug-in's MLP with a bias": (WHOLE_PARTS, "model={norm_position: pre, mlp: split_relu}"),
    "a plug-in's block": (WHOLE_PARTS, "model.block=plain"),
}


@pytest.mark.ci_only
@pytest.mark.parametrize("style", STYLES)
def test_added_layers_start_as_the_identity_and_then_learn(lab, style):
    options = (*STYLES[style], "optim={weight_decay: 0, schedule: {warmup: 0}}")
    base = lab.train("base", *options, "train.duration=1")
    options += starting_from(base)
    start = lab.train("run", *options, *DEEPER, "train={duration: 3, stop_at: 0}").tensors()
    run = lab.train("run", *options, *DEEPER, "train.duration=3")
    assert run.column(LOSS)[0] == first_loss(lab, "same", *options)

    end = run.tensors()
    assert [name for name in end if name.startswith("blocks.3.") and torch.equal(start[name], end[name])] == []
    if style != "post, no gains":  # There, a norm of zeros is all that is left.
        assert run.column("optim/total_grad_norm")[0] < 3 * base.column("optim/total_grad_norm")[0]


def test_what_matches_is_taken_with_its_moments_the_rest_is_the_seeds_and_all_is_listed(lab, cli):
    base = lab.train("base", *SHORT)
    options = (*starting_from(base), "seed=5", "model={attention: softmax_gated, d_ff: 48}", "train.stop_at=0")
    with pytest.raises(UserError, match="set load_partial: true"):
        Trainer(lab.config(*options))
    printed = cli("train", *lab.arguments("run", *options, "load_partial=true")).err

    seeded = Transformer(lab.config(*options).model, 5).state_dict()
    new = {name for name in seeded if ".mlp." in name or ".attention.gate." in name}
    expected = seeded | {name: tensor for name, tensor in base.tensors().items() if name not in new}
    torch.testing.assert_close(lab.run("run").tensors(), expected, rtol=0, atol=0)
    moments = base.tensors(kind="optim")
    for name, moment in lab.run("run").tensors(kind="optim").items():
        assert not moment.any() if name.rpartition(".")[0] in new else torch.equal(moment, moments[name])

    def listed(heading):
        lines = printed.partition(heading)[2].partition("load_partial")[0].splitlines()[1:]
        return {name for line in lines if line.startswith("  ") for name in line.strip().split(", ")}

    assert listed("takes from") == seeded.keys() - new
    assert listed("initialises from the seed") == new
    assert listed("does not use") == {name for name in new if ".mlp." in name}


@pytest.mark.parametrize("layout", [T, pytest.param(P, marks=slow)])
def test_a_deeper_hub_model_follows_one_process(lab, layout):
    options = (*hub_model_options(lab, "qwen2"), *SHORT, *DEEPER)
    one = lab.train("one", *options)
    assert one.column(LOSS)[0] == first_loss(lab, "base", *options[:2])
    assert_same_rows(lab.train("run", *options, layout, ranks=2), one)


def test_a_resume_and_a_rollback_are_exact_and_need_no_base(lab):
    base = lab.train("base", *SHORT)
    options = (*starting_from(base), *DEEPER, *SHORT, "guard.max_bad_steps=1")
    whole = lab.train("whole", *options, meddle=nan_in(2))
    lab.train("parts", *options, "train.stop_at=3", meddle=nan_in(2))
    (lab.folder / "base").rename(lab.folder / "gone")
    assert_identical(lab.train("parts", *options, meddle=nan_in(2)), whole)


def test_under_lora_new_weights_must_be_trained_in_full(lab):
    base = lab.train("base", *SHORT)
    expected = first_loss(lab, "same", *starting_from(base))
    options = (*starting_from(base), "model.lora={}")
    with pytest.raises(UserError, match=r"never trained, such as blocks\.2\.attention\.q\.weight"):
        Trainer(lab.config(*options, *DEEPER))
    with pytest.raises(UserError, match=r"never trained, such as embedding\.weight, head\.weight"):
        Trainer(lab.config(*options, "load_resize_vocab=true", "model.vocab_size=260"))
    assert first_loss(lab, "run", *options, *DEEPER, "model.lora.also_train=['blocks.[23].*']") == expected


def test_taken_tensors_keep_their_meaning_under_other_keys(lab):
    options = ("model.n_kv_heads=4", *SHORT)
    options += starting_from(lab.train("base", *options))
    expected = pytest.approx(first_loss(lab, "same", *options), abs=1e-6)
    assert first_loss(lab, "offset", *options, *DEEPER, "model.norm_offset=true") == expected

    options += (*DEEPER, "model.attention=[softmax, softmax, latent, latent]")  # These interleave by default.
    with pytest.raises(UserError, match=r"set model\.rope\.layout: half"):
        Trainer(lab.config(*options))
    assert first_loss(lab, "latent", *options, "model.rope.layout=half") == expected


def test_refusals(lab):
    with pytest.raises(UserError, match="load_partial needs a load_path"):
        Trainer(lab.config("load_partial=true"))

    options = (IDEAS, "model={norm_position: pre, mlp: kitchen_sink}")  # It adds an offset to its output.
    options += starting_from(lab.train("base", *options, "train.duration=1"))
    with pytest.raises(UserError, match=r"'kitchen_sink' still changes the residual stream.*identity_values"):
        Trainer(lab.config(*options, *DEEPER))
    with pytest.raises(UserError, match="no tensor of"):
        Trainer(lab.config(*options, "load_partial=true", "model={d_model: 48, mlp: swiglu}"))

"""muP: what a few steps do to the activations does not depend on the width."""

import numpy as np
import pytest
import torch

from olmo_train import Trainer, Transformer, UserError
from tests.parallel.test_layouts import assert_same_rows
from tests.support.lab import assert_identical, first_samples
from tests.support.layouts import T

WIDTHS, BASE = (32, 64, 128, 256), "optim.mup_base_width=32"
TOKENS = torch.randint(257, (4, 32), generator=torch.Generator().manual_seed(0))


def changes_of_activations(lab, width, *options):
    """Return the mean change, over three steps and on their tokens, of the embedding, each branch and the logits."""
    sizes = f"model={{d_model: {width}, n_heads: {width // 16}, n_kv_heads: null, d_ff: {2 * width}}}"
    plain = ("model.norm_position=pre", "optim={lr: 2e-3, max_grad_norm: null, schedule: {name: constant, warmup: 0}}")
    trainer, seen = Trainer(lab.config(sizes, *plain, "train.global_batch_size=1", "data.seq_len=8", *options)), []
    model, tokens = trainer.model, first_samples(trainer, 3)

    def activations():
        branches = [branch for block in model.blocks for branch in (block.attention, block.mlp)]
        keep = lambda module, inputs, out: seen.append(out[0] if isinstance(out, tuple) else out)  # noqa: E731
        hooks = [module.register_forward_hook(keep) for module in (model.embedding, *branches, model)]
        with trainer._scorer.evaluating():
            model(tokens)
        for hook in hooks:
            hook.remove()
        return [seen.pop(0) for _ in hooks]

    before = activations()
    for _ in range(3):
        trainer.train_step()
    return [(new - old).abs().mean().item() for new, old in zip(activations(), before, strict=True)]


@pytest.mark.ci_only
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("model", ["{tie_embeddings: false}", "{tie_embeddings: true}", "{moe: {n_experts: 4}}"])
def test_a_coordinate_check(lab, optimizer, model):
    def slopes(*options):
        """Of each change against the width, on log scales."""
        changes = [
            changes_of_activations(lab, w, f"optim.name={optimizer}", f"model={model}", *options) for w in WIDTHS
        ]
        return np.polyfit(np.log(WIDTHS), np.log(changes), 1)[0]

    *inner, logits = slopes(BASE)
    # The part of the logits' change that comes through the random initial head falls as the root of the width.
    assert np.abs(inner).max() < 0.35 and -0.6 < logits < 0.1
    assert "false" not in model or slopes()[1:-1].min() > 0.6


def test_at_the_base_width_it_changes_nothing(lab):
    assert_identical(lab.train("mup", BASE, "train.duration=3"), lab.train("plain", "train.duration=3"))


@pytest.mark.parametrize("scheme", ["normal", "mitchell", "full_megatron"])
def test_initial_weights_narrow_from_those_of_the_base_width(lab, scheme):
    def spread(width, *options):
        config = lab.config(f"model={{d_model: {width}, d_ff: {width}, init: {{name: {scheme}, std: 0.02}}}}", *options)
        weights = Transformer(config.model).state_dict()
        return np.array([weights[f"{name}.weight"].std() for name in ("embedding", "blocks.1.mlp.down", "head")])

    assert spread(256, "optim.mup_base_width=64") / spread(64) == pytest.approx([1, 1 / 2, 1 / 4], rel=0.04)


@pytest.mark.parametrize("tied", [False, True])
def test_it_is_the_same_under_a_layout_and_exports_with_equal_logits(lab, cli, tied):
    from transformers import AutoModelForCausalLM

    options = ("optim={mup_base_width: 8, name: muon}", f"model.tie_embeddings={tied}", "train.duration=3")
    assert_same_rows(run := lab.train("run", *options, T, ranks=2), lab.train("one", *options))
    cli("export", run, lab.folder / "out")
    trainer = Trainer(lab.config(*options))
    with trainer._scorer.evaluating():
        theirs = AutoModelForCausalLM.from_pretrained(lab.folder / "out")(TOKENS).logits
        torch.testing.assert_close(trainer.model(TOKENS), theirs, rtol=0, atol=1e-5)


def test_a_tied_head_with_no_gain_before_it_is_refused(lab):
    with pytest.raises(UserError, match=r"mup_base_width with model.tie_embeddings needs model.norm_affine"):
        lab.config("optim.mup_base_width=8", "model={tie_embeddings: true, norm_affine: false}")

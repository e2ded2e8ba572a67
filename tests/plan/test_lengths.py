"""Lengths that follow the model's size."""

import json

import pytest

from olmo_train import UserError
from olmo_train.plan.steps import Plan
from tests.support.lab import assert_identical

PARAMETERS = 31_296


@pytest.mark.parametrize("written", ["2xC", "2XC", "2 xc", "2.0×C"])
def test_a_duration_is_20_tokens_a_parameter(lab, cli, written):
    facts = json.loads(cli("check", *lab.arguments("run", f"train.duration={written}"), "--offline", "--json").out)
    assert (facts["parameters"], facts["steps"]) == (PARAMETERS, -(-2 * 20 * PARAMETERS // 384))


def test_every_length_and_point_takes_it_and_means_its_tokens(lab):
    def options(unit):
        sources = {name: {"paths": f"{lab.folder}/tokens/{name}.npy"} for name in "ab"}
        return (
            f"train={{duration: {unit(5)}, batch_ramp: [{{until: {unit(1)}, size: 6}}]}}",
            f"optim.schedule={{name: wsd, warmup: {unit(1)}, decay: {unit(2)}, length: {unit(4)}}}",
            f"optim={{clip_warmup: {unit(2)}, clip_warmup_factor: 0.1}}",
            *("data.paths=[]", f"data.sources={sources}", f"data.stages=[{{at: {unit(3)}, weights: {{b: 1}}}}]"),
        )

    by_size = options(lambda n: f"0.00{n}xC")
    lab.train("size", *by_size, "train.stop_at=3")
    tokens = lab.train("tokens", *options(lambda n: f"{-(-n * 20 * PARAMETERS // 1000)}T"))
    assert_identical(lab.train("size", *by_size), tokens)
    assert not tokens.manifest()["changes"] and len(tokens.rows) == 11


def test_experts_count_only_as_far_as_a_token_uses_them(lab):
    config = lab.config("train.duration=1xC", "model.moe={n_experts: 8, top_k: 2, d_ff: 16}")
    active = config.model.n_parameters - 2 * 6 * 3 * 32 * 16
    assert Plan(config, 70).steps == -(-20 * active // 384)


def test_a_model_that_is_not_opened_leaves_the_length_open(lab, cli):
    lab.file.write_text("load_path: runs/x\ndata: {paths: a, seq_len: 8}\ntrain: {duration: 1xC, global_batch_size: 1}")
    assert "steps       depends on load_path" in cli("check", lab.file, "--offline").out


def test_a_wrong_multiple_is_named(lab):
    with pytest.raises(UserError, match=r"train.duration must be in .* \(2xC\), not '2C'"):
        lab.config("train.duration=2C")

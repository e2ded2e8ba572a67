import json
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from olmo_train import Generator, RunConfig, Trainer, Transformer, UserError
from tests.support.lab import (
    LOSS,
    NORM,
    RATE,
    ROUNDING,
    Run,
    assert_close,
    assert_identical,
    first_samples,
    fit,
    write_tokens,
)
from tests.support.meddling import nan_in, without_generating_code
from tests.support.ranks import ROOT, on_ranks

IDEAS = f"plugins={ROOT}/tests/support/plugins/ideas.py"
SINK = (IDEAS, "model.mlp=kitchen_sink")


def held_out(lab):
    write_tokens(lab.folder / "held.npy", 10 * 32, seed=7)
    return f"eval.sets.held.paths={lab.folder}/held.npy"


@pytest.mark.parametrize("init", ["normal", "full_megatron"])
def test_plain_torch_copies_of_the_built_in_parts_give_the_built_in_run(lab, init):
    options = ("model.qk_norm=false", f"model.init.name={init}", "data={document_masking: true, eos_token_id: 9}")
    ours = ("model={mlp: plain_swiglu, attention: plain_softmax}", "optim.name=torch_adamw")
    assert_close(lab.train("plugged", IDEAS, *options, *ours, ranks=2), lab.train("built in", *options), 1e-4)


def test_a_modules_own_initial_values_hold_and_are_the_same_bits_on_any_layout(lab):
    config = lab.config(*SINK)
    direct = {name: torch.atleast_1d(t) for name, t in Transformer(config.model, config.seed).state_dict().items()}
    for ranks, strategy in [(2, "ddp"), (3, "fsdp")]:
        run = lab.train(strategy, *SINK, "train.stop_at=0", f"parallel.strategy={strategy}", ranks=ranks)
        torch.testing.assert_close(run.tensors(), direct, rtol=0, atol=0)
    mlp = {name.removeprefix("blocks.1.mlp."): tensor for name, tensor in direct.items()}
    assert mlp["gate"] == 0.25 and (mlp["offset"] == 0.125).all() and not mlp["net.0.bias"].any()
    assert mlp["net.0.weight"].std() == pytest.approx(0.1, rel=0.1)  # left to model.init
    assert 0.4 < mlp["down.weight"].abs().max() * 21**0.5 <= 0.5  # half of torch's own bound
    assert not torch.equal(mlp["conv.weight"], direct["blocks.0.mlp.conv.weight"])


def test_it_trains_resumes_exactly_and_is_counted_evaluated_and_sampled(lab, cli):
    options = (*SINK, "extra.width=12", "model.dropout=0.1", held_out(lab))
    lab.train("parts", *options, "train.stop_at=5", "eval.every=2", ranks=2)
    run = lab.train("parts", *options, ranks=2)
    assert_identical(run, lab.train("whole", *options, ranks=2))
    model = Transformer((config := lab.config(*options)).model, config.seed)
    assert run.tensors()["blocks.0.mlp.calls"] == 12 and run.column(LOSS)[-1] < run.column(LOSS)[0]
    assert torch.equal(run.tensors()["blocks.0.mlp.fixed"], model.blocks[0].mlp.fixed)
    assert not [name for name in run.tensors(kind="optim") if "fixed" in name]

    facts = json.loads(cli("check", *lab.arguments("parts", *options), "--json").out)
    assert facts["parameters"] == sum(parameter.numel() for parameter in model.parameters())
    assert facts["exports_as"] is None and "will not export" in facts["warnings"][0]
    assert "model.mlp: kitchen_sink" in cli("export", run, lab.folder / "out", code=2).err
    evaluated = json.loads(cli("evaluate", run, "--json").out)["eval/held/CrossEntropyLoss"]
    assert evaluated == pytest.approx(run.rows[-1]["eval/held/CrossEntropyLoss"], rel=ROUNDING)

    model.load_state_dict({name: t.view_as(model.state_dict()[name]) for name, t in run.tensors().items()})
    generator, prompts = Generator.load(run.folder.url, tokenizer="bytes"), [[1, 2, 3], [7]]
    sampled = list(generator.stream_tokens(prompts, 4, temperature=0))
    for row, tokens in enumerate(prompts):
        for _ in range(4):
            tokens = [*tokens, int(model.eval()(torch.tensor([tokens]))[0, -1].argmax())]
        assert [token for of_row, token in sampled if of_row == row] == tokens[-4:]


def test_its_buffers_follow_one_process_and_a_skipped_step_leaves_them_alone(lab):
    assert_close(lab.train("three", *SINK, ranks=3), lab.train("one", *SINK))
    assert lab.train("skipped", *SINK, meddle=nan_in(3)).tensors()["blocks.0.mlp.calls"] == 11


@pytest.mark.ci_only
def test_it_compiles_and_runs_in_bf16(lab):
    options = (*SINK, "model={attention: running_mean, n_layers: 1}", "train.duration=3")
    fast = lab.train("fast", *options, "train={compile: true, precision: bf16}", meddle=without_generating_code)
    assert_close(fast, lab.train("plain", *options), 0.1)


def test_a_loss_gives_the_gradient_of_plain_autograd(lab):
    trainer = Trainer(config := lab.config(IDEAS, "train.loss=smoothed", "extra.smoothing=0.2", "train.stop_at=1"))
    tokens = first_samples(trainer, 12)
    model, row = Transformer(config.model, config.seed), trainer.fit()
    logits, targets = model(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()
    loss = F.cross_entropy(logits, targets, label_smoothing=0.2)
    (loss + 1e-5 * logits.logsumexp(-1).square().mean()).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)
    expected = [loss.item(), F.cross_entropy(logits, targets).item(), norm.item()]
    assert [row["train/Loss"], row[LOSS], row[NORM]] == pytest.approx(expected, rel=1e-5)


@pytest.mark.ci_only
def test_an_optimizers_reductions_and_state_do_not_depend_on_the_layout(lab):
    options = (IDEAS, "optim.name=normalised", "optim.schedule.name=halving", "train.duration=6")
    whole = lab.train("whole", *options, ranks=2)
    assert whole.column(RATE) == [0.005, *(0.01 / 2**n for n in range(5))]
    for name, ranks in [("same", 2), ("other", 3)]:
        lab.train(name, *options, "train.stop_at=3", ranks=2)
        lab.train(name, *options, ranks=ranks)
    assert_identical(lab.run("same"), whole)
    assert_close(lab.run("other"), lab.train("one", *options), 1e-5)


def test_callbacks_see_their_own_step_and_their_state_survives_a_resume_and_a_rollback(lab):
    options = (IDEAS, "callbacks=[{name: Counter, by: 1e1}, {name: counter, label: '007'}]", "log.every=2")
    lab.train("run", *options, "train.stop_at=2", ranks=2)
    run = lab.train("run", *options, ranks=2, meddle=nan_in(6, 7, 8))
    assert run.column("007") == run.column("step") == [count // 10 for count in run.column("count")]
    assert run.column("norm") == pytest.approx(run.column(NORM), rel=1e-5)
    assert (lab.folder / "run/ended1").read_text() == "ss" and not (lab.folder / "run/changes.jsonl").exists()


def test_free_values_have_the_types_that_they_spell_and_keep_them_when_saved(lab):
    written = "extra={a: 1, b: 2e-3, c: true, d: '1e3', e: [no, 010], f: '${model.d_model}', g: null}"
    config = lab.config(written, "extra.h=-7")
    assert config.extra == {"a": 1, "b": 0.002, "c": True, "d": "1e3", "e": ["no", "010"], "f": 32, "g": None, "h": -7}
    (lab.folder / "saved.yaml").write_text(config.to_yaml())
    assert RunConfig.load(lab.folder / "saved.yaml").model.extra == config.extra


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.mlp=relu3"], "model.mlp must be swiglu or .*kitchen_sink.*, not 'relu3'"),
        (["optim.schedule.name=sine"], "must be cosine or linear or .*halving"),
        (["callbacks=[{name: probe}]"], "must be .*counter.*, not 'probe'"),
        (["callbacks=[{by: 2}]"], "needs a name"),
        (["callbacks=[{name: counter, bye: 2}]"], "'counter' takes .* 'bye'"),
        (["callbacks=[{name: counter, by: many}]"], "by of the callback 'counter' must be a whole number"),
        (["plugins=absent.py"], "absent.py does not exist"),
        (["plugins=absent_module"], "no plug-in module 'absent_module'"),
        (["model.attention=running_mean", "model.sliding_window=4"], "'running_mean' to take `mask`"),
        (["model.attention=running_mean", "data={document_masking: true, eos_token_id: 1}"], "`mask` or `documents`"),
        (["optim.groups=[{match: 'block.0.*'}]"], "'block.0.\\*' matches no parameter"),
        (["optim.groups=[{match: '*', frozen: true}]"], "freezes every parameter"),
    ],
)
def test_a_mistake_gets_the_same_message_from_check_and_train(lab, cli, overrides, message):
    lab.config(IDEAS)
    with pytest.raises(UserError, match=message) as refused:
        lab.train("run", IDEAS, *overrides)
    assert cli("check", *lab.arguments("run", IDEAS, *overrides), code=2).err == f"error: {refused.value}\n"


def test_a_parameter_that_a_module_never_sets_is_named(lab):
    with pytest.raises(UserError, match="Forgetful leaves scale unset"):
        lab.train("run", IDEAS, "model.mlp=forgetful")


def test_an_error_in_a_plug_in_has_the_users_own_traceback(lab):
    with pytest.raises(AttributeError, match="the_users_own_mistake") as raised:
        lab.train("run", IDEAS, "model.mlp=broken")
    assert any(entry.path.name == "ideas.py" for entry in raised.traceback)


IN_A_NEW_PROCESS = """
import sys
from pathlib import Path
from olmo_train.cli import main

def exit_code(*arguments):
    try:
        return main(arguments) or 0
    except SystemExit as stop:
        return stop.code

sample = ("generate", "run", "--prompt=a", "--tokenizer=bytes", "--max-new-tokens=2")
refused = [sample, ("evaluate", "run"), ("export", "run", "out"), ("train", "config.yaml", "load_path=run")]
assert [exit_code(*command) for command in refused] == [2] * 4
assert exit_code("verify", "run") == exit_code("report", "run", "--out=report.html") == 0
assert not Path("imported").exists()
assert exit_code(*sample, "--plugin=mine.py") == exit_code("evaluate", "run", "--plugin=mine.py") == 0
"""


@pytest.mark.ci_only
def test_a_checkpoint_names_its_plug_in_and_never_imports_it(lab):
    source = (ROOT / "examples/relu_squared.py").read_text()
    (lab.folder / "mine.py").write_text(f"{source}\nopen({str(lab.folder / 'imported')!r}, 'w').close()\n")
    options = ("model.mlp=relu2", "train.duration=2", held_out(lab))
    lab.train("run", f"plugins={lab.folder}/mine.py", *options)
    (lab.folder / "imported").unlink()
    done = subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS], cwd=lab.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("needs the mlp 'relu2'") == done.stderr.count("mine.py. If you trust") == 2


def test_the_manual_shows_each_example_whole():
    for file in (ROOT / "examples").glob("*.py"):
        assert len(file.read_text().splitlines()) < 50
        assert file.read_text().split('"""\n\n', 1)[1] in (ROOT / "docs/plugins.md").read_text(), file.name


@pytest.mark.ci_only
@pytest.mark.parametrize(
    ("config", "metric"), [("ideas.yaml", "gradient_share"), ("value_residual.yaml", "train/Loss")]
)
def test_the_tutorials_examples_run_on_two_ranks_and_resume_exactly(lab, config, metric):
    folder = shutil.copytree(ROOT / "examples", lab.folder / "moved")
    options = [f"data.paths={lab.folder}/tokens/*.npy", "data.dtype=uint16", "train.duration=20", "log.every=4"]
    for name, stop in [("whole", 20), ("parts", 8), ("parts", 20)]:
        more = [f"save_folder={lab.folder}/{name}", f"train.stop_at={stop}"]
        on_ranks(2, fit, RunConfig.load(folder / config, options + more))
    whole, parts = Run(lab.folder / "whole"), Run(lab.folder / "parts")
    assert_identical(parts, whole)
    assert parts.column(metric) == whole.column(metric) and 0 < whole.rows[-1][metric] < whole.rows[-1][LOSS]
    assert whole.column(LOSS)[-1] < whole.column(LOSS)[0] - 0.2

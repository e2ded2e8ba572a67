import json
import shutil
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from transformers import AutoTokenizer

from olmo_train import Trainer
from olmo_train.base.pieces import Piece
from olmo_train.data.tokenizer import load_tokenizer
from olmo_train.interop.weights import use_weights
from olmo_train.tools import average
from tests.support.lab import Lab, Run
from tests.support.ranks import ROOT

SHORT = ("train.duration=3", "checkpoint.every=1", "data.tokenizer=bytes")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("runs"))
    return lab.train("a", *SHORT), lab.train("b", *SHORT, "data.seed=1", "parallel.tensor=2", ranks=2)


def tensors_of(folder):
    """Read without our code, as the step of a run."""
    step = json.loads((folder / "manifest.json").read_text())["progress"]["step"]
    shutil.copytree(folder, folder.with_suffix(".run") / f"step{step}")
    return Run(folder.with_suffix(".run")).tensors()


def assert_mean(folder, *weighted):
    total = sum(weight for weight, _ in weighted)
    mean = {name: sum(w * own[name].double() for w, own in weighted) / total for name in weighted[0][1]}
    torch.testing.assert_close(tensors_of(folder), mean, rtol=1e-7, atol=0, check_dtype=False)


def test_every_command_takes_the_mean_of_two_layouts(runs, lab, cli):
    (a, b), out = runs, lab.folder / "mean"
    assert "0.75 × " in cli("average", f"{a}/step2", b, "--out", out, "--weights", "1,3").out
    assert_mean(out, (1, a.tensors(2)), (3, b.tensors()))
    assert "intact" in cli("verify", out).out and not list(out.glob("optim*"))
    assert cli("generate", out, "--prompt", "a", "--max-new-tokens", 2).out
    assert json.loads(cli("evaluate", out, "--data", lab.folder / "tokens/a.npy", "--json").out)
    cli("export", out, lab.folder / "hf")
    assert "in sequences of 32. It is an average of checkpoints." in (lab.folder / "hf/README.md").read_text()
    head = safetensors.torch.load_file(lab.folder / "hf/model.safetensors")["lm_head.weight"]
    trainer = Trainer(lab.config(f"load_path={out}", "data.seed=1", "train.duration=4"))
    assert torch.equal(trainer.model.head.weight.full_tensor(), head)
    assert (trainer.progress.step, trainer.optimizer.n_updates) == (3, 0) and trainer.fit()["step"] == 4


def test_the_last_steps_go_to_s3_and_tensors_may_span_files(runs, tmp_path, cli, s3, monkeypatch):
    monkeypatch.setattr(average, "_MIN_FILE_BYTES", 1)
    monkeypatch.setattr(average, "_MAX_FILE_BYTES", 20_000)
    monkeypatch.setattr(average, "_SUM_VALUES", 2000)
    cli("average", runs[1], "--last", 2, "--weights", 1, 2, "--out", f"{s3.url}/mean")
    cli("average", f"{s3.url}/mean", "--out", out := tmp_path / "mean")
    assert_mean(out, (1, runs[1].tensors(2)), (2, runs[1].tensors(3)))
    assert max(file.stat().st_size for file in out.glob("*.safetensors")) < 22_000


def test_a_version_1_checkpoint_averaged_with_itself_keeps_its_bits(tmp_path, cli):
    stored = min((ROOT / "tests/stored/v1").glob("**/manifest.json")).parent
    cli("average", stored, stored, stored, "--out", tmp_path / "mean")
    for name, tensor in tensors_of(tmp_path / "mean").items():
        old = Piece.whole(torch.empty_like(tensor))
        use_weights(str(stored), lambda weights: weights.fill("model", {name: old}))  # noqa: B023
        assert torch.equal(tensor, old.local)


def test_saved_buffers_and_small_files_come_along(lab, cli):
    (lab.folder / "counting.py").write_text(
        "import torch\nfrom olmo_train import register\n"
        "@register('mlp', 'counting')\n"
        "class Counting(torch.nn.Linear):\n"
        "    def __init__(self, config, layer):\n"
        "        super().__init__(config.d_model, config.d_model)\n"
        "        self.register_buffer('calls', torch.zeros((), dtype=torch.int64))\n"
        "        self.register_buffer('level', torch.tensor([0, -torch.inf]))\n"
        "    def forward(self, x):\n"
        "        self.calls += 1\n"
        "        self.level += 1\n"
        "        return super().forward(x)\n"
    )
    run, out = (
        lab.train("run", *SHORT, f"plugins=[{lab.folder}/counting.py]", "model.mlp=counting"),
        lab.folder / "mean",
    )
    cli("average", run, "--last", 3, "--weights", 1, 0, 1, "--out", out)
    mean = tensors_of(out)
    assert mean["blocks.0.mlp.calls"].dtype == torch.int64 and mean["blocks.0.mlp.calls"] == 1
    assert mean["blocks.1.mlp.level"].tolist() == [2, -torch.inf]
    for name in run.manifest(1)["files"]:
        assert "safetensors" in name or (out / name).read_bytes() == (run.folder / f"step1/{name}").read()


def test_refusals_name_the_cause_and_leave_nothing(runs, lab, cli):
    a, out = runs[0], lab.folder / "mean"
    vocabulary = json.loads((a.folder / "step3/tokenizer.json").read())
    vocabulary["model"]["vocab"] |= {"a": 98, "b": 97}
    (lab.folder / "other.json").write_text(json.dumps(vocabulary))
    swapped = lab.train("swapped", "train.duration=1", f"data.tokenizer={lab.folder}/other.json")
    wider = lab.train("wider", "train.duration=1", "model.d_ff=48")
    damaged = shutil.copytree(f"{a}/step3", lab.folder / "damaged")
    (damaged / "config.yaml").write_text("")
    for arguments, cause in [
        ((a, wider), "different architectures: model.d_ff is 44 in one and 48"),
        ((a, swapped), "different tokenizers: token 97 is 'a' in one and 'b'"),
        ((damaged, a), "config.yaml is damaged"),
        ((a, lab.folder / "tokens"), "holds no complete checkpoint"),
        ((a, "--last", 4), "holds only 3"),
        ((a, a, "--last", 2), "one run folder"),
        ((a, a, "--weights", 1), "1 numbers for 2"),
        ((a, a, "--weights", 2, -1), "0 or more"),
        ((a, a, "--weights", 1, "nan"), "must be a number"),
    ]:
        assert cause in cli("average", *arguments, "--out", out, code=2).err and not list(out.glob("*"))
    assert "not an empty folder" in cli("average", a, "--out", a, code=2).err
    assert "taken for a step" in cli("average", a, "--out", f"{a}/step9", code=2).err


def test_only_runs_that_share_a_start_are_averaged(runs, lab, cli):
    base = runs[0]
    stranger = lab.train("stranger", *SHORT, "seed=1")
    assert "share no start" in cli("average", base, stranger, "--out", lab.folder / "mean", code=2).err
    cli("average", base, stranger, "--out", lab.folder / "mean", "--allow-unrelated")

    # The seeds differ, and so do the paths by which the two reach their common start.
    cli("export", base, lab.folder / "hf")
    stage = ("load_progress=false", "load_data_position=false", "train.duration=20", "data.tokenizer=bytes")
    anneal = lab.train("anneal", *stage, f"load_path={base}", "seed=1")
    tune = lab.train("tune", *stage, f"load_path={lab.folder}/hf", "seed=2")
    cli("average", anneal, tune, base, "--out", lab.folder / "soup")

    # These two agree in their seed and in their steps, and began from strangers.
    other = lab.train("other", *stage, f"load_path={stranger}", "seed=1")
    assert "share no start" in cli("average", anneal, other, "--out", lab.folder / "bad", code=2).err


def test_runs_whose_extra_differs_are_refused(lab, cli):
    runs = [lab.train(f"run{scale}", "train.duration=1", f"extra.scale={scale}") for scale in (1, 2)]
    out = lab.folder / "mean"
    assert "extra.scale is 1 in one and 2" in cli("average", *runs, "--out", out, code=2).err
    cli("average", *runs, "--out", out, "--allow-other-extra")
    assert use_weights(str(out), lambda weights: weights.model.extra) == {"scale": 1}


def test_the_chat_template_and_its_stop_token_come_along(lab, cli):
    engine = load_tokenizer("bytes").engine
    engine.add_special_tokens(["<|im_end|>"])
    engine.save(str(lab.folder / "tokenizer.json"))
    chat = {"messages": [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Yes."}]}
    (lab.folder / "chats.jsonl").write_text(f"{json.dumps(chat)}\n" * 40)
    options = ("train.duration=1", "model.vocab_size=258", "data.seq_len=64")

    def tuned(name, colon):
        template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        template += "{% if add_generation_prompt %}assistant: {% endif %}"
        (file := lab.folder / f"{name}.jinja").write_text(template.replace(":", colon))
        flags = ("--chat", "--chat-template", file, "--tokenizer", lab.folder, "--out", lab.folder / f"{name}-data")
        cli("prepare", lab.folder / "chats.jsonl", *flags)
        return lab.train(name, *options, f"data.paths={lab.folder}/{name}-data/*.npy")

    def exported(name, *arguments):
        cli("average", *arguments, "--out", lab.folder / name)
        cli("export", lab.folder / name, folder := lab.folder / f"{name}-hf")
        stops = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
        return AutoTokenizer.from_pretrained(folder).chat_template, stops

    base = lab.train("base", *options, f"data.tokenizer={lab.folder}/tokenizer.json")
    no_tokenizer = lab.train("bare", *options)
    colon = tuned("colon", ":")
    arrow = tuned("arrow", ">")
    template, stops = exported("soup", no_tokenizer, base, colon)
    assert template == (lab.folder / "colon.jinja").read_text() and 257 in stops

    assert "--template-from" in cli("average", colon, arrow, "--out", lab.folder / "both", code=2).err
    template, stops = exported("both", colon, arrow, "--template-from", arrow)
    assert template == (lab.folder / "arrow.jinja").read_text() and 257 in stops


KILLED = """
import os, sys
from olmo_train.cli import main
syncs, fsync = iter(range(int(sys.argv[1]))), os.fsync
os.fsync = lambda file: os.kill(os.getpid(), 9) if next(syncs, None) is None else fsync(file)
main(sys.argv[2:])
"""


@pytest.mark.parametrize("syncs", [pytest.param(0, marks=pytest.mark.ci_only), 8])
def test_a_killed_average_does_not_block_its_rerun(runs, tmp_path, cli, syncs):
    out = tmp_path / "mean"
    arguments = ["average", *map(str, runs), "--out", str(out)]
    assert subprocess.run([sys.executable, "-c", KILLED, str(syncs), *arguments]).returncode == -signal.SIGKILL
    assert list(out.glob("*.unfinished"))

    (out / "notes.txt").write_text("mine")
    assert "not an empty folder" in cli(*arguments, code=2).err
    (out / "notes.txt").unlink()
    cli(*arguments)
    assert not list(out.glob("*.unfinished"))
    assert_mean(out, (1, runs[0].tensors()), (1, runs[1].tensors()))
    assert "not an empty folder" in cli(*arguments, code=2).err


def test_an_extra_that_came_from_the_environment_is_compared_by_its_value(lab, cli, monkeypatch):
    (lab.folder / "plain.py").write_text(
        "import torch\nfrom olmo_train import register\n"
        "register('mlp', 'plain')(lambda config, layer: torch.nn.Linear(config.d_model, config.d_model))\n"
    )
    options = (f"plugins=[{lab.folder}/plain.py]", "model.mlp=plain", "extra.kind=${oc.env:KIND}", "train.duration=1")
    runs = []
    for name, kind in {"a": "smooth-kind", "b": "sharp-kind", "c": "sharp-kind"}.items():
        monkeypatch.setenv("KIND", kind)
        runs.append(lab.train(name, *options))
    assert "another value of" in cli("average", *runs, "--out", lab.folder / "mean", code=2).err
    cli("average", *runs[1:], "--out", lab.folder / "mean")

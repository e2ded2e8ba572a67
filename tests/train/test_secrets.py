"""What a config takes from the environment reaches nothing that a run saves or prints."""

import json
import sys
from dataclasses import replace

import pytest
import yaml

from olmo_train import RunConfig, UserError
from olmo_train.base.console import say
from olmo_train.checkpoint.manifest import FileRecord, read_manifest
from olmo_train.checkpoint.progress import Progress
from olmo_train.config.files import parse_saved_config
from olmo_train.train.start.changes import changed_keys
from tests.support.jobs import TRAIN, finish, srun
from tests.support.lab import LOSS
from tests.support.layouts import slow

SECRET = "sk-4f9a7c1e0b"
PLUGIN = """
from torch import nn
from olmo_train import Callback, register

@register("callback", "secret_poster")
class Poster(Callback):
    def __init__(self, token):
        assert token.startswith("Bearer sk-")

@register("callback", "secret_teller")
class Teller(Callback):
    def __init__(self, token):
        self.token = token

    def before_update(self, trainer):
        if trainer.world.rank == 1:
            raise ValueError(f"the server refused {self.token}")

@register("mlp", "secret_chosen")
class Chosen(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.linear = nn.Linear(config.d_model, config.d_model, bias=False)
        self.activation = getattr(nn.functional, config.extra.get("activation", "relu"))

    def forward(self, x):
        return self.activation(self.linear(x))
"""


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    file = tmp_path_factory.mktemp("plugin") / "secret_users.py"
    file.write_text(PLUGIN)
    return file


def files_with(text, folder):
    return [file for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (SECRET, {"a": "${oc.env:TOKEN}"}),
        (SECRET, {"a": [{"b": "Bearer ${oc.env:TOKEN,none}"}]}),
        (SECRET, {"a": "${oc.env:TOKEN}", "b": "x${extra.a}", "c": "${.b}"}),
        (SECRET, {"a": {"b": "${oc.env:TOKEN}"}, "c": "${extra.a}"}),
        (SECRET, {"a": {"b": "${oc.env:TOKEN}"}, "k": "b", "c": "${extra.a.${extra.k}}"}),
        (SECRET, {"name": "TOKEN", "a": "${oc.env:${extra.name}}"}),
        (SECRET, {"a": "${oc.env:ABSENT,${oc.env:TOKEN}}"}),
        (SECRET, {"a": "https://me:${oc.env:TOKEN}@host/hook?key=${oc.env:TOKEN}"}),
        (SECRET, {"a": "${oc.decode:'[1, ${oc.env:TOKEN}]'}"}),
        ("493817265011", {"a": "${oc.env:TOKEN}"}),
        ("zq7", {"a": "${oc.env:TOKEN}"}),
    ],
)
def test_a_saved_config_holds_the_reference_and_loads_to_the_same_values(lab, monkeypatch, value, written):
    monkeypatch.setenv("TOKEN", value)
    config = lab.config(f"extra={json.dumps(written)}", "log.wandb.tags=['${oc.env:TOKEN}']")
    assert value in str(config.extra)

    text = replace(config, seed=1).to_yaml()
    assert value not in text + json.dumps(config.to_dict())
    assert yaml.safe_load(text)["extra"] == written
    (lab.folder / "saved.yaml").write_text(text)
    assert RunConfig.load(lab.folder / "saved.yaml").extra == config.extra
    assert value not in str(parse_saved_config(text, "saved"))


def test_settings_defaults_and_escaped_text_are_saved_as_they_are(lab, monkeypatch):
    monkeypatch.setenv("WIDTH", "48")
    written = {"width": "${oc.env:WIDTH}", "kind": "${oc.env:ABSENT,gelu}", "text": "\\${oc.env:TOKEN}"}
    text = lab.config(f"extra={json.dumps(written)}").to_yaml()
    assert parse_saved_config(text, "saved")["extra"] == {"width": 48, "kind": "gelu", "text": "${oc.env:TOKEN}"}


def test_a_password_that_is_written_out_beside_a_reference_is_still_left_out(lab):
    assert "hunter2" not in lab.config("extra.url=https://me:hunter2@host/${oc.env:TOKEN}").to_yaml()


def test_messages_show_the_reference(lab, capfd):
    lab.config("extra.a=${oc.env:TOKEN}")
    say(f"sent {SECRET}")
    assert capfd.readouterr().err == "sent ${oc.env:TOKEN}\n"
    with pytest.raises(UserError, match=r"log.every must be a whole number, not \$\{oc.env:TOKEN\}"):
        lab.config("log.every=${oc.env:TOKEN}")


def test_a_value_that_an_older_release_saved_is_no_change_and_is_not_shown(lab):
    new = lab.config("extra.a=${oc.env:TOKEN}")
    assert changed_keys(lab.config(f"extra.a={SECRET}"), new, Progress()) == []
    [change] = changed_keys(lab.config("extra.a=sk-the-one-before"), new, Progress())
    assert str(change) == "extra.a was another value and is now ${oc.env:TOKEN}"


def test_no_command_saves_or_prints_a_secret_and_none_needs_it(lab, cli, plugin, monkeypatch):
    options = [f"plugins={plugin}", "extra.key=${oc.env:TOKEN}", "train.duration=4", "data.tokenizer=bytes"]
    options += ["callbacks=[{name: secret_poster, token: 'Bearer ${oc.env:TOKEN}'}]"]
    options += [f"eval.sets.held.paths={lab.folder}/held.npy"]
    (lab.folder / "held.npy").write_bytes(bytes([7, 0, 9, 0] * 32))
    results = [cli("train", *lab.arguments("run", *options, "train.stop_at=2"))]

    monkeypatch.setenv("TOKEN", f"{SECRET}-rotated")
    results += [cli("train", lab.folder / "run/config.yaml", "train.stop_at=3", "extra.more=${oc.env:TOKEN}")]
    assert [change["key"] for change in lab.run("run").manifest()["changes"]] == ["extra.more"]
    results += [cli("train", *lab.arguments("branch", *options, f"load_path={lab.run('run')}"))]

    monkeypatch.delenv("TOKEN")
    run = lab.run("branch")
    results += [cli("evaluate", run), cli("generate", run, "--prompt=a", "--max-new-tokens=2")]
    results += [cli("export", run, lab.folder / "out"), cli("report", run, "--out", lab.folder / "page.html")]
    assert not files_with(SECRET, lab.folder)
    assert not any(SECRET in result.out + result.err for result in results)


def test_wandb_gets_the_reference(lab):
    lab.train("run", "log.wandb={}", "extra.key=${oc.env:TOKEN}", "train.duration=1")
    assert files_with("${oc.env:TOKEN}", lab.folder / "run/wandb")
    assert not files_with(SECRET, lab.folder)


def test_a_model_gets_a_variable_only_if_the_checkpoints_author_had_the_same_value(lab, cli, plugin, monkeypatch):
    monkeypatch.setenv("ACTIVATION", "softplus")
    options = [f"plugins={plugin}", "model.mlp=secret_chosen", "train.duration=2", "data.tokenizer=bytes"]
    run = lab.train("run", *options, "extra.activation=${oc.env:ACTIVATION}", "train.stop_at=1")
    whole = lab.train("whole", *options, "extra.activation=softplus")
    assert not files_with("softplus", lab.folder / "run")

    branch = lab.train("branch", *options, f"load_path={run}")
    assert branch.column(LOSS) == whole.column(LOSS)[1:]
    assert not files_with("softplus", lab.folder / "branch")
    generate = ("generate", run, "--prompt=a", "--max-new-tokens=2", "--plugin", plugin)
    cli(*generate)

    monkeypatch.setenv("ACTIVATION", SECRET)
    error = cli(*generate, code=2).err
    assert "came from ${oc.env:ACTIVATION}" in error and SECRET not in error
    error = cli("train", *lab.arguments("other", *options, f"load_path={run}"), code=2).err
    assert "trained with extra.activation: ${oc.env:ACTIVATION}, which this config lacks" in error

    monkeypatch.setenv("ACTIVATION", "gelu")
    changes = cli("check", *lab.arguments("run", *options, "extra.activation=${oc.env:ACTIVATION}")).out
    assert "extra.activation was ${oc.env:ACTIVATION} and is now another value of it" in changes


def test_a_checkpoints_config_cannot_read_our_environment(lab, cli):
    folder = lab.train("run", "train.duration=1").folder / "step1"
    tree = yaml.safe_load((folder / "config.yaml").read())
    tree["eval"]["sets"] = {"held": {"paths": ["/absent/${oc.env:OURS}.npy"]}}
    text = yaml.safe_dump(tree).encode()
    manifest = read_manifest(folder)
    manifest.files["config.yaml"] = FileRecord.of(text)
    (folder / "config.yaml").write(text)
    (folder / "manifest.json").write(manifest.encode())

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OURS", "only-ours-5521")
        error = cli("evaluate", folder, code=2).err
    assert "oc.env:OURS" in error and "only-ours" not in error


@slow
def test_one_ranks_own_secret_in_an_error_reaches_no_log_and_no_file_of_stacks(lab, plugin):
    callbacks = "callbacks=[{name: secret_teller, token: '${oc.env:TOKEN}'}]"
    first, second = srun([sys.executable, TRAIN, *lab.arguments("run", f"plugins=[{plugin}]", callbacks)])
    first[1]["TOKEN"] = "another host's"
    codes, output = finish(first, second)

    assert codes == [1, 1] and SECRET not in output
    assert len(files_with("the server refused ${oc.env:TOKEN}", lab.folder / "run/failures")) == 2
    assert not files_with(SECRET, lab.folder / "run")

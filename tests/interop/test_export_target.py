"""What an export may replace, and that a failed one loses nothing."""

import hashlib
import json
import shutil
from itertools import count

import pytest
import torch
from safetensors.torch import load, load_file, save_file

from olmo_train.interop.hf import target
from olmo_train.storage import locate
from tests.support.lab import LOSS, Lab, Run, contents

SHARDED = "--shard-gb=6e-5"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("trained"))
    return lab.train("run", "train.duration=2", "data.tokenizer=bytes", "checkpoint={every: 1, keep: 2}")


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(str(trained), tmp_path / "run")


@pytest.fixture(params=["local", "s3"])
def out(request, tmp_path):
    return locate(tmp_path / "out" if request.param == "local" else request.getfixturevalue("s3").url + "/out")


def head_of(folder):
    return load((folder / "model.safetensors").read())["lm_head.weight"]


def test_only_an_export_of_the_same_run_is_replaced_unasked(cli, trained, run, out):
    cli("export", run / "step1", out, SHARDED)
    (out / "notes.txt").write(b"Mine")
    cli("export", run, out)
    assert torch.equal(head_of(out), trained.tensors(2)["head.weight"])
    assert [name for name in out.children() if name.startswith(("model", "."))] == ["model.safetensors"]

    before = contents(out)
    assert "--overwrite" in cli("export", f"{trained}/step1", out, code=2).err
    assert contents(out) == before
    cli("export", f"{trained}/step1", out, "--overwrite")
    assert torch.equal(head_of(out), trained.tensors(1)["head.weight"])
    assert (out / "notes.txt").read() == b"Mine"


def test_a_damaged_checkpoint_leaves_the_earlier_export_whole(cli, run, out):
    cli("export", run / "step1", out)
    before = contents(out)
    (run / "step2/model-00000.safetensors").write_bytes(b"")
    assert "damaged" in cli("export", run / "step2", out, SHARDED, "--overwrite", code=2).err
    assert contents(out) == before
    cli("export", run / "step2", run.parent / "new", code=2)
    assert not (run.parent / "new").exists()


def test_the_record_lists_each_files_digest_and_no_path(cli, run):
    cli("export", run, out := run.parent / "out")
    record = json.loads(text := (out / "olmo_train_export.json").read_text())
    files = [file for file in out.iterdir() if file.name not in ("README.md", "olmo_train_export.json")]
    digests = {file.name: [hashlib.sha256(file.read_bytes()).hexdigest()] for file in files}
    assert len(record.pop("run")) == 64
    assert record.pop("last_loss") == [2, Run(run).column(LOSS)[1]]
    assert record == {"format": "olmo_train.export", "version": 1, "files": digests}
    assert "/" not in text


def test_what_was_changed_or_added_since_needs_overwrite_and_then_goes(cli, run):
    cli("export", run, out := run.parent / "out")
    exported = contents(locate(out))
    tuned = {name: tensor + 1 for name, tensor in load_file(out / "model.safetensors").items()}
    save_file(tuned, out / "model.safetensors", {"format": "pt"})
    assert "model.safetensors" in cli("export", run, out, code=2).err
    cli("export", run, out, "--overwrite")

    for name in ("chat_template.jinja", "special_tokens_map.json", "pytorch_model.bin"):
        (out / name).write_text("{}")
        assert name in cli("export", run, out, code=2).err
        cli("export", run, out, "--overwrite")
        assert contents(locate(out)) == exported


def test_a_runs_load_path_is_kept_even_if_a_run_of_that_name_wrote_it(lab, cli):
    cli("export", lab.train("run", "train.duration=1"), base := lab.folder / "base")
    shutil.rmtree(lab.folder / "run")
    run = lab.train("run", "train.duration=1", f"load_path={base}")
    (link := lab.folder / "link").symlink_to(base)
    assert "this run's load_path" in cli("export", run, link, code=2).err


def test_a_run_that_goes_on_is_the_same_run_and_one_trained_anew_is_not(lab, cli):
    for step in (2, 3):
        cli("export", lab.train("run", f"train.stop_at={step}", "checkpoint.keep=1"), lab.folder / "hf")
    shutil.rmtree(lab.folder / "run")
    anew = lab.train("run", "train.stop_at=3", "optim.lr=1e-3")
    assert "no export of this run" in cli("export", anew, lab.folder / "hf", code=2).err


class Killed(BaseException):
    pass


@pytest.mark.parametrize("has_earlier", [False, True])
def test_an_export_that_is_killed_at_any_move_never_loads_as_a_mix_or_blocks_its_rerun(
    cli, run, monkeypatch, has_earlier
):
    cli("export", run, whole := run.parent / "whole", SHARDED)
    out, move = run.parent / "out", target._move
    for last in range(len(list(whole.iterdir())) - 2):
        shutil.rmtree(out, ignore_errors=True)
        if has_earlier:
            cli("export", run / "step1", out, SHARDED)

        def move_until_killed(*files, moves=count(), last=last):  # noqa: B008
            if next(moves) == last:
                raise Killed
            move(*files)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(target, "_move", move_until_killed)
            cli("export", run, out, SHARDED)
        assert not (out / "config.json").exists()
        cli("export", run, out, SHARDED)
        assert contents(locate(out)) == contents(locate(whole))

"""Wherever `prepare` stops, its folder holds a whole output or is refused, and a rerun completes it."""

import shutil
from itertools import count

import pytest

from olmo_train import UserError
from olmo_train.data.files.tokens import open_token_files
from olmo_train.data.prepare import PrepareOptions, command, output, prepare
from olmo_train.storage import locate
from olmo_train.storage.local import LocalLocation
from tests.support.chats import write_records
from tests.support.lab import contents


@pytest.fixture(autouse=True)
def a_part_for_each_file(monkeypatch):
    monkeypatch.setattr(command, "PART_BYTES", 1)


def write_input(folder, word, n_files=2):
    folder.mkdir(exist_ok=True)
    for number in range(n_files):
        write_records(folder / f"{number}.jsonl", [{"text": f"{word} {number} {line}" * 9} for line in range(12)])
    return folder


def test_output_that_stopped_on_a_bad_line_is_refused_under_any_glob_until_the_rerun(lab, cli):
    source = write_input(lab.folder / "in", "old")
    good = (source / "1.jsonl").read_text()
    (source / "1.jsonl").write_text(good + "{\n")
    run = ("prepare", source, "--tokenizer=bytes", "--validation=0.3", "--out", lab.folder / "out")
    cli(*run, code=2)
    assert (lab.folder / "out/prepare.unfinished").exists()

    for glob in ("*.npy", "part-00000-000.npy", "validation/*.npy", "**/*.npy", "part-*"):
        arguments = lab.arguments("run", f"data.paths={lab.folder}/out/{glob}")
        for name in ("check", "train"):
            assert "unfinished output of a `prepare`" in cli(name, *arguments, code=2).err

    cli(*run, "--skip-bad-records")
    cli("check", *lab.arguments("run", f"data.paths={lab.folder}/out/*.npy"))


def test_finding_no_validation_document_blocks_no_rerun_and_costs_no_earlier_output(cli, tmp_path):
    run = ("prepare", write_input(tmp_path / "in", "old"), "--tokenizer=bytes", "--out", tmp_path / "out")
    assert "no document fell into the validation split" in cli(*run, "--validation=1e-9", code=2).err
    cli(*run, "--validation=0.3")
    good = contents(locate(tmp_path / "out"))

    cli(*run, "--validation=1e-9", "--overwrite", code=2)
    assert visible(tmp_path / "out") == good
    assert len(open_token_files([f"{tmp_path}/out/**/*.npy"], None, 257)) == 4


class Killed(BaseException):
    pass


def visible(folder):
    return {name: data for name, data in contents(locate(folder)).items() if not name.startswith(".")}


def is_refused(folder):
    try:
        open_token_files([f"{folder}/*.npy"], "uint16", 257)
    except UserError:
        return True
    return False


@pytest.mark.parametrize("earlier", [None, "other input", "fewer files"])
def test_a_kill_before_any_change_leaves_a_whole_output_or_a_refused_one(tmp_path, monkeypatch, earlier):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    options = PrepareOptions("bytes", validation=0.3, overwrite=earlier == "other input")
    source = write_input(tmp_path / "in", "new")
    prepare([str(source)], f"{tmp_path}/whole", options)
    (tmp_path / "before").mkdir()
    if earlier:
        inputs = source / "0.jsonl" if earlier == "fewer files" else write_input(tmp_path / "other", "old", 3)
        prepare([str(inputs)], f"{tmp_path}/before", options)
    old = visible(tmp_path / "before")
    new = visible(tmp_path / "whole")

    changes_left = 0

    def or_killed(function):
        def change(*arguments):
            nonlocal changes_left
            changes_left -= 1
            if changes_left == 0:
                raise Killed
            return function(*arguments)

        return change

    monkeypatch.setattr(LocalLocation, "create", or_killed(LocalLocation.create))
    monkeypatch.setattr(LocalLocation, "delete", or_killed(LocalLocation.delete))
    monkeypatch.setattr(output, "_move", or_killed(output._move))

    for moment in count(1):
        out = shutil.copytree(tmp_path / "before", tmp_path / f"out{moment}")
        changes_left = moment
        try:
            prepare([str(source)], str(out), options)
        except Killed:
            assert visible(out) in (old, new) or is_refused(out)
        else:
            break
        prepare([str(source)], str(out), options)
        assert contents(locate(out)) == new
    assert moment > 20


@pytest.mark.ci_only
def test_a_bucket_keeps_its_output_until_the_new_one_is_whole(cli, tmp_path, s3):
    source = write_input(tmp_path / "in", "old", 3)
    run = ("prepare", source, "--tokenizer=bytes", "--validation=0.3", "--overwrite", "--out")
    cli(*run, f"{s3.url}/out")
    old = visible(f"{s3.url}/out")

    write_input(source, "new")
    (source / "2.jsonl").write_text("{\n")
    cli(*run, f"{s3.url}/out", code=2)
    assert visible(f"{s3.url}/out") == old and not is_refused(f"{s3.url}/out")

    (source / "2.jsonl").unlink()
    cli(*run, f"{s3.url}/out")
    cli(*run, tmp_path / "local")
    assert contents(locate(f"{s3.url}/out")) == contents(locate(tmp_path / "local"))

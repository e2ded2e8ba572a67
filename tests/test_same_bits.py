"""A change that is meant to leave runs alone must leave their bits alone. Bits differ between CPUs, so the
baseline is a git revision, run on this machine. Move it only in a commit that means to change the rounding."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.chats import short_chats, write_chat_tokenizer, write_records
from tests.support.lab import write_tokens
from tests.support.ranks import LOADED_TORCHRUN, ROOT, torchrun

BASELINE = os.environ.get("BASELINE_REVISION", "7219f1f")


def run_with(code, *arguments):
    """Runs Python on the package that is in the folder `code`."""
    environment = os.environ | {"PYTHONPATH": str(code)}
    subprocess.run([sys.executable, *map(str, arguments)], cwd=code, env=environment, check=True)


def write_inputs(lab, code):
    """The baseline prepares the conversations, so that both revisions can read them."""
    write_tokens(lab.folder / "held/c.npy", 260, seed=3)
    chats = write_records(lab.folder / "chats.jsonl", [{"messages": chat} for chat in short_chats(60)])
    tokenizer = write_chat_tokenizer(lab.folder / "tokenizer")
    options = ["--chat", f"--tokenizer={tokenizer}", f"--out={lab.folder}/chats"]
    run_with(code, "-m", "olmo_train", "prepare", chats, *options)


def record(lab, code, name, *runs):
    script = ROOT / "tests/support/record_runs.py"
    launch = torchrun(4, "--start-method=fork", "--run-path", script, lab.file, lab.folder / name, *runs)
    run_with(code, "-c", LOADED_TORCHRUN, *launch[3:])
    return json.loads((lab.folder / name / "records.json").read_text())


def assert_same_records(ours, baseline):
    """A newer revision may log more metrics. That moves the others in a ring all-reduce, and so their 16th digit."""
    for name, run in ours.items():
        for row, expected in zip(run["curves"], baseline[name]["curves"], strict=True):
            assert {key: row.get(key) for key in expected} == pytest.approx(expected, rel=1e-14, abs=0), name
        assert run["tensors"] == baseline[name]["tensors"], name


@pytest.mark.ci_only
def test_short_runs_have_the_bits_of_the_baseline(lab):
    archive = subprocess.run(["git", "archive", BASELINE, "olmo_train"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout has no revision {BASELINE}")
    subprocess.run(["tar", "-x", "-C", lab.folder], input=archive.stdout, check=True)
    write_inputs(lab, lab.folder)
    assert_same_records(record(lab, ROOT, "ours"), record(lab, lab.folder, "baseline"))

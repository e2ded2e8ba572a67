"""A version 3 run that holds its origin, a step with its note, and a step whose evaluation a signal cut off."""

import shutil

import pytest

from olmo_train.checkpoint.manifest import read_manifest
from tests.support.lab import LOSS, Run
from tests.support.ranks import ROOT


def test_it_logs_the_evaluation_and_goes_on_as_the_undisturbed_run_did(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/stored/v1/tokens", "tokens")
    shutil.copytree(ROOT / "tests/stored/v3/saved_first", "saved_first")
    shutil.move("saved_first/held.npy", ".")
    run = Run("saved_first")
    assert cli("verify", run, "--all").out.count("intact") == 3
    assert [bool(read_manifest(run.folder / f"step{step}").unlogged) for step in run.steps] == [False, False, True]

    cli("train", "saved_first/config.yaml")
    assert run.steps == [1, 2, 4]
    assert run.column(LOSS) == pytest.approx([5.425638, 5.334208, 5.299232, 5.258274], abs=1e-5)
    assert run.column("eval/held/CrossEntropyLoss") == pytest.approx([5.510398, 5.509263, 5.510236, 5.510431], abs=1e-5)

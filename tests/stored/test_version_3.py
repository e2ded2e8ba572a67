"""A checkpoint of version 3. Its run has logged 4 steps, and lost those after step 2.

It is a stage with a new `seq_len` on the unseen tokens of version 1's file, and gained a source after step 1.
"""

import json
import shutil

import pytest

from tests.support.lab import LOSS, Run
from tests.support.ranks import ROOT


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v3", tmp_path / "v3"))
    shutil.copytree(ROOT / "tests/stored/v1/tokens", "tokens")


def test_the_run_goes_on_through_the_same_samples(cli, monkeypatch):
    monkeypatch.setenv("STORED_TOKEN", "any value")
    logged = Run("stage").column(LOSS)
    cli("verify", "stage")
    assert "Resuming from stage/step2" in cli("train", "stage/config.yaml").err
    assert Run("stage").column(LOSS) == pytest.approx(logged, abs=1e-5)

    for step, sources in [(1, {"old"}), (2, {"old", "new"})]:
        samples = json.loads(cli("inspect", "stage/config.yaml", f"--step={step}", "--json").out)
        assert {sample["source"] for sample in samples} == sources


def test_it_opens_without_the_variable_that_its_config_names(cli):
    assert Run("stage").manifest()["extra"] == {"token": "${oc.env:STORED_TOKEN}"}
    assert cli("generate", "stage", "--prompt=2", "--max-new-tokens=4").out.strip()

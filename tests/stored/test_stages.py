"""Stages that release 0.2 began go on as they began. Each has logged 4 steps, and lost those after step 2."""

import shutil

import pytest

from tests.support.lab import LOSS, Run
from tests.support.ranks import ROOT


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/stored/v1", tmp_path / "stored")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v2/stages", tmp_path / "stored", dirs_exist_ok=True))


def test_a_stage_that_replayed_its_data_by_default_goes_on_doing_so(cli):
    logged = Run("replayed").column(LOSS)
    printed = cli("train", "replayed/config.yaml", "load_data_position=auto").err
    assert "Resuming" in printed and "warning" not in printed
    assert Run("replayed").column(LOSS) == pytest.approx(logged, abs=1e-5)


def test_a_stage_that_went_on_through_the_data_and_evaluates_on_it_still_does(cli):
    logged = Run("continued").column(LOSS)
    for stop in (3, 4):
        printed = cli("train", "continued/config.yaml", f"train.stop_at={stop}").err
        assert "Resuming" in printed and "would train on its held-out data" in printed
    assert Run("continued").column(LOSS) == pytest.approx(logged, abs=1e-5)
    assert "held-out data" in cli("train", "continued/config.yaml", "save_folder=new", code=2).err

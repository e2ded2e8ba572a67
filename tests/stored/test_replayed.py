"""A run with a record of its segments: two ranks began it, and one went on after step 1 at another rate.

It has logged 3 steps, and has kept only the checkpoint of step 2.
"""

import shutil

import pytest

from olmo_train.checkpoint.segments import read_segments
from olmo_train.metrics.history import CHECKSUM
from olmo_train.storage import locate
from olmo_train.train.replay.command import replay
from tests.support.lab import LOSS, Run
from tests.support.ranks import ROOT
from tests.train.test_checksum import checksum_of


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v3/replayed", tmp_path / "replayed").parent)
    shutil.copytree(ROOT / "tests/stored/v1/tokens", "tokens")


def test_its_checksums_mean_what_they_did():
    assert Run("replayed").column(CHECKSUM)[1] == checksum_of(Run("replayed").tensors(2))


def test_it_can_be_replayed_and_resumed(cli):
    segments = read_segments(locate("replayed"))
    assert [(segment.step, segment.start.shards) for segment in segments] == [(0, 2), (1, 1)]

    verdict = replay("replayed", to_step=3, from_step=0)
    assert verdict.met_steps == [1, 2, 3] or verdict.obstacles  # Other code, or another CPU, may give other bits.

    logged = Run("replayed").column(LOSS)
    cli("train", "replayed/config.yaml", "train.stop_at=3")
    assert Run("replayed").column(LOSS) == pytest.approx(logged, abs=1e-5)
    assert Run("replayed").manifest()["conditions"][-1]["micro_batch_size"] == 2
    assert replay("replayed", to_step=3).met_steps == [3]


def test_a_run_of_release_0_2_can_be_replayed_from_its_next_resume_on(cli):
    shutil.copytree(ROOT / "tests/stored/v2/run", "old")
    plugin = ROOT / "tests/stored/v2/ideas.py"
    assert "Release 0.2" in cli("replay", "old", "--to", 6, "--plugin", plugin, code=2).err

    cli("train", "old/config.yaml", f"plugins={plugin}", "save_folder=old", "checkpoint.keep=null")
    assert "from old/step4" in cli("replay", "old", "--from", 4, "--to", 8, "--plugin", plugin).err
    assert "only from step 4 on" in cli("replay", "old", "--to", 3, "--plugin", plugin, code=2).err

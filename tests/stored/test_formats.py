"""What a release wrote must open in every later one. Never remake an example: add the next version beside it."""

import json
import shutil
from pathlib import Path

import pytest

from olmo_train import RunConfig
from olmo_train.data.tokenizer import load_tokenizer
from tests.support.lab import LOSS, Run, fit
from tests.support.layouts import EACH_KIND, PAIRS
from tests.support.ranks import ROOT, on_ranks


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Tokens, and a 2-rank run on them that has logged 8 steps and lost those after its checkpoint of step 4."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v1", tmp_path / "v1"))


def test_the_run_goes_on_as_it_did(cli):
    logged = Run("run").column(LOSS)
    cli("verify", "run")
    cli("train", "run/config.yaml")
    assert Run("run").column("run/restarts") == [0] * 4 + [1] * 4
    assert Run("run").column(LOSS) == pytest.approx(logged, abs=1e-5)


@pytest.mark.parametrize(("ranks", "layout"), [(1, ()), (3, ()), *EACH_KIND, *PAIRS[:2]])
def test_a_run_that_was_saved_by_two_replicas_of_two_shards_goes_on(ranks, layout):
    logged, folder = Run("replicated").column(LOSS), Path.cwd()
    options = [f"save_folder={folder}/replicated", f"data.paths={folder}/tokens/*.npy", "parallel.strategy=fsdp"]
    on_ranks(ranks, fit, RunConfig.load("replicated/config.yaml", [*options, "parallel.shard_size=null", *layout]))
    assert Run("replicated").column("run/restarts") == [0] * 4 + [1] * 4
    assert Run("replicated").column(LOSS) == pytest.approx(logged, abs=1e-5)


def test_a_version_2_run_goes_on_with_its_buffer_its_callback_and_its_changes(cli):
    """Two replicas of two shards saved it, on the same tokens, and it too has lost the steps after 4."""
    shutil.copytree(ROOT / "tests/stored/v2/run", "new")
    logged = Run("new").column(LOSS)
    cli("verify", "new")
    cli("train", "new/config.yaml", f"plugins={ROOT}/tests/stored/v2/ideas.py")
    assert Run("new").column(LOSS) == pytest.approx(logged, abs=1e-5)
    assert Run("new").column("logged") == list(range(1, 9)) and Run("new").column("run/restarts")[-1] == 2
    assert [change["key"] for change in Run("new").manifest()["changes"]] == ["optim.lr"]


def test_its_config_and_seed_still_define_the_same_run(cli):
    cli("train", "run/config.yaml", "save_folder=again")
    assert Run("again").column(LOSS) == pytest.approx(Run("run").column(LOSS), abs=1e-5)


def test_the_tokens_and_the_run_folder_still_read(cli, tmp_path):
    assert " times " in cli("inspect", "run/config.yaml", "--step=1").out
    assert cli("generate", "run", "--prompt=2", "--max-new-tokens=4").out.strip()
    cli("report", "run", "--out", "report.html")
    assert "<td>1,536</td>" in (tmp_path / "v1/report.html").read_text()


def test_the_extras_beside_a_tokenizer_still_read():
    shutil.copy(ROOT / "tests/stored/v2/tokenizer_extras.json", "tokens")
    tokenizer = load_tokenizer("tokens")
    assert (tokenizer.bos_id, tokenizer.stop_ids, tokenizer.extras.chat_template) == (256, [10, 256], "{{ messages }}")


def test_a_changed_key_is_found_against_its_config(cli):
    assert "was" not in cli("train", "run/config.yaml", "train.stop_at=4").err
    assert "optim.lr was 0.003 and is now 0.1" in cli("train", "run/config.yaml", "optim.lr=0.1").err


def test_a_checkpoint_that_its_config_made_permanent_stays(cli, tmp_path):
    for step in (2, 3):
        file = shutil.copytree(tmp_path / "v1/run/step4", tmp_path / f"v1/run/step{step}") / "config.yaml"
        file.write_text(file.read_text().replace("permanent_every: null", "permanent_every: 2"))
    cli("train", "run/config.yaml", "checkpoint.keep=1")
    assert Run("run").steps == [2, 8]


def test_conversations_still_read_and_pack_into_the_same_samples(cli):
    """A run that is under way needs the same samples, so the packing is part of the format."""
    tokenizer = load_tokenizer(folder := f"{ROOT}/tests/stored/v2/chats")
    options = (f"data.paths={folder}/*.npy", "data.seq_len=40", "model.max_seq_len=40", "train.global_batch_size=3")
    samples = json.loads(cli("inspect", "run/config.yaml", *options, "save_folder=new", "--step=1", "--json").out)
    answers = [tokenizer.decode(sample["targets"]).replace("<|endoftext|>", " ") for sample in samples]
    assert answers == ["1728 1331 1 0 ", "2197 512 1000 125 343 ", "729 64 216 8 27 "]
    assert tokenizer.extras.turn_end_ids == [256]

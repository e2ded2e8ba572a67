"""A whole run on fake CUDA tensors: `fit` with its logging, an evaluation and a save, and then a load."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from olmo_train import RunConfig, Trainer
from olmo_train.checkpoint import reader, snapshot
from tests.cuda.fake_job import as_one_rank_of, config_tree, in_new_process
from tests.support.lab import write_tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
SMALL = (
    "model={d_model: 256, n_layers: 2, n_heads: 4, n_kv_heads: 4, d_ff: 512, vocab_size: 512, embedding_size: 512}",
    "data={seq_len: 256, tokenizer: null}",
    "train={duration: 6, global_batch_size: 32, micro_batch_size: 2}",
    "optim.schedule.warmup=1",
    "checkpoint={every: 3, permanent_every: null}",
    "log.every=2",
)


class InThisThread:
    """A fake tensor's mode belongs to one thread."""

    def __init__(self, *_):
        self.map = map

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


def whole_run(card, ranks, overrides, meddle=None):
    """Returns the logged rows, the run folder's entries, and the step at which the last job started."""
    with (
        as_one_rank_of(ranks, card) as (watcher, folder),
        patch.object(snapshot, "_pin", lambda buffer: None),
        patch.object(reader, "ThreadPoolExecutor", InThisThread),
    ):
        write_tokens(Path(folder, "held.npy"), 256 * 2, dtype="uint32")  # one batch, as no other rank scores any
        overrides = (*SMALL, f"eval={{every: 3, sets: {{held: {{paths: {folder}/held.npy}}}}}}", *overrides)
        watcher.host_is_real = True
        # Only one rank's files are written, so only a job of one rank can load them.
        for stop_at in (3, 6) if ranks == 1 else (6,):
            config = RunConfig.from_dict(
                config_tree("olmo2-1b", card, (*overrides, f"train.stop_at={stop_at}"), folder)
            )
            with watcher.watching():
                trainer = Trainer(config)
                started_at = trainer.progress.step
                if meddle:
                    meddle(trainer)
                with patch.object(trainer, "train_step", watcher.stepping()(trainer.train_step)):
                    trainer.fit()
        run = Path(folder, "run")
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        return rows, sorted(entry.name for entry in run.iterdir()), started_at


@pytest.mark.parametrize(
    ("card", "ranks", "overrides"),
    [
        pytest.param("a100-80gb", 1, (), marks=pytest.mark.in_ci),
        ("mi250x", 1, ("optim.name=muon", "data={document_masking: true, eos_token_id: 0}")),
        ("h100", 1, ("model.moe={n_experts: 8, bias_rate: 0.001}",)),
        pytest.param("mi250x", 16, (), marks=pytest.mark.in_ci),
        ("a100-40gb", 16, ("parallel={tensor: 2, context: 2}",)),
    ],
)
def test_a_run_logs_evaluates_saves_and_loads(card, ranks, overrides):
    rows, entries, started_at = in_new_process(card, whole_run, card, ranks, overrides)
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 6]
    assert [row["step"] for row in rows if "eval/held/CrossEntropyLoss" in row] == [3, 6]
    assert all("throughput/device/mfu" in row for row in rows)
    assert {"step3", "step6"} <= set(entries)
    assert started_at == (3 if ranks == 1 else 0)


def leave_a_tensor_on_the_host_in_evaluation(trainer):
    def hook(module, inputs, out):
        return out if module.training else out + torch.ones(out.shape[-1])

    trainer.model.norm.register_forward_hook(hook)


def test_a_planted_fault_in_the_evaluation_fails():
    with pytest.raises(RuntimeError, match=r"two different devices|same device"):
        in_new_process("h100", whole_run, "h100", 1, ("train.compile=false",), leave_a_tensor_on_the_host_in_evaluation)

import json
import math
import random

import numpy as np
import pytest
import torch

from olmo_train import Trainer, Transformer
from tests.support.lab import write_tokens


def evaluations(run):
    return {key: value for key, value in run.rows[-1].items() if key.startswith("eval/")}


@pytest.mark.parametrize("n_samples", [1, 5])
def test_held_out_loss_is_plain_cross_entropy_at_any_world_size(lab, cli, n_samples):
    tokens = write_tokens(lab.folder / "held.npy", 32 * n_samples + 3, seed=9)[:-3].reshape(-1, 32)
    options = (f"eval.sets.held.paths={lab.folder}/held.npy", "eval.every=5", "data.tokenizer=bytes", "log.every=50")
    runs = [lab.train(f"run{n}", *options, "train.micro_batch_size=2", ranks=n) for n in (1, 2, 3)]
    model, tokens = Transformer(lab.config().model), torch.from_numpy(tokens.astype(int))
    model.load_state_dict(runs[0].tensors())
    losses = torch.nn.functional.cross_entropy(model(tokens)[:, :-1].mT, tokens[:, 1:], reduction="none").detach()
    expected = {"CrossEntropyLoss": losses.mean(), "Perplexity": losses.mean().exp()}
    expected["BitsPerByte"] = losses[tokens[:, 1:] != 256].mean() / math.log(2)
    expected = pytest.approx({f"eval/held/{name}": value.item() for name, value in expected.items()}, rel=1e-4)
    for run in runs:
        assert evaluations(run) == expected
        assert [row["step"] for row in run.rows if "eval/held/Perplexity" in row] == [5, 10, 12]
    assert json.loads(cli("evaluate", runs[2], "--json").out) == expected
    assert json.loads(cli("evaluate", runs[2], "--data", f"held={lab.folder}/held.npy", "--json").out) == expected


def test_bits_per_byte_counts_the_bytes_of_the_text(lab, cli):
    text = "é 模型 word " * 400
    (lab.folder / "a.txt").write_text(text)
    cli("prepare", lab.folder / "a.txt", "--tokenizer=bpe", "--vocab-size=270", "--out", lab.folder / "bpe")
    paths = f"{lab.folder}/bpe/*.npy"
    found = evaluations(lab.train("run", f"data.paths={paths}", f"eval.sets.a.paths={paths}", "model.vocab_size=270"))
    bytes_a_token = len(text.encode()) / len(np.fromfile(lab.folder / "bpe/part-00000-000.npy", np.uint16))
    bits_a_token = found["eval/a/CrossEntropyLoss"] / math.log(2)
    assert bytes_a_token > 2 and found["eval/a/BitsPerByte"] == pytest.approx(bits_a_token / bytes_a_token, rel=0.02)


def test_multiple_choice_scores_match_lm_eval(lab, cli):
    import lm_eval.tasks

    chance = random.Random(0)

    def text(most):
        return " ".join(chance.choices(["a", "cat", "sat", "étoile", "on."], k=chance.randint(1, most)))

    items = [
        {"context": text(12), "choices": [text(2) + end for end in "xyz"], "label": chance.randrange(3)}
        for _ in range(23)
    ]
    lines = "".join(json.dumps(item) + "\n" for item in items)
    (lab.folder / "clean.jsonl").write_text(lines)
    (lab.folder / "task.jsonl").write_text("\ufeff" + lines.replace("\n", "\r\n\r\n"))
    cli(
        "prepare", lab.folder / "clean.jsonl", "--text-field=context", "--tokenizer=bytes", "--out", lab.folder / "text"
    )
    options = (f"eval.tasks.quiz={lab.folder}/task.jsonl", f"data.paths={lab.folder}/text/*.npy")
    run = lab.train("run", *options, ranks=2)
    cli("export", run, lab.folder / "hf")
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(lab.folder / "clean.jsonl")}, "cache_dir": str(lab.folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        **{"doc_to_text": "context", "doc_to_choice": "choices", "doc_to_target": "label"},
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    model = {"pretrained": str(lab.folder / "hf")}
    theirs = lm_eval.simple_evaluate("hf", model, [task], device="cpu", task_manager=manager, bootstrap_iters=0)
    expected = {f"eval/quiz/{name}": theirs["results"]["quiz"][f"{name},none"] for name in ("acc", "acc_norm")}
    assert evaluations(run) == pytest.approx(expected)
    trainer = Trainer(lab.config(*options))
    with trainer._scorer.evaluating():
        ours = trainer._evaluators[0].log_likelihoods(trainer._scorer)
    assert ours == pytest.approx([r[0] for item in theirs["samples"]["quiz"] for r in item["filtered_resps"]], abs=1e-3)


def test_a_bad_item_is_named_before_training(lab, cli):
    (lab.folder / "task.jsonl").write_text('\n{"context": "a", "choices": ["b", "c"], "label": 2}')
    options = (f"eval.tasks.quiz={lab.folder}/task.jsonl", "data.tokenizer=bytes")
    assert 'task.jsonl, line 2: "label"' in cli("train", *lab.arguments("run", *options), code=2).err

"""Needs the `olmo-eval` extra, whose pins exclude transformers 5: .ci/run gives it an environment of its own."""

import pytest
import torch

from olmo_train import Transformer

olmo_eval = pytest.importorskip("olmo_eval")


def packages_own_result(label, model, tokenizer_file):
    tokenizer = olmo_eval.HFTokenizer(tokenizer_file, pad_token_id=256, eos_token_id=256)
    task = olmo_eval.build_task(label, tokenizer, model_ctx_len=512)
    metric = olmo_eval.ICLMetric(task.metric_type)
    for batch in torch.utils.data.DataLoader(task, 16, collate_fn=task.collate_fn):
        metric.update(batch, model(batch["input_ids"]).detach())
    return metric.compute()[f"{task.metric_type}_v1"].item()


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.ci_only)])
def test_tasks_run_under_olmos_names_and_give_the_packages_own_scores(lab, ranks):
    names = {"copa": "eval/downstream/copa_acc", "arc_easy_ppl": "eval/downstream_ce_loss/arc_easy_ppl_ce_loss"}
    options = (f"eval.downstream={list(names)}", "data.tokenizer=bytes", "model.max_seq_len=512")
    run = lab.train("run", *options, ranks=ranks)
    model = Transformer(lab.config(*options).model)
    model.load_state_dict(run.tensors())
    for label, key in names.items():
        assert run.rows[-1][key] == pytest.approx(packages_own_result(label, model, f"{run}/step12/tokenizer.json"))


def test_an_unknown_task_is_named(lab, cli):
    options = ("eval.downstream=[helaswag]", "data.tokenizer=bytes")
    assert "did you mean hellaswag" in cli("check", *lab.arguments("run", *options), code=2).err

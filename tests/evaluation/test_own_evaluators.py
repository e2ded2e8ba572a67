import json
import re

import pytest
import torch
from torch.nn.functional import cross_entropy

from olmo_train import Transformer, UserError
from olmo_train.base import registry
from tests.support.layouts import ALL_KINDS, EACH_KIND
from tests.support.ranks import ROOT

PLUGIN = """
import os, threading
from olmo_train import register

@register("evaluator", "probe")
class Probe:
    def __init__(self, step: int, word: str = "tea"):
        self.samples = [list(range(5, 5 + step * n, step)) for n in (1, 9, 4, 31, 2)]
        self.word = word
        self.lock = threading.Lock()  # cannot be pickled

    def run(self, scorer):
        spreads = scorer.map_logits(self.samples, lambda number, logits: number * logits[-1].std().item())
        return {
            "loss": sum(losses.sum() for losses in scorer.token_losses(self.samples)),
            "spread": sum(spreads),
            "word": scorer.log_likelihoods([("Hot", " " + scorer.decode(scorer.encode(self.word)))])[0],
        }

@register("evaluator", "wrong")
class Wrong:
    def __init__(self, fault):
        self.fault = fault

    def run(self, scorer):
        samples = {"long": [1] * 99, "id": [257], "unseeded": [1, 2, int(os.environ.get("RANK", 0))]}
        losses = scorer.token_losses([samples.get(self.fault, [1, 2, 3])])
        return losses if self.fault == "list" else {"losses": losses[0]}

@register("evaluator", "idle")
class Idle:
    def run(self): ...
"""


@pytest.fixture
def options(lab):
    (lab.folder / "mine.py").write_text(PLUGIN)
    return f"plugins=[{lab.folder}/mine.py]", "data.tokenizer=bytes", "train.duration=2"


def expected_metrics(model):
    def losses(ids):
        row = torch.tensor(ids)
        return cross_entropy(model(row[None])[0, :-1], row[1:], reduction="none")

    samples = [list(range(5, 5 + 3 * n, 3)) for n in (1, 9, 4, 31, 2)]
    spreads = [number * model(torch.tensor([ids]))[0, -1].std() for number, ids in enumerate(samples)]
    metrics = {"loss": sum(losses(ids).sum() for ids in samples), "spread": sum(spreads)}
    metrics["word"] = -losses([*b"Hot tea"])[-4:].sum()
    return {f"eval/mine/{name}": value.item() for name, value in metrics.items()}


EXPERTS = ("model.moe={n_experts: 4, top_k: 2, d_ff: 16}", "parallel.expert=2")


@pytest.mark.parametrize(("ranks", "layout"), [(1, ()), (2, ()), (2, EXPERTS), *EACH_KIND, ALL_KINDS])
def test_an_evaluator_gives_a_plain_models_numbers_under_every_layout(lab, cli, options, ranks, layout):
    layout = ("model.n_layers=4", *layout)
    run = lab.train("run", *options, "eval.evaluators.mine={name: Probe, step: 3}", *layout, ranks=ranks)
    model = Transformer(lab.config(*layout).model).eval()
    model.load_state_dict(run.tensors())
    expected = pytest.approx(expected_metrics(model), rel=1e-4)
    assert {key: value for key, value in run.rows[-1].items() if key.startswith("eval/")} == expected
    assert json.loads(cli("evaluate", run, "--plugin", lab.folder / "mine.py", "--json").out) == expected


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ("{name: absent}", "eval.evaluators.mine.name"),
        ("{step: 3}", "needs a name"),
        ("{name: probe, stride: 3}", "takes (step: int"),
        ("{name: probe, step: many}", "step of the evaluator"),
        ("{name: idle}", "needs a method run"),
        ("{name: wrong, fault: long}", "has 99 tokens"),
        ("{name: wrong, fault: id}", "an id outside"),
        ("{name: wrong, fault: list}", "must return a dict"),
        ("{name: wrong, fault: tensor}", "it must be one number"),
    ],
)
def test_check_tries_an_evaluator(lab, cli, options, entry, problem):
    result = cli("check", *lab.arguments("run", *options, f"eval.evaluators.mine={entry}"), code=2)
    assert problem in result.out + result.err


def test_samples_that_differ_between_ranks_are_refused(lab, options):
    with pytest.raises(UserError, match="different samples"):
        lab.train("run", *options, "eval.evaluators.mine={name: wrong, fault: unseeded}", ranks=2)


def test_the_manuals_evaluator_runs_and_a_checkpoint_never_imports_it(lab, cli, monkeypatch):
    code = re.search(r"```python\n(.+?)```", (ROOT / "docs/evaluation.md").read_text(), re.DOTALL)[1]
    (lab.folder / "copying.py").write_text(code)
    options = (f"plugins=[{lab.folder}/copying.py]", "eval.evaluators.short={name: copying, length: 4}")
    cli("check", *lab.arguments("run", *options))
    run = lab.train("run", *options, "train.duration=2")
    assert 0 <= run.rows[-1]["eval/short/accuracy"] < 0.5

    monkeypatch.delitem(registry._parts, ("evaluator", "copying"))
    assert "--plugin" in cli("evaluate", run, code=2).err

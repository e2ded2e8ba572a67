"""Which layouts are refused, how stages are balanced, and what `check --plan` prints."""

import itertools
import json
import random

import pytest

from olmo_train import UserError
from olmo_train.config.model import ModelConfig
from olmo_train.job.cards import CARDS
from olmo_train.parallel.layout import Layout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("parallel.tensor=3",), "must divide the 2 ranks"),
        (("parallel.tensor=2", "model={n_heads: 1, n_kv_heads: 1}"), "must divide model.n_heads"),
        (("parallel.tensor=2", "model={d_model: 48, n_heads: 6, n_kv_heads: 3}"), "model.n_kv_heads (3)"),
        (("parallel.pipeline=2", "parallel.interleave=2"), "cannot fill 4 pipeline stages"),
        (("parallel.interleave=2",), "needs a parallel.pipeline"),
        (("parallel.context=2", "plugins=FOLDER/mine.py", "model.attention=whole"), "the attention 'whole'"),
    ],
)
def test_check_and_train_refuse_alike_and_the_layouts_that_they_offer_work(lab, cli, options, cause):
    (lab.folder / "mine.py").write_text(
        "import olmo_train\nfrom olmo_train.model.attention import Attention\n"
        "@olmo_train.register('attention', 'whole')\nclass Whole(Attention):\n    splits_by_context = False\n"
    )
    options = [option.replace("FOLDER", str(lab.folder)) for option in options]
    with pytest.raises(UserError) as refusal:
        lab.train("run", *options, ranks=2)
    message = str(refusal.value)
    assert cause in message and message in cli("check", *lab.arguments("run", *options), "--devices=2", code=2).err
    for offer in message.split("that work: ")[1].split("; or "):
        cli("check", *lab.arguments("run", *options, *offer.split()), "--devices=2")


def test_no_split_of_the_layers_has_a_faster_slowest_stage():
    rng = random.Random(0)
    for _ in range(200):
        layers = rng.randint(1, 11)
        model = ModelConfig(d_model=32, n_layers=layers, n_heads=2, d_ff=64, vocab_size=rng.randint(10, 2000))
        stages, head = rng.randint(2, min(5, layers + 1)), model.n_logits * 32 / model.block_parameters
        chosen = Layout(stages, 1, pipeline=stages).stage_layers(model)
        assert [layer for stage in chosen for layer in stage] == list(range(layers)) and all(chosen[:-1])

        def slowest(ends, head=head, layers=layers):
            return max(*(b - a for a, b in itertools.pairwise((0, *ends))), layers - ends[-1] + head)

        best = min(map(slowest, itertools.combinations(range(1, layers + 1), stages - 1)))
        assert slowest([stage.stop for stage in chosen[:-1]]) == best


@pytest.mark.parametrize(
    ("name", "card", "devices", "options"),
    [
        ("olmo2-32b", "mi250x", 512, ("data.seq_len=65536", "train.global_batch_size=64")),
        ("llama-3.1-70b", "a100-40gb", 4096, ()),
        ("olmo2-7b", "h100", 24, ()),
    ],
)
def test_every_plan_passes_check_with_the_memory_that_it_states(cli, name, card, devices, options):
    check = ("check", name, f"--card={card}", f"--devices={devices}", "--offline", "--json", *options)
    plans = json.loads(cli(*check, "--plan").out)["plans"]
    assert len(plans) > 3 and plans == sorted(plans, key=lambda plan: plan["step_seconds"])
    for plan in plans:
        facts = json.loads(cli(*check, *plan["overrides"]).out)
        assert facts["memory_bytes"] == plan["memory_bytes"] < CARDS[card].memory_bytes


@pytest.mark.ci_only
def test_the_plan_says_that_it_is_an_estimate_and_when_nothing_fits(cli):
    check = ("check", "llama-3.1-70b", "--card=a100-40gb", "--offline", "--plan")
    assert "estimate" in cli(*check, "--devices=256").out
    assert "no layout of this run fits 8 × a100-40gb" in cli(*check, "--devices=8", code=2).err

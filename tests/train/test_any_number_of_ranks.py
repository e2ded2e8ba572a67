"""Under `train.same_bits`, a run is the same to the bit however its ranks come and go."""

import random

import pytest

from olmo_train import Trainer, UserError
from olmo_train.data.prepare import PrepareOptions, prepare
from tests.support.chats import short_chats, write_chat_tokenizer, write_records
from tests.support.lab import assert_close, assert_same_state, write_tokens
from tests.support.layouts import C, P, T, slow
from tests.support.meddling import nan_in

SAME = "train.same_bits=true"
STEPS = 6
STRATEGIES = [
    ("parallel.strategy=fsdp",),
    ("parallel.strategy=fsdp", "parallel.reshard=false"),
    ("parallel.strategy=ddp",),
    ("parallel.strategy=hsdp",),
]


def learned(run):
    """Every logged number that is no time, speed or count of restarts."""
    prefixes = ("step", "train/", "optim/", "eval/", "moe/", "grad_norm/", "weight_norm/")
    return [{key: value for key, value in row.items() if key.startswith(prefixes)} for row in run.rows]


def assert_same_bits(run, other):
    assert learned(run) == learned(other)
    assert_same_state(run, other)


def held_out(lab):
    write_tokens(lab.folder / "held.npy", 11 * 32, seed=7)
    return f"eval={{every: 2, sets: {{held: {{paths: {lab.folder}/held.npy}}}}}}"


def chats(lab):
    records = write_records(lab.folder / "chats.jsonl", [{"messages": chat} for chat in short_chats(150)])
    tokenizer = write_chat_tokenizer(lab.folder / "tokenizer")
    prepare([str(records)], str(lab.folder / "chats"), PrepareOptions(str(tokenizer), chat=True))
    return f"data={{paths: {lab.folder}/chats/*.npy, seq_len: 96, drop_overlong: true}}", "model.vocab_size=400"


def draw_run(chance, lab):
    """Returns the overrides of a run with shapes that divide badly."""
    batch = chance.choice([1, 3, 5, 7, 12])
    options = [
        f"model={{d_model: {chance.choice([24, 40])}, d_ff: {chance.choice([44, 45, 72])}}}",
        f"train={{duration: {STEPS}, global_batch_size: {batch}, micro_batch_size: {chance.choice([1, 2, 3])}}}",
        f"train.precision={chance.choice(['fp32', 'bf16'])}",
        f"optim={{name: {chance.choice(['adamw', 'muon'])}, max_grad_norm: {chance.choice([0.1, 100])}}}",
        "log.layer_norms=true",
        "checkpoint.every=2",
    ]
    features = [
        "model={dropout: 0.1, attention_dropout: 0.1, embedding_dropout: 0.1}",
        "model.moe={n_experts: 4, top_k: 2, d_ff: 24, bias_rate: 0.01}",
        "model={tie_embeddings: true, attention: [gated_deltanet, softmax]}",
        "train.activation_checkpointing=true",
        f"train.batch_ramp=[{{until: 64, size: {max(1, batch // 2)}}}]",
        "data={document_masking: true, eos_token_id: 9}",
    ]
    options += [feature for feature in features if chance.random() < 0.5]
    if chance.random() < 0.3 and not any("masking" in option for option in options):
        return [*options, *chats(lab)]
    return [*options, held_out(lab)]


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=slow) for seed in range(3, 9))])
def test_any_sequence_of_rank_counts_gives_one_processes_bits(lab, seed):
    chance = random.Random(seed)
    options = [SAME, *draw_run(chance, lab)]
    print(options)
    for stop_at in (2, 4, STEPS):
        ranks = chance.randint(1, 5 if seed > 2 else 3)
        strategy = chance.choice(STRATEGIES)
        if "hsdp" in strategy[0]:
            strategy += (f"parallel.shard_size={chance.choice([n for n in (1, 2, ranks) if ranks % n == 0])}",)
        print(ranks, strategy)
        run = lab.train("run", *options, *strategy, f"train.stop_at={stop_at}", ranks=ranks)
    assert_same_bits(run, lab.train("one", *options))


EXPERTS = "model.moe={n_experts: 4, top_k: 2, d_ff: 24, bias_rate: 0.01}"
AWKWARD = (SAME, "model={n_layers: 3, d_ff: 45, tie_embeddings: true, dropout: 0.1}", "optim.name=muon")
AWKWARD += ("train={duration: 4, global_batch_size: 9, micro_batch_size: 2}", "log.layer_norms=true")


@slow
@pytest.mark.parametrize(
    "layout",
    [
        (T, EXPERTS),
        (C,),
        (P, "parallel.interleave=2"),
        (P,),
        ("parallel.expert=2", EXPERTS),
    ],
)
def test_at_fixed_degrees_of_the_other_kinds_of_parallelism(lab, layout):
    options = (*AWKWARD, *layout, held_out(lab))
    lab.train("run", *options, "train.stop_at=2", ranks=4)
    run = lab.train("run", *options, "parallel.strategy=ddp", ranks=4)
    assert_same_bits(run, lab.train("two", *options, ranks=2))


@slow
@pytest.mark.parametrize("layout", [(), (T, EXPERTS), ("parallel.expert=2", EXPERTS), (C,), (P,)])
def test_the_exact_sum_follows_the_usual_one(lab, layout):
    options = ("train={duration: 4, global_batch_size: 9, micro_batch_size: 2}", "optim={lr: 3e-3, eps: 1e-4}")
    model = [option for option in layout if option.startswith("model")]
    assert_close(lab.train("exact", *options, *layout, SAME, ranks=2), lab.train("usual", *options, *model), 0)


def test_without_it_the_bits_differ(lab):
    options = ("train={duration: 3, micro_batch_size: 2}",)
    assert learned(lab.train("three", *options, ranks=3)) != learned(lab.train("one", *options))


def test_skipped_steps_and_a_rollback(lab):
    options = (SAME, "train={duration: 8, micro_batch_size: 5}", "guard.max_bad_steps=2", "model.dropout=0.1")
    run = lab.train("run", *options, ranks=3, meddle=nan_in(2, 6, 7))
    assert_same_bits(run, lab.train("one", *options, meddle=nan_in(2, 6, 7)))
    assert run.rows[-1]["optim/rollbacks"] == 1 and run.rows[-1]["optim/skipped_steps"] == 3


@slow
def test_compiled_in_bf16(lab):
    options = (SAME, "train={duration: 4, global_batch_size: 7, micro_batch_size: 2, compile: true, precision: bf16}")
    one = lab.train("one", *options, "model.dropout=0.1")  # first, so that the ranks find its kernels
    assert_same_bits(lab.train("run", *options, "model.dropout=0.1", ranks=3), one)


def test_the_micro_batch_size_is_exact(lab):
    config = lab.config(SAME, "train={global_batch_size: 16, micro_batch_size: 7}")
    setup = Trainer(config).setup
    assert (setup.micro_batch_size, setup.micro_batch_count) == (7, 3)


PLUGINS = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from olmo_train import BlockOutput, Objective, register

@register("block", "any_ranks_noisy")
class Noisy(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.used = nn.Linear(config.d_model, config.d_model)
        self.unused = nn.Linear(config.d_model, config.d_model)

    def forward(self, x, inputs):
        hidden = self.used(x) + 0.01 * torch.randn_like(x)
        first = inputs.carry.get("first", hidden)
        losses = {"size": 0.01 * hidden.square().mean(-1)}
        return BlockOutput(x + (hidden + first).tanh(), carry={"first": first}, losses=losses)

@register("objective", "any_ranks_focal")
class Focal(Objective):
    def loss(self, readout, batch):
        logp = readout.logprobs(batch.targets)
        return -(1 - logp.exp()).square() * logp

@register("mlp", "any_ranks_looped")
class Looped(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.linear = nn.Linear(config.d_model, config.d_model)

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(self.linear, x, use_reentrant=True) if x.requires_grad else self.linear(x)
        return x
"""


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    file = tmp_path_factory.mktemp("plugins") / "any_ranks.py"
    file.write_text(PLUGINS)
    return SAME, f"plugins=[{file}]", "train={duration: 3, global_batch_size: 7, micro_batch_size: 2}"


def test_plug_ins_and_frozen_parameters(lab, plugins):
    frozen = "optim.groups=[{match: 'head.*', frozen: true}, {match: 'embedding.*', frozen: true}]"
    options = (*plugins, frozen, "model.block=any_ranks_noisy", "train.objective={name: any_ranks_focal}")
    run = lab.train("run", *options, "parallel.strategy=ddp", "guard.audit_every=2", ranks=3)
    assert_same_bits(run, lab.train("one", *options))


def test_two_gradients_in_one_pass_are_refused(lab, plugins):
    with pytest.raises(UserError, match="use_reentrant=False"):
        lab.train("run", *plugins, "model.mlp=any_ranks_looped")

"""LoRA: against peft, under every layout, and with what a run's checkpoints are used for."""

import json
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from olmo_train import Trainer, Transformer, UserError
from olmo_train.base.pieces import local
from olmo_train.inference.generator import load_model
from olmo_train.interop.weights import use_weights
from olmo_train.model.lora import adapters_off
from tests.interop.test_families import GEMMA, MODELS, TOKENS, saved_by_transformers
from tests.interop.test_hybrids import CASES
from tests.parallel.test_layouts import assert_same_rows, evaluators
from tests.support.families import SMALL, save_random_model
from tests.support.lab import LOSS, NORM, Lab, assert_identical, assert_same_state, first_samples
from tests.support.layouts import ALL_KINDS, EACH_KIND, KEPT_WHOLE, P, T, slow
from tests.support.meddling import nan_in, without_generating_code
from tests.train.test_plugins import IDEAS

# Nothing divides: a rank of 3, one key head, and the head's 257 rows.
EVERY_LAYER = "model.lora={rank: 3, alpha: 5, match: ['*']}"
SHORT = ("train.duration=4", "optim={lr: 3e-3, eps: 1e-4}")
BASE = "model={n_layers: 3, d_ff: 45, n_kv_heads: 1}"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("bases"))


def starting_from(run):
    return f"load_path={run}", "load_progress=false", "load_data_position=false"


@pytest.fixture(scope="module")
def base(bases):
    return bases.train("base", BASE, *SHORT)


@pytest.fixture(scope="module")
def tuning(base):
    return (BASE, *SHORT, *starting_from(base), EVERY_LAYER)


@pytest.fixture(scope="module")
def tuned(bases, tuning):
    return bases.train("tuned", *tuning, *evaluators(bases), "checkpoint={every: 2, keep: null}")


def logits_of(path):
    return use_weights(str(path), load_model)(TOKENS)


def first_loss(lab, name, *options):
    return lab.train(name, *options, "train.duration=1", "optim.schedule.warmup=0").column(LOSS)[0]


def test_the_first_loss_is_the_bases_and_only_the_adapters_move(lab, base, tuned):
    assert tuned.column(LOSS)[0] == first_loss(lab, "full", BASE, *starting_from(base))

    before = base.tensors()
    after = tuned.tensors()
    adapters = after.keys() - before.keys()
    assert len(adapters) == 2 * (3 * 7 + 1) and all(after[name].any() for name in adapters)
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)
    assert {name.rpartition(".")[0] for name in tuned.tensors(kind="optim")} == adapters
    assert tuned.manifest()["optimizer_updates"] == 4  # The base's count would undo Adam's bias correction.

    model = use_weights(str(tuned), lambda weights: restored(Transformer(weights.model), weights)).eval()
    with adapters_off(model):
        torch.testing.assert_close(model(TOKENS), logits_of(base), rtol=0, atol=1e-6)
    torch.testing.assert_close(model(TOKENS), logits_of(tuned), rtol=0, atol=1e-5)
    assert (logits_of(tuned) - logits_of(base)).abs().max() > 0.01


def restored(model, weights):
    weights.restore(model)
    return model


def hub_model_options(lab, family):
    saved_by_transformers(family, lab.folder / "theirs")
    return from_their_folder(lab)


def from_their_folder(lab):
    config = lab.file.read_text()
    lab.file.write_text("".join(line for line in config.splitlines(True) if not line.startswith("model")))
    return (f"load_path={lab.folder}/theirs", "train.z_loss=0")


@pytest.mark.parametrize(
    ("family", "match"), [("qwen2", "['*']"), ("olmo2, wide heads", "['*.1.mlp.*', '*.attention.[qv]', head]")]
)
def test_three_steps_follow_peft_which_loads_the_adapters(lab, cli, family, match):
    peft = pytest.importorskip("peft")
    options = (*hub_model_options(lab, family), f"model.lora={{rank: 4, alpha: 6, match: {match}}}")
    options += ("train.duration=3", "optim={weight_decay: 0.1, eps: 1e-6, max_grad_norm: 0.1, betas: [0.9, 0.95]}")
    cli("export", lab.train("run", *options, "train.stop_at=0"), lab.folder / "start", "--adapter")
    run = lab.train("run", *options)
    cli("export", run, lab.folder / "end", "--adapter")
    cli("export", run, lab.folder / "merged")

    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(lab.folder / "start", is_trainable=True)
    trained = [parameter for parameter in theirs.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.95), eps=1e-6, weight_decay=0.1)
    samples = first_samples(Trainer(lab.config(*options, name="other")), 36)
    for row, tokens in zip(run.rows, samples.split(12), strict=True):
        loss = F.cross_entropy(theirs(tokens).logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 0.1)
        assert [loss.item(), norm.item()] == pytest.approx([row[LOSS], row["optim/total_grad_norm"]], abs=1e-5)
        optimizer.param_groups[0]["lr"] = row["optim/learning_rate_group0"]
        optimizer.step()
        optimizer.zero_grad()

    ours = peft.AutoPeftModelForCausalLM.from_pretrained(lab.folder / "end")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)
    merged = AutoModelForCausalLM.from_pretrained(lab.folder / "merged")
    torch.testing.assert_close(merged(TOKENS).logits, ours(TOKENS).logits, rtol=0, atol=1e-5)
    torch.testing.assert_close(logits_of(run), ours(TOKENS).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name == "deepseek_v3" else slow) for name in MODELS if "," not in name]
)
def test_peft_computes_each_familys_adapters_as_we_do(lab, cli, family):
    assert_peft_computes_the_same(lab, cli, *hub_model_options(lab, family))


@pytest.mark.parametrize(
    "case", ["Qwen3-Next", *(pytest.param(case, marks=slow) for case in ("OLMo, grouped", "Qwen3.5, sparse"))]
)
def test_peft_computes_a_hybrids_joined_projections_as_we_do(lab, cli, case):
    save_random_model(*CASES[case], lab.folder / "theirs")
    assert_peft_computes_the_same(lab, cli, *from_their_folder(lab))


def test_peft_finds_the_text_model_in_a_multimodal_gemma(lab, cli):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 2}
    text = deepcopy(SMALL | GEMMA)
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(lab.folder / "theirs")
    assert_peft_computes_the_same(lab, cli, *from_their_folder(lab))


def test_adapters_that_a_second_run_goes_on_with_still_apply_to_the_first_base(lab, cli):
    first = lab.train("first", *hub_model_options(lab, "qwen2"), EVERY_LAYER, *SHORT)
    assert_peft_computes_the_same(lab, cli, *starting_from(first))


def assert_peft_computes_the_same(lab, cli, *start):
    peft = pytest.importorskip("peft")
    run = lab.train("run", *start, EVERY_LAYER, "train.duration=2", "optim.schedule.warmup=0")
    cli("export", run, lab.folder / "adapter", "--adapter")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(lab.folder / "adapter", experts_implementation="eager")
    torch.testing.assert_close(theirs(TOKENS).logits, logits_of(run), rtol=0, atol=2e-5)


def test_adapters_on_our_own_checkpoint_apply_to_its_export(lab, cli):
    peft = pytest.importorskip("peft")
    options = ("model.rope.layout=interleaved", *SHORT)  # transformers orders these queries and keys otherwise.
    base = lab.train("base", *options)
    run = lab.train("run", *options, *starting_from(base), "model.lora={}")
    cli("export", base, lab.folder / "exported")
    assert "export that" in "".join(cli("export", run, lab.folder / "adapter", "--adapter")[1:])

    model = AutoModelForCausalLM.from_pretrained(lab.folder / "exported")
    model = peft.PeftModel.from_pretrained(model, lab.folder / "adapter")
    torch.testing.assert_close(model(TOKENS).logits, logits_of(run), rtol=0, atol=1e-5)


@slow
@pytest.mark.parametrize(("ranks", "layout"), [*EACH_KIND, ALL_KINDS, KEPT_WHOLE])
def test_every_layout_follows_one_process(lab, tuning, tuned, ranks, layout):
    options = (*tuning, *layout, *evaluators(lab))
    lab.train("run", *options, "train.stop_at=2", ranks=ranks)
    assert_same_rows(lab.train("run", *options, ranks=ranks), tuned)


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        ((T,), ("model.attention=[gated_deltanet, softmax_gated]", "optim.name=muon")),
        pytest.param((T,), (IDEAS, "model={mlp: kitchen_sink, attention: plain_softmax}"), marks=slow),
        (("parallel.expert=2",), ("model.moe={n_experts: 4, shared_d_ff: 10, bias_rate: 0.1}",)),
        pytest.param((P,), ("model.mtp={}",), marks=slow),
        pytest.param((P,), ("model.tie_embeddings=true", "model.lora.also_train=['embedding.*']"), marks=slow),
        pytest.param((T, "train.compile=true"), ("train.activation_checkpointing=true",), marks=slow),
    ],
)
def test_other_parts_follow_one_process(lab, layout, model):
    options = (EVERY_LAYER, *model, *SHORT)
    run = lab.train("run", *options, *layout, ranks=2, meddle=without_generating_code)
    assert_same_rows(run, lab.train("one", *options))
    assert not any(tensor.any() for name, tensor in run.tensors().items() if name.endswith("balance_bias"))


def test_same_bits_on_any_ranks_through_a_resume_and_a_rollback_with_bf16_weights(lab, tuning):
    options = (*tuning, "model.lora.frozen_dtype=bf16", "optim.name=muon", "guard.max_bad_steps=1")
    options += ("train={same_bits: true, micro_batch_size: 4, precision: bf16}",)
    train = partial(lab.train, meddle=nan_in(2))
    whole = train("whole", *options)
    train("parts", *options, "train.stop_at=3", ranks=2)
    assert_identical(train("parts", *options), whole)
    assert whole.rows[-1]["optim/rollbacks"] == 1


def test_bf16_weights_take_the_bytes_that_check_says_and_change_no_bit_of_a_bf16_run(lab, cli, tuning):
    options = (*tuning, "train={precision: bf16, duration: 2}")
    halved = (*options, "model.lora.frozen_dtype=bf16")
    run = lab.train("halved", *halved)
    assert run.column(LOSS) == lab.train("whole", *options).column(LOSS)

    stored = [*run.tensors().items(), *run.tensors(kind="optim").items()]
    assert all(tensor.dtype == (torch.float32 if "lora" in name else torch.bfloat16) for name, tensor in stored)
    facts = json.loads(cli("check", *lab.arguments("new", *halved), "--json").out)
    assert facts["checkpoint_bytes"] == sum(tensor.nbytes for _, tensor in stored)
    assert facts["exports_as"] == "olmo2"
    with pytest.raises(UserError, match="frozen_dtype was bf16 and is now fp32"):
        lab.train("halved", *options)


def test_frozen_weights_that_are_saved_in_many_files_load_whole(lab, cli, tuning, tuned, monkeypatch):
    monkeypatch.setattr("olmo_train.checkpoint.writer._SMALL_FILE_BYTES", 1000)
    run = lab.train("run", *tuning)
    assert sum(name.startswith("model-") for name in run.manifest()["files"]) > 50
    assert_same_state(run, tuned)
    assert torch.equal(logits_of(run), logits_of(tuned))
    cli("verify", run)


def test_check_fits_a_7b_model_on_one_card_that_full_tuning_overflows(cli):
    arguments = ("check", "olmo2-7b", "--offline", "--card=a100-40gb", "--devices=1", "--json")
    cli(*arguments, code=2)
    memory = json.loads(cli(*arguments, "model.lora.frozen_dtype=bf16").out)["memory_parts"]
    assert memory["weights, gradients and moments"] == pytest.approx(2 * 7.3e9, rel=0.02)


@slow
def test_float8_rounds_the_frozen_products_and_keeps_the_adapters(lab):
    options = ("model={d_ff: 48, lora: {}}", *SHORT)
    exact = lab.train("exact", *options)
    run = lab.train("run", *options, "train.float8=true")
    assert run.column(LOSS) != exact.column(LOSS)
    assert run.column(LOSS) == pytest.approx(exact.column(LOSS), abs=0.02)
    assert run.column(NORM) == pytest.approx(exact.column(NORM), rel=0.2)


def test_a_later_run_goes_on_with_the_same_adapters_and_merges_others(lab, cli, tuned):
    start = (BASE, *starting_from(tuned))
    expected = first_loss(lab, "same", *start, EVERY_LAYER)
    assert first_loss(lab, "full", *start) == pytest.approx(expected, abs=1e-6)
    assert first_loss(lab, "other", *start, "model.lora={rank: 2}") == pytest.approx(expected, abs=1e-6)

    weight = "blocks.0.attention.q.weight"
    assert torch.equal(lab.run("same").tensors()[weight], tuned.tensors()[weight])
    assert not torch.equal(lab.run("other").tensors()[weight], tuned.tensors()[weight])
    assert not any("lora" in name for name in lab.run("full").tensors())

    # The merged weights are the same on any layout.
    stopped = (*start, "train.stop_at=0")
    assert_same_state(lab.train("split", *stopped, T, ranks=2), lab.train("one", *stopped))


def test_evaluate_generate_and_average_see_the_merged_model(lab, cli, tuned):
    printed = []
    cli("export", tuned, lab.folder / "exported")
    for model in (tuned, lab.folder / "exported"):
        held = (f"--data={lab.folder}/tokens/b.npy", "data.dtype=uint16", "data.seq_len=32", "train.precision=fp32")
        loss = json.loads(cli("evaluate", model, "--json", *held).out)["eval/data/CrossEntropyLoss"]
        printed.append((loss, cli("generate", model, "--prompt=a", "--temperature=0", "--max-new-tokens=9").out))
    assert printed[0] == (pytest.approx(printed[1][0], abs=1e-5), printed[1][1])

    cli("average", tuned.folder / "step2", tuned.folder / "step4", "--out", lab.folder / "mean")
    mean = use_weights(str(lab.folder / "mean"), load_model).state_dict()
    layer = "blocks.2.mlp.down"
    merged = [
        tensors[f"{layer}.weight"] + 5 / 3 * tensors[f"{layer}.lora_b"] @ tensors[f"{layer}.lora_a"]
        for tensors in (tuned.tensors(2), tuned.tensors(4))
    ]
    torch.testing.assert_close(mean[f"{layer}.weight"], sum(merged) / 2, rtol=0, atol=1e-7)
    assert not any("lora" in name for name in mean)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_under_mup_an_adapters_effect_does_not_grow_with_the_width(lab, optimizer):
    def effect(width):
        options = (f"model={{d_model: {width}, lora: {{}}}}", f"optim={{name: {optimizer}, mup_base_width: 32}}")
        trainer = Trainer(lab.config(*options, "train.duration=5", name=f"width{width}"))
        trainer.fit()
        layer = trainer.model.blocks[0].attention.v
        x = local(trainer.model.embedding.weight)
        return (x @ local(layer.lora_a).T @ local(layer.lora_b).T).square().mean().sqrt()

    assert 0.6 < effect(256) / effect(32) < 1.6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["model.lora.match=[q_proj]"], r"'q_proj' matches no linear layer.*blocks\.N\.attention\.q, "),
        (["model.lora.match=['*.mlp.*']", "model.moe={}"], "routed experts take no adapter"),
        (["model.lora.match=[]"], "must have a glob"),
        (["model.lora.rank=0"], "model.lora.rank"),
        (["model.lora.also_train=[embed]"], "also_train: 'embed' matches no parameter"),
        (["optim.groups=[{match: '*.lora_?', frozen: true}]"], "freezes every parameter"),
    ],
)
def test_refusals(lab, options, message):
    with pytest.raises(UserError, match=message):
        Trainer(lab.config("model.lora={}", *options))


def test_an_adapter_that_would_not_give_the_runs_model_is_refused(lab, cli, base, tuning):
    assert "has no adapters" in cli("export", base, lab.folder / "out", "--adapter", code=2).err
    for key, value in {"model.rope.theta": 100, "model.lora.also_train": "[norm.weight]"}.items():
        run = lab.train(key, *tuning, f"{key}={value}", "train.stop_at=0")
        assert key in cli("export", run, lab.folder / "out", "--adapter", code=2).err
    assert not (lab.folder / "out").exists()

"""Training on conversations and under label masks: transformers' loss, under any layout."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from olmo_train import Trainer, UserError
from olmo_train.cli import main
from olmo_train.data.inputs import open_stream
from olmo_train.data.loader import Loader
from tests.model.test_experts import MOE, E
from tests.parallel.test_layouts import assert_same_rows
from tests.support.chats import CHATML, END, examples_in, messages, short_chats, write_chat_tokenizer, write_records
from tests.support.lab import LOSS, NORM, Lab, assert_identical
from tests.support.layouts import C, P, T, slow
from tests.train.test_plugins import IDEAS

HELD = "eval/held/CrossEntropyLoss"


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    """A lab with 60 conversations in `chats`, and a 61st that is too long. `held` has the same, in reverse."""
    lab = Lab(tmp_path_factory.mktemp("chat"))
    chats = [*short_chats(60), messages("a", "b" * 500)]
    tokenizer = write_chat_tokenizer(lab.folder / "tokenizer")
    for name, ordered in {"chats": chats, "held": chats[::-1]}.items():
        file = write_records(lab.folder / f"{name}.jsonl", [{"messages": chat} for chat in ordered])
        main(["prepare", str(file), "--chat", f"--tokenizer={tokenizer}", f"--out={lab.folder}/{name}"])
    return lab


def tuning(lab):
    paths = (f"data.paths={lab.folder}/chats/*.npy", f"eval.sets.held.paths={lab.folder}/held/*.npy")
    return "model.vocab_size=259", "data.seq_len=125", "data.drop_overlong=true", *paths


def mixed(lab):
    sources = f"{{chat: {{paths: {lab.folder}/chats/*.npy}}, text: {{paths: {lab.folder}/tokens/*.npy}}}}"
    options = ("data.paths=[]", f"data.sources={sources}", "data={document_masking: true, eos_token_id: 97}")
    options += ("train={duration: 4, global_batch_size: 5}", "optim={lr: 3e-3, eps: 1e-4}", "log.layer_norms=true")
    return *tuning(lab), *options, "eval.sets.held.max_samples=5"


def their_loss(folder, examples):
    """Returns transformers' mean loss over the targets, one example at a time, and the norm of its gradient."""
    model, total = AutoModelForCausalLM.from_pretrained(folder), 0
    for tokens, mask in examples:
        labels = torch.tensor(np.where(mask, tokens, -100))[None]
        total += (
            model(torch.tensor(tokens)[None], labels=labels).loss.double() * mask[1:].sum() if mask[1:].any() else 0
        )
    (loss := total / sum(mask[1:].sum() for _, mask in examples)).backward()
    return loss.item(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item()


@pytest.mark.parametrize("extra", [(), ("data={document_masking: true, eos_token_id: 258}", "model.sliding_window=9")])
def test_an_epoch_in_one_batch_has_the_loss_of_transformers_on_each_example_alone(lab, one, cli, extra):
    rows = open_stream(lab.config(*tuning(one))).epoch_size
    options = (
        *tuning(one),
        *extra,
        f"train={{global_batch_size: {rows}, micro_batch_size: 4, duration: 1ep, z_loss: 0}}",
    )
    printed = cli("train", *lab.arguments("run", *options, "train.stop_at=0")).err
    assert "left out 1 of the 61 examples of data.paths as too long" in printed and "Packed 60 examples" in printed
    cli("export", lab.run("run"), lab.folder / "hf")
    held = json.loads(cli("evaluate", lab.run("run"), "--json").out)[HELD]
    [row], examples = lab.train("run", *options).rows, examples_in(one.folder / "chats")[:60]
    loss, norm = their_loss(lab.folder / "hf", examples)
    assert (row[LOSS], held, row[NORM]) == pytest.approx((loss, loss, norm), abs=1e-5)
    assert row["train/targets"] == sum(mask.sum() for _, mask in examples)


def test_losing_more_than_one_conversation_in_a_hundred_is_refused_but_a_run_under_way_goes_on(lab, one, cli):
    options = (*tuning(one), "data.drop_overlong=false", "train={duration: 2, global_batch_size: 2}")
    longest = max(len(tokens) for tokens, _ in examples_in(one.folder / "chats"))
    for command in ("check", "train"):
        error = cli(command, *lab.arguments("run", *options), code=2).err
        assert "1 of the 61 conversations of data.paths" in error
        assert f"data.seq_len: {longest};" in error and "data.drop_overlong: true" in error
    cli("check", *lab.arguments("run", *options, f"data.seq_len={longest}"))

    on_text = f"data.paths={lab.folder}/tokens/*.npy"
    assert "conversations of eval.sets.held" in cli("check", *lab.arguments("run", *options, on_text), code=2).err

    lab.train("run", *options, "data.drop_overlong=true", "train.stop_at=1")
    assert lab.train("run", *options).column("step") == [1, 2]


def test_each_epoch_has_each_example_once_from_position_0(one):
    stream = open_stream(one.config(*tuning(one)))
    expected = sorted(tokens.tolist() for tokens, _ in examples_in(one.folder / "chats")[:60])
    for batch in Loader(stream, (range(n * stream.epoch_size, (n + 1) * stream.epoch_size) for n in range(2))):
        real = batch.packed.examples >= 0
        examples = np.split(batch.tokens[real], np.flatnonzero(batch.packed.positions[real] == 0)[1:])
        assert sorted(example.tolist() for example in examples) == expected


HYBRID = "model.attention=[gated_deltanet, softmax]"


@pytest.mark.parametrize(
    ("ranks", "layout", "model"),
    [
        (1, ("train.micro_batch_size=2",), MOE),
        (2, (E,), MOE),
        (2, (T,), MOE),
        (2, (C,), MOE),
        (2, (P, "train.micro_batch_size=1"), MOE),
        (2, (T,), HYBRID),
        pytest.param(8, (E, T, C, P), MOE, marks=slow),
    ],
)
def test_conversations_mixed_with_text_train_alike_under_any_layout(lab, one, ranks, layout, model):
    reference = one.train(f"mixed-{model == MOE}", *mixed(one), model)
    assert_same_rows(lab.train("run", *mixed(one), model, *layout, ranks=ranks), reference)
    assert {"train/chat/CrossEntropyLoss", "train/text/CrossEntropyLoss", HELD} <= reference.rows[-1].keys()


@pytest.mark.parametrize("model", [MOE, HYBRID])
def test_neither_neighbours_nor_padding_change_what_is_learnt(lab, one, model):
    """A row's balance loss is of its own examples, so that one is left out."""
    rows = []
    for seq_len in (62, 400):
        options = (*tuning(one), model, *["model.moe.balance_loss=0"] * (model == MOE), f"data.seq_len={seq_len}")
        size = open_stream(lab.config(*options, "train.global_batch_size=1")).epoch_size
        rows += lab.train(f"run{seq_len}", *options, f"train={{duration: 1, global_batch_size: {size}}}").rows
    for key in (LOSS, NORM, HELD):
        assert rows[0][key] == pytest.approx(rows[1][key], abs=1e-5)


def test_a_resume_is_exact_and_refuses_other_masks(lab, one):
    for name in ("chats", "held"):
        shutil.copytree(one.folder / name, lab.folder / name)
    lab.train("run", *mixed(lab), "train.stop_at=1")
    mask = lab.folder / "chats/part-00000-000.npy.mask"
    mask.write_bytes((flags := mask.read_bytes())[:-1] + b"\1")
    with pytest.raises(UserError, match="label masks of source chat have changed"):
        lab.train("run", *mixed(lab))
    mask.write_bytes(flags)
    assert_identical(lab.train("run", *mixed(lab)), lab.train("whole", *mixed(lab)))


def test_the_repetition_filter_judges_each_conversation_alone(lab, one):
    options = (*tuning(one), "data={seq_len: 1000, repetition_filter: {}}", "train={global_batch_size: 3, duration: 1}")
    assert open_stream(lab.config(*options)).epoch_size == 3
    [row] = lab.train("run", *options).rows
    assert row["train/masked_samples"] == 1
    assert row["train/targets"] == sum(mask.sum() for _, mask in examples_in(one.folder / "chats")[:60])


def test_a_base_model_learns_a_given_template_and_its_export_stops_at_the_end_of_a_turn(lab, cli):
    tokenizer = write_chat_tokenizer(lab.folder / "tokenizer", "Not this one")
    shape = ("model.vocab_size=259", "train.duration=0", f"data.tokenizer={tokenizer}")
    cli("export", lab.train("base", *shape), lab.folder / "base-hf")
    (lab.folder / "chat.jinja").write_text(CHATML)
    file = write_records(
        lab.folder / "a.jsonl", [{"prompt": "a", "completion": "yes"}, {"prompt": "b", "completion": "no"}] * 8
    )
    template = f"--chat-template={lab.folder}/chat.jinja"
    cli("prepare", file, "--chat", f"--tokenizer={tokenizer}", template, f"--out={lab.folder}/chats")
    options = (
        *shape,
        f"load_path={lab.folder}/base-hf",
        f"data.paths={lab.folder}/chats/*.npy",
        "checkpoint.every=null",
    )
    options += ("train={duration: 60, global_batch_size: 8}",)
    lab.train("run", *options, "train.stop_at=1")
    cli("export", lab.train("run", *options), out := lab.folder / "hf")
    theirs, model = AutoTokenizer.from_pretrained(out), AutoModelForCausalLM.from_pretrained(out)
    prompt = theirs.apply_chat_template(
        messages("b"), add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    assert model.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :].tolist() == [*b"no", END]
    for folder in (lab.run("run"), out):
        assert cli("generate", folder, "--chat", "--prompt=a", "--temperature=0").out == "yes\n"
    assert "no chat template" in cli("generate", out, "--chat", "--prompt=a", "--tokenizer=bytes", code=2).err


def test_what_could_not_keep_conversations_apart_is_refused(lab, one, cli):
    options = (*tuning(one), IDEAS, "model.attention=running_mean")
    for command in ("check", "train"):
        assert (
            "packed conversations needs the attention 'running_mean'"
            in cli(command, *lab.arguments("run", *options), code=2).err
        )
    with pytest.raises(UserError, match=r"eval\.sets\.held, which holds conversations, needs the attention"):
        Trainer(lab.config(*options, f"data.paths={lab.folder}/tokens/*.npy"))
    check = ("check", *lab.arguments("run", *tuning(one), "model.head_dim=16"), "--card=h100")
    assert "needs train.compile" in cli(*check, "train.compile=false", code=2).err
    cli(*check)


def test_inspect_shows_the_targets_and_their_loss(lab, one, cli):
    options = (*mixed(one), "train.stop_at=0")
    arguments = ("inspect", *lab.arguments("run", *options), "--step=1", "--json")
    samples = json.loads(cli(*arguments, "--checkpoint", lab.train("run", *options)).out)
    for sample in samples:
        spans = [slice(one["offset"], one["offset"] + one["length"]) for one in sample.get("examples", [])]
        if sample["source"] == "chat":
            tokens, mask = np.fromfile(sample["path"], np.uint16), np.fromfile(sample["path"] + ".mask", bool)
            assert sample["targets"] == [token for span in spans for token in tokens[span][mask[span]]]
            assert sample["text"].endswith("<|im_end|>\n")
        else:
            assert sample["targets"] == sample["tokens"][1:] and not spans
    losses, counts = zip(*((sample["loss"], len(sample["targets"])) for sample in samples), strict=True)
    [row] = lab.train("run", *options, "train.stop_at=1").rows
    assert (np.average(losses, weights=counts), sum(counts)) == pytest.approx((row[LOSS], row["train/targets"]))


def write_masks(lab):
    """Returns each sample with its mask. One file is flat, as OLMo's are, and the other from np.save."""
    (lab.folder / "masks").mkdir()
    examples = []
    for name, write in (("a.npy", lambda file, mask: mask.tofile(file)), ("b.npy", np.save)):
        tokens = np.fromfile(lab.folder / "tokens" / name, np.uint16).astype(np.int64)
        write(lab.folder / "masks" / name, mask := (tokens % 3 == 0) & (np.arange(len(tokens)) > 64))
        examples += [(tokens[at : at + 32], mask[at : at + 32]) for at in range(0, len(tokens) - 31, 32)]
    return examples


def test_label_masks_give_the_loss_of_transformers(lab, cli):
    examples = write_masks(lab)
    options = (f"data.label_masks={lab.folder}/masks/*.npy", "train={global_batch_size: 70, duration: 1, z_loss: 0}")
    cli("export", lab.train("start", *options, "train.stop_at=0"), lab.folder / "hf")
    [row], [as_olmo] = (
        lab.train("run", *options, ranks=2).rows,
        lab.train("olmo", *options, "train.loss_divisor=tokens").rows,
    )
    assert (row[LOSS], row[NORM]) == pytest.approx(their_loss(lab.folder / "hf", examples), abs=1e-5)
    assert as_olmo[LOSS] == pytest.approx(row[LOSS] * row["train/targets"] / (70 * 32))


@pytest.mark.parametrize(
    ("masks", "cause"),
    [
        (["masks/a.npy"], "names 1 files, for 2 token files"),
        (["masks/b.npy", "masks/a.npy"], "has 960 flags, but"),
        (["masks/a.npy", "twos"], "other values than 0 and 1"),
    ],
)
def test_masks_that_do_not_fit_their_tokens_are_refused(lab, cli, masks, cause):
    write_masks(lab)
    (lab.folder / "twos").write_bytes(b"\2" * 960)
    named = ", ".join(str(lab.folder / mask) for mask in masks)
    assert cause in cli("check", *lab.arguments("run", f"data.label_masks=[{named}]"), code=2).err

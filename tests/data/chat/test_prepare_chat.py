"""`prepare --chat`: transformers' tokens, with exactly the answers marked."""

import csv
import json
import random

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from tokenizers import processors
from transformers import AutoTokenizer

from olmo_train.data.prepare import command
from olmo_train.data.tokenizer import load_tokenizer, train_bpe
from olmo_train.storage import locate
from tests.support.chats import (
    CHATML,
    answers_in,
    examples_in,
    messages,
    short_chats,
    write_chat_tokenizer,
    write_records,
)
from tests.support.lab import contents

LOOP = "{% for m in messages %}"
DROPS_REASONING = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
# A template, and how it spells an answer with its end, given whether that is the last.
TEMPLATES = {
    "chatml": (CHATML, lambda text, last: f"{text}<|im_end|>"),
    "trims": (CHATML.replace("m.content", "m.content | trim"), lambda text, last: f"{text.strip()}<|im_end|>"),
    "marks its header too": (
        CHATML.replace(LOOP, LOOP + "{% generation %}").replace("{% endfor", "{% endgeneration %}{% endfor"),
        lambda text, last: f"{text}<|im_end|>",
    ),
    "no generation prompt": (
        LOOP + "{{ m.role }}:\n{{ m.content }}{{ eos_token }}\n{% endfor %}",
        lambda text, last: f"assistant:\n{text}<|endoftext|>",
    ),
    "another last token": (
        CHATML.replace("<|im_end|>", "{{ eos_token if loop.last else '<|im_end|>' }}"),
        lambda text, last: text + ("<|endoftext|>" if last else "<|im_end|>"),
    ),
    "moves a note to the last question": (
        CHATML.replace("{{ m.content }}", "{{ 'Note. ' * (loop.revindex == 2) }}{{ m.content }}"),
        lambda text, last: f"{text}<|im_end|>",
    ),
    "changes each answer": (
        CHATML.replace("m.content", "m.content | upper"),
        lambda text, last: f"{text.upper()}<|im_end|>",
    ),
}
WORDS = ["a", "bé", "模🙂", " ", "\n", "assistant\n", "<|im_end|>", "<|im_start|>assistant\n", "{{ 1 }}"]


@pytest.fixture
def run(cli, tmp_path):
    def run(records, *options, template=CHATML, code=0):
        file = write_records(tmp_path / "a.jsonl", records) if isinstance(records, list) else records
        tokenizer = write_chat_tokenizer(tmp_path / "tokenizer", template)
        return cli("prepare", file, "--chat", "--tokenizer", tokenizer, "--out", tmp_path / "out", *options, code=code)

    return run


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_tokens_are_transformers_and_the_answers_alone_count(run, tmp_path, name):
    chance, (template, spell) = random.Random(name), TEMPLATES[name]
    chats = [
        messages(*("".join(chance.choices(WORDS, k=chance.randint(0, 4))) for _ in range(2 * chance.randint(1, 4))))
        for _ in range(40)
    ]
    run([{"messages": chat} for chat in chats], template=template)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "tokenizer").apply_chat_template(chats, return_dict=False)
    assert [tokens.tolist() for tokens, _ in examples_in(tmp_path / "out")] == theirs
    assert answers_in(tmp_path / "out") == [[spell(m["content"], m is chat[-1]) for m in chat[1::2]] for chat in chats]


@pytest.mark.parametrize("header", ["AI: ", "AI:\n\n"])
def test_an_example_begins_with_the_tokens_of_its_prompt_although_they_would_merge_with_the_answer(
    cli, tmp_path, header
):
    engine = tokenizers.Tokenizer.from_str(train_bpe(["AI: yes  \n", "AI:\n\n"] * 9, 300).text)
    engine.post_processor = processors.ByteLevel(trim_offsets=True)
    engine.save(str(tmp_path / "tokenizer.json"))
    header_text = "{{ " + repr(header) + " }}"
    template = f"\ufeff{LOOP}\r\n{header_text}" + "{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}" + header_text + "{% endif %}"
    (tmp_path / "t.jinja").write_bytes(template.encode())
    file = write_records(tmp_path / "a.jsonl", [{"prompt": "yes", "completion": "yes  "}])
    options = ("--tokenizer", tmp_path, "--chat-template", tmp_path / "t.jinja", "--out", tmp_path / "out")
    cli("prepare", file, "--chat", *options)

    [(tokens, mask)] = examples_in(tmp_path / "out")
    assert tokens[~mask].tolist() == engine.encode(f"{header}yes<|endoftext|>{header}").ids
    assert answers_in(tmp_path / "out") == [["yes  <|endoftext|>"]]


def test_tool_calls_and_reasoning_count_and_a_weight_of_0_does_not(run, tmp_path):
    body = "{{ m.reasoning_content }}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    template = "{{ tools | tojson }}" + CHATML.replace("{{ m.content }}", body)
    chat = [*messages("a", "b", "c"), {"role": "assistant", "content": None, "tool_calls": [{"name": "<é>"}]}]
    chat += [{"role": "tool", "content": "7"}, {"role": "assistant", "content": "d", "reasoning_content": "hm. "}]
    chat[1]["weight"], tools = 0, [{"name": "<é>"}]
    run([{"messages": chat, "tools": tools}], template=template)
    assert answers_in(tmp_path / "out") == [['[{"name": "<é>"}]<|im_end|>', "hm. d<|im_end|>"]]
    chat[3]["content"], theirs = "", AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    assert examples_in(tmp_path / "out")[0][0].tolist() == theirs.apply_chat_template(chat, tools, return_dict=False)


def test_an_answer_that_the_template_rewrites_later_gets_an_example_of_its_own(run, tmp_path):
    records = [{"messages": messages("a", "b", "c", "x</think>d")}, {"messages": messages("a", "x</think>b", "c", "d")}]
    assert "They make 3 examples" in run(records, template=DROPS_REASONING).out
    expected = [["b<|im_end|>", "x</think>d<|im_end|>"], ["x</think>b<|im_end|>"], ["d<|im_end|>"]]
    assert answers_in(tmp_path / "out") == expected


def test_a_very_long_conversation_is_read_unless_each_answer_must_be_spelled_apart(run, tmp_path):
    run([{"messages": messages(*["a", "b"] * 1001)}], template=DROPS_REASONING)
    assert answers_in(tmp_path / "out") == [["b<|im_end|>"] * 1001]
    record = {"messages": messages(*["a", "x</think>b"] * 1001)}
    assert "the limits are 1,000 answers" in run([record], "--overwrite", template=DROPS_REASONING, code=2).err


def test_the_examples_of_one_conversation_are_in_one_split(run, tmp_path):
    records = [{"messages": messages("a", f"x</think>{n}", "c", str(n))} for n in range(20)]
    run(records, "--validation=0.5", template=DROPS_REASONING)
    held_out = [answer for [answer] in answers_in(tmp_path / "out/validation")]
    assert held_out[::2] == [f"x</think>{answer}" for answer in held_out[1::2]]


PAIRS = [("Hé", 'Yes, "sir"\n'), ("2+2?", "4")]
FORMS = {
    "sharegpt.jsonl": [
        {"conversations": [{"from": "human", "value": q}, {"from": "GPT", "value": a}]} for q, a in PAIRS
    ],
    "pairs.jsonl": [{"prompt": q, "completion": a} for q, a in PAIRS],
    "lists.json": [{"prompt": messages(q), "completion": messages(q, a)[1:]} for q, a in PAIRS],
    "parts.jsonl": [{"messages": messages([{"type": "text", "text": q}], a)} for q, a in PAIRS],
    "both.parquet": [{"prompt": q, "messages": messages(q, a), "tools": None} for q, a in PAIRS],
    "pairs.csv": [{"Prompt": q, "id": 1, "completion": a} for q, a in PAIRS],
    "lists.csv": [{"prompt": json.dumps(messages(q)), "completion": json.dumps(messages(q, a)[1:])} for q, a in PAIRS],
    "pandas.csv": [{"prompt": messages(q), "completion": messages(q, a)[1:]} for q, a in PAIRS],
    "alpaca.json": [{"instruction": q, "input": "", "output": a} for q, a in PAIRS],
    "cells.csv": [{"messages": json.dumps(messages(q, a))} for q, a in PAIRS],
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_record_gives_the_same_examples(run, tmp_path, name):
    file, records = tmp_path / name, FORMS[name]
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    elif name.endswith(".csv"):
        with file.open("w", newline="", encoding="utf-8-sig") as text:
            csv.writer(text).writerows([records[0], *(record.values() for record in records), [""] * len(records[0])])
    else:
        file.write_text(json.dumps(records, indent=1)) if name.endswith(".json") else write_records(file, records)
    run(file)
    decode = load_tokenizer(str(tmp_path / "out")).decode
    texts = [f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n{a}<|im_end|>\n" for q, a in PAIRS]
    assert [decode(tokens.tolist()) for tokens, _ in examples_in(tmp_path / "out")] == texts
    assert answers_in(tmp_path / "out") == [[f"{a}<|im_end|>"] for _, a in PAIRS]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "a"}, "its fields are text"),
        ({"messages": "hello"}, "not a JSON list"),
        ({"messages": [{"content": "a"}]}, "message 1 has no 'role'"),
        ({"messages": messages("a", None)}, "message 2 has no text"),
        ({"messages": messages([{"type": "image"}], "a")}, "message 1 has no text"),
        ({"messages": messages("a", "\ud800")}, "surrogate"),
        ({"messages": messages("no", "a")}, "fails on it: not that"),
    ],
)
def test_a_bad_record_is_named(run, record, cause):
    template = "{{ raise_exception('not that') if messages[0].content == 'no' }}" + CHATML
    error = run([{"messages": messages("a", "b")}, record], template=template, code=2).err
    assert "a.jsonl, line 2: " in error and cause in error


@pytest.mark.parametrize(
    ("template", "options", "cause"),
    [
        (None, [], "has no chat template"),
        ("\n{% for %}", [], "not a Jinja template: line 2"),
        (LOOP + "{{ m.content }}</s>{% endfor %}", [], "not a special token"),
        ("{{ messages.__class__.__name__ }}" + CHATML, [], "unsafe"),
        ("{% include 'tokenizer.json' %}", [], "no loader"),
        (CHATML, ["--bos"], "leave out --bos"),
        (CHATML, ["--text-field=body"], "leave out --text-field"),
    ],
)
def test_a_template_or_an_option_that_cannot_work_is_refused_before_any_output(run, tmp_path, template, options, cause):
    assert cause in run([{"messages": messages("a", "b")}], *options, template=template, code=2).err
    assert not (tmp_path / "out").exists()


def test_unanswered_conversations_are_counted(run, tmp_path):
    result = run([{"messages": chat} for chat in ([], messages("a", "b", "c"), messages("a"))])
    assert "Left out 2 conversations with no assistant turn" in result.out and "a.jsonl, line 3" in result.err
    assert "in 1 conversations, 2 of them targets" in result.out


def test_a_second_run_writes_what_is_missing_and_never_mixes_templates(run, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "BATCH_CHARS", 1000)
    monkeypatch.setattr(command, "SHARD_BATCHES", 2)
    records, out = [{"messages": chat} for chat in short_chats(60)], tmp_path / "out"
    run(records, "--validation=0.2")
    whole, file = contents(locate(out)), tmp_path / "a.jsonl"
    assert len(examples_in(out)) + len(examples_in(out / "validation")) == 60
    (out / "part-00000-001.npy.mask").unlink()
    run(file, "--validation=0.2")
    assert contents(locate(out)) == whole
    assert "--overwrite" in run(file, "--validation=0.2", template=" " + CHATML, code=2).err
    run(records[:2], "--overwrite")
    assert len(examples_in(out)) == 2 and len(list(out.glob("**/part-*"))) == 4


def test_conversations_go_from_the_hub_to_a_bucket_and_into_a_run(hub, gcs, lab, cli):
    write_records(hub.folder("datasets/owner/chats") / "a.jsonl", [{"messages": chat} for chat in short_chats(40)])
    options = ("--chat", "--tokenizer", write_chat_tokenizer(lab.folder / "tokenizer"))
    cli("prepare", "hf://datasets/owner/chats/*.jsonl", *options, "--out", "gs://bucket/chats")
    cli("prepare", "hf://datasets/owner/chats", *options, "--out", lab.folder / "chats")
    shape = ("model.vocab_size=259", "data.seq_len=64", "train={duration: 1, global_batch_size: 3}")
    remote = lab.train("remote", *shape, "data.paths=gs://bucket/chats/*.npy").rows[0]
    local = lab.train("local", *shape, f"data.paths={lab.folder}/chats/*.npy").rows[0]
    assert all(remote[key] == local[key] for key in ("train/CrossEntropyLoss", "train/targets"))

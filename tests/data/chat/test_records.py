"""Whatever a record says reaches the tokens, in any of its usual spellings, or the record is refused by its field."""

import json
import shutil

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from olmo_train.data.tokenizer import load_tokenizer
from tests.support.chats import CHATML, answers_in, examples_in, messages, write_chat_tokenizer, write_records
from tests.support.ranks import ROOT

LISTS_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"


def with_calls(call):
    return LISTS_TOOLS + CHATML.replace(
        "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls or [] %}[" + call + "]{% endfor %}"
    )


TOOLS = with_calls("{{ c.function.name }} {{ c.function.arguments | tojson }}")
BRIEF = "{{ 'Brief. ' if brief }}" + CHATML
WEATHER = {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
ARGUMENTS = {"city": "Ré"}
CALL = {"name": "weather", "arguments": ARGUMENTS}
LEARNT = [['[weather {"city": "Ré"}]<|im_end|>', "Rain.<|im_end|>"]]


def asked(call, result=None, tools=({"type": "function", "function": WEATHER},)):
    result = result or {"role": "tool", "content": '{"mm": 4}'}
    chat = [*messages("Dry?"), {"role": "assistant", **call}, result, {"role": "assistant", "content": "Rain."}]
    return {"messages": chat, "tools": list(tools)}


def calling(function, **more):
    return {"content": "", "tool_calls": [{"type": "function", "function": function}]} | more


CLEAN = asked(calling(CALL))
AS_TEXT = asked(calling(CALL | {"arguments": json.dumps(ARGUMENTS, ensure_ascii=False)}, content=None))


@pytest.fixture
def prepare(cli, tmp_path):
    """Returns the text of each example, or the error."""

    def prepare(records, template, *options, code=0):
        file = write_records(tmp_path / "a.jsonl", records) if isinstance(records, list) else records
        tokenizer = write_chat_tokenizer(tmp_path / "tokenizer", template)
        out = tmp_path / "out"
        result = cli(
            "prepare", file, "--chat", "--tokenizer", tokenizer, "--out", out, "--overwrite", *options, code=code
        )
        if code:
            return result.err
        return [load_tokenizer(str(out)).decode(tokens.tolist()) for tokens, _ in examples_in(out)]

    return prepare


def transformers_text(tmp_path, record, **variables):
    theirs = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    return theirs.apply_chat_template(record["messages"], record.get("tools"), tokenize=False, **variables)


def test_every_spelling_of_a_tool_call_gives_the_text_of_transformers(prepare, tmp_path):
    turns = {"human": "Dry?", "function_call": json.dumps(CALL), "observation": '{"mm": 4}', "gpt": "Rain."}
    records = [
        CLEAN,
        AS_TEXT,
        asked({"tool_calls": [CALL]}),
        asked({"tool_calls": json.dumps(calling(CALL)["tool_calls"])}),
        asked({"function_call": CALL}, {"role": "function", "name": "weather", "content": '{"mm": 4}'}),
        asked(
            calling(CALL, reasoning_content="", refusal=None),
            {"role": "tool", "tool_call_id": "1", "content": {"mm": 4}},
        ),
        {"messages": list(map(json.dumps, CLEAN["messages"])), "functions": list(map(json.dumps, CLEAN["tools"]))},
        {
            "conversations": [{"from": who, "value": text} for who, text in turns.items()],
            "tools": json.dumps(CLEAN["tools"]),
        },
    ]
    assert prepare(records, TOOLS) == [transformers_text(tmp_path, CLEAN)] * len(records)
    assert answers_in(tmp_path / "out") == LEARNT * len(records)


@pytest.mark.parametrize(
    "template",
    [
        with_calls("{{ c.function.name + ' ' + c.function.arguments }}"),
        with_calls("{{ c.function.name }} {{ c.function.arguments }}"),
        with_calls("{{ c.name }} {{ c.arguments | tojson }}"),
        TOOLS.replace("in messages", "in messages if m.role in ['user', 'assistant', 'environment']"),
        TOOLS.replace("{{ m.content }}", "{{ m.content or '' }}").replace(
            "m.tool_calls or []", "m.tool_calls if m.content is none"
        ),
        [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": TOOLS}],
    ],
    ids=["joins text", "prints text", "flat calls", "another role", "null content", "named"],
)
def test_each_template_gets_a_call_in_the_form_that_it_reads(prepare, tmp_path, template):
    first, second = prepare([CLEAN, AS_TEXT], template)
    assert first == second and '{"mm": 4}' in first and '"name": "weather"' in first
    assert answers_in(tmp_path / "out") == LEARNT * 2


def test_a_template_for_tools_is_found_where_transformers_saves_it(cli, tmp_path):
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": TOOLS}]
    AutoTokenizer.from_pretrained(write_chat_tokenizer(tmp_path / "first", named)).save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved/additional_chat_templates/tool_use.jinja").exists()
    file = write_records(tmp_path / "a.jsonl", [CLEAN])
    cli("prepare", file, "--chat", "--tokenizer", tmp_path / "saved", "--out", tmp_path / "out")
    assert answers_in(tmp_path / "out") == LEARNT


def test_olmos_function_calls_are_learnt_beside_a_null_content(prepare, tmp_path):
    template = CHATML.replace("{{ m.content }}", "{{ m.content or '' }}{{ m.function_calls }}")
    chat = [*messages("Dry?"), {"role": "assistant", "content": None, "function_calls": "weather()", "functions": None}]
    prepare([{"messages": chat}], template)
    assert answers_in(tmp_path / "out") == [["weather()<|im_end|>"]]


def test_the_recipes_template_spells_tools_calls_and_reasoning(prepare, tmp_path):
    prepare([asked(calling(CALL, thinking="Hm."))], (ROOT / "configs/recipe/chat.jinja").read_text())
    call = '<think>Hm.</think><call>{"name": "weather", "arguments": {"city": "Ré"}}</call><|endoftext|>'
    assert answers_in(tmp_path / "out") == [[call, "Rain.<|endoftext|>"]]


def test_parquet_and_arrow_give_the_text_of_the_json_that_they_were_made_from(prepare, tmp_path):
    clock = {"name": "clock", "parameters": {"properties": {"zone": {"type": "string"}}}}
    other = asked(
        calling({"name": "clock", "arguments": {"zone": "Z"}}), tools=[{"type": "function", "function": clock}]
    )
    expected = prepare([CLEAN, other], TOOLS)

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([CLEAN, other]), tmp_path / "structs.parquet")
    loaded = datasets.Dataset.from_json(str(tmp_path / "a.jsonl"), cache_dir=tmp_path / "cache")
    assert "Json" in str(loaded.features)
    loaded.to_parquet(tmp_path / "json.parquet")
    loaded.save_to_disk(tmp_path / "saved")
    for name in ("structs.parquet", "json.parquet", "saved"):
        assert prepare(tmp_path / name, TOOLS) == expected


def answered(**fields):
    return {"messages": [*messages("a"), {"role": "assistant", "content": "b"} | fields]}


KNOWS_TWO_ROLES = CHATML.replace("in messages", "in messages if m.role in ['user', 'assistant']")
TWO_CALLS = asked({"tool_calls": calling(CALL)["tool_calls"] * 2})


@pytest.mark.parametrize(
    ("record", "template", "cause"),
    [
        (CLEAN, LISTS_TOOLS + CHATML, "call 1 in the 'tool_calls' of its message 2"),
        (TWO_CALLS, TOOLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"), "call 2 in the 'tool_calls'"),
        (CLEAN, with_calls("{{ c.function.name }}"), "the 'arguments' of call 1"),
        (asked(calling(CALL | {"arguments": "{city"})), TOOLS, "'arguments' are not a JSON object"),
        (CLEAN, TOOLS.removeprefix(LISTS_TOOLS), "its 'tools'"),
        (answered(reasoning_content="b"), CHATML, "the 'reasoning_content' of its message 2"),
        (answered(thinking="b"), CHATML, "the 'thinking' of its message 2"),
        (answered(content="a</think>b"), CHATML.replace("m.content", "m.content.split('</think>')[-1]"), "the thought"),
        (answered(function_calls="f()"), CHATML, "the 'function_calls' of its message 2"),
        (answered(skip=True), CHATML, "the 'skip' of its message 2"),
        (answered(weight=0.1), CHATML, "the 'weight' 0.1"),
        (answered(loss_mask=[1, 0]), CHATML, "the 'loss_mask' [1, 0]"),
        (answered(role="user", weight=1), CHATML, "only an assistant's turn"),
        (answered(role="asistant"), CHATML, "the role 'asistant'"),
        (answered(content=[{"type": "reasoning", "text": "b"}]), CHATML, "more than text"),
        (answered() | {"system": "a"}, KNOWS_TWO_ROLES, "whose role is 'system'"),
        (answered() | {"chat_template_kwargs": {"breif": True}}, BRIEF, "'chat_template_kwargs' sets 'breif'"),
        (answered() | {"documents": [{"text": "a"}]}, CHATML, "its 'documents'"),
        (answered() | {"images": ["a.png"]}, CHATML, "it has 'images'"),
        (answered() | {"weight": 0.5}, CHATML, "its 'weight' is 0.5"),
        ({"messages": [{"role": "system", "content": "a"}], "system": "b"}, CHATML, "its 'system' differs"),
        ({"prompt": "a", "completion": "b", "label": False}, CHATML, "its 'label' is False"),
        ({"prompt": "a", "completion": ""}, CHATML, "'prompt' with 'completion'"),
    ],
    ids=lambda value: value if isinstance(value, str) and "{%" not in value else "",
)
def test_what_would_not_reach_the_tokens_makes_a_bad_record_that_names_it(prepare, record, template, cause):
    error = prepare([answered(), record], template, code=2)
    assert "a.jsonl, line 2: " in error and cause in error


def test_a_field_is_left_out_on_request(prepare):
    record = answered(country="FR") | {"tools": CLEAN["tools"], "id": 7}
    assert "--ignore-field country" in prepare([record], CHATML, code=2)
    assert prepare([record], CHATML, "--ignore-field=country", "--ignore-field=tools") == prepare([answered()], CHATML)


def test_every_spelling_of_a_turn_that_is_only_context_leaves_it_out_of_the_loss(prepare, tmp_path):
    flags = [{"weight": "0"}, {"weight": 0.0}, {"loss_mask": 0}, {"loss": False}, {"train": "false"}, {"masked": True}]
    last = [*messages("c"), {"role": "assistant", "content": "d", "weight": "1"}]
    prepare([{"messages": answered(**flag)["messages"] + last} for flag in flags], CHATML)
    assert answers_in(tmp_path / "out") == [["d<|im_end|>"]] * len(flags)


def test_alpacas_fields_and_a_system_in_parts_all_reach_the_text(prepare, tmp_path):
    system = [{"type": "text", "text": "Be "}, {"type": "text", "text": "kind."}]
    record = {"system": system, "history": [["Hi", "Hello"]], "instruction": "Add.", "input": "1, 2", "output": "3"}
    chat = [{"role": "system", "content": "Be kind."}, *messages("Hi", "Hello", "Add.\n\n1, 2", "3")]
    assert prepare([record], CHATML) == [transformers_text(tmp_path, {"messages": chat})]
    assert answers_in(tmp_path / "out") == [["Hello<|im_end|>", "3<|im_end|>"]]


def test_a_templates_variables_come_from_the_record_and_then_from_the_option(prepare, tmp_path):
    records = [answered(), *(answered() | {"chat_template_kwargs": {"brief": value}} for value in (True, False))]
    texts = prepare(records, BRIEF)
    plain, brief = (transformers_text(tmp_path, answered(), brief=value) for value in (False, True))
    assert texts == [plain, brief, plain] and plain != brief
    assert prepare(records, BRIEF, '--chat-template-kwargs={"brief": true}') == [brief, brief, plain]

    travelling = load_tokenizer(str(tmp_path / "out")).extras.chat_template
    assert transformers_text(tmp_path, answered(), chat_template=travelling) == brief
    assert "no variable 'breif'" in prepare(records, BRIEF, '--chat-template-kwargs={"breif": true}', code=2)


def test_conversations_without_their_sidecar_are_not_taken_for_plain_text(prepare, lab, cli, tmp_path):
    prepare([answered()] * 40, CHATML)
    for suffix in ("", ".mask"):
        shutil.copy(tmp_path / f"out/part-00000-000.npy{suffix}", tmp_path / f"moved.npy{suffix}")
    options = ("model.vocab_size=259", f"data.paths={tmp_path}/moved.npy")
    assert "not the sidecar moved.npy.json" in cli("check", *lab.arguments("run", *options), code=2).err
    cli("check", *lab.arguments("run", *options, f"data.label_masks={tmp_path}/moved.npy.mask"))

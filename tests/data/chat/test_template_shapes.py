"""For each shape of template, a tiny model is tuned until it knows its answers, and `generate --chat` gives them."""

import pytest
from transformers import AutoTokenizer

from olmo_train import Generator
from olmo_train.data.tokenizer import load_tokenizer
from tests.support.chats import answers_in, examples_in, messages, write_chat_tokenizer, write_records

MARKERS = ["<think>", "</think>", "<|idea|>", "<|say|>", "<|stop|>", "<|call|>"]
HEADER = "<|im_start|>{{ m.role[0] }}"
PROMPT = "<|im_start|>a"


def template(body, prompt=PROMPT):
    return "{% for m in messages %}" + body + "{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"


IS_LAST_ANSWER = "{% if loop.last and m.role == 'assistant' %}"
LAST_THINKS = HEADER + IS_LAST_ANSWER + "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>"
CHANNELS = template(
    IS_LAST_ANSWER + "{% if m.thinking %}" + HEADER + "<|idea|>{{ m.thinking }}<|im_end|>{% endif %}"
    "{% endif %}" + HEADER + "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|call|>{% else %}"
    "<|say|>{{ m.content }}" + IS_LAST_ANSWER + "<|stop|>{% else %}<|im_end|>{% endif %}{% endif %}"
)
ENDS_WITH_EOS = HEADER + "{{ m.content }}" + IS_LAST_ANSWER + "{{ eos_token }}{% else %}<|im_end|>{% endif %}"
DROPS_THOUGHTS = HEADER + "{{ m.content.split('</think>')[-1] }}<|im_end|>"
SWITCH = "{{ '<think></think>' if enable_thinking is false }}"
# Each template, with what the model generates for a plain answer, for an earlier one, and for one with reasoning.
SHAPES = {
    "a thought before the last answer, as Qwen3's": (
        template(LAST_THINKS, PROMPT + SWITCH),
        ["<think></think>x", "y", "<think>hm</think>z"],
    ),
    "the prompt opens that thought, as Qwen3.5's": (
        template(LAST_THINKS, PROMPT + "<think>"),
        ["</think>x", "</think>y", "hm</think>z"],
    ),
    "channels, as gpt-oss's": (CHANNELS, ["<|say|>x", "<|say|>y", "<|idea|>hm<|im_end|><|im_start|>a<|say|>z"]),
    "only the prompt opens a thought, as OLMo 3 Think's": (
        template(ENDS_WITH_EOS, PROMPT + "<think>"),
        ["</think>x", "</think>y", "hm</think>z"],
    ),
    "every thought is dropped, as DeepSeek-R1's": (
        template(DROPS_THOUGHTS, PROMPT + "<think>\n{{ '' }}"),
        ["</think>x", "</think>y", "hm</think>z"],
    ),
}
RECORDS = [
    {"messages": messages("1", "x")},
    {"messages": messages("2", "y", "4", "w")},
    {"messages": [*messages("3"), {"role": "assistant", "content": "z", "reasoning_content": "hm"}]},
]


def prepared(cli, folder, source, records, *options, code=0):
    tokenizer = write_chat_tokenizer(folder / "tokenizer", source, MARKERS)
    file = write_records(folder / "a.jsonl", records)
    return cli("prepare", file, "--chat", f"--tokenizer={tokenizer}", f"--out={folder}/chats", *options, code=code)


def tuned(lab):
    options = ("model.vocab_size=265", f"data.paths={lab.folder}/chats/*.npy", "checkpoint.every=null")
    return lab.train("run", *options, "train={duration: 70, global_batch_size: 4}")


@pytest.mark.ci_only
@pytest.mark.parametrize("shape", SHAPES)
def test_a_model_that_knows_its_answers_gives_them(lab, cli, shape):
    source, expected = SHAPES[shape]
    prepared(cli, lab.folder, source, RECORDS * 8)
    assert Generator.load(str(tuned(lab))).generate(["1", "2", "3"], 12, chat=True, temperature=0) == expected


def test_a_model_that_was_tuned_without_thinking_is_asked_without(lab, cli):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    prepared(cli, lab.folder, template(LAST_THINKS, PROMPT + SWITCH), [record | off for record in RECORDS[:2]] * 8)
    command = ("generate", tuned(lab), "--chat", "--temperature=0", "--prompt=2")
    assert cli(*command, '--chat-template-kwargs={"enable_thinking": false}').out == "y\n"
    assert "no variable 'think'" in cli(*command, '--chat-template-kwargs={"think": false}', code=2).err


def test_reasoning_is_refused_where_the_prompt_has_turned_thinking_off(cli, tmp_path):
    source = template(LAST_THINKS, PROMPT + "<think></think>")
    assert "leaves no room" in prepared(cli, tmp_path, source, RECORDS, code=2).err


def test_a_call_ends_with_its_own_stop_token_and_the_end_of_reasoning_is_none(cli, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    prepared(cli, tmp_path, CHANNELS, [{"messages": [*messages("1"), call]}])
    tokenizer = load_tokenizer(str(tmp_path / "chats"))
    assert tokenizer.decode(tokenizer.stop_ids) == "<|endoftext|><|stop|><|call|>"
    assert answers_in(tmp_path / "chats") == [['{"name": "f", "arguments": {}}<|call|>']]


def test_a_system_prompt_that_only_the_generation_prompt_has_is_in_the_example(cli, tmp_path):
    source = (
        "{% for m in messages if m.role != 'system' %}"
        "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "{{ m.content }}{{ '<|im_end|>' if m.role == 'assistant' else '<|say|>' }}{% endfor %}"
    )
    chat = [{"role": "system", "content": "Rule. "}, *messages("1", "x", "2", "y")]
    prepared(cli, tmp_path, source, [{"messages": chat}])

    theirs = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    prompts = [theirs.apply_chat_template(chat[:end], add_generation_prompt=True)["input_ids"] for end in (2, 4)]
    assert [tokens[~mask].tolist() for tokens, mask in examples_in(tmp_path / "chats")] == prompts
    assert answers_in(tmp_path / "chats") == [["x<|im_end|>"], ["y<|im_end|>"]]

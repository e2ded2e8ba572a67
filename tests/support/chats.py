"""Conversations, a tokenizer for them, and a reader of `prepare --chat`'s output that uses none of our code."""

import json
import random
from itertools import groupby
from pathlib import Path

import numpy as np
import tokenizers

from olmo_train.data.tokenizer import load_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
START, END = 257, 258


def write_chat_tokenizer(folder, template=CHATML, markers=()):
    """Bytes, with ChatML's markers. As in a base model's, its EOS is not the end of a turn."""
    engine = tokenizers.Tokenizer.from_str(load_tokenizer("bytes").text)
    engine.add_special_tokens(["<|im_start|>", "<|im_end|>", *markers])
    folder.mkdir(exist_ok=True)
    engine.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def messages(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def short_chats(count, seed=0):
    """In ChatML, each has at most 62 bytes and markers."""
    chance = random.Random(seed)
    turns = (chance.choice([2, 2, 2, 4]) for _ in range(count))
    return [messages(*("".join(chance.choices("abcde", k=chance.randint(1, 5))) for _ in range(n))) for n in turns]


def write_records(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def examples_in(folder):
    """Returns the tokens and the mask of each example, read as docs/token-formats.md says."""
    found = []
    for file in sorted(Path(folder).glob("*.npy")):
        tokens = np.fromfile(file, json.loads(Path(f"{file}.json").read_text())["dtype"]).astype(np.int64)
        cuts = np.fromfile(f"{file}.lengths", "<u4").cumsum()[:-1]
        found += zip(np.split(tokens, cuts), np.split(np.fromfile(f"{file}.mask", bool), cuts), strict=True)
    return found


def answers_in(folder):
    """Returns, for each example, the stretches of text that count in the loss."""
    decode = load_tokenizer(str(folder)).decode
    runs = (groupby(zip(*example, strict=True), lambda pair: pair[1]) for example in examples_in(folder))
    return [[decode([token for token, _ in run]) for counts, run in one if counts] for one in runs]

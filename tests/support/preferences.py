"""A run with tiny Hugging Face models, conversations and pairs, and its losses by their formulas on those models."""

import random
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

from olmo_train.data.prepare import PrepareOptions, prepare
from olmo_train.interop.hf.tensors import hf_name
from tests.support.chats import messages, write_chat_tokenizer, write_records
from tests.support.layouts import KEPT_WHOLE, C, P, T, slow

VOCABULARY = 259  # of the tokenizer
OBJECTIVE_LAYOUTS = [
    pytest.param(2, (T,), id="tensor"),
    KEPT_WHOLE,
    pytest.param(2, (C,), id="context", marks=slow),
    pytest.param(2, (P,), id="pipeline", marks=slow),
    pytest.param(4, (C, P, "parallel.interleave=2"), id="context-pipeline", marks=slow),
]


def their_folder(folder, family="llama", seed=0, **changes):
    """Save a random model of transformers', with the chat tokenizer. Return the model."""
    from transformers import AutoConfig, AutoModelForCausalLM  # The traced tests' environment has none.

    settings = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 128,
        "initializer_range": 0.2,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": 256,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | changes))
    model.save_pretrained(folder)
    write_chat_tokenizer(folder)
    return model.eval()


def pair_records(count, seed=0):
    """The chosen answer has the letters a to d, and the rejected one c to f."""
    chance = random.Random(seed)

    def text(letters, longest):
        return "".join(chance.choices(letters, k=chance.randint(3, longest)))

    questions = [text("uvwxyz", 12) for _ in range(count)]
    return [
        {"chosen": messages(question, text("abcd", 16)), "rejected": messages(question, text("cdef", 16))}
        for question in questions
    ]


def prepared(folder, records):
    """Return the glob of the records' token files, which go into `folder`."""
    tokenizer = write_chat_tokenizer(folder.parent / "tokenizer")
    file = write_records(folder.with_suffix(".jsonl"), records)
    prepare([str(file)], str(folder), PrepareOptions(str(tokenizer), chat=True, overwrite=True))
    return f"{folder}/*.npy"


def dpo_by_formula(model, reference, examples, beta, length_normalised):
    """trl's `sigmoid` loss or its `sigmoid_norm`, with one conversation a pass. Returns it, and the rewards."""

    def log_probability(of, tokens, mask):
        tokens = torch.from_numpy(tokens)
        logprobs = of(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        return logprobs[mask[1:]].double().sum() / (mask.sum() if length_normalised else 1)

    ours = torch.stack([log_probability(model, *example) for example in examples])
    theirs = torch.stack([log_probability(reference, *example) for example in examples]).detach()
    chosen, rejected = (beta * (ours - theirs)).view(-1, 2).T
    return -F.logsigmoid(chosen - rejected).mean(), chosen.detach(), rejected.detach()


@contextmanager
def keeping_gradients(gradients, trainer):
    """Fill `gradients` with the first step's, under transformers' names."""
    step = trainer.optimizer.step

    def keep(*arguments):
        for name, parameter in trainer.model.named_parameters():
            gradients.setdefault(hf_name(trainer.config.model, name), parameter.grad.full_tensor().clone())
        step(*arguments)

    trainer.optimizer.step = keep
    yield


def assert_gradients_of(model, gradients):
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(gradients, expected, rtol=1e-5, atol=1e-5)

"""Greedy decoding of SmolLM2-135M at batch 1 in fp32, against `transformers.generate`."""

import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack

import torch

from benchmarks import measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The history of the printing press begins"
NEW_TOKENS = 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_generate: Callable[[], list[int]]


def _ours(compiled: bool) -> Callable[[], list[int]]:
    from olmo_train import Generator

    generator = Generator.load(MODEL, device=DEVICE, compile=compiled)
    generator.stop_ids, prompt = [], generator.tokenizer.encode_prompt(PROMPT, with_template=True)
    return lambda: [token for _, token in generator.stream_tokens([prompt], NEW_TOKENS, temperature=0)]


def _transformers() -> Callable[[], list[int]]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    prompt = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt").to(DEVICE)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    return lambda: model.generate(**prompt, **options)[0, -NEW_TOKENS:].tolist()


def _start(name: str) -> list[int]:
    global _generate
    _generate = _transformers() if name == "transformers" else _ours("compiled" in name)
    return _generate()


def _rate() -> float:
    began = time.perf_counter()
    return len(_generate()) / (time.perf_counter() - began)


def run(args: Namespace) -> list[measure.Row]:
    rates: dict[str, list[float]] = {"transformers": [], "olmo_train": [], "olmo_train, compiled": []}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(measure.new_process()) for name in rates}
        tokens = {name: process.submit(_start, name).result() for name, process in processes.items()}
        for _ in range(args.rounds):
            for name, process in processes.items():
                rates[name].append(process.submit(_rate).result())
    return [
        {"name": name, "speedup": measure.median_ratio(rates[name], rates["transformers"])}
        | measure.spread("tokens_per_second", rates[name])
        | {"same_tokens": tokens[name] == tokens["transformers"]}
        for name in rates
    ]

"""Seconds to a held-out loss of 1.88 on a text as bytes, against nanoGPT's CPU recipe. Start-up counts for both."""

import json
import math
import time
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import measure

TARGET_LOSS = 1.88
STEPS, WARM_UP, BATCH, CONTEXT = 2000, 100, 12, 64


def _baseline(text: str) -> float:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    tokens = torch.frombuffer(bytearray(Path(text).read_bytes()), dtype=torch.uint8).long()
    train, held_out = tokens.tensor_split([int(0.9 * len(tokens))])
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"vocab_size": 257, "n_positions": CONTEXT, "n_embd": 128, "n_layer": 4, "n_head": 4}
    ends = {"bos_token_id": 256, "eos_token_id": 256}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, **ends, activation_function="gelu", use_cache=False))
    matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for step in range(1, STEPS + 1):
        cosine = 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP)))
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * step / WARM_UP if step < WARM_UP else cosine
        batch = train[torch.randint(len(train) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT)]
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    samples = held_out.unfold(0, CONTEXT, CONTEXT)
    with torch.no_grad():
        return sum(len(part) * model(part, labels=part).loss.item() for part in samples.split(64)) / len(samples)


def _ours(text: str, seed: int) -> float:
    """The two commands at the top of configs/shakespeare.yaml."""
    with TemporaryDirectory() as folder:
        measure.command("-m", "olmo_train", "prepare", text, "--tokenizer=bytes", "--validation=0.1", "--out", folder)
        paths = (f"data.paths={folder}/*.npy", f"eval.sets.validation.paths={folder}/validation/*.npy")
        measure.command("-m", "olmo_train", "train", "shakespeare", *paths, f"save_folder={folder}/run", f"seed={seed}")
        last = Path(folder, "run/metrics.jsonl").read_text().splitlines()[-1]
    return json.loads(last)["eval/validation/CrossEntropyLoss"]


def run(args: Namespace) -> list[measure.Row]:
    contenders = {
        "olmo_train": lambda seed: _ours(args.shakespeare, seed),
        "baseline": lambda _: measure.in_new_process(_baseline, args.shakespeare),
    }
    seconds, losses = ({name: [] for name in contenders} for _ in range(2))
    for seed in range(args.rounds):
        for name, train in contenders.items():
            began = time.perf_counter()
            losses[name].append(train(seed))
            seconds[name].append(time.perf_counter() - began)
    rows = [
        {"name": name} | measure.spread("seconds", seconds[name]) | measure.spread("loss", losses[name])
        for name in contenders
    ]
    ratio = measure.median_ratio(seconds["olmo_train"], seconds["baseline"])
    return [{"time_ratio": ratio, "reached_target": max(losses["olmo_train"]) <= TARGET_LOSS, "contenders": rows}]

"""The planner's times, beside the runs that torchtitan's authors published and that docs/parallelism.md lists."""

import re
from pathlib import Path

from olmo_train.interop.configs import RunConfig
from olmo_train.job.cards import CARDS, Machine
from olmo_train.plan.setup import choose_setup
from olmo_train.tools.planner import step_seconds

ROOT = Path(__file__).parents[2]
MODELS = {
    "8B": "",
    "70B": "model={d_model: 8192, n_layers: 80, n_heads: 64, d_ff: 28672}",
    "405B": "model={d_model: 16384, n_layers: 126, n_heads: 128, d_ff: 53248}",
}


def tokens_per_second(model, card, devices, batch, micro_batch=1, recompute=True, context=None, **parallel):
    options = [f"train.global_batch_size={batch}", f"train.micro_batch_size={micro_batch}", "parallel.strategy=fsdp"]
    options += [f"train.activation_checkpointing={recompute}", *(f"parallel.{k}={v}" for k, v in parallel.items())]
    if context:
        options += [f"parallel.context={context}", f"data.seq_len={32768 * context}"]
    config = RunConfig.load(ROOT / "configs/llama-3.1-8b.yaml", [*filter(None, [MODELS[model]]), *options])
    setup = choose_setup(config, Machine(devices, 8, "cuda", CARDS[card].memory_bytes), total_tokens=10**12)
    return round(batch * config.data.seq_len / devices / step_seconds(config, setup, CARDS[card], node_size=8))


def test_the_manual_has_todays_estimates_and_they_rank_as_the_measurements_do():
    estimates = [
        [tokens_per_second("8B", "a100-80gb", 64, 64, recompute=False)],
        [tokens_per_second("70B", "a100-80gb", 64, 64)],
        [tokens_per_second("8B", "h100", n, 2 * n, micro_batch=2, recompute=False) for n in (8, 128)],
        [tokens_per_second("8B", "h100", 8, 8 // n, context=n) for n in (1, 2, 4, 8)],
        [tokens_per_second("70B", "h100", 256, 512, micro_batch=16, tensor=8)],
        [tokens_per_second("405B", "h100", 512, 256, tensor=8, pipeline=8, interleave=n) for n in (1, 2)],
        [tokens_per_second("405B", "h100", 512, 64 // n, tensor=8, pipeline=8, context=n) for n in (1, 2, 4, 8)],
    ]
    manual = (ROOT / "docs/parallelism.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| \d+B, .* \| ([\d,; ]+) \| ([\d,; ]+) \|$", manual, re.MULTILINE)
    published, listed = (
        [[int(figure.replace(",", "")) for figure in cell.split(";")] for cell in column]
        for column in zip(*rows, strict=True)
    )
    assert listed == estimates
    for measured, estimated in zip(published, estimates, strict=True):
        assert [measured.index(rate) for rate in sorted(measured)] == [
            estimated.index(rate) for rate in sorted(estimated)
        ]

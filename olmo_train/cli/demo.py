"""Train a small model on the Python standard library's source, with no download, and show the result."""

import argparse
import glob
import sysconfig
import time
from pathlib import Path

from olmo_train.base.console import show
from olmo_train.base.errors import escape_controls
from olmo_train.cli.ranks import as_one_job, load_torch

PROMPT = "def __init__(self, "


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", default="runs/demo", help="default runs/demo")
    parser.add_argument(
        "overrides",
        metavar="OVERRIDE",
        nargs="*",
        default=[],
        help="changes to configs/demo.yaml",
    )


def standard_library() -> list[str]:
    root = Path(sysconfig.get_path("stdlib"))
    skipped = {
        "site-packages",
        "dist-packages",
        "test",
        "tests",
        "idle_test",
        "lib2to3",
        "encodings",
        "pydoc_data",
    }
    files = [file for file in root.rglob("*.py") if not skipped & set(file.relative_to(root).parts)]
    return sorted(map(str, files))


def run(args: argparse.Namespace) -> None:
    load_torch()
    from olmo_train import Generator, Trainer
    from olmo_train.config import shipped_configs
    from olmo_train.data.prepare import PrepareOptions, prepare
    from olmo_train.interop.configs import RunConfig
    from olmo_train.metrics.history import METRICS_FILE, parse_rows
    from olmo_train.tools.report import read_run, render

    out = Path(args.out).expanduser()
    tokens = glob.escape(str(out / "tokens"))
    config = RunConfig.load(shipped_configs() / "demo.yaml", args.overrides)
    config.save_folder = str(out)
    config.data.paths = [f"{tokens}/*.npy"]
    config.eval.sets["validation"].paths = [f"{tokens}/validation/*.npy"]

    files = standard_library()
    options = PrepareOptions(
        "bpe",
        vocab_size=config.model.vocab_size,
        validation=0.02,
        overwrite=True,
        special_tokens=False,
    )
    totals = prepare(files, str(out / "tokens"), options)
    print(
        f"Prepared {len(files)} files of the Python standard library: {totals['train_tokens']:,} tokens",
        flush=True,
    )
    with as_one_job():
        Trainer(config, started_at=time.time()).fit()

    (out / "report.html").write_text(render([read_run(str(out))]), encoding="utf-8")
    rows = parse_rows((out / METRICS_FILE).read_bytes().splitlines())
    losses = [row["train/CrossEntropyLoss"] for row in rows]
    fall = 1 - losses[-1] / losses[0]
    print(f"\nThe loss fell from {losses[0]:.2f} to {losses[-1]:.2f}, by {fall:.0%}.")
    show(f"The report is {out / 'report.html'}.\n\nA sample from the model:\n")
    [continuation] = Generator.load(out).generate([PROMPT], temperature=0.7, top_p=0.9)
    print(escape_controls(PROMPT + continuation))

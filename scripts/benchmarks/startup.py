"""Seconds from the command to its first finished step, with a cold and a warm compile cache."""

import json
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import measure
from benchmarks.step import DEVICE, SHAPES, config_tree


def _first_step(folder: str, name: str, *overrides: str, cache: str) -> float:
    train = ("-m", "olmo_train", "train", f"{folder}/config.yaml", "train.stop_at=1", f"save_folder={cache}/{name}")
    measure.command(*train, *overrides, TORCHINDUCTOR_CACHE_DIR=cache, TMPDIR=cache)
    row = json.loads(Path(cache, name, "metrics.jsonl").read_text())
    return sum(seconds for key, seconds in row.items() if key.startswith("time/"))


def run(args: Namespace) -> list[measure.Row]:
    shape = (args.shape or ["1b" if DEVICE.type == "cuda" else "body"])[0]
    cases = {"cold cache": (), "warm cache": (), "not compiled": ("train.compile=false",)}
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    with TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(json.dumps(config_tree(SHAPES[shape], folder, args.precision)))
        for _ in range(args.rounds):
            with TemporaryDirectory() as cache:
                for name, overrides in cases.items():
                    seconds[name].append(_first_step(folder, name, *overrides, cache=cache))
    return [{"shape": shape, "start": name} | measure.spread("seconds", values) for name, values in seconds.items()]

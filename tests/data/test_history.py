"""Whatever happens to the mix, no token is read twice before its source is used up."""

import json
import random
from dataclasses import asdict

import numpy as np
import pytest

from olmo_train.config.data import DataConfig, MixStage, SourceConfig
from olmo_train.config.schema import convert
from olmo_train.data import source_order
from olmo_train.data.eras import with_read_up_to
from olmo_train.data.history import DataHistory
from olmo_train.data.stream import Stream
from tests.support.lab import write_tokens

SIZES = {"a": 900, "b": 403, "c": 250, "d": 61, "e": 3}


def saved_and_loaded(history):
    return convert(DataHistory, json.loads(json.dumps(asdict(history))))


def places(stream, indices):
    return [(sample.file.location.name, sample.offset) for sample in stream.samples(indices)]


class Tally:
    """Which tokens have been read: a flag for each, and none of the product's arithmetic."""

    def __init__(self):
        self.is_read = {file: np.zeros(size, bool) for file, size in SIZES.items()}
        self.n_fresh = 0

    def read(self, file, offset, seq_len, source):
        if self.is_read[file][offset : offset + seq_len].any():
            for other in source:
                flags = self.is_read[other]
                samples = flags[: len(flags) // seq_len * seq_len].reshape(-1, seq_len)
                assert samples.any(axis=1).all(), f"{file} repeats at {offset}, and {other} has unseen samples"
                flags[:] = True  # What is too short for a sample is given up.
        else:
            self.n_fresh += 1
        self.is_read[file][offset : offset + seq_len] = True


def random_config(chance, folder, last):
    """Returns a config whose sources share no file, often with much of `last` in it."""
    keeps = last is not None and chance.random() < 0.5
    seq_len = last.seq_len if last and chance.random() < 0.7 else chance.choice([4, 6, 8, 16])
    if keeps:
        groups = {name: source.paths for name, source in last.named_sources.items()}
    else:
        files = [str(folder / file) for file in chance.sample("abcd", chance.randint(1, 4))]
        n_sources = chance.randint(1, len(files))
        names = chance.sample("wxyz", n_sources)
        groups = {name: [*files[number::n_sources], str(folder / "e")] for number, name in enumerate(names)}

    options = {"dtype": "uint16", "seed": chance.choice([0, 0, 0, 1])}
    if len(groups) == 1 and chance.random() < 0.5:
        return DataConfig(seq_len, *groups.values(), order=chance.choice(["olmo", "keyed"]), **options)
    sources = {name: SourceConfig(paths, chance.randint(1, 4)) for name, paths in groups.items()}
    stages = [MixStage(chance.randint(1, 600), {chance.choice(list(sources)): 1})]
    return DataConfig(seq_len, sources=sources, stages=stages[: chance.randint(0, 1)], **options)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.ci_only] if n >= 12 else []) for n in range(40)])
def test_no_token_is_read_twice_before_its_source_is_used_up(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(source_order, "_BLOCK", 32)
    for number, (file, size) in enumerate(SIZES.items()):
        write_tokens(tmp_path / file, size, seed=number)
    chance = random.Random(seed)
    tally = Tally()
    config = history = None
    past = []

    for _ in range(9):
        config = random_config(chance, tmp_path, config)
        stream = Stream(config, 0, 257, 1)
        if history and chance.random() < 0.7:
            stream.go_on_from(stream.continued(history, len(past)))
        elif history:
            stream.go_on_from(stream.new_history(with_read_up_to(history, len(past))))
            past = []
        assert places(stream, range(len(past))) == past

        indices = range(len(past), len(past) + chance.choice([0, 5, 20, 40]))
        for index, (file, offset) in zip(indices, places(stream, indices), strict=True):
            paths = config.named_sources[stream.source_name(index)].paths
            tally.read(file, offset, config.seq_len, [path[-1] for path in paths])
            past.append((file, offset))

        history = saved_and_loaded(stream.history)
        ahead = places(stream, range(len(past), len(past) + 30))
        stream.go_on_from(stream.continued(history, len(past)))
        assert places(stream, range(len(past), len(past) + 30)) == ahead, "a resume with no change moved samples"
    assert tally.n_fresh


def test_a_stage_after_an_average_avoids_what_each_input_read_in_its_own_order(tmp_path):
    write_tokens(tmp_path / "a", 4000)
    seen = set()
    merged = DataHistory()
    for seed, seq_len in [(0, 4), (1, 4), (2, 8)]:
        stream = Stream(DataConfig(seq_len, [str(tmp_path / "a")], dtype="uint16"), seed, 257, 1)
        seen |= {offset + token for _, offset in places(stream, range(100)) for token in range(seq_len)}
        merged = merged.with_all_seen_by(with_read_up_to(stream.history, 100))

    stage = Stream(DataConfig(4, [str(tmp_path / "a")], dtype="uint16"), 0, 257, 1)
    stage.go_on_from(stage.new_history(merged))
    unseen = [offset for offset in range(0, 4000, 4) if offset not in seen]
    assert sorted(offset for _, offset in places(stage, range(len(unseen)))) == unseen


def test_new_weights_hold_from_the_resume_on(tmp_path):
    def stream_with(weight):
        sources = {name: SourceConfig([str(tmp_path / name)], share) for name, share in [("a", weight), ("b", 1)]}
        return Stream(DataConfig(4, sources=sources, dtype="uint16"), 0, 257, 1)

    write_tokens(tmp_path / "a", 4000, seed=1)
    write_tokens(tmp_path / "b", 4000, seed=2)
    stream = stream_with(3)
    stream.go_on_from(stream.continued(stream_with(1).history, 40))
    files = [file for file, _ in places(stream, range(80))]
    assert (files[:40].count("a"), files[40:].count("a"), stream.mix_changes) == (20, 30, [40])


def test_a_long_context_stage_on_a_trillion_tokens_stores_nothing_for_each_sample(tmp_path):
    with (tmp_path / "a").open("wb") as file:
        file.truncate(2 * 10**12)
    base = Stream(DataConfig(4096, [str(tmp_path / "a")], dtype="uint16"), 0, 257, 1)
    stage = Stream(DataConfig(16384, [str(tmp_path / "a")], dtype="uint16"), 0, 257, 1)
    stage.go_on_from(stage.new_history(with_read_up_to(base.history, base.epoch_size // 2)))

    assert len(set(places(stage, range(1000)))) == 1000
    assert len(json.dumps(asdict(stage.history))) < 2000

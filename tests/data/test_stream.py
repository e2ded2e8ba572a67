import itertools
import math
import os
import random
import resource
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from olmo_train import UserError
from olmo_train.checkpoint.progress import Progress
from olmo_train.config.data import DataConfig, MixStage, RepetitionFilter, SourceConfig
from olmo_train.data.loader import Loader, is_repetitive
from olmo_train.data.mixture import Mixture
from olmo_train.data.permutation import permute, unpermute
from olmo_train.data.stream import Stream
from olmo_train.plan.batches import rank_share
from olmo_train.plan.steps import Plan
from tests.support.lab import write_tokens

SEEDS = range(10)


def open_stream(*paths, seq_len=4, vocab_size=257, batch_size=1, **options):
    return Stream(DataConfig(seq_len, list(map(str, paths)), **options), 6198, vocab_size, batch_size)


def places(stream, indices):
    return [(sample.file.location.name, sample.offset) for sample in stream.samples(indices)]


def test_the_permutation_is_a_bijection_at_any_size():
    chance = random.Random(0)
    for size in [*range(1, 70), 255, 256, 257, 4096, 4097, *(chance.randrange(1, 50_000) for _ in range(20))]:
        assert np.array_equal(np.sort(permute(np.arange(size), size, str(chance.random()))), np.arange(size))
        assert np.array_equal(unpermute(permute(np.arange(size), size, "key"), size, "key"), np.arange(size))
    huge = permute(np.arange(100_000), 2**40 + 1, "key")
    assert len(set(huge)) == 100_000 and huge.min() >= 0 and huge.max() <= 2**40


def test_the_permutation_looks_random():
    shuffled = permute(np.arange(100_000), 100_000, "key")
    assert abs(np.corrcoef(shuffled[:-1], shuffled[1:])[0, 1]) < 0.01
    assert abs(np.corrcoef(shuffled, np.arange(100_000))[0, 1]) < 0.01
    firsts = Counter(permute(np.arange(1), 5, str(key))[0] for key in range(1000))
    assert min(firsts.values()) > 160


@pytest.mark.parametrize("seed", SEEDS)
def test_an_epoch_holds_each_sample_once_in_a_fresh_order(tmp_path, seed):
    chance = random.Random(seed)
    sizes = {f"{n}.npy": chance.choice([0, 3, chance.randrange(200)]) for n in range(5)} | {"5.npy": 60}
    for name, size in sizes.items():
        write_tokens(tmp_path / name, size)
    stream = open_stream(tmp_path / "*.npy", dtype="uint16", seed=seed)
    every = [(name, offset) for name, size in sizes.items() for offset in range(0, size - 3, 4)]
    epochs = [places(stream, range(n * len(every), (n + 1) * len(every))) for n in range(3)]
    assert all(sorted(epoch) == every for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("seed", SEEDS)
def test_ranks_partition_the_batch_and_a_resume_continues_the_stream(lab, seed):
    chance = random.Random(seed)
    config = lab.config(f"train.batch_ramp=[{{until: {chance.randrange(50, 2000)}, size: 6}}]")
    stream, plan, progress = Stream(config.data, seed, 257, 12), Plan(config, 70), Progress()
    whole = np.concatenate([batch.tokens for batch in Loader(stream, itertools.islice(plan.batches(progress), 20))])
    for _ in range(chance.randrange(15)):
        progress = plan.advance(progress)
    steps, size = list(itertools.islice(Plan(config, 70, progress).batches(progress), 5)), chance.choice([2, 3, 6])
    loaders = [Loader(stream, iter([rank_share(step, rank, size) for step in steps])) for rank in range(size)]
    resumed = np.concatenate([batch.tokens for of_step in zip(*loaders, strict=True) for batch in of_step])
    assert np.array_equal(resumed, whole[progress.position :][: len(resumed)])


@pytest.mark.parametrize("seed", SEEDS)
def test_proportions_hold_in_every_window(seed):
    chance = random.Random(seed)
    weights = [chance.choice([0, 1e-3, 0.3, chance.random(), 7]) for _ in range(chance.randrange(1, 9))] + [1]
    mixture, start = Mixture([(0, weights)]), chance.choice([0, 10**12])
    picks = [mixture.pick(index) for index in range(start, start + 500)]
    for source, weight in enumerate(weights):
        drift = np.cumsum([0, *((picked == source) - weight / sum(weights) for picked, _ in picks)])
        assert np.ptp(drift) <= math.ceil(math.log2(len(weights)))
        draws = [draw for picked, draw in picks if picked == source]
        assert draws == list(range(mixture.counts(start)[source], mixture.counts(start + 500)[source]))


def test_a_source_goes_on_across_stages_and_repeats_in_a_fresh_order(tmp_path):
    sources = {name: SourceConfig([str(tmp_path / name)], weight=1) for name in ("large", "small")}
    write_tokens(tmp_path / "large", 4000)
    write_tokens(tmp_path / "small", 80)
    stream = open_stream(sources=sources, stages=[MixStage("120T", {"small": 1})], dtype="uint16")
    assert Counter(name for name, _ in places(stream, range(30))) == {"large": 15, "small": 15}
    small = [offset for name, offset in places(stream, range(55)) if name == "small"]
    assert sorted(small[:20]) == sorted(small[20:]) == list(range(0, 80, 4)) and small[:20] != small[20:]


def test_olmos_order(tmp_path):
    write_tokens(tmp_path / "a", 22 * 4)
    stream = open_stream(tmp_path / "a", dtype="uint16", order="olmo", batch_size=8)
    assert [offset // 4 for _, offset in places(stream, range(8))] == [12, 4, 15, 3, 5, 13, 6, 16]
    second = np.random.Generator(np.random.PCG64(6199)).permutation(22)[:16]
    assert [offset // 4 for _, offset in places(stream, range(16, 32))] == second.tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_repetition_filter_follows_its_rule(seed):
    rule, chance = RepetitionFilter(2, 4, 3), np.random.default_rng(seed)
    for tokens in chance.integers(3, size=(50, 30)):
        runs = [(i, p) for p in (2, 3, 4) for i in range(30 - 3 * p + 1)]
        expected = any(np.array_equal(tokens[i : i + 3 * p], np.tile(tokens[i : i + p], 3)) for i, p in runs)
        assert is_repetitive(tokens, rule) == expected


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64", ">u2"])
def test_a_file_from_np_save_reads_as_a_headerless_one(tmp_path, dtype):
    np.save(tmp_path / "saved.npy", write_tokens(tmp_path / "raw.npy", 103).astype(dtype))
    streams = open_stream(tmp_path / "raw.npy", dtype="uint16"), open_stream(tmp_path / "saved.npy")
    np.testing.assert_array_equal(*(next(Loader(stream, iter([range(50)]))).tokens for stream in streams))


@pytest.mark.parametrize(("vocab_size", "high"), [(257, 0), (100_278, 65_536)])
def test_uint32_read_as_uint16_is_refused(tmp_path, vocab_size, high):
    (write_tokens(tmp_path / "a.npy", 100, dtype="uint32") + high).tofile(tmp_path / "a.npy")
    with pytest.raises(UserError, match=r"a\.npy .* look like uint32"):
        open_stream(tmp_path / "a.npy", dtype="uint16", vocab_size=vocab_size)
    assert open_stream(tmp_path / "a.npy", dtype="uint32", vocab_size=vocab_size).epoch_size == 25


def test_uint16_read_as_uint32_is_refused(tmp_path):
    write_tokens(tmp_path / "a.npy", 100)
    with pytest.raises(UserError, match=r"a\.npy: .* read as dtype uint32"):
        open_stream(tmp_path / "a.npy", dtype="uint32")


@pytest.mark.ci_only
def test_trillions_of_tokens_in_thousands_of_files_need_little_memory_and_few_descriptors(tmp_path):
    for number in range(2500):
        with (tmp_path / f"{number}.npy").open("wb") as file:
            file.truncate(2 * 1_600_000_000)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 200, limits[1]))  # noqa: PTH208
    tracemalloc.start()
    try:
        stream = open_stream(tmp_path / "*.npy", dtype="uint16", seq_len=4096)
        batch = next(Loader(stream, iter([range(900_000_000, 900_000_512)])))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert stream.epoch_size * 4096 == 4e12 and batch.tokens.shape == (512, 4096) and peak < 100e6

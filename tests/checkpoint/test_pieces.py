"""Any box of a stored tensor reads back, whatever boxes wrote it."""

import random
from itertools import product
from unittest.mock import patch

import pytest
import torch

from olmo_train.base.pieces import Piece, split_range
from olmo_train.checkpoint.block_sums import block_sums
from olmo_train.checkpoint.manifest import FileRecord, file_name, read_manifest
from olmo_train.checkpoint.reader import Checkpoint
from olmo_train.checkpoint.snapshot import Snapshot
from olmo_train.checkpoint.writer import with_shares
from olmo_train.storage import LocalLocation, locate
from tests.support.ranks import ROOT


def cut(tensor, parts, index, copies=1, copy_index=0):
    extents = [split_range(range(size), n, i) for size, n, i in zip(tensor.shape, parts, index, strict=True)]
    box = tensor[tuple(slice(extent.start, extent.stop) for extent in extents)]
    return Piece(box, tuple(extent.start for extent in extents), tuple(tensor.shape), copies, copy_index)


def store(folder, tensors, parts, copies, version=2):
    shares = []
    for rank, (copy_index, *index) in enumerate(product(range(copies), *map(range, parts))):
        pieces = {name: cut(tensor, parts, index, copies, copy_index) for name, tensor in tensors.items()}
        (snapshot := Snapshot(pieces)).take(pieces)
        files = {(name := file_name("model", rank)): bytes(snapshot.data)}
        files |= {f"{name}.sums": block_sums(files[name], FileRecord.of(files[name]).sha256)} if version == 2 else {}
        for name, data in files.items():
            (folder / name).write_bytes(data)
        shares.append(({name: FileRecord.of(data) for name, data in files.items()}, {"model": snapshot.regions}))
    manifest = with_shares(read_manifest(locate(ROOT / "tests/stored/v1/run/step4")), shares)
    if version == 1:
        manifest.tensors, manifest.shards, manifest.replicas = {}, parts[0], copies
    return Checkpoint(locate(folder), manifest)


@pytest.mark.parametrize("seed", range(20))
def test_any_box_of_any_cut(tmp_path, seed):
    chance = random.Random(seed)
    dtypes = [torch.float32, torch.bool, torch.int64, torch.bfloat16]
    tensors = {str(t): (3 * torch.randn([chance.randint(1, 23) for _ in range(3)])).to(t) for t in dtypes}
    checkpoint = store(tmp_path, tensors, [chance.randint(1, 3) for _ in range(3)], copies=chance.randint(1, 3))
    parts = [chance.randint(1, 4) for _ in range(3)]
    index = [chance.randrange(n) for n in parts]
    targets = {name: cut(torch.zeros_like(tensor), parts, index) for name, tensor in tensors.items()}
    checkpoint.fill("model", targets)
    assert all(torch.equal(targets[name].local, cut(tensor, parts, index).local) for name, tensor in tensors.items())


@pytest.mark.parametrize(
    ("version", "saved", "restored_shards"),
    [(1, (1, 17), 1), (1, (2, 20), 2), (2, (1, 17), 1), (2, (1, 1), 64), (2, (3, 17), 17)],
)
def test_a_restore_reads_under_twice_what_it_needs(tmp_path, version, saved, restored_shards):
    tensors = {str(number): torch.randn(512, 256) for number in range(24)}
    checkpoint, sizes, read = store(tmp_path, tensors, (saved[0], 1), saved[1], version), [], LocalLocation.read
    targets = {n: cut(torch.zeros_like(t), (restored_shards, 1), (restored_shards // 2, 0)) for n, t in tensors.items()}
    with patch.object(LocalLocation, "read", lambda *a: (data := read(*a), sizes.append(len(data)))[0]):
        checkpoint.fill("model", targets)
    assert all(torch.equal(target.local, tensors[name][target.slices]) for name, target in targets.items())
    assert sum(sizes) < 2 * sum(target.local.nbytes for target in targets.values())


def test_block_sums_notice_flipped_bits_swapped_words_and_another_file():
    chance = random.Random(0)
    sums = block_sums(data := chance.randbytes(10_001), "a")
    assert (
        len(sums) == 12 and sums != block_sums(data, "b") and sums != block_sums(data[4:8] + data[:4] + data[8:], "a")
    )
    for bit in chance.sample(range(8 * len(data)), 300):
        changed = bytearray(data)
        changed[bit // 8] ^= 1 << bit % 8
        assert block_sums(changed, "a") != sums

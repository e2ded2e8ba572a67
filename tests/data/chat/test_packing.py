import pickle

import numpy as np
import pytest

from olmo_train.data.chat.packing import Packing


@pytest.mark.parametrize("seed", range(30))
def test_each_example_that_fits_is_in_one_row_and_whole(seed):
    chance = np.random.default_rng(seed)
    seq_len, shortest = int(chance.choice([2, 17, 255, 256, 1000])), chance.integers(1, 30)
    lengths = chance.integers(shortest, shortest + chance.choice([1, 9, 400]), chance.integers(1, 900)).astype("u4")
    packing = Packing(lengths, seq_len)
    rows = [packing.row(index) for index in range(len(packing))]
    examples = zip((lengths.cumsum() - lengths).tolist(), lengths.tolist(), strict=True)
    assert sorted(example for row in rows for example in row) == [one for one in examples if one[1] <= seq_len]
    assert all(0 < sum(length for _, length in row) <= seq_len for row in rows)
    assert packing.n_too_long == (lengths > seq_len).sum()


@pytest.mark.parametrize(
    ("draw", "seq_len"),
    [
        (lambda chance: chance.integers(60, 101, 2000), 512),  # Longest first would waste 4%.
        (lambda chance: chance.normal(50, 4, 3000), 512),
        (lambda chance: chance.integers(20, 513, 5000), 512),
        (lambda chance: 20 + chance.lognormal(6, 1, 1_000_000), 4096),
    ],
)
def test_little_is_wasted_and_little_is_kept(draw, seq_len):
    lengths = draw(np.random.default_rng(0)).astype("u4")
    packing = Packing(lengths, seq_len)
    assert lengths[lengths <= seq_len].sum() > 0.98 * len(packing) * seq_len
    assert len(pickle.dumps(packing)) < 4 * len(lengths) + 100 * seq_len

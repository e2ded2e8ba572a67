"""Sources for the tests: one that is right but awkward, and one for each mistake."""

import os
import random
import sqlite3
import time

import numpy as np
import torch

from olmo_train import register


@register("source", "from_file")
class FromFile:
    """A token file's samples. It cannot be pickled, belongs to one thread, and hands out one buffer each time."""

    def __init__(self, seq_len, path, mask=None, token=None):
        self.tokens = np.fromfile(path, np.uint16)
        self.flags = mask and np.fromfile(mask, bool)
        self.connection = sqlite3.connect(":memory:")
        self.buffer = np.zeros(seq_len, np.int64)

    def __len__(self):
        return len(self.tokens) // len(self.buffer)

    def __getitem__(self, index):
        self.connection.execute("select 1")
        stretch = slice(index * len(self.buffer), (index + 1) * len(self.buffer))
        self.buffer[:] = self.tokens[stretch]
        time.sleep(0)  # Lets another thread in, if there is one.
        return self.buffer if self.flags is None else (torch.from_numpy(self.buffer), self.flags[stretch])


@register("source", "numbered")
class Numbered:
    """Each sample begins with its index."""

    def __init__(self, seq_len, vocab_size, size=200, fill=5):
        self.rest = [fill] * (seq_len - 2) + [vocab_size - 1]
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return [index % 257, *self.rest]


def seeded_globally(index):
    np.random.seed(index)
    return np.random.randint(0, 257, 32)


def seeded_in_torch(index):
    torch.manual_seed(index)
    return torch.randint(257, (32,))


GOOD = [1] * 32
MISTAKES = {
    "short": lambda self, index: [1] * 31,
    "batched": lambda self, index: [GOOD],
    "floats": lambda self, index: np.ones(32),
    "text": lambda self, index: "1+1=2",
    "dict": lambda self, index: {"input_ids": GOOD},
    "nothing": lambda self, index: None,
    "large": lambda self, index: [1] * 31 + [257],
    "negative": lambda self, index: [-100] * 32,
    "labels": lambda self, index: (GOOD, [7] * 32),
    "short_mask": lambda self, index: (GOOD, [True] * 31),
    "swapped": lambda self, index: ([True] * 32, GOOD),
    "raises": lambda self, index: 1 / 0,
    "unseeded": lambda self, index: np.random.default_rng().integers(0, 257, 32),
    "stateful": lambda self, index: self.generator.choices(range(257), k=32),
    "unseeded_constructor": lambda self, index: self.table,
    "global_numpy": lambda self, index: seeded_globally(index),
    "global_torch": lambda self, index: seeded_in_torch(index),
    "by_rank": lambda self, index: [int(os.environ["RANK"])] * 32,
}


@register("source", "mistaken")
class Mistaken:
    def __init__(self, seq_len, mistake, only=None, size=100):
        self.make = MISTAKES[mistake]
        self.only = only
        self.size = size
        self.generator = random.Random(0)
        self.table = np.random.default_rng().integers(0, 257, 32)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(self, index) if self.only in (None, index) else GOOD


@register("source", "iterable")
class Iterable:
    def __init__(self, seq_len):
        pass

    def __iter__(self):
        yield GOOD

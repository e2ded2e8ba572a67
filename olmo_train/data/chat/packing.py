"""Packs whole examples into rows of `seq_len` tokens.

The plan is made from the histogram of lengths: a pattern of lengths that fills a row is used for
as many rows as there are examples for it. So the work grows with the number of different lengths,
and only one sort sees every example.

A resume needs the same rows: tests/stored holds them, and a change here refuses the runs that are
under way.
"""

import hashlib
import json
import random
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from typing import NamedTuple

import numpy as np

_PAIRS_TRIED = 64


class _Unpacked:
    """How many examples of each length are not yet in a row."""

    def __init__(self, counts: dict[int, int]) -> None:
        self.counts = Counter(counts)
        self.lengths = sorted(counts)
        self._random = random.Random(0)

    def add(self, length: int, count: int) -> None:
        if count > 0 and not self.counts[length]:
            insort(self.lengths, length)
        self.counts[length] += count
        if count < 0 and not self.counts[length]:
            del self.lengths[bisect_left(self.lengths, length)]

    def next_length(self, room: int) -> int | None:
        """Return the length to add to a row that has `room` tokens free, or None if none fits.

        The best fills the row. The next best is one of a pair that fills it. Failing that, it
        leaves room for two more examples.
        """
        lengths = self.lengths
        n_fitting = bisect_right(lengths, room)
        if not n_fitting:
            return None
        if self.counts[room]:
            return room

        n_pairs = self._pairs_that_fill(room)
        if any(n_pairs.values()):
            return max(n_pairs, key=n_pairs.__getitem__)

        n_leaving_two = bisect_right(lengths, room - 2 * lengths[0])
        if not n_leaving_two:
            return lengths[n_fitting - 1]

        # The commonest of three random lengths, so that those left for the last rows stay varied.
        drawn = [lengths[int(self._random.random() * n_leaving_two)] for _ in range(3)]
        return max(drawn, key=self.counts.__getitem__)

    def _pairs_that_fill(self, room: int) -> dict[int, int]:
        """Count the pairs of examples that fill `room` exactly, by the shorter one's length."""
        start = bisect_left(self.lengths, room - self.lengths[-1])
        stop = bisect_right(self.lengths, room // 2)
        stride = max(0, stop - start) // _PAIRS_TRIED + 1

        n_pairs = {}
        for shorter in self.lengths[start:stop:stride]:
            longer = room - shorter
            if shorter == longer:
                n_pairs[shorter] = self.counts[shorter] // 2
            else:
                n_pairs[shorter] = min(self.counts[shorter], self.counts[longer])
        return n_pairs

    def take_pattern(self, seq_len: int) -> tuple[Counter[int], int]:
        """Return how many examples of each length go into a row, and the number of such rows."""
        pattern: Counter[int] = Counter()
        room = seq_len
        length = self.lengths[-1]  # The longest is the hardest to place.
        while length:
            pattern[length] += 1
            self.add(length, -1)
            room -= length
            length = self.next_length(room) or 0

        more_rows = min(self.counts[length] // count for length, count in pattern.items())
        for length, count in pattern.items():
            self.add(length, -count * more_rows)
        return pattern, 1 + more_rows


class _Slot(NamedTuple):
    """The examples of one length in a pattern's rows."""

    length: int
    per_row: int
    first: int  # among all examples, sorted by length


class Packing:
    """The rows of a set of examples. It stores only each one's start in the concatenated tokens."""

    def __init__(self, lengths: np.ndarray, seq_len: int) -> None:
        starts = np.zeros(len(lengths), np.min_scalar_type(int(lengths.sum(dtype=np.int64))))
        np.cumsum(lengths[:-1], out=starts[1:], dtype=starts.dtype)

        capped = np.minimum(lengths, seq_len + 1).astype(np.min_scalar_type(seq_len + 1))
        histogram = np.bincount(capped)[: seq_len + 1]

        self.n_examples = int(histogram.sum())
        self.n_tokens = int(histogram @ np.arange(len(histogram)))
        self.n_too_long = len(lengths) - self.n_examples
        self.longest = int(lengths.max(initial=0))
        self._starts = starts[np.argsort(capped, kind="stable")[: self.n_examples]]

        present = np.flatnonzero(histogram).tolist()
        unpacked = _Unpacked({length: int(histogram[length]) for length in present})
        first_unused = (histogram.cumsum() - histogram).tolist()  # by length
        self._patterns: list[list[_Slot]] = []
        self._first_rows = [0]
        while unpacked.lengths:
            pattern, n_rows = unpacked.take_pattern(seq_len)
            slots = [_Slot(length, count, first_unused[length]) for length, count in pattern.items()]
            self._patterns.append(slots)
            self._first_rows.append(self._first_rows[-1] + n_rows)
            for length, count in pattern.items():
                first_unused[length] += count * n_rows

        digest = hashlib.sha256(json.dumps([self._patterns, self._first_rows]).encode())
        digest.update(np.ascontiguousarray(lengths, "<u4").data)
        self.digest = digest.hexdigest()[:12]

    def __len__(self) -> int:
        return self._first_rows[-1]

    def row(self, index: int) -> list[tuple[int, int]]:
        """Return the start and the length of each example in a row."""
        number = bisect_right(self._first_rows, index) - 1
        row = index - self._first_rows[number]
        n_rows = self._first_rows[number + 1] - self._first_rows[number]

        # Strided, so that neighbours in the input, which are often alike, go to different rows.
        return [
            (start, length)
            for length, per_row, first in self._patterns[number]
            for start in self._starts[first + row : first + per_row * n_rows : n_rows].tolist()
        ]

"""Which source each global sample comes from, by exact arithmetic and with no state."""

from bisect import bisect_right
from fractions import Fraction
from itertools import accumulate
from math import lcm


class Blend:
    """Interleaves sources evenly in fixed proportions.

    The sources are halved recursively, and each split deals its samples to the two sides by rounding.
    In any window, a source's count is within ceil(log2(sources)) of its exact share.
    """

    def __init__(self, weights: list[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = lcm(*(weight.denominator for weight in exact))
        self._sums = [0, *accumulate(int(weight * scale) for weight in exact)]
        self._n_sources = len(weights)

    def _dealt_left(self, n: int, low: int, middle: int, high: int) -> int:
        """Returns how many of the first `n` samples of the sources [low, high) go to those before `middle`."""
        left = self._sums[middle] - self._sums[low]
        total = self._sums[high] - self._sums[low]
        return (2 * n * left + total) // (2 * total) if total else 0

    def pick(self, index: int) -> tuple[int, int]:
        """Returns the source of sample `index`, and how many samples that source gave before it."""
        low = 0
        high = self._n_sources
        while high - low > 1:
            middle = (low + high) // 2
            before = self._dealt_left(index, low, middle, high)
            if self._dealt_left(index + 1, low, middle, high) > before:
                index = before
                high = middle
            else:
                index -= before
                low = middle
        return low, index

    def counts(self, n: int) -> list[int]:
        """Returns how many of the first `n` samples each source gives."""

        def deal(n: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [n]
            middle = (low + high) // 2
            left = self._dealt_left(n, low, middle, high)
            return deal(left, low, middle) + deal(n - left, middle, high)

        return deal(n, 0, self._n_sources)


class Mixture:
    """Blends that follow one another. Each source goes on where the stage before left it."""

    def __init__(self, stages: list[tuple[int, list[float]]]) -> None:
        """`stages` holds (first sample, weights), and begins at sample 0."""
        self._starts = [start for start, _ in stages]
        self._blends = [Blend(weights) for _, weights in stages]
        self._used = [[0] * len(stages[0][1])]
        for stage, end in enumerate(self._starts[1:]):
            self._used.append(self._counts(stage, end))

    def _counts(self, stage: int, n: int) -> list[int]:
        new = self._blends[stage].counts(n - self._starts[stage])
        return [before + count for before, count in zip(self._used[stage], new, strict=True)]

    def counts(self, n: int) -> list[int]:
        return self._counts(bisect_right(self._starts, n) - 1, n)

    def pick(self, index: int) -> tuple[int, int]:
        stage = bisect_right(self._starts, index) - 1
        source, draw = self._blends[stage].pick(index - self._starts[stage])
        return source, self._used[stage][source] + draw

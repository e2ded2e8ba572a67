"""Divides any batch among any number of ranks, in micro-batches of one shape. Padding fills what is left."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from olmo_train.parallel.layout import Layout

_MOST_COUNTS_TRIED = 1000


class MicroBatches(NamedTuple):
    """Every rank runs `count` micro-batches of `size` rows, because each forward pass is a collective."""

    count: int  # type: ignore[assignment]
    size: int

    @property
    def rows(self) -> int:
        return self.count * self.size


def rank_share(indices: Sequence[int], rank: int, ranks: int) -> Sequence[int]:
    """Return this rank's samples. Shares differ by at most one, and may be empty."""
    smaller_size, n_larger = divmod(len(indices), ranks)
    start = rank * smaller_size + min(rank, n_larger)
    size = smaller_size + 1 if rank < n_larger else smaller_size
    return indices[start : start + size]


def dealt_share(indices: Sequence[int], rank: int, ranks: int, size: int) -> list[int]:
    """Return this rank's samples under `same_bits`: the batch's micro-batches are dealt out in turn."""
    starts = range(rank * size, len(indices), ranks * size)
    return [index for start in starts for index in indices[start : start + size]]


@cache
def micro_batches(batch_size: int, ranks: int, at_most: int, interleaved_over: int = 0) -> MicroBatches:
    """Return the cheapest way to run a batch, where each pass costs as much as one more row."""
    share = -(-batch_size // ranks)
    fewest = -(-share // at_most)
    most = min(share, 2 * fewest, fewest + _MOST_COUNTS_TRIED)

    counts = list(range(fewest, most + 1))
    if interleaved_over:
        counts = [count for count in range(fewest, most + interleaved_over) if _fills_rounds(count, interleaved_over)]

    def cost(choice: MicroBatches) -> tuple[int, bool]:
        has_padding = choice.rows > share  # It decides a tie.
        return choice.rows + choice.count, has_padding

    return min((MicroBatches(count, -(-share // count)) for count in counts), key=cost)


def _fills_rounds(count: int, pipeline_ranks: int) -> bool:
    """Return whether the interleaved schedule can run `count` micro-batches.

    It runs equal rounds, each of at least one micro-batch a pipeline rank.
    """
    n_rounds = max(1, count // pipeline_ranks)
    return count % n_rounds == 0


def micro_batches_on(layout: Layout, batch_size: int, size: int, is_exact: bool = False) -> MicroBatches:
    """Return each rank's micro-batches: of at most `size` rows, or with `is_exact`, of just that many."""
    interleaved_over = layout.pipeline if layout.interleave > 1 else 0
    if not is_exact:
        return micro_batches(batch_size, layout.data, size, interleaved_over)
    count = -(-batch_size // (size * layout.data))
    while interleaved_over and not _fills_rounds(count, interleaved_over):
        count += 1
    return MicroBatches(count, size)
